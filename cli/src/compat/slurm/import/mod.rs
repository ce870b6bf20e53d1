//! Turns a slurm.conf and a `sacctmgr dump` into rules, and accounts for every setting that does not become one.

mod accounts;
mod conf;
mod dump;
mod limits;
mod partitions;
mod plan;
mod qos;
mod source;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use peerq_model::Result;

pub use self::plan::ImportPlan;
use self::source::Sources;
use crate::compat::common::reject;

pub fn read(paths: &[PathBuf]) -> Result<ImportPlan> {
    let (mut sources, mut records, mut entries) = (Sources::default(), Vec::new(), Vec::new());
    for path in paths {
        let lines = sources.read(path)?;
        match lines.iter().find(|line| !line.is_blank()) {
            Some(first) if dump::split_title(&first.text).is_some() => entries.extend(dump::parse(&lines)?),
            Some(_) => records.extend(conf::parse(path, lines, &mut sources)?),
            None => reject!("{} has no settings", path.display()),
        }
    }
    let mut plan = ImportPlan::default();
    let members = accounts::translate(entries, limits::budget_period(&records), &mut plan)?;
    partitions::translate(records, &members, &mut plan)?;
    Ok(plan)
}
