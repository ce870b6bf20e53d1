//! A write-ahead log that is damaged, cut short or deleted, and so loses writes that were synced.

use std::{fs, path::Path};

use crate::support::{AWAIT_GO, Cluster, Node, Outcome, until};

const LOG: &str = "store.db-wal";

fn log_length(node: &Node) -> usize {
    fs::metadata(node.dir.join(LOG)).unwrap().len() as usize
}

fn flip_a_bit(log: &Path, place: usize) {
    let mut bytes = fs::read(log).unwrap();
    bytes[place + 100] ^= 1;
    fs::write(log, bytes).unwrap();
}

fn cut_short(log: &Path, place: usize) {
    fs::write(log, &fs::read(log).unwrap()[..place]).unwrap();
}

fn delete(log: &Path, _: usize) {
    fs::remove_file(log).unwrap();
}

#[test]
fn a_lone_node_says_that_jobs_were_lost_and_uses_no_id_again() {
    for damage in [flip_a_bit, cut_short, delete] {
        let cluster = Cluster::of(1);
        let node = &cluster[0];
        let mut ids = vec![node.submit(&["--hold"], "true")];
        let place = log_length(node);
        ids.extend((0..3).map(|_| node.submit(&["--hold"], "true")));
        node.kill();
        damage(&node.dir.join(LOG), place);

        node.start();
        let fresh = node.submit(&[], "true");
        assert!(!ids.contains(&fresh), "the id {fresh} was given twice");
        assert_eq!(node.finished(&fresh)["state"], "completed");
        assert!(node.log().contains("Jobs were lost, from "), "{}", node.log());
        node.kill();
        node.start();
        let status = node.run(&["status", "--check"]);
        assert!(status.code == Some(1) && status.out.contains(&format!(" to {}", ids[3])), "{status:?}");
        node.run(&["show", &ids[3]]).refused("was lost when the store of a was damaged");
        node.run(&["undrain", "a"]).ok();
        assert!(!node.run(&["status"]).ok().contains("were lost"));
    }
}

#[test]
fn a_job_whose_start_was_lost_takes_a_higher_attempt_number_or_is_held() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run(&["drain"]).ok();
    let script = |file: &str| format!("echo $PEERQ_ATTEMPT >>{file}; {AWAIT_GO}");
    let (again, once) = (node.submit(&[], &script("again")), node.submit(&["--no-requeue"], &script("once")));
    let place = log_length(node);
    node.run(&["undrain"]).ok();
    ["again", "once"].iter().for_each(|file| drop(cluster.await_line(file)));
    node.kill();
    flip_a_bit(&node.dir.join(LOG), place);

    node.start();
    node.run(&["undrain"]).ok();
    assert_eq!(cluster.await_lines("again", 2), ["1", "2"]);
    cluster.write("go", "");
    assert_eq!(node.finished(&again)["state"], "completed");
    assert!(node.run(&["why", &once]).ok().contains("held"));
    assert_eq!(cluster.read("once"), "1\n");
    node.run(&["release", &once]).ok();
    assert_eq!(cluster.await_lines("once", 2), ["1", "2"]);
}

#[test]
fn a_node_that_may_have_forgotten_votes_starts_only_under_a_new_key() {
    let mut cluster = Cluster::of(3);
    let key = cluster[0].view_of("c")["id"].clone();
    cluster[0].submit(&["--hold"], "true");
    cluster.await_voters(3);
    let place = log_length(&cluster[2]);
    let id = cluster[0].submit(&["--hold"], "true");
    cluster[2].run(&["set", "admin", "alice"]).ok();
    cluster[2].run(&["set", "admin", "bob"]).ok();
    // With its peers off, none can tell it what it has forgotten.
    cluster.nodes.iter().for_each(Node::kill);
    flip_a_bit(&cluster[2].dir.join(LOG), place);

    cluster.nodes[2].arguments.truncate(8);
    for _ in 0..2 {
        Outcome::of(&mut cluster[2].up()).refused("it has lost at least its last");
    }
    cluster.nodes[..2].iter().for_each(Node::start);
    let ticket = cluster[0].ticket();
    cluster.nodes[2].arguments.extend(["--join".into(), ticket]);
    cluster[2].start();
    until("the new key", || cluster[0].view_of("c")["state"] == "up" && cluster[0].view_of("c")["id"] != key);
    cluster[2].run(&["release", &id]).ok();
    assert_eq!(cluster[2].finished(&id)["state"], "completed");
}

#[test]
fn a_commit_that_a_power_cut_tore_raises_no_alarm() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.submit(&["--hold"], "true");
    node.kill();
    // The start of one more frame, as if the power had failed while it was written.
    let log = fs::read(node.dir.join(LOG)).unwrap();
    fs::write(node.dir.join(LOG), [&log[..], &log[32..2000]].concat()).unwrap();
    node.start();
    assert!(!node.run(&["status"]).ok().contains("lost") && !node.log().contains("lost"));
    assert_eq!(node.show(&id)["state"], "pending");
    assert_eq!(node.submit(&[], "true"), "21");
}

#[test]
fn a_machine_that_joins_again_stays_drained_and_status_says_to_forget_its_former_self() {
    let mut cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--on", "b"], &format!("echo > began; {AWAIT_GO}"));
    cluster.await_line("began");
    let place = log_length(&cluster[1]);
    cluster[1].run(&["drain", "--reason", "bad DIMM"]).ok();
    cluster[0].await_node("b", "draining");
    let key = cluster[0].view_of("b")["id"].clone();
    cluster[1].kill();
    flip_a_bit(&cluster[1].dir.join(LOG), place);

    cluster.nodes[1].arguments.truncate(8);
    Outcome::of(&mut cluster[1].up()).refused("`peerq forget b`");
    let ticket = cluster[0].ticket();
    cluster.nodes[1].arguments.extend(["--join".into(), ticket]);
    cluster[1].start();
    until("the new key", || cluster[0].view_of("b")["id"] != key);
    cluster[0].await_node("b", "draining");
    assert_eq!(cluster[0].view_of("b")["reason"], "bad DIMM");
    let status = cluster[0].run(&["status"]).ok();
    assert!(status.contains("the former b cannot come back") && !status.contains("bring it back"), "{status}");
    cluster[0].run(&["forget", "b"]).ok();
    cluster[0].await_state(&id, "pending");
}
