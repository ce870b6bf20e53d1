//! `squeue`

use std::{cmp::Reverse, env, ffi::OsString, io::Write, process::ExitCode};

use anyhow::{Result, bail};
use peerq_api::units::fold_hosts;
use peerq_placement::model::{CLUSTER_NAME, JobState};

use super::{
    format::{Field, Format, date, now_line, or_null, short_time, size},
    job_words as words,
    selecting::{Filter, parse_ids},
};
use crate::{
    dialects::{
        Command,
        rows::{Row, stdout},
        syntax::{Given, Style, Syntax},
    },
    home::Home,
};

pub const COMMAND: Command = Command { name: "squeue", operands: "", syntax: &SYNTAX, main };

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-A --account=, -a --all, -r --array, -o --format=, -O --Format=, -j --job --jobs=, -l --long, --me, \
              -n --name=, -w --nodes --nodelist=, -h --noheader, --only-job-state, -p --partition=, -q --qos=, \
              -S --sort=, -t --state --states=, -u --users --user="],
    idle: "--array-unique, -M --cluster --clusters=, --federation, --hide, --local, --noconvert, -P --priority, \
           --sibling, -v --verbose",
    refused: &[
        ("-i --iterate=", "use `watch squeue`"),
        ("--json, --yaml", "use `peerq jobs --json`"),
        ("-L --licenses=, -R --reservation=", "no job has one"),
        ("--start", "`peerq why ID` says when a job should start"),
        ("-s --steps?", "steps are not listed"),
    ],
};

const USUAL: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";

const FIELDS: &[Field<Row>] = &[
    ('i', "JobArrayID", "JOBID", words::id),
    ('A', "JobID", "JOBID", words::raw_id),
    ('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.job.id.to_string()),
    ('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| row.tasks.as_ref().map_or("N/A".into(), ToString::to_string)),
    ('j', "Name", "NAME", |row| row.job.name.clone()),
    ('u', "UserName", "USER", |row| row.job.user.clone()),
    ('U', "UserID", "UID", |row| row.job.uid.to_string()),
    ('P', "Partition", "PARTITION", |row| row.queue().into()),
    ('a', "Account", "ACCOUNT", |row| or_null(row.job.account.as_ref())),
    ('q', "QOS", "QOS", |row| or_null(row.job.qos.as_ref())),
    ('k', "Comment", "COMMENT", |row| or_null(row.job.comment.as_ref())),
    ('t', "StateCompact", "ST", words::short_state),
    ('T', "State", "STATE", words::state),
    ('r', "Reason", "REASON", words::reason),
    ('R', "ReasonList", "NODELIST(REASON)", |row| match row.state {
        JobState::Pending | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => {
            format!("({})", words::reason(row))
        }
        _ => words::nodes(row),
    }),
    ('N', "NodeList", "NODELIST", words::nodes),
    ('B', "BatchHost", "EXEC_HOST", |row| row.nodes.first().map_or("n/a", |node| node).into()),
    ('n', "ReqNodes", "REQ_NODES", |row| fold_hosts(&row.job.on)),
    ('x', "ExcNodes", "EXC_NODES", |row| fold_hosts(&row.job.not_on)),
    ('D', "NumNodes", "NODES", |row| row.job.node_count.to_string()),
    ('C', "NumCPUs", "CPUS", |row| row.all_cpus().to_string()),
    ('c', "MinCPUs", "MIN_CPUS", |row| row.cpus().to_string()),
    ('m', "MinMemory", "MIN_MEMORY", words::memory),
    ('d', "MinTmpDisk", "MIN_TMP_DISK", |row| size(row.job.tmp_mib.unwrap_or(0))),
    ('b', "tres-per-node Gres", "TRES_PER_NODE", words::gres),
    (' ', "tres-alloc tres", "TRES_ALLOC", words::tres),
    (' ', "NumTasks", "TASKS", words::ranks),
    (' ', "cpus-per-task", "CPUS_PER_TASK", |row| row.job.layout.cpus_per_rank.unwrap_or(1).to_string()),
    ('M', "TimeUsed", "TIME", |row| short_time(row.elapsed_s())),
    ('l', "TimeLimit", "TIME_LIMIT", |row| row.job.time_limit_s.map_or("UNLIMITED".into(), short_time)),
    ('L', "TimeLeft", "TIME_LEFT", |row| {
        row.job.time_limit_s.map_or("UNLIMITED".into(), |limit| short_time(limit.saturating_sub(row.elapsed_s())))
    }),
    ('V', "SubmitTime", "SUBMIT_TIME", |row| date(Some(row.job.submitted_ms), "")),
    ('S', "StartTime", "START_TIME", |row| date(row.started_ms.or(row.job.begins_ms), "N/A")),
    ('e', "EndTime", "END_TIME", |row| date(words::end_ms(row), "N/A")),
    ('E', "Dependency", "DEPENDENCY", words::dependency),
    ('Q', "PriorityLong", "PRIORITY", |row| words::priority(row).to_string()),
    ('p', "Priority", "PRIORITY", |row| format!("{:.14}", f64::from(words::priority(row)) / f64::from(u32::MAX))),
    ('y', "Nice", "NICE", |row| (-row.job.priority).to_string()),
    ('Z', "WorkDir", "WORK_DIR", |row| row.job.workdir.clone()),
    (' ', "StdOut", "STDOUT", |row| or_null(row.job.output.as_ref())),
    (' ', "StdErr", "STDERR", |row| or_null(row.job.error.as_ref().or(row.job.output.as_ref()))),
    (' ', "exit_code", "EXIT_CODE", words::exit_code),
    (' ', "RestartCnt", "RESTART_COUNT", |row| row.job.attempt.saturating_sub(1).to_string()),
    (' ', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
];

const TASK_NUMBER_DIGITS: usize = 18;
/// A task's own number would name nothing if it were cut, so its short form stands in.
const NARROW_ID: Field<Row> =
    ('A', "JobID", "JOBID", |row| if row.task().is_some() { words::id(row) } else { words::raw_id(row) });

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let (given, mut out) = (SYNTAX.read(words)?, stdout());
    let mut format = match (given.value("--format"), given.value("--Format")) {
        (Some(letters), _) => Format::of_letters(letters, FIELDS),
        (None, Some(names)) => Format::of_names(names, FIELDS),
        (None, None) if given.has("--long") => Format::of_letters(LONG, FIELDS),
        (None, None) => match env::var("SQUEUE_FORMAT2") {
            Ok(names) => Format::of_names(&names, FIELDS),
            Err(_) => Format::of_letters(&env::var("SQUEUE_FORMAT").unwrap_or(USUAL.into()), FIELDS),
        },
    }?;
    let is_too_narrow = |width: usize| (1..TASK_NUMBER_DIGITS).contains(&width);
    for column in format.columns.iter_mut().filter(|it| it.field.0 == 'A' && it.width.is_some_and(is_too_narrow)) {
        column.field = &NARROW_ID;
    }
    let mut rows = words::by_task(choose(&given)?, given.has("--array"));
    rows.sort_by(|one, other| one.queue().cmp(other.queue()).then_with(|| place(one).cmp(&place(other))));
    for key in given.list("--sort").into_iter().rev() {
        sort(&mut rows, key)?;
    }
    if given.has("--long") && !given.has("--noheader") {
        writeln!(out, "{}", now_line())?;
    }
    format.print(&mut out, &rows, !given.has("--noheader"))?;
    // The process ends here, and freeing a long queue piece by piece would only delay that.
    std::mem::forget(rows);
    Ok(ExitCode::SUCCESS)
}

fn choose(given: &Given) -> Result<Vec<Row>> {
    if let Some(stray) = given.operands.first() {
        bail!("Unrecognized option: {stray}\ntry: -j {stray}");
    }
    let (home, filter, ids) = (Home::find()?, Filter::of(given)?, parse_ids(&given.list("--jobs"))?);
    let admitted = |mut rows: Vec<Row>| {
        rows.retain(|row| filter.admits(row) && (filter.states.is_some() || !row.state.is_final()));
        rows
    };
    let mut rows = Vec::new();
    for &id in &ids {
        rows.extend(home.rows_of(id)?);
    }
    if ids.is_empty() {
        let shows_finished = filter.states.iter().flatten().any(|state| state.is_final());
        return home.gather_jobs(shows_finished, |page| home.rows(page).map(admitted));
    } else if rows.is_empty() && ids.len() == 1 {
        bail!("Invalid job id specified\ntry: `squeue -t all`");
    }
    Ok(admitted(rows))
}

/// Slurm's order within a partition: by the state's letters, and then by priority.
fn place(row: &Row) -> (u8, Reverse<i32>) {
    let state = match row.state {
        JobState::Pending => 1,
        JobState::Running => 2,
        JobState::Suspended => 3,
        _ => 0,
    };
    (state, Reverse(words::priority(row)))
}

fn sort(rows: &mut [Row], key: &str) -> Result<()> {
    let format = Format::of_letters(&format!("%{}", key.trim_start_matches(['+', '-'])), FIELDS)?;
    let &(letter, _, _, text) = format.columns[0].field;
    let value = |row: &Row| {
        let number = match letter {
            'i' | 'A' => Some(row.job.id),
            'M' => Some(row.elapsed_s()),
            'l' => Some(row.job.time_limit_s.unwrap_or(u64::MAX)),
            'L' => Some(row.job.time_limit_s.unwrap_or(u64::MAX).saturating_sub(row.elapsed_s())),
            'm' => Some(row.job.mem_mib.or(row.job.given_mem_mib).unwrap_or(0)),
            _ => text(row).parse().ok(),
        };
        number.map_or_else(|| (0, text(row)), |number| (number, String::new()))
    };
    if key.starts_with('-') {
        rows.sort_by_cached_key(|row| Reverse(value(row)))
    } else {
        rows.sort_by_cached_key(value)
    }
    Ok(())
}
