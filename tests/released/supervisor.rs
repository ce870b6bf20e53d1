//! A daemon finds a supervisor whose messages it cannot read. A stand-in greets as one of a later format would.

use std::{fs, io::Write, os::unix::net::UnixListener};

use peerq_gossip::codec::{FORMAT, read_frame};
use peerq_supervisor::protocol::{MAX_CONTROL_FRAME_BYTES, Open};

use crate::support::{Cluster, is_alive, until};

#[test]
fn a_supervisor_that_cannot_be_understood_is_reported_and_is_replaced_once_it_has_gone() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let former = node.supervisor_pid();
    let mut folders = fs::read_dir(&node.dir).unwrap().map(|entry| entry.unwrap());
    let folder = folders.find(|entry| entry.file_name().to_string_lossy().starts_with("supervisor-")).unwrap().path();
    node.stop();
    until("the supervisor to go", || !is_alive(former));
    drop(fs::remove_file(folder.join("socket")));
    fs::create_dir_all(&folder).unwrap();
    let listener = UnixListener::bind(folder.join("socket")).unwrap();

    node.start();
    let is_control = |mut stream: &_| matches!(read_frame(&mut stream, MAX_CONTROL_FRAME_BYTES), Ok(Open::Control));
    let mut control = listener.incoming().map(Result::unwrap).find(is_control).unwrap();
    control.write_all(&[2, 0, 0, 0, FORMAT + 1, 0]).unwrap();
    let id = node.submit(&[], "echo $PEERQ_ATTEMPT > ran");
    until("status to say so", || node.run(&["status"]).ok().contains("supervisor cannot be understood"));
    assert_eq!((node.run(&["status", "--check"]).code, node.show(&id)["state"].clone()), (Some(1), "pending".into()));

    drop((listener, control));
    assert_eq!(node.finished(&id)["state"], "completed");
    assert_eq!(cluster.read("ran"), "1\n");
    until("the problem to clear", || node.run(&["status", "--check"]).code == Some(0));
}
