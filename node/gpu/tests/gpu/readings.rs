use std::os::unix::fs::MetadataExt;

use peerq_gpu::{Process, Utilization, probe};

use crate::stand_in::{FakeProcess, code};
use crate::*;

#[test]
fn a_refresh_sees_what_changed_before_it() {
    let (machine, watcher) = watch(a100s(&["GPU-a"]));
    for step in 1..=20 {
        machine.change(|script| (script.gpu("GPU-a").use_percent, script.gpu("GPU-a").used_mib) = (Some(step), 700));
        let expected =
            Utilization { use_percent: Some(step as u8), memory_used_mib: Some(700), processes: Some(vec![]) };
        assert_eq!(watcher.now().gpus[0].reading, expected);
    }
}

#[test]
fn only_compute_processes_hold_a_gpu() {
    let graphics = |process| FakeProcess { graphics: true, ..process };
    let mut script = a100s(&["GPU-a"]);
    script.gpu("GPU-a").processes = vec![
        FakeProcess::foreign(30, 1000, "blender", 900),
        graphics(FakeProcess::foreign(30, 1000, "blender", 900)),
        graphics(FakeProcess::foreign(20, 1001, "firefox", 80)),
        FakeProcess::foreign(10, 0, "Xorg", 4),
        FakeProcess { pid: u32::MAX, ..FakeProcess::default() },
    ];
    let process = |pid, uid, command: &str, memory_mib, graphics_only| Process {
        pid,
        uid: Some(uid),
        command: Some(command.into()),
        memory_mib: Some(memory_mib),
        graphics_only,
    };
    let expected = vec![
        process(10, 0, "Xorg", 4, true),
        process(20, 1001, "firefox", 80, true),
        process(30, 1000, "blender", 900, false),
        Process { pid: u32::MAX, uid: None, command: None, memory_mib: None, graphics_only: false },
    ];
    assert_eq!(probe(&sources(&StandIn::new(script)), DEADLINE).gpus[0].reading.processes, Some(expected));
}

#[test]
fn an_instance_has_its_own_memory_and_processes_and_no_use_figure() {
    let mut script = Script::with([FakeGpu::a100("GPU-a").mig(&["3g.20gb"; 2])]);
    script.instance("MIG-a-1").used_mib = 300;
    script.instance("MIG-a-1").processes.push(FakeProcess::real(std::process::id(), 256));
    let machine = StandIn::new(script);
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(
        each(&snapshot, |gpu| (gpu.reading.use_percent, gpu.reading.memory_used_mib)),
        [(None, Some(0)), (None, Some(300))]
    );
    let users = each(&snapshot, |gpu| Vec::from_iter(gpu.reading.processes.as_ref().unwrap().iter().map(|p| p.uid)));
    assert_eq!(users, [vec![], vec![Some(machine.root().metadata().unwrap().uid())]]);
}

#[test]
fn a_failed_reading_is_unknown_and_changes_no_inventory() {
    let (machine, watcher) = watch(a100s(&["GPU-a", "GPU-b"]));
    let before = watcher.now();
    machine.change(|script| {
        for call in ["UtilizationRates", "MemoryInfo_v2", "ComputeRunningProcesses_v3"] {
            script.fail(&format!("nvmlDeviceGet{call}"), "GPU-a", code::UNKNOWN);
        }
    });
    let after = watcher.now();
    assert_eq!(after.gpus, [Gpu { reading: Utilization::default(), ..before.gpus[0].clone() }, before.gpus[1].clone()]);
    assert_eq!(after.problems.iter().filter(|problem| problem.starts_with("GPU-a: cannot read its ")).count(), 3);
}

#[test]
fn unsupported_and_impossible_readings_are_unknown_without_complaint() {
    let machine = StandIn::new(Script::with([
        FakeGpu { use_percent: None, ecc_errors: None, ..FakeGpu::a100("GPU-a") },
        FakeGpu { use_percent: Some(u32::MAX), used_mib: 1 << 40, ..FakeGpu::a100("GPU-b") },
    ]));
    machine.change(|script| script.fail("nvmlDeviceGetMemoryInfo_v2", "GPU-a", code::NOT_SUPPORTED));
    let snapshot = probe(&sources(&machine), DEADLINE);
    assert_eq!(each(&snapshot, |gpu| (gpu.reading.use_percent, gpu.reading.memory_used_mib)), [(None, None); 2]);
    assert_eq!(each(&snapshot, |gpu| gpu.memory_mib), [None, Some(40960)]);
    assert_eq!(snapshot.problems, [""; 0]);
}
