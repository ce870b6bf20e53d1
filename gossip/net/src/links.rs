//! One long-lived stream of frames to each member. A stream for each message is slower, and drops many under load.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use peerq_gossip::{NodeId, codec::MAX_FRAME_BYTES};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    sync::mpsc,
    task::JoinHandle,
};

use crate::{Caller, Event, Stream, frames, net::Purpose};

/// Frames for a member that is this far behind are dropped. The protocols above resend what matters.
const BACKLOG_BYTES: usize = 64 << 20;
/// Small frames are written together, up to this size.
const WRITE_BYTES: usize = 64 << 10;
/// An unused link closes, and its connection with it, so that a node holds only the connections that it needs.
const IDLE_LIMIT: Duration = Duration::from_secs(30);
/// After a failure, frames wait this long for the next try, so that a dead member is not dialled for each.
const RETRY_DELAY: Duration = Duration::from_millis(50);

/// The only byte that ever travels back along a link.
pub const REMOVED: u8 = b'R';

pub struct Link {
    frames: mpsc::UnboundedSender<Vec<u8>>,
    backlog: Arc<AtomicUsize>,
    task: JoinHandle<()>,
}

impl Link {
    pub fn open(to: NodeId, caller: Caller, events: mpsc::Sender<Event>) -> Self {
        let (frames, mut queue) = mpsc::unbounded_channel::<Vec<u8>>();
        let backlog = Arc::new(AtomicUsize::new(0));
        let left = backlog.clone();
        let task = tokio::spawn(async move {
            loop {
                // Frames that come during a dial get another, since the member may have come back in the meantime.
                let earlier = queue.len();
                let carried = match caller.open_for(to, Purpose::Link).await {
                    Ok(stream) => carry(stream, &mut queue, &left).await,
                    Err(error) => {
                        let stale = (0..earlier).filter_map(|_| queue.try_recv().ok());
                        left.fetch_sub(stale.map(|frame| frame.len()).sum(), Ordering::Relaxed);
                        Err(error)
                    }
                };
                match carried {
                    Ok(Some(REMOVED)) => return drop(events.send(Event::Removed(to)).await),
                    Ok(_) => return,
                    Err(error) => tracing::debug!("the link to {to} failed: {error}"),
                }
                tokio::time::sleep(RETRY_DELAY).await;
                if queue.is_empty() {
                    return;
                }
            }
        });
        Self { frames, backlog, task }
    }

    pub fn is_closed(&self) -> bool {
        self.frames.is_closed()
    }

    pub fn send(&self, frame: Vec<u8>) {
        if self.backlog.load(Ordering::Relaxed) < BACKLOG_BYTES {
            self.backlog.fetch_add(frame.len(), Ordering::Relaxed);
            drop(self.frames.send(frame));
        }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
    }
}

/// Returns when the link is idle, or with the byte by which the other end refused it.
async fn carry(
    mut stream: Stream,
    queue: &mut mpsc::UnboundedReceiver<Vec<u8>>,
    backlog: &AtomicUsize,
) -> io::Result<Option<u8>> {
    loop {
        let next = tokio::select! {
            refusal = stream.read_u8() => return refusal.map(Some),
            next = tokio::time::timeout(IDLE_LIMIT, queue.recv()) => next,
        };
        let Ok(Some(mut bytes)) = next else {
            queue.close();
            return stream.shutdown().await.map(|()| None);
        };
        while let Some(frame) = (bytes.len() < WRITE_BYTES).then(|| queue.try_recv().ok()).flatten() {
            bytes.extend(frame);
        }
        backlog.fetch_sub(bytes.len(), Ordering::Relaxed);
        stream.write_all(&bytes).await?;
        stream.flush().await?;
    }
}

pub async fn receive(from: NodeId, stream: Stream, events: &mpsc::Sender<Event>) {
    let mut stream = BufReader::new(stream);
    while let Ok(body) = frames::read_body(&mut stream, MAX_FRAME_BYTES).await {
        if events.send(Event::Received(from, body)).await.is_err() {
            return;
        }
    }
}
