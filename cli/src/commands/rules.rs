//! Writes partitions, limits and shares: from words for `peerq set`, and from Slurm's files for `peerq import`.

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use peerq_api::{RuleEdit, request, rules};
use peerq_model::{Error, Result, RuleKind, text::counted};

use crate::{
    client::Daemon,
    compat,
    output::{remark, say},
};

#[derive(Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    edit: Edit,
}

#[derive(Args)]
pub struct Edit {
    /// Keys that are left out stay as they are, and KEY=none clears one
    #[arg(value_name = "KEY=VALUE")]
    pairs: Vec<String>,
    /// Remove the rule
    #[arg(long, conflicts_with = "pairs")]
    remove: bool,
}

impl Named {
    pub fn edits(self, kind: RuleKind) -> Result<Vec<RuleEdit>> {
        self.edit.of(kind, &self.name)
    }
}

impl Edit {
    pub fn of(self, kind: RuleKind, name: &str) -> Result<Vec<RuleEdit>> {
        let split = |pair: &String| {
            let cause = || format!("{pair:?} is not KEY=VALUE; the keys are {}", rules::keys(kind).join(", "));
            let (key, value) = pair.split_once('=').ok_or_else(|| Error::invalid(cause()))?;
            Ok((key.to_string(), value.to_string()))
        };
        let pairs: Vec<(String, String)> = self.pairs.iter().map(split).collect::<Result<_>>()?;
        let edit = |name| RuleEdit { kind, name, keeps_rest: true, pairs: (!self.remove).then(|| pairs.clone()) };
        Ok(rules::names(kind, name)?.into_iter().map(edit).collect())
    }
}

/// Prints the node's warnings.
pub fn send(daemon: &Daemon, edits: Vec<RuleEdit>) -> anyhow::Result<()> {
    let request = request::EditRules { edits, settings: Vec::new(), is_confirmed: false, is_dry_run: false };
    daemon.call(&request)?.into_iter().for_each(remark);
    Ok(())
}

pub fn nothing_changed(error: Error) -> Error {
    Error { cause: error.cause + "\nNothing was changed", ..error }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  peerq import --dry-run /etc/slurm/slurm.conf
  sacctmgr dump CLUSTER file=accounts.cfg && sudo peerq import /etc/slurm/slurm.conf accounts.cfg")]
pub struct Import {
    /// A slurm.conf, a dump, or both. Each rule replaces the one of its name, and a bad file changes nothing
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    /// Only print the rules, as `peerq set file` reads them, and what would be left out. It needs no node
    #[arg(long)]
    dry_run: bool,
}

impl Import {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let plan = compat::import::read(&self.paths).map_err(nothing_changed)?;
        let edits = plan.edits();
        let count = counted(edits.len() as u32, "rule");
        if !self.dry_run {
            send(&Daemon::find()?, edits)?;
        }
        plan.remarks().for_each(remark);
        say(plan.to_toml().trim_end())?;
        remark(count + if self.dry_run { " would be set; nothing was changed" } else { " set" });
        Ok(ExitCode::SUCCESS)
    }
}
