//! Carries [calls](super::calls) between nodes. A node may call itself.

use std::{io, net::SocketAddr, time::Duration};

use peerq_gossip::NodeId;
use peerq_model::{Error, Result};
use peerq_net::{Caller, Search, read_frame, write_frame};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, DuplexStream},
    sync::mpsc,
    time::{sleep, timeout},
};

pub use super::calls::Call;
use super::{addresses, calls::Request};
use crate::core::Core;

const MAX_CALL_BYTES: usize = 256 << 10;
/// Time enough to notice that a link has gone silent, and to find another route.
const CALL_LIMIT: Duration = Duration::from_secs(12);
/// How often a wait looks whether its node has been declared down.
const DOWN_CHECK: Duration = Duration::from_secs(1);
/// Calls to this node itself that are not yet taken up. Further callers wait.
const MAX_OWN_CALLS: usize = 256;
const SPLICE_BYTES: usize = 64 << 10;

pub trait Pipe: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Pipe for T {}

pub struct Rpc {
    core: Core,
    caller: Caller,
    own_calls: mpsc::Sender<DuplexStream>,
}

impl Rpc {
    /// The calls that this node makes to itself come out of the receiver.
    pub fn new(core: Core, caller: Caller) -> (Self, mpsc::Receiver<DuplexStream>) {
        let (own_calls, receiver) = mpsc::channel(MAX_OWN_CALLS);
        (Self { core, caller, own_calls }, receiver)
    }

    /// A call to a node that is down fails soon, so there is no need to ask first.
    pub async fn call<C: Call>(&self, to: NodeId, call: C) -> Result<C::Reply> {
        Ok(self.exchange(to, call).await?.0)
    }

    pub async fn call_unless_down<C: Call>(&self, to: NodeId, call: C) -> Result<C::Reply> {
        self.unless_down(to, self.call(to, call)).await
    }

    /// A node that only this one cannot hear is not down: it refutes the report through the others.
    pub fn is_down(&self, node: NodeId) -> bool {
        self.core.read(|peer| {
            let members = peer.gossip().members();
            !peer.gossip().is_up(node) && (members.verdict(node).down || !members.is_current(node))
        })
    }

    /// Gives up sooner than a call would, once the node is known to be down.
    pub async fn unless_down<T>(&self, node: NodeId, work: impl Future<Output = Result<T>>) -> Result<T> {
        let down = async {
            sleep(DOWN_CHECK).await;
            while !self.is_down(node) {
                sleep(DOWN_CHECK).await;
            }
        };
        tokio::select! { result = work => result, () = down => Err(Error::unavailable("it is down")) }
    }

    /// Makes a call that goes on as a stream.
    pub async fn open<C: Call<Reply = ()>>(&self, to: NodeId, call: C) -> Result<Box<dyn Pipe>> {
        Ok(self.exchange(to, call).await?.1)
    }

    /// A member that announces only a name is at whatever that name resolves to here.
    pub async fn addresses_of(&self, node: NodeId) -> Vec<SocketAddr> {
        let contact = self.core.read(|peer| {
            let members = peer.gossip().members();
            members.get(node).map(|member| addresses::contact(members, member))
        });
        match contact.as_ref().map(|contact| (&contact.addresses[..], contact.hosts.first())) {
            Some(([], Some(host))) => peerq_net::resolve(host).await,
            _ => contact.map(|contact| contact.addresses).unwrap_or_default(),
        }
    }

    async fn exchange<C: Call>(&self, to: NodeId, call: C) -> Result<(C::Reply, Box<dyn Pipe>)> {
        let asking = async {
            let mut stream = self.connect(to).await?;
            write_frame(&mut stream, &call.into_request()).await?;
            let reply: Result<C::Reply> = read_frame(&mut stream, peerq_api::MAX_REQUEST_BYTES).await?;
            io::Result::Ok(reply.map(|reply| (reply, stream)))
        };
        let answer = timeout(CALL_LIMIT, asking).await.unwrap_or_else(|late| Err(late.into()));
        // The transport's own refusals come with a remedy.
        answer.map_err(|error| error.downcast().unwrap_or_else(Error::unavailable))?
    }

    async fn connect(&self, to: NodeId) -> io::Result<Box<dyn Pipe>> {
        if to == self.core.id() {
            let (near, far) = tokio::io::duplex(SPLICE_BYTES);
            self.own_calls.send(far).await.map_err(io::Error::other)?;
            return Ok(Box::new(near));
        }
        Ok(Box::new(self.caller.call(to, if self.is_down(to) { Search::Quick } else { Search::Thorough }).await?))
    }
}

pub async fn receive(stream: &mut impl Pipe) -> io::Result<Request> {
    timeout(CALL_LIMIT, read_frame(stream, MAX_CALL_BYTES)).await?
}

/// The call is taken only so that the reply must have its type.
pub async fn reply<C: Call>(stream: &mut impl Pipe, _: &C, reply: Result<C::Reply>) -> io::Result<()> {
    write_frame(stream, &reply).await
}

/// Copies both ways until each has ended. The sizes of its buffers are the only memory that a slow reader costs.
pub async fn splice(near: &mut impl Pipe, far: &mut impl Pipe) -> io::Result<()> {
    let ((mut from_near, mut to_near), (mut from_far, mut to_far)) = (tokio::io::split(near), tokio::io::split(far));
    // A failure in one direction must not cut off what is still on its way in the other.
    let (inward, outward) = tokio::join!(copy(&mut from_near, &mut to_far), copy(&mut from_far, &mut to_near));
    inward.and(outward)
}

async fn copy(from: &mut (impl AsyncRead + Unpin), to: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
    let copied = tokio::io::copy_buf(&mut tokio::io::BufReader::with_capacity(SPLICE_BYTES, from), to).await;
    copied.and(to.shutdown().await)
}
