//! `peerq audit`: who did what, when and from which node.

use serde_json::Value;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, has_root, records::STRANGER, until, until_equal};

/// What the user with this uid may read, as `USER@NODE ACTION: DETAILS`, oldest first.
fn entries(node: &Node, uid: u32) -> Vec<String> {
    let all: Vec<Value> = serde_json::from_str(&node.run_as(uid, &["audit", "--json"]).ok()).unwrap();
    let line = |entry: &Value| {
        let [user, node, action, details] =
            ["user", "node", "action", "details"].map(|key| entry[key].as_str().unwrap());
        format!("{user}@{node} {action}: {details}")
    };
    all.iter().map(line).collect()
}

fn run(node: &Node, command: &str) {
    node.run(&command.split(' ').collect::<Vec<_>>()).ok();
}

#[test]
fn every_admin_action_that_succeeds_is_listed_on_every_node_without_its_secret() {
    if !has_root() {
        return;
    }
    let began = jiff::Timestamp::now().as_second();
    let cluster = Cluster::of(2);
    let (node, mut expected) = (&cluster[1], entries(&cluster[0], 0));
    assert!(expected.len() == 1 && expected[0].starts_with("root@a invite: a ticket for members"), "{expected:?}");
    let ticket = node.run(&["invite", "--user", "nobody", "--expires", "2h"]).ok();
    expected.push("root@b invite: a ticket for a guest that acts as nobody, valid for 2h".into());
    for (command, entry) in [
        ("set user nobody max_gpus=3", "set user: nobody max_gpus=3"),
        ("set lease 2m", "set lease: 2m"),
        ("set on-lost wait", "set on-lost: wait"),
        ("set retention 500d", "set retention: 500d"),
        ("set admin daemon", "set admin: daemon"),
        ("drain a --reason fan", "drain: a: fan"),
        ("undrain a", "undrain: a"),
        ("backup copy", "backup: b"),
    ] {
        run(node, command);
        expected.push(format!("root@b {entry}"));
    }
    node.run(&["drain", "z"]).refused("no node is named");
    node.run(&["set", "lease", "1s"]).refused("from 2s to 24h");
    node.run_as(NOBODY, &["drain", "a"]).refused("only an admin");
    node.run_as(STRANGER, &["set", "lease", "3m"]).ok();
    expected.push("daemon@b set lease: 3m".into());

    for node in &cluster.nodes {
        until_equal(|| entries(node, 0), expected.clone());
    }
    assert_eq!(entries(node, NOBODY), [""; 0]);
    assert!(!node.run(&["audit", "--json"]).ok().contains(ticket.trim()));
    let second = |it: &Value| it["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second();
    let times = Vec::from_iter(node.json(&["audit"]).as_array().unwrap().iter().map(second));
    assert!(times.is_sorted() && times[0] >= began, "{times:?}");
}

#[test]
fn what_is_done_to_another_persons_job_is_listed_for_both_and_for_nobody_else() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("job.sh", format!("trap '' USR1; echo started; touch started; {AWAIT_GO}\n"));
    let id = node.run_as(NOBODY, &["submit", "--hold", "job.sh"]).ok().trim().to_string();
    for own in [&["hold", &id][..], &["show", &id, "--script"], &["update", &id, "--priority", "2"]] {
        node.run_as(NOBODY, own).ok();
    }
    node.run_as(STRANGER, &["cancel", &id]).refused("permission denied");
    node.show(&id);
    assert_eq!(entries(node, 0), [""; 0]);

    let mut expected = Vec::new();
    let mut check = |command: &str, entry: &str| {
        run(node, &command.replace("ID", &id));
        expected.extend(
            (!entry.is_empty()).then(|| format!("root@a {}", entry.replace("JOB", &format!("job {id} of nobody")))),
        );
        until_equal(|| entries(node, NOBODY), expected.clone());
    };
    check("hold ID", "hold: JOB");
    check("update ID --priority 5 --time 2h", "update: JOB: priority 5, time limit 2h");
    check("show ID --script", "show --script: JOB");
    check("release ID", "release: JOB");
    until("the job to start", || cluster.work.join("started").exists());
    node.await_state(&id, "running");
    check("logs ID", "logs: JOB");
    check("logs ID", "");
    check("fetch ID started --into fetched", "fetch: JOB");
    check("signal USR1 ID", "signal: JOB: SIGUSR1");
    check("suspend ID", "suspend: JOB");
    check("resume ID", "resume: JOB");
    check("requeue ID", "requeue: JOB");
    check("cancel ID", "cancel: JOB");
    let job = node.finished(&id);
    assert_eq!([&job["cancelled_by"], &job["reason"]], ["root", "it was cancelled by root"]);
    check("rerun ID --hold", "rerun: JOB: as job 21");
    assert_eq!(entries(node, 0), expected);
    assert_eq!(entries(node, STRANGER), [""; 0]);

    node.run_as(NOBODY, &["cancel", "21"]).ok();
    assert_eq!(node.finished("21")["cancelled_by"], Value::Null);
}

#[test]
fn one_command_makes_one_entry_for_each_owner_and_a_raised_priority_makes_one_too() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    for uid in [NOBODY, NOBODY, STRANGER, 0] {
        node.run_as(uid, &["submit", "--hold", "--", "true"]).ok();
    }
    run(node, "cancel 11 21 31 41");
    until_equal(|| entries(node, NOBODY), ["root@a cancel: 2 jobs of nobody (11, 21)"]);
    until_equal(|| entries(node, STRANGER), ["root@a cancel: job 31 of daemon"]);

    for command in
        ["submit --hold --priority 3 -- true", "update 51 --priority -1", "update 51 --priority 9", "release 51"]
    {
        run(node, command);
    }
    let raised = ["root@a submit: job 51 of root: priority 3", "root@a update: job 51 of root: priority 9"];
    until_equal(|| entries(node, 0).split_off(2), raised);
}

#[test]
fn the_entries_of_a_node_that_stops_or_leaves_stay_behind() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(5);
    let last = &cluster[4];
    let id = cluster[0].submit_as_nobody(&["--on", "a"], AWAIT_GO);
    cluster[0].await_state(&id, "running");
    run(&cluster[1], "leave");
    run(&cluster[0], "down --cancel-jobs");
    until("the daemons to exit", || !cluster[0].is_running() && !cluster[1].is_running());
    assert_eq!(last.finished(&id)["cancelled_by"], "root");
    run(last, "forget a");
    run(last, "revoke c");

    let cancel = format!("root@a cancel: job {id} of nobody");
    let expected = ["root@b leave: b", "root@a down: a --cancel-jobs", &cancel, "root@e forget: a", "root@e revoke: c"];
    until("the log to be whole", || last.run(&["audit"]).code == Some(0));
    until_equal(|| entries(last, 0).split_off(4), expected);
}

#[test]
fn a_leave_that_is_interrupted_is_listed_as_such() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let node = &cluster[0];
    node.await_state(&node.submit(&["--on", "a"], AWAIT_GO), "running");
    let mut leaving = node.command(&["leave"]).stderr(std::process::Stdio::null()).spawn().unwrap();
    node.await_node("a", "draining");
    leaving.kill().unwrap();
    leaving.wait().unwrap();
    let abandoned = "root@a leave: a stays a member, drained, because the client has disconnected";
    until_equal(|| entries(&cluster[1], 0).split_off(1), ["root@a leave: a", abandoned]);
}

#[test]
fn each_task_names_whoever_cancelled_it_first() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let (node, id) = (&cluster[0], cluster[0].submit_as_nobody(&["--array", "1-6%3"], "echo >>started; sleep 600"));
    cluster.await_lines("started", 3);
    for (uid, task) in [(NOBODY, "_6"), (0, "_5"), (NOBODY, "_4"), (0, "_1"), (NOBODY, "_2"), (0, "")] {
        node.run_as(uid, &["cancel", &format!("{id}{task}")]).ok();
    }
    node.finished(&id);
    let expected = ["root", "nobody", "root", "nobody", "root", "nobody"];
    let shown =
        (1..=6).map(|task| node.show(&format!("{id}_{task}"))["cancelled_by"].as_str().unwrap_or("nobody").to_string());
    assert_eq!(Vec::from_iter(shown), expected);
    let listed = node.shell(&format!("sacct -nPX -o CancelledBy -j {id}")).ok();
    assert_eq!(Vec::from_iter(listed.lines()), expected);
}
