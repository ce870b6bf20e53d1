//! `sacct`, from the queue and the cluster's records.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use itertools::Itertools;
use peerq_api::request::GetScript;
use peerq_model::{ErrorKind, JobState};

use super::{
    accounting_fields::FIELDS,
    accounting_query::{Attempts, Query},
    accounting_table::{AccountingTable, title},
    format::set_units,
    job_fields as fields,
    job_lookups::add_commands,
    json,
    steps::Line,
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, reject, split_by_attempt},
    output::{Gaps, print_bytes},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A --accounts --account=, -X --allocations, -a --allusers, --array, -B --batch-script, -b --brief, \
        --delimiter=, -D --duplicates, \
        -E --endtime=, --expand-patterns, -o --fields --format=, -e --helpformat, -j --job --jobs=, \
        --yaml --json?, -l --long, --name=, -I --ncpus=, -i --nnodes=, --noconvert, -N --nodelist=, -n --noheader, \
        -p --parsable, -P --parsable2, -r --partition=, -q --qos=, -S --starttime=, -s --state --states=, \
        -K --timelimit-max=, -k --timelimit-min=, -T --truncate, --units=, -u --uid --user="],
    ignored: "-L --allclusters, -M --cluster --clusters=, --federation, --local, -v --verbose",
    refused: &[("--env-vars", "a job's environment may hold secrets, so it is never shown")],
};

const DEFAULT_FORMAT: &str = "JobID JobName Partition Account AllocCPUS State ExitCode";
const BRIEF_FORMAT: &str = "JobID State ExitCode";
const LONG_FORMAT: &str = "JobID JobIDRaw JobName Partition MaxVMSize MaxVMSizeNode MaxVMSizeTask AveVMSize MaxRSS \
    MaxRSSNode MaxRSSTask AveRSS MaxPages MaxPagesNode MaxPagesTask AvePages MinCPU MinCPUNode MinCPUTask AveCPU NTasks \
    AllocCPUS Elapsed State ExitCode AveCPUFreq ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov ReqMem ConsumedEnergy \
    MaxDiskRead MaxDiskReadNode MaxDiskReadTask AveDiskRead MaxDiskWrite MaxDiskWriteNode MaxDiskWriteTask AveDiskWrite \
    ReqTRES AllocTRES TRESUsageInAve TRESUsageInMax TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMin \
    TRESUsageInMinNode TRESUsageInMinTask TRESUsageInTot TRESUsageOutMax TRESUsageOutMaxNode TRESUsageOutMaxTask \
    TRESUsageOutAve TRESUsageOutTot";

/// These need no record of an attempt, even for an array's tasks. Workflow engines poll them.
const WITHOUT_ATTEMPTS: &str = "JobID JobIDRaw JobName State User UID Account QOS Comment Submit";
/// These need it even for a job that is no array.
const FROM_ATTEMPTS: &str = "Elapsed ElapsedRaw Suspended CPUTime CPUTimeRAW TotalCPU DerivedExitCode";
const WITH_PATHS: &str = "WorkDir StdIn StdOut StdErr";

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    if let Some(stray) = args.operands.first() {
        reject!("Unknown arguments: {stray}", remedy = "-j {stray}");
    } else if args.has("--helpformat") {
        FIELDS.iter().try_for_each(|field| writeln!(out, "{}", title(field)))?;
        return Ok(ExitCode::SUCCESS);
    } else if args.has("--batch-script") && args.list("--jobs").is_empty() {
        reject!("--batch-script needs the ids of jobs", remedy = "-j ID");
    }
    set_units(args)?;
    let from_variable = std::env::var("SACCT_FORMAT").unwrap_or(DEFAULT_FORMAT.into());
    let table = AccountingTable::new(&column_names(args, &from_variable), &FIELDS, args)?;
    let (query, daemon, mut gaps, is_json) = (Query::of(args)?, Daemon::find()?, Gaps::default(), args.has("--json"));
    if args.has("--batch-script") {
        query.for_each_page(&daemon, true, &mut gaps, |mut rows, gaps| {
            rows.retain(|row| query.filter.admits(row));
            print_scripts(&daemon, &rows, !args.has("--noheader"), gaps)
        })?;
        return Ok(gaps.report());
    }

    let has_steps = !args.has("--allocations");
    let of_all = has_steps || is_json || args.has("--duplicates") || table.shows(FROM_ATTEMPTS);
    let is_plain = table.columns.iter().all(|field| WITHOUT_ATTEMPTS.split(' ').any(|it| it == field.0));
    let has_parts = |row: &JobRow| row.tasks.is_some() || row.job.node_count > 1;
    let is_needed = |row: &&JobRow| of_all || (has_parts(row) && (!is_plain || query.turns_on_tasks(row)));
    let (admits, has_commands) = (query.admitter()?, is_json || table.shows("SubmitLine"));
    let window = args.has("--truncate").then(|| query.period.clone().into_inner());
    let steps = |line: &Line| if has_steps { line.steps() } else { Vec::new() };
    let (mut finder, mut for_json, mut is_begun) = (Attempts::default(), Vec::new(), is_json);
    query.for_each_page(&daemon, !is_json && !table.shows(WITH_PATHS), &mut gaps, |rows, gaps| {
        let mut attempts = finder.ended(&query, &daemon, rows.iter().filter(is_needed).collect(), gaps)?;
        let mut rows = fields::by_task(split_by_attempt(rows, &attempts), args.has("--array"));
        rows.retain(&admits);
        if of_all {
            attempts.extend(finder.running(&query, &daemon, &rows)?);
        }
        if has_commands {
            add_commands(&daemon, &mut rows, gaps)?;
        }
        let mut lines = Vec::from_iter(rows.into_iter().map(|row| Line { window, ..Line::of(row, &attempts) }));
        if args.has("--duplicates") {
            lines = with_earlier_attempts(&daemon, lines, gaps)?;
        }
        lines.retain(|line| query.admits_state(line));
        if is_json {
            for_json.append(&mut lines);
        } else if !lines.is_empty() && !std::mem::replace(&mut is_begun, true) {
            table.print_header(out)?;
        }
        for mut line in lines {
            for step in [None].into_iter().chain(steps(&line).into_iter().map(Some)) {
                line.step = step;
                if query.named.admits(&line) {
                    table.print_row(out, &line)?;
                }
            }
        }
        Ok(())
    })?;
    if is_json {
        json::print(out, "jobs", for_json.iter().map(|line| json::recorded_job(line, steps(line))))?;
    } else if !is_begun {
        table.print_header(out)?;
    }
    out.flush()?;
    Ok(gaps.report())
}

fn with_earlier_attempts(daemon: &Daemon, lines: Vec<Line>, gaps: &mut Gaps) -> Result<Vec<Line>> {
    let several =
        lines.iter().map(|line| &line.row).filter(|row| row.job.attempt > u32::from(row.state != JobState::Pending));
    let earlier = daemon.all_attempts(&several.map(JobRow::number).dedup().collect_vec(), gaps)?;
    let with_earlier = |line: Line| {
        let attempts = earlier.get(&(line.row.job.id, line.row.task())).into_iter().flatten();
        attempts.filter_map(|attempt| line.at_earlier(attempt)).collect_vec().into_iter().chain([line])
    };
    Ok(lines.into_iter().flat_map(with_earlier).collect())
}

/// `-b`, `-l` and `-o` add up.
fn column_names<'a>(args: &'a Args, default: &'a str) -> Vec<&'a str> {
    let ready_made = [("--brief", BRIEF_FORMAT), ("--long", LONG_FORMAT)].into_iter().filter(|it| args.has(it.0));
    let mut names: Vec<&str> = ready_made.map(|(_, names)| names).chain(args.list("--format")).collect();
    if names.is_empty() {
        names.extend(default.split(','));
    }
    let has_all = names.iter().any(|name| name.eq_ignore_ascii_case("all"));
    if has_all { FIELDS.iter().map(title).collect() } else { names }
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
