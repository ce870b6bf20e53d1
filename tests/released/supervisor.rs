//! A daemon that is upgraded in place finds a supervisor that cannot read its launches. A stand-in greets as that one does.

use std::{fs, os::unix::net::UnixListener};

use peerq_gossip::codec::{read_frame, write_frame};
use peerq_supervisor::protocol::{Command, Event, Hello, MAX_CONTROL_FRAME_BYTES, Open};

use crate::support::{Cluster, is_alive, until};

#[test]
fn an_outdated_supervisor_gets_no_job_and_is_replaced_once_it_has_gone() {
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
    let hello = Hello { pid: former, not_enforced: vec![], fences_devices: true, runs: vec![], survivors: vec![] };
    write_frame(&mut control, &Event::OutdatedHello(hello)).unwrap();
    assert_eq!(read_frame::<Command>(&mut control, MAX_CONTROL_FRAME_BYTES).unwrap(), Command::Shutdown);
    let id = node.submit(&[], "echo $PEERQ_ATTEMPT > ran");
    until("status to say so", || node.run(&["status"]).ok().contains("supervisor is from an earlier release"));
    assert_eq!(node.show(&id)["state"], "pending");

    drop((listener, control));
    assert_eq!(node.finished(&id)["state"], "completed");
    assert_eq!(cluster.read("ran"), "1\n");
    until("the problem to clear", || node.run(&["status", "--check"]).code == Some(0));
}
