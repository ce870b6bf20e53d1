use std::process::Command;
use std::sync::mpsc::RecvTimeoutError;

use peerq_gpu::{Driver, Utilization, probe};

use crate::stand_in::code;
use crate::*;

#[track_caller]
fn cause(snapshot: &Snapshot) -> &str {
    match &snapshot.driver {
        Driver::Failing { cause, .. } => cause,
        other => panic!("the driver is {other:?}"),
    }
}

#[test]
fn a_missing_library_is_told_apart_by_the_hardware_and_the_module() {
    let root = tempfile::tempdir().unwrap();
    let look = || probe(&Sources { nvml_library: root.path().join("none.so"), ..Sources::under(&root) }, Duration::MAX);
    write(&root, "sys/bus/pci/devices/0000:01:00.1/vendor", "0x10de");
    write(&root, "sys/bus/pci/devices/0000:01:00.1/class", "0x040300");
    assert_eq!(look().driver, Driver::Absent { nvidia_hardware: false });
    write(&root, "sys/bus/pci/devices/0000:01:00.0/vendor", "0x10de");
    write(&root, "sys/bus/pci/devices/0000:01:00.0/class", "0x030000");
    assert_eq!(look().driver, Driver::Absent { nvidia_hardware: true });
    write(&root, "proc/driver/nvidia/gpus/0000:01:00.0/information", "");
    assert!(cause(&look()).contains("management library"));
}

#[test]
fn a_driver_that_loads_late_is_picked_up_unasked_and_may_leave_again() {
    let (machine, watcher) = watch(Script::default());
    assert_eq!(watcher.now().driver, Driver::Absent { nvidia_hardware: false });
    machine.change(|script| *script = a100s(&["GPU-a"]));
    assert_eq!(uuids(&watcher.until(|snapshot| !snapshot.gpus.is_empty())), ["GPU-a"]);
    machine.change(|script| script.driver = None);
    let gone = watcher.now();
    assert_eq!((gone.driver, gone.gpus), (Driver::Absent { nvidia_hardware: true }, vec![]));
}

#[test]
fn a_half_finished_upgrade_is_named_and_outlived() {
    let mut script = a100s(&["GPU-a"]);
    script.fail("nvmlInit_v2", "*", code::VERSION_MISMATCH);
    let (machine, watcher) = watch(script);
    assert!(cause(&watcher.now()).contains("different versions"));
    machine.change(|script| script.failures.clear());
    assert_eq!(uuids(&watcher.now()), ["GPU-a"]);
}

#[test]
fn a_failing_or_hung_driver_keeps_its_gpus_listed_without_readings() {
    let (machine, watcher) = watch(a100s(&["GPU-a"]));
    let unread = [Gpu { reading: Utilization::default(), ..watcher.now().gpus[0].clone() }];
    for (code, words) in [(code::UNKNOWN, "driver fails"), (-1, "does not answer")] {
        // The count is the first call of a round, so no round is caught halfway.
        machine.change(|script| script.fail("nvmlDeviceGetCount_v2", "*", code));
        let snapshot = watcher.now();
        assert!(cause(&snapshot).contains(words), "{snapshot:?}");
        assert_eq!(snapshot.gpus, unread);
        machine.change(|script| script.failures.clear());
        let snapshot = watcher.until(|snapshot| matches!(snapshot.driver, Driver::Loaded { .. }));
        assert_eq!(snapshot.gpus[0].reading.use_percent, Some(0));
    }
}

#[test]
fn a_slow_start_is_reported_and_then_used() {
    let mut script = a100s(&["GPU-a"]);
    script.hang("nvmlInit_v2", "*");
    let (machine, watcher) = watch(script);
    assert!(cause(&watcher.now()).contains("does not answer"));
    machine.change(|script| script.failures.clear());
    assert_eq!(uuids(&watcher.until(|snapshot| !snapshot.gpus.is_empty())), ["GPU-a"]);
}

#[test]
fn a_probe_returns_though_the_driver_hangs() {
    let machine = StandIn::new(a100s(&["GPU-a"]));
    machine.change(|script| script.hang("*", "*"));
    assert!(cause(&probe(&sources(&machine), Duration::from_millis(200))).contains("does not answer"));
    machine.change(|script| {
        script.failures.clear();
        script.hang("nvmlShutdown", "*");
    });
    assert_eq!(uuids(&probe(&sources(&machine), Duration::from_secs(3))), ["GPU-a"]);
}

#[test]
fn a_gpu_that_this_process_may_not_open_is_skipped_as_cuda_skips_it() {
    let mut script = a100s(&["GPU-a", "GPU-b"]);
    script.fail("nvmlDeviceGetHandleByIndex_v2", "GPU-a", code::NO_PERMISSION);
    let snapshot = probe(&sources(&StandIn::new(script)), DEADLINE);
    assert_eq!(each(&snapshot, |gpu| (gpu.uuid.as_str(), gpu.number)), [("GPU-b", Some(0))]);
    assert_eq!(snapshot.problems, ["NVIDIA GPU 0 is not used: this process may not open it"]);
}

#[test]
fn dropping_the_monitor_ends_its_thread() {
    let (_machine, Watcher { monitor, snapshots }) = watch(a100s(&["GPU-a"]));
    drop(monitor);
    let end = (0..100).find_map(|_| snapshots.recv_timeout(DEADLINE).err());
    assert_eq!(end, Some(RecvTimeoutError::Disconnected));
}

/// Runs itself again as a child, where the environment and the count of threads are its own.
#[test]
fn a_process_scripted_by_its_environment_gains_no_threads_from_hangs() {
    const CHILD: &str = "PEERQ_GPU_TEST_CHILD";
    if std::env::var_os(CHILD).is_none() {
        let mut script = a100s(&["GPU-a", "GPU-b"]);
        script.hang("nvmlDeviceGetUtilizationRates", "*");
        let machine = StandIn::new(script);
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output = child.arg("gains_no_threads_from_hangs").envs(machine.env()).env(CHILD, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let before = threads();
    let watcher = Watcher::start(Sources::from_env());
    for _ in 0..50 {
        let snapshot = watcher.now();
        assert!(cause(&snapshot).contains("does not answer") && snapshot.problems.len() == 2, "{snapshot:?}");
    }
    // The monitor, one for each GPU, and a few that may be just ending.
    assert!(threads() <= before + 6, "{} threads", threads());
}
