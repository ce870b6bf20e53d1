//! Taking nodes out of service: by an admin, by a health check, and after a failed epilog.

use std::process::{Child, Stdio};

use super::words;
use crate::support::{AWAIT_GO, Cluster, Node, Outcome, is_alive, until};

/// Starts `peerq drain ... --wait`.
fn drain_and_wait(node: &Node, target: &str) -> Child {
    let mut command = node.command(&words(&format!("drain --wait {target}")));
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

#[track_caller]
fn await_problem(node: &Node, part: &str) {
    until(part, || node.json(&["status"])["problems"].to_string().contains(part));
}

#[test]
fn a_range_is_drained_whole_or_not_at_all_and_the_wait_ends_with_its_last_job() {
    let mut cluster = Cluster::empty();
    ["n1", "n2", "n3"].into_iter().for_each(|name| cluster.add(name, &[]));
    let node = &cluster[2];
    let states = || ["n1", "n2", "n3"].map(|name| node.view_of(name)["state"].clone());
    for (names, cause) in [("n[1-4]", "n4"), ("n[2-1]", "write names as in"), (",", "give a node's name")] {
        node.run(&["drain", names]).refused(cause);
    }
    assert_eq!(states(), ["up"; 3]);
    let id = node.occupy("--on n2");
    let mut waiting = drain_and_wait(node, "n[1-2]");
    node.await_node("n2", "draining");
    node.run(&words("drain n1 --wait")).ok();
    assert_eq!((states(), waiting.try_wait().unwrap()), (["draining", "draining", "up"].map(Into::into), None));
    cluster.write("go", "");
    Outcome::of_child(waiting).ok();
    assert_eq!(node.view_of("n2")["jobs"], 0);
    node.finished(&id);
    node.run(&["undrain", "n[1-2]"]).ok();
    assert_eq!(states(), ["up"; 3]);
}

#[test]
fn a_wait_fails_if_the_node_is_undrained_or_goes_down_and_is_only_for_the_gpu_that_it_names() {
    let mut cluster = Cluster::of(1);
    cluster.add_with_gpus("b", &["a100"; 2]);
    let node = &cluster[0];
    node.occupy("--gpus 1");
    let free = || node.json(&["gpus"]).as_array().unwrap().iter().map(|gpu| gpu["state"] == "free").collect::<Vec<_>>();
    until("one GPU to be held", || free().contains(&false));
    let index = free().iter().position(|is_free| *is_free).unwrap();
    node.run(&words(&format!("drain b --gpu {index} --wait"))).ok();

    let waiting = drain_and_wait(node, "b");
    node.await_node("b", "draining");
    node.run(&["undrain", "b"]).ok();
    Outcome::of_child(waiting).refused("b was put back in service");
    let waiting = drain_and_wait(node, "--all");
    cluster[1].kill();
    Outcome::of_child(waiting).refused("b is down");
}

#[test]
fn a_health_check_takes_its_node_out_and_back() {
    let mut cluster = Cluster::of(1);
    let check = "if test -e hung; then sleep 600 & echo $! >pid; wait; fi
        test ! -e sick || { seq 100000; echo $PEERQ_NODE has no scratch disk >&2; exit 3; }";
    let config = cluster.config_with("hook_timeout = \"3s\"\nhealth_interval = \"1s\"\n", &[("health_check", check)]);
    cluster.add("b", &["--config", &config]);
    let (node, running) = (&cluster[0], cluster[0].occupy("--on b"));
    let sick = cluster.write("sick", "");
    await_problem(node, "failed with exit status 3: b has no scratch disk");
    let waiting = node.submit(&["--on", "b"], "test ! -e sick && test ! -e hung");
    assert!(node.run(&["undrain", "b"]).err.contains("stays set aside for as long as its health check fails"));

    // A daemon that restarts takes nothing before its first check.
    cluster[1].kill();
    let hung = cluster.write("hung", "");
    cluster[1].start();
    let pid: u32 = cluster.await_line("pid").parse().unwrap();
    await_problem(node, "did not finish in 3s");
    until("the check's child to be killed", || !is_alive(pid));
    assert_eq!([&running, &waiting].map(|id| node.show(id)["state"].clone()), ["running", "pending"]);
    [sick, hung].into_iter().for_each(|file| std::fs::remove_file(file).unwrap());
    assert_eq!(node.finished(&waiting)["state"], "completed");
}

#[test]
fn a_failed_epilog_stops_new_jobs_until_an_undrain_even_if_the_daemon_was_away() {
    let mut cluster = Cluster::empty();
    let epilog = "test -e mended || { echo >>failed; echo cannot wipe the GPU; exit 1; }";
    let config = cluster.config_with("", &[("epilog", epilog)]);
    cluster.add("a", &["--cpus", "1", "--config", &config]);
    let node = &cluster[0];
    let ids = ["true", &format!("echo >began; {AWAIT_GO}"), "test -e mended"].map(|shell| node.submit(&[], shell));
    await_problem(node, "cannot wipe the GPU");
    await_problem(node, "`peerq undrain a`");
    node.crash();
    node.start();
    assert!(node.run(&["undrain", "--all"]).err.contains("a stays set aside"));
    node.await_reason(&ids[1], "a (set aside)");

    node.run(&["undrain", "a"]).ok();
    cluster.await_line("began");
    node.kill();
    cluster.write("go", "");
    cluster.await_lines("failed", 2);
    node.start();
    node.await_reason(&ids[2], "a (set aside)");
    cluster.write("mended", "");
    node.run(&["undrain", "a"]).ok();
    assert_eq!(ids.map(|id| node.finished(&id)["state"].clone()), ["completed"; 3]);
}
