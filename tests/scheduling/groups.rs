//! Unix groups in rules and among admins. Each node has files of its own in place of the machine's.

use std::fs;

use serde_json::{Value, json};

use super::words;
use crate::support::{Cluster, Node, has_root, until_equal};

const ADA: u32 = 61_001;
const BOB: u32 = 61_002;
/// Her primary group is `vision`, which does not list her.
const CY: u32 = 61_003;

/// The nodes share their users. Each has a file of groups, which is named after it.
fn cluster_with(groups: &[(&str, &str)]) -> Cluster {
    let mut cluster = Cluster::empty();
    let passwd = write_users(&cluster, 62_000);
    for (name, lines) in groups {
        let file = cluster.write(name, lines);
        let mounts = format!("mount --bind {passwd} /etc/passwd && mount --bind {file} /etc/group");
        cluster.admit(cluster.prepare(name, &[]).with_mounts(&mounts));
    }
    cluster
}

fn write_users(cluster: &Cluster, cys_group: u32) -> String {
    let users = [("ada", ADA, ADA), ("bob", BOB, BOB), ("cy", CY, cys_group)];
    let lines = users.map(|(name, uid, gid)| format!("{name}:x:{uid}:{gid}::/:/bin/sh\n")).concat();
    cluster.write("passwd", fs::read_to_string("/etc/passwd").unwrap() + &lines)
}

fn vision(node: &Node) -> Value {
    node.json(&["set"])["groups"]["vision"].clone()
}

/// Which of ada and bob may use the partition `lab`.
fn admitted(node: &Node) -> [bool; 2] {
    [ADA, BOB].map(|uid| {
        let outcome = node.run_as(uid, &words("submit --hold --partition lab -- true"));
        assert_eq!(outcome.code != Some(0), outcome.err.contains("may not use partition lab"), "{outcome:?}");
        outcome.code == Some(0)
    })
}

#[test]
fn a_group_stands_for_its_members_everywhere_and_follows_their_changes() {
    if !has_root() {
        return;
    }
    let cluster = cluster_with(&[("a", "vision:x:62000:ada\n"), ("b", "vision:x:62000:ada\n")]);
    let (a, b) = (&cluster[0], &cluster[1]);
    for line in
        ["partition lab users=@vision", "account team users=@vision", "user @vision max_jobs=0", "user ada max_jobs=1"]
    {
        a.set(line, b);
    }
    a.set("admin @vision", b);
    assert_eq!(admitted(b), [true, false]);
    assert_eq!(b.finished(&b.submit_as(ADA, "", "true"))["account"], "team");
    b.run_as(ADA, &words("set grace 9s")).ok();
    b.run_as(BOB, &words("set grace 9s")).refused("only an admin");
    b.run_as(CY, &words("submit -- true")).refused("user cy is capped at 0 running jobs");
    until_equal(|| vision(a), json!({"members": ["ada", "cy"], "source": "a", "stale": false}));

    a.set("user @vision --remove", b);
    write_users(&cluster, CY);
    ["a", "b"].iter().for_each(|file| drop(cluster.write(file, "vision:x:62000:bob\n")));
    until_equal(|| vision(b)["members"].clone(), json!(["bob"]));
    assert_eq!(admitted(b), [false, true]);
    b.run_as(ADA, &words("set grace 9s")).refused("only an admin");
    assert!(a.run(&words("set export")).ok().contains("[partition.lab]\nusers = \"@vision\""));
}

#[test]
fn a_lookup_that_fails_neither_opens_nor_empties_a_rule() {
    if !has_root() {
        return;
    }
    let cluster = cluster_with(&[("a", ""), ("b", "")]);
    let (a, b) = (&cluster[0], &cluster[1]);
    a.set("partition lab users=@vision", b);
    assert_eq!(admitted(a), [false, false]);
    a.run(&words("set partition lab users=@")).refused("name of a group");

    cluster.write("b", "vision:x:62000:ada\n");
    until_equal(|| vision(a), json!({"members": ["ada"], "source": "b", "stale": false}));
    cluster.write("b", "");
    until_equal(|| vision(a), json!({"members": ["ada"], "source": "b", "stale": true}));
    assert_eq!([admitted(a), admitted(b)], [[true, false]; 2]);
    assert!(a.run(&["set"]).ok().contains("b cannot look the group up now"));

    cluster.write("a", "vision:x:62000:bob\n");
    until_equal(|| vision(b), json!({"members": ["bob"], "source": "a", "stale": false}));
    a.kill();
    cluster.write("b", "vision:x:62000:\n");
    until_equal(|| vision(b), json!({"members": [], "source": "b", "stale": false}));
    assert_eq!(admitted(b), [false, false]);
}

#[test]
fn a_node_whose_lookups_hang_goes_by_what_another_found() {
    if !has_root() {
        return;
    }
    let mut cluster = cluster_with(&[("a", "vision:x:62000:ada\n")]);
    // Nothing ever writes to it, so whoever opens it waits for ever.
    let mounts = "mkfifo hung && mount --bind passwd /etc/passwd && mount --bind hung /etc/group";
    let mounts = format!("cd {} && {mounts}", cluster.work.display());
    cluster.admit(cluster.prepare("b", &[]).with_mounts(&mounts));
    let (a, b) = (&cluster[0], &cluster[1]);
    a.set("partition lab users=@vision", b);
    assert!(b.run(&words("set qos fast users=@vision")).err.contains("were not checked"));
    assert_eq!(admitted(b), [true, false]);
    assert_eq!(vision(b), json!({"members": ["ada"], "source": "a", "stale": false}));
}
