//! A job opens its own GPUs and no others. `qemu-v2.sh` runs these on pure cgroup v2 too.

use std::fs;

use super::*;

fn try_gpus(machine: &StandIn, uuids: &[&str]) -> String {
    try_devices(uuids.iter().map(|uuid| machine.device_file(uuid)))
}

#[test]
fn a_job_cannot_open_another_jobs_gpu_whatever_it_calls_visible() {
    let (machine, cluster) = one_node(&[], a100s(3));
    if !can_fence(&machine) {
        return;
    }
    let (node, devices) = (&cluster[0], try_gpus(&machine, &["GPU-0", "GPU-1", "GPU-2"]));
    assert_eq!(hold(&cluster, &["--gpus", "1"]).uuids, "GPU-0");
    let shell = format!("echo $PEERQ_GPU_UUIDS $CUDA_VISIBLE_DEVICES; export CUDA_VISIBLE_DEVICES=0,1,2; {devices}");
    assert_eq!(output(node, &["--gpus", "1"], &shell), "GPU-1 0\ndenied open denied");
    let as_a_user = node.run_as(NOBODY, &["run", "--gpus", "2", "--", "sh", "-c", &shell]);
    assert_eq!(as_a_user.ok(), "GPU-1,GPU-2 0,1\ndenied open open\n");

    // A job that asked for none opens none, and does not inherit the submitter's.
    let shell = format!("echo \"[${{CUDA_VISIBLE_DEVICES-unset}}]\"; {devices}");
    let without = Outcome::of(node.command(&["run", "--", "sh", "-c", &shell]).env("CUDA_VISIBLE_DEVICES", "1"));
    assert_eq!(without.ok(), "[]\ndenied denied denied\n");
}

#[test]
fn each_rank_has_its_own_default_gpu_and_opens_its_siblings_but_no_other_jobs() {
    let (machine, cluster) = one_node(&[], a100s(3));
    if !can_fence(&machine) {
        return;
    }
    let node = &cluster[0];
    hold(&cluster, &["--gpus", "1"]);
    let devices = try_gpus(&machine, &["GPU-0", "GPU-1", "GPU-2"]);
    cluster.write("rank.sh", format!("echo $PEERQ_RANK $CUDA_VISIBLE_DEVICES $({devices})"));
    let binary = crate::support::BINARY;
    let native = format!("{binary} run --gpus 2 -- {binary} step --ranks 2 --gpus-per-rank 1");
    for launcher in ["srun -n2 --gpus-per-task=1", &native] {
        let seen = node.shell(&format!("{launcher} -- sh rank.sh | sort")).ok();
        assert_eq!(seen, "0 0 denied open open\n1 1 denied open open\n", "{launcher}");
    }
}

#[test]
fn a_slice_opens_its_card_and_not_its_sibling() {
    let (machine, cluster) = one_node(&[], Script::with([FakeGpu::a100("GPU-0").mig(&["3g.20gb"; 2])]));
    if !can_fence(&machine) {
        return;
    }
    let devices = try_gpus(&machine, &["GPU-0", "MIG-0-0", "MIG-0-1"]);
    assert_eq!(output(&cluster[0], &["--gpus", "3g.20gb:1"], &devices), "open open denied");
    assert_eq!(output(&cluster[0], &[], &devices), "denied denied denied");
}

#[test]
fn a_running_job_is_fenced_from_gpus_that_appear_later() {
    let (machine, cluster) = one_node(&[], a100s(1));
    if !can_fence(&machine) {
        return;
    }
    let node = &cluster[0];
    let devices = try_devices((0..3).map(|minor| machine.root().join(format!("dev/nvidia{minor}"))));
    let shell = format!("echo >ready; {AWAIT_GO}; {devices}");
    let id = node.submit(&["--gpus", "1", "--cpus", "1", "--mem", "64M"], &shell);
    cluster.await_line("ready");
    machine.change(|script| script.gpus.push(FakeGpu::a100("GPU-1")));
    await_states(node, "busy free");
    // The next comes while the daemon is away.
    node.kill();
    machine.change(|script| script.gpus.push(FakeGpu::a100("GPU-2")));
    node.start();
    assert_eq!(output(node, &["--gpus", "2"], &format!("{devices}; : >go")), "denied open open");
    node.finished(&id);
    assert_eq!(node.run(&["logs", &id]).ok(), "open denied denied\n");
}

#[test]
fn gpus_that_a_broken_driver_cannot_list_are_closed_to_all() {
    let mut script = a100s(1);
    script.fail("nvmlInit_v2", "*", stand_in::code::VERSION_MISMATCH);
    let (machine, cluster) = one_node(&[], script);
    if can_fence(&machine) {
        assert_eq!(output(&cluster[0], &[], &try_gpus(&machine, &["GPU-0"])), "denied");
    }
}

#[test]
fn what_training_needs_still_works_inside() {
    let (machine, cluster) = one_node(&[], a100s(2));
    if !can_fence(&machine) {
        return;
    }
    let node = &cluster[0];
    machine.device("dev/infiniband/uverbs0", None);
    let common = try_devices(["dev/infiniband/uverbs0", "dev/nvidiactl"].map(|file| machine.root().join(file)));
    let shell = format!("umask; ulimit -n; f=$(mktemp /dev/shm/peerq-XXXXXX) && rm $f && {common}; ulimit -l");
    let mut submitter = std::process::Command::new("sh");
    let submit = "umask 027; ulimit -Sn 777; exec \"$0\" run --gpus 1 -- sh -c \"$1\"";
    submitter.args(["-c", submit]).arg(node.command(&[]).get_program()).arg(shell);
    let seen = Outcome::of(submitter.env("PEERQ_DIR", &node.dir).current_dir(&cluster.work)).ok();
    assert_has(&seen, "0027\n777\nopen open\n");

    // Root in a container may lack the right to lift the limit on locked memory, and must then say so.
    const CAP_SYS_RESOURCE: u64 = 1 << 24;
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let rights = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:\t")?, 16).ok());
    let is_unlimited = seen.ends_with("unlimited\n");
    assert!(is_unlimited || rights.unwrap() & CAP_SYS_RESOURCE == 0, "{seen}");
    assert_eq!(screen(node, &["status"]).contains("Jobs can lock only"), !is_unlimited);
}

#[test]
fn a_container_under_the_exported_cgroup_is_fenced_and_dies_with_the_job() {
    let (machine, cluster) = one_node(&[], a100s(2));
    if !can_fence(&machine) {
        return;
    }
    let id = cluster[0].submit(&["--gpus", "1"], "echo $PEERQ_CGROUP >cgroup; exec sleep 600");
    // This is what Docker's daemon does with `--cgroup-parent`.
    let mount = ["/sys/fs/cgroup/devices", "/sys/fs/cgroup"].into_iter().find(|it| fs::exists(it).unwrap()).unwrap();
    let container = format!("{mount}{}/container", cluster.await_line("cgroup"));
    let devices = try_gpus(&machine, &["GPU-0", "GPU-1"]);
    let shell =
        format!("set -e; mkdir {container}; echo $$ >{container}/cgroup.procs; {devices} >seen; exec sleep 600");
    let mut process = std::process::Command::new("sh").args(["-c", &shell]).current_dir(&cluster.work).spawn().unwrap();
    assert_eq!(cluster.await_line("seen"), "open denied");
    cancel(&cluster[0], &id);
    assert!(!process.wait().unwrap().success());
}

#[test]
fn without_root_jobs_get_real_numbers_and_status_says_what_is_not_enforced() {
    let (machine, mut cluster) = (StandIn::new(a100s(2)), Cluster::empty());
    if !has_root() {
        return;
    }
    let mut node = cluster.prepare("a", &[]);
    node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
    fs::create_dir(&node.dir).unwrap();
    std::os::unix::fs::chown(&node.dir, Some(NOBODY), Some(NOBODY)).unwrap();
    node.uid = Some(NOBODY);
    cluster.admit(node);
    let node = &cluster[0];
    hold(&cluster, &["--gpus", "1"]);
    assert_eq!(output(node, &["--gpus", "1"], "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"), "1 PCI_BUS_ID");
    let status = screen(node, &["status"]);
    for gap in ["A job can open GPUs that it was not given", "Memory limits are not", "processes is not limited"] {
        assert_has(&status, gap);
    }
    assert_has(&screen(node, &["doctor"]), "try: run `peerq up` as root");
}
