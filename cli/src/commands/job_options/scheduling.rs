//! The options that say when, and on whose account, a job runs.

use clap::{Args, builder::RangedI64ValueParser};
use peerq_gossip::WallTime;
use peerq_model::{After, JobNumber, limits};

use crate::spec::{Constraint, JobSpec, parse_constraint, parse_id, parse_moment};

#[derive(Args)]
#[command(next_help_heading = "Scheduling")]
pub struct Scheduling {
    /// From -1000 to 1000; higher starts first. Above 0 it orders only your own jobs, unless you are an admin
    #[arg(long, value_name = "N", allow_negative_numbers = true, value_parser = priority())]
    priority: Option<i16>,
    /// A named set of nodes; `peerq set` lists them
    #[arg(long, short = 'p', value_name = "NAME")]
    partition: Option<String>,
    /// A named set of limits and priority
    #[arg(long, value_name = "NAME")]
    qos: Option<String>,
    /// The account whose share it uses
    #[arg(long, short = 'A', value_name = "NAME")]
    account: Option<String>,
    /// Features that its nodes must have, such as 'nvme&ib|big'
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
    /// Start once these jobs have completed
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_id)]
    after_ok: Vec<JobNumber>,
    /// Start once these jobs have ended without completing
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_id)]
    after_not_ok: Vec<JobNumber>,
    /// Start once these jobs have ended, in any state
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_id)]
    after_any: Vec<JobNumber>,
    /// Start once these jobs have started
    #[arg(long, value_name = "ID[,ID]", value_delimiter = ',', value_parser = parse_id)]
    after_start: Vec<JobNumber>,
    /// Start each task once the task of the same index in this array has completed
    #[arg(long, value_name = "ID", value_parser = parse_id)]
    after_each: Option<JobNumber>,
    /// Start once your earlier jobs of the same name have ended
    #[arg(long)]
    singleton: bool,
}

impl Scheduling {
    pub fn apply(self, spec: &mut JobSpec) {
        let lists = [
            (After::Ok, &self.after_ok[..]),
            (After::NotOk, &self.after_not_ok),
            (After::Any, &self.after_any),
            (After::Start, &self.after_start),
            (After::EachOk, self.after_each.as_slice()),
        ];
        lists.into_iter().for_each(|(after, ids)| ids.iter().for_each(|&id| spec.depend(after, id)));
        self.partition.into_iter().for_each(|name| spec.partitions = vec![name]);
        spec.request.begin = self.begin.or(spec.request.begin);
        spec.request.held |= self.hold;
        spec.request.singleton |= self.singleton;
        let class = spec.class();
        class.priority = self.priority.unwrap_or(class.priority);
        class.preemptible |= self.preemptible;
        class.qos = self.qos.or(class.qos.take());
        class.payer.account = self.account.or(class.payer.account.take());
        self.constraint.into_iter().for_each(|features| class.needs.features = features);
    }
}

pub fn priority() -> RangedI64ValueParser<i16> {
    clap::value_parser!(i16).range(i64::from(*limits::PRIORITY.start())..=i64::from(*limits::PRIORITY.end()))
}
