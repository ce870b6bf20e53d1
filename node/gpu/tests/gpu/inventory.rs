use peerq_gpu::{Driver, Vendor, denied_files, probe, visible_devices};

use crate::stand_in::code;
use crate::*;

#[test]
fn gpus_are_listed_in_pci_order_with_the_files_of_their_minors() {
    let machine = StandIn::new(Script::with([
        FakeGpu { bus: Some(0xca), minor: Some(0), numa_node: None, ..FakeGpu::new("GPU-b", "Tesla T4", 15360) },
        FakeGpu {
            bus: Some(0x3b),
            minor: Some(5),
            numa_node: Some(1),
            ..FakeGpu::new("GPU-a", "NVIDIA H100 PCIe", 81559)
        },
    ]));
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(snapshot.driver, Driver::Loaded { version: "550.54.15".into() });
    assert_eq!(uuids(&snapshot), ["GPU-a", "GPU-b"]);
    assert_eq!(each(&snapshot, |gpu| gpu.kind.as_str()), ["h100-80gb", "t4"]);
    assert_eq!(each(&snapshot, |gpu| gpu.numa_node), [Some(1), None]);
    let first = &snapshot.gpus[0];
    assert_eq!(
        (first.vendor, first.model.as_str(), first.memory_mib),
        (Vendor::Nvidia, "NVIDIA H100 PCIe", Some(81559))
    );
    assert_eq!(denied_files(&snapshot.gpus, &["GPU-b"]), [machine.root().join("dev/nvidia5")]);
    assert_eq!(visible_devices(&snapshot.gpus, &["GPU-b"], false)[0].1, "1");
    assert!(snapshot.problems.is_empty() && snapshot.unlisted_files.is_empty(), "{snapshot:?}");
}

#[test]
fn mig_instances_replace_their_parent() {
    let parent = FakeGpu { minor: Some(2), ..FakeGpu::a100("GPU-a").mig(&["3g.20gb", "1g.5gb"]) };
    let machine = StandIn::new(Script::with([parent, FakeGpu::a100("GPU-b")]));
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(uuids(&snapshot), ["MIG-a-0", "MIG-a-1", "GPU-b"]);
    assert_eq!(each(&snapshot, |gpu| gpu.kind.as_str()), ["3g.20gb", "1g.5gb", "a100-40gb"]);
    assert_eq!(each(&snapshot, |gpu| gpu.number), [None, None, Some(1)]);
    let (first, dev) = (&snapshot.gpus[0], machine.root().join("dev"));
    assert_eq!((first.mig_parent.as_deref(), first.memory_mib, first.numa_node), (Some("GPU-a"), Some(20224), Some(0)));
    assert_eq!(first.own_files, [dev.join("nvidia-caps/nvidia-cap282"), machine.device_file("MIG-a-0")]);
    assert_eq!(first.shared_files, [dev.join("nvidia2")]);
    assert!(snapshot.gpus.iter().flat_map(Gpu::files).all(|file| file.exists()));
}

#[test]
fn compute_instances_share_the_file_of_their_gpu_instance() {
    let mut script = Script::with([FakeGpu::a100("GPU-a").mig(&["1c.3g.20gb", "2c.3g.20gb"])]);
    let second = script.instance("MIG-a-1");
    (second.gpu_instance, second.compute_instance) = (1, 1);
    let machine = StandIn::new(script);
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(each(&snapshot, |gpu| (gpu.own_files.len(), gpu.shared_files.len())), [(1, 2); 2]);
    assert_eq!(denied_files(&snapshot.gpus, &["MIG-a-0"]), [machine.device_file("MIG-a-1")]);
}

#[test]
fn an_instance_that_cannot_be_fenced_is_reported() {
    let machine = StandIn::new(Script::with([FakeGpu::a100("GPU-a").mig(&["7g.40gb"])]));
    machine.write("proc/driver/nvidia-caps/mig-minors", "config 1");
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(snapshot.problems, ["GPU-a: mig-minors does not list MIG-a-0, so it cannot be fenced"]);
}

#[test]
fn the_inventory_follows_a_new_mig_layout() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| script.gpu("GPU-a").set_mig(&[]));
    let empty = watcher.now();
    assert_eq!(each(&empty, |gpu| (gpu.uuid.as_str(), gpu.number)), [("GPU-b", Some(1))]);
    assert!(empty.problems[0].starts_with("GPU-a: MIG mode is on but there are no instances"));
    assert_eq!(empty.unlisted_files, [machine.device_file("GPU-a")]);

    machine.change(|script| script.gpu("GPU-a").set_mig(&["3g.20gb"; 2]));
    assert_eq!(each(&watcher.now(), |gpu| gpu.kind.clone()), ["3g.20gb", "3g.20gb", "a100-40gb"]);
    machine.change(|script| script.gpu("GPU-a").set_mig(&["1g.5gb"; 7]));
    let seven = watcher.now();
    assert_eq!(seven.gpus.iter().filter(|gpu| gpu.kind == "1g.5gb" && gpu.own_files.len() == 2).count(), 7);
    machine.change(|script| script.gpu("GPU-a").instances = None);
    assert_eq!(uuids(&watcher.now()), ["GPU-a", "GPU-b"]);
}

#[test]
fn gpus_vanish_and_appear() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    machine.change(|script| drop(script.gpus.remove(0)));
    assert_eq!(each(&watcher.now(), |gpu| (gpu.uuid.clone(), gpu.number)), [("GPU-b".into(), Some(0))]);
    machine.change(|script| script.gpus.push(FakeGpu::a100("GPU-c")));
    let snapshot = watcher.now();
    assert_eq!(uuids(&snapshot), ["GPU-b", "GPU-c"]);
    assert_eq!(faults(&snapshot), ["ok"; 2]);
}

#[test]
fn a_gpu_listed_twice_is_counted_once() {
    let snapshot = probe(&sources(&StandIn::new(a100s(&["GPU-a", "GPU-a"]))), DEADLINE);
    assert_eq!(uuids(&snapshot), ["GPU-a"]);
    assert_eq!(snapshot.problems, ["the driver lists GPU-a more than once; it is counted once"]);
}

fn linked() -> Script {
    let mut script = a100s(&["a", "b", "c", "d", "e", "f", "g"]);
    script.gpu("a").nvlinks.push("b".into());
    script.gpu("b").nvlinks.push("a".into());
    ["c", "d", "e", "g"].iter().for_each(|uuid| script.gpu(uuid).nvswitch = true);
    script.gpu("g").set_mig(&["7g.40gb"]);
    script
}

const PEERS: [&str; 7] = ["b", "a", "d e", "c e", "c d", "", ""];

#[test]
fn nvlink_peers_are_direct_or_on_the_switch() {
    let snapshot = probe(&sources(&StandIn::new(linked())), DEADLINE);
    assert_eq!(each(&snapshot, |gpu| gpu.nvlink_peers.join(" ")), PEERS);
}

#[test]
fn an_old_driver_gives_the_same_inventory_and_readings() {
    let mut script = linked();
    script.gpu("a").processes.push(stand_in::FakeProcess::foreign(7, 1000, "python", 512));
    let machine = StandIn::new(script);
    let new = probe(&sources(&machine), DEADLINE);
    machine.change(|script| {
        for call in
            ["MemoryInfo_v2", "ComputeRunningProcesses_v3", "GraphicsRunningProcesses_v3", "NvLinkRemoteDeviceType"]
        {
            script.fail(&format!("nvmlDeviceGet{call}"), "*", code::FUNCTION_NOT_FOUND);
        }
    });
    assert_eq!(probe(&sources(&machine), DEADLINE).gpus, new.gpus);
}

#[test]
fn an_instance_whose_name_has_no_profile_is_named_by_its_sizes() {
    let (machine, watcher) = watch(Script::with([FakeGpu::a100("GPU-a").mig(&["3g.20gb", "1g.5gb"])]));
    machine.change(|script| script.fail("nvmlDeviceGetName", "*", code::NOT_SUPPORTED));
    let snapshot = watcher.now();
    assert_eq!(each(&snapshot, |gpu| gpu.kind.as_str()), ["3g.20gb", "1g.5gb"]);
    assert_eq!(snapshot.gpus[0].model, "NVIDIA A100-SXM4-40GB");
}

#[test]
fn the_stand_ins_device_files_are_real_nodes_for_root() {
    use std::os::unix::fs::MetadataExt;
    let machine = StandIn::new(Script::with([FakeGpu { node_minor: Some(9), ..FakeGpu::a100("GPU-a") }]));
    // Asked of the system and not of the stand-in, so that a stand-in that makes no nodes fails instead of skipping.
    let probe = machine.root().join("probe");
    if !std::process::Command::new("mknod").arg(&probe).args(["c", "1", "3"]).output().unwrap().status.success()
        || fs::File::open(&probe).is_err()
    {
        return skip("root, and a temporary folder that allows device nodes");
    }
    assert!(machine.has_real_devices());
    assert_eq!(machine.device_file("GPU-a").metadata().unwrap().rdev(), 120 << 8 | 9);
}
