//! The samples of the latest attempts that ran here. They are far larger than records, so they stay on their runner.

use peerq_gossip::WallTime;
use peerq_model::ClaimId;
use rusqlite::params;
use serde::de::DeserializeOwned;

use super::{Store, Trace, checksum::seal};

impl Store {
    /// Part of the caller's transaction.
    pub(super) fn write_traces(&self, traces: &[Trace]) -> rusqlite::Result<()> {
        for (claim, saved, trace) in traces {
            let mut put = self.connection.prepare_cached("REPLACE INTO traces VALUES (?, ?, ?)")?;
            put.execute(params![signed(claim.0), signed(saved.0), seal(&[], trace)])?;
        }
        Ok(())
    }

    pub fn commit_traces(&self, traces: &[Trace]) -> rusqlite::Result<()> {
        self.transaction(|| self.write_traces(traces))
    }

    pub fn trace<T: DeserializeOwned>(&self, claim: ClaimId) -> Option<T> {
        let mut query = self.connection.prepare_cached("SELECT value FROM traces WHERE claim = ?").ok()?;
        self.decoded(&query.query_row([signed(claim.0)], |row| row.get::<_, Vec<u8>>(0)).ok()?)
    }

    /// Removes up to `count` of those that are too old or too many. Returns whether more may be due.
    pub fn prune_traces(&self, oldest: WallTime, max_traces: usize, count: usize) -> rusqlite::Result<bool> {
        let prune = "DELETE FROM traces WHERE claim IN (SELECT claim FROM traces WHERE saved < max(?,
                     coalesce((SELECT saved FROM traces ORDER BY saved DESC LIMIT 1 OFFSET ?), 0)) LIMIT ?)";
        Ok(self.connection.execute(prune, params![signed(oldest.0), max_traces.saturating_sub(1), count])? == count)
    }
}

/// SQLite's integers are signed, and these must keep their order.
fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
