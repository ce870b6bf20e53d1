//! `sacct`, from the queue and the cluster's records.

use std::{io::Write, process::ExitCode, rc::Rc};

use anyhow::Result;
use jiff::{Zoned, civil::Time};
use nix::unistd::geteuid;
use peerq_api::{
    EndedJobs, history,
    request::{GetScript, ListJobs, ShowDetails},
};
use peerq_gossip::WallTime;
use peerq_model::{CLUSTER_NAME, ErrorKind, JobState};

use super::{
    accounting_table::{AccountingTable, Field},
    filter::Filter,
    format::{date, long_time, size},
    job_fields as fields,
    step_fields::Step,
    values::parse_time,
};
use crate::{
    client::{Daemon, MAX_LISTED, USER_NAME},
    compat::common::{
        Args, JobRow, Stdout, Style, Syntax, expand_arrays, invalid, last_attempts, parse_ids, reject,
        split_by_attempt, wall_time,
    },
    output::{Gaps, print_bytes, render::command_line},
    spec::Selection,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        "-A --accounts --account=, -X --allocations, -a --allusers, -B --batch-script, -b --brief, --delimiter=, \
        -E --endtime=, -o --fields --format=, -e --helpformat, -j --job --jobs=, --name=, -N --nodelist=, \
        -n --noheader, -p --parsable, -P --parsable2, -r --partition=, -q --qos=, -S --starttime=, \
        -s --state --states=, -u --uid --user=",
    ],
    ignored: "-L --allclusters, -M --cluster --clusters=, -D --duplicates, --federation, --local, -v --verbose",
    refused: &[
        ("--json, --yaml, -l --long", "use --format, or `peerq jobs --all --json`"),
        ("--env-vars", "a job's environment may hold secrets, so it is never shown"),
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
    ("ReqCPUS", 8, |row| fields::asked_cpus(row).to_string()),
    ("NNodes", 8, |row| row.job.node_count.to_string()),
    ("NTasks", 8, fields::ranks),
    ("NodeList", 15, |row| if row.nodes.is_empty() { "None assigned".into() } else { fields::nodes(row) }),
    ("ReqMem", 10, |row| fields::asked_memory(row).unwrap_or_default()),
    ("ReqTRES", 10, fields::asked_tres),
    ("AllocTRES", 10, |row| row.started_ms.map(|_| fields::tres(row)).unwrap_or_default()),
    ("Submit", 19, |row| date(Some(row.job.submitted_ms), "")),
    ("Start", 19, |row| date(row.started_ms, "Unknown")),
    ("End", 19, |row| date(row.ended_ms(), "Unknown")),
    ("Elapsed", 10, |row| long_time(row.elapsed_s())),
    ("ElapsedRaw", 10, |row| row.elapsed_s().to_string()),
    ("Timelimit", 10, |row| row.job.time_limit_s.map_or("UNLIMITED".into(), long_time)),
    ("CPUTime", 10, |row| long_time(row.elapsed_s() * row.all_cpus())),
    ("CPUTimeRAW", 10, |row| (row.elapsed_s() * row.all_cpus()).to_string()),
    ("TotalCPU", 10, |row| long_time(row.usage().and_then(|it| it.cpu_time_ms).unwrap_or(0) / 1000)),
    ("MaxRSS", 10, |row| row.usage().and_then(|it| it.peak_mem_mib).map(size).unwrap_or_default()),
    ("WorkDir", 20, |row| row.job.workdir.clone()),
    ("SubmitLine", 20, |row| row.command.as_deref().unwrap_or_default().into()),
    // Slurm puts this in the state, as "CANCELLED by UID", which Snakemake would take for a job that has not ended.
    ("CancelledBy", 11, |row| match row.state {
        JobState::Cancelled => row.cancelled_by().unwrap_or(&row.job.user).into(),
        _ => String::new(),
    }),
];
/// These need the record of each of an array's finished tasks.
const PER_TASK: &str = "Reason ExitCode AllocCPUS NCPUS NodeList ReqMem ReqTRES AllocTRES Start End Elapsed ElapsedRaw \
    CPUTime CPUTimeRAW TotalCPU MaxRSS CancelledBy";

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
    let (table, daemon, mut gaps) = (AccountingTable::new(&names, FIELDS, args)?, Daemon::find()?, Gaps::default());
    let shows = |names: &str| table.columns.iter().any(|field| names.split(' ').any(|name| name == field.0));
    if args.has("--batch-script") && args.list("--jobs").is_empty() {
        reject!("--batch-script needs the ids of jobs", remedy = "-j ID");
    }

    let filter = Filter::of(args)?;
    let mut rows = select_rows(&daemon, args, &filter, &mut gaps)?;
    rows.retain(|row| filter.admits_state(row));
    let has_steps = !args.has("--allocations") && !args.has("--batch-script");
    let has_tasks = shows(PER_TASK) || args.has("--nodelist");
    let looked_up = rows.iter().filter(|row| has_steps || (has_tasks && row.tasks.is_some()));
    let attempts = last_attempts(&daemon, looked_up, &mut gaps)?;
    let mut rows = split_by_attempt(rows, &attempts);
    rows.retain(|row| filter.admits(row));
    if args.has("--batch-script") {
        print_scripts(&daemon, &rows, !args.has("--noheader"), &mut gaps)?;
        return Ok(gaps.report());
    } else if shows("SubmitLine") {
        add_commands(&daemon, &mut rows, &mut gaps)?;
    }
    table.print_header(out)?;
    for row in fields::by_task(rows, false) {
        table.print_line(out, |field| field.2(&row))?;
        if let Some(last) = attempts.get(&(row.job.id, row.task())).filter(|_| has_steps && row.state.is_final()) {
            for step in Step::all(&row, &last.steps) {
                table.print_line(out, |field| step.field(field.0))?;
            }
        }
    }
    out.flush()?;
    Ok(gaps.report())
}

/// Without ids, the user's own jobs since midnight. The filter has yet to be applied in full.
fn select_rows(daemon: &Daemon, args: &Args, filter: &Filter, gaps: &mut Gaps) -> Result<Vec<JobRow>> {
    let (mut ids, now) = (parse_ids(&args.list("--jobs"))?, Zoned::now());
    let midnight = now.with().time(Time::midnight()).build()?;
    let bound = |name| {
        // A time of day is today's, even if it is past.
        let from = |text: &str| if text.starts_with("now") { &now } else { &midnight };
        args.value(name).map(|text| parse_time(text, from(text))).transpose()
    };
    let start = bound("--starttime")?.or(wall_time(&midnight).filter(|_| ids.is_empty())).map_or(0, |time| time.0);
    let end = bound("--endtime")?.map_or(u64::MAX, |time| time.0);
    if !ids.is_empty() {
        // A job that is named twice has one row.
        ids.sort_by_key(|id| (id.0, id.1));
        ids.dedup_by(|next, kept| next.0 == kept.0 && (kept.1.is_none() || next.1 == kept.1));
        let mut rows = named_rows(daemon, &ids, gaps)?;
        rows.retain(|row| row.job.submitted_ms <= end && row.job.ended_ms.is_none_or(|ended| ended >= start));
        return Ok(rows);
    }
    let mut filter =
        history::Filter { since: WallTime(start), until: WallTime(end.saturating_add(1)), ..filter.for_node() };
    if !args.has("--allusers") && !args.has("--user") && !geteuid().is_root() {
        filter.users = vec![USER_NAME.clone()];
    }
    let request = ListJobs { filter, ended: EndedJobs::All, latest: Some(MAX_LISTED) };
    let (jobs, listed) = daemon.jobs(&request)?;
    let too_many = || invalid!("it has only the latest {MAX_LISTED} finished jobs", remedy = "an earlier --endtime");
    gaps.add_reason(listed.incomplete.or(listed.has_earlier.then(too_many)));
    Ok(expand_arrays(daemon, jobs)?)
}

/// A job that is unknown, or whose record cannot be reached, does not hide the others.
fn named_rows(daemon: &Daemon, ids: &[Selection], gaps: &mut Gaps) -> Result<Vec<JobRow>> {
    let mut rows = Vec::new();
    for &Selection(number, tasks) in ids {
        match daemon.job(number) {
            Err(error) if error.kind == ErrorKind::UnknownJob => gaps.add_error(error.within("error")),
            Err(error) if error.kind == ErrorKind::Unavailable && ids.len() > 1 => gaps.add_reason(Some(error)),
            job => {
                let before = rows.len();
                rows.extend(expand_arrays(daemon, [job?])?.into_iter().filter_map(|row| row.within(tasks)));
                if rows.len() == before {
                    gaps.add_error(invalid!("error: job {number} has no such task", remedy = "-j {number}"));
                }
            }
        }
    }
    Ok(rows)
}

/// The node leaves a command out for anyone but the job's owner and admins.
fn add_commands(daemon: &Daemon, rows: &mut [JobRow], gaps: &mut Gaps) -> Result<()> {
    for rows in rows.chunk_by_mut(|one, next| one.job.id == next.job.id) {
        let request = ShowDetails { job: rows[0].number(), task: None, with_command: true, with_attempts: false };
        let details = daemon.call(&request)?;
        gaps.add_reason(details.incomplete);
        let line: Option<Rc<str>> = details.command.map(|words| command_line(&words).into());
        rows.iter_mut().for_each(|row| row.command = line.clone());
    }
    Ok(())
}

fn print_scripts(daemon: &Daemon, rows: &[JobRow], has_headings: bool, gaps: &mut Gaps) -> Result<()> {
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        let job = rows[0].number();
        let script = match daemon.call(&GetScript { job }).map_err(|error| error.to_error()) {
            Ok(script) => script.into_vec(),
            Err(error) if error.kind == ErrorKind::NotFound => b"NONE\n".into(),
            Err(error) => {
                gaps.add_error(error.within("error"));
                continue;
            }
        };
        if has_headings {
            print_bytes(format!("Batch Script for {job}\n{}\n", "-".repeat(80)).as_bytes())?;
        }
        print_bytes(&script)?;
        if !script.ends_with(b"\n") {
            print_bytes(b"\n")?;
        }
    }
    Ok(())
}
