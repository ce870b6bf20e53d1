//! Keeps track of the children that are sending files.

use std::{collections::HashMap, fs::File, io, io::Write};

use peerq_gossip::codec;

use crate::{
    child::reader::{ENDED, Reader, STARTED},
    link::Link,
    poller::{HANGUP, NOTHING, Token, Watched},
    process::ChildDefaults,
    protocol::{FromFile, HANG_LIMIT, MAX_READERS, RunId, Status},
    sys::{self, Pid},
};

/// A run that has not ended, and whether it has started.
type Followed = Option<(RunId, bool)>;

struct ActiveRead {
    socket: Watched,
    /// The run that is followed, and the pipe that tells the child of its progress.
    follows: Option<(RunId, File)>,
}

#[derive(Default)]
pub struct Readers(HashMap<Pid, ActiveRead>);

impl Readers {
    /// Returns the child, if there is one.
    pub fn start(&mut self, link: Link, mut reader: Reader, follow: Followed, defaults: ChildDefaults) -> Option<Pid> {
        let spawn = || {
            let mut follows = None;
            if let Some((run, started)) = follow {
                let (theirs, mut ours) = sys::pipe()?;
                if started {
                    ours.write_all(&[STARTED])?;
                }
                (reader.progress, follows) = (Some(theirs), Some((run, ours)));
            }
            io::Result::Ok((reader.spawn(defaults, &link.socket.file)?, follows))
        };
        let is_full = self.0.len() >= MAX_READERS;
        let refusal = match (!is_full).then(spawn) {
            None => format!("this node is already sending {MAX_READERS} files; try again shortly"),
            Some(Err(error)) => format!("cannot start a reader: {error}"),
            Some(Ok((pid, follows))) => {
                let mut socket = link.socket;
                socket.set_token(Token::Reader(pid));
                let _ = socket.want(HANGUP);
                self.0.insert(pid, ActiveRead { socket, follows });
                return Some(pid);
            }
        };
        link.close_with(&FromFile::Failed(refusal));
        None
    }

    pub fn run_started(&self, run: RunId) {
        for (_, pipe) in self.0.values().flat_map(|read| &read.follows).filter(|(followed, _)| *followed == run) {
            let _ = (&*pipe).write(&[STARTED]);
        }
    }

    pub fn run_ended(&mut self, run: RunId) {
        for read in self.0.values_mut() {
            if let Some((_, mut pipe)) = read.follows.take_if(|(followed, _)| *followed == run) {
                let _ = pipe.write(&[ENDED]);
            }
        }
    }

    /// The child keeps its place until it is reaped, so those stuck on a mount cannot pile up.
    pub fn client_left(&mut self, pid: Pid) {
        if let Some(read) = self.0.get_mut(&pid) {
            let _ = read.socket.want(NOTHING);
            sys::kill(pid, libc::SIGKILL);
        }
    }

    pub fn child_exited(&mut self, pid: Pid, status: Status) {
        // The alarm is never set while a frame is being written, so this one cannot land inside another.
        if let Some(mut read) = self.0.remove(&pid)
            && status == Status::Signal(libc::SIGALRM)
            && sys::set_blocking(&read.socket.file, false).is_ok()
        {
            let reason = format!(
                "reading the file hung for {} s; check that its file system is responding",
                HANG_LIMIT.as_secs()
            );
            let _ = codec::write_frame(&mut read.socket.file, &FromFile::Failed(reason));
        }
    }
}
