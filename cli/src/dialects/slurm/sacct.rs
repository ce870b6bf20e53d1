//! `sacct`, from the finished jobs that gossip keeps on every node.

use std::{ffi::OsString, io::Write, process::ExitCode};

use anyhow::{Error, Result, bail};
use jiff::{Zoned, civil::Time};
use nix::unistd::geteuid;
use peerq_api::{Reply, Request};
use peerq_gossip::WallTime;
use peerq_placement::model::CLUSTER_NAME;

use super::{
    format::{date, long_time, size},
    job_words as words,
    listing::{Field, Listing},
    selecting::{Filter, parse_ids},
    values::moment,
};
use crate::{
    dialects::{
        Command,
        rows::{Row, stdout},
        syntax::{Given, Style, Syntax},
        values::wall_time,
    },
    home::Home,
    survey::is_own,
};

pub const COMMAND: Command = Command { name: "sacct", operands: "", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-A --accounts --account=, -X --allocations, -a --allusers, -b --brief, --delimiter=, -E --endtime=, \
              -o --fields --format=, -e --helpformat, -j --job --jobs=, --name=, -N --nodelist=, -n --noheader, \
              -p --parsable, -P --parsable2, -r --partition=, -q --qos=, -S --starttime=, -s --state --states=, \
              -u --uid --user="],
    idle: "-L --allclusters, -M --cluster --clusters=, -D --duplicates, --federation, --local, -v --verbose",
    refused: &[
        ("--json, --yaml, -l --long", "use --format, or `peerq jobs --all --json`"),
        ("-B --batch-script, --env-vars", "they are dropped when a job ends"),
        ("--noconvert, -T --truncate, --units=", "use `peerq jobs --all --json`, which has plain numbers"),
    ],
};

const FIELDS: &[Field<Row>] = &[
    ("JobID", -12, words::id),
    ("JobIDRaw", -12, words::raw_id),
    ("JobName", 10, |row| row.job.name.clone()),
    ("User", 9, |row| row.job.user.clone()),
    ("UID", 6, |row| row.job.uid.to_string()),
    ("Partition", 10, |row| row.queue().into()),
    ("Account", 10, |row| row.job.account.clone().unwrap_or_default()),
    ("QOS", 10, |row| row.job.qos.clone().unwrap_or_default()),
    ("Cluster", 10, |_| CLUSTER_NAME.into()),
    ("Comment", 14, |row| row.job.comment.clone().unwrap_or_default()),
    ("State", 10, words::state),
    ("Reason", 22, words::reason),
    ("ExitCode", 8, words::exit_code),
    ("AllocCPUS", 10, |row| row.all_cpus().to_string()),
    ("NCPUS", 10, |row| row.all_cpus().to_string()),
    ("ReqCPUS", 8, |row| row.all_cpus().to_string()),
    ("NNodes", 8, |row| row.job.node_count.to_string()),
    ("NTasks", 8, words::ranks),
    ("NodeList", 15, |row| if row.nodes.is_empty() { "None assigned".into() } else { words::nodes(row) }),
    ("ReqMem", 10, |row| words::all_memory(row).unwrap_or_default()),
    ("ReqTRES", 10, words::tres),
    ("AllocTRES", 10, |row| row.started_ms.map(|_| words::tres(row)).unwrap_or_default()),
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
/// For these, an array's finished task has to be asked about by itself.
const OF_RUNNER: [&str; 11] = [
    "ExitCode",
    "NodeList",
    "AllocTRES",
    "Start",
    "End",
    "Elapsed",
    "ElapsedRaw",
    "CPUTime",
    "CPUTimeRAW",
    "TotalCPU",
    "MaxRSS",
];

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, mut out) = (SYNTAX.read(words)?, stdout());
    if let Some(stray) = given.operands.first() {
        bail!("Unknown arguments: {stray}\ntry: -j {stray}");
    } else if given.has("--helpformat") {
        FIELDS.iter().try_for_each(|field| writeln!(out, "{}", field.0))?;
        return Ok(out.flush().map(|()| ExitCode::SUCCESS)?);
    }
    let usual = if given.has("--brief") {
        "JobID State ExitCode"
    } else {
        "JobID JobName Partition Account AllocCPUS State ExitCode"
    };
    let names = if given.has("--format") { given.list("--format") } else { vec![usual] };
    let (listing, home) = (Listing::new(&names, FIELDS, &given)?, Home::find()?);
    let rows = words::by_task(choose(&home, &given)?, false);
    listing.print_heading(&mut out)?;
    let needs_runner = listing.columns.iter().any(|field| OF_RUNNER.contains(&field.0));
    for mut row in rows {
        if let Some(task) = row.task().filter(|_| needs_runner && row.state.is_final())
            && let Reply::Job(job) = home.ask(&Request::Task { job: row.number(), task, waits: false })?
        {
            row = Row { tasks: row.tasks, ..Row::whole(*job) };
        }
        listing.print_row(&mut out, &row)?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Without ids, the user's own jobs since midnight.
fn choose(home: &Home, given: &Given) -> Result<Vec<Row>> {
    let (filter, mut ids, now) = (Filter::of(given)?, parse_ids(&given.list("--jobs"))?, Zoned::now());
    let midnight = now.with().time(Time::midnight()).build()?;
    let bound = |name| {
        // A time of day is today's, even if it is past.
        let from = |text: &str| if text.starts_with("now") { &now } else { &midnight };
        given.value(name).map(|text| moment(text, from(text))).transpose().map_err(Error::msg)
    };
    let start = bound("--starttime")?.or(wall_time(&midnight).filter(|_| ids.is_empty())).map_or(0, |time| time.0);
    let end = bound("--endtime")?.map_or(u64::MAX, |time| time.0);
    let mut rows = Vec::new();
    if ids.is_empty() {
        let is_open = given.has("--allusers") || given.has("--user") || geteuid().is_root();
        let is_recent = |job: &peerq_api::JobView| job.ended_ms.is_none_or(|ended| ended >= start);
        rows = home.rows(home.jobs(true)?.into_iter().filter(|job| is_recent(job) && (is_open || is_own(job))))?;
    }
    // A job that is named twice has one row.
    ids.sort_by_key(|id| (id.0, id.1));
    ids.dedup_by(|next, kept| next.0 == kept.0 && (kept.1.is_none() || next.1 == kept.1));
    let mut is_whole = !ids.is_empty();
    for id in ids {
        let found = home.rows_of(id)?;
        is_whole &= !found.is_empty();
        rows.extend(found);
    }
    if !is_whole {
        home.warn_of_pruned(WallTime(start), "jobs that ended")?;
    }
    rows.retain(|row| {
        filter.admits(row) && row.job.submitted_ms <= end && row.job.ended_ms.is_none_or(|it| it >= start)
    });
    Ok(rows)
}
