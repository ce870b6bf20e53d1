//! What the migration moves out of a store of format 1: history to the archive, and payloads to their own files.

use std::{fs, os::unix::fs::MetadataExt};

use serde_json::json;

use super::{
    COMPLETED, HALF_FAILED, answer, answers, assert_covers,
    migration::{HISTORY_ROWS, history},
    recording::EXACT,
    reopened, restored, resumed,
};
use crate::support::{Node, has_root, until, until_equal};

fn has_environment_in_store(node: &Node) -> bool {
    let files = ["store.db", "store.db-wal"].map(|file| fs::read(node.dir.join(file)).unwrap_or_default());
    files.iter().any(|bytes| bytes.windows(16).any(|window| window == b"DATASET=imagenet"))
}

#[test]
fn migrated_history_outlives_the_node_that_ran_it() {
    let mut cluster = reopened(1);
    until_equal(|| history(&cluster[0]).len(), HISTORY_ROWS);
    let (rows, usage) = (history(&cluster[0]), ["usage", "--since", "2027-01-01", "--until", "2100-01-01"]);
    let hours = cluster[0].json(&usage)["usage"].clone();
    for name in ["b", "c"] {
        // The waiting job needs GPUs, so these add nothing to the history.
        let node = cluster.prepare(name, &["--join", &cluster[0].ticket()]);
        node.start();
        cluster.nodes.push(node);
    }
    cluster.await_voters(3);
    for node in &cluster.nodes {
        until_equal(|| history(node), rows.clone());
        until("three copies", || node.run(&["status", "--check"]).code == Some(0));
    }
    cluster.nodes.remove(0).crash();
    cluster[0].await_node("gpu1", "down");
    cluster[0].run(&["forget", "gpu1"]).ok();

    for node in &cluster.nodes {
        assert_eq!((history(node), node.json(&usage)["usage"].clone()), (rows.clone(), hours.clone()));
        assert_eq!(node.show(COMPLETED)["state"], "completed");
    }
    let command = EXACT.into_iter().find(|command| command.starts_with("history")).unwrap();
    assert_covers(&answer(&cluster, command), &answers(1)[command], true, command);
}

#[test]
fn an_array_that_failed_under_format_1_can_be_rerun() {
    // It is root's.
    if !has_root() {
        return;
    }
    let cluster = reopened(1);
    let node = &cluster[0];
    node.run(&["undrain"]).ok();
    let rerun = node.run(&["rerun", HALF_FAILED]).ok().trim().to_string();
    // Its command fails every task above 2, and a shell that was given no command would not.
    let job = node.finished(&rerun);
    assert_eq!((&job["array"]["states"], &job["exit_code"]), (&json!({ "failed": 2 }), &json!(1)));
}

#[test]
fn no_environment_is_left_in_the_store_and_it_stays_the_same_file() {
    let cluster = restored(1);
    let store = cluster[0].dir.join("store.db");
    // A store that has been in use has deleted payloads in its free pages too.
    let churn = "CREATE TABLE gone AS SELECT replace(hex(zeroblob(50000)), '00', 'DATASET=imagenet'); DROP TABLE gone";
    rusqlite::Connection::open(&store).unwrap().execute_batch(churn).unwrap();
    let inode = fs::metadata(&store).unwrap().ino();
    assert!(has_environment_in_store(&cluster[0]));
    let cluster = resumed(cluster);
    assert!(!has_environment_in_store(&cluster[0]));
    assert_eq!(fs::metadata(&store).unwrap().ino(), inode);
}

#[test]
fn history_is_migrated_whole_when_it_takes_many_batches_and_has_lost_its_outcomes() {
    let cluster = restored(1);
    let store = rusqlite::Connection::open(cluster[0].dir.join("store.db")).unwrap();
    // Copies of one row come first, so that the others are in a later batch. Being the same attempt, they count once.
    let copies = "WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 5000)
                  INSERT INTO history SELECT n, claim, ledger, job, task, value FROM counter, (SELECT * FROM history LIMIT 1);
                  INSERT INTO history VALUES (0, 0, 0, 0, 0, x'0102030405');
                  DELETE FROM attempts";
    store.execute_batch(copies).unwrap();
    drop(store);
    let cluster = resumed(cluster);
    let command = EXACT.into_iter().find(|command| command.starts_with("history")).unwrap();
    assert_covers(&answer(&cluster, command), &answers(1)[command], true, command);
}
