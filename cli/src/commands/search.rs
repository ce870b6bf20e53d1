//! The options with which `jobs`, `history`, `usage` and `audit` choose what they list, and how they print it.

use std::{fs, os::unix::ffi::OsStringExt, path::PathBuf};

use anyhow::{Context, Result, bail};
use clap::{Args, builder::RangedI64ValueParser};
use jiff::{Timestamp, Zoned, civil};
use peerq_api::{
    history::Filter,
    units::{expand_hosts, parse_duration},
};
use peerq_gossip::WallTime;
use peerq_model::{Error, ErrorKind};
use serde_json::{Map, Value};

use crate::{
    client::{Daemon, MAX_LISTED},
    output::{Format, Gaps, csv},
    spec::{JobRef, WantedState, parse_job_ref, parse_state},
};

#[derive(Args)]
pub struct Period {
    /// From this date (2027-01-05), moment (2027-01-05T08:00) or time ago (7d) [default: all that is kept]
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_when(text, false, &Zoned::now()))]
    pub since: Option<WallTime>,
    /// Up to this time; a date includes the whole day [default: now]
    #[arg(long, value_name = "WHEN", value_parser = |text: &str| parse_when(text, true, &Zoned::now()))]
    pub until: Option<WallTime>,
}

#[derive(Args)]
pub struct Payer {
    /// Only this user's jobs
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Only this account's jobs
    #[arg(long, short = 'A', value_name = "NAME")]
    account: Option<String>,
}

#[derive(Args)]
pub struct Search {
    /// Only these jobs, or single tasks as ID_INDEX. An array's id lists its tasks
    #[arg(value_name = "ID", value_delimiter = ',', value_parser = parse_job_ref)]
    pub ids: Vec<JobRef>,
    /// Only jobs whose whole name fits this pattern, in which * is any text and ? any character
    #[arg(long, value_name = "PATTERN", allow_hyphen_values = true)]
    name: Vec<String>,
    /// Only these states, such as failed,timeout; Slurm's names work too
    #[arg(long, short, value_name = "STATE[,STATE]", value_delimiter = ',', value_parser = parse_state)]
    state: Vec<WantedState>,
    /// Only what ran on these nodes, such as gpu1,gpu2 or 'gpu[1-4]'
    #[arg(long, value_name = "NODE[,NODE]")]
    node: Vec<String>,
    /// Only jobs that ran or were submitted in this folder, or beneath it
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    #[command(flatten)]
    payer: Payer,
    #[command(flatten)]
    period: Period,
}

#[derive(Args)]
pub struct Rows {
    /// Print CSV, for spreadsheets
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    pub format: Format,
}

impl Period {
    pub fn filter(&self) -> Result<Filter> {
        let all = Filter::default();
        let (since, until) = (self.since.unwrap_or(all.since), self.until.unwrap_or(all.until));
        if since >= until {
            bail!(Error::invalid("--since is not before --until, so the range is empty").remedy("swap them"));
        }
        Ok(Filter { since, until, ..all })
    }
}

impl Payer {
    pub fn narrow(&self, filter: Filter) -> Filter {
        Filter { users: Vec::from_iter(self.user.clone()), accounts: Vec::from_iter(self.account.clone()), ..filter }
    }
}

impl Search {
    pub fn filter(&self) -> Result<Filter> {
        // A job has the real path of its folder, which may be gone by now or be on another machine.
        let real = |dir: &PathBuf| fs::canonicalize(dir).or_else(|_| std::path::absolute(dir));
        let folder = self.dir.as_ref().map(real).transpose().context("cannot tell which folder --dir means")?;
        let state = |wanted: &WantedState| if let WantedState::Is(state) = wanted { Some(*state) } else { None };
        let filter = Filter {
            jobs: self.ids.iter().map(|&JobRef(job, task)| (job, task)).collect(),
            names: self.name.clone(),
            states: self.state.iter().filter_map(state).collect(),
            is_requeued: self.state.contains(&WantedState::Requeued),
            nodes: node_names(&self.node)?,
            folder: folder.map(|path| path.into_os_string().into_vec().into()),
            ..self.payer.narrow(self.period.filter()?)
        };
        Ok(filter.check().map(|()| filter)?)
    }

    pub fn has_period(&self) -> bool {
        self.period.since.or(self.period.until).is_some()
    }

    /// Whether it leaves any job out.
    pub fn is_narrow(&self) -> bool {
        let lengths = [self.ids.len(), self.name.len(), self.state.len(), self.node.len()];
        let Payer { user, account } = &self.payer;
        lengths != [0; 4] || self.dir.is_some() || user.is_some() || account.is_some() || self.has_period()
    }
}

impl Rows {
    /// `whole` makes the JSON from its array of rows. A table without rows is not printed.
    pub fn print(
        &self,
        (fields, rows): (&[&str], impl ExactSizeIterator<Item = Vec<Value>>),
        whole: impl FnOnce(Value) -> Value,
        table: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.format.json {
            let object = |row: Vec<Value>| fields.iter().map(|field| field.to_string()).zip(row).collect::<Map<_, _>>();
            return self.format.print(&whole(rows.map(object).collect()), |_| String::new()).map(drop);
        }
        let text = match rows.len() {
            _ if self.csv => rows.fold(fields.join(",") + "\n", |all, row| all + &csv::line(&row)),
            0 => String::new(),
            _ => table(),
        };
        self.format.print(&(), |()| text).map(drop)
    }
}

/// Notes the ids that name no job or task. After any other error, a list fails in the same way or is incomplete.
pub fn check_ids<'a>(daemon: &Daemon, ids: impl IntoIterator<Item = &'a JobRef>, gaps: &mut Gaps) {
    for error in ids.into_iter().filter_map(|&id| daemon.show(id).err()) {
        if matches!(error.kind, ErrorKind::UnknownJob | ErrorKind::NotFound | ErrorKind::Invalid) {
            gaps.add_error(error);
        }
    }
}

/// The parser of `--limit`.
pub fn row_count() -> RangedI64ValueParser<usize> {
    RangedI64ValueParser::new().range(1..=MAX_LISTED as i64)
}

/// An empty list, as from a variable that is not set, must not come to mean every node.
pub fn node_names(lists: &[String]) -> Result<Vec<String>> {
    let names = lists.iter().map(|list| expand_hosts(list)).collect::<Result<Vec<_>, _>>()?.concat();
    if names.is_empty() && !lists.is_empty() {
        bail!(Error::invalid("--node names no node").remedy("a name from `peerq nodes`"));
    }
    Ok(names)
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
    use crate::output::render::history::utc;

    #[test]
    fn a_range_reads_as_people_mean_it() {
        let now = civil::date(2027, 1, 9).at(9, 30, 0, 0).to_zoned(TimeZone::fixed(Offset::constant(1))).unwrap();
        let read = |text, is_end| parse_when(text, is_end, &now).ok().and_then(utc).map(|it| it[8..16].to_string());
        for (text, is_end, expected) in [
            ("2027-01-05", false, "04T23:00"),
            ("2027-01-05", true, "05T23:00"),
            ("2027-01-05T08:00", true, "05T07:00"),
            ("2027-01-05T08:00:00.123Z", false, "05T08:00"),
            ("2d", false, "07T08:30"),
            ("Today", false, "08T23:00"),
        ] {
            assert_eq!(read(text, is_end).as_deref(), Some(expected), "{text}");
        }
        assert_eq!(["", "soon", "7", "2027-13-01", "-1d"].map(|text| read(text, false)), [const { None }; 5]);
    }
}
