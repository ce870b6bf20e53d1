//! The one-node cluster that starts by itself where none is installed.

use std::{os::unix::fs::chown, path::PathBuf, process::Command, thread};

use serde_json::Value;

use crate::support::{Cluster, NOBODY, Outcome, has_root, is_alive, skip, until};

struct Newcomer {
    cluster: Cluster,
    home: PathBuf,
    uid: Option<u32>,
}

impl Newcomer {
    fn new(uid: Option<u32>) -> Option<Self> {
        if std::path::Path::new("/var/lib/peerq/store.db").exists() {
            skip("a machine with no node installed");
            return None;
        }
        let cluster = Cluster::empty();
        let home = cluster.root.path().join("home");
        std::fs::create_dir(&home).unwrap();
        chown(&home, uid, uid).unwrap();
        Some(Self { cluster, home, uid })
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.cluster.prepare("unused", &[]).command_as(self.uid, arguments);
        command.env_remove("PEERQ_DIR").env_remove("XDG_STATE_HOME").env("HOME", &self.home);
        command
    }

    fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }
}

impl Drop for Newcomer {
    fn drop(&mut self) {
        drop(self.command(&["down", "--cancel-jobs"]).output());
    }
}

fn check_a_first_run(uid: Option<u32>) {
    let Some(user) = Newcomer::new(uid) else { return };
    user.run(&["jobs"]).refused("no node is running on this machine");
    let first = user.run(&["run", "--", "echo", "hello"]);
    assert!(first.err.contains("a private one-node cluster was started"), "{first:?}");
    assert_eq!(first.err.lines().count(), 1, "{first:?}");
    assert_eq!(first.ok(), "hello\n");

    let second = user.run(&["submit", "--", "id", "-u"]);
    assert_eq!(second.err, "");
    let id = second.ok().trim().to_string();
    user.run(&["wait", &id]).ok();
    let status: Value = serde_json::from_str(&user.run(&["status", "--json"]).ok()).unwrap();
    assert!(status["nodes"][0]["addresses"][0].as_str().unwrap().starts_with("127.0.0.1:"), "{status}");
    user.run(&["down"]).ok();
    for pid in [&status["pid"], &status["supervisor_pid"]] {
        until("its processes to go", || !is_alive(pid.as_u64().unwrap() as u32));
    }

    user.run(&["run", "--", "true"]).ok();
    let own = uid.unwrap_or(nix::unistd::geteuid().as_raw());
    assert_eq!(user.run(&["logs", &id]).ok(), format!("{own}\n"));
}

#[test]
fn a_first_run_needs_no_setup() {
    check_a_first_run(None);
}

#[test]
fn a_first_run_needs_no_root() {
    if has_root() {
        check_a_first_run(Some(NOBODY));
    }
}

#[test]
fn first_submits_at_the_same_moment_share_one_node() {
    let Some(user) = Newcomer::new(None) else { return };
    let submits = (0..6).map(|_| {
        let mut submit = user.command(&["submit", "--", "true"]);
        thread::spawn(move || Outcome::of(&mut submit))
    });
    let outcomes: Vec<Outcome> = submits.collect::<Vec<_>>().into_iter().map(|it| it.join().unwrap()).collect();
    assert_eq!(outcomes.iter().filter(|outcome| outcome.err.contains("was started for you")).count(), 1);
    let mut ids: Vec<String> = outcomes.into_iter().map(|outcome| outcome.ok().trim().into()).collect();
    ids.sort();
    assert_eq!(ids, ["11", "21", "31", "41", "51", "61"]);
}

#[test]
fn a_named_folder_never_gets_a_private_node() {
    let cluster = Cluster::empty();
    let node = cluster.prepare("absent", &[]);
    node.run(&["run", "--", "true"]).refused("no node is running in");
    assert!(!node.dir.exists());
}
