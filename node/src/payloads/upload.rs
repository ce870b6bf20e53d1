//! Takes the files of `--send` from a client, as [`peerq_api::upload`] describes.

use std::{collections::BTreeSet, io};

use futures::{StreamExt, TryStreamExt, stream};
use peerq_api::upload::{MAX_OFFERED_PIECES, MAX_PIECES, SILENCE_LIMIT, UploadStep};
use peerq_gossip::codec;
use peerq_model::{BlobRef, Bundle, Error, Manifest, Result, limits};
use peerq_net::{read_frame, write_frame};
use peerq_supervisor::pieces::MAX_PIECE_BYTES;
use tokio::{io::AsyncReadExt, net::UnixStream, time::timeout};

use super::{BlobKey, BlobKind, Payloads, fetcher::manifest_key, links::verified, store::SMALL_BYTES, sweep::Reason};

/// Of one user's. While some are being synced, the next is read.
pub const PIECES_IN_MEMORY: usize = 4;
/// Of one user's. The list of one upload's pieces can take 10 MB.
pub const MAX_UPLOADS: usize = 32;

impl Payloads {
    pub async fn take_upload(&self, uid: u32, mut stream: UnixStream) {
        let uploaded = self.receive_bundle(uid, &mut stream).await;
        drop(timeout(SILENCE_LIMIT, write_frame(&mut stream, &uploaded)).await);
    }

    async fn receive_bundle(&self, uid: u32, stream: &mut UnixStream) -> Result<Bundle> {
        if self.uploads.count(uid) >= MAX_UPLOADS {
            let cause = format!("you are already sending the files of {MAX_UPLOADS} jobs to this node");
            return Err(Error::failed(cause).remedy("again once one has been submitted, or use an array"));
        }
        let _turn = self.uploads.take(uid).await;
        let (mut pieces, mut bytes, mut pin) = (Vec::new(), 0, self.store.pin([]));
        while let UploadStep::Offer(offered) = patiently(read_frame(stream, SMALL_BYTES)).await? {
            bytes += offered.iter().map(|piece| u64::from(piece.bytes)).sum::<u64>();
            if offered.len() > MAX_OFFERED_PIECES || offered.iter().any(|it| it.bytes as usize > MAX_PIECE_BYTES) {
                return Err(
                    Error::invalid("the pieces of the files are too large").remedy("the `peerq` of this release")
                );
            } else if pieces.len() + offered.len() > MAX_PIECES || bytes > limits::BUNDLE_STORED_BYTES {
                return Err(Error::invalid("the files to send are over the limit of 10 GiB").remedy("send less"));
            }
            let keys = Vec::from_iter(offered.iter().map(|&blob| BlobKey { uid, kind: BlobKind::Piece, blob }));
            keys.iter().for_each(|&key| pin.add(key));
            self.receive_pieces(uid, keys, stream).await?;
            pieces.extend(offered);
        }
        let manifest = codec::encode(&Manifest { pieces });
        let bundle = Bundle { manifest: BlobRef::of(&manifest), bytes };
        let key = manifest_key(uid, bundle);
        pin.add(key);
        self.store.save(key, manifest.into(), Reason::NewJob).await?;
        self.store.promise(&[key]);
        Ok(bundle)
    }

    async fn receive_pieces(&self, uid: u32, keys: Vec<BlobKey>, stream: &mut UnixStream) -> Result<()> {
        let checked = stream::iter(&keys).map(|&key| self.store.confirm(key)).buffered(PIECES_IN_MEMORY);
        let (has, mut seen) = (checked.collect::<Vec<bool>>().await, BTreeSet::new());
        let lacks = Vec::from_iter(keys.iter().zip(has).map(|(key, has)| !has && seen.insert(*key)));
        let missing = Vec::from_iter(keys.into_iter().zip(&lacks).filter_map(|(key, lacks)| lacks.then_some(key)));
        // A refusal comes before the bytes do.
        drop(self.store.reserve(&missing, Reason::NewJob).await?);
        patiently(write_frame(stream, &Result::<_>::Ok(lacks))).await?;

        let read = stream::try_unfold((missing.into_iter(), stream), async |(mut missing, stream)| {
            let Some(key) = missing.next() else { return Ok(None) };
            let (turn, mut bytes) = (self.uploading.take(uid).await, vec![0; key.bytes()]);
            patiently(stream.read_exact(&mut bytes)).await?;
            Ok(Some(((key, bytes, turn), (missing, stream))))
        });
        let saving = read.try_for_each_concurrent(PIECES_IN_MEMORY, async |(key, bytes, _turn)| {
            let mismatch =
                || Error::invalid("a piece of the files does not match its hash").remedy("the same command again");
            self.store.save(key, verified(key, bytes).await.ok_or_else(mismatch)?, Reason::NewJob).await
        });
        saving.await
    }
}

async fn patiently<T>(step: impl Future<Output = io::Result<T>>) -> Result<T> {
    let done = timeout(SILENCE_LIMIT, step).await.unwrap_or_else(|late| Err(late.into()));
    done.map_err(|error| Error::failed(format!("the upload broke off: {error}")).remedy("the same command again"))
}
