//! `squeue`

use std::{cmp::Reverse, collections::BTreeMap, env, io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::{EndedJobs, request::ListJobs};
use peerq_model::JobState;

use super::{
    filter::Filter,
    format::{Field, Format, iterate, set_units, sort},
    job_fields as fields, job_lookups as lookups, json,
    queue_fields::{JOB_FIELDS, NARROW_ID, STEP_FIELDS, job_number, step_number},
    steps::{Line, Named},
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, expand_arrays, reject, rows_of_all},
    spec::Selection,
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-A --account=, -a --all, -r --array, --expand-patterns, -o --format=, -O --Format=, -i --iterate=, \
        -j --job --jobs=, --yaml --json?, -L --licenses=, -l --long, --me, -n --name=, --noconvert, \
        -w --nodes --nodelist=, -h --noheader, --only-job-state, -p --partition=, -q --qos=, -R --reservation=, \
        -S --sort=, --start, -t --state --states=, -s --step --steps?, -u --users --user="],
    ignored: "--array-unique, -M --cluster --clusters=, --federation, --hide, --local, -P --priority, --sibling, \
        -v --verbose",
    refused: &[],
};

const VARIABLES: &[(&str, &str)] = &[
    ("SQUEUE_ACCOUNT", "--account"),
    ("SQUEUE_ARRAY", "--array"),
    ("SQUEUE_NAMES", "--name"),
    ("SQUEUE_PARTITION", "--partition"),
    ("SQUEUE_QOS", "--qos"),
    ("SQUEUE_SORT", "--sort"),
    ("SQUEUE_STATES", "--states"),
    ("SQUEUE_USERS", "--user"),
];

const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STATE_FORMAT: &str = "%.18i %.2t";
const STEP_FORMAT: &str = "%.15i %.8j %.9P %.8u %.9M %N";

const TASK_NUMBER_DIGITS: usize = 16;

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let args = &args.or_variables(VARIABLES);
    if let Some(stray) = args.operands.get(usize::from(args.has("--steps"))) {
        reject!("Unrecognized option: {stray}", remedy = "-j {stray}");
    }
    set_units(args)?;
    let daemon = Daemon::find()?;
    iterate(args, out, |out| {
        if args.has("--steps") { print_steps(&daemon, args, out) } else { print_jobs(&daemon, args, out) }
    })
}

fn print_jobs(daemon: &Daemon, args: &Args, out: &mut Stdout) -> Result<()> {
    let format = job_format(args)?;
    let keys = if args.has("--start") && !args.has("--sort") { vec!["S"] } else { args.list("--sort") };
    let keys = Format::of_sort_keys(&keys, JOB_FIELDS)?;
    let used: Vec<&Field<JobRow>> = format.fields().chain(keys.iter().map(|(field, _)| *field)).collect();
    let uses = |names: &[&str]| args.has("--json") || used.iter().any(|field| names.contains(&field.1));

    let is_brief = !uses(&["WorkDir", "StdIn", "StdOut", "StdErr", "AllocNodes"]);
    let has_starts = uses(&["StartTime", "EndTime", "SchedNodes"]);
    let has_turns = has_starts || uses(&["Priority", "PriorityLong"]);
    let (has_commands, has_gpus) = (uses(&["Command"]), uses(&["tres-per-node Gres"]));
    // Most lists can be written out page by page, while the node makes the next, and need not keep their rows.
    let widths = format.fixed_widths().filter(|_| keys.is_empty() && !has_turns && !has_commands && !has_gpus);
    let (mut rows, mut texts) = (Vec::new(), BTreeMap::<_, Vec<u8>>::new());
    select_rows(daemon, args, &Named::parse(&args.list("--jobs"))?.jobs(), is_brief, |mut page| {
        page.retain(|row| !args.has("--start") || args.has("--states") || row.state == JobState::Pending);
        for row in fields::by_task(page, args.has("--array")) {
            match &widths {
                Some(widths) => drop(format.write_line(texts.entry(rank(&row)).or_default(), Some(&row), widths)),
                None => rows.push(row),
            }
        }
    })?;
    if has_turns {
        lookups::add_turns(daemon, &mut rows, has_starts)?;
    }
    if has_commands {
        lookups::add_commands_or_warn(daemon, &mut rows)?;
    }
    if has_gpus {
        lookups::add_gpus(daemon, &mut rows)?;
    }
    rows.sort_by_cached_key(rank);
    sort(&mut rows, &keys, job_number);
    match args.has("--json") {
        true => json::print(out, "jobs", rows.iter().map(json::queued_job))?,
        false => format.print(out, &rows, args)?,
    }
    texts.values().try_for_each(|text| out.write_all(text))?;
    if !args.has("--iterate") {
        // The process ends here, and freeing a long queue piece by piece would only delay that.
        std::mem::forget(rows);
    }
    Ok(())
}

fn job_format(args: &Args) -> Result<Format<JobRow>> {
    let letters = |text: &str| Format::of_letters(text, JOB_FIELDS);
    let default = || match (env::var("SQUEUE_FORMAT"), env::var("SQUEUE_FORMAT2")) {
        _ if args.has("--long") => letters(LONG_FORMAT),
        (Ok(text), _) => letters(&text),
        (_, Ok(names)) => Format::of_names(&names, JOB_FIELDS),
        _ if args.has("--start") => letters(START_FORMAT),
        _ if args.has("--only-job-state") => letters(STATE_FORMAT),
        _ => letters(DEFAULT_FORMAT),
    };
    let mut format = Format::given(args, JOB_FIELDS).unwrap_or_else(default)?;
    let is_too_narrow = |width: usize| (1..TASK_NUMBER_DIGITS).contains(&width);
    for column in format.columns.iter_mut().filter(|it| it.field.0 == 'A' && it.width.is_some_and(is_too_narrow)) {
        column.field = &NARROW_ID;
    }
    Ok(format)
}

fn print_steps(daemon: &Daemon, args: &Args, out: &mut Stdout) -> Result<()> {
    let format = Format::given(args, STEP_FIELDS).unwrap_or_else(|| Format::of_letters(STEP_FORMAT, STEP_FIELDS))?;
    let keys = Format::of_sort_keys(&args.list("--sort"), STEP_FIELDS)?;
    let operands = args.operands.iter().flat_map(|word| word.split(','));
    let named = Named::parse(&operands.chain(args.list("--steps")).chain(args.list("--jobs")).collect::<Vec<_>>())?;
    let mut rows = Vec::new();
    select_rows(daemon, args, &named.jobs(), true, |page| rows.extend(page))?;
    let mut lines = Line::running_steps(daemon, rows)?;
    lines.retain(|line| named.admits(line));
    let number = |line: &Line| line.step.as_ref().and_then(|step| step.number).unwrap_or(u32::MAX);
    lines.sort_by_cached_key(|line| (line.row.queue().to_string(), line.row.job.id, line.row.task(), number(line)));
    sort(&mut lines, &keys, step_number);
    match args.has("--json") {
        true => json::print(out, "steps", lines.iter().map(json::running_step))?,
        false => format.print(out, &lines, args)?,
    }
    Ok(())
}

fn select_rows(
    daemon: &Daemon,
    args: &Args,
    ids: &[Selection],
    is_brief: bool,
    mut take: impl FnMut(Vec<JobRow>),
) -> peerq_model::Result<()> {
    // No job has a licence or a reservation.
    let (filter, admits_any) = (Filter::of(args)?, !args.has("--licenses") && !args.has("--reservation"));
    let mut admit = |mut rows: Vec<JobRow>| {
        rows.retain(|row| admits_any && filter.admits(row) && (filter.states.is_some() || !row.state.is_final()));
        take(rows);
    };
    let (rows, _) = rows_of_all(daemon, ids)?;
    if ids.is_empty() {
        let shows_finished = filter.states.iter().flatten().any(|state| state.is_final());
        // As in Slurm, older jobs are for `sacct`.
        let ended = if shows_finished { EndedJobs::Recent } else { EndedJobs::None };
        let request = ListJobs { filter: filter.for_node(), ended, latest: None, is_brief };
        return daemon.for_each_page(&request, |page| expand_arrays(daemon, page).map(&mut admit)).map(drop);
    } else if rows.is_empty() && ids.len() == 1 {
        reject!("Invalid job id specified", remedy = "`squeue -t all`");
    }
    admit(rows);
    Ok(())
}

/// Slurm's order: by partition, by the state's letters, and then by priority.
fn rank(row: &JobRow) -> (String, u8, Reverse<i32>) {
    let state = match row.state {
        JobState::Pending => 1,
        JobState::Running => 2,
        JobState::Suspended => 3,
        _ => 0,
    };
    (row.queue().into(), state, Reverse(fields::priority(row)))
}
