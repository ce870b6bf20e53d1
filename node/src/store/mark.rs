//! Notices when the store has lost commits that it had synced.
//!
//! SQLite takes a damaged frame of its write-ahead log for the log's end, and drops all that follows without a word. So
//! each commit carries a number, and two things can show that a higher one once existed:
//!
//! - A small file gets the number after each commit. It is not synced then, so it may lag after a power cut. It is never
//!   ahead, so a torn last commit raises no alarm.
//! - The log itself still holds the numbers of the commits after the damage. Each shows that the one before was synced.

use std::{
    cell::Cell,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use peerq_api::STORE_NAME;
use peerq_gossip::codec;
use peerq_placement::HighWater;
use serde::{Deserialize, Serialize};

use super::checksum::{seal, unsealed};

pub const FILE_NAME: &str = "store.db-mark";
pub const NOTE: &str = "commits";
/// A fixed size, so that the note is overwritten in place, and can be found in the log without parsing that.
const VALUE_BYTES: usize = 64;
const SEALED_BYTES: usize = VALUE_BYTES + size_of::<u32>();

/// A secret of the node's. It tells its marks from those of a former store, and from look-alikes in users' scripts.
pub type Tag = [u8; 16];

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
struct Mark {
    commits: u64,
    high_water: HighWater,
}

pub struct Marker {
    tag: Tag,
    /// Absent where the disk has no room for it.
    file: Option<File>,
    mark: Cell<Mark>,
    synced: Cell<Option<HighWater>>,
}

impl Marker {
    /// Goes on from the store's own note. Also returns how many later commits are known to have been synced.
    pub fn open(dir: &Path, tag: Tag, note: Option<&[u8]>) -> (Self, u64) {
        let path = dir.join(FILE_NAME);
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(&path).ok();
        let marker = Self { tag, file, mark: Cell::default(), synced: Cell::default() };
        let own = note.and_then(|sealed| marker.decode(sealed)).unwrap_or_default();
        let filed = fs::read(path).ok().and_then(|sealed| marker.decode(&sealed));
        let log = fs::read(dir.join(format!("{STORE_NAME}-wal"))).unwrap_or_default();
        let logged = log.windows(SEALED_BYTES).filter(|bytes| bytes[0] == tag[0]).filter_map(|it| marker.decode(it));
        let proven = logged.map(|mark| Mark { commits: mark.commits.saturating_sub(1), ..mark });
        let latest = [own].into_iter().chain(proven).chain(filed).max_by_key(|mark| mark.commits).unwrap_or(own);
        // A note has the high water from before its commit, and the file that from after it, so the file wins a tie.
        let high_water = filed.map_or(latest.high_water, |filed| filed.high_water.raised_to(latest.high_water));
        let latest = Mark { high_water, ..latest };
        marker.mark.set(latest);
        (marker, latest.commits - own.commits)
    }

    pub fn high_water(&self) -> HighWater {
        self.mark.get().high_water
    }

    /// The value of the note, for the commit that is being made.
    pub fn next(&self) -> Vec<u8> {
        self.encode(Mark { commits: self.mark.get().commits + 1, ..self.mark.get() })
    }

    pub fn on_commit(&self) {
        self.mark.update(|mark| Mark { commits: mark.commits + 1, ..mark });
        self.write().unwrap_or_else(|error| tracing::debug!("cannot write the store's mark: {error}"));
    }

    /// Syncs only when the bounds change, which is once for a thousand jobs.
    pub fn raise(&self, high_water: HighWater) {
        self.mark.update(|mark| Mark { high_water: mark.high_water.raised_to(high_water), ..mark });
        let bounds = self.mark.get().high_water.bounds();
        let done = if self.synced.get() == Some(bounds) { self.write() } else { self.sync() };
        done.unwrap_or_else(|error| tracing::debug!("cannot write the store's mark: {error}"));
    }

    pub fn sync(&self) -> io::Result<()> {
        self.write()?;
        self.file.iter().try_for_each(File::sync_all)?;
        self.synced.set(Some(self.mark.get().high_water.bounds()));
        Ok(())
    }

    fn write(&self) -> io::Result<()> {
        self.file.iter().try_for_each(|file| file.write_all_at(&self.encode(self.mark.get()), 0))
    }

    fn encode(&self, mark: Mark) -> Vec<u8> {
        let encoded = codec::encode(&mark);
        let mut value = [&self.tag[..], &[encoded.len() as u8], &encoded].concat();
        value.resize(VALUE_BYTES, 0);
        seal(NOTE.as_bytes(), &value)
    }

    fn decode(&self, sealed: &[u8]) -> Option<Mark> {
        let value = unsealed(NOTE.as_bytes(), Some(sealed).filter(|it| it.starts_with(&self.tag))?)?;
        let (&length, rest) = value.get(self.tag.len()..)?.split_first()?;
        codec::decode(rest.get(..length.into())?).ok()
    }
}
