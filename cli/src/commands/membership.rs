//! `peerq invite`, `drain`, `undrain`, `leave`, `revoke` and `forget`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{
    DrainChange, DrainTarget, request,
    units::{expand_hosts, parse_duration},
};
use peerq_gossip::{Removal, WallTime};
use peerq_model::{Error, text::duration_text};

use crate::{
    client::Daemon,
    output::{remark, say},
    spec::parse_moment,
};

#[derive(Args)]
pub struct Node {
    /// Its name, or its id from `peerq nodes --json`
    node: String,
    /// Go ahead even if the node has the only copy of some records
    #[arg(long)]
    yes: bool,
}

impl Node {
    pub fn remove(self, removal: Removal) -> Result<ExitCode> {
        remark(Daemon::find()?.call(&request::RemoveNode { node: self.node, removal, is_confirmed: self.yes })?);
        Ok(ExitCode::SUCCESS)
    }
}

pub fn leave() -> Result<ExitCode> {
    remark(Daemon::find()?.send(&request::Leave)?.receive_each(None, remark)?);
    Ok(ExitCode::SUCCESS)
}

#[derive(Args)]
pub struct Invite {
    /// How long the ticket stays valid
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration, allow_hyphen_values = true)]
    expires: Duration,
    /// Invite one guest, such as a laptop: it runs no jobs, and acts as this user only
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl Invite {
    pub fn run(self) -> Result<ExitCode> {
        let invitation = Daemon::find()?.call(&request::Invite { lifetime: self.expires, user: self.user.clone() })?;
        say(invitation.ticket)?;
        let lifetime = duration_text(self.expires.as_secs());
        remark(match self.user {
            Some(user) => {
                format!("run `peerq up --join TICKET` on one machine within {lifetime}; whoever does can act as {user}")
            }
            None => format!(
                "run `sudo peerq install --join TICKET` on each machine within {lifetime}; keep it secret, because members trust \
                 each other"
            ),
        });
        invitation.remark.iter().for_each(remark);
        Ok(ExitCode::SUCCESS)
    }
}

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
    /// Return only once no job is left there
    #[arg(long)]
    wait: bool,
}

#[derive(Args)]
pub struct Target {
    /// Names, or ranges such as 'gpu[01-08]' [default: this node]
    #[arg(value_name = "NODE", value_parser = parse_nodes)]
    nodes: Vec<Names>,
    /// Only this GPU: its index in `peerq gpus`, or its UUID
    #[arg(long)]
    gpu: Option<String>,
    /// Every node. One that was drained by name keeps its reason, and stays drained
    #[arg(long, conflicts_with_all = ["nodes", "gpu"])]
    all: bool,
}

#[derive(Clone)]
struct Names(Vec<String>);

/// An empty word, as from an unset variable, must not come to mean this node.
fn parse_nodes(text: &str) -> Result<Names, Error> {
    let names = expand_hosts(text)?;
    if names.is_empty() {
        Err(Error::invalid("give a node's name, or a range such as gpu[01-08]"))
    } else {
        Ok(Names(names))
    }
}

impl Drain {
    pub fn run(self) -> Result<ExitCode> {
        let (is_default, reason) = (self.reason.is_none(), self.reason.unwrap_or("drained by an admin".into()));
        self.target.send(self.at.map_or(DrainChange::Drain { reason, is_default }, DrainChange::Window))?;
        if self.wait {
            Daemon::find()?
                .send(&request::AwaitDrained { target: self.target.expanded() })?
                .receive_each(None, remark)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Target {
    pub fn send(&self, change: DrainChange) -> Result<ExitCode> {
        Daemon::find()?.call(&request::Drain { target: self.expanded(), change })?.into_iter().for_each(remark);
        Ok(ExitCode::SUCCESS)
    }

    fn expanded(&self) -> DrainTarget {
        let nodes = self.nodes.iter().flat_map(|names| names.0.clone()).collect();
        if self.all { DrainTarget::All } else { DrainTarget::Named { nodes, gpu: self.gpu.clone() } }
    }
}
