//! `peerq backup` on a running node, and `peerq restore` after it is lost.

use std::{
    fs::{self, File},
    os::unix::fs::{MetadataExt, symlink},
    process::Stdio,
};

use serde_json::Value;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root, until, until_equal};

const FILE: &str = "peerq.backup";

/// What a cluster had when it was backed up.
struct Past {
    failed: String,
    waiting: String,
    history: Value,
    usage: Value,
}

/// It is too long to travel inside its job, so it is a blob.
fn script(line: &str) -> String {
    format!("#!/bin/sh\n# {}\n{line}\n", "a long comment ".repeat(100))
}

/// Several pieces' worth, which does not compress.
fn data() -> Vec<u8> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(1), next).map(|state| (state >> 56) as u8).take(3 << 20).collect()
}

fn history(node: &Node) -> Value {
    node.json(&["history"])["attempts"].clone()
}

fn usage(node: &Node) -> Value {
    node.json(&["usage"])["usage"].clone()
}

/// A setting, a job that failed on the last node, and a held one with a script, an environment and files.
fn live_a_little(cluster: &Cluster) -> Past {
    let (node, runner) = (&cluster[0], &cluster.nodes.last().unwrap().name);
    node.run(&["set", "user", "ada", "max_jobs=7"]).ok();
    let failing = cluster.write("failing.sh", script("exit 3"));
    let failed = node.run(&["submit", "--on", runner, &failing]).ok().trim().to_string();
    assert_eq!(node.finished(&failed)["exit_code"], 3);

    fs::create_dir(cluster.work.join("project")).unwrap();
    let (original, result) = (cluster.write("original", data()), cluster.work.join("result"));
    cluster.write("project/data", data());
    cluster.write("project/job.sh", script(&format!("cmp data {original} && echo $1 $TOKEN > {}", result.display())));
    let mut submit = node.command(&["submit", "--hold", "--send", ".", "job.sh", "argument"]);
    submit.current_dir(cluster.work.join("project")).env("TOKEN", "secret");
    let waiting = Outcome::of(submit.env("PEERQ_SEND_DIR", &cluster.work)).ok().trim().to_string();
    fs::remove_dir_all(cluster.work.join("project")).unwrap();
    for node in &cluster.nodes {
        until("the held job to spread", || node.run(&["show", &waiting]).code == Some(0));
        until_equal(|| history(node).as_array().unwrap().len(), 1);
    }
    Past { failed, waiting, history: history(node), usage: usage(node) }
}

/// Restores into a folder of another name, as on a new machine. The node is not started.
fn restored(cluster: &Cluster, name: &str) -> (Node, String) {
    let mut node = cluster.prepare(name, &[]);
    node.dir.set_file_name(format!("{name}-restored"));
    let outcome = node.run(&["restore", FILE]);
    assert_eq!(outcome.code, Some(0), "{outcome:?}");
    (node, outcome.err)
}

fn check_goes_on(cluster: &Cluster, node: &Node, past: &Past, later: &[String]) {
    assert!(node.run(&["set"]).ok().contains("max_jobs=7"));
    assert_eq!((history(node), usage(node)), (past.history.clone(), past.usage.clone()));
    assert_eq!(node.run(&["show", "--script", &past.failed]).ok(), script("exit 3"));
    assert!(node.run(&["audit"]).ok().contains("max_jobs=7"));

    node.run(&["release", &past.waiting]).ok();
    assert_eq!(node.finished(&past.waiting)["state"], "completed");
    assert_eq!(cluster.read("result"), "argument secret\n");
    let fresh = node.submit(&[], "true");
    assert!(later.iter().all(|id| id.parse::<u64>().unwrap() < fresh.parse().unwrap()), "{fresh} after {later:?}");
    assert_eq!(node.finished(&fresh)["state"], "completed");

    // A record at a position that was used before would be taken for one that is stored already.
    node.run(&["set", "user", "ada", "max_jobs=8"]).ok();
    until("the new audit record", || node.run(&["audit"]).ok().contains("max_jobs=8"));
    until_equal(|| history(node).as_array().unwrap().len(), 3);
    until("the cluster to be whole", || node.run(&["status", "--check"]).code == Some(0));
}

#[test]
fn a_lone_node_comes_back_with_its_records_settings_and_waiting_jobs() {
    let cluster = Cluster::of(1);
    let past = live_a_little(&cluster);
    let said = cluster[0].run(&["backup", FILE]);
    assert!(said.code == Some(0) && said.err.contains("1 unfinished job, "), "{said:?}");
    assert_eq!(fs::metadata(cluster.work.join(FILE)).unwrap().mode() & 0o777, 0o600);
    let later = [(); 3].map(|()| cluster[0].submit(&["--hold"], "true"));
    cluster[0].crash();

    let (node, _) = restored(&cluster, "a");
    node.start();
    node.run(&["show", &later[0]]).refused("no job");
    check_goes_on(&cluster, &node, &past, &later);
}

#[test]
fn a_job_that_ran_during_the_backup_runs_again_unless_it_must_not() {
    let cluster = Cluster::of(1);
    let again = cluster[0].submit(&[], &format!("echo $PEERQ_ATTEMPT >> again; {AWAIT_GO}"));
    cluster.await_line("again");
    cluster[0].run(&["drain"]).ok();
    let once = cluster[0].submit(&["--no-requeue"], "echo ran >> once");
    cluster[0].run(&["backup", FILE]).ok();
    cluster[0].run(&["undrain"]).ok();
    cluster[0].finished(&once);
    cluster[0].crash();

    let (node, _) = restored(&cluster, "a");
    node.start();
    node.run(&["undrain"]).ok();
    assert_eq!(cluster.await_lines("again", 2), ["1", "2"]);
    cluster.write("go", "");
    assert_eq!(node.finished(&again)["state"], "completed");
    assert_eq!((node.show(&once)["held"].clone(), cluster.read("once")), (true.into(), "ran\n".into()));
}

#[test]
fn one_backup_brings_back_a_cluster_that_was_lost_whole() {
    let mut cluster = Cluster::of(3);
    let past = live_a_little(&cluster);
    cluster.await_voters(3);
    cluster[1].run(&["backup", FILE]).ok();
    let later = [cluster[1].submit(&["--hold"], "true")];
    cluster.nodes.iter().for_each(Node::crash);

    let (node, said) = restored(&cluster, "b");
    assert!(said.contains("`peerq forget a`, `peerq forget c`"), "{said}");
    node.start();
    for name in ["a", "c"] {
        node.await_node(name, "down");
        node.run(&["forget", name]).ok();
    }
    check_goes_on(&cluster, &node, &past, &later);

    // It is a cluster like any other: a new node joins it, and gets the records.
    cluster.nodes.push(node);
    cluster.add("d", &[]);
    assert_eq!(cluster.named("d").run(&["run", "--on", "d", "--", "echo", "hello"]).ok(), "hello\n");
    assert_eq!(cluster.named("d").run(&["show", "--script", &past.failed]).ok(), script("exit 3"));
}

#[test]
fn a_node_that_holds_no_records_backs_up_all_of_them_or_says_that_it_cannot() {
    let mut cluster = Cluster::forgetful(3, &[]);
    let failing = cluster.write("failing.sh", script("exit 3"));
    let failed = cluster[0].run(&["submit", &failing]).ok().trim().to_string();
    cluster[0].finished(&failed);
    cluster.await_pruning();
    cluster.admit(cluster.prepare("d", &[]).forgetful());
    until("the job to spread", || cluster[3].run(&["show", &failed]).code == Some(0));
    let before = history(&cluster[3]);
    cluster[3].run(&["backup", FILE]).ok();

    cluster.nodes[..3].iter().for_each(Node::crash);
    let partial = cluster[3].run(&["backup", "partial"]);
    assert!(partial.code == Some(1) && partial.err.contains("lacks some of the cluster's records"), "{partial:?}");
    assert!(cluster[3].run(&["backup", FILE]).err.contains(&format!("this backup is in {FILE}.incomplete")));
    cluster[3].crash();

    let (node, _) = restored(&cluster, "d");
    node.start();
    for name in ["a", "b", "c"] {
        node.await_node(name, "down");
        node.run(&["forget", name]).ok();
    }
    assert_eq!(history(&node), before);
    assert_eq!(node.run(&["show", "--script", &failed]).ok(), script("exit 3"));
}

#[test]
fn a_node_that_is_restored_while_its_cluster_lives_stops_and_harms_nothing() {
    let cluster = Cluster::of(3);
    let held = cluster[0].submit(&["--hold", "--no-requeue"], "echo $PEERQ_ATTEMPT >> ran");
    cluster.await_voters(3);
    cluster[2].run(&["backup", FILE]).ok();

    // As in a drill: the node that was backed up still runs.
    let (mut copy, _) = restored(&cluster, "c");
    Outcome::of(&mut copy.up()).refused("the cluster lives on");
    Outcome::of(&mut copy.up()).refused("peerq up --join TICKET");
    cluster[2].run(&["release", &held]).ok();
    assert_eq!(cluster[2].finished(&held)["state"], "completed");
    assert_eq!(cluster.read("ran"), "1\n");
    assert!(cluster.nodes.iter().all(Node::is_running));

    copy.arguments[1] = "spare".into();
    copy.arguments.extend(["--join".into(), cluster[0].ticket()]);
    copy.start();
    assert_eq!(copy.run(&["run", "--on", "spare", "--", "echo", "hello"]).ok(), "hello\n");
    assert_ne!(copy.view_of("spare")["id"], copy.view_of("c")["id"]);
}

#[test]
fn a_bad_file_or_a_folder_in_use_is_refused_and_nothing_is_left() {
    let cluster = Cluster::of(1);
    let past = live_a_little(&cluster);
    cluster[0].run(&["backup", FILE]).ok();
    cluster[0].run(&["restore", FILE]).refused("is not empty");
    assert_eq!(cluster[0].show(&past.waiting)["held"], true);
    cluster[0].stop();
    cluster[0].run(&["restore", FILE]).refused("is not empty");

    let whole = fs::read(cluster.work.join(FILE)).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    let cases = [
        (Vec::new(), "not a backup"),
        (fs::read(cluster[0].dir.join("store.db")).unwrap(), "not a backup"),
        (whole[..whole.len() / 2].to_vec(), "is cut short"),
        (whole[..whole.len() - 1].to_vec(), "is cut short"),
        (flipped, "is damaged"),
        (whole.repeat(2), "is damaged"),
    ];
    let (absent, empty) = (cluster.prepare("absent", &[]), cluster.prepare("empty", &[]));
    fs::create_dir(&empty.dir).unwrap();
    for (bytes, cause) in cases {
        let file = cluster.write("bad", bytes);
        for node in [&absent, &empty] {
            let outcome = node.run(&["restore", &file]);
            assert!(outcome.err.contains("\ntry: "), "{outcome:?}");
            outcome.refused(cause);
        }
        assert!(!absent.dir.exists() && fs::read_dir(&empty.dir).unwrap().next().is_none());
    }
    absent.run(&["restore", "no-such-file"]).refused("cannot read no-such-file");

    // What a restore that was killed has left is no obstacle.
    fs::create_dir(empty.dir.join("restoring")).unwrap();
    fs::write(empty.dir.join("restoring/store.db"), "half").unwrap();
    empty.run(&["restore", FILE]).ok();
    empty.start();
    assert_eq!(empty.show(&past.waiting)["held"], true);
}

#[test]
fn a_backup_goes_through_a_pipe_one_at_a_time_while_jobs_run() {
    let cluster = Cluster::of(1);
    let past = live_a_little(&cluster);
    // It is far larger than a pipe, so it stays under way until the other end is read.
    let mut backup =
        cluster[0].command(&["backup", "-"]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let pipe = backup.stdout.take().unwrap();
    until("the audit record", || cluster[0].run(&["audit"]).ok().contains("backup"));
    cluster[0].run(&["backup", FILE]).refused("is under way");
    assert_eq!(cluster[0].run(&["run", "--", "echo", "hello"]).ok(), "hello\n");

    let node = cluster.prepare("piped", &[]);
    Outcome::of(node.command(&["restore", "-"]).stdin(pipe)).ok();
    Outcome::of_child(backup).ok();
    cluster[0].run(&["backup", FILE]).ok();
    cluster[0].crash();
    node.start();
    assert_eq!(node.show(&past.failed)["exit_code"], 3);
}

#[test]
fn a_backup_that_fails_leaves_no_file_and_replaces_nothing() {
    let cluster = Cluster::of(1);
    let (node, names) = (&cluster[0], || fs::read_dir(&cluster.work).unwrap().count());
    cluster.write("thesis", "years of work");
    symlink("thesis", cluster.work.join("link")).unwrap();
    for name in ["thesis", "link", "."] {
        node.run(&["backup", name]).refused("is not a backup");
    }
    assert_eq!(cluster.read("thesis"), "years of work");
    node.run(&["backup", "nowhere/file"]).refused("cannot write nowhere/file");
    let mut to_full_disk = node.command(&["backup", "-"]);
    to_full_disk.stdout(File::options().write(true).open("/dev/full").unwrap()).stderr(Stdio::piped());
    Outcome::of_child(to_full_disk.spawn().unwrap()).refused("No space left");

    until("the failed backup to end", || node.run(&["backup", FILE]).code == Some(0));
    node.run(&["backup", FILE]).ok();
    let (before, count) = (fs::read(cluster.work.join(FILE)).unwrap(), names());
    node.stop();
    node.run(&["backup", FILE]).refused("no node is running");
    assert!(fs::read(cluster.work.join(FILE)).unwrap() == before && names() == count);
}

#[test]
fn only_an_admin_may_back_up_and_the_file_is_written_with_their_own_rights() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run_as(NOBODY, &["backup", FILE]).refused("only an admin may");
    assert_eq!(fs::read_dir(&cluster.work).unwrap().count(), 0);

    node.run(&["set", "admin", "nobody"]).ok();
    let closed = cluster.root.path().join(FILE);
    node.run_as(NOBODY, &["backup", closed.to_str().unwrap()]).refused("Permission denied");
    assert!(!closed.exists());
    node.run_as(NOBODY, &["backup", FILE]).ok();
    let file = fs::metadata(cluster.work.join(FILE)).unwrap();
    assert_eq!((file.uid(), file.mode() & 0o777), (NOBODY, 0o600));
    let is_the_backup = |record: &Value| record["action"] == "backup" && record["user"] == "nobody";
    until("the audit record", || node.json(&["audit"]).as_array().unwrap().iter().any(is_the_backup));
}
