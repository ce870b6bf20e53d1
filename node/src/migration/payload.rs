//! Format 1 stored each payload whole, wherever it was needed. Here it becomes blobs.
//!
//! The reference depends on the payload alone, so every keeper of a ledger reaches the same one.

use std::{cell::RefCell, io};

use peerq_gossip::{
    WallTime,
    codec::{self, Unknown},
};
use peerq_model::{Bundle, Command, Environment, Error, Inherited, Manifest, Payload, PayloadRef, Result};
use peerq_supervisor::pieces;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_bytes::ByteBuf;

use crate::payloads::{BlobFiles, BlobKind};

#[derive(Serialize, Deserialize)]
pub struct WholePayload {
    pub command: Command,
    pub environment: Environment,
    pub umask: u32,
    pub open_files: u64,
    /// A gzipped tar, or nothing.
    pub bundle: ByteBuf,
}

/// Is read as a whole payload, and written as its reference once it has moved.
pub struct MovingPayload {
    pub whole: WholePayload,
    reference: RefCell<PayloadRef>,
}

impl WholePayload {
    /// As format 1 counted it.
    pub fn size(&self) -> usize {
        let variables = self.environment.variables().map(|(name, value)| name.len() + 1 + value.len());
        let words = self.command.words().iter().map(|word| word.len()).chain(variables);
        let word_bytes: usize = words.map(|length| length + 1 + size_of::<usize>()).sum();
        self.command.script().map_or(0, <[u8]>::len) + word_bytes + self.bundle.len()
    }
}

impl MovingPayload {
    pub fn move_to(&self, blobs: &BlobFiles, uid: u32) -> Result<()> {
        *self.reference.borrow_mut() = import(&self.whole, blobs, uid, WallTime(0))?.0;
        Ok(())
    }
}

impl<'de> Deserialize<'de> for MovingPayload {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Self { whole: WholePayload::deserialize(deserializer)?, reference: RefCell::default() })
    }
}

impl Serialize for MovingPayload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.reference.borrow().serialize(serializer)
    }
}

/// The blobs stay while a ledger's job needs them, and until `kept_until` in any case. Also returns today's form of it.
pub fn import(
    whole: &WholePayload,
    blobs: &BlobFiles,
    uid: u32,
    kept_until: WallTime,
) -> Result<(PayloadRef, Payload)> {
    let WholePayload { command, environment, umask, open_files, bundle } = whole;
    let import_bundle = || {
        // Files that cannot be unpacked must fail their own job at its start, as they would have, and not this node.
        let pieces = pieces::from_gzipped_tar(bundle).unwrap_or_else(|_| vec![b"not a piece of a tar".into()]);
        let pieces = pieces.iter().map(|piece| blobs.import(uid, BlobKind::Piece, piece, kept_until));
        let manifest = Manifest { pieces: pieces.collect::<io::Result<_>>()? };
        let bytes = manifest.pieces.iter().map(|piece| u64::from(piece.bytes)).sum();
        Ok(Bundle { manifest: blobs.import(uid, BlobKind::Manifest, &codec::encode(&manifest), kept_until)?, bytes })
    };
    let (environment, unknown) = (environment.clone(), Unknown::NONE);
    let payload = Payload {
        command: command.clone(),
        inherited: Inherited { environment, umask: *umask, open_files: *open_files, unknown, ..Inherited::default() },
        bundle: (!bundle.is_empty()).then(import_bundle).transpose().map_err(unwritable)?,
        script_path: None,
    };
    Ok((blobs.import_payload(uid, &payload, kept_until).map_err(unwritable)?, payload))
}

pub fn unwritable(error: io::Error) -> Error {
    Error::failed(format!("cannot write jobs' scripts to the state folder: {error}"))
        .remedy("check the disk's free space and the folder's owner")
}
