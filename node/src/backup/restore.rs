//! Makes a state folder from a backup. It is built aside, and its store is moved into place last.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, File},
    io::{self, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail};
use peerq_api::STORE_NAME;
use peerq_gossip::{Member, WallTime};
use peerq_model::Error;
use peerq_placement::HighWater;

use super::{
    fence,
    file::{BackupContents, Part, Reader},
};
use crate::{
    cluster::{Identity, StoreLocation},
    core::clock,
    history::ArchiveFile,
    payloads::BlobFiles,
    store::Store,
    system::{LOCK_NAME, StateDir},
};

const DRAFT_NAME: &str = "restoring";

/// How many submits came after the backup is unknown. This many are skipped, and more for each second of its age, so
/// that a second restore of one file also passes the ids of the first.
const SKIPPED_SUBMITS: u64 = 1_000_000;
const SKIPPED_SUBMITS_PER_SECOND: u64 = 10;
const SKIPPED_STARTS: u32 = 10_000;

pub struct Restored {
    pub contents: BackupContents,
    /// The names of the nodes that must be forgotten before the restored one goes on.
    pub former_peers: Vec<String>,
}

/// If it fails, the folder is as it was.
pub fn restore(source: impl Read, dir: &Path) -> Result<Restored> {
    let reader = Reader::new(source)?;
    check_empty(dir)?;
    let is_new = !dir.exists();
    let locked = StateDir::lock(dir, nix::unistd::geteuid().is_root())?;
    // A node may have come and gone since the first look.
    check_empty(&locked.path)?;
    let draft = locked.path.join(DRAFT_NAME);
    drop(fs::remove_dir_all(&draft));
    let restored = build(reader, &draft).and_then(|restored| {
        move_up(&draft, &locked.path).with_context(|| format!("cannot fill {}", dir.display()))?;
        Ok(restored)
    });
    drop(fs::remove_dir_all(&draft));
    if restored.is_err() {
        drop(fs::remove_file(locked.path.join(LOCK_NAME)));
        if is_new {
            drop(fs::remove_dir(&locked.path));
        }
    }
    restored
}

/// What an interrupted restore left does not count, nor what a new file system comes with.
fn check_empty(dir: &Path) -> Result<()> {
    let mut names = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
    if names.any(|name| [LOCK_NAME, DRAFT_NAME, "lost+found"].iter().all(|allowed| name != *allowed)) {
        let dir = dir.display();
        bail!(
            Error::invalid(format!("the state folder {dir} is not empty, and a restore overwrites nothing"))
                .remedy(format!("stop its node and `mv {dir} {dir}.old`, or set PEERQ_DIR to another folder"))
        );
    }
    Ok(())
}

fn build(reader: Reader<impl Read>, draft: &Path) -> Result<Restored> {
    DirBuilder::new().mode(0o700).create(draft).map_err(unwritable)?;
    let contents = unpack(reader, draft)?;
    let former_peers = prepare_store(draft, contents.taken)?;
    // The node takes this for the last time that its jobs are known to have run.
    let taken = UNIX_EPOCH + Duration::from_millis(contents.taken.0);
    File::open(draft.join(STORE_NAME)).and_then(|store| store.set_modified(taken)).map_err(unwritable)?;
    Ok(Restored { contents, former_peers })
}

fn unpack(mut reader: Reader<impl Read>, draft: &Path) -> Result<BackupContents> {
    let store = File::options().write(true).create_new(true).mode(0o600).open(draft.join(STORE_NAME));
    let (mut store, mut archive) = (store.map_err(unwritable)?, ArchiveFile::open(draft)?);
    let blobs = BlobFiles::new(draft);
    loop {
        match reader.next_part()? {
            Part::Store(bytes) => store.write_all(&bytes).map_err(unwritable)?,
            Part::Blob(uid, kind, bytes) => _ = blobs.import(uid, kind, &bytes, WallTime(0)).map_err(unwritable)?,
            Part::Records(batch, commands) => {
                let commands = Vec::from_iter(commands.into_iter().map(|(uid, bytes)| (uid, bytes.into_vec())));
                archive.add_records(&batch, &commands)?;
            }
            Part::Failed(error) => bail!(error),
            Part::End(contents) => {
                store.sync_all().and_then(|()| blobs.sync()).map_err(unwritable)?;
                return Ok(contents);
            }
        }
    }
}

/// Makes the copy the node's one true store, and takes it past whatever the node may have done after the backup.
fn prepare_store(draft: &Path, taken: WallTime) -> Result<Vec<String>> {
    let store = Store::open(draft)?.filter(Store::is_current);
    let store = store.ok_or_else(|| Error::invalid("the backup has no store").remedy("another backup"))?;
    let identity = Identity { store_location: StoreLocation::of(&store.path), ..Identity::load(&store)? };
    let peer = identity.recover_peer(&store, &identity.locate(draft))?;
    let (me, members) = (peer.gossip().me().id(), peer.gossip().members());
    let others = || members.ever().filter(|member| member.id() != me && !members.is_gone(member.id()));
    let ids: BTreeSet<_> = others().map(Member::id).collect();
    let names: BTreeSet<_> = others().map(|member| member.profile.name.clone()).collect();

    let (kept, age) = (peer.high_water(), clock::wall().since(taken));
    let skipped = age.as_secs().saturating_mul(SKIPPED_SUBMITS_PER_SECOND).saturating_add(SKIPPED_SUBMITS);
    let high_water = HighWater {
        submits: kept.submits.saturating_add(skipped),
        generation: kept.generation.saturating_add(SKIPPED_STARTS),
        // Any waiting job may have run since, so one that must not run twice is held.
        attempt: kept.attempt.max(1),
        ..kept
    };
    store.commit_with_note(&peer.skip_past(high_water), fence::NOTE, &ids)?;
    identity.save(&store)?;
    Ok(names.into_iter().collect())
}

/// A folder has a node once it has a store. If a move fails, those before it are undone.
fn move_up(draft: &Path, dir: &Path) -> io::Result<()> {
    let mut names = fs::read_dir(draft)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == STORE_NAME);
    let moved = names.iter().try_for_each(|name| {
        fs::rename(draft.join(name), dir.join(name))?;
        File::open(dir)?.sync_all()
    });
    if moved.is_err() {
        names.iter().rev().for_each(|name| drop(fs::rename(dir.join(name), draft.join(name))));
    }
    moved
}

fn unwritable(error: io::Error) -> Error {
    Error::failed(format!("cannot write to the state folder: {error}"))
        .remedy("make room on its disk, or set PEERQ_DIR to another folder")
}
