//! Fetches a bundle's pieces from several nodes at once.
//!
//! Each node takes them in a random order, so that the nodes soon have different pieces to give each other. The origin is
//! asked only for those that no other source has, and so sends little more than one copy.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use peerq_gossip::NodeId;
use peerq_model::{Error, ErrorKind, Result};
use rand::seq::SliceRandom;
use tokio::time::{Instant, sleep};

use super::{
    fetcher::{Fetcher, Sources},
    links::TRANSFERS_PER_LINK,
    sweep::Reason,
};
use crate::cluster::calls::payloads::{BlobKey, ListPieces};

/// How often a source is asked what it has by now. One that failed is left alone for longer.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The other sources have this long to say what they have, before the origin is asked for anything.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(2);
/// For less than this, sparing the origin is not worth a wait.
const SPARED_BYTES: usize = 1 << 20;
/// The origin is not spared if it is this many times as fast as all the other sources together.
const FASTER_ORIGIN: f64 = 8.0;
/// It gives up when no source has given a piece for this long.
const STARVED_LIMIT: Duration = Duration::from_secs(15);

pub struct Swarm<'a> {
    fetcher: &'a Fetcher,
    manifest: BlobKey,
    /// In the manifest's order.
    pieces: &'a [BlobKey],
    /// Missing, and not being fetched.
    wanted: HashSet<BlobKey>,
    sources: BTreeMap<NodeId, Source>,
    /// The origin, if it is worth sparing.
    spared: Option<NodeId>,
    began: Instant,
    /// When a piece last came, or the origin's speed was last tried.
    progressed: Instant,
    probed: Instant,
}

#[derive(Default)]
struct Source {
    /// One bit for each piece.
    has: Vec<u8>,
    /// The places of the pieces to ask it for.
    queue: Vec<usize>,
    /// `None` until it has answered or failed.
    next_poll: Option<Instant>,
    is_polled: bool,
    is_silent: bool,
    transfers: usize,
}

enum Event {
    Listed(NodeId, Result<Vec<u8>>),
    Fetched(NodeId, BlobKey, Result<()>),
    CannotStore(Error),
}

impl<'a> Swarm<'a> {
    pub fn new(fetcher: &'a Fetcher, manifest: BlobKey, pieces: &'a [BlobKey], missing: Vec<BlobKey>) -> Self {
        let (wanted, now) = (missing.into_iter().collect(), Instant::now());
        Self {
            fetcher,
            manifest,
            pieces,
            wanted,
            sources: BTreeMap::new(),
            spared: None,
            began: now,
            progressed: now,
            probed: now,
        }
    }

    /// `sources` is asked again and again, since more nodes may start to run the job.
    pub async fn run(
        mut self,
        sources: &dyn Fn() -> Sources,
        reason: Reason,
        on_piece: impl Fn(BlobKey),
    ) -> Result<()> {
        let is_large = self.wanted.iter().map(|key| key.bytes()).sum::<usize>() > SPARED_BYTES;
        let mut events = FuturesUnordered::new();
        loop {
            let current = sources();
            self.spared = current.origin.filter(|_| is_large);
            for node in current.all().into_iter().filter(|&node| node != self.fetcher.core.id()) {
                self.sources.entry(node).or_default();
            }
            for node in Vec::from_iter(self.sources.keys().copied()) {
                events.extend(self.poll(node));
                while let Some(key) = self.choose(node) {
                    events.push(self.fetch(node, key, reason));
                }
            }
            if self.sources.values().all(|source| source.transfers == 0) {
                if self.wanted.is_empty() {
                    return Ok(());
                } else if self.sources.is_empty() || self.progressed.elapsed() >= STARVED_LIMIT {
                    return Err(self.starved());
                }
            }
            tokio::select! {
                Some(event) = events.next() => self.on_event(event, &on_piece)?,
                () = sleep(POLL_INTERVAL) => {}
            }
        }
    }

    fn on_event(&mut self, event: Event, on_piece: impl Fn(BlobKey)) -> Result<()> {
        match event {
            Event::Listed(node, has) => {
                let source = self.sources.entry(node).or_default();
                (source.is_polled, source.is_silent) = (false, has.is_err());
                source.has = has.unwrap_or_default();
                let is_of_use = |&place: &usize| source.has_piece(place) && self.wanted.contains(&self.pieces[place]);
                source.queue = (0..self.pieces.len()).filter(is_of_use).collect();
                source.queue.shuffle(&mut rand::rng());
                // A long list costs both sides more to go through.
                let interval = POLL_INTERVAL * (1 + self.pieces.len() as u32 / 4096);
                source.next_poll = Some(Instant::now() + if source.is_silent { RETRY_INTERVAL } else { interval });
            }
            Event::Fetched(node, key, result) => {
                let source = self.sources.entry(node).or_default();
                source.transfers -= 1;
                if let Err(error) = result {
                    (source.has, source.queue) = (Vec::new(), Vec::new());
                    source.is_silent = error.kind != ErrorKind::NotFound;
                    source.next_poll = Some(Instant::now() + RETRY_INTERVAL);
                    self.wanted.insert(key);
                } else {
                    self.progressed = Instant::now();
                    on_piece(key);
                }
            }
            Event::CannotStore(error) => return Err(error),
        }
        Ok(())
    }

    fn poll(&mut self, node: NodeId) -> Option<LocalBoxFuture<'a, Event>> {
        let (fetcher, manifest, source) = (self.fetcher, self.manifest, self.sources.get_mut(&node)?);
        let is_complete = !source.queue.is_empty() && (0..self.pieces.len()).all(|place| source.has_piece(place));
        if source.is_polled || source.next_poll.is_some_and(|due| Instant::now() < due) || is_complete {
            return None;
        }
        source.is_polled = true;
        let asking = async move {
            let has = fetcher.rpc.call_unless_down(node, ListPieces { manifest }).await;
            Event::Listed(node, has.map(|bits| bits.into_vec()))
        };
        Some(asking.boxed_local())
    }

    /// The next piece to ask this source for, if it is to be asked for one now.
    fn choose(&mut self, node: NodeId) -> Option<BlobKey> {
        let is_spared = self.spared == Some(node) && !self.is_origin_much_faster(node);
        let is_unheard = |(&other, source): (&NodeId, &Source)| {
            other != node && source.next_poll.is_none() && !self.fetcher.rpc.is_down(other)
        };
        if self.sources.get(&node)?.transfers >= TRANSFERS_PER_LINK
            || (is_spared && self.began.elapsed() < FIRST_ANSWER_LIMIT && self.sources.iter().any(is_unheard))
        {
            return None;
        }
        // One piece tells whether the origin is much faster than sources that are slow.
        let is_probe =
            is_spared && self.fetcher.links.rate(node).is_none() && self.probed.elapsed() >= STARVED_LIMIT / 2;
        loop {
            let place = self.sources.get_mut(&node)?.queue.pop()?;
            let is_elsewhere = || self.sources.iter().any(|(&other, source)| other != node && source.has_piece(place));
            if (!is_spared || is_probe || !is_elsewhere()) && self.wanted.remove(&self.pieces[place]) {
                self.sources.get_mut(&node)?.transfers += 1;
                if is_probe {
                    self.probed = Instant::now();
                }
                return Some(self.pieces[place]);
            }
        }
    }

    fn is_origin_much_faster(&self, origin: NodeId) -> bool {
        let links = &self.fetcher.links;
        let others =
            self.sources.iter().filter(|(node, source)| **node != origin && source.has.iter().any(|&bits| bits != 0));
        let together: Option<f64> = others.map(|(&node, _)| links.rate(node)).sum();
        links.rate(origin).zip(together).is_some_and(|(own, others)| others > 0.0 && own > FASTER_ORIGIN * others)
    }

    fn fetch(&self, node: NodeId, key: BlobKey, reason: Reason) -> LocalBoxFuture<'a, Event> {
        let Fetcher { links, store, .. } = self.fetcher;
        let fetching = async move {
            let _buffer = links.buffer(key).await;
            // It may have come meanwhile, with another bundle.
            if store.confirm(key).await {
                return Event::Fetched(node, key, Ok(()));
            }
            match async { links.receive(links.open(node, key).await?).await }.await {
                Ok(bytes) => store
                    .save(key, bytes, reason)
                    .await
                    .map_or_else(Event::CannotStore, |()| Event::Fetched(node, key, Ok(()))),
                Err(error) => Event::Fetched(node, key, Err(error)),
            }
        };
        fetching.boxed_local()
    }

    fn starved(&self) -> Error {
        match self.sources.iter().find(|(_, source)| source.is_silent || source.next_poll.is_none()) {
            Some((&node, _)) => {
                let name = self.fetcher.core.name_of(node);
                Error::unavailable(format!("{name}, which may have the job's files, does not answer"))
                    .remedy("again when it is up")
            }
            None => Error::not_found("no node has all of the job's files any more"),
        }
    }
}

impl Source {
    fn has_piece(&self, place: usize) -> bool {
        self.has.get(place / 8).is_some_and(|bits| bits & (1 << (place % 8)) != 0)
    }
}

/// The answer to [`ListPieces`].
pub fn bits_of(pieces: &[BlobKey], has: impl Fn(BlobKey) -> bool) -> Vec<u8> {
    pieces.chunks(8).map(|eight| (0..).zip(eight).map(|(bit, &key)| u8::from(has(key)) << bit).sum()).collect()
}
