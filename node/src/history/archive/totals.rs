//! Usage, summed ahead for the attempts that ended in each day and each hour, so that a year's takes few rows.
//!
//! A sum is only a cache. One that has lost a record, or that fails its checksum, is worked out from what it covers.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use peerq_api::history::{Entry, Filter};
use peerq_gossip::codec;
use peerq_model::Positions;
use rusqlite::{Connection, OptionalExtension, params};

use super::{
    file::Result,
    rows::{Reader, signed},
};
use crate::{
    cluster::calls::history::{List, Micros},
    history::{
        entries,
        hours::{self, ALL_TIME, Totals},
    },
    store::checksum::{seal, unsealed},
};

/// In milliseconds. Each is a multiple of the next.
const WIDTHS: [i64; 2] = [86_400_000, 3_600_000];

/// A width, and the start of a period of that width.
type Period = (i64, i64);

/// What one batch of records adds.
#[derive(Default)]
pub struct NewTotals(BTreeMap<Period, Totals>);

impl NewTotals {
    pub fn add(&mut self, entry: &Entry) {
        for period in periods_of(signed(entry.ended.0)) {
            hours::add(self.0.entry(period).or_default(), hours::of(entry, &ALL_TIME));
        }
    }

    pub fn save(self, connection: &Connection) -> Result<()> {
        for (period, mut totals) in self.0 {
            let mut query = connection.prepare_cached("SELECT value FROM totals WHERE width = ? AND start = ?")?;
            match query.query_row(period, |row| row.get(0)).optional()?.map(|sealed| decode(period, sealed)) {
                Some(None) => write(connection, period, None)?,
                earlier => {
                    hours::add(&mut totals, earlier.flatten().unwrap_or_default());
                    write(connection, period, Some(&totals))?;
                }
            }
        }
        Ok(())
    }
}

/// Entries that ended at these times have been removed.
pub fn invalidate(connection: &Connection, times: impl Iterator<Item = i64>) -> Result<()> {
    BTreeSet::from_iter(times.flat_map(periods_of)).into_iter().try_for_each(|period| write(connection, period, None))
}

/// Works out one sum that is out of date. Returns whether there was one, and the records that it found damaged.
pub fn refresh(connection: &Connection) -> Result<(bool, Positions)> {
    let query = "SELECT width, start FROM totals WHERE value IS NULL ORDER BY width LIMIT 1";
    let stale = connection.query_row(query, [], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
    let (mut reader, mut totals) = (Reader { connection, damaged: Positions::default() }, Totals::new());
    if let Some(period @ (width, start)) = stale {
        let narrower = Vec::from_iter(WIDTHS.into_iter().filter(|&other| other < width));
        reader.sum_ended(start..start.saturating_add(width), &narrower, &mut totals)?;
        if totals.is_empty() {
            connection.execute("DELETE FROM totals WHERE width = ? AND start = ?", period)?;
        } else {
            write(connection, period, Some(&totals))?;
        }
    }
    Ok((stale.is_some(), reader.damaged))
}

impl Reader<'_> {
    /// Sums the attempts that ended in the filter's period, and then corrects for those that cross one of its ends.
    pub fn usage(&mut self, filter: &Filter) -> Result<Totals> {
        let (since, until, mut totals) = (signed(filter.since.0), signed(filter.until.0), Totals::new());
        if since >= until {
            return Ok(totals);
        }
        self.sum_ended(since..until, &WIDTHS, &mut totals)?;
        let (period, longest) = (filter.since..filter.until, signed(self.longest_span(List::Entries)?));
        let reach = |time: i64| time.saturating_add(longest).saturating_add(1);
        self.each_entry(since..reach(since).min(until), since, |entry| {
            hours::subtract(&mut totals, hours::of(&entry, &ALL_TIME));
            hours::add(&mut totals, hours::of(&entry, &period));
        })?;
        self.each_entry(until..reach(until), until, |entry| hours::add(&mut totals, hours::of(&entry, &period)))?;
        totals.retain(|key, sum| *sum != Micros::default() && filter.admits_payer(&key.user, key.account.as_deref()));
        Ok(totals)
    }

    /// Adds the whole of each attempt that ended in `times`, using the sums of these widths where they fit.
    fn sum_ended(&mut self, times: Range<i64>, widths: &[i64], totals: &mut Totals) -> Result<()> {
        let Some((&width, narrower)) = widths.split_first() else {
            return self.each_entry(times, i64::MAX, |entry| hours::add(totals, hours::of(&entry, &ALL_TIME)));
        };
        let query = "SELECT start, value FROM totals WHERE width = ?1 AND start > ?2 - ?1 AND start < ?3";
        let mut query = self.connection.prepare_cached(query)?;
        for row in query.query_map(params![width, times.start, times.end], |row| Ok((row.get(0)?, row.get(1)?)))? {
            let (start, sealed): (i64, _) = row?;
            let whole = start..start.saturating_add(width);
            let inside = whole.start.max(times.start)..whole.end.min(times.end);
            match decode((width, start), sealed).filter(|_| inside == whole) {
                Some(sum) => hours::add(totals, sum),
                None => self.sum_ended(inside, narrower, totals)?,
            }
        }
        Ok(())
    }

    fn each_entry(&mut self, ended: Range<i64>, started_before: i64, mut visit: impl FnMut(Entry)) -> Result<()> {
        let values = params![List::Entries as u8, ended.start, ended.end, started_before];
        self.each("list = ? AND time >= ? AND time < ? AND other < ?", values, |_, record| {
            entries::of_record(record).into_iter().for_each(&mut visit);
        })
    }
}

fn periods_of(time: i64) -> [Period; 2] {
    WIDTHS.map(|width| (width, time.saturating_sub(time.rem_euclid(width))))
}

fn decode(period: Period, sealed: Option<Vec<u8>>) -> Option<Totals> {
    codec::decode(unsealed(&codec::encode(&period), &sealed?)?).ok()
}

fn write(connection: &Connection, period: Period, totals: Option<&Totals>) -> Result<()> {
    let value = totals.map(|totals| seal(&codec::encode(&period), &codec::encode(totals)));
    connection.prepare_cached("REPLACE INTO totals VALUES (?, ?, ?)")?.execute(params![period.0, period.1, value])?;
    Ok(())
}
