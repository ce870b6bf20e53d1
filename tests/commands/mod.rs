//! Commands do all that was asked in one step, and no more.

mod admin;
mod finding;
mod incomplete;
mod many_jobs;
mod output_files;
mod showing;

use std::{
    fs, io,
    os::unix::net::{UnixListener, UnixStream},
    thread,
};

use peerq_api::SOCKET_NAME;

use crate::support::{Node, Outcome};

impl Node {
    /// Runs a line of shell for which the node is gone after its first request.
    #[track_caller]
    fn in_one_request(&self, line: &str) -> Outcome {
        let dir = tempfile::tempdir().unwrap();
        let (near, far) = (dir.path().join(SOCKET_NAME), self.dir.join(SOCKET_NAME));
        let listener = UnixListener::bind(&near).unwrap();
        thread::spawn(move || {
            let (client, node) = (listener.accept().unwrap().0, UnixStream::connect(far).unwrap());
            fs::remove_file(near).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| io::copy(&mut &client, &mut &node));
                drop(io::copy(&mut &node, &mut &client));
            });
        });
        let peerq = crate::support::BINARY;
        self.shell(&format!(
            "export PEERQ_DIR={}; {}",
            dir.path().display(),
            line.replace("peerq ", &format!("{peerq} "))
        ))
    }
}
