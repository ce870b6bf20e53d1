//! A blocking client for a node's socket. It starts no runtime, so a command costs little more than its process.

use std::{
    fs::File,
    io::{self, ErrorKind},
    os::{
        fd::{AsFd, AsRawFd},
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use peerq_gossip::codec::{self, MAX_FRAME_BYTES};

use crate::{Reply, Request};

pub const SOCKET_NAME: &str = "peerq.sock";

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error("no node is running in {0}\ntry: `peerq up`, or set PEERQ_DIR to a running node's folder")]
    NotRunning(PathBuf),
    #[error(
        "no node is running on this machine\ntry: `peerq up` to start one, or `peerq run -- COMMAND` for a private one"
    )]
    NoNode,
    #[error("cannot reach the node in {0}: {1}\ntry: check that you may enter that folder and those above it")]
    Unreachable(PathBuf, io::Error),
    #[error("the node closed the connection before it answered\ntry: `peerq status`, to see whether it is running")]
    Interrupted,
    #[error("the node has not answered in {} s\ntry: see whether it is stopped, or its disk hangs", .0.as_secs())]
    Stalled(Duration),
    #[error("cannot understand the node: {0}\ntry: use the `peerq` of the node's own release")]
    Garbled(io::Error),
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Unavailable(String),
}

pub struct Client(UnixStream);

impl ClientError {
    /// Whether the same request may succeed once a node is back.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::NotRunning(_) | Self::NoNode | Self::Interrupted | Self::Unavailable(_))
    }
}

impl Client {
    pub fn send(dir: &Path, request: &Request) -> Result<Self, ClientError> {
        let mut stream =
            with_socket_path(dir, |path| UnixStream::connect(path)).map_err(|error| match error.kind() {
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => ClientError::NotRunning(dir.into()),
                _ => ClientError::Unreachable(dir.into(), error),
            })?;
        // A node that refuses may close before it has read everything. Its reply then says why.
        drop(codec::write_frame(&mut stream, request));
        Ok(Self(stream))
    }

    /// Whether a reply, or the end of the connection, has come within `limit`. A signal also ends the wait.
    pub fn has_reply(&self, limit: Duration) -> bool {
        let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], limit).is_ok_and(|ready| ready > 0)
    }

    pub fn receive_within(&mut self, limit: Duration) -> Result<Reply, ClientError> {
        if self.has_reply(limit) { self.receive() } else { Err(ClientError::Stalled(limit)) }
    }

    pub fn receive(&mut self) -> Result<Reply, ClientError> {
        match codec::read_frame(&mut self.0, MAX_FRAME_BYTES) {
            Ok(Reply::Refused(cause)) => Err(ClientError::Refused(cause)),
            Ok(Reply::Unavailable(cause)) => Err(ClientError::Unavailable(cause)),
            Ok(reply) => Ok(reply),
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(ClientError::Garbled(error)),
            Err(_) => Err(ClientError::Interrupted),
        }
    }

    /// These two are for what follows [`Reply::Stream`].
    pub fn stream(&self) -> &UnixStream {
        &self.0
    }

    pub fn into_stream(self) -> UnixStream {
        self.0
    }
}

/// A socket's path may have only 107 bytes, so a longer one is reached through its open folder.
pub fn with_socket_path<T>(dir: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let path = dir.join(SOCKET_NAME);
    if path.as_os_str().len() < 108 {
        return act(&path);
    }
    let folder = File::options().read(true).custom_flags(nix::libc::O_PATH).open(dir)?;
    act(Path::new(&format!("/proc/self/fd/{}/{SOCKET_NAME}", folder.as_raw_fd())))
}
