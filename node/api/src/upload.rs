//! How the files of `--send` reach the node, on the connection that an [`Upload`](crate::request::Upload) hands over.
//!
//! The client offers a batch of pieces by their hashes. The node answers with a `Result<Vec<bool>>` that says which it
//! lacks, and the client sends the bytes of those, in order and without frames. Together the offers list the bundle's
//! pieces. [`UploadStep::Finish`] is answered with a `Result<Bundle>`.

use std::{io::Write, mem, os::unix::net::UnixStream, time::Duration};

use peerq_gossip::codec::{self, MAX_FRAME_BYTES};
use peerq_model::{BlobRef, Bundle, Result};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::ClientError;

pub const MAX_PIECE_BYTES: usize = 4 << 20;
/// Their list then fits in one blob.
pub const MAX_PIECES: usize = 100_000;
pub const MAX_OFFERED_PIECES: usize = 1024;
/// The client holds this much while it waits to hear what the node lacks.
const BATCH_BYTES: usize = 16 << 20;
/// Either side gives up after this long without a byte. A guest's link may take most of it to recover.
pub const SILENCE_LIMIT: Duration = Duration::from_secs(120);

#[derive(Debug, Serialize, Deserialize)]
pub enum UploadStep {
    Offer(Vec<BlobRef>),
    Finish,
}

pub struct Uploader {
    stream: UnixStream,
    batch: Vec<Vec<u8>>,
    batch_bytes: usize,
    sent_bytes: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Uploaded {
    pub bundle: Bundle,
    /// The size of the pieces that the node lacked.
    pub sent_bytes: u64,
}

impl Uploader {
    pub fn new(stream: UnixStream) -> Self {
        drop(stream.set_read_timeout(Some(SILENCE_LIMIT)));
        drop(stream.set_write_timeout(Some(SILENCE_LIMIT)));
        Self { stream, batch: Vec::new(), batch_bytes: 0, sent_bytes: 0 }
    }

    /// Adds the bundle's next piece.
    pub fn add(&mut self, piece: Vec<u8>) -> Result<(), ClientError> {
        self.batch_bytes += piece.len();
        self.batch.push(piece);
        if self.batch_bytes >= BATCH_BYTES || self.batch.len() >= MAX_OFFERED_PIECES { self.flush() } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<Uploaded, ClientError> {
        self.flush()?;
        Ok(Uploaded { bundle: self.ask(&UploadStep::Finish)?, sent_bytes: self.sent_bytes })
    }

    fn flush(&mut self) -> Result<(), ClientError> {
        let batch = mem::take(&mut self.batch);
        self.batch_bytes = 0;
        let lacks: Vec<bool> = self.ask(&UploadStep::Offer(batch.iter().map(|piece| BlobRef::of(piece)).collect()))?;
        for (piece, _) in batch.iter().zip(lacks).filter(|(_, is_lacked)| *is_lacked) {
            if self.stream.write_all(piece).is_err() {
                return self.receive::<()>().and(Err(ClientError::Interrupted));
            }
            self.sent_bytes += piece.len() as u64;
        }
        Ok(())
    }

    fn ask<T: DeserializeOwned>(&mut self, step: &UploadStep) -> Result<T, ClientError> {
        // A node that refuses may close before it has read everything. Its answer then says why.
        drop(codec::write_frame(&mut self.stream, step));
        self.receive()
    }

    fn receive<T: DeserializeOwned>(&mut self) -> Result<T, ClientError> {
        match codec::read_frame::<Result<T>>(&mut self.stream, MAX_FRAME_BYTES) {
            Ok(answer) => answer.map_err(ClientError::Refused),
            Err(error) => Err(match error.kind() {
                std::io::ErrorKind::InvalidData => ClientError::Garbled(error),
                std::io::ErrorKind::WouldBlock => ClientError::Stalled(SILENCE_LIMIT),
                _ => ClientError::Interrupted,
            }),
        }
    }
}
