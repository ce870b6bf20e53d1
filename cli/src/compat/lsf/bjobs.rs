//! `bjobs`, whose ids and filters the other commands of LSF share.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::{history::Filter, text::printable};
use peerq_model::JobState;
use serde_json::{Map, Value, json};

use crate::{
    client::{Daemon, USER_NAME, is_own},
    compat::common::{
        Args, JobRow, Stdout, Style, Syntax, columns, cut, expand_arrays, invalid, latest_jobs, local_time, non_empty,
        padded, parse_ids, parse_width, reject, rows_of_all, with_attempts,
    },
    output::{Gaps, remark},
    spec::{Selection, matches_pattern},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::SingleDash,
    supported: &["-a, -d, -J=, -json, -l, -m=, -noheader, -o=, -p, -P=, -q=, -r, -s, -u=, -UF, -w"],
    ignored: "-X",
    refused: &[("-A, -gpu, -sum, -W", "use -o, or `peerq show ID`"), NO_GROUPS],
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
    ("cpu_used", |row| Some(format!("{:.1} second(s)", row.usage()?.cpu_time_ms? as f64 / 1e3))),
    ("max_mem", |row| Some(format!("{} Mbytes", row.usage()?.peak_mem_mib?))),
    ("memlimit", |row| row.job.mem_mib.map(|mib| format!("{mib} M"))),
    ("gpu_num gnum", |row| (row.job.gpus > 0).then(|| row.job.gpus.to_string())),
    ("exit_code", |row| row.exit_code().filter(|code| *code != 0).map(|code| code.to_string())),
    ("exit_reason", |row| row.reason().filter(|_| row.state.is_final()).map(Into::into)),
    ("pend_reason", |row| row.reason().filter(|_| row.state == JobState::Pending).map(Into::into)),
    ("sub_cwd", |row| Some(row.job.submit_dir.clone())),
    ("exec_cwd", |row| Some(row.job.workdir.clone())),
    ("output_file", |row| row.job.output.clone()),
    ("error_file", |row| row.job.error.clone()),
];
/// The widths of the first fields, which make up the default table.
const WIDTHS: [i8; 8] = [7, 7, 5, 10, 11, 11, 10, 0];

struct Column {
    field: &'static Field,
    width: Option<usize>,
    is_right: bool,
}

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let daemon = Daemon::find()?;
    let format = args.value("-o").map(parse_format).transpose()?;
    let mut gaps = Gaps::default();
    let (rows, is_unknown) = select_rows(&daemon, args, &mut gaps)?;
    let (has_heading, rows) = (!args.has("-noheader") && !rows.is_empty(), rows.iter().flat_map(JobRow::each));
    match format {
        None if args.has("-json") => reject!("-json needs a list of fields", remedy = "-o 'jobid stat' -json"),
        None if args.has("-l") || args.has("-UF") => {
            rows.into_iter().try_for_each(|row| writeln!(out, "{}", long(&row)))?
        }
        None => {
            let line = |cells: [String; 8]| columns(&WIDTHS, &cells.each_ref().map(String::as_str));
            if has_heading {
                writeln!(out, "{}", line(std::array::from_fn(|index| title(&FIELDS[index]))))?;
            }
            for row in rows {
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
        Some((format, _)) if args.has("-json") => {
            let record = |row: JobRow| -> Map<_, _> {
                format.iter().map(|it| (title(it.field), Value::from(it.field.1(&row).unwrap_or_default()))).collect()
            };
            let records: Vec<_> = rows.map(record).collect();
            writeln!(out, "{:#}", json!({ "COMMAND": "bjobs", "JOBS": records.len(), "RECORDS": records }))?;
        }
        Some((format, delimiter)) => {
            let line = |text: &dyn Fn(&Field) -> String| {
                let cell = |it: &Column| {
                    padded(&cut(&text(it.field), it.width.unwrap_or(usize::MAX)), it.width.unwrap_or(0), it.is_right)
                };
                format.iter().map(cell).collect::<Vec<_>>().join(delimiter)
            };
            if has_heading {
                writeln!(out, "{}", line(&title))?;
            }
            rows.into_iter()
                .try_for_each(|row| writeln!(out, "{}", line(&|field| field.1(&row).unwrap_or("-".into()))))?;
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
        rows.retain(|row| wants_ended || !row.state.is_final());
    }
    let mut rows = with_attempts(daemon, rows, gaps)?;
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

/// `jobid stat:8 job_name:-20 delimiter=','`
fn parse_format(text: &str) -> Result<(Vec<Column>, &str)> {
    let (names, delimiter) = text.split_once("delimiter=").unwrap_or((text, "' '"));
    let column = |word: &str| {
        let (name, width) = word.split_once(':').unwrap_or((word, ""));
        let field = FIELDS.iter().find(|field| field.0.split(' ').any(|it| it.eq_ignore_ascii_case(name)));
        let field = field.ok_or_else(|| {
            let names: Vec<_> = FIELDS.iter().map(|field| title(field).to_lowercase()).collect();
            invalid!("<{name}> in the format string is not a valid field name", remedy = "{}", names.join(", "))
        })?;
        let digits = Some(width.trim_start_matches('-')).filter(|digits| !digits.is_empty());
        Ok(Column { field, width: digits.map(parse_width).transpose()?, is_right: width.starts_with('-') })
    };
    Ok((names.split_whitespace().map(column).collect::<Result<_>>()?, delimiter.trim().trim_matches(['\'', '"'])))
}

fn title(field: &Field) -> String {
    field.0.split(' ').next().unwrap_or_default().to_uppercase()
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
