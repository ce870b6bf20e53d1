//! `sacct`, from the finished jobs that every node keeps.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use jiff::{Zoned, civil::Time};
use nix::unistd::geteuid;
use peerq_api::JobView;
use peerq_gossip::WallTime;
use peerq_model::CLUSTER_NAME;

use super::{
    accounting_table::{AccountingTable, Field},
    filter::Filter,
    format::{date, long_time, size},
    job_fields as fields,
    values::parse_time,
};
use crate::{
    client::{Daemon, is_own},
    compat::common::{Args, JobRow, Stdout, Style, Syntax, expand_arrays, parse_ids, reject, rows_of_all, wall_time},
    spec::JobRef,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        "-A --accounts --account=, -X --allocations, -a --allusers, -b --brief, --delimiter=, -E --endtime=, \
        -o --fields --format=, -e --helpformat, -j --job --jobs=, --name=, -N --nodelist=, -n --noheader, \
        -p --parsable, -P --parsable2, -r --partition=, -q --qos=, -S --starttime=, -s --state --states=, \
        -u --uid --user=",
    ],
    ignored: "-L --allclusters, -M --cluster --clusters=, -D --duplicates, --federation, --local, -v --verbose",
    refused: &[
        ("--json, --yaml, -l --long", "use --format, or `peerq jobs --all --json`"),
        ("-B --batch-script, --env-vars", "a job's script and environment are not kept after it ends"),
        ("--noconvert, -T --truncate, --units=", "use `peerq jobs --all --json`, which has plain numbers"),
    ],
};

const FIELDS: &[Field<JobRow>] = &[
    ("JobID", -12, fields::id),
    ("JobIDRaw", -12, fields::raw_id),
    ("JobName", 10, |row| row.job.name.clone()),
    ("User", 9, |row| row.job.user.clone()),
    ("UID", 6, |row| row.job.uid.to_string()),
    ("Partition", 10, |row| row.queue().into()),
    ("Account", 10, |row| row.job.account.clone().unwrap_or_default()),
    ("QOS", 10, |row| row.job.qos.clone().unwrap_or_default()),
    ("Cluster", 10, |_| CLUSTER_NAME.into()),
    ("Comment", 14, |row| row.job.comment.clone().unwrap_or_default()),
    ("State", 10, fields::state),
    ("Reason", 22, fields::reason),
    ("ExitCode", 8, fields::exit_code),
    ("AllocCPUS", 10, |row| row.all_cpus().to_string()),
    ("NCPUS", 10, |row| row.all_cpus().to_string()),
    ("ReqCPUS", 8, |row| row.all_cpus().to_string()),
    ("NNodes", 8, |row| row.job.node_count.to_string()),
    ("NTasks", 8, fields::ranks),
    ("NodeList", 15, |row| if row.nodes.is_empty() { "None assigned".into() } else { fields::nodes(row) }),
    ("ReqMem", 10, |row| fields::all_memory(row).unwrap_or_default()),
    ("ReqTRES", 10, fields::tres),
    ("AllocTRES", 10, |row| row.started_ms.map(|_| fields::tres(row)).unwrap_or_default()),
    ("Submit", 19, |row| date(Some(row.job.submitted_ms), "")),
    ("Start", 19, |row| date(row.started_ms, "Unknown")),
    ("End", 19, |row| date(row.ended_ms(), "Unknown")),
    ("Elapsed", 10, |row| long_time(row.elapsed_s())),
    ("ElapsedRaw", 10, |row| row.elapsed_s().to_string()),
    ("Timelimit", 10, |row| row.job.time_limit_s.map_or("UNLIMITED".into(), long_time)),
    ("CPUTime", 10, |row| long_time(row.elapsed_s() * row.all_cpus())),
    ("CPUTimeRAW", 10, |row| (row.elapsed_s() * row.all_cpus()).to_string()),
    ("TotalCPU", 10, |row| long_time(row.job.usage.as_ref().and_then(|it| it.cpu_time_ms).unwrap_or(0) / 1000)),
    ("MaxRSS", 10, |row| row.job.usage.as_ref().and_then(|it| it.peak_mem_mib).map(size).unwrap_or_default()),
    ("WorkDir", 20, |row| row.job.workdir.clone()),
];
/// For these, an array's finished task has to be looked up by itself.
const PER_TASK: &str = "ExitCode NodeList AllocTRES Start End Elapsed ElapsedRaw CPUTime CPUTimeRAW TotalCPU MaxRSS";

const DEFAULT_FORMAT: &str = "JobID JobName Partition Account AllocCPUS State ExitCode";
const BRIEF_FORMAT: &str = "JobID State ExitCode";

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    if let Some(stray) = args.operands.first() {
        reject!("Unknown arguments: {stray}", remedy = "-j {stray}");
    } else if args.has("--helpformat") {
        FIELDS.iter().try_for_each(|field| writeln!(out, "{}", field.0))?;
        return Ok(ExitCode::SUCCESS);
    }
    let default = if args.has("--brief") { BRIEF_FORMAT } else { DEFAULT_FORMAT };
    let names = if args.has("--format") { args.list("--format") } else { vec![default] };
    let (table, daemon) = (AccountingTable::new(&names, FIELDS, args)?, Daemon::find()?);
    let mut rows = fields::by_task(select_rows(&daemon, args)?, false);
    let needs_lookup = table.columns.iter().any(|field| PER_TASK.split(' ').any(|name| name == field.0));
    for row in rows.iter_mut().filter(|row| needs_lookup && row.state.is_final() && row.task().is_some()) {
        let job = daemon.show(JobRef(row.number(), row.task()))?;
        *row = JobRow { tasks: row.tasks.take(), ..JobRow::whole(job) };
    }
    table.print(out, &rows)?;
    Ok(ExitCode::SUCCESS)
}

/// Without ids, the user's own jobs since midnight.
fn select_rows(daemon: &Daemon, args: &Args) -> Result<Vec<JobRow>> {
    let (filter, mut ids, now) = (Filter::of(args)?, parse_ids(&args.list("--jobs"))?, Zoned::now());
    let midnight = now.with().time(Time::midnight()).build()?;
    let bound = |name| {
        // A time of day is today's, even if it is past.
        let from = |text: &str| if text.starts_with("now") { &now } else { &midnight };
        args.value(name).map(|text| parse_time(text, from(text))).transpose()
    };
    let start = bound("--starttime")?.or(wall_time(&midnight).filter(|_| ids.is_empty())).map_or(0, |time| time.0);
    let end = bound("--endtime")?.map_or(u64::MAX, |time| time.0);
    // A job that is named twice has one row.
    ids.sort_by_key(|id| (id.0, id.1));
    ids.dedup_by(|next, kept| next.0 == kept.0 && (kept.1.is_none() || next.1 == kept.1));
    let (mut rows, missing) = rows_of_all(daemon, &ids)?;
    if ids.is_empty() {
        let shows_all = args.has("--allusers") || args.has("--user") || geteuid().is_root();
        let is_wanted = |job: &JobView| job.ended_ms.is_none_or(|ended| ended >= start) && (shows_all || is_own(job));
        rows = expand_arrays(daemon, daemon.jobs(true)?.into_iter().filter(is_wanted))?;
    }
    if ids.is_empty() || !missing.is_empty() {
        daemon.warn_of_pruned(WallTime(start), "jobs that ended")?;
    }
    rows.retain(|row| {
        filter.admits(row) && row.job.submitted_ms <= end && row.job.ended_ms.is_none_or(|it| it >= start)
    });
    Ok(rows)
}
