//! The columns by which a record is found, and the reading of rows by them.

use peerq_api::history::cursor_of;
use peerq_gossip::WallTime;
use peerq_model::{Position, Positions, Record};
use rusqlite::{Connection, OptionalExtension, Params, params};

use super::file::{ArchiveError, Result, decode};
use crate::{cluster::calls::history::List, history::entries};

pub const LISTS: [List; 3] = [List::Entries, List::Jobs, List::Audit];
pub const NO_TASK: i64 = -1;
/// The index `long` has the spans that are longer than this.
const SHORT_SPAN_MS: u64 = 3_600_000;
const CHECKED_ROWS: usize = 2000;

/// A record's place in one list.
pub struct Row<'a> {
    pub list: List,
    pub time: i64,
    pub serial: i64,
    pub other: i64,
    pub user: &'a str,
    pub job: i64,
    pub task: i64,
}

/// One consistent view of the file.
pub struct Reader<'a> {
    pub connection: &'a Connection,
    /// The records that failed their checksums, and were left out.
    pub damaged: Positions,
}

impl<'a> Row<'a> {
    /// The first says what the record is of. A job that never ran has a second, among the attempts.
    pub fn all_of(position: Position, record: &'a Record) -> Vec<Self> {
        let row = |list, (time, serial): (WallTime, u64), other: WallTime, user, job: u64| {
            let [time, serial, other, job] = [time.0, serial, other.0, job].map(signed);
            Self { list, time, serial, other, user, job, task: NO_TASK }
        };
        match record {
            Record::Attempt(it) => {
                let (label, details) = (&it.label, &it.details);
                let place = (details.ended, entries::serial(it.runner, it.claim));
                let row = row(List::Entries, place, details.started.min(details.ended), &label.user, label.number.0);
                vec![Self { task: details.task.map_or(NO_TASK, Into::into), ..row }]
            }
            Record::Job(job) => {
                let (info, place, ended) = (&job.summary.info, cursor_of(&job.summary), record.time());
                let row = |list, place| row(list, place, ended, &info.user.name, info.number.0);
                let entry = entries::has_never_run(&job.summary).then(|| row(List::Entries, (ended, place.1)));
                [row(List::Jobs, place)].into_iter().chain(entry).collect()
            }
            Record::Audit(audit) => {
                let serial = position.stream.wrapping_add(position.number) & i64::MAX.cast_unsigned();
                vec![row(List::Audit, (audit.time, serial), audit.time, &audit.user.name, 0)]
            }
        }
    }
}

impl Reader<'_> {
    /// Visits the records whose rows meet an SQL condition.
    pub fn each(
        &mut self,
        condition: &str,
        values: impl Params,
        mut visit: impl FnMut(Position, Record),
    ) -> Result<()> {
        let query = format!("SELECT position, value FROM records WHERE {condition}");
        let mut query = self.connection.prepare_cached(&query)?;
        let mut rows = query.query(values)?;
        while let Some(row) = rows.next()? {
            let (position, sealed) = (Position::from_bytes(row.get(0)?), row.get_ref(1)?.as_blob().unwrap_or_default());
            decode(position, sealed, &mut self.damaged).into_iter().for_each(|record| visit(position, record));
        }
        Ok(())
    }

    /// No record in the list spans more milliseconds than this.
    pub fn longest_span(&self, list: List) -> Result<u64> {
        let query = "SELECT abs(time - other) FROM records INDEXED BY long
                     WHERE list = ? AND abs(time - other) > 3600000 ORDER BY abs(time - other) DESC LIMIT 1";
        let longest = self.connection.prepare_cached(query)?.query_row([list as u8], |row| row.get(0));
        Ok(longest.optional()?.unwrap_or(SHORT_SPAN_MS))
    }

    pub fn count_entries(&self, since: WallTime, until: WallTime) -> Result<usize> {
        let query = "SELECT count(*) FROM records WHERE list = ? AND time >= ? AND time < ?";
        let values = params![List::Entries as u8, signed(since.0), signed(until.0)];
        Ok(self.connection.query_row(query, values, |row| row.get(0))?)
    }

    /// Reads the rows that follow this one, so that damage is found in those that nobody asks for. Returns the last.
    pub fn check_after(&mut self, row: i64) -> Result<Option<i64>> {
        let query = "SELECT max(rowid) FROM (SELECT rowid FROM records WHERE rowid > ? ORDER BY rowid LIMIT ?)";
        let last: Option<i64> = self.connection.query_row(query, params![row, CHECKED_ROWS], |row| row.get(0))?;
        self.each("rowid > ? AND rowid <= ?", [Some(row), last], |_, _| {})?;
        Ok(last)
    }

    /// A damaged index could hide a record, which no checksum would show.
    pub fn check_indexes(&self) -> Result<()> {
        let verdict: String = self.connection.query_row("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
        if verdict == "ok" { Ok(()) } else { Err(ArchiveError::Corrupt(verdict.replace('\n', " "))) }
    }
}

/// SQLite's integers are signed, and these must keep their order.
pub fn signed(number: u64) -> i64 {
    number.try_into().unwrap_or(i64::MAX)
}
