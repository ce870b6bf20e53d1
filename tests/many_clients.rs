//! As many attached clients as the limits allow, and what a client says when output cannot reach it.

use std::{
    fs::File,
    io,
    process::{Child, Stdio},
};

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, Cluster, Outcome, eventually, signal, until};

/// Of one user, on one node.
const MAX_CLIENTS: usize = 1024;
/// Started together. More would only test how fast this machine is.
const BATCH: usize = 64;

#[test]
fn the_most_clients_that_a_user_may_have_all_get_their_output_and_one_more_is_refused() {
    let mut cluster = Cluster::of(1);
    cluster.add("b", &["--cpus", "2000", "--mem", "64G"]);
    let append = |name| File::options().create(true).append(true).open(cluster.work.join(name)).unwrap();
    let (input, go) = io::pipe().unwrap();
    let run = || {
        let shell = "echo first; read line; echo last";
        let mut run = cluster[0].command(&["run", "--on", "b", "--mem", "32M", "--", "sh", "-c", shell]);
        run.stdin(input.try_clone().unwrap());
        run
    };
    let mut clients: Vec<Child> = Vec::new();
    while clients.len() < MAX_CLIENTS {
        clients.extend((0..BATCH).map(|_| run().stdout(append("out")).stderr(append("err")).spawn().unwrap()));
        until("the clients to attach", || {
            assert!(clients.iter_mut().all(|it| it.try_wait().unwrap().is_none()), "{}", cluster.read("err"));
            cluster.read("out").lines().count() == clients.len()
        });
    }
    Outcome::of(&mut run()).refused("the limit is 1024 a user");
    drop(go);
    for mut client in clients {
        assert!(eventually("a client to end", || client.try_wait().unwrap()).success(), "{}", cluster.read("err"));
    }
    assert_eq!(cluster.read("out"), "first\n".repeat(MAX_CLIENTS) + &"last\n".repeat(MAX_CLIENTS));
}

#[test]
fn a_run_whose_output_is_lost_fails_though_its_job_completed() {
    let cluster = Cluster::of(3);
    let shell = format!("echo $PEERQ_JOB_ID > id; {AWAIT_GO}; echo result");
    let mut run = cluster[0].command(&["run", "--on", "b", "--", "sh", "-c", &shell]);
    let client = run.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let id = cluster.await_line("id");
    cluster.await_voters(3);
    cluster[0].kill();
    cluster.write("go", "");
    cluster[1].await_state(&id, "completed");
    // It alone holds the output.
    signal(cluster[1].supervisor_pid(), Signal::SIGKILL);
    cluster[0].start();
    Outcome::of_child(client).refused("lost the output");
}

#[test]
fn a_run_that_cannot_write_its_output_fails() {
    let cluster = Cluster::of(1);
    let mut kept = cluster[0].command(&["run", "--keep", "1m", "--", "echo", "result"]);
    let kept = kept.stdout(File::create("/dev/full").unwrap()).stderr(Stdio::piped()).spawn().unwrap();
    Outcome::of_child(kept).refused("No space left");

    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    let mut unread = cluster[0].command(&["run", "--", "sh", "-c", "trap '' PIPE; echo result"]);
    assert_eq!(Outcome::of_child(unread.stdout(writer).spawn().unwrap()).code, Some(141));
}
