//! Commands do all that was asked in one step, and no more.

mod admin;
mod finding;
mod incomplete;
mod many_jobs;
mod output_files;
mod showing;

use std::{
    fs,
    io::{self, Write},
    os::unix::net::{UnixListener, UnixStream},
    thread,
};

use peerq_api::{MAX_REQUEST_BYTES, SOCKET_NAME, request::AnyRequest};
use peerq_gossip::codec;

use crate::support::{Node, Outcome};

impl Node {
    /// Runs a line of shell for which the node is gone after its first request, apart from the reading that an update
    /// begins with.
    #[track_caller]
    fn in_one_request(&self, line: &str) -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let (near, far) = (dir.path().join(SOCKET_NAME), self.dir.join(SOCKET_NAME));
        let listener = UnixListener::bind(&near).unwrap();
        thread::spawn(move || {
            let mut is_last = false;
            while !is_last {
                let (mut client, mut node) = (listener.accept().unwrap().0, UnixStream::connect(&far).unwrap());
                let request: AnyRequest = codec::read_frame(&mut client, MAX_REQUEST_BYTES).unwrap();
                is_last = !matches!(request, AnyRequest::GetUpdates(_));
                if is_last {
                    fs::remove_file(&near).unwrap();
                }
                node.write_all(&codec::frame(&request)).unwrap();
                drop(io::copy(&mut node, &mut client));
            }
        });
        let peerq = crate::support::BINARY;
        self.shell(&format!(
            "export PEERQ_DIR={}; {}",
            dir.path().display(),
            line.replace("peerq ", &format!("{peerq} "))
        ))
    }
}
