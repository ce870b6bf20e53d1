//! `bjobs`, whose ids and filters the other commands of LSF share.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use itertools::Itertools;
use peerq_api::{history::Filter, text::printable};
use peerq_model::JobState;

use super::format::{Format, title};
use crate::{
    client::{Daemon, USER_NAME, is_own},
    compat::common::{
        Args, JobRow, Stdout, Style, Syntax, clock_text, columns, expand_arrays, invalid, latest_jobs, local_time,
        non_empty, parse_ids, rows_of_all, with_attempts,
    },
    output::{Gaps, remark},
    spec::{Selection, matches_pattern},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-a, -A, -d, -J=, -json, -l, -m=, -noheader, -o=, -p, -P=, -q=, -r, -s, -sum, -u=, -UF, -w, -W"],
    ignored: "-gpu, -X",
    refused: &[NO_GROUPS],
};

type Field = (&'static str, fn(&JobRow) -> Option<String>);

/// Each has its name, and then its other names.
const FIELDS: &[Field] = &[
    ("jobid id", |row| Some(row.job.id.to_string())),
    ("user", |row| Some(row.job.user.clone())),
    ("stat", |row| Some(state(row).into())),
    ("queue", |row| Some(row.queue().into())),
    ("from_host", |row| Some(row.job.origin.clone())),
    ("exec_host", hosts),
    ("job_name name", |row| {
        Some(format!("{}{}", row.job.name, row.task().map(|it| format!("[{it}]")).unwrap_or_default()))
    }),
    ("submit_time", |row| Some(date(row.job.submitted_ms))),
    ("jobindex", |row| Some(row.task().unwrap_or(0).to_string())),
    ("first_host", |row| row.nodes.first().cloned()),
    ("nexec_host", |row| Some(row.nodes.len().to_string())),
    ("slots nalloc_slot", |row| row.is_live().then(|| row.all_cpus().to_string())),
    ("nreq_slot", |row| Some(row.all_cpus().to_string())),
    ("proj_name proj project", |row| Some(row.job.account.clone().unwrap_or("default".into()))),
    ("job_description description", |row| row.job.comment.clone()),
    ("job_priority priority", |row| Some(row.job.priority.to_string())),
    ("start_time", |row| row.started_ms.map(date)),
    ("finish_time", |row| row.ended_ms().map(date)),
    ("run_time", |row| Some(format!("{} second(s)", row.elapsed_s()))),
    ("runtimelimit rtlimit", |row| row.job.time_limit_s.map(|limit| format!("{:.1}", limit as f64 / 60.0))),
    ("time_left", |row| {
        let minutes = row.job.time_limit_s.filter(|_| row.is_live())?.saturating_sub(row.elapsed_s()) / 60;
        Some(format!("{}:{:02} L", minutes / 60, minutes % 60))
    }),
    ("cpu_used", |row| Some(format!("{:.1} second(s)", row.usage()?.cpu_time_ms? as f64 / 1e3))),
    ("max_mem", |row| Some(format!("{} Mbytes", row.usage()?.peak_mem_mib?))),
    ("memlimit", |row| row.job.mem_mib.map(|mib| format!("{mib} M"))),
    ("gpu_num gnum", |row| (row.job.gpus > 0).then(|| row.job.gpus.to_string())),
    ("exit_code", |row| row.exit_code().filter(|code| *code != 0).map(|code| code.to_string())),
    ("exit_reason", |row| row.reason().filter(|_| row.state.is_final()).map(Into::into)),
    ("pend_reason", |row| row.reason().filter(|_| row.state == JobState::Pending).map(Into::into)),
    ("sub_cwd", |row| Some(row.job.submit_dir.clone())),
    ("exec_cwd", |row| Some(row.job.workdir.clone())),
    ("input_file", |row| row.job.input.clone()),
    ("output_file", |row| row.job.output.clone()),
    ("error_file", |row| row.job.error.clone()),
];
/// The widths of the first fields, which make up the default table.
const WIDTHS: [i8; 8] = [7, 7, 5, 10, 11, 11, 10, 0];

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let format = Format::of(args, &FIELDS.iter().map(|field| field.0).collect::<Vec<_>>())?;
    let mut gaps = Gaps::default();
    let (rows, is_unknown) = select_rows(&daemon, args, &mut gaps)?;
    let (has_heading, each) = (!args.has("-noheader") && !rows.is_empty(), rows.iter().flat_map(JobRow::each));
    match format {
        Some(format) => format.print(out, ["bjobs", "JOBS"], has_heading, each, |row, field| FIELDS[field].1(row))?,
        None if args.has("-A") => print_arrays(&rows, has_heading, out)?,
        None if args.has("-sum") => print_sums(&rows, out)?,
        None if args.has("-W") => print_usage(each, has_heading, out)?,
        None if args.has("-l") || args.has("-UF") => {
            each.into_iter().try_for_each(|row| writeln!(out, "{}", long(&row)))?
        }
        None => {
            let line = |cells: [String; 8]| columns(&WIDTHS, &cells.each_ref().map(String::as_str));
            if has_heading {
                writeln!(out, "{}", line(std::array::from_fn(|index| title(FIELDS[index].0))))?;
            }
            for row in each {
                let mut cells: [String; 8] = std::array::from_fn(|index| FIELDS[index].1(&row).unwrap_or_default());
                // The end of a name tells an array's tasks apart.
                let is_cut = !args.has("-w") && cells[6].chars().count() > 10;
                if let Some((start, _)) = cells[6].char_indices().rev().nth(8).filter(|_| is_cut) {
                    cells[6].replace_range(..start, "*");
                }
                writeln!(out, "{}", line(cells))?;
                if let Some(reason) = row.reason().filter(|_| args.has("-p") || args.has("-s")) {
                    writeln!(out, " {};", printable(reason))?;
                }
            }
        }
    }
    let status = gaps.report();
    Ok(if is_unknown { FAILURE.into() } else { status })
}

/// Also returns whether an id is unknown.
fn select_rows(daemon: &Daemon, args: &Args, gaps: &mut Gaps) -> Result<(Vec<JobRow>, bool)> {
    let (is_listing, wants_ended) = (args.operands.iter().all(|word| word == "0"), args.has("-a") || args.has("-d"));
    let (mut rows, missing) = rows_of_all(daemon, &parse_jobs(if is_listing { &[] } else { &args.operands })?)?;
    missing.iter().for_each(|id| remark(format_args!("Job <{}> is not found", id.0)));
    if is_listing {
        rows = expand_arrays(daemon, latest_jobs(daemon, for_node(args), wants_ended, gaps)?)?;
        rows.retain(|row| wants_ended || args.has("-A") || !row.state.is_final());
    }
    rows.retain(|row| !args.has("-A") || row.job.array.is_some());
    let mut rows = if args.has("-A") { rows } else { with_attempts(daemon, rows, gaps)? };
    rows.retain(|row| !is_listing || admits(args, row));
    let wanted = [("-p", "PEND PSUSP"), ("-r", "RUN"), ("-s", "PSUSP USUSP SSUSP"), ("-d", "DONE EXIT")];
    let wanted: Vec<&str> =
        wanted.iter().filter(|(option, _)| args.has(option)).flat_map(|it| it.1.split(' ')).collect();
    rows.retain(|row| wanted.is_empty() || args.has("-a") || wanted.contains(&state(row)));
    rows.sort_by_key(|row| (row.state.is_final(), !row.is_live()));
    if rows.is_empty() && is_listing && gaps.is_empty() {
        remark(if wants_ended { "No job found" } else { "No unfinished job found" });
    }
    Ok((rows, !missing.is_empty()))
}

/// A line for each array, with its tasks counted by state.
fn print_arrays(rows: &[JobRow], has_heading: bool, out: &mut Stdout) -> Result<()> {
    const WIDTHS: [i8; 11] = [8, 11, 7, -5, -4, -4, -5, -4, -5, -5, -5];
    const STATES: [&str; 7] = ["PEND", "DONE", "RUN", "EXIT", "SSUSP", "USUSP", "PSUSP"];
    if has_heading {
        writeln!(out, "{}", columns(&WIDTHS, &[&["JOBID", "ARRAY_SPEC", "OWNER", "NJOBS"], &STATES[..]].concat()))?;
    }
    for (id, tasks) in rows.iter().into_group_map_by(|row| row.job.id).into_iter().sorted_by_key(|(id, _)| *id) {
        let (job, count) = (&tasks[0].job, |wanted: &str| {
            tasks.iter().filter(|row| state(row).ends_with(wanted)).map(|row| row.count()).sum::<u64>().to_string()
        });
        let indices = job.array.as_ref().map(|array| array.indices.to_string()).unwrap_or_default();
        let first = [id.to_string(), format!("{}[{indices}]", job.name.replace(' ', "_")), job.user.clone(), count("")];
        let cells: Vec<String> = first.into_iter().chain(STATES.map(count)).collect();
        writeln!(out, "{}", columns(&WIDTHS, &cells.iter().map(String::as_str).collect::<Vec<_>>()))?;
    }
    Ok(())
}

/// The slots of the jobs whose state ends in `wanted`.
pub fn slots_in<'a>(rows: impl Iterator<Item = &'a JobRow>, wanted: &str) -> String {
    let counted = rows.filter(|row| !row.state.is_final() && state(row).ends_with(wanted));
    counted.map(|row| row.all_cpus() * row.count()).sum::<u64>().to_string()
}

fn print_sums(rows: &[JobRow], out: &mut Stdout) -> Result<()> {
    const STATES: [&str; 6] = ["RUN", "SSUSP", "USUSP", "UNKNOWN", "PEND", "FWD_PEND"];
    let sums = STATES.map(|wanted| slots_in(rows.iter(), wanted));
    let [titles, sums] = [STATES, sums.each_ref().map(String::as_str)].map(|cells| columns(&[10; 6], &cells));
    Ok(writeln!(out, "{titles}\n{sums}")?)
}

/// Scripts take these columns apart at spaces, so its times have none.
fn print_usage(rows: impl Iterator<Item = JobRow>, has_heading: bool, out: &mut Stdout) -> Result<()> {
    const WIDTHS: [i8; 15] = [7, 7, 5, 10, 11, 11, 10, 14, 10, 12, 6, 6, 4, 14, 0];
    if has_heading {
        let first = FIELDS[..8].iter().map(|field| title(field.0));
        let rest = ["PROJ_NAME", "CPU_USED", "MEM", "SWAP", "PIDS", "START_TIME", "FINISH_TIME"].map(String::from);
        let titles: Vec<_> = first.chain(rest).collect();
        writeln!(out, "{}", columns(&WIDTHS, &titles.iter().map(String::as_str).collect::<Vec<_>>()))?;
    }
    for row in rows {
        let (at, usage) = (|ms| local_time(ms, "%m/%d-%H:%M:%S"), row.usage());
        let cpu_ms = usage.and_then(|it| it.cpu_time_ms).unwrap_or(0);
        let rest = [
            Some(at(row.job.submitted_ms)),
            Some(row.job.account.clone().unwrap_or("default".into())),
            Some(format!("{:0>9}.{:02}", clock_text(cpu_ms / 1000), cpu_ms % 1000 / 10)),
            usage.and_then(|it| it.peak_mem_mib).map(|mib| (mib * 1024).to_string()),
            None,
            None,
            row.started_ms.map(at),
            row.ended_ms().map(at),
        ];
        let cells: Vec<_> = FIELDS[..7].iter().map(|field| field.1(&row)).chain(rest).collect();
        writeln!(
            out,
            "{}",
            columns(&WIDTHS, &cells.iter().map(|it| it.as_deref().unwrap_or("-")).collect::<Vec<_>>())
        )?;
    }
    Ok(())
}

pub fn state(row: &JobRow) -> &'static str {
    match row.state {
        JobState::Pending if row.job.held => "PSUSP",
        JobState::Pending => "PEND",
        JobState::Running => "RUN",
        JobState::Suspended if row.job.is_stopped => "USUSP",
        JobState::Suspended => "SSUSP",
        JobState::Completed => "DONE",
        _ => "EXIT",
    }
}

fn date(ms: u64) -> String {
    local_time(ms, "%b %e %H:%M")
}

fn hosts(row: &JobRow) -> Option<String> {
    let slots = if row.cpus() > 1 { format!("{}*", row.cpus()) } else { String::new() };
    non_empty(&row.nodes.iter().map(|node| format!("{slots}{node}")).collect::<Vec<_>>().join(":"))
}

fn long(row: &JobRow) -> String {
    let (job, at) = (&row.job, |ms| local_time(ms, "%a %b %e %H:%M:%S"));
    let index = row.task().map(|task| format!("[{task}]")).unwrap_or_default();
    let title = format!("Job <{}{index}>, Job Name <{}{index}>", job.id, job.name);
    let (project, status) = (job.account.as_deref().unwrap_or("default"), state(row));
    let ending = match row.exit_code() {
        Some(0) => "Done successfully.".into(),
        Some(code) => format!("Exited with exit code {code}."),
        None => "Exited.".into(),
    };
    let lines = [
        Some(format!("{title}, User <{}>, Project <{project}>, Status <{status}>, Queue <{}>", job.user, row.queue())),
        Some(format!("{}: Submitted from host <{}>, CWD <{}>;", at(job.submitted_ms), job.origin, job.submit_dir)),
        row.started_ms
            .zip(hosts(row))
            .map(|(ms, hosts)| format!("{}: Started on <{hosts}>, Execution CWD <{}>;", at(ms), job.workdir)),
        row.ended_ms().map(|ms| format!("{}: {ending}", at(ms))),
        row.reason().map(|reason| format!(" {reason};")),
    ];
    lines.iter().flatten().map(|line| format!("\n{}", printable(line))).collect()
}

/// LSF exits with this status where a job is not found, and scripts test for it.
pub const FAILURE: u8 = 255;

pub const NO_GROUPS: (&str, &str) = ("-app=, -g=, -sla=", "Peerq's jobs have no groups; select them by name or id");

/// `11`, `11[5]` or `11[1-3,7]`.
pub fn parse_jobs(words: &[String]) -> Result<Vec<Selection>> {
    let parse = |word: &String| {
        parse_ids(&[word.replacen('[', "_[", 1)])
            .map_err(|_| invalid!("{word}: Illegal job ID", remedy = "11, or '11[5]'"))
    };
    Ok(words.iter().map(parse).collect::<Result<Vec<_>, _>>()?.concat())
}

/// What the node can leave out for [`admits`], which must still be asked.
fn for_node(args: &Args) -> Filter {
    let list = |value: Option<&str>| Vec::from_iter(value.map(String::from));
    Filter {
        users: list(Some(args.value("-u").unwrap_or(&USER_NAME)).filter(|user| *user != "all")),
        names: list(args.value("-J")),
        nodes: list(args.value("-m")),
        ..Filter::default()
    }
}

/// The filters that the commands share. Without `-u`, they mean the user's own jobs.
pub fn admits(args: &Args, row: &JobRow) -> bool {
    args.value("-u").map_or(is_own(&row.job), |user| user == "all" || user == row.job.user)
        && args.value("-J").is_none_or(|name| matches_pattern(name, &row.job.name))
        && args.value("-m").is_none_or(|host| row.nodes.iter().any(|node| node.eq_ignore_ascii_case(host)))
        && args.admits("-P", row.job.account.as_deref().unwrap_or("default"))
        && row.is_in(args.value("-q").as_slice())
}
