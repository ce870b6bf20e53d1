//! Moves one blob from one node to another.
//!
//! The receiver asks for each part, and sizes the parts so that one takes [`PART_TIME`]. However slow a link is and
//! however many transfers share it, a lease's renewal then queues behind about that much of them.

use std::{cell::RefCell, collections::HashMap, io, rc::Rc, time::Duration};

use peerq_gossip::NodeId;
use peerq_model::{BlobRef, Error, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::{Semaphore, SemaphorePermit},
    task::spawn_blocking,
    time::{Instant, timeout},
};

use super::{
    memory::Bytes,
    store::{BlobStore, MAX_BLOB_BYTES, SMALL_BYTES},
    turns::{Turn, Turns},
};
use crate::cluster::{
    calls::payloads::{BlobKey, FetchBlob},
    rpc::{Pipe, Rpc, reply},
};

/// Shorter would leave a link idle between parts. Longer would delay heartbeats.
const PART_TIME: Duration = Duration::from_millis(150);
/// A distant node's round trip is added to the time of a part, up to this much.
const MAX_ROUND_TRIP: Duration = Duration::from_millis(400);
const MIN_PART_BYTES: usize = 16 << 10;
const FIRST_PART_BYTES: usize = 32 << 10;
const MAX_PART_BYTES: usize = 1 << 20;
/// After this long without a transfer, a link's speed is measured afresh.
const MEASURE_LIFETIME: Duration = Duration::from_secs(10);
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
/// The second keeps the link busy while the first is opened or checked.
pub const TRANSFERS_PER_LINK: usize = 2;
/// The memory for large blobs that are being received, and as much again for those that are being sent.
const BUFFER_BYTES: usize = 16 << 20;

pub struct Links {
    rpc: Rc<Rpc>,
    store: Rc<BlobStore>,
    measures: RefCell<HashMap<NodeId, Measure>>,
    turns: Turns<NodeId>,
    receiving: Semaphore,
    sending: Semaphore,
}

#[derive(Clone, Copy)]
struct Measure {
    part_bytes: usize,
    round_trip: Duration,
    /// Bytes a second, in one transfer.
    rate: Option<f64>,
    at: Instant,
}

/// A transfer whose source has said that it has the blob.
pub struct Transfer {
    pub source: NodeId,
    key: BlobKey,
    stream: Box<dyn Pipe>,
    first_part: usize,
    began: Instant,
    _turn: Option<Turn<NodeId>>,
}

impl Links {
    pub fn new(rpc: Rc<Rpc>, store: Rc<BlobStore>) -> Self {
        let (receiving, sending) = (Semaphore::new(BUFFER_BYTES), Semaphore::new(BUFFER_BYTES));
        let turns = Turns::new(TRANSFERS_PER_LINK);
        Self { rpc, store, measures: RefCell::default(), turns, receiving, sending }
    }

    /// To be held from before a blob is asked for until it is stored.
    pub async fn buffer(&self, key: BlobKey) -> Option<SemaphorePermit<'_>> {
        take_buffer(&self.receiving, key).await
    }

    pub fn rate(&self, node: NodeId) -> Option<f64> {
        self.measures.borrow().get(&node).and_then(|measure| measure.rate)
    }

    /// A source that lacks the blob gives an error of the kind `NotFound`.
    pub async fn open(&self, source: NodeId, key: BlobKey) -> Result<Transfer> {
        if key.bytes() > MAX_BLOB_BYTES {
            return Err(Error::not_found("no node stores a blob of that size"));
        }
        let is_small = key.bytes() <= SMALL_BYTES;
        let _turn = if is_small { None } else { Some(self.turns.take(source).await) };
        let (first_part, began) =
            (if is_small { SMALL_BYTES } else { self.measure(source).part_bytes }, Instant::now());
        let stream =
            self.rpc.unless_down(source, self.rpc.open(source, FetchBlob { key, credit: first_part as u32 })).await?;
        if !is_small {
            let measure = self.measure(source);
            let round_trip = measure.round_trip.min(began.elapsed());
            self.measures.borrow_mut().insert(source, Measure { round_trip, ..measure });
        }
        Ok(Transfer { source, key, stream, first_part, began, _turn })
    }

    /// Returns the blob only if it matches its hash.
    pub async fn receive(&self, transfer: Transfer) -> Result<Bytes> {
        let (source, key) = (transfer.source, transfer.key);
        let bytes = self.rpc.unless_down(source, async { self.read_parts(transfer).await.map_err(Error::unavailable) });
        verified(key, bytes.await?).await.ok_or_else(|| Error::unavailable("it sent damaged data"))
    }

    pub async fn serve(&self, call: &FetchBlob, stream: &mut impl Pipe) -> io::Result<()> {
        let _buffer = if self.store.has(call.key) { take_buffer(&self.sending, call.key).await } else { None };
        let Some(bytes) = self.store.get(call.key).await else {
            return reply(stream, call, Err(Error::not_found("it does not have that"))).await;
        };
        reply(stream, call, Ok(())).await?;
        let (mut rest, mut credit) = (&bytes[..], call.credit);
        loop {
            let (part, after) = rest.split_at(rest.len().min(credit as usize));
            timeout(SILENCE_LIMIT, async { stream.write_all(part).await.and(stream.flush().await) }).await??;
            if after.is_empty() {
                return Ok(());
            }
            (rest, credit) = (after, timeout(SILENCE_LIMIT, stream.read_u32()).await??);
        }
    }

    async fn read_parts(&self, transfer: Transfer) -> io::Result<Vec<u8>> {
        let Transfer { source, key, mut stream, first_part: mut credit, mut began, _turn } = transfer;
        let (mut bytes, mut filled) = (vec![0; key.bytes()], 0);
        loop {
            let part = credit.min(key.bytes() - filled);
            timeout(SILENCE_LIMIT, stream.read_exact(&mut bytes[filled..filled + part])).await??;
            filled += part;
            if key.bytes() > SMALL_BYTES {
                let measure = self.measure(source).after(part, began.elapsed());
                self.measures.borrow_mut().insert(source, measure);
            }
            if filled == key.bytes() {
                return Ok(bytes);
            }
            (credit, began) = (self.measure(source).part_bytes, Instant::now());
            stream.write_u32(credit as u32).await?;
            stream.flush().await?;
        }
    }

    fn measure(&self, node: NodeId) -> Measure {
        let known = self.measures.borrow().get(&node).copied().filter(|it| it.at.elapsed() < MEASURE_LIFETIME);
        known.unwrap_or_else(Measure::first)
    }
}

impl Measure {
    fn first() -> Self {
        Self { part_bytes: FIRST_PART_BYTES, round_trip: MAX_ROUND_TRIP, rate: None, at: Instant::now() }
    }

    /// The size at most doubles, since a link lets a first burst through faster than it can go on.
    fn after(self, bytes: usize, took: Duration) -> Self {
        let (rate, target) = (bytes as f64 / took.as_secs_f64().max(1e-6), PART_TIME + self.round_trip);
        // The short last part of a blob says little, unless even that was slow.
        if bytes < self.part_bytes / 2 && took < target {
            return Self { at: Instant::now(), ..self };
        }
        let part_bytes = ((rate * target.as_secs_f64()) as usize).min(2 * self.part_bytes);
        let rate = Some(self.rate.map_or(rate, |earlier| (earlier + rate) / 2.0));
        Self { part_bytes: part_bytes.clamp(MIN_PART_BYTES, MAX_PART_BYTES), rate, at: Instant::now(), ..self }
    }
}

/// A large blob is hashed on another thread.
pub async fn verified(key: BlobKey, bytes: Vec<u8>) -> Option<Bytes> {
    let is_small = bytes.len() <= SMALL_BYTES;
    let check = move || (BlobRef::of(&bytes) == key.blob).then(|| bytes.into());
    if is_small { check() } else { spawn_blocking(check).await.ok()? }
}

async fn take_buffer(buffers: &Semaphore, key: BlobKey) -> Option<SemaphorePermit<'_>> {
    if key.bytes() <= SMALL_BYTES {
        return None;
    }
    buffers.acquire_many(key.bytes().min(MAX_BLOB_BYTES) as u32).await.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How long a part takes in the end, on a link of this many bytes a second.
    fn settled(rate: f64) -> (usize, Duration) {
        let took = |bytes: usize| Duration::from_secs_f64(bytes as f64 / rate);
        let first = Measure { round_trip: Duration::ZERO, ..Measure::first() };
        let last = (0..20).fold(first, |measure, _| measure.after(measure.part_bytes, took(measure.part_bytes)));
        (last.part_bytes, took(last.part_bytes))
    }

    #[test]
    fn a_slow_link_gets_small_parts_and_a_fast_one_the_largest() {
        assert_eq!(settled(125e6).0, MAX_PART_BYTES);
        assert!(settled(2.5e6).1.abs_diff(PART_TIME) < Duration::from_millis(1));
        assert_eq!(settled(10e3).0, MIN_PART_BYTES);
    }
}
