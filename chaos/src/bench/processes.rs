//! What a scheduler's own processes use, as `/proc` tells it.

use std::{fs, time::Duration};

/// `root` and all that descend from it, if their names start with one of `names`.
pub fn family(root: u32, names: &[&str]) -> Vec<u32> {
    let (mut all, mut next) = (vec![root], 0);
    while let Some(&pid) = all.get(next) {
        all.extend(of_each_thread(pid, "children").iter().flat_map(|text| text.split(' ').flat_map(str::parse::<u32>)));
        next += 1;
    }
    all.retain(|&pid| names.iter().any(|name| read(pid, "comm").starts_with(name)));
    all
}

/// A line of `status` or `smaps_rollup`, such as `VmRSS` or `Pss`, summed.
pub fn mib(pids: &[u32], file: &str, key: &str) -> f64 {
    let kib = |&pid: &u32| {
        let text = read(pid, file);
        text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
    };
    pids.iter().filter_map(kib).fold(0.0, |sum, kib: f64| sum + kib / 1024.0)
}

/// Of the threads that live now.
pub fn cpu_time(pids: &[u32]) -> Duration {
    let lines = pids.iter().flat_map(|&pid| of_each_thread(pid, "schedstat"));
    Duration::from_nanos(lines.filter_map(|line| line.split(' ').next()?.parse::<u64>().ok()).sum())
}

fn read(pid: u32, file: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default()
}

fn of_each_thread(pid: u32, file: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read_to_string(thread.path().join(file)).ok()).collect()
}
