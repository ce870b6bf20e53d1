//! `peerq import`

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Args;
use peerq_api::request;
use peerq_model::text::counted;

use super::rules::nothing_changed;
use crate::{
    client::Daemon,
    compat,
    output::{remark, say},
};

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
    pub fn run(self) -> Result<ExitCode> {
        let plan = compat::import::read(&self.paths).map_err(nothing_changed)?;
        let edits = plan.edits();
        let count = counted(edits.len() as u32, "rule");
        if !self.dry_run {
            Daemon::find()?.call(&request::EditRules { edits })?;
        }
        plan.remarks().for_each(remark);
        say(plan.to_toml().trim_end())?;
        remark(if self.dry_run {
            format!("{count} would be set; nothing was changed")
        } else {
            format!("{count} set")
        });
        Ok(ExitCode::SUCCESS)
    }
}
