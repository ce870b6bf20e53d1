//! One line of a scenario: plain words, then flags and `key=value` options in any order.

use std::{str::FromStr, time::Duration};

use crate::sim::{
    Check, Violation,
    world::{HostId, MS, Micros, SECOND, World},
};

pub type Parsed<T> = Result<T, Violation>;

/// The words that have not been taken yet.
pub struct Words<'a>(Vec<&'a str>);

pub fn malformed(what: impl ToString) -> Violation {
    Violation { check: Check::WellFormed, what: what.to_string() }
}

impl<'a> Words<'a> {
    pub fn new(line: &'a str) -> Self {
        Self(line.split('#').next().unwrap_or_default().split_whitespace().collect())
    }

    pub fn plain(&mut self) -> Option<&'a str> {
        self.0.first().is_some_and(|word| !word.contains('=')).then(|| self.0.remove(0))
    }

    pub fn needed(&mut self, what: &str) -> Parsed<&'a str> {
        self.plain().ok_or_else(|| malformed(format!("{what} is missing")))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.0.extract_if(.., |word| *word == name).count() > 0
    }

    pub fn text(&mut self, key: &str) -> Option<&'a str> {
        let place = self.0.iter().position(|word| word.split_once('=').is_some_and(|(found, _)| found == key))?;
        Some(&self.0.remove(place)[key.len() + 1..])
    }

    pub fn option<T>(&mut self, key: &str, parse: impl FnOnce(&'a str) -> Parsed<T>) -> Parsed<Option<T>> {
        self.text(key).map(parse).transpose()
    }

    pub fn required<T>(&mut self, key: &str, parse: impl FnOnce(&'a str) -> Parsed<T>) -> Parsed<T> {
        self.option(key, parse)?.ok_or_else(|| malformed(format!("{key}= is missing")))
    }

    pub fn pairs(&mut self) -> Vec<(&'a str, &'a str)> {
        self.0.extract_if(.., |word| word.contains('=')).filter_map(|word| word.split_once('=')).collect()
    }

    pub fn finish(self) -> Parsed<()> {
        self.0.first().map_or(Ok(()), |word| Err(malformed(format!("{word:?} means nothing here"))))
    }
}

pub fn number<T: FromStr>(text: &str) -> Parsed<T> {
    text.parse().map_err(|_| malformed(format!("{text:?} is not a number of the right size")))
}

pub fn probability(text: &str) -> Parsed<f64> {
    let share = Some(number(text)?).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| malformed(format!("{text:?} is not between 0 and 1")))
}

pub fn span(text: &str) -> Parsed<Micros> {
    let (digits, unit) = text.strip_suffix("ms").map_or((text.strip_suffix('s'), SECOND), |digits| (Some(digits), MS));
    let count = digits.and_then(|digits| digits.parse::<f64>().ok()).filter(|count| (0.0..1e7).contains(count));
    count
        .map(|count| (count * unit as f64).round() as Micros)
        .ok_or_else(|| malformed(format!("{text:?} is not a time such as 250ms or 1.5s")))
}

pub fn duration(text: &str) -> Parsed<Duration> {
    span(text).map(Duration::from_micros)
}

pub fn list(names: &str) -> Parsed<Vec<String>> {
    Ok(names.split(',').map(String::from).collect())
}

pub fn span_text(span: Micros) -> String {
    let (unit, name) = if span < SECOND { (MS, "ms") } else { (SECOND, "s") };
    format!("{}{name}", span as f64 / unit as f64)
}

impl World {
    pub(super) fn host_called(&self, name: &str) -> Parsed<HostId> {
        let found = self.hosts.iter().position(|host| host.shape.name == name);
        found.ok_or_else(|| malformed(format!("there is no node {name:?}")))
    }

    pub(super) fn hosts_called(&self, names: &str) -> Parsed<Vec<HostId>> {
        names.split(',').map(|name| self.host_called(name)).collect()
    }

    pub(super) fn job_called(&self, name: &str) -> Parsed<usize> {
        self.job_named(name).ok_or_else(|| malformed(format!("there is no job {name:?}")))
    }
}
