//! The fence, on whichever cgroups this machine has. `qemu-v2.sh` runs these on pure v2.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command as Process,
    time::Duration,
};

use nix::{
    mount::{MsFlags, mount},
    sched::sched_getaffinity,
    sys::stat::{Mode, SFlag, makedev, mknod},
    unistd::Pid,
};
use peerq_supervisor::protocol::*;

use crate::harness::*;

const MIB: u64 = 1 << 20;

pub fn fenced() -> Option<Node> {
    (!lacks_root()).then(Node::start).filter(|node| !lacks(node.hello.fences_devices, "writable cgroups"))
}

fn limited(node: &mut Node, script: &str, limit: impl FnOnce(&mut Limits)) -> Launch {
    let mut job = node.job(script);
    limit(&mut job.limits);
    job
}

#[test]
fn a_job_opens_its_own_device_and_no_other() {
    if lacks_private_mounts() {
        return;
    }
    let Some(mut node) = fenced() else { return };
    // The temporary folder may be mounted `nodev`.
    let dev = node.work.join("dev");
    fs::create_dir(&dev).unwrap();
    mount(Some("dev"), &dev, Some("tmpfs"), MsFlags::empty(), None::<&str>).unwrap();
    // This major is reserved for experiments, so an open that is allowed finds no driver.
    for (name, minor) in [("gpu0", 0), ("gpu1", 1), ("alias1", 1)] {
        mknod(&dev.join(name), SFlag::S_IFCHR, Mode::S_IRWXU, makedev(120, minor)).unwrap();
    }
    let script = "for name in gpu0 gpu1 alias1; do cat dev/$name 2>&1 | grep -q 'not permitted' && echo $name; done
        head -c1 /dev/zero >/dev/null";
    let many: Vec<&str> = ["gpu0", "gpu1", "vanished"].repeat(100);
    for (denied, refused) in [
        (&["gpu1"][..], "gpu1\nalias1\n"),
        (&[], ""),
        (&["gpu0"], "gpu0\n"),
        (&["gpu1"], "gpu1\nalias1\n"),
        (&many, "gpu0\ngpu1\nalias1\n"),
    ] {
        let job =
            limited(&mut node, script, |limits| limits.denied_devices = denied.iter().map(|n| dev.join(n)).collect());
        assert_eq!(node.output_of(job), refused);
    }
    // A device that is denied late stays denied to that run alone.
    let job = node.job(&format!("until [ -e go ]; do sleep 0.01; done; {script}"));
    let (run, _) = node.begin(job);
    (0..100).for_each(|_| node.send(Command::Deny { run, devices: vec![dev.join("gpu0"), dev.join("vanished")] }));
    let next = node.job(&format!("{script}; : >go"));
    assert_eq!(node.output_of(next), "");
    node.ending(run);
    assert_eq!(node.first_line(run), "gpu0");
    node.send(Command::Forget { run });
    let next = node.job(script);
    assert_eq!(node.output_of(next), "");

    let job = limited(&mut node, "", |limits| limits.denied_devices = vec![dev.clone()]);
    assert!(matches!(node.finish(job).0.outcome, Outcome::Declined { fault: Fault::Node, .. }));
    nix::mount::umount(&dev).unwrap();
}

#[test]
fn a_job_over_its_memory_dies_as_out_of_memory_and_the_next_does_not() {
    let Some(mut node) = fenced() else { return };
    for script in ["$HELPER fill 100 0; exit 0", "$HELPER fill 100 0; sleep 600"] {
        let job = limited(&mut node, script, |limits| limits.memory_bytes = Some(32 * MIB));
        let (ending, output) = node.finish(job);
        let Outcome::OutOfMemory { limit_bytes, peak_bytes: Some(peak) } = ending.outcome else { panic!("{ending:?}") };
        assert!(limit_bytes == Some(32 * MIB) && peak > 30 * MIB);
        assert!(output.contains("ran out of memory (limit 32.0 MiB, peak 3"), "{output}");
    }
    for (script, limit) in [("$HELPER fill 8 0", Some(32 * MIB)), ("$HELPER fill 64 0", None)] {
        let job = limited(&mut node, script, |limits| limits.memory_bytes = limit);
        assert_eq!(node.output_of(job), "");
    }
}

#[test]
fn a_job_cannot_pass_its_limit_on_processes() {
    let Some(mut node) = fenced() else { return };
    let script = "#!/bin/sh\nfor n in 1 2 3 4 5 6 7 8; do sleep 600 & echo $n; done 2>/dev/null";
    let job = limited(&mut node, script, |limits| limits.processes = Some(4));
    assert_eq!(node.finish(job).1, "1\n2\n3\n");
}

#[test]
fn a_job_is_held_to_its_cores() {
    let Some(mut node) = fenced() else { return };
    let ours = sched_getaffinity(Pid::from_raw(0)).unwrap();
    let cores: Vec<u32> = (0..1024).filter(|&core| ours.is_set(core as usize).unwrap()).collect();
    if lacks(std::thread::available_parallelism().unwrap().get() > 1, "two cores") {
        return;
    }
    let script = format!("taskset -c {},{} grep Cpus_allowed_list /proc/self/status", cores[0], cores[1]);
    let bind = |core| move |l: &mut Limits| l.binding = Some(Binding { cores: vec![core], memory_nodes: vec![0] });
    let job = limited(&mut node, &script, bind(cores[1]));
    assert_eq!(node.output_of(job), format!("Cpus_allowed_list:\t{}\n", cores[1]));
    let job = limited(&mut node, "", bind(1_000_000));
    assert!(matches!(node.finish(job).0.outcome, Outcome::Declined { fault: Fault::Node, .. }));

    let script = "cd /sys/fs/cgroup; cat .$PEERQ_CGROUP/cpu.max 2>/dev/null ||
        cat cpu$(sed -n 's/.*[:,]cpu\\(,[a-z]*\\)*://p' /proc/self/cgroup)/cpu.cfs_quota_us";
    let job = limited(&mut node, script, |limits| limits.cores = Some(1));
    assert_eq!(node.output_of(job).split_whitespace().next(), Some("100000"));
}

pub fn check_detached_children(node: &mut Node) {
    let job = node.job(&format!("{DETACHING} : >ready; sleep 600"));
    let (staying, handle) = node.begin(job);
    let spared = node.first_line(staying).parse().unwrap();
    eventually("the first job is ready", || node.work.join("ready").exists());
    assert_eq!(peerq_supervisor::run_of(spared, [(staying, &handle)]), Some(staying));
    assert_eq!(peerq_supervisor::run_of(node.hello.pid, [(staying, &handle)]), None);

    let job = node.job(DETACHING);
    let (ending, output) = node.finish(job);
    assert_eq!((ending.outcome, ending.withheld), (exited(0), None));
    assert!(!is_alive(output.trim().parse().unwrap()) && is_alive(spared));
}

#[test]
fn detached_children_die_with_their_own_job_only() {
    check_detached_children(&mut Node::start());
}

#[test]
fn a_container_under_the_jobs_cgroup_belongs_to_it_and_dies_with_it() {
    let Some(mut node) = fenced() else { return };
    let job = node.job("echo $PEERQ_CGROUP; until [ -e go ]; do sleep 0.01; done");
    let (run, handle) = node.begin(job);
    let mount = ["/sys/fs/cgroup/devices", "/sys/fs/cgroup"].into_iter().find(|path| Path::new(path).exists()).unwrap();
    let container = PathBuf::from(format!("{mount}{}/container", node.first_line(run)));
    let mut process = Process::new("sleep").arg("600").spawn().unwrap();
    fs::create_dir(&container).unwrap();
    fs::write(container.join("cgroup.procs"), process.id().to_string()).unwrap();
    assert_eq!(peerq_supervisor::run_of(process.id(), [(run, &handle)]), Some(run));
    fs::write(node.work.join("go"), "").unwrap();
    assert_eq!(node.ending(run).withheld, None);
    assert!(!process.wait().unwrap().success());
    node.send(Command::Forget { run });
    eventually("its cgroup is removed", || !container.exists());
}

#[test]
fn a_reused_cgroup_starts_its_counts_afresh() {
    let Some(mut node) = fenced() else { return };
    let mut measure = |script: &str| {
        let job = node.job(&format!("echo $PEERQ_CGROUP; {script}"));
        let (ending, cgroup) = node.finish(job);
        (ending.usage.cpu_time.unwrap(), ending.usage.peak_memory_bytes.unwrap(), cgroup)
    };
    // The first run is charged for loading the programs, which may keep its cgroup out of the pool.
    measure("$HELPER fill 1 0; sh -c :");
    let spin = "sh -c 'ulimit -St 2; while :; do :; done' >/dev/null 2>&1";
    let heavy =
        measure(&format!("exec 2>/dev/null; $HELPER fill 40 1500 & $HELPER fill 40 1500; wait; ulimit -c 0; {spin}"));
    let light = measure("");
    assert_eq!(heavy.2, light.2);
    assert!(heavy.0 > Duration::from_millis(1500) && light.0 < heavy.0 / 2, "{heavy:?} {light:?}");
    assert!(heavy.1 >= 80 * MIB && light.1 < 20 * MIB, "{heavy:?} {light:?}");
}

#[test]
fn what_a_job_leaves_in_shared_memory_is_not_charged_to_the_next() {
    let Some(mut node) = fenced() else { return };
    let shared = tempfile::tempdir_in("/dev/shm").unwrap();
    for name in ["a", "b", "c"] {
        let script = format!("head -c 20000000 /dev/zero >{}/{name}", shared.path().display());
        let job = limited(&mut node, &script, |limits| limits.memory_bytes = Some(32 * MIB));
        assert_eq!(node.output_of(job), "");
    }
}

#[test]
fn page_cache_counts_as_writing_and_not_as_memory() {
    let Some(mut node) = fenced() else { return };
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let job = node.job(&format!("head -c 64000000 /dev/zero >{}/file; sleep 0.3", disk.path().display()));
    let usage = node.finish(job).0.usage;
    assert!(usage.peak_memory_bytes.unwrap() < 20 * MIB && usage.written_bytes.unwrap() >= 64_000_000, "{usage:?}");
}

#[test]
fn a_run_ends_though_a_process_cannot_be_killed_and_is_released_when_it_dies() {
    let Some(mut node) = fenced() else { return };
    let job = node.command(&["sleep", "600"]);
    let (run, handle) = node.begin(job);
    if lacks(cgroup_of(&handle).join("freezer.state").exists(), "the v1 freezer") {
        return;
    }
    // Beside the supervisor's cgroups, where it will not thaw it.
    let trap = tempfile::tempdir_in(cgroup_of(&handle).ancestors().nth(2).unwrap()).unwrap().keep();
    let state = trap.join("freezer.state");
    fs::write(trap.join("cgroup.procs"), handle.pid.to_string()).unwrap();
    fs::write(&state, "FROZEN").unwrap();
    eventually("it is frozen", || fs::read_to_string(&state).unwrap() == "FROZEN\n");

    node.send(Command::Kill { run, cause: Cause::Cancelled });
    let ending = node.ending(run);
    node.send(Command::Forget { run });
    node.reconnect();
    fs::write(&state, "THAWED").unwrap();
    assert_eq!(node.released(run), None);
    fs::remove_dir(trap).unwrap();
    assert_eq!(ending.outcome, stopped(9, Cause::Cancelled));
    assert_eq!(ending.withheld, Some(Withheld::Unkillable { pids: vec![handle.pid] }));
    assert_eq!(node.hello.runs, [(run, State::Ended(ending))]);
}

/// It makes cgroups at the root of the machine, so only `qemu-v2.sh` runs it.
#[test]
#[ignore = "needs a machine of its own with pure cgroup v2"]
fn in_a_delegated_cgroup_only_our_own_processes_are_moved() {
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory +pids +cpu +cpuset").unwrap();
    let start_in = |unit: &str| {
        let enter = format!("mkdir -p {unit}; echo $$ >{unit}/cgroup.procs; exec $0 parent $1");
        Node::start_with(0, |dir| Process::new("sh").args(["-c", &enter, BINARY]).arg(dir).spawn().unwrap())
    };
    let cgroup = |pid: u32| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let lacks_memory = |node: &Node| node.hello.not_enforced.iter().any(|gap| gap.what.starts_with("Memory limits"));

    // The second time, it starts where a restarted daemon would.
    for unit in ["/sys/fs/cgroup/alone", "/sys/fs/cgroup/alone/peerq-daemon"] {
        let mut node = start_in(unit);
        assert_eq!([node.process.id(), node.hello.pid].map(cgroup), ["0::/alone/peerq-daemon\n"; 2]);
        let job = limited(&mut node, "$HELPER fill 100 0", |limits| limits.memory_bytes = Some(32 * MIB));
        assert_eq!(node.hello.not_enforced, []);
        assert!(matches!(node.finish(job).0.outcome, Outcome::OutOfMemory { .. }));
    }

    // Without root, a cgroup that is the user's own gives all but the device filter.
    let enter = "u=/sys/fs/cgroup/user; mkdir $u; chown -R nobody $u; echo $$ >$u/cgroup.procs";
    let enter = format!("{enter}; exec su nobody -c \"exec $0 parent $1\"");
    let mut node =
        Node::start_with(NOBODY, |dir| Process::new("sh").args(["-c", &enter, BINARY]).arg(dir).spawn().unwrap());
    let gaps: Vec<&str> = node.hello.not_enforced.iter().filter(|gap| gap.in_cgroups).map(|gap| &*gap.what).collect();
    assert_eq!(gaps, ["A job can open GPUs that it was not given."]);
    let job = limited(&mut node, "$HELPER fill 100 0", |limits| limits.memory_bytes = Some(32 * MIB));
    assert!(matches!(node.finish(job).0.outcome, Outcome::OutOfMemory { .. }));

    let mut stranger = Process::new("sleep").arg("600").spawn().unwrap();
    fs::create_dir("/sys/fs/cgroup/shared").unwrap();
    fs::write("/sys/fs/cgroup/shared/cgroup.procs", stranger.id().to_string()).unwrap();
    let mut node = start_in("/sys/fs/cgroup/shared");
    assert_eq!([stranger.id(), node.hello.pid].map(cgroup), ["0::/shared\n"; 2]);
    assert!(lacks_memory(&node) && node.hello.fences_devices);
    check_detached_children(&mut node);
    stranger.kill().unwrap();
    stranger.wait().unwrap();
}
