//! A blocking client for a node's socket. It starts no runtime, so a command costs little more than its process.

use std::{
    fmt,
    fs::File,
    io::{self, Write},
    marker::PhantomData,
    os::{
        fd::{AsFd, AsRawFd},
        unix::{fs::OpenOptionsExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use peerq_gossip::codec::{self, DecodeError, MAX_FRAME_BYTES, UnreadableMessage};
use peerq_model::{Error, ErrorKind, RELEASE, Submitted};

use crate::{
    protocol::{Frame, HandsOver, Request, Response},
    request::Wait,
};

pub const SOCKET_NAME: &str = "peerq.sock";
/// A folder that holds this file has had a node.
pub const STORE_NAME: &str = "store.db";

#[derive(Debug)]
pub enum ClientError {
    NotRunning(PathBuf),
    /// As `NotRunning`, where the user named no folder.
    NoNode,
    Unreachable(PathBuf, io::Error),
    Interrupted,
    Stalled(Duration),
    Garbled(io::Error),
    /// The node's own answer.
    Refused(Error),
}

/// A connection on which an `R` has been sent.
pub struct Client<R>(UnixStream, PhantomData<fn() -> R>);

impl ClientError {
    fn unreadable(error: io::Error) -> Self {
        match error.get_ref().and_then(|cause| cause.downcast_ref()) {
            // A node of an earlier format cannot have read the request either.
            Some(UnreadableMessage(DecodeError::Older)) => {
                let cause = format!("the node runs an earlier release, which this `peerq` ({RELEASE}) cannot talk to");
                let remedy = "use the node's own `peerq` to drain and stop the cluster, and then start this release";
                Self::Refused(Error::new(ErrorKind::Unsupported, cause).remedy(remedy))
            }
            _ => Self::Garbled(error),
        }
    }

    /// Whether the same request may succeed once a node is back.
    pub fn is_transient(&self) -> bool {
        self.to_error().kind == ErrorKind::Unavailable
    }

    pub fn to_error(&self) -> Error {
        match self {
            Self::NotRunning(dir) => Error::unavailable(format!("no node is running in {}", dir.display()))
                .remedy("`peerq up`, or set PEERQ_DIR to a running node's folder"),
            Self::NoNode => Error::unavailable("no node is running on this machine")
                .remedy("`peerq up` to start one, or `peerq run -- COMMAND` for a private one"),
            Self::Unreachable(dir, error) => {
                Error::failed(format!("cannot reach the node in {}: {error}", dir.display()))
                    .remedy("check that you may enter that folder and those above it")
            }
            Self::Interrupted => Error::unavailable("the node closed the connection before it answered")
                .remedy("`peerq status`, to see whether it is running"),
            Self::Stalled(limit) => Error::failed(format!("the node has not answered in {} s", limit.as_secs()))
                .remedy("see whether it is stopped, or its disk hangs"),
            Self::Garbled(error) => Error::new(ErrorKind::Unsupported, format!("cannot understand the node: {error}"))
                .remedy("use the `peerq` of the node's own release"),
            Self::Refused(error) => error.clone(),
        }
    }
}

impl fmt::Display for ClientError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_error().fmt(f)
    }
}

impl std::error::Error for ClientError {}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        error.to_error()
    }
}

impl<R: Request> Client<R> {
    pub fn send(dir: &Path, request: &R) -> Result<Self, ClientError> {
        let stream = with_socket_path(dir, |path| UnixStream::connect(path)).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => ClientError::NotRunning(dir.into()),
            _ => ClientError::Unreachable(dir.into(), error),
        })?;
        Ok(Self::send_on(stream, request))
    }

    pub fn send_on(mut stream: UnixStream, request: &R) -> Self {
        // A node that refuses may close before it has read everything. Its reply then says why.
        drop(stream.write_all(&request.frame()));
        Self(stream, PhantomData)
    }

    /// Whether a frame, or the end of the connection, has come within `limit`. A signal also ends the wait.
    pub fn has_reply(&self, limit: Duration) -> bool {
        let limit = PollTimeout::try_from(limit).unwrap_or(PollTimeout::MAX);
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], limit).is_ok_and(|ready| ready > 0)
    }

    /// Waits for the reply without a limit, and skips any items.
    pub fn receive(&mut self) -> Result<R::Reply, ClientError> {
        self.receive_each(None, drop)
    }

    pub fn receive_within(&mut self, limit: Duration) -> Result<R::Reply, ClientError> {
        self.receive_each(Some(limit), drop)
    }

    /// Passes on each item as it comes, and returns the reply. The limit is for each frame.
    pub fn receive_each(
        &mut self,
        limit: Option<Duration>,
        mut on_item: impl FnMut(R::Item),
    ) -> Result<R::Reply, ClientError> {
        self.try_receive_each(limit, |item| {
            on_item(item);
            Ok(())
        })
    }

    /// As [`Self::receive_each`], and stops at the first item that cannot be taken.
    pub fn try_receive_each<E: From<ClientError>>(
        &mut self,
        limit: Option<Duration>,
        mut on_item: impl FnMut(R::Item) -> Result<(), E>,
    ) -> Result<R::Reply, E> {
        let error = loop {
            if let Some(limit) = limit.filter(|&limit| !self.has_reply(limit)) {
                break ClientError::Stalled(limit);
            }
            match codec::read_frame::<Frame<R>>(&mut self.0, MAX_FRAME_BYTES) {
                Ok(Ok(Response::Item(item))) => on_item(item)?,
                Ok(Ok(Response::Reply(reply))) => return Ok(reply),
                Ok(Err(error)) => break ClientError::Refused(error),
                Err(error) if error.kind() == io::ErrorKind::InvalidData => break ClientError::unreadable(error),
                Err(_) => break ClientError::Interrupted,
            }
        };
        Err(error.into())
    }
}

impl<R: HandsOver> Client<R> {
    pub fn stream(&self) -> &UnixStream {
        &self.0
    }

    pub fn into_stream(self) -> UnixStream {
        self.0
    }
}

impl<R: Request<Reply = Submitted>> Client<R> {
    /// What the connection is after its reply. Unless an attached job was accepted, the node has closed it.
    pub fn into_wait(self) -> Client<Wait> {
        Client(self.0, PhantomData)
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
