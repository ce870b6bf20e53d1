//! Reading a job's output file.

use std::{
    fs,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::Path,
};

use nix::unistd::geteuid;
use peerq_gossip::codec;
use peerq_supervisor::protocol::*;

use crate::harness::*;

fn next(stream: &mut UnixStream) -> FromFile {
    codec::read_frame(stream, MAX_STREAM_FRAME_BYTES).unwrap()
}

pub fn read_all(mut stream: UnixStream) -> Result<Vec<u8>, String> {
    let mut all = Vec::new();
    loop {
        match next(&mut stream) {
            FromFile::Data(bytes) => all.extend(bytes),
            FromFile::Size(_) => panic!("only a fetch has a size"),
            FromFile::End => return Ok(all),
            FromFile::Failed(reason) => return Err(reason),
        }
    }
}

fn open(node: &Node, path: impl AsRef<Path>, offset: u64, follow: Option<RunId>) -> UnixStream {
    node.open(&Open::Read { user: user(geteuid().as_raw()), path: bytes(path), offset, follow })
}

#[test]
fn a_regular_file_is_sent_from_the_offset_and_nothing_else_is() {
    let node = Node::start();
    let (path, fifo) = (node.work.join("file"), node.work.join("fifo"));
    let content: Vec<u8> = (0..1_000_000u32).map(|n| (n % 251) as u8).collect();
    fs::write(&path, &content).unwrap();
    assert!(read_all(open(&node, &path, 7, None)).unwrap() == content[7..]);
    assert_eq!(read_all(open(&node, &path, 1 << 40, Some(99))), Ok(Vec::new()));
    assert!(read_all(open(&node, &path, u64::MAX, None)).is_err());

    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    for path in [&fifo, &node.work, Path::new("/dev/zero"), Path::new("/proc/self/maps")] {
        assert!(read_all(open(&node, path, 0, None)).unwrap_err().contains("not a regular file"), "{path:?}");
    }
    assert!(read_all(open(&node, "/no/such", 0, None)).unwrap_err().contains("No such file"));
}

#[test]
fn a_file_is_read_with_the_users_rights() {
    if lacks_root() {
        return;
    }
    let node = Node::start();
    let path = node.work.join("secret");
    fs::write(&path, "root's").unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o640)).unwrap();
    let stream = node.open(&Open::Read { user: user(NOBODY), path: bytes(path), offset: 0, follow: None });
    assert!(read_all(stream).unwrap_err().contains("Permission denied"));
}

#[test]
fn following_waits_for_the_start_and_ends_with_the_run() {
    let mut node = Node::start();
    let mut job = node.job("echo first; until [ -e go ]; do sleep 0.01; done; echo last");
    job.prolog =
        Some(Hook { path: node.write_program("slow", "#!/bin/sh\nsleep 0.3"), timeout: PATIENCE, env: Vec::new() });
    fs::write(node.output_path(job.run), "an earlier attempt\n").unwrap();
    let run = node.launch(job);
    node.reconnect();
    let mut stream = open(&node, node.output_path(run), 0, Some(run));
    assert_eq!(next(&mut stream), FromFile::Data(bytes("first\n")));
    fs::write(node.work.join("go"), "").unwrap();
    assert_eq!(read_all(stream).unwrap(), b"last\n");
}

#[test]
fn readers_are_bounded_and_leave_with_their_clients() {
    let mut node = Node::start();
    let job = node.job("echo hello; exec sleep 600");
    let (run, _) = node.begin(job);
    node.first_line(run);
    let path = node.output_path(run);
    let mut streams: Vec<_> = (0..MAX_READERS).map(|_| open(&node, &path, 0, Some(run))).collect();
    streams.iter_mut().for_each(|stream| assert_eq!(next(stream), FromFile::Data(bytes("hello\n"))));
    assert!(read_all(open(&node, &path, 0, None)).unwrap_err().contains("already sending 64 files"));
    streams.pop();
    eventually("there is room", || read_all(open(&node, &path, 0, None)).is_ok());
}
