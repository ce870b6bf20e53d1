//! Yamux for libp2p, with room for every stream that the limits allow, and with keepalives.
//!
//! Yamux ends a connection that passes its limit on streams, and libp2p's own adapter cannot raise that past 4,096.

use std::{
    collections::VecDeque,
    convert::Infallible,
    io, iter,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use futures::{AsyncRead, AsyncWrite, future};
use libp2p::core::{
    muxing::{StreamMuxer, StreamMuxerEvent},
    upgrade::{InboundConnectionUpgrade, OutboundConnectionUpgrade, UpgradeInfo},
};
use tokio::time::Interval;
use yamux::{Connection, ConnectionError, Mode};

use crate::{calls::MAX_CALLS, keepalive};

/// Each end may serve and relay its most over one connection. The rest is for links, and for calls being refused.
const MAX_STREAMS: usize = 5 * MAX_CALLS;
/// What the windows of a connection's fast streams may grow by, in all.
const WINDOW_GROWTH_BYTES: usize = 256 << 20;
/// Yamux opens no more than this many before one is taken, so only a hostile peer's streams are dropped.
const MAX_WAITING_STREAMS: usize = 256;

const MAX_UNFLUSHED_BYTES: usize = 16 << 10;

#[derive(Clone)]
pub struct Yamux;

pub struct Muxer<S> {
    connection: Connection<ShortQueue<S>>,
    /// Opened by the other end, and not yet taken.
    waiting: VecDeque<yamux::Stream>,
    ticks: Interval,
    /// Whether anything was written since the last tick.
    has_sent: Arc<AtomicBool>,
}

/// Noise would queue 200 KiB of one stream's data, and on a slow link a ping would wait for seconds behind it. With a short
/// queue, the streams take turns.
struct ShortQueue<S> {
    socket: S,
    unflushed: usize,
    has_sent: Arc<AtomicBool>,
}

fn start<S: AsyncRead + AsyncWrite + Unpin>(socket: S, mode: Mode) -> future::Ready<Result<Muxer<S>, Infallible>> {
    let windows = MAX_STREAMS.saturating_mul(yamux::DEFAULT_CREDIT as usize).saturating_add(WINDOW_GROWTH_BYTES);
    let mut config = yamux::Config::default();
    config.set_max_connection_receive_window(Some(windows)).set_max_num_streams(MAX_STREAMS);
    let has_sent = Arc::<AtomicBool>::default();
    let connection = Connection::new(ShortQueue { socket, unflushed: 0, has_sent: has_sent.clone() }, config, mode);
    future::ok(Muxer { connection, waiting: VecDeque::new(), ticks: keepalive::ticks(), has_sent })
}

impl UpgradeInfo for Yamux {
    type Info = &'static str;
    type InfoIter = iter::Once<&'static str>;

    fn protocol_info(&self) -> Self::InfoIter {
        iter::once("/yamux/1.0.0")
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> InboundConnectionUpgrade<S> for Yamux {
    type Output = Muxer<S>;
    type Error = Infallible;
    type Future = future::Ready<Result<Muxer<S>, Infallible>>;

    fn upgrade_inbound(self, socket: S, _: Self::Info) -> Self::Future {
        start(socket, Mode::Server)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> OutboundConnectionUpgrade<S> for Yamux {
    type Output = Muxer<S>;
    type Error = Infallible;
    type Future = future::Ready<Result<Muxer<S>, Infallible>>;

    fn upgrade_outbound(self, socket: S, _: Self::Info) -> Self::Future {
        start(socket, Mode::Client)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> StreamMuxer for Muxer<S> {
    type Substream = yamux::Stream;
    type Error = ConnectionError;

    /// It needs no waker: libp2p calls it right after `poll`, which is what fills the queue.
    fn poll_inbound(mut self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<yamux::Stream, ConnectionError>> {
        self.waiting.pop_front().map_or(Poll::Pending, |stream| Poll::Ready(Ok(stream)))
    }

    fn poll_outbound(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<yamux::Stream, ConnectionError>> {
        self.connection.poll_new_outbound(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<(), ConnectionError>> {
        self.connection.poll_close(context)
    }

    /// Moves the bytes of every stream.
    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<StreamMuxerEvent, ConnectionError>> {
        while self.ticks.poll_tick(context).is_ready() {
            if !self.has_sent.swap(false, Ordering::Relaxed) {
                // A stream that is dropped unused is one small frame, which the other end ignores.
                drop(self.connection.poll_new_outbound(context)?);
            }
        }
        let stream = ready!(self.connection.poll_next_inbound(context)).ok_or(ConnectionError::Closed)??;
        if self.waiting.len() < MAX_WAITING_STREAMS {
            self.waiting.push_back(stream);
        }
        context.waker().wake_by_ref();
        Poll::Pending
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for ShortQueue<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for ShortQueue<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if self.unflushed >= MAX_UNFLUSHED_BYTES {
            ready!(self.as_mut().poll_flush(context))?;
        }
        Pin::new(&mut self.socket).poll_write(context, bytes).map_ok(|count| {
            self.unflushed += count;
            self.has_sent.store(true, Ordering::Relaxed);
            count
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context).map_ok(|()| self.unflushed = 0)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}
