//! `peerq drain` and `peerq undrain`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{DrainChange, DrainTarget};
use peerq_gossip::WallTime;

use crate::{client::Daemon, output::remark, spec::parse_moment};

#[derive(Args)]
pub struct Drain {
    #[command(flatten)]
    target: Target,
    /// Shown beside the node or GPU [default: its present reason, or "drained by an admin"]
    #[arg(long)]
    reason: Option<String>,
    /// Drain at this time, and until then start only jobs that end before it: +2h, 22:00 or 2027-01-05T08:00
    #[arg(long, value_name = "WHEN", value_parser = parse_moment, conflicts_with_all = ["gpu", "reason"])]
    at: Option<WallTime>,
}

#[derive(Args)]
pub struct Target {
    /// [default: this node]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Only this GPU: its index in `peerq gpus`, or its UUID
    #[arg(long)]
    gpu: Option<String>,
    /// Every node. One that was drained by name keeps its reason, and stays drained
    #[arg(long, conflicts_with_all = ["nodes", "gpu"])]
    all: bool,
}

impl Drain {
    pub fn run(self) -> Result<ExitCode> {
        let (is_default, reason) = (self.reason.is_none(), self.reason.unwrap_or("drained by an admin".into()));
        self.target.send(self.at.map_or(DrainChange::Drain { reason, is_default }, DrainChange::Window))
    }
}

impl Target {
    pub fn undrain(self) -> Result<ExitCode> {
        self.send(DrainChange::Undrain)
    }

    fn send(self, change: DrainChange) -> Result<ExitCode> {
        let target = if self.all { DrainTarget::All } else { DrainTarget::Named { nodes: self.nodes, gpu: self.gpu } };
        Daemon::find()?.drain(target, change)?.into_iter().for_each(remark);
        Ok(ExitCode::SUCCESS)
    }
}
