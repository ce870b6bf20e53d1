//! A command on many jobs is one request, and the end of one of them starts no other.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::json;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, has_root, until, until_equal};

const NOTE_START: &str = "echo $PEERQ_JOB_ID >> started";

/// Fills node `a` with four jobs, and then queues ten more from each origin. Returns their ids, running ones first.
fn backlog(cluster: &Cluster, origins: &[&Node]) -> Vec<String> {
    cluster.write("started", "");
    let submit =
        |origin: &Node| origin.submit(&["--on", "a", "--mem", "200M"], &format!("{NOTE_START}; exec sleep 600"));
    let mut ids: Vec<String> = (0..4).map(|_| submit(origins[0])).collect();
    cluster.await_lines("started", 4);
    ids.extend((0..10).flat_map(|_| origins).map(|origin| submit(origin)));
    ids
}

#[track_caller]
fn assert_none_started(cluster: &Cluster, running: usize) {
    until_equal(|| cluster[0].json(&["jobs"]), json!([]));
    assert_eq!(cluster.read("started").lines().count(), running);
}

#[test]
fn cancelling_jobs_of_several_ledgers_starts_none_of_them() {
    let cluster = Cluster::of(3);
    for command in ["peerq cancel", "scancel", "qdel", "bkill"] {
        let ids = backlog(&cluster, &[&cluster[0], &cluster[1], &cluster[2]]);
        cluster[2].in_one_request(&format!("{command} {}", ids.join(" "))).ok();
        assert_none_started(&cluster, 4);
    }
}

#[test]
fn cancelling_by_a_filter_starts_none_of_them() {
    let cluster = Cluster::of(2);
    for line in ["scancel --me", "qdel all", "bkill 0"] {
        let ids = backlog(&cluster, &[&cluster[0], &cluster[1]]);
        until("the whole queue", || cluster[1].json(&["jobs"]).as_array().unwrap().len() == ids.len());
        cluster[1].shell(line).ok();
        assert_none_started(&cluster, 4);
    }
}

#[test]
fn a_guest_cancels_its_jobs_and_starts_none_of_them() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let ticket = cluster[0].run(&["invite", "--user", "nobody"]).ok();
    let laptop = cluster.prepare("laptop", &["--join", ticket.trim()]);
    laptop.start();
    std::os::unix::fs::chown(cluster.write("started", ""), Some(NOBODY), None).unwrap();
    let submit = |_| laptop.submit(&["--on", "a"], &format!("{NOTE_START}; exec sleep 600"));
    let ids: Vec<String> = (0..20).map(submit).collect();
    cluster.await_lines("started", 4);
    laptop.in_one_request(&format!("peerq cancel {}", ids.join(" "))).ok();
    assert_none_started(&cluster, 4);
}

#[test]
fn cancelling_a_chain_of_dependencies_starts_no_link_of_it() {
    let cluster = Cluster::of(3);
    let mut ids = vec![cluster[0].submit(&["--hold"], NOTE_START)];
    for link in 1..12 {
        ids.push(cluster[link % 3].submit(&["--after-any", &ids[link - 1]], NOTE_START));
    }
    cluster[1].in_one_request(&format!("peerq cancel {}", ids.join(" "))).ok();
    assert_none_started(&cluster, 0);
}

#[test]
fn stopping_jobs_lends_their_cores_to_none_of_the_others() {
    let cluster = Cluster::of(2);
    let ids = backlog(&cluster, &[&cluster[0], &cluster[1]]);
    cluster[1].in_one_request(&format!("bstop {}", ids.join(" "))).ok();
    ids[..4].iter().for_each(|id| drop(cluster[0].await_state(id, "suspended")));
    // It comes after all the others in line.
    cluster[0].run(&["run", "--on", "a", "--mem", "200M", "--", "true"]).ok();
    assert_eq!(cluster.read("started").lines().count(), 4);
}

#[test]
fn every_change_is_one_request_with_a_result_for_each_id() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let ended = node.submit(&[], "true");
    node.finished(&ended);
    let script = format!("trap 'echo >> signalled' USR1; {NOTE_START}; {AWAIT_GO}");
    let running = [(); 2].map(|()| node.submit(&[], &script)).join(" ");
    let waiting = [(); 2].map(|()| node.submit(&["--begin", "+1h"], "true")).join(" ");
    cluster.await_lines("started", 2);
    let check = |command: &str, ids: &str, field: &str, expected: serde_json::Value| {
        let outcome = node.in_one_request(&format!("{command} 991 {ended} {ids}"));
        assert_ne!(outcome.code, Some(0), "{outcome:?}");
        for cause in ["there is no job 991", "job 11 has already ended, as completed"] {
            assert!(outcome.err.contains(cause), "{command}: {outcome:?}");
        }
        ids.split(' ').for_each(|id| until_equal(|| node.show(id)[field].clone(), expected.clone()));
    };
    for (command, is_held) in [("peerq hold", true), ("qrls", false), ("scontrol hold", true), ("peerq release", false)]
    {
        check(command, &waiting, "held", is_held.into());
    }
    check("peerq update --priority=-3 --time 2h", &waiting, "time_limit_s", 7200.into());
    check("peerq signal USR1", &running, "state", "running".into());
    cluster.await_lines("signalled", 2);
    check("peerq suspend", &running, "state", "suspended".into());
    check("scontrol resume", &running, "state", "running".into());
    check("peerq requeue", &running, "attempt", 2.into());
    node.in_one_request(&format!("scontrol update JobId={} Nice=5 TimeLimit=1", waiting.replace(' ', ","))).ok();
    assert_eq!(node.show("51")["priority"], -5);
}

#[test]
fn mail_travels_with_its_submit() {
    let mut cluster = Cluster::empty();
    let mailer = cluster.write("mailer", format!("#!/bin/sh\necho \"$2\" >> {}/sent\n", cluster.work.display()));
    fs::set_permissions(&mailer, fs::Permissions::from_mode(0o755)).unwrap();
    let config = cluster.write("node.toml", format!("mailer = \"{mailer}\""));
    cluster.add("a", &["--config", &config]);
    let submitted = cluster[0].in_one_request("peerq submit --hold --mail end -- true");
    assert_eq!((&*submitted.out, &*submitted.err), ("11\n", ""));
    cluster[0].kill();
    cluster[0].start();
    cluster[0].run(&["release", "11"]).ok();
    assert_eq!(cluster.await_line("sent"), "Peerq job 11 (true): completed");
}

#[test]
fn a_filter_chooses_no_more_than_it_names() {
    let cluster = Cluster::of(2);
    let node = &cluster[0];
    let array = node.submit(&["--array", "1-2", "--exclusive"], AWAIT_GO);
    until_equal(|| node.show(&array)["array"]["states"].clone(), json!({"running": 2}));
    node.shell("bkill -q '' 0").refused("No matching job");
    node.run(&["set", "partition", "debug", "max_jobs=9"]).ok();
    node.shell("scancel -p debug").ok();
    node.shell("bkill -q debug 0").refused("No matching job");
    node.shell("bkill -m b 0").ok();
    until_equal(|| node.show(&array)["array"]["states"].clone(), json!({"running": 1, "cancelled": 1}));
    cluster.write("go", "");
    assert_eq!(node.finished(&array)["array"]["states"], json!({"completed": 1, "cancelled": 1}));
}
