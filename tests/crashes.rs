//! Jobs outlive daemons, supervisors and whole machines.

use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, Cluster, Outcome, is_alive, signal, until};

/// Node `a` takes every job. The victim runs one, while the rest are queued behind full nodes.
fn check_that_the_cluster_outlives(victim: &str) {
    let cluster = Cluster::of(3);
    let others: Vec<_> = cluster.nodes.iter().filter(|node| node.name != victim).collect();
    for other in &others {
        let blocker = cluster[0].submit(&["--on", &other.name, "--cpus", "4"], AWAIT_GO);
        cluster[0].await_state(&blocker, "running");
    }
    let shell = format!("echo $PEERQ_ATTEMPT $PEERQ_NODE | tee -a attempts; {AWAIT_GO}");
    let running = cluster[0].submit(&["--cpus", "4", "--lease", "5s"], &shell);
    assert_eq!(cluster.await_line("attempts"), format!("1 {victim}"));
    let queued: Vec<String> = (0..10).map(|_| cluster[0].submit(&[], "echo $PEERQ_JOB_ID >> ran")).collect();
    cluster.await_voters(3);

    cluster.named(victim).crash();
    cluster.write("go", "");
    for id in &queued {
        assert_eq!(others[0].finished(id)["state"], "completed");
    }
    let mut ran = cluster.await_lines("ran", 10);
    ran.sort_by_key(|id| id.parse::<u64>().unwrap());
    assert_eq!(ran, queued);

    let job = others[1].finished(&running);
    let successor = job["nodes"][0].as_str().unwrap();
    assert_eq!((&job["state"], &job["attempt"]), (&"completed".into(), &2.into()));
    let log = format!("1 {victim}\npeerq: attempt 2 of job {running} starts on {successor}\n2 {successor}\n");
    assert_eq!(others[1].run(&["logs", &running]).ok(), log);
}

#[test]
fn the_jobs_of_a_dead_origin_still_run() {
    check_that_the_cluster_outlives("a");
}

#[test]
fn the_job_of_a_dead_runner_is_retried() {
    check_that_the_cluster_outlives("c");
}

#[test]
fn a_job_runs_once_though_its_origin_dies_as_soon_as_it_has_answered() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "b,c"], "echo ran >> ran");
    cluster[0].crash();
    assert_eq!(cluster[1].finished(&id)["state"], "completed");
    assert_eq!(cluster.read("ran"), "ran\n");
}

#[test]
fn no_job_is_missing_after_every_node_is_killed_and_restarted() {
    let cluster = Cluster::of(3);
    let shell = format!("{AWAIT_GO}; echo $PEERQ_JOB_ID >> ran");
    let mut ids: Vec<String> = (0..30).map(|count| cluster[count % 3].submit(&["--cpus", "2"], &shell)).collect();
    cluster.nodes.iter().for_each(|node| node.crash());
    cluster.write("go", "");
    cluster.nodes.iter().rev().for_each(|node| node.start());
    for (count, id) in ids.iter().enumerate() {
        assert_eq!(cluster[(count + 1) % 3].finished(id)["state"], "completed");
    }
    for (node, name) in cluster.nodes.iter().zip(["b", "c", "a"]) {
        node.await_node(name, "up");
    }
    let mut ran = cluster.await_lines("ran", 30);
    ran.sort();
    ids.sort();
    assert_eq!(ran, ids);
}

#[test]
fn a_job_and_its_cores_outlive_a_restart_of_the_daemon() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "b", "--cpus", "4"], &format!("echo first >> ran; {AWAIT_GO}; exit 7"));
    cluster.await_line("ran");
    let next = cluster[0].submit(&["--on", "b"], "test -e go && echo second >> ran");
    cluster[1].kill();
    cluster[1].start();
    cluster[1].stop();
    cluster[1].start();
    // A job that b can start at once would have started by the time that another has run elsewhere.
    cluster[1].run(&["run", "--on", "c", "--", "true"]).ok();
    cluster.write("go", "");
    let job = cluster[2].finished(&id);
    assert_eq!((&job["exit_code"], &job["attempt"]), (&7.into(), &1.into()));
    cluster[2].finished(&next);
    assert_eq!(cluster.read("ran"), "first\nsecond\n");
}

#[test]
fn a_job_that_ends_while_its_daemon_is_away_keeps_its_exit_status() {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&[], &format!("echo $$ > pid; {AWAIT_GO}; exit 7"));
    let pid = cluster.await_line("pid").parse().unwrap();
    cluster[0].kill();
    cluster.write("go", "");
    until("the job to end", || !is_alive(pid));
    cluster[0].start();
    let job = cluster[0].finished(&id);
    assert_eq!((&job["exit_code"], &job["attempt"]), (&7.into(), &1.into()));
}

#[test]
fn a_dead_supervisor_is_replaced_and_its_job_never_runs_twice_at_once() {
    let cluster = Cluster::of(1);
    let shell = format!("flock -n lock sh -c 'echo $PEERQ_ATTEMPT >> attempts; {AWAIT_GO}'");
    let id = cluster[0].submit(&[], &shell);
    cluster.await_line("attempts");
    let first = cluster[0].supervisor_pid();
    signal(first, Signal::SIGKILL);
    assert_eq!(cluster.await_lines("attempts", 2), ["1", "2"]);
    assert_ne!(cluster[0].supervisor_pid(), first);
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

#[test]
fn an_origin_that_crashed_just_after_a_submit_waits_for_its_keepers_before_it_denies_the_job() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--hold"], "true");
    cluster.nodes.iter().for_each(|node| node.kill());
    cluster[0].start();
    let show = cluster[0].command(&["show", &id]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    cluster[1].start();
    cluster[2].start();
    assert!(Outcome::of_child(show).ok().contains("held"));
}
