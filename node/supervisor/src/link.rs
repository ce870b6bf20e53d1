//! Frames over a socket that never blocks.

use std::{collections::VecDeque, io, os::fd::AsFd};

use peerq_gossip::codec;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    poller::{READ, WRITE, Watched},
    protocol::{MAX_CHUNK_BYTES, MAX_CONTROL_FRAME_BYTES},
    sys,
};

/// A peer that falls this far behind is dropped. It loses nothing, since it starts afresh when it connects again.
const MAX_UNSENT_BYTES: usize = 2 * MAX_CONTROL_FRAME_BYTES;
/// A buffer that one large frame has grown past this is given back.
const KEPT_BUFFER_BYTES: usize = 4 * MAX_CHUNK_BYTES;

/// Bytes on their way to being frames.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    /// Reads once, and tells whether anything came. The end of the stream is an error.
    pub fn fill(&mut self, from: impl AsFd) -> io::Result<bool> {
        self.bytes.drain(..self.taken);
        self.taken = 0;
        if self.bytes.is_empty() {
            self.bytes.shrink_to(KEPT_BUFFER_BYTES);
        }
        match sys::read_into(from, &mut self.bytes, MAX_CHUNK_BYTES) {
            Ok(0) => Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(_) => Ok(true),
            Err(error) if sys::would_block(&error) => Ok(false),
            Err(error) => Err(error),
        }
    }

    pub fn take<T: DeserializeOwned>(&mut self, max_bytes: usize) -> io::Result<Option<T>> {
        let Some((header, rest)) = self.bytes[self.taken..].split_first_chunk() else { return Ok(None) };
        let Some(body) = rest.get(..codec::frame_length(*header, max_bytes)?) else { return Ok(None) };
        let value = codec::decode(body)?;
        self.taken += header.len() + body.len();
        Ok(Some(value))
    }
}

pub struct Link {
    pub socket: Watched,
    pub inbox: Inbox,
    outbox: VecDeque<u8>,
}

impl Link {
    pub fn new(socket: Watched) -> Self {
        Self { socket, inbox: Inbox::default(), outbox: VecDeque::new() }
    }

    pub fn fill(&mut self) -> io::Result<bool> {
        self.inbox.fill(&self.socket.file)
    }

    /// Only queues, so that one write can carry many frames.
    pub fn send(&mut self, value: &impl Serialize) {
        self.outbox.extend(&codec::frame(value));
    }

    pub fn flush(&mut self) -> io::Result<()> {
        sys::write_from(&self.socket.file, &mut self.outbox)?;
        if self.outbox.len() > MAX_UNSENT_BYTES {
            return Err(io::Error::other("the peer stopped reading"));
        } else if !self.outbox.is_empty() {
            return self.socket.want(READ | WRITE);
        }
        self.outbox.shrink_to(KEPT_BUFFER_BYTES);
        self.socket.want(READ)
    }

    /// Sends a last frame if the socket has room, and closes it.
    pub fn close_with(mut self, value: &impl Serialize) {
        self.send(value);
        let _ = self.flush();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::protocol::Command;

    proptest! {
        #[test]
        fn frames_survive_any_split(values: Vec<String>, step in 1..40usize) {
            let bytes: Vec<u8> = values.iter().flat_map(codec::frame).collect();
            let (mut inbox, mut seen) = (Inbox::default(), Vec::new());
            for piece in bytes.chunks(step) {
                inbox.bytes.extend(piece);
                while let Some(value) = inbox.take::<String>(1024).unwrap() {
                    seen.push(value);
                }
            }
            prop_assert_eq!(seen, values);
        }

        #[test]
        fn a_whole_frame_of_garbage_is_never_waited_on(body: Vec<u8>) {
            let bytes = [&(body.len() as u32 + 1).to_le_bytes()[..], &[codec::FORMAT], &body].concat();
            let taken = Inbox { bytes, taken: 0 }.take::<Command>(1024);
            prop_assert!(!matches!(taken, Ok(None)));
        }
    }
}
