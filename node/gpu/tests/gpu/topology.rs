use peerq_gpu::{NumaNode, topology};
use tempfile::TempDir;

use crate::*;

fn root(allowed: &str) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    write(&root, "proc/self/status", &format!("Cpus_allowed:\tff\nCpus_allowed_list:\t{allowed}"));
    write(&root, "proc/meminfo", "MemTotal:       16777216 kB\nMemFree: 1 kB");
    root
}

#[test]
fn usable_cores_are_grouped_by_node_with_siblings_adjacent() {
    let root = root("0-6,8-63");
    write(&root, "sys/devices/system/cpu/online", "0-7");
    for core in 0..8 {
        let siblings = format!("{},{}", core % 4, core % 4 + 4);
        write(&root, &format!("sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list"), &siblings);
    }
    for (node, cores) in [(0, "0-1,4-5"), (2, ""), (10, "1-3,6-7")] {
        write(&root, &format!("sys/devices/system/node/node{node}/cpulist"), cores);
    }
    write(&root, "sys/devices/system/node/node0/meminfo", "Node 0 MemTotal:  8388608 kB");
    let expected = [
        NumaNode { id: 0, cores: vec![0, 4, 1, 5], memory_mib: Some(8192) },
        NumaNode { id: 10, cores: vec![2, 6, 3], memory_mib: None },
    ];
    assert_eq!(topology(&Sources::under(&root)).unwrap().nodes, expected);
}

#[test]
fn no_numa_folder_means_one_node() {
    let found = topology(&Sources::under(root("2-4").path())).unwrap();
    assert_eq!(
        (found.nodes, found.memory_mib),
        (vec![NumaNode { id: 0, cores: vec![2, 3, 4], memory_mib: None }], 16384)
    );
}

#[test]
fn a_cgroup_limit_caps_the_memory() {
    for (cgroup, file, limit, expected_mib) in [
        ("0::/a/b", "a/memory.max", "1073741824", 1024),
        ("0::/a/b", "a/b/memory.max", "max", 16384),
        ("4:memory:/outside/the/mount\n0::/", "memory/memory.limit_in_bytes", "2147483648", 2048),
        ("4:memory:/a", "memory/a/memory.limit_in_bytes", "9223372036854771712", 16384),
    ] {
        let root = root("0");
        write(&root, "proc/self/cgroup", cgroup);
        write(&root, &format!("sys/fs/cgroup/{file}"), limit);
        assert_eq!(topology(&Sources::under(&root)).unwrap().memory_mib, expected_mib, "{file}");
    }
}

#[test]
fn missing_facts_are_errors_that_name_the_file() {
    let root = root("nonsense");
    let check = |what: &str, file: &str| {
        let cause = topology(&Sources::under(&root)).unwrap_err().cause;
        assert_eq!(cause, format!("cannot read {what} from {}", root.path().join(file).display()));
    };
    check("which cores are usable", "proc/self/status");
    write(&root, "sys/devices/system/cpu/online", "0");
    write(&root, "proc/meminfo", "MemTotal: lots");
    check("the size of memory", "proc/meminfo");
}

#[test]
fn the_stand_in_shows_the_real_cores_until_told_otherwise() {
    let cores = |sources| Vec::from_iter(topology(&sources).unwrap().nodes.into_iter().map(|node| node.cores));
    let machine = StandIn::new(Script::default());
    let mut real = cores(Sources::under("/")).concat();
    real.sort_unstable();
    assert_eq!(cores(sources(&machine)), [real]);
    machine.set_topology(&[&[0, 1], &[2, 3]], 4096);
    assert_eq!(cores(sources(&machine)), [[0, 1], [2, 3]]);
    assert_eq!(topology(&sources(&machine)).unwrap().memory_mib, 4096);
}
