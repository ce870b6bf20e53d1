//! The message stream to and from one node's step runner, over any number of connections, with nothing lost or repeated.

use std::{
    io::{self, Write},
    net::Shutdown,
    os::unix::net::UnixStream,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use peerq_api::{Client, ClientError, request::ConnectStep};
use peerq_gossip::codec;
use peerq_model::{Error, Result};
use peerq_supervisor::{
    protocol::{ByteBuf, FromJob, MAX_CHUNK_BYTES, MAX_STREAM_FRAME_BYTES, Stream, ToJob, WINDOW_BYTES},
    step::{FromRanks, MAX_FRAME_BYTES, ToRanks},
};

use super::retry::Backoff;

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
    has_connected: bool,
}

impl Channel {
    /// Never waits for the step runner.
    pub fn send(&self, message: &ToRanks) {
        let mut outgoing = self.outgoing();
        outgoing.unacknowledged.extend(codec::frame(message));
        outgoing.flush();
    }

    /// Passes each message of the step runner to `handle`, up to its last. `open` is told whether the step is new there.
    pub fn listen(
        &self,
        open: impl Fn(bool) -> Result<Client<ConnectStep>, ClientError>,
        mut handle: impl FnMut(FromRanks),
    ) -> Result<()> {
        let (mut incoming, mut backoff) = (Incoming::default(), Backoff::default());
        loop {
            let stream = match open(!incoming.has_connected).and_then(|mut client| client.receive().map(|_| client)) {
                Ok(client) => Arc::new(client.into_stream()),
                Err(error) if error.is_transient() => {
                    backoff.wait(error.into())?;
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            self.outgoing().connect(stream.clone(), incoming.received);
            while let Ok(frame) = codec::read_frame(&mut &*stream, MAX_STREAM_FRAME_BYTES) {
                (incoming.has_connected, backoff) = (true, Backoff::default());
                match frame {
                    FromJob::Output { offset, stream, bytes } => {
                        if incoming.take(offset, stream, &bytes, &mut handle)? {
                            return Ok(());
                        }
                        self.outgoing().write(&ToJob::Ack { offset: incoming.received });
                    }
                    FromJob::Ack { input, .. } => self.outgoing().acknowledge(input),
                    FromJob::Refused(cause) => return Err(Error::failed(cause)),
                    FromJob::Finished => return Err(Error::failed("its ranks were killed")),
                }
            }
            drop(stream.shutdown(Shutdown::Both));
            self.outgoing().stream = None;
            let cause = "the job is starting or frozen on one of its nodes, or that node does not answer";
            backoff.wait(Error::unavailable(cause))?;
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
    /// Returns whether the step runner has sent its last message.
    fn take(&mut self, offset: u64, stream: Stream, bytes: &[u8], handle: &mut impl FnMut(FromRanks)) -> Result<bool> {
        let repeated =
            self.received.checked_sub(offset).ok_or_else(|| Error::failed("some of its output is missing"))?;
        let fresh = bytes.get(repeated as usize..).unwrap_or_default();
        self.received += fresh.len() as u64;
        if stream == Stream::Stderr {
            handle(FromRanks::Lines(stream, ByteBuf::from(fresh)));
            return Ok(false);
        }
        self.partial.extend(fresh);
        let mut rest = &self.partial[..];
        let garbled = |error| Error::failed(error).within("cannot understand that node");
        while let Some((message, after)) = split_frame(rest).map_err(garbled)? {
            let is_last = message == FromRanks::Done;
            handle(message);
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
