//! The operator's verbs: `drain`, `undrain`, `leave`, `revoke`, `forget` and `set`.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, Outcome, is_alive, until, until_equal};

#[test]
fn a_drained_node_finishes_its_job_and_takes_no_other_until_undrained() {
    let cluster = Cluster::of(2);
    let running = cluster[0].submit(&["--on", "b"], AWAIT_GO);
    cluster[0].await_state(&running, "running");
    cluster[0].run(&["drain", "b", "--reason", "new fan"]).ok();
    cluster[1].await_node("b", "draining");
    let queued = cluster[0].submit(&["--on", "b"], "test -e undrained");
    cluster[1].kill();
    cluster[1].start();
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&running)["state"], "completed");
    assert_eq!(cluster[1].view_of("b")["reason"], "new fan");
    until_equal(|| cluster[0].show(&queued)["reason"].clone(), "it is waiting for b (draining)");
    cluster.write("undrained", "");
    cluster[1].run(&["undrain"]).ok();
    assert_eq!(cluster[0].finished(&queued)["state"], "completed");
    cluster[0].run(&["drain", "z"]).refused("one of");
}

#[test]
fn a_leaving_node_waits_for_its_job_and_hands_over_its_queue() {
    let cluster = Cluster::of(3);
    cluster[0].await_state(&cluster[0].submit(&["--on", "a"], AWAIT_GO), "running");
    cluster[0].run(&["drain", "b"]).ok();
    cluster[1].await_node("b", "draining");
    let queued = cluster[0].submit(&["--on", "b"], "true");
    let leaving = cluster[0].command(&["leave"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    cluster[1].await_node("a", "draining");
    cluster.write("go", "");
    Outcome::of_child(leaving).ok();
    until("the daemon to exit", || !cluster[0].is_running());
    until_equal(|| cluster[2].view_of("a"), Value::Null);

    cluster[1].run(&["undrain"]).ok();
    assert_eq!(cluster[2].finished(&queued)["state"], "completed");
    Outcome::of(&mut cluster[0].up()).refused("it has left its cluster");
}

#[test]
fn a_node_does_not_leave_while_others_cannot_take_over() {
    let cluster = Cluster::of(2);
    cluster[1].kill();
    cluster[0].await_node("b", "down");
    cluster[0].run(&["leave"]).refused("too few other nodes answer");
    cluster[0].run(&["run", "--", "true"]).ok();
}

#[test]
fn a_revoked_node_stops_and_its_job_runs_elsewhere() {
    let cluster = Cluster::of(4);
    let shell = format!("echo $PEERQ_NODE $$ >> attempts; {AWAIT_GO}");
    let id = cluster[0].submit(&["--on", "b,c", "--lease", "3s"], &shell);
    let attempt = cluster.await_line("attempts");
    let (name, pid) = attempt.split_once(' ').unwrap();
    cluster[3].run(&["revoke", name]).ok();
    let revoked = cluster.named(name);
    until("the revoked node and its job to stop", || !revoked.is_running() && !is_alive(pid.parse().unwrap()));
    assert!(revoked.log().contains("it was revoked"), "{}", revoked.log());
    assert!(!cluster.await_lines("attempts", 2)[1].starts_with(name));
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
    cluster[0].run(&["revoke", "a"]).refused("is this node");
}

#[test]
fn forgetting_a_node_frees_the_job_that_waited_for_it() {
    let cluster = Cluster::of(3);
    let shell = format!("echo $PEERQ_NODE >> attempts; {AWAIT_GO}");
    let id = cluster[0].submit(&["--on", "b,c", "--on-lost", "wait"], &shell);
    let name = cluster.await_line("attempts");
    cluster[0].run(&["forget", &name]).refused("is up");
    cluster.named(&name).crash();
    cluster.write("go", "");
    cluster[0].run(&["forget", &name]).ok();
    let job = cluster[0].finished(&id);
    assert_eq!((&job["state"], &job["attempt"]), (&"completed".into(), &2.into()));
    assert_eq!(cluster[0].view_of(&name), Value::Null);
}

#[test]
fn forgetting_a_majority_rebuilds_the_queue_and_repeats_no_running_job() {
    let cluster = Cluster::of(3);
    let options = ["--on", "c", "--cpus", "4"];
    let running = cluster[0].submit(&options, &format!("echo first >> ran; {AWAIT_GO}"));
    cluster.await_line("ran");
    let queued = cluster[0].submit(&options, "echo second >> ran");
    // Node c keeps the ledger too, and a start there shows that its copy has both jobs.
    cluster[0].submit(&["--on", "b"], "true");
    until_equal(|| cluster[2].json(&["jobs", "--all"]).as_array().unwrap().len(), 3);
    for name in ["a", "b"] {
        cluster.named(name).crash();
    }
    until("status to tell", || cluster[2].run(&["status"]).ok().contains("cannot be updated without"));
    for name in ["a", "b"] {
        cluster[2].await_node(name, "down");
        cluster[2].run(&["forget", name]).ok();
    }
    until_equal(|| cluster[2].json(&["status"])["ledgers"][0]["voters"].clone(), json!(["c"]));
    cluster.write("go", "");
    cluster[2].run(&["wait", &running, &queued]).ok();
    assert_eq!(cluster.read("ran"), "first\nsecond\n");
}

#[test]
fn an_admins_defaults_reach_every_node_and_yield_to_a_jobs_own() {
    let cluster = Cluster::of(2);
    let terms = |options: &[&str]| {
        let job = cluster[1].show(&cluster[1].submit(options, "true"));
        json!([job["on_lost"], job["lease_s"]])
    };
    assert_eq!((terms(&[]), terms(&["--time", "20m"])), (json!(["retry", 300]), json!(["retry", 60])));
    cluster[0].run(&["set", "lease", "2m"]).ok();
    cluster[0].run(&["set", "on-lost", "wait"]).ok();
    until_equal(|| cluster[1].json(&["set"])["on_lost"].clone(), "wait");
    assert_eq!(
        (terms(&[]), terms(&["--on-lost", "race", "--lease", "9s"])),
        (json!(["wait", 120]), json!(["race", 9]))
    );
    cluster[0].run(&["set", "lease", "1s"]).refused("from 2s to 24h");
}
