//! Turns a slurm.conf and a `sacctmgr dump` into rules, and accounts for every setting that does not become one.

mod accounts;
mod conf;
mod dump;
mod partitions;
mod plan;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

pub use self::plan::Plan;
use self::source::{Place, Sources};

/// An error is a cause, behind the place that has it.
type Reading<T = ()> = Result<T, String>;

/// `Key=Value`, as it was written.
#[derive(Clone)]
struct Pair {
    key: String,
    value: String,
    place: Place,
}

/// The pairs of one record, from which each that is understood is taken.
#[derive(Clone, Default)]
struct Pairs(Vec<Pair>);

pub fn read(paths: &[PathBuf]) -> Reading<Plan> {
    let (mut sources, mut records, mut entries) = (Sources::default(), Vec::new(), Vec::new());
    for path in paths {
        let lines = sources.read(path)?;
        match lines.iter().find(|line| !line.is_blank()) {
            Some(first) if dump::begins_with(first) => entries.extend(dump::parse(&lines)?),
            Some(_) => records.extend(conf::parse(path, lines, &mut sources)?),
            None => return Err(format!("{} has no settings", path.display())),
        }
    }
    let mut plan = Plan::default();
    let members = accounts::translate(entries, &mut plan)?;
    partitions::translate(records, &members, &mut plan)?;
    Ok(plan)
}

impl Pair {
    fn is(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    fn says(&self, value: &str) -> bool {
        self.value.eq_ignore_ascii_case(value)
    }

    fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// One item of its list, to be remarked on alone.
    fn narrowed(&self, item: &str) -> Self {
        Self { value: item.into(), ..self.clone() }
    }

    fn flaw(&self, remedy: impl std::fmt::Display) -> String {
        format!("{}: {} cannot be {:?}: {remedy}", self.place, self.key, self.value)
    }

    fn number(&self) -> Reading<u64> {
        self.value.parse().map_err(|_| self.flaw("give a whole number"))
    }
}

impl Pairs {
    /// The last of several stands.
    fn take(&mut self, key: &str) -> Option<Pair> {
        self.0.extract_if(.., |pair| pair.is(key)).last()
    }

    fn get(&self, key: &str) -> Option<&Pair> {
        self.0.iter().rfind(|pair| pair.is(key))
    }
}
