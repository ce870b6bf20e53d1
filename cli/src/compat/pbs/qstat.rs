//! `qstat`, in Torque's layouts.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use jiff::Timestamp;
use peerq_api::{PendingReason, history::Filter, request, text::printable};
use peerq_model::{CLUSTER_NAME, JobState};
use serde_json::{Map, Value, json};

use super::job_id::{UNKNOWN_JOB, job_id, parse_job};
use crate::{
    client::Daemon,
    compat::common::{
        Args, JobRow, Stdout, Style, Syntax, clock_text, columns, cut, expand_arrays, latest_jobs, local_time,
        non_empty, reject, rows_of, underline, unfinished_rows, with_attempts,
    },
    output::{Gaps, remark},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-1, -a, -B, -f, -F=, -H, -i, -J, -n, -p, -q, -Q, -r, -s, -t, -T, -u=, -w, -x"],
    ignored: "-e, -E, -G, -l, -M",
    refused: &[("-R", "disks are not reserved apart from jobs; use -f")],
};

/// Torque shows a finished job for this long, and OpenPBS not at all. Scripts poll until `qstat ID` fails.
const KEEP_COMPLETED_MS: u64 = 300_000;
/// OpenPBS exits with this status for a job that only `-x` shows.
const FINISHED_JOB: u8 = 35;

const PLAIN: [i8; 6] = [25, 16, 15, -8, 1, 5];
const ALTERNATE: [i8; 11] = [23, 11, 8, 16, -6, -5, -6, -9, -9, 1, -9];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    if args.has("-q") || args.has("-Q") {
        return print_queues(&daemon, args, out);
    } else if args.has("-B") {
        return print_server(&daemon, args, out);
    }
    let is_json = match args.value("-F") {
        Some(format) if !format.eq_ignore_ascii_case("json") => reject!("-F cannot be {format:?}", remedy = "-F json"),
        format => format.is_some(),
    };
    let mut gaps = Gaps::default();
    let (rows, failure) = select_rows(&daemon, args, &mut gaps)?;
    let rows = with_attempts(&daemon, rows, &mut gaps)?;
    let rows = rows.iter().flat_map(JobRow::each);
    if is_json {
        let jobs: Map<_, _> = rows.map(|row| (id(&row), nested(attributes(&row, args)))).collect();
        writeln!(out, "{:#}", json!({ "pbs_server": CLUSTER_NAME, "Jobs": jobs }))?;
    } else if args.has("-f") {
        for row in rows {
            writeln!(out, "Job Id: {}", id(&row))?;
            attributes(&row, args)
                .iter()
                .try_for_each(|(name, value)| writeln!(out, "    {name} = {}", printable(value)))?;
            writeln!(out)?;
        }
    } else {
        let is_alternate = ["-a", "-H", "-i", "-n", "-r", "-s", "-T", "-u"].iter().any(|option| args.has(option));
        for (index, row) in rows.enumerate() {
            if index == 0 {
                writeln!(out, "{}", heading(is_alternate, args))?;
            }
            writeln!(out, "{}", if is_alternate { alternate(&daemon, &row, args)? } else { plain(&row, args) })?;
        }
    }
    let status = gaps.report();
    Ok(failure.map_or(status, Into::into))
}

/// Also returns the exit status, if an id is not shown.
fn select_rows(daemon: &Daemon, args: &Args, gaps: &mut Gaps) -> Result<(Vec<JobRow>, Option<u8>)> {
    let (ids, queues): (Vec<&str>, Vec<&str>) =
        args.operands.iter().map(String::as_str).partition(|word| word.starts_with(|it: char| it.is_ascii_digit()));
    let (mut rows, mut failure) = (Vec::new(), None);
    if ids.is_empty() || !queues.is_empty() {
        let queues: Vec<_> = queues.iter().filter_map(|it| it.split('@').find(|_| !it.starts_with('@'))).collect();
        let known = daemon.queues()?;
        if let Some(unknown) = queues.iter().find(|name| !known.iter().any(|queue| queue.has_name(name))) {
            reject!("Unknown queue {unknown}", remedy = "`qstat -Q`");
        }
        let filter = Filter { users: args.list("-u").into_iter().map(Into::into).collect(), ..Filter::default() };
        let jobs = latest_jobs(daemon, filter, args.has("-x") || args.has("-H"), gaps)?;
        rows =
            if args.has("-t") { expand_arrays(daemon, jobs)? } else { jobs.into_iter().map(JobRow::whole).collect() };
        rows.retain(|row| {
            row.is_in(&queues)
                && args.admits("-u", &row.job.user)
                && (!args.has("-H") || row.state.is_final())
                && (!args.has("-i") || row.state == JobState::Pending)
                && (!args.has("-r") || row.is_live())
                && (!args.has("-J") || row.job.array.is_some())
        });
    }
    for word in ids {
        let id = parse_job(word)?;
        let found = match id.1.is_some() || args.has("-t") {
            true => rows_of(daemon, id)?,
            false => daemon.find_job(id.0)?.into_iter().map(JobRow::whole).collect(),
        };
        if found.is_empty() {
            remark(format_args!("Unknown Job Id {word}"));
            failure = Some(UNKNOWN_JOB);
        } else if !args.has("-x") && !args.has("-H") && found.iter().all(|row| has_left(row.job.ended_ms)) {
            remark(format_args!("{word} Job has finished, use -x or -H to obtain historical job information"));
            failure = Some(FINISHED_JOB);
        } else {
            rows.extend(found);
        }
    }
    Ok((rows, failure))
}

fn has_left(ended_ms: Option<u64>) -> bool {
    ended_ms.is_some_and(|ended| ended.saturating_add(KEEP_COMPLETED_MS) < Timestamp::now().as_millisecond() as u64)
}

pub fn id(row: &JobRow) -> String {
    let index = row.task().map(|task| task.to_string()).or(row.job.array.as_ref().map(|_| String::new()));
    job_id(row.job.id, index.as_deref())
}

/// Only PBS Pro has `-x` for finished jobs, and it calls them F.
pub fn state(row: &JobRow, args: &Args) -> &'static str {
    match row.state {
        JobState::Pending
            if row.job.held
                || matches!(row.job.awaits, Some(PendingReason::Dependency | PendingReason::FailedDependency)) =>
        {
            "H"
        }
        JobState::Pending if row.job.awaits == Some(PendingReason::Time) => "W",
        JobState::Pending => "Q",
        JobState::Running => "R",
        JobState::Suspended => "S",
        _ if args.has("-x") || args.has("-H") => "F",
        _ => "C",
    }
}

fn heading(is_alternate: bool, args: &Args) -> String {
    if !is_alternate {
        let used = if args.has("-p") { "% done" } else { "Time Use" };
        return columns(&PLAIN, &["Job ID", "Name", "User", used, "S", "Queue"]) + "\n" + &underline(&PLAIN);
    }
    let last = if args.has("-T") { "Est Start" } else { "Elap" };
    let upper = columns(&ALTERNATE, &["", "", "", "", "", "", "", "Req'd", "Req'd", "", last]);
    let titles = ["Job ID", "Username", "Queue", "Jobname", "SessID", "NDS", "TSK", "Memory", "Time", "S", "Time"];
    format!("\n{CLUSTER_NAME}:\n{upper}\n{}\n{}", columns(&ALTERNATE, &titles), underline(&ALTERNATE))
}

/// Scripts take these columns apart at spaces.
fn name(row: &JobRow, args: &Args) -> String {
    cut(&row.job.name.replace(' ', "_"), if args.has("-w") { usize::MAX } else { 16 })
}

fn plain(row: &JobRow, args: &Args) -> String {
    let used =
        if args.has("-p") { percent_done(row).unwrap_or("--".into()) } else { cpu_time(row).unwrap_or("0".into()) };
    columns(&PLAIN, &[&id(row), &name(row, args), &row.job.user, &used, state(row, args), row.queue()])
}

/// Of an array's tasks, or else of the job's time limit.
fn percent_done(row: &JobRow) -> Option<String> {
    let (done, all) = match row.job.array.as_ref().filter(|_| row.tasks.is_none()) {
        Some(array) => {
            let ended = array.states.iter().filter(|(state, _)| state.is_final());
            (ended.map(|(_, count)| u64::from(*count)).sum(), array.count.into())
        }
        None => (row.started_ms.map(|_| row.elapsed_s())?, row.job.time_limit_s?),
    };
    Some(done.saturating_mul(100).checked_div(all)?.min(100).to_string())
}

fn alternate(daemon: &Daemon, row: &JobRow, args: &Args) -> Result<String> {
    let time = match args.has("-T") {
        true if row.state == JobState::Pending => {
            let start_ms = daemon.call(&request::Why { job: row.number(), task: row.task() })?.start_ms;
            start_ms.map(|ms| local_time(ms, "%a %H:%M"))
        }
        true => None,
        false => row.started_ms.map(|_| clock_text(row.elapsed_s())),
    };
    let (job, or_none) = (&row.job, |text: Option<String>| text.unwrap_or("--".into()));
    let cells = [
        &id(row),
        &job.user,
        row.queue(),
        &name(row, args),
        "--",
        &job.node_count.to_string(),
        &row.all_cpus().to_string(),
        &or_none(memory(row)),
        &or_none(job.time_limit_s.map(clock_text)),
        state(row, args),
        &or_none(time),
    ];
    let extras = [("-n", or_none(hosts(row))), ("-s", or_none(row.reason().map(|reason| printable(reason).into())))];
    let extras = extras.into_iter().filter(|(option, _)| args.has(option));
    let gap = if args.has("-1") { "   " } else { "\n   " };
    Ok(extras.fold(columns(&ALTERNATE, &cells), |line, (_, extra)| line + gap + &extra))
}

fn cpu_time(row: &JobRow) -> Option<String> {
    Some(clock_text(row.usage()?.cpu_time_ms? / 1000))
}

fn memory(row: &JobRow) -> Option<String> {
    Some(size(row.job.mem_mib?.saturating_mul(row.job.node_count.into())))
}

pub fn size(mib: u64) -> String {
    if mib.is_multiple_of(1024) { format!("{}gb", mib / 1024) } else { format!("{mib}mb") }
}

fn hosts(row: &JobRow) -> Option<String> {
    let cores = if row.cpus() > 1 { format!("0-{}", row.cpus() - 1) } else { "0".into() };
    non_empty(&row.nodes.iter().map(|node| format!("{node}/{cores}")).collect::<Vec<_>>().join("+"))
}

fn attributes(row: &JobRow, args: &Args) -> Vec<(&'static str, String)> {
    let (job, date) = (&row.job, |ms| local_time(ms, "%a %b %e %H:%M:%S %Y"));
    let gpus = if job.gpus > 0 { format!(":gpus={}", job.gpus) } else { String::new() };
    let path = |path: &String| format!("{}:{path}", job.origin);
    let peak_mib = row.usage().and_then(|it| it.peak_mem_mib);
    let mem = job.mem_mib.map(|mib| format!(":mem={mib}mb")).unwrap_or_default();
    let chunk = format!("ncpus={}{mem}{}", row.cpus(), gpus.replace("gpus", "ngpus"));
    let vnodes = row.nodes.iter().map(|node| format!("({node}:{chunk})")).collect::<Vec<_>>().join("+");
    // PBS adds 256 to the signal that killed a job, where a shell adds 128.
    let exit_status = row.signal().map(|signal| 256 + signal).or(row.exit_code()).map(|code| code.to_string());
    let all = [
        ("Job_Name", Some(job.name.clone())),
        ("Job_Owner", Some(format!("{}@{}", job.user, job.origin))),
        ("resources_used.cput", cpu_time(row)),
        ("resources_used.mem", peak_mib.map(|mib| format!("{}kb", mib * 1024))),
        ("resources_used.walltime", row.started_ms.map(|_| clock_text(row.elapsed_s()))),
        ("job_state", Some(state(row, args).into())),
        ("queue", Some(row.queue().into())),
        ("server", Some(CLUSTER_NAME.into())),
        ("Account_Name", job.account.clone()),
        ("ctime", Some(date(job.submitted_ms))),
        ("Error_Path", job.error.as_ref().or(job.output.as_ref()).map(path)),
        ("exec_host", hosts(row)),
        ("exec_vnode", non_empty(&vnodes)),
        ("Hold_Types", Some(if job.held { "u" } else { "n" }.into())),
        ("Join_Path", Some(if job.error.is_none() { "oe" } else { "n" }.into())),
        ("Output_Path", job.output.as_ref().map(path)),
        ("Priority", Some(job.priority.to_string())),
        ("qtime", Some(date(job.submitted_ms))),
        ("Rerunable", Some(if job.may_rerun { "True" } else { "False" }.into())),
        ("Resource_List.mem", memory(row)),
        ("Resource_List.ncpus", Some(row.all_cpus().to_string())),
        ("Resource_List.ngpus", Some(job.gpus.saturating_mul(job.node_count).to_string())),
        ("Resource_List.nodect", Some(job.node_count.to_string())),
        ("Resource_List.nodes", Some(format!("{}:ppn={}{gpus}", job.node_count, row.cpus()))),
        ("Resource_List.select", Some(format!("{}:{chunk}", job.node_count))),
        ("Resource_List.walltime", job.time_limit_s.map(clock_text)),
        ("comment", row.reason().map(Into::into)),
        ("exit_status", exit_status.clone().filter(|_| state(row, args) == "C")),
        ("Exit_status", exit_status.filter(|_| state(row, args) == "F")),
        ("start_time", row.started_ms.map(date)),
        ("stime", row.started_ms.map(date)),
        ("run_count", Some(job.attempt.to_string())),
        ("comp_time", row.ended_ms().map(date)),
        ("job_array_request", job.array.as_ref().map(|array| array.indices.to_string())),
        ("init_work_dir", Some(job.submit_dir.clone())),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
}

/// As PBS Pro prints JSON: a dotted name is a table, and a count is a number.
pub fn nested(attributes: Vec<(&str, String)>) -> Value {
    let mut job = json!({});
    for (name, text) in attributes {
        let is_name = ["Job_Name", "queue", "Account_Name", "Mom", "resources_available.host"].contains(&name);
        let slot = name.split('.').fold(&mut job, |table, key| &mut table[key]);
        *slot = text.parse::<i64>().ok().filter(|_| !is_name).map_or(text.into(), Into::into);
    }
    job
}

/// The jobs and tasks whose states are among these letters.
fn count_in<'a>(rows: impl Iterator<Item = &'a JobRow>, letters: &str, args: &Args) -> String {
    rows.filter(|row| letters.contains(state(row, args))).map(JobRow::count).sum::<u64>().to_string()
}

fn print_server(daemon: &Daemon, args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    const WIDTHS: [i8; 10] = [16, -5, -5, -5, -5, -5, -5, -5, -5, 11];
    let rows = unfinished_rows(daemon)?;
    let [all, queued, running, held, waiting] =
        ["QHWRS", "Q", "RS", "H", "W"].map(|it| count_in(rows.iter(), it, args));
    let titles = ["Server", "Max", "Tot", "Que", "Run", "Hld", "Wat", "Trn", "Ext", "Status"];
    let cells = [CLUSTER_NAME, "0", &all, &queued, &running, &held, &waiting, "0", "0", "Active"];
    writeln!(out, "{}\n{}\n{}", columns(&WIDTHS, &titles), underline(&WIDTHS), columns(&WIDTHS, &cells))?;
    Ok(ExitCode::SUCCESS)
}

fn print_queues(daemon: &Daemon, args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    const WIDTHS: [i8; 9] = [16, -5, -6, -4, -4, -6, -6, -6, -9];
    let rows = unfinished_rows(daemon)?;
    writeln!(out, "{}", columns(&WIDTHS, &["Queue", "Max", "Tot", "Ena", "Str", "Que", "Run", "Hld", "Walltime"]))?;
    writeln!(out, "{}", underline(&WIDTHS))?;
    for queue in daemon.queues()? {
        if !args.operands.is_empty() && !args.operands.iter().any(|name| queue.has_name(name)) {
            continue;
        }
        let count = |letters| count_in(rows.iter().filter(|row| row.queue() == queue.name), letters, args);
        let max = &*queue.rule.max_jobs.unwrap_or(0).to_string();
        let limit = queue.max_time_s().map_or("--".into(), clock_text);
        let cells = [&queue.name, max, &count("QHWRS"), "yes", "yes", &count("QW"), &count("RS"), &count("H"), &limit];
        writeln!(out, "{}", columns(&WIDTHS, &cells))?;
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_leaves_the_plain_listing_five_minutes_after_its_end() {
        let ago = |seconds: u64| Some(Timestamp::now().as_millisecond() as u64 - seconds * 1000);
        assert_eq!([None, ago(0), ago(301)].map(has_left), [false, false, true]);
    }
}
