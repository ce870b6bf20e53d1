//! Stores that are corrupt, newer, copied, rolled back or wiped.

use std::fs;

use crate::support::{Cluster, Outcome, until};

/// Returns a stopped cluster of one, the id of a job that it ran, and its store's bytes.
fn stopped_after_a_job() -> (Cluster, String, Vec<u8>) {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&["--name", "recognisable"], "true");
    cluster[0].finished(&id);
    cluster[0].stop();
    // Closing the last connection moves the write-ahead log into the file.
    let store = cluster[0].dir.join("store.db");
    rusqlite::Connection::open(&store).unwrap().execute_batch("PRAGMA wal_checkpoint(TRUNCATE)").unwrap();
    let bytes = fs::read(store).unwrap();
    (cluster, id, bytes)
}

#[test]
fn a_corrupt_or_newer_store_is_refused_untouched() {
    let (cluster, id, whole) = stopped_after_a_job();
    let changed = |change: &dyn Fn(&mut Vec<u8>)| {
        let mut bytes = whole.clone();
        change(&mut bytes);
        bytes
    };
    let names: Vec<usize> = (0..whole.len()).filter(|&at| whole[at..].starts_with(b"recognisable")).collect();
    let cases = [
        (Vec::new(), "is corrupt"),
        (b"not a store".repeat(999), "is corrupt"),
        (whole[..whole.len() / 2].to_vec(), "is corrupt"),
        (changed(&|bytes| bytes[4096..8192].fill(0xa5)), "is corrupt"),
        (changed(&|bytes| names.iter().for_each(|&at| bytes[at] ^= 1)), "fails its checksum"),
        // SQLite's `user_version`.
        (changed(&|bytes| bytes[63] += 1), "from a newer release"),
    ];
    let store = cluster[0].dir.join("store.db");
    for (bytes, cause) in cases {
        fs::write(&store, &bytes).unwrap();
        Outcome::of(&mut cluster[0].up()).refused(cause);
        assert!(fs::read(&store).unwrap() == bytes, "the store that {cause} was changed");
    }
    fs::write(&store, whole).unwrap();
    cluster[0].start();
    assert_eq!(cluster[0].show(&id)["state"], "completed");
}

#[test]
fn a_copied_store_starts_only_on_the_word_that_it_was_moved() {
    let (cluster, id, bytes) = stopped_after_a_job();
    let mut copy = cluster.prepare("copy", &[]);
    fs::create_dir(&copy.dir).unwrap();
    fs::write(copy.dir.join("store.db"), bytes).unwrap();
    Outcome::of(&mut copy.up()).refused("was copied or moved");
    copy.arguments.push("--moved".into());
    copy.start();
    assert_eq!(copy.show(&id)["state"], "completed");
}

#[test]
fn a_cloned_machine_joins_under_a_key_of_its_own() {
    let mut cluster = Cluster::of(2);
    cluster[1].stop();
    let clone = cluster.prepare("clone", &[]);
    fs::create_dir(&clone.dir).unwrap();
    fs::copy(cluster[1].dir.join("store.db"), clone.dir.join("store.db")).unwrap();
    cluster[1].start();
    cluster.admit(clone);
    assert_ne!(cluster[0].view_of("clone")["id"], cluster[0].view_of("b")["id"]);
    for name in ["b", "clone"] {
        cluster[0].run(&["run", "--on", name, "--", "true"]).ok();
    }
}

#[test]
fn a_new_cluster_in_a_folder_whose_store_was_moved_away_has_none_of_the_old_records() {
    let (cluster, id, _) = stopped_after_a_job();
    let node = &cluster[0];
    fs::remove_file(node.dir.join("store.db")).unwrap();
    node.start();
    node.run(&["show", &id]).refused("no job");
    assert_eq!(node.json(&["history"])["attempts"], serde_json::json!([]));
    assert!(node.dir.join("former-records.db").exists() && node.log().contains("former-records.db"));
}

#[test]
fn a_rolled_back_store_is_noticed_and_its_node_rejoins_under_a_new_key() {
    let mut cluster = Cluster::of(3);
    let (key, files) = (cluster[0].view_of("c")["id"].clone(), ["store.db", "store.db-wal", "store.db-mark"]);
    cluster[2].kill();
    let snapshot = files.map(|file| fs::read(cluster[2].dir.join(file)).unwrap());
    cluster[2].start();
    let ids: Vec<String> = (0..5).map(|_| cluster[2].submit(&[], "true")).collect();
    ids.iter().for_each(|id| drop(cluster[0].finished(id)));
    cluster[2].kill();
    files.iter().zip(snapshot).for_each(|(file, bytes)| fs::write(cluster[2].dir.join(file), bytes).unwrap());

    cluster.nodes[2].arguments.truncate(8);
    Outcome::of(&mut cluster[2].up()).refused("its store is an old copy");
    Outcome::of(&mut cluster[2].up()).refused("peerq up --join TICKET");
    let ticket = cluster[0].ticket();
    cluster.nodes[2].arguments.extend(["--join".into(), ticket]);
    cluster[2].start();
    until("the new key", || cluster[0].view_of("c")["state"] == "up" && cluster[0].view_of("c")["id"] != key);
    let fresh = cluster[2].submit(&["--on", "c"], "true");
    assert!(!ids.contains(&fresh), "the id {fresh} was given twice");
    for id in ids.iter().chain([&fresh]) {
        assert_eq!(cluster[2].finished(id)["state"], "completed");
    }
}
