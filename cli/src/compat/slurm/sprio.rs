//! `sprio`: the order in which waiting jobs get their turns, and what it follows from.

use std::{env, process::ExitCode};

use anyhow::Result;
use peerq_api::request::ListShares;
use peerq_model::{CLUSTER_NAME, RuleKind};

use super::{
    filter::Filter,
    format::{Field, Format, or_null, sort},
    job_fields as fields,
    job_lookups::add_turns,
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, parse_ids, reject},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-o --format=, -j --job --jobs=, -l --long, -h --noheader, -n --norm, -p --partition=, -S --sort=, \
        -u --users --user="],
    ignored: "-M --cluster --clusters=, --federation, --local, --sibling, -v --verbose",
    refused: &[("-w --weights", "the order of the queue is not a weighted sum; `peerq why ID` says who is ahead")],
};

const DEFAULT_FORMAT: &str = "%.15i %9r %.10Y %.10S %.10A %.10F %.10P %.10Q";
const NORM_FORMAT: &str = "%.15i %9r %10y %10a %10f %10p %10q";
const LONG_FORMAT: &str = "%.15i %9r %.8u %.8o %.10Y %.10S %.10A %.10B %.10F %.10J %.10P %.10n %.10Q %.11N %.20T";

/// Indexes into [`Waiting::factors`]. The age and the head start of fair share are in minutes.
const PRIORITY: usize = 0;
const AGE: usize = 1;
const FAIR_SHARE: usize = 2;
const PARTITION: usize = 3;
const QOS: usize = 4;

struct Waiting {
    row: JobRow,
    factors: [i64; 5],
    /// Of each factor, among all that wait.
    highest: [i64; 5],
}

const FIELDS: &[Field<Waiting>] = &[
    ('i', "JobID", "JOBID", |it| it.row.job.id.to_string()),
    ('r', "Partition", "PARTITION", |it| it.row.queue().into()),
    ('u', "User", "USER", |it| it.row.job.user.clone()),
    ('o', "Account", "ACCOUNT", |it| or_null(it.row.job.account.as_ref())),
    ('n', "QOSName", "QOSNAME", |it| or_null(it.row.job.qos.as_ref())),
    ('c', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    ('N', "Nice", "NICE", |it| (-it.row.job.priority).to_string()),
    ('Y', "Priority", "PRIORITY", |it| it.factors[PRIORITY].to_string()),
    ('y', "PriorityNorm", "PRIORITY", |it| it.normalized(PRIORITY)),
    ('A', "Age", "AGE", |it| it.factors[AGE].to_string()),
    ('a', "AgeNorm", "AGE", |it| it.normalized(AGE)),
    ('F', "FairShare", "FAIRSHARE", |it| it.factors[FAIR_SHARE].to_string()),
    ('f', "FairShareNorm", "FAIRSHARE", |it| it.normalized(FAIR_SHARE)),
    ('P', "PartitionFactor", "PARTITION", |it| it.factors[PARTITION].to_string()),
    ('p', "PartitionNorm", "PARTITION", |it| it.normalized(PARTITION)),
    ('Q', "QOS", "QOS", |it| it.factors[QOS].to_string()),
    ('q', "QOSNorm", "QOS", |it| it.normalized(QOS)),
    // These play no part in the order.
    ('S', "Site", "SITE", |_| "0".into()),
    ('B', "Assoc", "ASSOC", |_| "0".into()),
    ('b', "AssocNorm", "ASSOC", |_| "0.0000000".into()),
    ('J', "JobSize", "JOBSIZE", |_| "0".into()),
    ('j', "JobSizeNorm", "JOBSIZE", |_| "0.0000000".into()),
    ('T', "Tres", "TRES", |_| String::new()),
    ('t', "TresNorm", "TRES", |_| String::new()),
];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    if let Some(stray) = args.operands.first() {
        reject!("Unrecognized option: {stray}", remedy = "-j {stray}");
    }
    let default = || match env::var("SPRIO_FORMAT") {
        _ if args.has("--norm") => NORM_FORMAT.into(),
        _ if args.has("--long") => LONG_FORMAT.into(),
        given => given.unwrap_or(DEFAULT_FORMAT.into()),
    };
    let format = Format::given(args, FIELDS).unwrap_or_else(|| Format::of_letters(&default(), FIELDS))?;
    let keys = Format::of_sort_keys(&[args.list("--sort"), vec!["i"]].concat(), FIELDS)?;
    let (filter, ids) = (Filter::of(args)?, parse_ids(&args.list("--jobs"))?);
    let mut waiting = waiting(&Daemon::find()?)?;
    waiting.retain(|it| filter.admits(&it.row) && (ids.is_empty() || ids.iter().any(|id| id.0 == it.row.number())));
    sort(&mut waiting, &keys, |_, _| None);
    format.print_table(out, &waiting, args)?;
    Ok(ExitCode::SUCCESS)
}

fn waiting(daemon: &Daemon) -> Result<Vec<Waiting>> {
    let (rules, shares, now_ms) = (daemon.settings()?.rules, daemon.call(&ListShares)?, fields::now_ms());
    // An array that runs may have tasks that wait.
    let as_waiting = |job| JobRow { state: Default::default(), ..JobRow::whole(job) };
    let mut rows: Vec<JobRow> = daemon.unfinished_jobs()?.into_iter().map(as_waiting).collect();
    add_turns(daemon, &mut rows, false)?;
    let of_rule = |kind, name: &Option<String>| Some(rules.get(&kind)?.get(name.as_ref()?)?.priority);
    let with_factors = |row: JobRow| {
        let (job, mut factors) = (&row.job, [0; 5]);
        let share = shares.iter().find(|share| share.user == job.user && share.account == job.account);
        factors[PRIORITY] = fields::priority(&row).into();
        factors[AGE] = (now_ms.saturating_sub(job.submitted_ms) / 60_000).cast_signed();
        factors[FAIR_SHARE] = share.map_or(0, |share| share.head_start_s / 60).cast_signed();
        factors[PARTITION] = of_rule(RuleKind::Partition, &job.partition).unwrap_or(0).into();
        factors[QOS] = of_rule(RuleKind::Qos, &job.qos).unwrap_or(0).into();
        Waiting { row, factors, highest: factors }
    };
    let mut all: Vec<Waiting> = rows.into_iter().filter(|row| row.turn.is_some()).map(with_factors).collect();
    let highest = std::array::from_fn(|factor| all.iter().map(|it| it.factors[factor]).max().unwrap_or(0));
    all.iter_mut().for_each(|it| it.highest = highest);
    Ok(all)
}

impl Waiting {
    fn normalized(&self, factor: usize) -> String {
        format!("{:.7}", self.factors[factor].max(0) as f64 / self.highest[factor].max(1) as f64)
    }
}
