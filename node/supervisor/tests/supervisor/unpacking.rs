//! Making a job's folder from the pieces of `--send`.

use std::{
    fs,
    io::Write,
    os::unix::{fs::MetadataExt, net::UnixStream},
    path::PathBuf,
};

use nix::unistd::geteuid;
use peerq_gossip::codec;
use peerq_supervisor::{pieces::PieceWriter, protocol::*};

use crate::harness::*;

const LARGE_BYTES: usize = 3 << 20;

/// Of a small file, and then one that takes several pieces.
fn pieces() -> Vec<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in [("src/small", vec![b'x']), ("large", vec![7; LARGE_BYTES])] {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, &content[..]).unwrap();
    }
    let mut pieces = Vec::new();
    let mut writer = PieceWriter::new(|piece| {
        pieces.push(piece);
        Ok(())
    });
    writer.write_all(&archive.into_inner().unwrap()).unwrap();
    writer.finish().unwrap();
    pieces
}

fn open(node: &Node, uid: u32) -> (UnixStream, FromUnpacker) {
    let mut stream = node.open(&Open::Unpack { user: user(uid), folder: bytes(node.work.join("sent")) });
    let first = answer(&mut stream);
    (stream, first)
}

/// Starts to unpack, and sends these pieces.
fn begin(node: &Node, uid: u32, pieces: &[Vec<u8>]) -> UnixStream {
    let (mut stream, first) = open(node, uid);
    assert_eq!(first, FromUnpacker::Wanted);
    pieces.iter().for_each(|it| codec::write_frame(&mut stream, &ToUnpacker::Piece(it.clone().into())).unwrap());
    stream
}

fn finish(mut stream: UnixStream) -> FromUnpacker {
    drop(codec::write_frame(&mut stream, &ToUnpacker::End));
    answer(&mut stream)
}

fn answer(stream: &mut UnixStream) -> FromUnpacker {
    codec::read_frame(stream, MAX_STREAM_FRAME_BYTES).unwrap()
}

fn folders(node: &Node) -> Vec<PathBuf> {
    fs::read_dir(&node.work).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn await_partial_folder(node: &Node) -> PathBuf {
    eventually("a file is unpacked", || folders(node).iter().any(|folder| folder.join("src/small").exists()));
    folders(node).remove(0)
}

#[track_caller]
fn check_failure(answer: FromUnpacker, expected: &str) {
    assert!(matches!(&answer, FromUnpacker::Failed { reason, .. } if reason.contains(expected)), "{answer:?}");
}

#[test]
fn a_folder_appears_whole_and_is_then_not_wanted_again() {
    let (node, uid) = (Node::start(), geteuid().as_raw());
    let stream = begin(&node, uid, &pieces());
    assert_ne!(await_partial_folder(&node), node.work.join("sent"));
    assert_eq!(finish(stream), FromUnpacker::Done);
    assert_eq!(folders(&node), [node.work.join("sent")]);
    assert!(fs::read(node.work.join("sent/large")).unwrap() == vec![7; LARGE_BYTES]);
    assert_eq!(open(&node, uid).1, FromUnpacker::Done);
}

#[test]
fn a_broken_stream_or_a_bad_piece_leaves_nothing() {
    let (node, uid, pieces) = (Node::start(), geteuid().as_raw(), pieces());
    for count in [1, pieces.len()] {
        let stream = begin(&node, uid, &pieces[..count]);
        await_partial_folder(&node);
        drop(stream);
        eventually("it is cleared away", || folders(&node).is_empty());
    }
    check_failure(finish(begin(&node, uid, &pieces[..1])), "cannot unpack its files");
    check_failure(finish(begin(&node, uid, &[pieces[0].clone(), b"noise".into()])), "a piece is unreadable");
    assert_eq!(folders(&node), Vec::<PathBuf>::new());
}

#[test]
fn what_a_power_cut_left_is_replaced() {
    let (node, uid, pieces) = (Node::start(), geteuid().as_raw(), pieces());
    let stream = begin(&node, uid, &pieces[..1]);
    let partial = await_partial_folder(&node);
    drop(stream);
    eventually("it is cleared away", || folders(&node).is_empty());
    fs::create_dir(&partial).unwrap();
    fs::write(partial.join("large"), "cut short").unwrap();

    assert_eq!(finish(begin(&node, uid, &pieces)), FromUnpacker::Done);
    assert_eq!(folders(&node), [node.work.join("sent")]);
    assert_eq!(node.work.join("sent/large").metadata().unwrap().len(), LARGE_BYTES as u64);
}

#[test]
fn a_folder_is_its_users_own() {
    if lacks_root() {
        return;
    }
    let node = Node::start();
    assert_eq!(finish(begin(&node, NOBODY, &pieces())), FromUnpacker::Done);
    let owner_and_mode = |path| node.work.join(path).metadata().map(|it| (it.uid(), it.mode() & 0o777)).unwrap();
    assert_eq!(["sent", "sent/large"].map(owner_and_mode), [(NOBODY, 0o700), (NOBODY, 0o755)]);
    check_failure(open(&node, 1).1, "belongs to another user");
}
