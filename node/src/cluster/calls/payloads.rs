//! The calls that copy payloads between nodes.

use peerq_gossip::NodeId;
use peerq_model::{BlobRef, JobKey, LedgerId, PayloadRef};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

calls! {
    Payloads(PayloadCall);

    /// Which of a manifest's pieces that node has, one bit each. It is empty if the node lacks the manifest.
    ListPieces { manifest: BlobKey } -> ByteBuf;
    /// Those of a ledger's unfinished jobs whose whole payload that node does not hold.
    FindLacking { ledger: LedgerId, jobs: Vec<u16> } -> Vec<u16>;
    GetPayloadRef { job: JobKey } -> Option<PayloadRef>;

    // These go on as a stream after their reply.
    /// The first `credit` bytes follow the reply. The caller asks for each further part with a `u32`.
    FetchBlob { key: BlobKey, credit: u32 } -> ();
    /// Has that node sync a payload. It fetches what is not attached from `peers`, or else from the caller.
    /// Frames of `Result<HoldStep>` follow.
    HoldPayload { uid: u32, payload: PayloadRef, attached: Vec<(BlobKey, ByteBuf)>, peers: Vec<NodeId> } -> ();
}

/// Names a blob. The owner is part of the name, so a hash gives nobody another user's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BlobKey {
    pub uid: u32,
    pub kind: BlobKind,
    pub blob: BlobRef,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum BlobKind {
    /// A script, or the words of a command line.
    Command,
    Environment,
    Manifest,
    Piece,
}

#[derive(Serialize, Deserialize)]
pub enum HoldStep {
    /// How many bytes of the bundle the node has so far.
    Copied(u64),
    Synced,
}

impl BlobKey {
    /// The blobs that a payload names itself. Its manifest names the rest.
    pub fn named_by(uid: u32, payload: &PayloadRef) -> impl Iterator<Item = Self> + use<> {
        let commands = payload.command_blobs().map(|blob| (BlobKind::Command, blob));
        let manifest = payload.bundle.map(|bundle| (BlobKind::Manifest, bundle.manifest));
        let all: Vec<_> = commands.chain([(BlobKind::Environment, payload.inherited)]).chain(manifest).collect();
        all.into_iter().map(move |(kind, blob)| Self { uid, kind, blob })
    }

    pub fn bytes(self) -> usize {
        self.blob.bytes as usize
    }
}
