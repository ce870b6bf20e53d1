//! The attempts that lately ended here, so that their output can be found before their records have spread.

use std::time::Duration;

use peerq_gossip::{WallTime, codec};
use peerq_model::{EndedAttempt, JobKey};
use rusqlite::{Params, params};

use super::{Store, checksum::seal};

const RETENTION: Duration = Duration::from_secs(7 * 86_400);

impl Store {
    /// Part of the caller's transaction.
    pub(super) fn write_attempts(&self, attempts: &[EndedAttempt]) -> rusqlite::Result<()> {
        for attempt in attempts.iter().filter(|it| !it.outcome.cause.nothing_ran() && !it.is_placeholder) {
            let (ledger, ended) = (attempt.job.ledger.0.cast_signed(), attempt.ended.0.cast_signed());
            let (task, value) = (attempt.task.unwrap_or(0), seal(&[], &codec::encode(attempt)));
            let mut put = self.connection.prepare_cached("REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?)")?;
            put.execute(params![ledger, attempt.job.index, task, attempt.attempt, ended, value])?;
        }
        Ok(())
    }

    /// The last attempt of a task that ran on this node.
    pub fn last_attempt(&self, job: JobKey, task: Option<u32>) -> Option<EndedAttempt> {
        let query =
            "SELECT value FROM attempts WHERE ledger = ? AND job = ? AND task = ? ORDER BY attempt DESC LIMIT 1";
        self.find_attempt(query, params![job.ledger.0.cast_signed(), job.index, task.unwrap_or(0)])
    }

    pub fn attempt(&self, job: JobKey, task: Option<u32>, number: u32) -> Option<EndedAttempt> {
        let query = "SELECT value FROM attempts WHERE ledger = ? AND job = ? AND task = ? AND attempt = ?";
        self.find_attempt(query, params![job.ledger.0.cast_signed(), job.index, task.unwrap_or(0), number])
    }

    pub fn prune_attempts(&self, now: WallTime) -> rusqlite::Result<usize> {
        let oldest = now.0.saturating_sub(RETENTION.as_millis() as u64);
        self.connection.execute("DELETE FROM attempts WHERE ended < ?", [oldest.cast_signed()])
    }

    fn find_attempt(&self, query: &str, key: impl Params) -> Option<EndedAttempt> {
        let sealed: Vec<u8> = self.connection.prepare_cached(query).ok()?.query_row(key, |row| row.get(0)).ok()?;
        self.decoded(&sealed)
    }
}
