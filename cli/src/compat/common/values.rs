//! Parsers for the values that every dialect has. An error says how the value should be written.

use std::{os::unix::ffi::OsStrExt, path::Path, time::Duration};

use itertools::Itertools;
use jiff::{
    ToSpan, Zoned,
    civil::{Date, Time},
};
use peerq_api::units::{expand_hosts, parse_array};
use peerq_gossip::WallTime;
use peerq_model::{Array, Result, Span, limits};

use super::error::{invalid, reject};
use crate::spec::JobSpec;

/// A bare number that comes to less is more likely to have the wrong unit than to be so small.
pub const MIN_LIKELY_MIB: u64 = 500;

/// An assignment that a table of options can hold as one expression.
pub fn put<T>(field: &mut T, value: T) -> Result<()> {
    *field = value;
    Ok(())
}

/// As an option's value, an empty text clears an earlier one.
pub fn non_empty<T: From<String>>(text: &str) -> Option<T> {
    (!text.is_empty()).then(|| text.to_string().into())
}

pub fn parse_u64(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

pub fn count_within(text: &str, min: u32, max: u32) -> Result<u32> {
    let count =
        parse_u64(text.trim()).and_then(|count| count.try_into().ok()).filter(|count| (min..=max).contains(count));
    count.ok_or(invalid!("give a whole number from {min} to {max}"))
}

pub fn rank_count(text: &str) -> Result<u32> {
    count_within(text, 1, limits::RANKS)
}

pub fn node_count(text: &str) -> Result<u32> {
    count_within(text, 1, limits::GANG_NODES)
}

pub fn cpu_count(text: &str) -> Result<u64> {
    count_within(text, 1, limits::CPUS).map(Into::into)
}

pub fn gpu_count(text: &str) -> Result<u64> {
    count_within(text, 0, limits::GPUS * limits::GANG_NODES).map(Into::into)
}

/// Each dialect has a range of its own, and all but the extremes fit in Peerq's.
pub fn priority(text: &str) -> Result<i16> {
    let (min, max) = (*limits::PRIORITY.start(), *limits::PRIORITY.end());
    let number: i64 = text.trim().parse().map_err(|_| invalid!("give a whole number"))?;
    Ok(number.clamp(min.into(), max.into()) as i16)
}

/// Adds up colon-separated fields, each multiplied by its entry in `scales`.
pub fn seconds(text: &str, scales: &[u64]) -> Option<u64> {
    let fields = numbers(text, &[':']).filter(|all| all.len() <= scales.len())?;
    Some(fields.iter().zip(scales).fold(0, |sum: u64, (field, scale)| sum.saturating_add(field.saturating_mul(*scale))))
}

/// Zero is no limit.
pub fn time_limit(seconds: u64) -> Result<Option<Duration>> {
    let limit = Duration::from_secs(seconds);
    if limit > *limits::TIME_LIMIT.end() {
        reject!("the longest limit is 3650 days");
    }
    Ok((seconds > 0).then_some(limit))
}

/// A number and its unit, which is in lower case.
pub fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(|it: char| !it.is_ascii_digit() && it != '.').unwrap_or(text.len()));
    (number, unit.trim_start().to_lowercase())
}

/// The bytes in `k`, `kb`, `m` and so on.
pub fn unit_bytes(unit: &str) -> Option<f64> {
    let power =
        ["k", "m", "g", "t", "p"].iter().position(|letter| *letter == unit.strip_suffix('b').unwrap_or(unit))?;
    Some(1024f64.powi(power as i32 + 1))
}

/// Rounds up.
pub fn mebibytes(bytes: f64) -> Result<u64> {
    let mib = (bytes / f64::from(1 << 20)).ceil();
    if mib <= limits::MEMORY_MIB as f64 { Ok(mib as u64) } else { Err(invalid!("the largest size is 1024T")) }
}

pub fn warn_if_tiny(spec: &mut JobSpec, text: &str, mib: u64, unit: &str) {
    if (1..MIN_LIKELY_MIB).contains(&mib) && split_unit(text).1.is_empty() {
        let warning = format!("{text} is read as {unit}, so the job gets {mib}M of memory; add a unit, such as GB");
        spec.diagnostics.warn(spec.diagnostics.location.clone() + &warning);
    }
}

/// An index that is listed twice runs once.
pub fn array(text: &str) -> Result<Array> {
    let array = parse_array(text)?;
    if array.count() > limits::ARRAY_TASKS {
        reject!("an array has at most {} tasks; split it", limits::ARRAY_TASKS);
    }
    let (max_running, mut spans) = (array.max_running.filter(|max| *max > 0), array.spans.clone());
    if !array.is_ordered() {
        let indices = array.indices().sorted_unstable().dedup();
        spans = indices.map(|index| Span { first: index, last: index, step: 1 }).collect();
    }
    Ok(Array::joining(spans, max_running))
}

pub fn hosts(text: &str) -> Result<Vec<String>> {
    Ok(hosts_in_order(text)?.into_iter().sorted().dedup().collect())
}

pub fn hosts_in_order(text: &str) -> Result<Vec<String>> {
    let mut names = Vec::new();
    let mut depth = 0i32;
    let is_gap = |letter: char| {
        depth += i32::from(letter == '[') - i32::from(letter == ']');
        letter.is_whitespace() && depth == 0
    };
    for list in text.split(is_gap).take(limits::ALLOWED_NODES + 1) {
        names.extend(expand_hosts(list)?);
        if names.len() > limits::ALLOWED_NODES {
            reject!("name at most {} nodes", limits::ALLOWED_NODES);
        }
    }
    Ok(names)
}

/// Splits at the commas that stand outside quotes, and takes the quotes off.
pub fn split_list(text: &str) -> Vec<String> {
    let (mut items, mut item, mut quote) = (Vec::new(), String::new(), None);
    for (index, letter) in text.char_indices() {
        let may_open = quote.is_none() && (item.is_empty() || item.ends_with('='));
        match letter {
            _ if quote == Some(letter) => quote = None,
            '"' | '\'' if may_open && text[index + 1..].contains(letter) => quote = Some(letter),
            ',' if quote.is_none() => items.push(std::mem::take(&mut item)),
            ' ' if quote.is_none() && item.is_empty() => {}
            _ => item.push(letter),
        }
    }
    items.push(item);
    items.retain(|item| !item.is_empty());
    items
}

/// Escapes a path, so that as a file name pattern it expands to itself.
pub fn escape_pattern(path: &Path) -> Vec<u8> {
    path.as_os_str().as_bytes().split(|&byte| byte == b'%').collect::<Vec<_>>().join(&b"%%"[..])
}

/// The next time that matches. `date` is `[year, month, day]`, or a suffix of that, or empty.
pub fn next_occurrence(now: &Zoned, date: &[u64], time: Time) -> Option<WallTime> {
    let (today, to_i8) = (now.date(), |field: u64| i8::try_from(field).ok());
    let fits = |day: &Date| match *date {
        [] => true,
        [of_month] => Some(day.day()) == to_i8(of_month),
        [month, of_month] => (Some(day.month()), Some(day.day())) == (to_i8(month), to_i8(of_month)),
        _ => false,
    };
    let day = match *date {
        [year, month, day] => Date::new(year.try_into().ok()?, to_i8(month)?, to_i8(day)?).ok()?,
        // The next 29th of February may be eight years off.
        _ => today.series(1.day()).take(8 * 366).filter(fits).find(|day| day.to_datetime(time) > now.datetime())?,
    };
    wall_time(&day.to_datetime(time).to_zoned(now.time_zone().clone()).ok()?)
}

/// `0120` is 1 and 20.
pub fn digit_pairs(text: &str) -> Option<Vec<u64>> {
    (0..text.len()).step_by(2).map(|at| parse_u64(text.get(at..at + 2)?)).collect()
}

pub fn numbers(text: &str, separators: &[char]) -> Option<Vec<u64>> {
    text.split(separators).map(parse_u64).collect()
}

pub fn time_of_day(hour: u64, minute: u64, second: u64) -> Option<Time> {
    Time::new(hour.try_into().ok()?, minute.try_into().ok()?, second.try_into().ok()?, 0).ok()
}

pub fn wall_time(time: &Zoned) -> Option<WallTime> {
    time.timestamp().as_millisecond().try_into().ok().map(WallTime)
}
