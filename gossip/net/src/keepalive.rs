//! Notices a connection whose other end has gone silent, which TCP takes minutes to do and Yamux never does.
//!
//! Each end sends something at least every other tick, and gives up on a connection that brings no byte for several.
//! Nothing waits for an answer, so a slow link or a long message does not look like silence.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

/// Longer than the time between two pings, so that a connection that carries pings needs no keepalive.
const TICK: Duration = Duration::from_millis(750);
/// About 4 s. Fewer would drop the connections of a busy node; more would delay recovery once a partition heals.
const MAX_SILENT_TICKS: u32 = 5;

/// Ticks are counted instead of seconds, so that a node that was itself stalled drops nothing.
pub fn ticks() -> Interval {
    let mut ticks = interval_at(Instant::now() + TICK, TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// A socket that fails once the other end has been silent for too long.
pub struct SilenceWatchdog<S> {
    socket: S,
    ticks: Interval,
    silent_ticks: u32,
    is_write_blocked: bool,
}

impl<S> SilenceWatchdog<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, ticks: ticks(), silent_ticks: 0, is_write_blocked: false }
    }

    /// For an operation that cannot go on yet.
    fn wait<T>(&mut self, context: &mut Context) -> Poll<io::Result<T>> {
        while self.silent_ticks <= MAX_SILENT_TICKS {
            std::task::ready!(self.ticks.poll_tick(context));
            self.silent_ticks += 1;
        }
        Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, "the other end has gone silent")))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for SilenceWatchdog<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut [u8]) -> Poll<io::Result<usize>> {
        let read = Pin::new(&mut self.socket).poll_read(context, buffer);
        if read.is_pending() {
            return self.wait(context);
        }
        self.silent_ticks = 0;
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for SilenceWatchdog<S> {
    /// Yamux may stop reading while it cannot write, so a blocked write is watched too.
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(context, bytes);
        let was_blocked = std::mem::replace(&mut self.is_write_blocked, written.is_pending());
        if written.is_pending() {
            return self.wait(context);
        } else if was_blocked {
            // Only the other end's acknowledgement makes room.
            self.silent_ticks = 0;
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}
