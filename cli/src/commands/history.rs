//! `peerq history` and `peerq usage`

use std::{
    collections::{BTreeMap, BTreeSet},
    process::ExitCode,
};

use anyhow::{Result, bail};
use clap::{Args, ValueEnum};
use itertools::Itertools;
use jiff::{Timestamp, Zoned, civil};
use peerq_api::{
    history::{Filter, Hours, PAGE_ENTRIES},
    request,
    units::parse_duration,
};
use peerq_gossip::WallTime;
use peerq_model::{Error, text::listed};
use serde_json::{Map, Value, json};

use crate::{
    client::Daemon,
    output::{Format, csv, remark, render::history as render},
};

const MAX_ENTRIES: i64 = 1_000_000;

#[derive(Args)]
struct Query {
    /// From this date (2027-01-05), moment (2027-01-05T08:00) or time ago (7d) [default: all that is kept]
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_when(text, false, &Zoned::now()))]
    since: Option<WallTime>,
    /// Up to this time; a date includes the whole day [default: now]
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_when(text, true, &Zoned::now()))]
    until: Option<WallTime>,
    /// Only this user's jobs
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Only this account's jobs
    #[arg(long, short = 'A', value_name = "NAME")]
    account: Option<String>,
    /// Print CSV, for spreadsheets
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Args)]
#[command(after_help = "Examples:
  peerq history --user $USER --since 1d
  peerq history --since 2027-01-01 --until 2027-03-31 --limit 1000000 --csv")]
pub struct History {
    #[command(flatten)]
    query: Query,
    /// Show only the latest N attempts
    #[arg(long, short = 'n', value_name = "N", default_value_t = 50, allow_negative_numbers = true,
          value_parser = clap::value_parser!(u32).range(1..=MAX_ENTRIES))]
    limit: u32,
}

#[derive(Args)]
#[command(after_help = "Examples:
  peerq usage --since 30d
  peerq usage --by account,type --since 2027-01-01 --until 2027-03-31 --csv")]
pub struct Usage {
    #[command(flatten)]
    query: Query,
    /// What to group the totals by
    #[arg(long, value_name = "KEY[,KEY]", value_delimiter = ',', ignore_case = true)]
    #[arg(default_value = "user,account,type")]
    by: Vec<Group>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, ValueEnum)]
enum Group {
    User,
    Account,
    /// The type of GPU
    Type,
}

impl Query {
    fn filter(&self) -> Result<Filter> {
        let (since, until) = (self.since.unwrap_or_default(), self.until.unwrap_or(WallTime(u64::MAX)));
        if since >= until {
            bail!(Error::invalid("--since is not before --until, so the range is empty").remedy("swap them"));
        }
        Ok(Filter { since, until, user: self.user.clone(), account: self.account.clone() })
    }

    /// `whole` puts the rows into the JSON object.
    fn print(
        &self,
        (fields, rows): (&[&str], impl Iterator<Item = Vec<Value>>),
        whole: impl FnOnce(Value) -> Value,
        table: impl FnOnce() -> String,
    ) -> Result<ExitCode> {
        if self.format.json {
            let object = |row: Vec<Value>| fields.iter().map(|field| field.to_string()).zip(row).collect::<Map<_, _>>();
            return self.format.print(&whole(rows.map(object).collect()), |_| String::new());
        }
        let header = fields.join(",") + "\n";
        self.format
            .print(&(), |()| if self.csv { rows.fold(header, |all, row| all + &csv::line(&row)) } else { table() })
    }
}

impl History {
    pub fn run(self) -> Result<ExitCode> {
        let (daemon, filter, limit) = (Daemon::find()?, self.query.filter()?, self.limit as usize);
        let (mut entries, mut missing, mut before) = (Vec::new(), BTreeSet::new(), None);
        // One more than the limit shows whether anything is left out.
        while entries.len() <= limit {
            let count = PAGE_ENTRIES.min(limit + 1 - entries.len());
            let page = daemon.call_cluster(&request::GetHistory { filter: filter.clone(), before, count })?;
            let is_last = page.entries.len() < count;
            before = page.entries.last().map(|(_, entry)| entry.cursor());
            entries.extend(page.entries);
            missing.extend(page.missing);
            if is_last {
                break;
            }
        }
        let is_cut = entries.len() > limit;
        entries.truncate(limit);
        entries.reverse();
        let oldest = entries.first().filter(|_| is_cut).map_or(filter.since, |(_, entry)| entry.ended);
        daemon.warn_of_pruned(oldest, "jobs that ended without running")?;
        let whole = |rows| json!({ "attempts": rows, "missing_nodes": missing, "has_earlier": is_cut });
        let rows = (&render::ENTRY_FIELDS.map(|(name, _)| name)[..], entries.iter().map(render::entry_values));
        let table = || if entries.is_empty() { String::new() } else { render::history(&entries) };
        let status = self.query.print(rows, whole, table)?;
        if is_cut {
            remark(format_args!("these are the latest {limit}; --limit adds earlier ones"));
        } else if entries.is_empty() && !self.query.format.json {
            remark("no job in the history matches; `peerq jobs` lists what has not ended");
        }
        warn_of_missing(missing.iter());
        Ok(status)
    }
}

impl Usage {
    pub fn run(mut self) -> Result<ExitCode> {
        let filter = self.query.filter()?;
        let usage = Daemon::find()?.call_cluster(&request::GetUsage { filter: filter.clone() })?;
        self.by = self.by.into_iter().unique().collect();
        let mut sums: BTreeMap<Vec<Option<String>>, Hours> = BTreeMap::new();
        for (key, hours) in usage.totals {
            let name = |group: &Group| {
                [Some(&key.user), key.account.as_ref(), key.gpu_type.as_ref()][*group as usize].cloned()
            };
            *sums.entry(self.by.iter().map(name).collect()).or_default() += hours;
        }
        let mut sums: Vec<_> = sums.into_iter().collect();
        sums.sort_by(|(_, a), (_, b)| b.gpu_held.total_cmp(&a.gpu_held).then(b.core_held.total_cmp(&a.core_held)));

        let groups: Vec<&str> = self.by.iter().map(|group| ["user", "account", "type"][*group as usize]).collect();
        let rows = sums
            .iter()
            .map(|(names, hours)| names.iter().map(|it| json!(it)).chain(render::hours_values(hours)).collect());
        let (since, until) = (render::utc(filter.since.max(usage.kept_since)), self.query.until.and_then(render::utc));
        let whole = |rows| json!({ "usage": rows, "missing_nodes": usage.missing, "since": since, "until": until });
        let fields = [&groups[..], &render::HOURS_FIELDS].concat();
        let table = || if sums.is_empty() { String::new() } else { render::usage(&groups, &sums) };
        let status = self.query.print((&fields, rows), whole, table)?;
        if self.query.since.is_some_and(|since| since < usage.kept_since) {
            let since = since.unwrap_or_default();
            remark(format_args!("warning: nothing from before {since} is kept; see `peerq set retention`"));
        } else if sums.is_empty() && !self.query.format.json {
            remark("no job in the history matches");
        }
        warn_of_missing(usage.missing.iter());
        Ok(status)
    }
}

fn warn_of_missing<'a>(nodes: impl Iterator<Item = &'a String>) {
    let nodes = listed(nodes);
    if !nodes.is_empty() {
        let warning = format!("warning: what ran on {nodes} is missing, as no answer came from there");
        remark(Error::unavailable(warning).remedy("`peerq nodes`"));
    }
}

/// In local time. A date alone is its start, or with `is_end` its end.
fn parse_when(text: &str, is_end: bool, now: &Zoned) -> Result<WallTime, Error> {
    let (text, zone) = (text.trim(), now.time_zone().clone());
    let day = match text.to_lowercase().as_str() {
        "today" => Some(now.date()),
        "yesterday" => now.date().yesterday().ok(),
        _ => text.parse::<civil::Date>().ok().filter(|_| !text.contains(':')),
    };
    let when = match day {
        Some(day) if is_end => day.tomorrow().and_then(|day| day.to_zoned(zone)).ok().map(Timestamp::from),
        Some(day) => day.to_zoned(zone).ok().map(Timestamp::from),
        None if text.eq_ignore_ascii_case("now") => Some(now.timestamp()),
        None => text.parse::<Timestamp>().ok().or_else(|| {
            let local = text.parse::<civil::DateTime>().ok().and_then(|when| when.to_zoned(zone).ok());
            local.or_else(|| now.checked_sub(parse_duration(text).ok()?).ok()).map(Timestamp::from)
        }),
    };
    let forms = "give a date (2027-01-05), a moment (2027-01-05T08:00), a time ago (7d, 12h), or today";
    Ok(WallTime(when.ok_or_else(|| Error::invalid(forms))?.as_millisecond().try_into().unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use jiff::tz::{Offset, TimeZone};

    use super::*;

    #[test]
    fn a_range_reads_as_people_mean_it() {
        let now = civil::date(2027, 1, 9).at(9, 30, 0, 0).to_zoned(TimeZone::fixed(Offset::constant(1))).unwrap();
        let read =
            |text, is_end| parse_when(text, is_end, &now).ok().and_then(render::utc).map(|it| it[8..16].to_string());
        for (text, is_end, utc) in [
            ("2027-01-05", false, "04T23:00"),
            ("2027-01-05", true, "05T23:00"),
            ("2027-01-05T08:00", true, "05T07:00"),
            ("2027-01-05T08:00:00.123Z", false, "05T08:00"),
            ("2d", false, "07T08:30"),
            ("Today", false, "08T23:00"),
        ] {
            assert_eq!(read(text, is_end).as_deref(), Some(utc), "{text}");
        }
        assert_eq!(["", "soon", "7", "2027-13-01", "-1d"].map(|text| read(text, false)), [const { None }; 5]);
    }
}
