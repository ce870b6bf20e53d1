//! What a scheduler's own processes use. One that has ended counts as nothing.

use std::time::Duration;

use procfs::process::{Process, Task};

#[derive(Clone, Copy)]
pub enum Memory {
    Resident,
    PeakResident,
    /// Each shared page is divided among those that map it.
    Proportional,
}

/// `root` and all that descend from it, if their names start with one of `names`.
pub fn family(root: u32, names: &[&str]) -> Vec<u32> {
    let (mut all, mut next) = (vec![root], 0);
    while let Some(&pid) = all.get(next) {
        all.extend(threads(pid).flat_map(|thread| thread.children().unwrap_or_default()));
        next += 1;
    }
    let name_of = |pid| Some(process(pid)?.stat().ok()?.comm);
    all.retain(|&pid| name_of(pid).is_some_and(|own| names.iter().any(|name| own.starts_with(name))));
    all
}

pub fn mib(pids: &[u32], memory: Memory) -> f64 {
    let kib = |process: Process| match memory {
        Memory::Resident => process.status().ok()?.vmrss,
        Memory::PeakResident => process.status().ok()?.vmhwm,
        Memory::Proportional => {
            Some(process.smaps_rollup().ok()?.memory_map_rollup.0.first()?.extension.map.get("Pss")? >> 10)
        }
    };
    pids.iter().filter_map(|&pid| kib(process(pid)?)).sum::<u64>() as f64 / 1024.0
}

/// Of the threads that live now.
pub fn cpu_time(pids: &[u32]) -> Duration {
    let times = pids.iter().flat_map(|&pid| threads(pid)).flat_map(|thread| thread.schedstat());
    Duration::from_nanos(times.map(|it| it.sum_exec_runtime).sum())
}

fn process(pid: u32) -> Option<Process> {
    Process::new(pid.try_into().ok()?).ok()
}

fn threads(pid: u32) -> impl Iterator<Item = Task> {
    process(pid).and_then(|process| process.tasks().ok()).into_iter().flatten().flatten()
}
