//! No write is acknowledged before its own sync.

use std::{collections::BTreeSet, os::unix::net::UnixStream, process::Command, thread};

use nix::sys::signal::Signal;
use peerq_api::{Client, SOCKET_NAME, request::Set};
use peerq_model::{JobNumber, Setting};

use crate::support::{AWAIT_GO, Cluster, Outcome, signal, until};

fn stop(pid: u32) {
    signal(pid, Signal::SIGSTOP);
    until("a process to stop", || std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T "));
}

/// The daemon wakes to a request and then to news of a job's start, and its next write to a file ends it.
#[test]
fn news_from_the_supervisor_does_not_acknowledge_a_write() {
    let cluster = Cluster::of(1);
    let (node, supervisor) = (&cluster[0], cluster[0].supervisor_pid());
    stop(supervisor);
    let id = node.submit(&[], &format!("echo >started; {AWAIT_GO}"));
    node.await_state(&id, "running");
    let socket = UnixStream::connect(node.dir.join(SOCKET_NAME)).unwrap();
    // Clients are accepted in order, so the first is being listened to once this one has its answer.
    node.run(&["status"]).ok();

    stop(node.pid());
    Outcome::of(Command::new("prlimit").args(["--fsize=0", "--core=0", "--pid", &node.pid().to_string()])).ok();
    let setting = Setting::Admin { user: "alice".into(), is_admin: true };
    let mut client = Client::send_on(socket, &Set { setting, is_confirmed: false });
    signal(supervisor, Signal::SIGCONT);
    cluster.await_line("started");
    signal(node.pid(), Signal::SIGCONT);
    assert!(client.receive().is_err(), "it acknowledged what it could not write");
}

#[test]
fn nodes_that_join_a_busy_member_at_once_get_numbers_of_their_own() {
    let cluster = Cluster::of(1);
    cluster[0].submit(&["--array", "1-100", "--output", "/dev/null"], "true");
    let ticket = cluster[0].ticket();
    let numbers: BTreeSet<u32> = thread::scope(|scope| {
        let joiners = ["b", "c", "d", "e"].map(|name| cluster.prepare(name, &["--join", &ticket])).map(|node| {
            scope.spawn(move || {
                node.start();
                (JobNumber(node.submit(&["--hold"], "true").parse().unwrap()).node_number(), node)
            })
        });
        joiners.map(|joiner| joiner.join().unwrap()).iter().map(|(number, _)| *number).collect()
    });
    assert_eq!(numbers, BTreeSet::from([2, 3, 4, 5]));
}
