//! A backup's layout: a line that names it, and then numbered parts, each behind its length and with a checksum.
//!
//! No part has a path in it, so a backup cannot say where anything is written.

use std::io::{self, Read, Write};

use peerq_gossip::{
    WallTime,
    codec::{self, DecodeError, MAX_FRAME_BYTES},
};
use peerq_model::{Error, ErrorKind, RecordBatch, Result};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{
    payloads::BlobKind,
    store::checksum::{seal, unsealed},
};

pub const MAGIC: &[u8] = b"peerq backup\n";

#[derive(Serialize, Deserialize)]
pub enum Part {
    /// The next bytes of `store.db`.
    Store(ByteBuf),
    /// A blob of this user's.
    Blob(u32, BlobKind, ByteBuf),
    /// With the command lines and scripts that they name, each with its user.
    Records(RecordBatch, Vec<(u32, ByteBuf)>),
    End(BackupContents),
    /// Takes the place of the end, where the node could not go on.
    Failed(Error),
}

/// What a backup holds, and what it lacks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct BackupContents {
    pub node: String,
    pub taken: WallTime,
    /// Those that it holds with their payloads.
    pub unfinished_jobs: u64,
    pub job_records: u64,
    pub attempt_records: u64,
    pub audit_records: u64,
    /// What no backup of this node could have held at the time.
    pub remarks: Vec<String>,
    /// What it should hold and does not.
    pub gaps: Vec<Error>,
}

/// The checksum covers the part's number, so a part that is missing or out of place is noticed too.
pub fn frame(number: u64, part: &Part) -> Vec<u8> {
    let sealed = seal(&number.to_be_bytes(), &codec::encode(part));
    [&u32::try_from(sealed.len()).unwrap_or(u32::MAX).to_le_bytes()[..], &sealed].concat()
}

pub struct Reader<R> {
    source: R,
    count: u64,
    /// The bytes of what was read last.
    raw: Vec<u8>,
}

impl<R: Read> Reader<R> {
    pub fn new(source: R) -> Result<Self> {
        let mut reader = Self { source, count: 0, raw: Vec::new() };
        if !reader.fill(MAGIC.len())? || reader.raw != MAGIC {
            return Err(Error::invalid("it is not a backup of Peerq's")
                .remedy("a file that `peerq backup` wrote, uncompressed and decrypted"));
        }
        Ok(reader)
    }

    /// It never gives [`Part::Failed`], and gives [`Part::End`] only where nothing follows.
    pub fn next_part(&mut self) -> Result<Part> {
        let unusable = |cause: &str| Error::invalid(cause).remedy("another copy of it, or another backup");
        let (cut_short, damaged) = (|| unusable("the backup is cut short"), || unusable("the backup is damaged"));
        self.raw.clear();
        self.fill(size_of::<u32>())?;
        let header = *self.raw.first_chunk().ok_or_else(cut_short)?;
        if !self.fill(codec::frame_length(header, MAX_FRAME_BYTES).map_err(|_| damaged())?)? {
            return Err(cut_short());
        }
        let encoded = unsealed(&self.count.to_be_bytes(), &self.raw[header.len()..]).ok_or_else(damaged)?;
        self.count += 1;
        match codec::decode_whole(encoded) {
            Ok(Part::Failed(error)) => Err(error),
            Ok(Part::End(_)) if self.fill(1)? => Err(unusable("the backup is damaged: other data follows its end")),
            Ok(part) => Ok(part),
            Err(DecodeError::Newer) => Err(Error::new(ErrorKind::Unsupported, "the backup is from a newer release")
                .remedy("the `peerq` of the release that wrote it")),
            Err(_) => Err(damaged()),
        }
    }

    /// Returns whether there were that many more bytes.
    fn fill(&mut self, length: usize) -> Result<bool> {
        let read = self.source.by_ref().take(length as u64).read_to_end(&mut self.raw);
        Ok(read.map_err(|error| Error::failed(format!("cannot read the backup: {error}")))? == length)
    }
}

pub fn is_backup(source: impl Read) -> bool {
    Reader::new(source).is_ok()
}

/// Checks each part on its way, so whatever this has copied to its end can be restored.
pub fn copy_backup(source: impl Read, sink: &mut impl Write) -> Result<BackupContents> {
    let unwritable = |error: io::Error| {
        Error::failed(format!("cannot write the backup: {error}")).remedy("a place with more room, that you may write")
    };
    let mut reader = Reader::new(source)?;
    sink.write_all(MAGIC).map_err(unwritable)?;
    loop {
        let part = reader.next_part()?;
        sink.write_all(&reader.raw).map_err(unwritable)?;
        if let Part::End(contents) = part {
            return sink.flush().map(|()| contents).map_err(unwritable);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frames() -> Vec<Vec<u8>> {
        let parts = [
            Part::Store(b"pages".to_vec().into()),
            Part::Blob(1000, BlobKind::Command, b"a script".to_vec().into()),
            Part::End(BackupContents { node: "a".into(), ..BackupContents::default() }),
        ];
        [MAGIC.to_vec()].into_iter().chain((0..).zip(&parts).map(|(number, part)| frame(number, part))).collect()
    }

    fn is_accepted(bytes: &[u8]) -> bool {
        let mut copy = Vec::new();
        copy_backup(bytes, &mut copy).inspect(|_| assert_eq!(copy, bytes)).is_ok()
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_noticed() {
        let whole = frames().concat();
        assert!(is_accepted(&whole));
        for bit in 0..whole.len() * 8 {
            let mut flipped = whole.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(!is_accepted(&flipped) && !is_accepted(&whole[..bit / 8]), "{bit}");
        }
    }

    #[test]
    fn a_part_that_is_missing_repeated_or_out_of_place_is_noticed() {
        let frames = frames();
        for order in [&[0, 1, 3][..], &[0, 1, 1, 2, 3], &[0, 2, 1, 3], &[0, 1, 2, 3, 3]] {
            assert!(!is_accepted(&Vec::from_iter(order.iter().flat_map(|&at| frames[at].clone()))), "{order:?}");
        }
    }
}
