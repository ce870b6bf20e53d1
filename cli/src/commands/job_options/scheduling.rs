//! The options that say when, and on whose account, a job runs.

use clap::{Args, builder::RangedI64ValueParser};
use peerq_gossip::WallTime;
use peerq_model::{After, JobNumber, limits};

use crate::spec::{Constraint, JobRef, JobSpec, parse_constraint, parse_id, parse_job_ref, parse_moment};

#[derive(Args, Clone)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// From -1000 to 1000; higher starts first. Above 0 it orders only your own jobs, unless you are an admin
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = priority())]
    pub priority: Option<i16>,
    /// A named set of nodes, or several, of which it takes the first that has room; `peerq set` lists them
    #[arg(long, short = 'p', value_name = "NAME[,NAME]")]
    partition: Option<String>,
    /// A named set of limits and priority
    #[arg(long, value_name = "NAME")]
    qos: Option<String>,
    /// The account whose share it uses
    #[arg(long, short = 'A', value_name = "NAME")]
    account: Option<String>,
    /// Features or types of GPU that its nodes must have, such as 'nvme&ib|big'
    #[arg(long, short = 'C', value_name = "FEATURES", value_parser = parse_constraint)]
    constraint: Option<Constraint>,
    /// Let more urgent jobs take its place
    #[arg(long)]
    preemptible: bool,
    /// Hold the job until `peerq release`
    #[arg(long)]
    hold: bool,
    /// Start no sooner than this: +2h, 22:00 or 2027-01-05T08:00
    #[arg(long, value_name = "WHEN", value_parser = parse_moment)]
    begin: Option<WallTime>,
    /// Start once these jobs have completed. Here and below, ID_INDEX names one task of an array
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_job_ref)]
    after_ok: Vec<JobRef>,
    /// Start once these jobs have ended without completing
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_job_ref)]
    after_not_ok: Vec<JobRef>,
    /// Start once these jobs have ended, in any state
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_job_ref)]
    after_any: Vec<JobRef>,
    /// Start once these jobs have started
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_job_ref)]
    after_start: Vec<JobRef>,
    /// Start each task once the task of the same index in this array has completed
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    after_each: Option<JobNumber>,
    /// Start once your earlier jobs of the same name have ended
    #[arg(long)]
    singleton: bool,
}

impl Scheduling {
    pub fn apply(self, spec: &mut JobSpec) {
        let each = self.after_each.map(|id| JobRef(id, None));
        let lists = [
            (After::Ok, &self.after_ok[..]),
            (After::NotOk, &self.after_not_ok),
            (After::Any, &self.after_any),
            (After::Start, &self.after_start),
            (After::EachOk, each.as_slice()),
        ];
        if self.has_dependencies() && spec.request.needs_one_dependency {
            spec.clear_dependencies();
        }
        lists.into_iter().for_each(|(after, ids)| ids.iter().for_each(|&id| spec.depend_on(after, id)));
        self.partition
            .into_iter()
            .for_each(|name| spec.partitions = name.split(',').map(|it| it.trim().into()).collect());
        spec.request.begin = self.begin.or(spec.request.begin);
        spec.request.held |= self.hold;
        spec.request.singleton |= self.singleton;
        let class = spec.class();
        class.priority = self.priority.unwrap_or(class.priority);
        class.preemptible |= self.preemptible;
        class.qos = self.qos.or(class.qos.take());
        class.payer.account = self.account.or(class.payer.account.take());
        if let Some(features) = self.constraint {
            class.needs.features = features;
            class.node_set.iter_mut().for_each(|set| (set.counts, set.is_matched) = Default::default());
        }
    }

    pub fn has_dependencies(&self) -> bool {
        let lists = [&self.after_ok, &self.after_not_ok, &self.after_any, &self.after_start];
        self.singleton || self.after_each.is_some() || lists.iter().any(|ids| !ids.is_empty())
    }
}

fn priority() -> RangedI64ValueParser<i16> {
    clap::value_parser!(i16).range(i64::from(*limits::PRIORITY.start())..=i64::from(*limits::PRIORITY.end()))
}
