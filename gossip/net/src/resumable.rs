//! A stream that outlives the connections that carry it, and loses or repeats no byte.
//!
//! Each end keeps what it wrote until the other has read it, and sends all of that again over each new carrier. The
//! reader skips what it already has.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io::{self, ErrorKind, Read},
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
    time::Duration,
};

use futures::{FutureExt, future::FusedFuture};
use peerq_gossip::codec;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf},
    time::timeout,
};

use crate::read_frame;

/// How far a writer may be ahead of its reader. It bounds a stream's memory, and its speed over a long distance.
const WINDOW_BYTES: usize = 1 << 20;
/// A reader acknowledges once it has read this much, or when it has something else to send.
const ACK_BYTES: u64 = 64 << 10;
const CHUNK_BYTES: usize = 32 << 10;
/// How long the answer to a `Close` may take to leave.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
enum Frame {
    Data {
        offset: u64,
        bytes: ByteBuf,
    },
    /// The bytes before this offset have been read.
    Ack(u64),
    /// No more data follows.
    End,
    /// As `End`, and nothing more will be read. It is answered in kind.
    Close,
}

/// The end of the stream is an error unless the other side ended it. What was written is still delivered after a drop.
pub struct ResumableStream(Shared);

/// Moves a stream's bytes over one carrier after another. Dropping it breaks the stream.
pub struct Pump(Shared);

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// It starts at the offset `acknowledged`.
    outgoing: VecDeque<u8>,
    acknowledged: u64,
    /// It starts at the offset `consumed`.
    incoming: VecDeque<u8>,
    consumed: u64,
    is_shut_down: bool,
    is_dropped: bool,
    peer_has_ended: bool,
    /// Why nothing more can be sent.
    closed: Option<String>,
    reader: Option<Waker>,
    writer: Option<Waker>,
    pump: Option<Waker>,
}

/// What the present carrier has been given.
#[derive(Default)]
struct Sent {
    offset: u64,
    ack: u64,
    end: bool,
    close: bool,
}

pub fn pair() -> (ResumableStream, Pump) {
    let shared = Shared::default();
    (ResumableStream(shared.clone()), Pump(shared))
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

fn wait<T>(waker: &mut Option<Waker>, context: &Context) -> Poll<T> {
    *waker = Some(context.waker().clone());
    Poll::Pending
}

impl Pump {
    /// Returns true once the stream is over, and false if it needs another carrier.
    pub async fn carry(&self, carrier: impl AsyncRead + AsyncWrite) -> bool {
        let (from, mut to) = tokio::io::split(carrier);
        let mut reading = pin!(async {
            let mut from = BufReader::new(from);
            while self.0.lock().closed.is_none() {
                let frame = read_frame(&mut from, 2 * CHUNK_BYTES).await?;
                self.0.lock().receive(frame)?;
            }
            io::Result::Ok(())
        });
        let writing = async {
            let mut sent = Sent::default();
            while !sent.close {
                to.write_all(&poll_fn(|context| self.0.lock().poll_frames(&mut sent, context)).await).await?;
            }
            to.flush().await
        };
        let mut writing = pin!(writing.fuse());
        // After a failed write, the last frames may still be there to read.
        let ended = loop {
            tokio::select! { ended = &mut reading => break ended, _ = &mut writing => {} }
        };
        match ended {
            Ok(()) if writing.is_terminated() => {}
            Ok(()) => drop(timeout(CLOSE_LIMIT, writing).await),
            Err(error) if error.kind() == ErrorKind::InvalidData => self.fail(&error),
            Err(_) => return false,
        }
        true
    }

    pub fn fail(&self, cause: &dyn std::fmt::Display) {
        self.0.lock().close(format!("the connection broke: {cause}"));
    }
}

impl Drop for Pump {
    fn drop(&mut self) {
        self.fail(&"the other node did not come back");
    }
}

impl State {
    fn receive(&mut self, frame: Frame) -> io::Result<()> {
        let invalid = |what| io::Error::new(ErrorKind::InvalidData, what);
        match frame {
            Frame::Data { .. } if self.is_dropped => {}
            Frame::Data { offset, bytes } => {
                let received = self.consumed + self.incoming.len() as u64;
                let repeated = received.checked_sub(offset).ok_or_else(|| invalid("some bytes went missing"))?;
                let fresh = &bytes[repeated.min(bytes.len() as u64) as usize..];
                if self.incoming.len() + fresh.len() > WINDOW_BYTES {
                    return Err(invalid("the other node sent more than it may"));
                }
                self.incoming.extend(fresh);
                wake(&mut self.reader);
            }
            Frame::Ack(offset) => {
                let count = offset.saturating_sub(self.acknowledged).min(self.outgoing.len() as u64);
                self.outgoing.drain(..count as usize);
                self.acknowledged += count;
                wake(&mut self.writer);
            }
            Frame::End => {
                self.peer_has_ended = true;
                wake(&mut self.reader);
            }
            Frame::Close => {
                self.peer_has_ended = true;
                self.close("the other node has closed the stream".into());
            }
        }
        Ok(())
    }

    fn close(&mut self, cause: String) {
        self.closed.get_or_insert(cause);
        self.outgoing = VecDeque::new();
        [&mut self.reader, &mut self.writer, &mut self.pump].into_iter().for_each(wake);
    }

    fn poll_frames(&mut self, sent: &mut Sent, context: &Context) -> Poll<Vec<u8>> {
        let start = (sent.offset.saturating_sub(self.acknowledged) as usize).min(self.outgoing.len());
        let (front, back) = self.outgoing.as_slices();
        let unsent = if start < front.len() { &front[start..] } else { &back[start - front.len()..] };
        let frame = if !unsent.is_empty() {
            let (offset, bytes) = (self.acknowledged + start as u64, &unsent[..unsent.len().min(CHUNK_BYTES)]);
            sent.offset = offset + bytes.len() as u64;
            Some(Frame::Data { offset, bytes: ByteBuf::from(bytes) })
        } else if self.is_dropped || self.closed.is_some() {
            sent.close = true;
            Some(Frame::Close)
        } else {
            (self.is_shut_down && !std::mem::replace(&mut sent.end, true)).then_some(Frame::End)
        };
        let mut bytes = Vec::new();
        if self.consumed - sent.ack >= if frame.is_some() { 1 } else { ACK_BYTES } {
            sent.ack = self.consumed;
            bytes = codec::frame(&Frame::Ack(self.consumed));
        }
        frame.iter().for_each(|frame| bytes.extend_from_slice(&codec::frame(frame)));
        if bytes.is_empty() { wait(&mut self.pump, context) } else { Poll::Ready(bytes) }
    }
}

impl AsyncRead for ResumableStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let state = &mut *self.0.lock();
        if state.incoming.is_empty() && !state.peer_has_ended {
            let Some(cause) = state.closed.clone() else { return wait(&mut state.reader, context) };
            return Poll::Ready(Err(io::Error::new(ErrorKind::ConnectionAborted, cause)));
        }
        let room = buffer.initialize_unfilled_to(buffer.remaining().min(state.incoming.len()));
        let count = state.incoming.read(room)?;
        buffer.advance(count);
        state.consumed += count as u64;
        wake(&mut state.pump);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for ResumableStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let state = &mut *self.0.lock();
        if let Some(cause) = state.closed.as_deref().or(state.is_shut_down.then_some("the stream was shut down")) {
            return Poll::Ready(Err(io::Error::new(ErrorKind::BrokenPipe, cause)));
        } else if state.outgoing.len() == WINDOW_BYTES {
            return wait(&mut state.writer, context);
        }
        let count = bytes.len().min(WINDOW_BYTES - state.outgoing.len());
        state.outgoing.extend(&bytes[..count]);
        wake(&mut state.pump);
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        state.is_shut_down = true;
        wake(&mut state.pump);
        Poll::Ready(Ok(()))
    }
}

impl Drop for ResumableStream {
    fn drop(&mut self) {
        let mut state = self.0.lock();
        (state.is_dropped, state.incoming) = (true, VecDeque::new());
        wake(&mut state.pump);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use tokio::io::{AsyncReadExt, duplex, split};

    use super::*;

    fn block_on<T>(work: impl Future<Output = T>) -> T {
        tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap().block_on(work)
    }

    /// Joins two pumps by a carrier that breaks after this many bytes in either direction. Tells whether both are done.
    async fn carry(near: &Pump, far: &Pump, budget: u64) -> bool {
        let ((one, left), (other, right)) = (duplex(4096), duplex(4096));
        let wire = async move {
            let ((from_left, mut to_left), (from_right, mut to_right)) = (split(left), split(right));
            let (mut from_left, mut from_right) = (from_left.take(budget), from_right.take(budget));
            tokio::select! {
                _ = tokio::io::copy(&mut from_left, &mut to_right) => {}
                _ = tokio::io::copy(&mut from_right, &mut to_left) => {}
            }
        };
        let (near, far, ()) = tokio::join!(near.carry(one), far.carry(other), wire);
        near && far
    }

    async fn exchange(stream: ResumableStream, bytes: &[u8]) -> Vec<u8> {
        let ((mut from, mut to), mut received) = (split(stream), Vec::new());
        let writing = async { to.write_all(bytes).await.and(to.shutdown().await) };
        tokio::try_join!(writing, from.read_to_end(&mut received)).unwrap();
        received
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(48))]

        #[test]
        fn every_byte_arrives_once_wherever_the_carriers_break(
            sizes in [0..3 * WINDOW_BYTES, 0..100_000usize],
            budgets in prop::collection::vec(prop_oneof![0..40u64, 0..400_000u64], 0..12),
        ) {
            let pattern = Vec::from_iter(0..251u8);
            let [out, back] = sizes.map(|size| pattern.repeat(size / 251 + 1)[..size].to_vec());
            let ((near, near_pump), (far, far_pump)) = (pair(), pair());
            let carrying = async {
                for budget in budgets.into_iter().chain([u64::MAX]) {
                    if carry(&near_pump, &far_pump, budget).await {
                        break;
                    }
                }
            };
            let (returned, arrived, ()) =
                block_on(async { tokio::join!(exchange(near, &out), exchange(far, &back), carrying) });
            prop_assert!(arrived == out && returned == back);
        }

        #[test]
        fn any_frames_from_a_peer_are_survived(frames in prop::collection::vec((0..4u8, 0..9u64, any::<bool>()), 0..20)) {
            let (mut state, mut sent) = (State { outgoing: vec![0; 5].into(), ..State::default() }, Sent::default());
            for (kind, offset, is_huge) in frames {
                let offset = if is_huge { u64::MAX - offset } else { offset };
                let data = Frame::Data { offset, bytes: ByteBuf::from([1, 2, 3]) };
                drop(state.receive([data, Frame::Ack(offset), Frame::End, Frame::Close].into_iter().nth(kind.into()).unwrap()));
                drop(state.poll_frames(&mut sent, &Context::from_waker(Waker::noop())));
            }
        }
    }

    #[test]
    fn a_stream_that_is_given_up_ends_in_an_error_after_what_had_arrived() {
        block_on(async {
            let ((mut near, near_pump), (mut far, far_pump)) = (pair(), pair());
            near.write_all(&[7; 3 * CHUNK_BYTES]).await.unwrap();
            drop(near);
            assert!(!carry(&near_pump, &far_pump, 2 * CHUNK_BYTES as u64).await);
            drop(far_pump);
            let mut received = Vec::new();
            assert_eq!(far.read_to_end(&mut received).await.unwrap_err().kind(), ErrorKind::ConnectionAborted);
            assert_eq!(received, [7; CHUNK_BYTES]);
        });
    }
}
