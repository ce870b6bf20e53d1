//! `peerq set`

use std::{path::PathBuf, process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use peerq_api::{Reply, Request, units::parse_duration};
use peerq_placement::{
    IdlePolicy, Setting,
    model::{EVERY, RuleKind},
};

use super::rules::{self, Edit, Named};
use crate::{
    console::{Format, remark},
    home::{Daemon, unexpected},
    job_options::LostMode,
    render,
};

#[derive(Args)]
pub struct Set {
    #[command(subcommand)]
    change: Option<Change>,
    /// Go ahead with a setting that deletes records
    #[arg(long, short, global = true)]
    yes: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Subcommand)]
enum Change {
    /// The lease of jobs that give none: a time, or `auto` to go by their time limits
    Lease {
        #[arg(value_name = "TIME", value_parser = parse_lease)]
        lease: Lease,
    },
    /// The mode of jobs that give none
    OnLost {
        #[arg(ignore_case = true)]
        mode: LostMode,
    },
    /// Make a user an admin on every node, as root always is
    Admin {
        user: String,
        /// Take that away
        #[arg(long)]
        remove: bool,
    },
    /// Whether root may submit jobs [default: allow]
    RootJobs {
        #[arg(value_parser = ["allow", "deny"])]
        policy: String,
    },
    /// How long each node keeps the history of what ran on it [default: 400d]
    Retention {
        #[arg(value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
        span: Duration,
    },
    /// Warn the jobs whose GPUs sit idle, and end those that use none
    IdleGpus {
        /// Write a warning in a job's output once one of its GPUs has been idle for so long
        #[arg(long, value_name = "TIME", value_parser = parse_duration, required_unless_present = "off")]
        warn: Option<Duration>,
        /// End it once all of its GPUs have been idle for so long
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        end: Option<Duration>,
        /// Leave them alone, as by default
        #[arg(long, conflicts_with_all = ["warn", "end"])]
        off: bool,
    },
    /// A named set of nodes: nodes, users, default, priority, preemptible, max_time, default_time, default_cpus,
    /// default_mem, max_gpus, max_jobs
    Partition(Named),
    /// A named set of limits and priority: users, default, priority, preemptible, max_time, default_time, max_gpus,
    /// max_jobs
    Qos(Named),
    /// A group that shares its usage: users, default, shares, max_gpus, max_jobs
    Account(Named),
    /// One user, or '*' for each: shares, max_gpus, max_jobs
    User(Named),
    /// What --constraint can ask of a node, or a range such as 'gpu[1-4]': features
    Node(Named),
    /// How many cores a type of GPU, or '*', counts as in fair share: weight
    Gpu(Named),
    /// How usage counts: half_life, head_start
    FairShare(Edit),
    /// Any of the last seven, from the tables of a TOML file. A bad file changes nothing
    File { path: PathBuf },
}

#[derive(Clone)]
struct Lease(Option<Duration>);

impl Set {
    pub fn run(self) -> Result<ExitCode> {
        let daemon = Daemon::find()?;
        if let Some(change) = self.change {
            let set = |setting| Request::Set { setting, is_confirmed: self.yes };
            let counts_records = matches!(change, Change::Retention { .. });
            let request = match change {
                Change::Lease { lease } => set(Setting::DefaultLease(lease.0)),
                Change::OnLost { mode } => set(Setting::DefaultOnLost(mode.into())),
                Change::Admin { user, remove } => set(Setting::Admin { user, is_admin: !remove }),
                Change::RootJobs { policy } => set(Setting::RootJobs(policy == "allow")),
                Change::Retention { span } => set(Setting::Retention(span)),
                Change::IdleGpus { warn, end: end_after, .. } => {
                    set(Setting::IdleGpus(warn.map(|warn_after| IdlePolicy { warn_after, end_after })))
                }
                Change::Partition(named) => Request::Rules(named.edits(RuleKind::Partition)?),
                Change::Qos(named) => Request::Rules(named.edits(RuleKind::Qos)?),
                Change::Account(named) => Request::Rules(named.edits(RuleKind::Account)?),
                Change::User(named) => Request::Rules(named.edits(RuleKind::User)?),
                Change::Node(named) => Request::Rules(named.edits(RuleKind::Node)?),
                Change::Gpu(named) => Request::Rules(named.edits(RuleKind::Gpu)?),
                Change::FairShare(edit) => Request::Rules(edit.of(RuleKind::FairShare, EVERY)?),
                Change::File { path } => Request::Rules(rules::read_file(&path)?),
            };
            let reply = if counts_records { daemon.ask_everyone(&request) } else { daemon.ask(&request) }?;
            if let Reply::Lines(lines) = reply {
                lines.into_iter().for_each(remark);
            }
        }
        let Reply::Settings(settings) = daemon.ask(&Request::Settings)? else { return unexpected() };
        self.format.print(&settings, render::settings)
    }
}

fn parse_lease(text: &str) -> Result<Lease, String> {
    (!text.eq_ignore_ascii_case("auto")).then(|| parse_duration(text)).transpose().map(Lease)
}
