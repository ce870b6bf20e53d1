//! Settings that are kept in a file, and slips in them.

use serde_json::json;

use super::words;
use crate::support::{Cluster, NOBODY, has_root, until_equal};

#[test]
fn an_empty_list_opens_nothing() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run(&words("set partition lab users=daemon nodes=a")).ok();
    let before = node.json(&["set"]);
    for key in ["users", "nodes"] {
        for value in ["[]", "\"\"", "[\"\"]", "\" , \""] {
            let file = cluster.write("rules.toml", format!("[partition.lab]\n{key} = {value}\n"));
            node.run(&["set", "file", &file]).refused(&format!("line 2: {key} has no value"));
            node.run(&["set", "partition", "lab", &format!("{key}={value}")]).refused(&format!("{key}=none"));
        }
    }
    assert_eq!(node.json(&["set"]), before);
    node.run(&["set", "file", &cluster.write("rules.toml", "[partition.lab]\nusers\u{a0}=\u{a0}[\"none\"]\n")]).ok();
    node.run(&words("submit --partition lab -- true")).refused("may not use partition lab");
}

#[test]
fn unknown_names_are_taken_with_a_warning() {
    let cluster = Cluster::of(2);
    let warnings = |line: &str| {
        let outcome = cluster[0].run(&words(line));
        assert_eq!(outcome.code, Some(0), "{outcome:?}");
        Vec::from_iter(outcome.err.lines().map(|line| line.replace("peerq: warning: ", "")))
    };
    assert_eq!(warnings("set partition p users=root,@root,4711 nodes=A,b* default=true"), [""; 0]);
    assert_eq!(
        warnings("set partition p users=root,no-one,@no-team nodes=a,c,gpu*"),
        ["the cluster has no node named c, gpu*", "a knows no user named no-one", "a knows no group named @no-team"]
    );
    assert_eq!(warnings("set user * max_jobs=9"), [""; 0]);
    assert_eq!(warnings("set user no-one max_jobs=1"), ["a knows no user named no-one"]);
    assert_eq!(warnings("set admin no-one"), ["a knows no user named no-one"]);
    assert_eq!(warnings("set node n[1-2] features=ib"), ["the cluster has no node named n1, n2"]);
    assert_eq!(warnings("set qos one default=true"), [""; 0]);
    assert!(warnings("set qos two default=true")[0].contains("more than one qos is the default (one, two)"));
    assert_eq!(cluster[0].json(&["set"])["rules"]["partition"]["p"]["users"], "root,no-one,@no-team");
}

#[test]
fn an_export_gives_another_cluster_the_same_settings() {
    let (one, other) = (Cluster::of(1), Cluster::of(2));
    for line in [
        "lease 90s",
        "on-lost wait",
        "grace 0s",
        "admin daemon",
        "root-jobs deny",
        "retention 500d",
        "idle-gpus --warn 1h1s --end 2h",
        "partition short nodes=gpu[01-04],a max_time=1d1h1m default=true",
        "qos plain",
        "user * max_gpus=4",
        "node gpu[01-04] features=ib",
        "fair-share half_life=14d",
    ] {
        one[0].set(line, &one[0]);
    }
    let exported = one[0].run(&words("set export")).ok();
    let file = other.write("rules.toml", &exported);
    assert_eq!(one[0].run(&["set", "file", &file, "--prune"]).ok(), "Nothing changed.\n");
    assert!(other[0].run(&["set", "file", &file]).ok().ends_with("Made 16 changes.\n"));
    until_equal(|| other[1].json(&["set"]), one[0].json(&["set"]));
    assert_eq!(other[1].run(&words("set export")).ok(), exported);
}

#[test]
fn a_dry_run_shows_what_a_file_changes_and_prune_removes_the_rest() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    for line in ["lease 2m", "admin daemon", "qos old priority=1", "partition p max_time=1h max_jobs=2"] {
        node.set(line, node);
    }
    let file = cluster.write("rules.toml", "[cluster]\ngrace = \"5s\"\n[partition.p]\nmax_time = \"2h\"\n[qos.new]\n");
    let apply = |options: &str| node.run(&[&["set", "file", &file], &words(options)[..]].concat()).ok();
    let (before, audit) = (node.json(&["set"]), || node.run(&["audit"]).ok());
    let changes =
        "~ cluster grace: \"30s\" -> \"5s\"\n~ partition p max_jobs: 2 -> none; max_time: 1h -> 2h\n+ qos new\n";
    assert_eq!(apply("--dry-run"), format!("{changes}Would make 3 changes.\n"));
    assert_eq!(node.json(&["set"]), before);
    assert_eq!(apply(""), format!("{changes}Made 3 changes.\n"));
    assert_eq!([apply(""), apply("--dry-run")], ["Nothing changed.\n", "Nothing would change.\n"]);

    let pruned = node.json(&["set", "file", &file, "--prune"]);
    let removals =
        ["~ cluster admins: [\"daemon\"] -> []", "~ cluster lease: \"2m\" -> \"auto\"", "- qos old priority=1"];
    assert_eq!((&pruned["changed"], &pruned["changes"]), (&json!(true), &json!(removals)));
    assert_eq!(json!([pruned["admins"], pruned["lease_s"], pruned["rules"]["qos"]]), json!([[], null, {"new": {}}]));
    assert_eq!(node.json(&["set", "file", &file, "--prune"])["changed"], false);
    until_equal(|| audit().matches("set file").count(), 2);
    assert!(audit().contains("old is removed"), "{}", audit());
}

#[test]
fn a_file_that_would_lose_something_by_accident_changes_nothing() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.set("qos kept", node);
    node.finished(&node.submit(&[], "true"));
    let before = node.json(&["set"]);
    for (text, cause) in [
        ("# nothing\n", "--prune would remove every setting"),
        ("[cluster]\nretention = \"1m\"\n", "would delete 1 record"),
        ("[cluster]\nlease = \"1s\"\n", "a lease must be from 2s"),
        ("[cluster]\nidle_gpus_end = \"1h\"\n", "must be warned"),
        ("[cluster]\nleese = \"1m\"\n", "line 2: cluster has no key \"leese\""),
    ] {
        node.run(&["set", "file", &cluster.write("rules.toml", text), "--prune"]).refused(cause);
    }
    let file = cluster.write("rules.toml", "[cluster]\nretention = \"1m\"\n");
    assert!(node.run(&["set", "file", &file, "--dry-run"]).err.contains("would delete 1 record"));
    if has_root() {
        node.run_as(NOBODY, &["set", "file", &file]).refused("only an admin");
    }
    assert_eq!(node.json(&["set"]), before);
}
