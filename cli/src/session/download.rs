//! Reads what a job's node sends back.

use std::{
    io::{self, BufRead, BufReader, Cursor, Read},
    os::unix::net::UnixStream,
};

use peerq_gossip::codec;
use peerq_model::Error;
use peerq_supervisor::protocol::{FromFile, MAX_STREAM_FRAME_BYTES};

use crate::output::TransferBar;

/// The bytes that a job's node sends in frames. The last frame marks their end, so that a break is never taken for it.
pub struct Download {
    stream: BufReader<UnixStream>,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
    bar: Option<TransferBar>,
}

impl Download {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), chunk: Cursor::default(), has_ended: false, bar: None }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() && !self.has_ended {
            let remedy = "again, once `peerq nodes` shows the node as up";
            let broken = |_| io::Error::other(Error::unavailable("the connection broke").remedy(remedy));
            match codec::read_frame(&mut self.stream, MAX_STREAM_FRAME_BYTES).map_err(broken)? {
                FromFile::Size(total) => self.bar = Some(TransferBar::new("fetching", total)),
                FromFile::Data(bytes) => {
                    self.bar.iter_mut().for_each(|bar| bar.advance(bytes.len() as u64));
                    self.chunk = Cursor::new(bytes.into_vec());
                }
                FromFile::End => self.has_ended = true,
                FromFile::Failed(cause) => return Err(io::Error::other(cause)),
            }
        }
        self.chunk.read(buffer)
    }
}
