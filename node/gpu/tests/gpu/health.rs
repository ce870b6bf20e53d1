use peerq_gpu::{Driver, Utilization, probe, visible_devices};

use crate::stand_in::code;
use crate::*;

const XID_48: &str = "XID 48: double-bit ECC error";

#[test]
fn a_fatal_xid_takes_one_gpu_until_it_is_cleared() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| [13, 48, 74].into_iter().for_each(|number| script.xid("GPU-b", number)));
    assert_eq!(faults(&watcher.now()), ["ok", XID_48]);
    // A new GPU makes NVML start again.
    machine.change(|script| script.gpus.push(FakeGpu::a100("GPU-c")));
    watcher.monitor.clear_fault("GPU-a");
    assert_eq!(faults(&watcher.now()), ["ok", XID_48, "ok"]);
    watcher.monitor.clear_fault("GPU-b");
    assert_eq!(faults(&watcher.now()), ["ok"; 3]);
    machine.change(|script| script.xid("GPU-b", 48));
    assert_eq!(faults(&watcher.now()), ["ok", XID_48, "ok"]);
}

#[test]
fn an_xid_raised_just_before_nvml_starts_again_is_kept() {
    let (machine, watcher) = watch(a100s(&["GPU-a"]));
    machine.change(|script| {
        script.xid("GPU-a", 48);
        script.gpus.push(FakeGpu::a100("GPU-b"));
    });
    assert_eq!(faults(&watcher.now()), [XID_48, "ok"]);
}

#[test]
fn xids_that_applications_cause_are_not_faults() {
    let (machine, watcher) = watch(a100s(&["GPU-a"]));
    machine
        .change(|script| [13, 31, 43, 45, 68, 94, 109, 999].into_iter().for_each(|number| script.xid("GPU-a", number)));
    assert_eq!(faults(&watcher.now()), ["ok"]);
}

#[test]
fn a_fault_in_one_instance_spares_its_siblings_and_one_in_the_card_does_not() {
    let (machine, watcher) = watch(Script::with([FakeGpu::a100("GPU-a").mig(&["2g.10gb"; 3])]));
    machine.change(|script| {
        script.xid("MIG-a-1", 48);
        script.instance("MIG-a-2").ecc_errors = 1;
    });
    assert_eq!(faults(&watcher.now()), ["ok", XID_48, "1 uncorrectable ECC error"]);
    watcher.monitor.clear_fault("MIG-a-1");
    assert_eq!(faults(&watcher.now()), ["ok", "ok", "1 uncorrectable ECC error"]);
    watcher.monitor.clear_fault("GPU-a");
    assert_eq!(faults(&watcher.now()), ["ok"; 3]);

    machine.change(|script| script.xid("GPU-a", 48));
    assert_eq!(faults(&watcher.now()), [XID_48; 3]);
    machine.change(|script| script.gpu("GPU-a").set_mig(&["1g.5gb"; 4]));
    assert_eq!(faults(&watcher.now()), [XID_48; 4]);
    watcher.monitor.clear_fault("MIG-a-3");
    assert_eq!(faults(&watcher.now()), ["ok"; 4]);
}

#[test]
fn ecc_errors_count_from_the_last_accepted() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    let with_count = |count| {
        machine.change(|script| script.gpu("GPU-a").ecc_errors = count);
        faults(&watcher.now())
    };
    assert_eq!(with_count(Some(3)), ["3 uncorrectable ECC errors", "ok"]);
    assert_eq!(with_count(None), ["3 uncorrectable ECC errors", "ok"]);
    watcher.monitor.clear_fault("GPU-a");
    assert_eq!(with_count(Some(3)), ["ok", "ok"]);
    assert_eq!(with_count(Some(5)), ["2 uncorrectable ECC errors", "ok"]);
    assert_eq!(with_count(Some(0)), ["ok", "ok"]);
    assert_eq!(with_count(Some(1)), ["1 uncorrectable ECC error", "ok"]);
}

#[test]
fn a_lost_gpu_stays_listed_and_makes_numbers_uncertain() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| {
        script.gpu("GPU-a").lost = true;
        script.xid("GPU-a", 79);
    });
    let snapshot = watcher.now();
    assert_eq!(faults(&snapshot), ["XID 79: the GPU has fallen off the bus", "ok"]);
    assert_eq!(snapshot.gpus[0].reading, Utilization::default());
    assert_eq!(visible_devices(&snapshot.gpus, &["GPU-b"], false)[0].1, "GPU-b");
    watcher.monitor.clear_fault("GPU-a");
    assert_eq!(faults(&watcher.now()), ["it has fallen off the bus", "ok"]);
    machine.change(|script| script.gpu("GPU-a").lost = false);
    assert_eq!(faults(&watcher.now()), ["ok"; 2]);
}

#[test]
fn a_gpu_lost_from_the_start_is_reported_and_its_file_denied() {
    let machine =
        StandIn::new(Script::with([FakeGpu { lost: true, ..FakeGpu::a100("GPU-a") }, FakeGpu::a100("GPU-b")]));
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(uuids(&snapshot), ["GPU-b"]);
    assert_eq!(snapshot.problems, ["NVIDIA GPU 0 is not used: it has fallen off the bus"]);
    assert_eq!(snapshot.unlisted_files, [machine.device_file("GPU-a")]);
}

#[test]
fn a_gpu_that_needs_a_reset_is_out_of_service() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| script.fail("nvmlDeviceGetUtilizationRates", "GPU-a", code::RESET_REQUIRED));
    let faults = faults(&watcher.now());
    assert!(faults[0].contains("reset") && faults[1] == "ok", "{faults:?}");
}

#[test]
fn a_hung_gpu_leaves_its_neighbours_alone_and_recovers() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| script.hang("nvmlDeviceGetUtilizationRates", "GPU-a"));
    for busy in 1..=5 {
        machine.change(|script| script.gpu("GPU-b").use_percent = Some(busy));
        let snapshot = watcher.now();
        assert!(matches!(snapshot.driver, Driver::Loaded { .. }));
        assert_eq!(each(&snapshot, |gpu| gpu.fault.clone()), [Some(Fault::Unresponsive), None]);
        assert_eq!(snapshot.gpus[0].reading, Utilization::default());
        assert_eq!(snapshot.gpus[1].reading.use_percent, Some(busy as u8));
        assert_eq!(snapshot.problems, ["GPU-a is not used: it does not answer the driver"]);
    }
    // The hung call had read the memory before this change, and that answer must not surface.
    machine.change(|script| {
        script.gpu("GPU-a").used_mib = 99;
        script.failures.clear();
    });
    let recovered = watcher.until(|snapshot| snapshot.gpus[0].fault.is_none());
    assert_eq!(recovered.gpus[0].reading.memory_used_mib, Some(99));
}
