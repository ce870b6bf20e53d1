//! The store's tables of history: an entry for each attempt that ran here, and the samples of the latest ones.
//!
//! No promise rests on them, so a row that cannot be read is skipped. They are made by the first write to them, which
//! lets a store from before them open on a full disk.

use peerq_api::history::{Cursor, Entry};
use peerq_gossip::{WallTime, codec};
use peerq_model::{ClaimId, JobKey};
use rusqlite::{Params, params};
use serde::de::DeserializeOwned;

use super::{Additions, Store, checksum::seal};

const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS history (
        ended INTEGER, claim INTEGER, ledger INTEGER NOT NULL, job INTEGER NOT NULL, task INTEGER NOT NULL,
        value BLOB NOT NULL, PRIMARY KEY (ended, claim)
    ) WITHOUT ROWID;
    CREATE INDEX IF NOT EXISTS history_by_job ON history (ledger, job, task);
    CREATE TABLE IF NOT EXISTS traces (claim INTEGER PRIMARY KEY, saved INTEGER NOT NULL, value BLOB NOT NULL);
    CREATE INDEX IF NOT EXISTS traces_by_age ON traces (saved);";

/// An entry's place among those of its job: its task, and then its cursor.
pub type JobCursor = (u32, Cursor);
/// The rows that can be read, and the cursor from which to go on if there may be more.
type Slice<C> = rusqlite::Result<(Vec<Entry>, Option<C>)>;

impl Store {
    /// Part of the caller's transaction.
    pub(super) fn write_history(&self, Additions { entries, traces }: &Additions) -> rusqlite::Result<()> {
        if entries.is_empty() && traces.is_empty() {
            return Ok(());
        }
        if !self.has_history() {
            self.connection.execute_batch(TABLES)?;
        }
        let mut put = self.connection.prepare_cached("REPLACE INTO history VALUES (?, ?, ?, ?, ?, ?)")?;
        for entry in entries {
            let (job, value) = (entry.job, seal(&[], &codec::encode(entry)));
            let (ended, claim) = (signed(entry.ended.0), signed(entry.serial));
            put.execute(params![ended, claim, job.ledger.0.cast_signed(), job.index, entry.task.unwrap_or(0), value])?;
        }
        for (claim, saved, trace) in traces {
            let mut put = self.connection.prepare_cached("REPLACE INTO traces VALUES (?, ?, ?)")?;
            put.execute(params![signed(claim.0), signed(saved.0), seal(&[], trace)])?;
        }
        Ok(())
    }

    /// Looks at up to `count` rows, the latest first.
    pub fn entries_before(&self, before: Cursor, since: WallTime, count: usize) -> Slice<Cursor> {
        let query = "SELECT value, task, ended, claim FROM history WHERE (ended, claim) < (?, ?) AND ended >= ?
                     ORDER BY ended DESC, claim DESC LIMIT ?";
        let (entries, last) =
            self.entries(query, params![signed(before.0.0), signed(before.1), signed(since.0), count], count)?;
        Ok((entries, last.map(|(_, cursor)| cursor)))
    }

    /// As [`Self::entries_before`], for one job's tasks from `least_task` up.
    pub fn entries_of(&self, job: JobKey, least_task: u32, before: JobCursor, count: usize) -> Slice<JobCursor> {
        let query = "SELECT value, task, ended, claim FROM history INDEXED BY history_by_job
                     WHERE ledger = ? AND job = ? AND task >= ? AND (task, ended, claim) < (?, ?, ?)
                     ORDER BY task DESC, ended DESC, claim DESC LIMIT ?";
        let (ledger, (task, (ended, claim))) = (job.ledger.0.cast_signed(), before);
        self.entries(query, params![ledger, job.index, least_task, task, signed(ended.0), signed(claim), count], count)
    }

    pub fn trace<T: DeserializeOwned>(&self, claim: ClaimId) -> Option<T> {
        let mut query = self.connection.prepare_cached("SELECT value FROM traces WHERE claim = ?").ok()?;
        self.decoded(query.query_row([signed(claim.0)], |row| row.get(0)).ok()?)
    }

    /// Removes up to `count` entries, with their attempts, and as many traces. Returns whether more may be due.
    pub fn prune_history(&self, oldest: WallTime, max_traces: usize, count: usize) -> rusqlite::Result<bool> {
        if !self.has_history() {
            return Ok(false);
        }
        let attempts = "DELETE FROM attempts WHERE +ended < ?1 AND (ledger, job, task) IN
                        (SELECT ledger, job, task FROM history WHERE ended < ?1 ORDER BY ended, claim LIMIT ?2)";
        self.connection.execute(attempts, params![signed(oldest.0), count])?;
        let entries = "DELETE FROM history WHERE (ended, claim) IN
                       (SELECT ended, claim FROM history WHERE ended < ? ORDER BY ended, claim LIMIT ?)";
        let traces = "DELETE FROM traces WHERE claim IN (SELECT claim FROM traces WHERE saved < max(?,
                      coalesce((SELECT saved FROM traces ORDER BY saved DESC LIMIT 1 OFFSET ?), 0)) LIMIT ?)";
        let entries = self.connection.execute(entries, params![signed(oldest.0), count])?;
        let traces = self.connection.execute(traces, params![signed(oldest.0), max_traces - 1, count])?;
        Ok(entries.max(traces) == count)
    }

    fn has_history(&self) -> bool {
        // The last thing that `TABLES` makes.
        let query = self.connection.prepare_cached("SELECT 1 FROM sqlite_schema WHERE name = 'traces_by_age'");
        query.and_then(|mut query| query.exists([])).unwrap_or(true)
    }

    fn entries(&self, query: &str, values: impl Params, count: usize) -> Slice<JobCursor> {
        if !self.has_history() {
            return Ok((Vec::new(), None));
        }
        let mut query = self.connection.prepare_cached(query)?;
        let rows =
            query.query_map(values, |row| Ok((row.get(0)?, (row.get(1)?, (WallTime(row.get(2)?), row.get(3)?)))))?;
        let rows: Vec<(Vec<u8>, JobCursor)> = rows.collect::<rusqlite::Result<_>>()?;
        let last = rows.last().map(|(_, cursor)| *cursor).filter(|_| rows.len() == count);
        Ok((rows.into_iter().filter_map(|(sealed, _)| self.decoded(sealed)).collect(), last))
    }

    fn decoded<T: DeserializeOwned>(&self, sealed: Vec<u8>) -> Option<T> {
        codec::decode(&self.unseal(&[], sealed).ok()?).ok()
    }
}

/// SQLite's integers are signed, and these must keep their order.
fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
