//! The conversation with one node's step runner, over any number of connections, with nothing lost or repeated.

use std::{
    io::{self, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use peerq_api::{Client, ClientError};
use peerq_gossip::codec;
use peerq_supervisor::{
    protocol::{ByteBuf, FromJob, MAX_CHUNK_BYTES, MAX_STREAM_FRAME_BYTES, Stream, ToJob, WINDOW_BYTES},
    step::{FromRanks, MAX_FRAME_BYTES, PATIENCE, ToRanks},
};

use crate::console::remark;

const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A shorter outage, such as a daemon's restart, needs no word.
const QUIET_WAIT: Duration = Duration::from_secs(10);

/// Adds up its own pauses instead of reading a clock, which would go on while the job is frozen.
#[derive(Default)]
pub struct Patience {
    waited: Duration,
}

impl Patience {
    /// Pauses before another try, or gives up.
    pub fn wait(&mut self, cause: String) -> Result<()> {
        if self.waited >= PATIENCE {
            bail!("gave up after {} s: {cause}", PATIENCE.as_secs());
        }
        let pause = (self.waited / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        if (self.waited..self.waited + pause).contains(&QUIET_WAIT) {
            remark(format_args!("the step is waiting: {}", cause.lines().next().unwrap_or_default()));
        }
        sleep(pause);
        self.waited += pause;
        Ok(())
    }
}

#[derive(Default)]
pub struct Channel(Mutex<Outgoing>);

#[derive(Default)]
struct Outgoing {
    stream: Option<Arc<UnixStream>>,
    /// What the step runner does not have yet. It starts at the offset `acknowledged`.
    unacknowledged: Vec<u8>,
    acknowledged: u64,
    /// How much of it the present connection has been sent.
    sent: usize,
}

#[derive(Default)]
struct Incoming {
    /// The start of a frame that has not all come.
    partial: Vec<u8>,
    received: u64,
    has_heard: bool,
}

impl Channel {
    /// Never waits for the step runner.
    pub fn send(&self, order: &ToRanks) {
        let mut outgoing = self.outgoing();
        outgoing.unacknowledged.extend(codec::frame(order));
        outgoing.flush();
    }

    /// Hands all that the step runner says to `hear`, up to its last word. `open` is told whether the step is new there.
    pub fn listen(
        &self,
        open: impl Fn(bool) -> Result<Client, ClientError>,
        mut hear: impl FnMut(FromRanks),
    ) -> Result<()> {
        let (mut incoming, mut patience) = (Incoming::default(), Patience::default());
        loop {
            let stream = match open(!incoming.has_heard).and_then(|mut client| client.receive().map(|_| client)) {
                Ok(client) => Arc::new(client.into_stream()),
                Err(error) if error.is_passing() => {
                    patience.wait(error.to_string())?;
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            self.outgoing().connect(stream.clone(), incoming.received);
            while let Ok(frame) = codec::read_frame(&mut &*stream, MAX_STREAM_FRAME_BYTES) {
                (incoming.has_heard, patience) = (true, Patience::default());
                match frame {
                    FromJob::Output { offset, stream, bytes } => {
                        if incoming.take(offset, stream, &bytes, &mut hear)? {
                            return Ok(());
                        }
                        self.outgoing().write(&ToJob::Ack { offset: incoming.received });
                    }
                    FromJob::Ack { input, .. } => self.outgoing().acknowledge(input),
                    FromJob::Refused(cause) => bail!(cause),
                    FromJob::Finished => bail!("its ranks were killed"),
                }
            }
            drop(stream.shutdown(Shutdown::Both));
            self.outgoing().stream = None;
            patience.wait("the job is starting or frozen on one of its nodes, or that node does not answer".into())?;
        }
    }

    fn outgoing(&self) -> MutexGuard<'_, Outgoing> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Outgoing {
    fn connect(&mut self, stream: Arc<UnixStream>, received: u64) {
        (self.stream, self.sent) = (Some(stream), 0);
        self.write(&ToJob::Ack { offset: received });
        self.flush();
    }

    fn acknowledge(&mut self, offset: u64) {
        let count = offset.saturating_sub(self.acknowledged).min(self.unacknowledged.len() as u64) as usize;
        self.unacknowledged.drain(..count);
        (self.acknowledged, self.sent) = (self.acknowledged + count as u64, self.sent.saturating_sub(count));
        self.flush();
    }

    fn flush(&mut self) {
        let end = self.unacknowledged.len().min(WINDOW_BYTES);
        while self.sent < end {
            let bytes = ByteBuf::from(&self.unacknowledged[self.sent..end.min(self.sent + MAX_CHUNK_BYTES)]);
            let offset = self.acknowledged + self.sent as u64;
            self.sent += bytes.len();
            self.write(&ToJob::Input { offset, bytes });
        }
    }

    /// A failure is left for the next read to find.
    fn write(&mut self, frame: &ToJob) {
        self.stream.take_if(|stream| (&**stream).write_all(&codec::frame(frame)).is_err());
    }
}

impl Incoming {
    /// Tells whether the step runner has said its last word.
    fn take(&mut self, offset: u64, stream: Stream, bytes: &[u8], hear: &mut impl FnMut(FromRanks)) -> Result<bool> {
        let repeated = self.received.checked_sub(offset).context("some of its output went missing")?;
        let fresh = bytes.get(repeated as usize..).unwrap_or_default();
        self.received += fresh.len() as u64;
        if stream == Stream::Stderr {
            hear(FromRanks::Lines(stream, ByteBuf::from(fresh)));
            return Ok(false);
        }
        self.partial.extend(fresh);
        let mut rest = &self.partial[..];
        while let Some((said, after)) = split_frame(rest).context("cannot understand that node")? {
            let is_last = said == FromRanks::Done;
            hear(said);
            if is_last {
                return Ok(true);
            }
            rest = after;
        }
        self.partial.drain(..self.partial.len() - rest.len());
        Ok(false)
    }
}

fn split_frame(bytes: &[u8]) -> io::Result<Option<(FromRanks, &[u8])>> {
    let Some((header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let Some((body, after)) = rest.split_at_checked(codec::frame_length(*header, MAX_FRAME_BYTES)?) else {
        return Ok(None);
    };
    Ok(Some((codec::decode(body)?, after)))
}
