//! One page of a list of records. It looks at a bounded number of rows, and says where it stopped.

use std::collections::{BTreeMap, BTreeSet};

use peerq_api::history::{Cursor, Order, PAGE_ENTRIES};
use peerq_gossip::{NodeId, WallTime, codec};
use peerq_model::{AuditRecord, Position, Record};
use rusqlite::{ToSql, params};

use super::{
    file::Result,
    rows::{NO_TASK, Reader, Row, signed},
};
use crate::{
    cluster::calls::history::{List, Listing},
    history::{entries, migrated},
};

const SLICE_ROWS: usize = 512;
const SLICES_PER_PAGE: usize = 40;
const PAGE_BYTES: usize = 1 << 20;
/// Of a migrated array's attempts, so many make up its stand-in record.
const MAX_MIGRATED_ATTEMPTS: usize = 20_000;

/// A row's `time` and `serial`.
type Key = (i64, i64);

/// Rows that one index has together.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Scope<'a> {
    All,
    User(&'a str),
    Task(i64, i64),
    AllTasks(i64),
}

/// Where a row of a list comes from.
enum Source {
    Row(i64),
    Made(Record),
}

impl Reader<'_> {
    pub fn list(&mut self, listing: &Listing) -> Result<(Vec<Record>, Option<Cursor>)> {
        let (scopes, is_rising) = (scopes(listing), listing.order == Order::OldestFirst);
        let (mut found, mut bytes, mut from) = (Vec::new(), 0, listing.from);
        let migrated = self.migrated_jobs(listing)?;
        for _ in 0..SLICES_PER_PAGE {
            let (after, before) = self.bounds(listing, from)?;
            let made = migrated.iter().filter(|(key, _)| after < *key && *key < before);
            let mut slice: BTreeMap<_, _> = made.map(|(key, job)| (*key, Source::Made(job.clone()))).collect();
            for scope in &scopes {
                self.add_keys(listing, scope, (after, before), &mut slice)?;
            }
            let (is_last, mut slice) = (slice.len() < SLICE_ROWS, slice.into_iter());
            while let Some(((time, serial), source)) = if is_rising { slice.next() } else { slice.next_back() } {
                if found.len() >= listing.count.clamp(1, PAGE_ENTRIES) || bytes >= PAGE_BYTES {
                    return Ok((found, from));
                }
                from = Some((WallTime(time.cast_unsigned()), serial.cast_unsigned()));
                let mut record = None;
                match source {
                    Source::Row(row) => self.each("rowid = ?", [row], |_, read| record = Some(read))?,
                    Source::Made(made) => record = Some(made),
                }
                if let Some(record) = record.filter(|record| admits(listing, record))
                    && self.ran_on_named_node(listing, &record)?
                {
                    bytes += codec::encode(&record).len();
                    found.push(record);
                }
            }
            if is_last {
                return Ok((found, None));
            }
        }
        Ok((found, from))
    }

    /// The entry of a multi-node attempt's first node stands for all its nodes.
    fn ran_on_named_node(&mut self, listing: &Listing, record: &Record) -> Result<bool> {
        let is_open = listing.list != List::Entries || listing.filter.nodes.is_empty();
        let (Record::Attempt(attempt), false) = (record, is_open) else { return Ok(is_open) };
        let mut has_run = listing.nodes.contains_key(&attempt.runner);
        if !has_run && attempt.label.node_count > 1 {
            let task = attempt.details.task.map_or(NO_TASK, Into::into);
            let siblings = params![signed(attempt.label.number.0), List::Entries as u8, task];
            self.each("job = ? AND list = ? AND task = ?", siblings, |_, part| {
                has_run |= matches!(part, Record::Attempt(part)
                    if part.details.attempt == attempt.details.attempt && listing.nodes.contains_key(&part.runner));
            })?;
        }
        Ok(has_run)
    }

    /// The keys between which the rest of the list lies.
    fn bounds(&self, Listing { list, filter, order, .. }: &Listing, from: Option<Cursor>) -> Result<(Key, Key)> {
        // A job that ended in the period may have been submitted before it.
        let reach = if *list == List::Jobs { self.longest_span(*list)? } else { 0 };
        let (after, before) = ((signed(filter.since.0.saturating_sub(reach)), -1), (signed(filter.until.0), -1));
        Ok(match (from.map(|(time, serial)| (signed(time.0), signed(serial))), order) {
            (None, _) => (after, before),
            (Some(from), Order::OldestFirst) => (after.max(from), before),
            (Some(from), Order::LatestFirst) => (after, before.min(from)),
        })
    }

    /// Adds a scope's next rows to the slice, which keeps those that come first.
    fn add_keys(
        &self,
        listing: &Listing,
        scope: &Scope,
        (after, before): (Key, Key),
        slice: &mut BTreeMap<Key, Source>,
    ) -> Result<()> {
        let (source, own): (_, &[&dyn ToSql]) = match scope {
            Scope::All => ("by_time WHERE true", &[]),
            Scope::User(user) => ("by_user WHERE user = ?7", &[user]),
            Scope::Task(job, task) => ("by_task WHERE job = ?7 AND task = ?8", &[job, task]),
            Scope::AllTasks(job) => ("by_array WHERE job = ?7 AND task >= 0", &[job]),
        };
        let is_rising = listing.order == Order::OldestFirst;
        let order = if is_rising { "ASC" } else { "DESC" };
        let mut query = self.connection.prepare_cached(&format!(
            "SELECT time, serial, rowid FROM records INDEXED BY {source} AND list = ?1 AND (time, serial) > (?2, ?3)
             AND (time, serial) < (?4, ?5) AND (time >= ?6 OR other >= ?6) ORDER BY time {order}, serial {order}"
        ))?;
        let (list, since) = (listing.list as u8, signed(listing.filter.since.0));
        let mut rows = query.query(&*[params![list, after.0, after.1, before.0, before.1, since], own].concat())?;
        while let Some(row) = rows.next()? {
            let key = (row.get(0)?, row.get(1)?);
            slice.insert(key, Source::Row(row.get(2)?));
            if slice.len() <= SLICE_ROWS {
                continue;
            }
            let last = if is_rising { slice.pop_last() } else { slice.pop_first() };
            if last.is_some_and(|(last, _)| last == key) {
                break;
            }
        }
        Ok(())
    }

    /// Stand-ins for the wanted jobs that have only the attempts which format 1 remembered.
    fn migrated_jobs(&mut self, listing: &Listing) -> Result<Vec<(Key, Record)>> {
        let numbers = listing.filter.jobs.iter().filter(|_| listing.list == List::Jobs);
        let mut jobs = Vec::new();
        for job in BTreeSet::from_iter(numbers.map(|(number, _)| signed(number.0))) {
            let mut recorded = self.connection.prepare_cached("SELECT 1 FROM records WHERE job = ? AND list = ?")?;
            if recorded.exists(params![job, List::Jobs as u8])? {
                continue;
            }
            let mut attempts = Vec::new();
            // The first shows whether the rest are worth reading.
            for count in [1, MAX_MIGRATED_ATTEMPTS] {
                attempts.clear();
                self.each("job = ? AND list = ? LIMIT ?", params![job, List::Entries as u8, count], |at, record| {
                    if let Record::Attempt(attempt) = record {
                        attempts.extend((at.stream == Position::stream_of(attempt.runner)).then_some(*attempt));
                    }
                })?;
                if attempts.is_empty() {
                    break;
                }
            }
            if let Some(record) = migrated::job_record(attempts).map(|job| Record::Job(job.into())) {
                let Row { time, serial, .. } = Row::all_of(Position::from_bytes([0; 16]), &record)[0];
                jobs.push(((time, serial), record));
            }
        }
        Ok(jobs)
    }
}

fn scopes(Listing { list, filter, .. }: &Listing) -> BTreeSet<Scope<'_>> {
    let mut scopes = BTreeSet::new();
    for &(number, task) in filter.jobs.iter().filter(|_| *list != List::Audit) {
        let job = signed(number.0);
        scopes.insert(Scope::Task(job, NO_TASK));
        if *list == List::Entries {
            scopes.insert(task.map_or(Scope::AllTasks(job), |task| Scope::Task(job, task.into())));
        }
    }
    if scopes.is_empty() {
        scopes.extend(filter.users.iter().map(|user| Scope::User(user)));
    }
    if scopes.is_empty() { [Scope::All].into() } else { scopes }
}

fn admits(listing: &Listing, record: &Record) -> bool {
    let (filter, name_of) = (&listing.filter, |node: NodeId| listing.nodes.get(&node).cloned().unwrap_or_default());
    match (listing.list, record) {
        (List::Jobs, Record::Job(job)) => filter.admits_job(&job.summary, job.summary.state(), name_of),
        (List::Audit, Record::Audit(audit)) => admits_audit(listing, audit),
        (List::Entries, _) => entries::of_record(record.clone())
            .is_some_and(|entry| (!entry.is_placeholder || filter.has_placeholders) && filter.admits_entry(&entry)),
        _ => false,
    }
}

fn admits_audit(Listing { filter, viewer, .. }: &Listing, audit: &AuditRecord) -> bool {
    viewer.as_ref().is_none_or(|viewer| audit.user == *viewer || audit.owner.as_ref() == Some(viewer))
        && (filter.jobs.is_empty() || filter.jobs.iter().any(|(number, _)| audit.jobs.contains(number)))
        && filter.admits_name(&audit.action)
        && filter.admits_node(&audit.node)
}
