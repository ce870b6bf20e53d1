//! Records outlast the loss of any two nodes, are copied again afterwards, and survive damage and a full disk.

use std::{fs, time::UNIX_EPOCH};

use rusqlite::Connection;
use serde_json::{Value, json};

use crate::support::{Cluster, Node, has_root, until, until_equal};

fn sql(node: &Node, statement: &str) -> usize {
    Connection::open(node.dir.join("records.db")).unwrap().execute(statement, []).unwrap()
}

/// A running node locks its file, so this reads a copy, which may be torn.
fn count(node: &Node, rows: &str) -> Option<u32> {
    let copy = tempfile::tempdir().unwrap();
    for name in ["records.db", "records.db-wal"] {
        drop(fs::copy(node.dir.join(name), copy.path().join(name)));
    }
    let file = Connection::open(copy.path().join("records.db")).ok()?;
    file.query_row(&format!("SELECT count(*) FROM {rows}"), [], |row| row.get(0)).ok()
}

/// Its jobs and its scripts.
fn stored(node: &Node) -> [u32; 2] {
    ["records WHERE list = 1", "commands WHERE value NOT NULL"].map(|rows| count(node, rows).unwrap_or(u32::MAX))
}

/// Too long to travel with the job.
fn script(cluster: &Cluster, word: &str) -> (String, String) {
    let text = format!("#!/bin/sh\necho {word}\n#{}\n", "x".repeat(2000));
    (cluster.write(&format!("{word}.sh"), &text), text)
}

fn answers(node: &Node, ids: &[String]) -> Vec<Value> {
    let whole = [node.json(&["usage"])["usage"].take(), node.json(&["history"]), node.json(&["jobs", "--all"])];
    let of_job = |id: &String| json!([node.show(id), node.run(&["show", id, "--script"]).ok()]);
    whole.into_iter().chain(ids.iter().map(of_job)).collect()
}

#[test]
fn every_answer_is_the_same_with_two_holders_down_and_after_all_three_are_gone() {
    let cluster = Cluster::forgetful(5, &[]);
    let submit = |node: &Node| node.run(&["submit", "--on", &node.name, &script(&cluster, &node.name).0]).ok();
    let ids = Vec::from_iter(cluster.nodes.iter().map(|node| submit(node).trim().to_string()));
    ids.iter().for_each(|id| drop(cluster[4].finished(id)));
    cluster.await_pruning();
    until_equal(|| Vec::from_iter(cluster.nodes.iter().map(stored)), [[5, 5], [5, 5], [5, 5], [0, 0], [0, 0]]);
    let before = answers(&cluster[4], &ids);
    assert_eq!(before[0][0]["attempts"], 5);

    cluster.nodes[..2].iter().for_each(Node::crash);
    cluster.nodes[2..].iter().for_each(|node| assert_eq!(answers(node, &ids), before));
    for name in ["a", "b"] {
        cluster[2].await_node(name, "down");
        cluster[2].run(&["forget", name]).ok();
    }
    until_equal(|| [&cluster[3], &cluster[4]].map(stored), [[5, 5]; 2]);
    cluster[2].crash();
    cluster.nodes[3..].iter().for_each(|node| until_equal(|| node.run(&["usage"]).code, Some(0)));
    cluster.nodes[3..].iter().for_each(|node| assert_eq!(answers(node, &ids), before));
}

#[test]
fn a_multi_node_attempt_that_loses_a_later_node_is_recorded_as_lost() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--nodes", "2", "--no-requeue", "--on", "b,c"], "echo $PEERQ_NODES >nodes; sleep 600");
    let second = cluster.await_line("nodes").split(',').nth(1).unwrap().to_string();
    cluster.named(&second).crash();
    cluster[0].await_node(&second, "down");
    cluster[0].run(&["forget", &second]).ok();
    assert_eq!(cluster[0].finished(&id)["state"], "lost");
    assert_eq!(cluster[0].json(&["history", "--state", "lost"])["attempts"][0]["id"].to_string(), id);
}

#[test]
fn nobody_is_charged_for_the_age_of_a_backup() {
    let cluster = Cluster::of(2);
    let ids = ["a", "b"].map(|node| cluster[0].submit(&["--no-requeue", "--on", node], "echo >>started; sleep 600"));
    cluster.await_lines("started", 2);
    let began =
        ids.iter().map(|id| cluster[0].await_state(id, "running")["started_ms"].as_u64().unwrap()).min().unwrap();
    cluster[0].run(&["backup", "copy"]).ok();
    let now_ms = || UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let taken = now_ms();
    cluster.nodes.iter().for_each(Node::crash);
    until("an outage longer than the run", || now_ms() - taken > 1000 + taken - began);
    fs::remove_dir_all(&cluster[0].dir).unwrap();
    cluster[0].run(&["restore", "copy"]).ok();
    cluster[0].start();
    cluster[0].await_node("b", "down");
    cluster[0].run(&["forget", "b"]).ok();
    for id in &ids {
        assert_eq!(cluster[0].finished(id)["state"], "lost");
        let charged_s = cluster[0].json(&["history", id])["attempts"][0]["seconds"].as_f64().unwrap();
        assert!(charged_s * 1e3 <= (taken - began) as f64, "{charged_s} s");
    }
}

#[test]
fn a_holder_that_was_off_does_not_bring_back_what_a_short_retention_deleted() {
    let cluster = Cluster::of(3);
    cluster[2].finished(&cluster[0].submit(&[], "true"));
    cluster[2].stop();
    cluster[0].run(&["set", "retention", "1s", "--yes"]).ok();
    until_equal(|| cluster[0].json(&["history"])["attempts"].take(), json!([]));
    cluster[0].run(&["set", "retention", "400d"]).ok();
    cluster[2].start();
    cluster.nodes.iter().for_each(|node| until_equal(|| node.json(&["history"])["attempts"].take(), json!([])));
}

#[test]
fn forgetting_the_last_holder_needs_a_yes() {
    let cluster = Cluster::forgetful(4, &[]);
    let node = &cluster[3];
    node.finished(&cluster[0].submit(&[], "true"));
    cluster.await_pruning();
    cluster.nodes[..3].iter().for_each(Node::crash);
    ["a", "b", "c"].iter().for_each(|name| node.await_node(name, "down"));
    ["a", "b"].iter().for_each(|name| drop(node.run(&["forget", name]).ok()));
    node.run(&["forget", "c"]).refused("the last node that has all the records");
    node.run(&["forget", "c", "--yes"]).ok();
    until("a word of the loss", || node.run(&["status"]).out.contains("lost with all their copies"));
}

#[test]
fn a_stand_in_has_the_third_copy_until_the_holder_is_back() {
    let cluster = Cluster::of(4);
    cluster[0].stop();
    cluster[1].finished(cluster[1].run(&["submit", &script(&cluster, "late").0]).ok().trim());
    until_equal(|| Vec::from_iter(cluster.nodes.iter().map(stored)), [[0, 0], [1, 1], [1, 1], [1, 1]]);
    cluster[0].start();
    until_equal(|| Vec::from_iter(cluster.nodes.iter().map(stored)), [[1, 1], [1, 1], [1, 1], [0, 0]]);
}

#[test]
fn a_damaged_record_script_or_file_is_noticed_and_fetched_again() {
    let cluster = Cluster::forgetful(3, &[]);
    let (node, (path, text)) = (&cluster[1], script(&cluster, "precious"));
    let ids = [node.run(&["submit", &path]).ok().trim().to_string()];
    node.finished(&ids[0]);
    cluster.await_pruning();
    let before = answers(node, &ids);
    let while_stopped = |damage: &dyn Fn()| {
        node.stop();
        damage();
        node.start();
    };
    let flip = |table| format!("UPDATE {table} SET value = CAST(replace(value, 'precious', 'precocio') AS BLOB)");
    let has_no_damage =
        |table| count(node, &format!("{table} WHERE instr(value, CAST('precocio' AS BLOB))")) == Some(0);

    while_stopped(&|| assert!(sql(node, &flip("records")) >= 2));
    until("the damage to be found", || {
        assert_eq!(answers(node, &ids), before);
        has_no_damage("records")
    });
    while_stopped(&|| assert_eq!(sql(node, &flip("commands")), 1));
    until("the script to be fetched again", || {
        assert_eq!(node.run(&["show", &ids[0], "--script"]).ok(), text);
        has_no_damage("commands") && stored(node) == [1, 1]
    });
    while_stopped(&|| fs::write(node.dir.join("records.db"), "not a database, but long enough to seem one").unwrap());
    until_equal(|| stored(node), [1, 1]);
    assert!(node.dir.join("damaged-records.db").exists() && node.log().contains("records.db is corrupt"));
    assert_eq!(answers(node, &ids), before);
}

#[test]
fn records_that_are_lost_with_every_copy_make_only_older_results_incomplete() {
    let cluster = Cluster::forgetful(1, &[]);
    let (node, id) = (&cluster[0], cluster[0].submit(&[], "true"));
    node.finished(&id);
    cluster.await_pruning();
    node.stop();
    fs::remove_file(node.dir.join("records.db")).unwrap();
    node.start();
    until("the loss to be known", || node.run(&["history"]).err.contains("lost with all their copies"));
    node.run(&["show", &id]).refused("cannot tell whether");
    until_equal(|| node.run(&["history", "--since", "1s"]).code, Some(0));
    assert_eq!(node.finished(&node.submit(&[], "true"))["incomplete"], Value::Null);
}

#[test]
fn a_nearly_full_disk_refuses_new_jobs_and_loses_no_record() {
    if !has_root() {
        return;
    }
    let (_disk, cluster) = Cluster::empty().with_small_disk("a", "64M");
    let (node, id) = (&cluster[0], cluster[0].submit(&["--hold"], "exit 4"));
    node.fill_disk_to(3 << 20);
    until("the node to notice", || node.run(&["status"]).out.contains("nearly full"));
    let refused = node.run(&["submit", "--", "true"]);
    assert!(refused.err.contains("try: make room on the disk"), "{refused:?}");
    refused.refused("disk is too full");

    node.run(&["release", &id]).ok();
    assert_eq!(node.run(&["wait", &id]).code, Some(1));
    until("a word of the records", || node.run(&["status"]).out.contains("cannot store the records"));
    assert_eq!(node.run(&["history"]).code, Some(1));
    fs::remove_file(node.dir.join("filler")).unwrap();
    until_equal(|| node.run(&["status", "--check"]).code, Some(0));
    until_equal(|| node.run(&["history"]).code, Some(0));
    assert_eq!(node.json(&["history"])["attempts"][0]["exit_code"], 4);
}

#[test]
fn every_node_names_a_nearly_full_disk_until_room_is_made() {
    if !has_root() {
        return;
    }
    let (_disk, cluster) = Cluster::of(3).with_small_disk("d", "64M");
    cluster[3].fill_disk_to(3 << 20);
    until("the others to hear", || cluster[1].run(&["status"]).out.contains("The disk of d is nearly full"));

    // It is offered a record only while a holder is down.
    cluster[0].stop();
    cluster[1].finished(&cluster[1].submit(&["--on", "b"], "true"));
    until("a word of the records", || cluster[3].run(&["status"]).out.contains("cannot store the records"));
    cluster[0].start();
    until_equal(|| cluster[0].json(&["history"])["attempts"].as_array().unwrap().len(), 1);
    fs::remove_file(cluster[3].dir.join("filler")).unwrap();
    cluster.nodes.iter().for_each(|node| until_equal(|| node.run(&["status", "--check"]).code, Some(0)));
}
