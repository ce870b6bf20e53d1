use std::process::Command;

use peerq_gpu::{Utilization, Vendor, probe, visible_devices};
use tempfile::TempDir;

use crate::*;

const NODES: &str = "sys/class/kfd/kfd/topology/nodes";

/// A CPU, an MI250X, a desktop card earlier on the bus, and a display adapter that kfd does not list.
fn machine() -> (TempDir, Sources) {
    let root = tempfile::tempdir().unwrap();
    write(&root, &format!("{NODES}/0/gpu_id"), "0");
    add_node(&root, 1, 0xc100, 129, "device_id 29704");
    add_node(&root, 2, 0x0300, 130, "unique_id 0\ngfx_target_version 110000");
    for (file, text) in [
        ("128/device/mem_info_vram_total", "536870912"),
        ("129/device/unique_id", "ab12cd34ef56"),
        ("129/device/product_name", "AMD Instinct MI250X OAM"),
        ("129/device/mem_info_vram_total", "68702699520"),
        ("129/device/mem_info_vram_used", "1073741824"),
        ("129/device/gpu_busy_percent", "87"),
        ("129/device/numa_node", "3"),
        ("129/device/drm/card1/dev", "226:1"),
        ("130/device/gpu_busy_percent", "garbage"),
        ("130/device/numa_node", "-1"),
    ] {
        write(&root, &format!("sys/class/drm/renderD{file}"), text);
    }
    let sources = Sources { nvml_library: root.path().join("none.so"), ..Sources::under(&root) };
    (root, sources)
}

fn add_node(root: &TempDir, node: u32, location: u16, render_minor: u32, more: &str) {
    let properties =
        format!("simd_count 440\nlocation_id {location}\ndomain 0\ndrm_render_minor {render_minor}\n{more}");
    write(root, &format!("{NODES}/{node}/properties"), &properties);
    write(root, &format!("{NODES}/{node}/gpu_id"), &(node * 1000).to_string());
}

#[test]
fn gpus_that_kfd_lists_are_found_in_pci_order_and_numbered_in_kfds() {
    let (root, sources) = machine();
    let snapshot = probe(&sources, DEADLINE);
    assert_eq!(uuids(&snapshot), ["AMD-0000:03:00.0", "GPU-0000ab12cd34ef56"]);
    assert_eq!(each(&snapshot, |gpu| (gpu.kind.as_str(), gpu.numa_node)), [("gfx1100", None), ("mi250x", Some(3))]);
    assert_eq!(snapshot.gpus[0].reading, Utilization::default());
    let instinct = &snapshot.gpus[1];
    assert_eq!((instinct.vendor, instinct.memory_mib), (Vendor::Amd, Some(65520)));
    assert_eq!(instinct.own_files, ["dev/dri/renderD129", "dev/dri/card1"].map(|file| root.path().join(file)));
    assert_eq!(instinct.reading, Utilization { use_percent: Some(87), memory_used_mib: Some(1024), processes: None });
    assert_eq!(
        visible_devices(&snapshot.gpus, &[&instinct.uuid], false),
        [("ROCR_VISIBLE_DEVICES".into(), "0".into())]
    );
}

#[test]
fn a_process_counts_only_where_it_has_memory_or_a_queue() {
    let (root, sources) = machine();
    for (file, text) in
        [("7/vram_1000", "2097152"), ("7/vram_2000", "0"), ("8/vram_1000", "0"), ("8/queues/0/gpuid", "2000")]
    {
        write(&root, &format!("sys/class/kfd/kfd/proc/{file}"), text);
    }
    write(&root, "proc/7/status", "Name:\tpython\nUid:\t1000\t1000\t1000\t1000");
    let snapshot = probe(&sources, DEADLINE);
    let found = each(&snapshot, |gpu| {
        Vec::from_iter(gpu.reading.processes.iter().flatten().map(|p| (p.pid, p.uid, p.memory_mib)))
    });
    assert_eq!(found, [[(8, None, None)], [(7, Some(1000), Some(2))]]);
}

#[test]
fn partitions_of_one_board_are_told_apart() {
    let (root, sources) = machine();
    for node in [3, 4] {
        add_node(&root, node, 0xe000 + node as u16 - 3, 140 + node, "unique_id 255\ndevice_id 29857");
        write(&root, &format!("{NODES}/{node}/mem_banks/0/properties"), "heap_type 1\nsize_in_bytes 25769803776");
    }
    let snapshot = probe(&sources, DEADLINE);
    assert_eq!(uuids(&snapshot)[2..], ["GPU-00000000000000ff", "GPU-00000000000000ff-4"]);
    assert_eq!(each(&snapshot, |gpu| (gpu.kind.as_str(), gpu.memory_mib))[2..], [("mi300x", Some(24576)); 2]);
}

#[test]
fn a_gpu_keeps_its_identity_through_a_reset_and_goes_when_kfd_drops_it() {
    let (root, sources) = machine();
    let watcher = Watcher::start(sources);
    let before = watcher.now();
    fs::remove_dir_all(root.path().join("sys/class/drm/renderD129")).unwrap();
    assert_eq!(watcher.now().gpus[1], Gpu { reading: Utilization::default(), ..before.gpus[1].clone() });
    fs::remove_dir_all(root.path().join(NODES).join("1")).unwrap();
    assert_eq!(each(&watcher.now(), |gpu| (gpu.kind.clone(), gpu.number)), [("gfx1100".into(), Some(0))]);
}

#[test]
fn a_read_that_blocks_takes_only_its_own_gpu() {
    let (root, sources) = machine();
    let watcher = Watcher::start(sources);
    watcher.now();
    // Opening a pipe that has no writer blocks, as a read of a wedged GPU does.
    let pipe = root.path().join("sys/class/drm/renderD130/device/mem_info_vram_used");
    assert!(Command::new("mkfifo").arg(pipe).status().unwrap().success());
    let snapshot = watcher.now();
    assert_eq!(each(&snapshot, |gpu| gpu.fault.clone()), [Some(Fault::Unresponsive), None]);
    assert_eq!(snapshot.gpus[1].reading.use_percent, Some(87));
}

#[test]
fn a_node_with_garbled_properties_is_reported() {
    let (root, sources) = machine();
    write(&root, &format!("{NODES}/1/properties"), "location_id 99999999999");
    let snapshot = probe(&sources, DEADLINE);
    assert_eq!(uuids(&snapshot), ["AMD-0000:03:00.0"]);
    assert!(snapshot.problems[0].starts_with("the AMD GPU at kfd node 1 is not used"));
}
