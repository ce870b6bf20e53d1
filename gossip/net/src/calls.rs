//! Calls between members and visits of guests: making them, resuming them over a new route, and relaying others'.
//!
//! A carrier is the Yamux stream that a call uses at the moment. It starts with a [`Header`], which a [`HeaderReply`]
//! answers. The frames of a [`ResumableStream`] follow.

use std::{
    collections::{BTreeMap, HashMap},
    io::{self, ErrorKind},
    sync::{Arc, Mutex, MutexGuard, PoisonError, atomic::Ordering},
    time::Duration,
};

use nix::sys::resource::{Resource, getrlimit};
use peerq_gossip::{NodeId, NodeKey};
use peerq_model::Error;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    sync::{Semaphore, mpsc},
    time::{Instant, sleep, timeout},
};

use crate::{
    Caller, Event, ResumableStream, Search, Stream, links,
    net::{Dial, Purpose},
    read_frame,
    resumable::{self, Pump},
    transport::HANDSHAKE_LIMIT,
    write_frame,
};

/// A node serves this many at once, and relays as many again. It leaves room beside a client for each of its jobs.
pub const MAX_CALLS: usize = 8192;
const MAX_VISITS_PER_GUEST: usize = 1024;
/// Routes that are tried for a new call. Each but the last may break just as it is used.
const MAX_TRIES: usize = 3;
/// How long a caller looks for a new route. Longer would keep a client waiting on a node that has lost power.
const RESUME_LIMIT: Duration = Duration::from_secs(15);
const RESUME_PAUSE: Duration = Duration::from_millis(200);
/// How long a broken call is kept for its caller, who may notice the break a little later.
const MEMBER_RESUME_WINDOW: Duration = Duration::from_secs(20);
/// A laptop may have been closed for a moment, and its attached jobs end with its visits.
const GUEST_RESUME_WINDOW: Duration = Duration::from_secs(40);
const HEADER_BYTES: usize = 1024;

#[derive(Serialize, Deserialize)]
enum Header {
    /// For the node that gets it, or for that node to relay.
    Open(CallRequest),
    /// From a relay, which says whose key it saw. Only a member is believed.
    Relayed(NodeKey, CallRequest),
    /// Answered by whether the node would relay to that one.
    CanReach(NodeId, Dial),
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct CallRequest {
    to: NodeId,
    /// Drawn at each start of the caller.
    boot: u64,
    number: u64,
    is_visit: bool,
    resumes: bool,
}

type HeaderReply = Result<(), Error>;

#[derive(Clone, Copy, PartialEq)]
pub enum PeerKind {
    Member,
    Guest,
    Stranger,
}

/// Answers the streams that others open.
pub struct Callee {
    me: NodeId,
    caller: Caller,
    events: mpsc::Sender<Event>,
    served: Mutex<BTreeMap<NodeKey, Served>>,
    relays: Semaphore,
}

/// One caller's streams, by number, each with the way to hand it a new carrier.
#[derive(Default)]
struct Served {
    boot: u64,
    streams: HashMap<u64, mpsc::Sender<Stream>>,
}

/// Lowers a limit on clients or calls to a quarter of the files that this process may open, so that they cannot run out.
pub fn within_open_files(limit: usize) -> usize {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(limit, |(files, _)| (files / 4).min(limit as u64) as usize)
}

pub async fn open(caller: &Caller, to: NodeId, is_visit: bool, search: Search) -> io::Result<ResumableStream> {
    let request = CallRequest { to, boot: caller.boot, number: 0, is_visit, resumes: false };
    let (request, carrier) = connect(caller, request, search).await?;
    let (stream, pump) = resumable::pair();
    tokio::spawn(keep_connected(caller.clone(), CallRequest { resumes: true, ..request }, pump, carrier));
    Ok(stream)
}

pub async fn can_reach(caller: &Caller, relay: NodeId, to: NodeId, dial: Dial) -> io::Result<bool> {
    let mut stream = caller.open(relay, dial).await?;
    send_header(&mut stream, &Header::CanReach(to, dial)).await?;
    read_frame(&mut stream, HEADER_BYTES).await
}

async fn send_header(stream: &mut Stream, header: &Header) -> io::Result<()> {
    stream.write_u8(Purpose::Call as u8).await?;
    write_frame(stream, header).await
}

/// A refusal has the same kind as a closed port, since neither is worth another try. It wraps the other node's [`Error`].
async fn connect(caller: &Caller, mut request: CallRequest, search: Search) -> io::Result<(CallRequest, Stream)> {
    let mut failed = None;
    for _ in 0..MAX_TRIES {
        if !request.resumes {
            // A try that arrives late must not be taken for the next.
            request.number = caller.calls_made.fetch_add(1, Ordering::Relaxed);
        }
        let opened = match caller.open(request.to, Dial::Never).await {
            Ok(carrier) => Ok(carrier),
            Err(_) => caller.open(caller.route(request.to, search, failed).await?, Dial::IfNeeded).await,
        };
        let began = Instant::now();
        let handshake = async {
            let mut carrier = opened?;
            send_header(&mut carrier, &Header::Open(request)).await?;
            io::Result::Ok(read_frame::<HeaderReply>(&mut carrier, HEADER_BYTES).await?.map(|()| (request, carrier)))
        };
        match handshake.await {
            Ok(reply) => return reply.map_err(|refusal| io::Error::new(ErrorKind::ConnectionRefused, refusal)),
            Err(_) => failed = Some(began),
        }
    }
    Err(io::Error::other("it keeps closing the connection"))
}

async fn keep_connected(caller: Caller, request: CallRequest, pump: Pump, mut carrier: Stream) {
    while !pump.carry(carrier).await {
        let resuming = async {
            loop {
                match connect(&caller, request, Search::Thorough).await {
                    Err(error) if error.kind() != ErrorKind::ConnectionRefused => sleep(RESUME_PAUSE).await,
                    settled => return settled,
                }
            }
        };
        carrier = match timeout(RESUME_LIMIT, resuming).await {
            Ok(Ok((_, carrier))) => carrier,
            Ok(Err(error)) => return pump.fail(&error),
            Err(_) => return,
        };
    }
}

impl Callee {
    pub fn new(me: NodeId, caller: Caller, events: mpsc::Sender<Event>) -> Arc<Self> {
        Arc::new(Self { me, caller, events, served: Mutex::default(), relays: Semaphore::new(MAX_CALLS) })
    }

    /// Serves a new stream as its first byte asks.
    pub async fn accept(self: Arc<Self>, key: NodeKey, peer_kind: PeerKind, is_removed: bool, mut stream: Stream) {
        let Ok(Ok(purpose)) = timeout(HANDSHAKE_LIMIT, stream.read_u8()).await else { return };
        if is_removed {
            let refusal = async {
                stream.write_u8(links::REMOVED).await?;
                stream.shutdown().await?;
                tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
            };
            drop(timeout(HANDSHAKE_LIMIT, refusal).await);
        } else if purpose == Purpose::Join as u8 {
            drop(self.events.try_send(Event::Join(key, stream)));
        } else if purpose == Purpose::Link as u8 && peer_kind == PeerKind::Member {
            links::receive(key.id(), stream, &self.events).await;
        } else if purpose == Purpose::Call as u8 {
            drop(self.accept_carrier(key, peer_kind, stream).await);
        }
    }

    /// A guest can only visit, so a relay never turns its stream into a call. A stranger can only be told that it is none.
    async fn accept_carrier(&self, key: NodeKey, peer_kind: PeerKind, mut carrier: Stream) -> io::Result<()> {
        let may_open = |request: &CallRequest| request.is_visit != (peer_kind == PeerKind::Member);
        match timeout(HANDSHAKE_LIMIT, read_frame(&mut carrier, HEADER_BYTES)).await?? {
            Header::Open(request) if request.to == self.me && may_open(&request) => {
                self.serve(key, request, peer_kind, carrier).await
            }
            _ if peer_kind == PeerKind::Stranger => Ok(()),
            Header::Open(request) if may_open(&request) => self.relay(key, request, carrier).await,
            Header::Relayed(key, request) if request.to == self.me && peer_kind == PeerKind::Member => {
                self.serve(key, request, peer_kind, carrier).await
            }
            Header::CanReach(to, dial) => {
                let can_reach = self.relays.available_permits() > 0 && self.caller.open(to, dial).await.is_ok();
                write_frame(&mut carrier, &can_reach).await
            }
            Header::Open(_) | Header::Relayed(..) => Ok(()),
        }
    }

    /// `via` is the peer at the other end of the carrier: the caller, or its relay.
    async fn serve(&self, key: NodeKey, request: CallRequest, via: PeerKind, mut carrier: Stream) -> io::Result<()> {
        if request.resumes {
            let find = |served: &Served| served.streams.get(&request.number).cloned();
            let Some(handover) = self.served().get(&key).filter(|it| it.boot == request.boot).and_then(find) else {
                let refusal = Error::unavailable("the other node stopped waiting for the stream to resume");
                return write_frame(&mut carrier, &HeaderReply::Err(refusal)).await;
            };
            write_frame(&mut carrier, &HeaderReply::Ok(())).await?;
            drop(handover.send(carrier).await);
            return Ok(());
        }
        let admitted = self.admit(key, request);
        let answered = write_frame(&mut carrier, &admitted.as_ref().map(drop)).await;
        let Ok(carriers) = admitted else { return answered };
        let (stream, pump) = resumable::pair();
        let (event, resume_window) = match request.is_visit {
            false => (Event::Call(key.id(), stream), MEMBER_RESUME_WINDOW),
            true if via == PeerKind::Stranger => (Event::Visit(key, stream), Duration::ZERO),
            true => (Event::Visit(key, stream), GUEST_RESUME_WINDOW),
        };
        drop(self.events.send(event).await);
        keep_serving(pump, carrier, carriers, resume_window).await;
        let mut served = self.served();
        if let Some(caller) = served.get_mut(&key).filter(|it| it.boot == request.boot) {
            caller.streams.remove(&request.number);
            if caller.streams.is_empty() {
                served.remove(&key);
            }
        }
        Ok(())
    }

    fn admit(&self, key: NodeKey, request: CallRequest) -> Result<mpsc::Receiver<Stream>, Error> {
        let (mut served, max) = (self.served(), within_open_files(MAX_CALLS));
        // The caller has restarted, and will never resume these.
        if served.get(&key).is_some_and(|it| it.boot != request.boot) {
            served.remove(&key);
        }
        let full = |limit, whom| {
            let cause = format!("it is serving {limit} streams to {whom}, which is its limit");
            Err(Error::unavailable(cause).remedy("again when some commands have ended"))
        };
        if served.values().map(|it| it.streams.len()).sum::<usize>() >= max {
            return full(max, "other nodes");
        }
        let caller = served.entry(key).or_insert_with(|| Served { boot: request.boot, ..Served::default() });
        if request.is_visit && caller.streams.len() >= MAX_VISITS_PER_GUEST {
            return full(MAX_VISITS_PER_GUEST, "this guest");
        }
        let (handover, carriers) = mpsc::channel(1);
        caller.streams.insert(request.number, handover);
        Ok(carriers)
    }

    /// A relay that is full or cut off just closes the carrier, and the caller looks for another.
    async fn relay(&self, key: NodeKey, request: CallRequest, near: Stream) -> io::Result<()> {
        let Ok(_permit) = self.relays.try_acquire() else { return Ok(()) };
        let mut far = self.caller.open(request.to, Dial::IfNeeded).await?;
        send_header(&mut far, &Header::Relayed(key, request)).await?;
        let ((from_near, to_near), (from_far, to_far)) = (tokio::io::split(near), tokio::io::split(far));
        tokio::select! { ended = pass_on(from_near, to_far) => ended, ended = pass_on(from_far, to_near) => ended }
    }

    fn served(&self) -> MutexGuard<'_, BTreeMap<NodeKey, Served>> {
        self.served.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

async fn keep_serving(pump: Pump, first: Stream, mut carriers: mpsc::Receiver<Stream>, resume_window: Duration) {
    let mut next = Some(first);
    while let Some(carrier) = next {
        next = tokio::select! {
            is_over = pump.carry(carrier) => {
                if is_over { None } else { timeout(resume_window, carriers.recv()).await.ok().flatten() }
            }
            // The caller has noticed the break first.
            newer = carriers.recv() => newer,
        };
    }
}

/// Goes on until `from` ends. If `to` has closed, the other direction may still hold its last frames.
async fn pass_on(mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    if tokio::io::copy(&mut from, &mut to).await.is_err() {
        tokio::io::copy(&mut from, &mut tokio::io::sink()).await?;
    }
    Ok(())
}
