//! Converts a state folder of format 1. Nothing else knows that format's records.
//!
//! [`begin`] rewrites the store in a transaction that stays open, and [`finish`] commits it once the node has loaded the
//! result, and the payloads and history are in their own files. Until then the file holds the old store, whatever goes
//! wrong, and the next try starts over.

mod archive;
mod decode;
mod history;
mod journal;
mod notes;
mod payload;
mod supervisor;

use std::path::Path;

use anyhow::{Context, Result};
use peerq_gossip::codec;
use peerq_model::EndedAttempt;

use self::decode::convert;
#[cfg(test)]
pub use self::{
    decode::read,
    history::HistoryRow,
    journal::entry,
    payload::{WholePayload, import},
};
use crate::{cluster::Identity, history::Series, payloads::BlobFiles, store::Store, system::supervisor_dirs};

const FAILURE: &str = "cannot convert the store of release 0.1, which was left as it was";

/// Does nothing to a store of the current format.
pub fn begin(store: &Store, dir: &Path) -> Result<()> {
    if store.is_current() {
        return Ok(());
    }
    supervisor_dirs(dir).try_for_each(|dir| supervisor::dismiss(&dir))?;
    rewrite(store, &BlobFiles::new(dir)).context(FAILURE)
}

pub fn finish(store: &mut Store, identity: &Identity, dir: &Path) -> Result<()> {
    if !store.is_current() {
        if identity.guest_of.is_none() {
            let peer = identity.recover_peer(store, &identity.locate(dir))?;
            archive::fill(store, &peer, dir).context(FAILURE)?;
        }
        store.commit_rewrite(notes::is_script)?;
        tracing::info!("converted the store to format {}, which earlier releases cannot open", codec::FORMAT);
    }
    // These two at every start, since a crash may have come between the commit and them.
    if let Err(error) = store.scrub_if_rewritten() {
        tracing::warn!("old environments stay in the store's free space until a later start: {error}");
    }
    supervisor_dirs(dir).try_for_each(|dir| supervisor::convert_notes(&dir))
}

fn rewrite(store: &Store, blobs: &BlobFiles) -> Result<()> {
    store.remove_mark()?;
    let (records, notes) = (journal::convert_all(store, blobs)?, notes::convert_all(store)?);
    blobs.sync().map_err(payload::unwritable)?;
    store.begin_rewrite(&records, &notes, notes::is_script)?;
    store.rewrite_rows("attempts", convert::<EndedAttempt>)?;
    Ok(store.rewrite_rows("traces", convert::<Series>)?)
}
