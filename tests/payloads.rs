//! Where scripts, environments and sent files are stored, and when they are erased.

use std::{
    fs,
    io::Read,
    path::{Path, PathBuf},
    sync::Arc,
};

use peerq_api::{Client, Mail, request::Submit};
use peerq_model::{BlobId, BlobRef, Bundle, Command, Payload, Request, Submission, Submitted, Token};

use crate::support::{Cluster, NOBODY, Node, Outcome, PATIENCE, has_root, until, until_equal};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

fn blobs(node: &Node, kind: &str) -> Vec<PathBuf> {
    let all = files_in(&node.dir.join("payloads"));
    all.into_iter().filter(|path| path.extension().is_some_and(|it| it == kind)).collect()
}

/// Whether any file in the state folder has this text.
fn has(node: &Node, text: &str) -> bool {
    let contents = files_in(&node.dir).into_iter().filter(|path| path.is_file()).filter_map(|path| fs::read(path).ok());
    contents.into_iter().any(|bytes| bytes.windows(text.len()).any(|window| window == text.as_bytes()))
}

fn submit_with(node: &Node, token: &str, arguments: &[&str]) -> String {
    Outcome::of(node.command(&[&["submit"], arguments].concat()).env("HF_TOKEN", token)).ok().trim().into()
}

/// Sends a new file of random bytes, with a job that checks its copy.
fn send(cluster: &Cluster, node: &Node, uid: Option<u32>, (name, mib): (&str, u64), options: &[&str]) -> Outcome {
    let mut bytes = Vec::new();
    fs::File::open("/dev/urandom").unwrap().take(mib << 20).read_to_end(&mut bytes).unwrap();
    let original = cluster.write(name, bytes);
    let arguments = [&["submit", "--send", name], options, &["--", "cmp", name, &original]].concat();
    Outcome::of(node.command_as(uid, &arguments).env("PEERQ_SEND_DIR", &cluster.work))
}

#[test]
fn a_completed_jobs_environment_is_erased_from_every_disk_and_a_failed_ones_is_kept() {
    let cluster = Cluster::of(5);
    let run = |token, program| submit_with(&cluster[0], token, &["--on", "e", "--", program]);
    let (completed, failed) = (run("hf_completed", "true"), run("hf_failed", "false"));
    assert!(cluster.nodes.iter().filter(|node| has(node, "hf_completed")).count() >= 3);
    [&completed, &failed].into_iter().for_each(|id| drop(cluster[0].finished(id)));
    until("the token to be erased", || cluster.nodes.iter().all(|node| !has(node, "hf_completed")));
    assert!(cluster.nodes.iter().filter(|node| has(node, "hf_failed")).count() >= 3);

    // The time outlasts a restart, and a shorter retention cuts it short.
    cluster[0].stop();
    cluster[0].start();
    cluster[0].stop();
    assert!(has(&cluster[0], "hf_failed"));
    cluster[1].run(&["set", "retention", "1s", "--yes"]).ok();
    until("the other token to be erased", || cluster.nodes[1..].iter().all(|node| !has(node, "hf_failed")));
}

#[test]
fn a_node_that_stops_erases_at_once_what_it_no_longer_needs() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let waiting = submit_with(node, "hf_waiting", &["--hold", "--", "printenv", "HF_TOKEN"]);
    node.finished(&submit_with(node, "hf_completed", &["--", "true"]));
    node.stop();
    assert_eq!([has(node, "hf_completed"), has(node, "hf_waiting")], [false, true]);
    node.start();
    node.run(&["release", &waiting]).ok();
    node.finished(&waiting);
    assert_eq!(node.run(&["logs", &waiting]).ok(), "hf_waiting\n");
}

#[test]
fn jobs_share_one_copy_of_a_script_which_follows_them_to_new_keepers() {
    let mut cluster = Cluster::of(1);
    let script = cluster.write("job.sh", format!("#!/bin/sh\necho ran $1\n#{}", "x".repeat(300_000)));
    let ids = ["1", "2", "3"].map(|word| submit_with(&cluster[0], "", &["--hold", &script, word]));
    let sent = send(&cluster, &cluster[0], None, ("data", 3), &["--hold"]).ok();
    assert_eq!([blobs(&cluster[0], "command").len(), usize::from(has(&cluster[0], "echo ran"))], [1, 1]);
    cluster.add("b", &[]);
    cluster[0].run(&["leave"]).ok();
    until("the daemon to exit", || !cluster[0].is_running());
    assert_eq!(files_in(&cluster[0].dir.join("payloads")), [] as [PathBuf; 0]);

    for id in [&ids[2], sent.trim()] {
        cluster[1].run(&["release", id]).ok();
        assert_eq!(cluster[1].finished(id)["state"], "completed");
    }
    assert_eq!(cluster[1].run(&["logs", &ids[2]]).ok(), "ran 3\n");
}

#[test]
fn a_damaged_piece_or_script_is_noticed_and_fetched_again() {
    let cluster = Cluster::of(3);
    let (node, script) = (&cluster[1], cluster.write("job.sh", format!("#!/bin/sh\necho whole\n#{}", "x".repeat(900))));
    let sent = send(&cluster, &cluster[0], None, ("data", 2), &["--hold", "--on", "b"]).ok();
    let scripted = submit_with(&cluster[0], "", &["--hold", "--on", "b", &script]);
    let counts = |node| ["piece", "command"].map(|kind| blobs(node, kind).len());
    cluster.nodes.iter().for_each(|node| until_equal(|| counts(node), counts(&cluster[0])));
    node.kill();
    let originals = ["piece", "command"].map(|kind| blobs(node, kind).remove(0)).map(|it| (fs::read(&it).unwrap(), it));
    for (bytes, path) in &originals {
        fs::write(path, Vec::from_iter(bytes.iter().map(|byte| byte ^ 1))).unwrap();
    }
    node.start();
    until("both to be whole again", || {
        originals.iter().all(|(bytes, path)| fs::read(path).ok().as_ref() == Some(bytes))
    });
    assert!(node.log().contains("which is damaged"));
    for id in [sent.trim(), &scripted] {
        node.run(&["release", id]).ok();
        assert_eq!(node.finished(id)["state"], "completed");
    }
}

#[test]
fn a_part_time_node_keeps_nothing_where_three_full_time_ones_can() {
    let mut cluster = Cluster::of(3);
    ["d", "e"].into_iter().for_each(|name| cluster.add(name, &["--part-time"]));
    submit_with(&cluster[0], "hf_first", &["--hold", "--", "true"]);
    let id = submit_with(&cluster[3], "hf_second", &["--hold", "--on", "e", "--", "true"]);
    let holders = |text| Vec::from_iter(cluster.nodes.iter().filter(|node| has(node, text)).map(|node| &*node.name));
    assert_eq!([holders("hf_first"), holders("hf_second")], [["a", "b", "c"]; 2]);
    let sent = send(&cluster, &cluster[3], None, ("data", 2), &["--hold", "--on", "e"]).ok();
    let is_empty = |node: &Node| files_in(&node.dir.join("payloads")).is_empty();
    until("the origin to drop the files", || is_empty(&cluster[3]));
    for id in [&id, sent.trim()] {
        cluster[0].run(&["release", id]).ok();
        assert_eq!(cluster[0].finished(id)["state"], "completed");
    }
    until("the runner to drop them", || is_empty(&cluster[4]));
}

#[test]
fn a_quota_stops_one_user_and_a_hash_gives_nobody_anothers_files() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", "payload_quota = \"5M\"");
    cluster.add("a", &["--config", &config]);
    let node = &cluster[0];
    let first = send(&cluster, node, Some(NOBODY), ("first", 3), &["--hold"]).ok();
    send(&cluster, node, Some(NOBODY), ("second", 3), &[]).refused("over your quota of 5M on a");

    let manifest = blobs(node, "manifest").remove(0);
    let (hash, bytes) = manifest.file_stem().unwrap().to_str().unwrap().split_once('-').unwrap();
    let id = BlobId(std::array::from_fn(|at| u8::from_str_radix(&hash[2 * at..2 * at + 2], 16).unwrap()));
    let size = blobs(node, "piece").iter().map(|path| path.metadata().unwrap().len()).sum();
    let bundle = Some(Bundle { manifest: BlobRef { id, bytes: bytes.parse().unwrap() }, bytes: size });
    let payload = Payload { command: Command::Program(vec![b"ls".to_vec().into()]), bundle, ..Payload::default() };
    let workdir = cluster.work.join("borrowed").into_os_string().into_encoded_bytes().into();
    let request = Request { name: "borrower".into(), has_bundle: true, workdir, ..Request::default() };
    let submission = Submission { token: Token(1), request, payload: Arc::new(payload) }.into();
    let reply =
        Client::send(&node.dir, &Submit { submission, mail: Mail::default() }).unwrap().receive_within(PATIENCE);
    assert!(matches!(&reply, Ok(Submitted::Refused(it)) if it.cause.contains("no longer has the files")), "{reply:?}");

    assert_eq!(node.finished(send(&cluster, node, None, ("third", 3), &[]).ok().trim())["state"], "completed");
    node.run(&["cancel", first.trim()]).ok();
    until_equal(|| send(&cluster, node, Some(NOBODY), ("second", 3), &[]).code, Some(0));
}

#[test]
fn files_leave_room_for_votes_and_a_node_without_room_still_runs_them() {
    if !has_root() {
        return;
    }
    let (_disk, cluster) = Cluster::of(2).with_small_disk("c", "32M");
    send(&cluster, &cluster[2], None, ("data", 30), &[]).refused("c's disk is too full for these files");
    let id = send(&cluster, &cluster[0], None, ("data", 30), &["--on", "c"]).ok();
    assert_eq!(cluster[0].finished(id.trim())["state"], "completed");
    cluster[0].crash();
    assert_eq!(cluster[1].finished(&cluster[1].submit(&["--on", "c"], "true"))["state"], "completed");
}
