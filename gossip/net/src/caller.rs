//! Opens streams to members.

use std::{
    collections::BTreeSet,
    io,
    sync::{Arc, atomic::AtomicU64},
    time::Duration,
};

use peerq_gossip::{NodeId, NodeKey};
use tokio::{
    io::AsyncWriteExt,
    sync::{mpsc, oneshot},
};

use crate::{ResumableStream, Search, Stream, calls, routes::Routes, service::Command};

const OPEN_LIMIT: Duration = Duration::from_secs(5);

/// What a stream is for. It is the stream's first byte.
#[derive(Clone, Copy)]
pub enum Purpose {
    Link = 1,
    /// Or a visit.
    Call = 2,
    Join = 3,
}

/// Whether a stream may wait for a new connection.
#[derive(Clone, Copy, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Dial {
    Never,
    IfNeeded,
}

#[derive(Clone)]
pub struct Caller {
    commands: mpsc::UnboundedSender<Command>,
    pub(crate) routes: Arc<Routes>,
    /// These two name each call.
    pub(crate) boot: u64,
    pub(crate) calls_made: Arc<AtomicU64>,
}

impl Caller {
    pub(crate) fn new(commands: mpsc::UnboundedSender<Command>) -> Self {
        Self { commands, routes: Arc::default(), boot: rand::random(), calls_made: Arc::default() }
    }

    /// The stream goes through another member whenever the direct link does not work.
    pub async fn call(&self, node: NodeId, search: Search) -> io::Result<ResumableStream> {
        calls::open(self, node, false, search).await
    }

    pub async fn ask_to_join(&self, contact: NodeId) -> io::Result<Stream> {
        self.open_for(contact, Purpose::Join).await
    }

    /// As [`Self::call`], for a guest.
    pub async fn visit(&self, member: NodeId) -> io::Result<ResumableStream> {
        calls::open(self, member, true, Search::Thorough).await
    }

    /// Their connections stay open, and may carry any number of visits.
    pub fn set_guests(&self, guests: BTreeSet<NodeKey>) {
        self.send_command(Command::Guests(guests));
    }

    pub(crate) async fn open_for(&self, node: NodeId, purpose: Purpose) -> io::Result<Stream> {
        let mut stream = self.open(node, Dial::IfNeeded).await?;
        stream.write_u8(purpose as u8).await?;
        Ok(stream)
    }

    /// Success shows that the member has just answered.
    pub(crate) async fn open(&self, node: NodeId, dial: Dial) -> io::Result<Stream> {
        let (reply, opened) = oneshot::channel();
        self.send_command(Command::Open(node, dial, reply));
        let opened = tokio::time::timeout(OPEN_LIMIT, opened).await?;
        opened.map_err(|_| io::Error::other("the connection closed"))?
    }

    pub(crate) fn send_command(&self, command: Command) {
        // The service ends only when the node does.
        drop(self.commands.send(command));
    }
}

pub fn clone_error(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
