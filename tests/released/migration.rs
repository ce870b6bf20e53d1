//! The one upgrade that stops the cluster: from format 1.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{
    COMPLETED, answer, answers, assert_covers, folder, other_build, recording::EXACT, reopened, restored, resumed,
};
use crate::support::{AWAIT_GO, BINARY, Cluster, Node, Outcome, is_alive, signal, until, until_equal};

/// The format of its store, and every value in it.
fn contents(node: &Node) -> (u32, Vec<Vec<u8>>) {
    // A copy, since SQLite would otherwise clear away what a crash left.
    let copy = tempfile::tempdir().unwrap();
    for file in ["store.db", "store.db-wal"] {
        drop(fs::copy(node.dir.join(file), copy.path().join(file)));
    }
    let store = rusqlite::Connection::open(copy.path().join("store.db")).unwrap();
    let tables = ["notes", "records", "large_records", "attempts", "history", "traces"];
    let tables = tables.into_iter().filter(|table| store.table_exists(None, *table).unwrap());
    let query = Vec::from_iter(tables.map(|table| format!("SELECT value FROM {table}"))).join(" UNION ALL ");
    let values = store.prepare(&query).unwrap().query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    (store.pragma_query_value(None, "user_version", |row| row.get(0)).unwrap(), values)
}

/// Five attempts had ended, and one is lost when the node resumes.
pub(super) const HISTORY_ROWS: usize = 6;

pub(super) fn history(node: &Node) -> Vec<Value> {
    node.json(&["history", "--since", "2027-01-01", "--until", "2100-01-01"])["attempts"].as_array().unwrap().clone()
}

fn format_of(node: &Node) -> u32 {
    contents(node).0
}

#[test]
fn a_migration_that_is_cut_short_leaves_the_old_store_and_is_done_again() {
    // The kernel kills a process that writes past this many blocks of a file, which ends each try a little later.
    let mut cut_short = 0;
    for blocks in (1..).step_by(24) {
        let mut cluster = restored(1);
        let before = contents(&cluster[0]);
        cluster.nodes[0].wrapper =
            ["sh", "-c", &format!("ulimit -c 0; ulimit -f {blocks}; exec \"$0\" \"$@\"")].map(Into::into).into();
        let mut daemon = cluster[0].up().stderr(std::process::Stdio::null()).spawn().unwrap();
        until("a crash or a start", || {
            daemon.try_wait().unwrap().is_some() || cluster[0].run(&["status"]).code == Some(0)
        });
        drop((daemon.kill(), daemon.wait()));
        let is_migrated = format_of(&cluster[0]) == 2;
        assert!(is_migrated || contents(&cluster[0]) == before);

        cluster.nodes[0].wrapper.clear();
        let cluster = resumed(cluster);
        EXACT
            .iter()
            .for_each(|command| assert_covers(&answer(&cluster, command), &answers(1)[*command], true, command));
        if is_migrated {
            break;
        }
        cut_short += 1;
    }
    assert!(cut_short >= 3, "only {cut_short} tries ended in the middle");
}

#[test]
fn a_start_that_fails_leaves_the_store_in_its_old_format() {
    let mut cluster = restored(1);
    let (store, taken) = (cluster[0].dir.join("store.db"), std::net::TcpListener::bind((&*cluster.ip, 0)).unwrap());
    let arguments = &mut cluster.nodes[0].arguments;
    let listen = arguments.iter().position(|word| word == "--listen").unwrap() + 1;
    arguments[listen] = taken.local_addr().unwrap().to_string();
    Outcome::of(&mut cluster[0].up()).refused("is in use");
    assert_eq!(format_of(&cluster[0]), 1);

    let mut damaged = fs::read(&store).unwrap();
    let names = Vec::from_iter((0..damaged.len()).filter(|&at| damaged[at..].starts_with(b"evaluate")));
    names.into_iter().for_each(|at| damaged[at] ^= 1);
    fs::write(&store, &damaged).unwrap();
    Outcome::of(&mut cluster[0].up()).refused("is corrupt");
    assert!(fs::read(&store).unwrap() == damaged);
}

#[test]
fn a_store_that_was_put_back_after_an_upgrade_is_migrated_again() {
    let cluster = reopened(1);
    let later = cluster[0].submit(&[], "true");
    cluster[0].run(&["cancel", &later]).ok();
    cluster[0].finished(&later);
    until("its record", || history(&cluster[0]).len() == HISTORY_ROWS + 1);
    cluster[0].stop();
    fs::copy(folder(1).join("store.db"), cluster[0].dir.join("store.db")).unwrap();
    let cluster = resumed(cluster);
    cluster[0].run(&["show", &later]).refused("there is no job");
    assert_eq!(cluster[0].show(COMPLETED)["state"], "completed");
    until_equal(|| history(&cluster[0]).len(), HISTORY_ROWS);
}

#[test]
#[ignore = "needs the builds of .ci/upgrades"]
fn what_a_killed_supervisor_of_the_released_binary_left_is_killed_before_its_job_is_retried() {
    let mut cluster = Cluster::empty();
    let mut node = cluster.prepare("a", &[]);
    node.program = other_build("PEERQ_FORMAT_1");
    cluster.admit(node);
    let id = cluster[0].submit(&[], &format!("echo $$ >> pids; {AWAIT_GO}"));
    let (first, supervisor) = (cluster.await_line("pids").parse().unwrap(), cluster[0].supervisor_pid());
    cluster[0].kill();
    signal(supervisor, Signal::SIGKILL);
    until("the supervisor to die", || !is_alive(supervisor));
    assert!(is_alive(first));

    cluster.nodes[0].program = BINARY.into();
    cluster[0].start();
    cluster.await_lines("pids", 2);
    assert!(!is_alive(first));
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

#[test]
#[ignore = "needs the builds of .ci/upgrades"]
fn a_cluster_of_the_released_binary_keeps_everything() {
    let mut cluster = Cluster::empty();
    for name in ["a", "b", "c"] {
        let mut node = cluster.prepare(name, &[]);
        node.program = other_build("PEERQ_FORMAT_1");
        cluster.admit(node);
    }
    for setting in
        ["lease 2m", "admin ada", "account vision shares=3", "partition main default=true", "user * max_jobs=16"]
    {
        cluster[1].run(&["set"].into_iter().chain(setting.split(' ')).collect::<Vec<_>>()).ok();
    }
    let done = ["a", "b", "c"]
        .map(|name| cluster.named(name).submit(&["--on", name, "-A", "vision"], "echo $PEERQ_NODE; sleep 1"));
    let sweep = cluster[1].submit(&["--array", "1-40"], "[ $PEERQ_TASK_ID -le 37 ] || [ -e mended ]");
    done.iter().chain([&sweep]).for_each(|id| drop(cluster[0].finished(id)));
    let held = cluster[2].submit(&["--hold"], "echo once >> held");
    fs::create_dir(cluster.work.join("project")).unwrap();
    cluster.write("project/data", "travelled\n");
    let script = format!("#!/bin/sh\n# {}\ncat data >> {}/sent\n", "long ".repeat(200), cluster.work.display());
    cluster.write("project/job.sh", script);
    let mut send = cluster[1].command(&["submit", "--after-ok", &held, "--send", ".", "job.sh"]);
    send.current_dir(cluster.work.join("project")).env("PEERQ_SEND_DIR", &cluster.work);
    let sent = Outcome::of(&mut send).ok().trim().to_string();
    let dependent = cluster[0].submit(&["--after-ok", &held], "echo once >> dependent");
    let begun =
        cluster[0].submit(&["--array", "1-3%1"], "echo $PEERQ_TASK_ID >> begun; until [ -e next ]; do sleep 0.1; done");
    let straggler = cluster[0].submit(&["--on", "c"], &format!("echo once >> straggler; {AWAIT_GO}; exit 3"));
    ["begun", "straggler"].iter().for_each(|file| drop(cluster.await_line(file)));
    cluster[0].run(&["drain", "--all"]).ok();
    for (node, name) in cluster.nodes.iter().zip(["a", "b", "c"]) {
        until("the drain", || node.view_of(name)["state"] != "up");
    }
    cluster.write("next", "");
    until_equal(|| cluster[0].show(&begun)["array"]["states"].clone(), json!({ "completed": 1, "pending": 2 }));
    let pending = cluster[1].submit(&[], "echo once >> pending");
    cluster[0].await_state(&pending, "pending");

    let ids = done.iter().chain([&sweep]).map(|id| format!("show {id}"));
    let past = Vec::from_iter(ids.chain(["set".into(), "history --account vision".into()]));
    let look = |cluster: &Cluster| Vec::from_iter(past.iter().map(|command| answer(cluster, command)));
    let (before, history_rows) = (look(&cluster), |cluster: &Cluster| answer(cluster, "history --limit 1000"));
    let rows_before = history_rows(&cluster);
    let supervisor = cluster[2].supervisor_pid();
    cluster.nodes.iter().for_each(Node::stop);

    // The last node still has a job. Its old supervisor then dies, with an ending that no daemon has stored.
    cluster.nodes[2].program = BINARY.into();
    Outcome::of(&mut cluster[2].up()).refused("peerq drain --all");
    assert_eq!(format_of(&cluster[2]), 1);
    cluster.write("go", "");
    let files = || fs::read_dir(&cluster[2].dir).unwrap().flatten().flat_map(|it| fs::read_dir(it.path())).flatten();
    until("the ending", || files().flatten().any(|file| file.file_name().to_string_lossy().starts_with("result-")));
    signal(supervisor, Signal::SIGKILL);
    until("the supervisor to die", || !is_alive(supervisor));

    // One node is started with the old release by mistake. Each start script still has its ticket of format 1.
    cluster[1].start();
    let mut new_client = std::process::Command::new(BINARY);
    Outcome::of(new_client.args(["submit", "--", "true"]).env("PEERQ_DIR", &cluster[1].dir))
        .refused("runs an earlier release");
    cluster.nodes[0].program = BINARY.into();
    cluster[0].start();
    assert!(cluster[0].run(&["status"]).ok().contains("2 nodes had release 0.1.0 when last heard from"));
    cluster[2].start();
    until("one to be left", || cluster[0].run(&["status"]).ok().contains("release 0.1.0 when last heard from: b"));
    cluster[1].stop();
    cluster.nodes[1].program = BINARY.into();
    cluster[1].start();
    until("the cluster to be whole", || {
        cluster.nodes.iter().all(|node| node.run(&["status", "--check"]).code == Some(0))
    });

    for ((new, mut old), command) in look(&cluster).iter().zip(before).zip(&past) {
        // It is a sentence, which a release may reword.
        old.as_object_mut().map(|fields| fields.remove("reason"));
        assert_covers(new, &old, true, command);
    }
    let rows = |history: &Value| history["attempts"].as_array().unwrap().clone();
    let assert_old_rows = |history: Value| {
        let covers = |new: &Value, old: &Value| old.as_object().unwrap().iter().all(|(key, value)| new[key] == *value);
        for old in rows(&rows_before) {
            assert_eq!(rows(&history).iter().filter(|new| covers(new, &old)).count(), 1, "{old} in {history}");
        }
    };
    assert!(rows(&rows_before).len() >= 44);
    assert_old_rows(history_rows(&cluster));
    assert_eq!(cluster[0].run(&["logs", &done[1]]).ok(), "b\n");
    let ended = cluster[0].finished(&straggler);
    assert_eq!((&ended["exit_code"], &ended["attempt"]), (&3.into(), &1.into()));

    cluster[0].run(&["undrain", "a", "b", "c"]).ok();
    assert_eq!(cluster[1].finished(&pending)["state"], "completed");
    assert_eq!(cluster[1].show(&held)["state"], "pending");
    cluster[0].run(&["release", &held]).ok();
    cluster.write("mended", "");
    let rerun = cluster[2].run(&["rerun", &sweep]).ok().trim().to_string();
    for id in [&held, &dependent, &sent, &begun, &rerun] {
        assert_eq!(cluster[2].finished(id)["state"], "completed");
    }
    assert_eq!(cluster[2].show(&rerun)["array"]["states"], json!({ "completed": 3 }));
    assert_eq!(["held", "dependent", "pending", "straggler"].map(|file| cluster.read(file)), ["once\n"; 4]);
    assert_eq!(["begun", "sent"].map(|file| cluster.read(file)), ["1\n2\n3\n", "travelled\n"]);

    // What only `c` remembered under format 1 is on the others by now.
    cluster[2].crash();
    cluster[0].await_node("c", "down");
    cluster[0].run(&["forget", "c"]).ok();
    assert_old_rows(history_rows(&cluster));

    cluster[0].stop();
    cluster.nodes[0].program = other_build("PEERQ_FORMAT_1");
    Outcome::of(&mut cluster[0].up()).refused("from a newer release");
    cluster.nodes[0].program = BINARY.into();
}
