//! Values as Slurm writes them.

use std::{fs::File, io::Read, time::Duration};

use jiff::{
    Zoned,
    civil::{Date, Time},
};
use peerq_gossip::WallTime;
use peerq_model::{Result, limits};

use crate::compat::common::{
    self, digit_pairs, gpu_count, invalid, mebibytes, next_occurrence, numbers, parse_u64, seconds, split_unit,
    time_of_day, unit_bytes, wall_time,
};

/// More than the longest list of nodes that a job may name.
const HOST_FILE_BYTES: u64 = 1 << 20;

pub fn time_limit(text: &str) -> Result<Option<Duration>> {
    let text = text.trim();
    let total = match text.split_once('-') {
        _ if ["-1", "infinite", "unlimited"].contains(&&*text.to_lowercase()) => Some(0),
        Some((days, clock)) => {
            let clock = if clock.is_empty() { Some(0) } else { seconds(clock, &[3600, 60, 1]) };
            seconds(days, &[86_400]).zip(clock).map(|(days, clock)| days.saturating_add(clock))
        }
        None => seconds(text, &[60, 1]).or_else(|| seconds(text, &[3600, 60, 1])),
    };
    common::time_limit(total.ok_or(invalid!("write a time as MINUTES, MM:SS, HH:MM:SS, DAYS-HH or DAYS-HH:MM:SS"))?)
}

pub fn size_mib(text: &str) -> Result<u64> {
    let (number, unit) = split_unit(text);
    let size = parse_u64(number).zip(unit_bytes(if unit.is_empty() { "m" } else { &unit }));
    let (number, each) =
        size.ok_or(invalid!("write a size as a whole number and K, M, G or T, such as 1500M or 32G"))?;
    mebibytes(number as f64 * each)
}

/// `[TYPE:]COUNT`, or a type alone. A type may be all digits, so only the last field can be a count.
pub fn gpus(text: &str) -> Result<(Option<&str>, u64)> {
    match text.trim().split_once(':') {
        Some((kind, count)) => Ok((Some(kind).filter(|kind| !kind.is_empty()), gpu_count(count)?)),
        None if text.contains(char::is_alphabetic) => Ok((Some(text.trim()), 1)),
        None => Ok((None, gpu_count(text)?)),
    }
}

/// In the order given, and with any repeats. A list with a slash in it is the path of a file that holds one.
pub fn hosts(text: &str) -> Result<Vec<String>> {
    if text.contains('/') { hosts_in(text) } else { common::hosts_in_order(text) }
}

pub fn hosts_in(path: &str) -> Result<Vec<String>> {
    let mut text = String::new();
    let read = File::open(path).and_then(|file| file.take(HOST_FILE_BYTES).read_to_string(&mut text));
    read.map_err(|error| invalid!("cannot read the list of nodes: {error}"))?;
    let words = text
        .trim_start_matches('\u{feff}')
        .lines()
        .flat_map(|line| line.split('#').take(1))
        .flat_map(str::split_whitespace);
    // `a*3` is a three times.
    let repeated =
        words.flat_map(|word| match word.split_once('*').and_then(|(name, count)| Some((name, count.parse().ok()?))) {
            Some((name, count)) => std::iter::repeat_n(name, count),
            None => std::iter::repeat_n(word, 1),
        });
    common::hosts_in_order(&repeated.take(limits::ALLOWED_NODES + 1).collect::<Vec<_>>().join(" "))
}

pub fn parse_time(text: &str, now: &Zoned) -> Result<WallTime> {
    try_parse_time(&text.trim().to_lowercase(), now)
        .ok_or(invalid!("write a time as now+90minutes, 16:00, tomorrow, noon, 01/20/27 or 2027-01-20T12:34:00"))
}

fn try_parse_time(text: &str, now: &Zoned) -> Option<WallTime> {
    if let Some(offset) = text.strip_prefix("now") {
        let (count, unit) = split_unit(offset.get(1..).unwrap_or("0"));
        let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
        let (_, scale) = units.into_iter().find(|(name, _)| name.starts_with(&unit))?;
        let span = Duration::from_secs(parse_u64(count)?.checked_mul(scale)?);
        return wall_time(&match offset.chars().next() {
            None | Some('+') => now.checked_add(span).ok()?,
            Some('-') => now.checked_sub(span).ok()?,
            Some(_) => return None,
        });
    }
    if let Some(time) = clock(text) {
        return next_occurrence(now, &[], time);
    }
    let word = ["today", "tomorrow"].into_iter().find(|word| text.starts_with(word));
    let (day, time) = text.split_at(word.map(str::len).or(text.find(['t', ' '])).unwrap_or(text.len()));
    let time = time.strip_prefix(['t', ' ']).map_or(time.is_empty().then(Time::midnight), clock)?;
    let fields = |date: Date| vec![date.year() as u64, date.month() as u64, date.day() as u64];
    let date = match day {
        "today" => fields(now.date()),
        "tomorrow" => fields(now.date().tomorrow().ok()?),
        _ if day.contains('-') => fields(day.parse().ok()?),
        _ => match numbers(day, &['/', '.']).filter(|it| it.len() > 1).or_else(|| digit_pairs(day))?[..] {
            [month, day] => vec![month, day],
            [month, day, year] => vec![if year < 100 { 2000 + year } else { year }, month, day],
            _ => return None,
        },
    };
    next_occurrence(now, &date, time)
}

fn clock(text: &str) -> Option<Time> {
    let named = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
    if let Some((_, hour)) = named.into_iter().find(|(name, _)| *name == text) {
        return time_of_day(hour, 0, 0);
    }
    let half = [("am", 0), ("pm", 12)].into_iter().find_map(|(half, from)| Some((text.strip_suffix(half)?, from)));
    let fields = numbers(half.map_or(text, |(text, _)| text.trim_end()), &[':'])?;
    let hour = |hour: u64| half.map_or(Some(hour), |(_, from)| (hour <= 12).then_some(hour % 12 + from));
    match fields[..] {
        [hours, minute] => time_of_day(hour(hours)?, minute, 0),
        [hours, minute, second] => time_of_day(hour(hours)?, minute, second),
        _ => None,
    }
}
