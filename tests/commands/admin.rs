//! An admin's command undoes nothing that it was not asked to.

use serde_json::json;

use crate::support::{AWAIT_GO, Cluster, until, until_equal};

#[test]
fn down_cancels_only_the_tasks_that_run_on_its_node() {
    let cluster = Cluster::of(3);
    let lone = cluster[0].submit(&["--on", "c"], AWAIT_GO);
    cluster[0].await_state(&lone, "running");
    let array = cluster[0].submit(&["--array", "1-20"], &format!("echo >> started; {AWAIT_GO}"));
    cluster.await_lines("started", 11);
    cluster[2].run(&["down", "--cancel-jobs"]).ok();
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&lone)["state"], "cancelled");
    assert_eq!(cluster[0].finished(&array)["array"]["states"], json!({"cancelled": 3, "completed": 17}));
}

#[test]
fn a_retention_that_deletes_records_counts_them_and_needs_a_yes() {
    let cluster = Cluster::of(3);
    let node = &cluster[0];
    for runner in ["a", "b", "c"] {
        node.finished(&node.submit(&["--on", runner, "--array", "1-2"], "true"));
    }
    node.run(&["cancel", &node.submit(&["--hold"], "true")]).ok();
    until_equal(|| node.json(&["jobs"]), json!([]));
    node.run(&["set", "retention", "1m"]).refused("would delete 7 records");
    assert_eq!(node.json(&["set"])["retention_s"], 400 * 86_400);
    assert_eq!(node.run(&["set", "retention", "30d"]).err, "");

    cluster[2].stop();
    node.run(&["set", "retention", "1m"]).refused("would delete 7 records of ended jobs;");
    assert!(node.run(&["set", "retention", "1m", "--yes"]).err.contains("deletes 7 records"));
    assert_eq!(node.json(&["set"])["retention_s"], 60);
}

#[test]
fn maintenance_of_all_nodes_leaves_a_drain_that_has_its_own_reason() {
    let mut cluster = Cluster::of(2);
    let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n");
    cluster.add("c", &["--config", &config]);
    let node = &cluster[0];
    let reasons = || ["a", "b", "c"].map(|name| node.view_of(name)["reason"].as_str().unwrap_or_default().to_string());
    node.run(&["drain", "b", "--reason", "bad DIMM"]).ok();
    node.run(&["drain", "b"]).ok();
    node.run(&["drain", "c", "--gpu", "0", "--reason", "fan"]).ok();

    for options in [&["--reason", "upgrade"][..], &["--at", "+1h"]] {
        node.run(&[&["drain", "--all"], options].concat()).ok();
        assert_eq!(reasons()[1], "bad DIMM");
        let said = node.in_one_request("peerq undrain --all");
        assert!(said.err.contains("b stays drained for its own reason (bad DIMM)"), "{said:?}");
        assert!(said.err.contains("GPU 0 of c stays drained for its own reason (fan)"), "{said:?}");
        assert_eq!(reasons(), ["", "bad DIMM", ""]);
        assert!(node.view_of("a")["window_ms"].is_null());
    }

    node.in_one_request("peerq drain --all --reason upgrade").ok();
    assert_eq!(reasons(), ["upgrade", "bad DIMM", "upgrade"]);
    until("c to hear of it", || cluster[2].view_of("c")["state"] == "draining");
    node.run(&["drain", "c", "--reason", "found during the upgrade"]).ok();
    node.run(&["undrain", "b"]).ok();
    assert_eq!(reasons(), ["upgrade", "", "found during the upgrade"]);
    node.run(&["undrain", "--all"]).ok();
    assert_eq!(reasons(), ["", "", "found during the upgrade"]);
    assert_eq!(node.run(&["run", "--on", "a", "--", "echo", "ran"]).ok(), "ran\n");
}

#[test]
fn a_list_of_nodes_with_an_unknown_one_drains_none() {
    let cluster = Cluster::of(2);
    cluster[0].shell("scontrol update NodeName=a,b,z State=DRAIN Reason=x").refused("no node is named \"z\"");
    assert_eq!(cluster[0].view_of("a")["state"], "up");
    cluster[0].in_one_request("peerq drain a b").ok();
    assert_eq!(["a", "b"].map(|name| cluster[0].view_of(name)["state"].clone()), ["draining"; 2]);
}

#[test]
fn an_empty_value_does_not_clear_a_key_of_a_rule() {
    let cluster = Cluster::of(1);
    cluster[0].run(&["set", "partition", "lab", "users=ada"]).ok();
    cluster[0].run(&["set", "partition", "lab", "users="]).refused("users=none");
    assert_eq!(cluster[0].json(&["set"])["rules"]["partition"]["lab"]["users"], "ada");
}
