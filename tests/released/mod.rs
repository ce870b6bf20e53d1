//! What a release stored and printed is kept in a folder here, and every later release must open it and print the same.
//!
//! `PEERQ_RECORD=1` writes the folder of a new format, as root. One that is there stays for good.

mod migration;
mod moved;
mod recording;
mod rolling;
mod supervisor;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::support::{Cluster, has_root, until_equal};

/// The jobs in a released store.
const COMPLETED: &str = "11";
const HALF_FAILED: &str = "21";
const HELD: &str = "31";
const DEPENDENT: &str = "41";
const WAS_RUNNING: &str = "51";

/// Format 1 had only the first.
const STATE_FILES: [&str; 3] = ["store.db", "records.db", "payloads"];

const DECLARED_GPUS: &str = "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n";

fn folder(format: u8) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("../tests/released/format-{format}"))
}

fn released_formats() -> Vec<u8> {
    recording::record_if_asked();
    assert!(folder(1).exists());
    (1..=peerq_gossip::codec::FORMAT).filter(|&format| folder(format).exists()).collect()
}

fn copy_all(source: &Path, folder: &Path) {
    assert!(std::process::Command::new("cp").arg("-R").args([source, folder]).status().unwrap().success());
}

fn other_build(variable: &str) -> PathBuf {
    env::var_os(variable).unwrap_or_else(|| panic!("{variable} is not set; .ci/upgrades runs this test")).into()
}

fn reopened(format: u8) -> Cluster {
    resumed(restored(format))
}

/// As if the node had been drained, and then moved to this machine in the middle of a job.
fn restored(format: u8) -> Cluster {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", DECLARED_GPUS.repeat(2));
    let node = cluster.prepare("gpu1", &["--moved", "--config", &config]);
    fs::create_dir(&node.dir).unwrap();
    for name in STATE_FILES.into_iter().filter(|name| folder(format).join(name).exists()) {
        copy_all(&folder(format).join(name), &node.dir);
    }
    cluster.nodes.push(node);
    cluster
}

fn resumed(cluster: Cluster) -> Cluster {
    let node = &cluster[0];
    node.start();
    node.await_state(WAS_RUNNING, "pending");
    node.await_node("gpu1", "draining");
    until_equal(|| node.view_of("gpu1")["gpus"].clone(), 2);
    cluster
}

fn answer(cluster: &Cluster, command: &str) -> Value {
    let mut words: Vec<&str> = command.split(' ').collect();
    words.insert(1, "--json");
    cluster.write("train.sh", "#!/bin/sh\ntrue\n");
    serde_json::from_str(&cluster[0].run(&words).ok()).unwrap()
}

fn answers(format: u8) -> serde_json::Map<String, Value> {
    serde_json::from_str(&fs::read_to_string(folder(format).join("answers.json")).unwrap()).unwrap()
}

/// Fields may be added. None may go or change its type, nor its value where that must be `exact`.
fn assert_covers(new: &Value, old: &Value, exact: bool, path: &str) {
    match (old, new) {
        (Value::Object(old), Value::Object(new)) => old.iter().for_each(|(key, old)| {
            let new = new.get(key).unwrap_or_else(|| panic!("{path}.{key} has gone"));
            assert_covers(new, old, exact, &format!("{path}.{key}"));
        }),
        (Value::Array(old), Value::Array(new)) => {
            assert!(!exact || old.len() == new.len(), "{path} was {old:?}, and is {new:?}");
            old.iter().zip(new).for_each(|(old, new)| assert_covers(new, old, exact, &format!("{path}[]")));
        }
        // Format 1 could not tell what an array's task was given.
        (Value::Null, _) if path.contains(".given_") => {}
        _ if exact => assert_eq!(new, old, "{path}"),
        (Value::Null, _) | (_, Value::Null) => {}
        _ => assert_eq!(std::mem::discriminant(new), std::mem::discriminant(old), "{path} was {old}, and is {new}"),
    }
}

#[test]
fn every_released_store_opens_whole_and_its_json_keeps_its_fields() {
    for format in released_formats() {
        let cluster = reopened(format);
        for (command, old) in answers(format) {
            let new = answer(&cluster, &command);
            assert_covers(&new, &old, recording::EXACT.contains(&&*command), &command);
        }
    }
}

#[test]
fn the_unfinished_jobs_of_every_released_store_run_to_their_end() {
    // They are root's.
    if !has_root() {
        return;
    }
    for format in released_formats() {
        let cluster = reopened(format);
        let node = &cluster[0];
        node.run(&["undrain"]).ok();
        assert_eq!(node.finished(WAS_RUNNING)["attempt"], 2);
        assert_eq!([HELD, DEPENDENT].map(|id| node.show(id)["state"].clone()), ["pending", "pending"]);
        node.run(&["release", HELD]).ok();
        // The held job's script checks its arguments and its environment.
        for id in [HELD, DEPENDENT, WAS_RUNNING, COMPLETED] {
            assert_eq!(node.finished(id)["state"], "completed");
        }
        assert_eq!(node.show(HALF_FAILED)["array"]["states"], json!({ "completed": 2, "failed": 2 }));
        assert_eq!(node.submit(&[], "true"), "61");
    }
}
