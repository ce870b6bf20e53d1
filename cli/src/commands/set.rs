//! `peerq set`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{Args, Subcommand};
use peerq_api::{request, units::parse_duration};
use peerq_model::{EVERY, Error, IdlePolicy, RuleKind, Setting};

use super::{
    job_options::LostMode,
    rules::{self, Edit, Named},
    settings_file::SettingsFile,
};
use crate::{
    client::Daemon,
    output::{Format, remark, render},
    spec::parse_grace,
};

#[derive(Args)]
pub struct Set {
    #[command(subcommand)]
    change: Option<Change>,
    /// Go ahead with a setting that deletes records, or with --prune and an empty file
    #[arg(long, short, global = true)]
    yes: bool,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Change {
    /// The default for --lease: a time, or `auto` to choose by each job's time limit
    Lease {
        #[arg(value_name = "TIME", value_parser = parse_lease)]
        lease: Lease,
    },
    /// The default for --on-lost
    OnLost {
        #[arg(ignore_case = true)]
        mode: LostMode,
    },
    /// The time between TERM and KILL, for jobs that start from now on [default: 30s]
    Grace {
        #[arg(value_name = "TIME", value_parser = parse_grace, allow_hyphen_values = true)]
        span: Duration,
    },
    /// Make a user, or the members of a @group, admins on every node, as root always is
    Admin {
        user: String,
        /// Make the user an ordinary user again
        #[arg(long)]
        remove: bool,
    },
    /// Whether root may submit jobs [default: allow]
    RootJobs {
        #[arg(value_parser = ["allow", "deny"])]
        policy: String,
    },
    /// How long the cluster keeps the records of ended jobs, and the audit log [default: 400d]
    Retention {
        #[arg(value_name = "TIME", value_parser = parse_duration, allow_hyphen_values = true)]
        span: Duration,
    },
    /// Warn the jobs whose GPUs sit idle, and end those that use none
    IdleGpus {
        /// Write a warning in a job's output once one of its GPUs has been idle for this long
        #[arg(long, value_name = "TIME", value_parser = parse_duration, required_unless_present = "off")]
        warn: Option<Duration>,
        /// End a job once all of its GPUs have been idle for this long
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        end: Option<Duration>,
        /// Neither warn nor end such jobs, which is the default
        #[arg(long, conflicts_with_all = ["warn", "end"])]
        off: bool,
    },
    /// A named set of nodes: nodes, users, default, priority, preemptible, max_time, default_time, default_cpus,
    /// default_mem, max_gpus, max_jobs, max_cpus, max_mem, max_waiting
    Partition(Named),
    /// A named set of limits and priority: users, default, priority, preemptible, max_time, default_time, max_gpus,
    /// max_jobs, max_cpus, max_mem, max_waiting
    Qos(Named),
    /// A group that shares its usage: users, default, shares, max_gpus, max_jobs, max_cpus, max_mem, max_waiting,
    /// gpu_hours, period
    Account(Named),
    /// Limits for one user, for each member of a @group, or with '*' for every user: shares, max_gpus, max_jobs,
    /// max_cpus, max_mem, max_waiting, gpu_hours, period
    User(Named),
    /// What --constraint can match on a node, or on a range such as 'gpu[1-4]': features
    Node(Named),
    /// How many cores a type of GPU, or '*', counts as in fair share: weight
    Gpu(Named),
    /// How past usage affects priority: half_life, head_start
    FairShare(Edit),
    /// Take settings and rules from a TOML file, and show what changed. A bad file changes nothing
    File(SettingsFile),
    /// Print every setting and rule, as a file that `peerq set file` takes
    Export,
}

#[derive(Clone)]
struct Lease(Option<Duration>);

impl Set {
    pub fn run(self) -> Result<ExitCode> {
        let (daemon, format) = (Daemon::find()?, Format { json: self.json });
        match self.change {
            Some(change) => change.run(&daemon, self.yes, format),
            None => format.print(&daemon.settings()?, render::settings),
        }
    }
}

impl Change {
    fn run(self, daemon: &Daemon, is_confirmed: bool, format: Format) -> Result<ExitCode> {
        let show = || format.print(&daemon.settings()?, render::settings);
        let edit = |edits| rules::send(daemon, edits).and_then(|()| show());
        let counts_records = matches!(self, Self::Retention { .. });
        let setting = match self {
            Self::Lease { lease } => Setting::DefaultLease(lease.0),
            Self::OnLost { mode } => Setting::DefaultOnLost(mode.into()),
            Self::Grace { span } => Setting::Grace(span),
            Self::Admin { user, remove } => Setting::Admin { user, is_admin: !remove },
            Self::RootJobs { policy } => Setting::RootJobs(policy == "allow"),
            Self::Retention { span } => Setting::Retention(span),
            Self::IdleGpus { warn, end: end_after, .. } => {
                Setting::IdleGpus(warn.map(|warn_after| IdlePolicy { warn_after, end_after }))
            }
            Self::Partition(named) => return edit(named.edits(RuleKind::Partition)?),
            Self::Qos(named) => return edit(named.edits(RuleKind::Qos)?),
            Self::Account(named) => return edit(named.edits(RuleKind::Account)?),
            Self::User(named) => return edit(named.edits(RuleKind::User)?),
            Self::Node(named) => return edit(named.edits(RuleKind::Node)?),
            Self::Gpu(named) => return edit(named.edits(RuleKind::Gpu)?),
            Self::FairShare(pairs) => return edit(pairs.of(RuleKind::FairShare, EVERY)?),
            Self::File(file) => return file.run(daemon, is_confirmed, format),
            Self::Export => return format.print(&daemon.settings()?, render::settings_file),
        };
        let request = request::Set { setting, is_confirmed };
        let lines = if counts_records { daemon.call_cluster(&request) } else { daemon.call(&request) }?;
        lines.into_iter().for_each(remark);
        show()
    }
}

fn parse_lease(text: &str) -> Result<Lease, Error> {
    (!text.eq_ignore_ascii_case("auto")).then(|| parse_duration(text)).transpose().map(Lease)
}
