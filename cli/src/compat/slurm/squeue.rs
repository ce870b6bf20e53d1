//! `squeue`

use std::{cmp::Reverse, env, process::ExitCode};

use anyhow::Result;
use peerq_api::{EndedJobs, request::ListJobs, units::fold_hosts};
use peerq_model::{CLUSTER_NAME, JobState};

use super::{
    filter::Filter,
    format::{Field, Format, date, or_null, short_time, size},
    job_fields as fields,
};
use crate::{
    client::Daemon,
    compat::common::{Args, JobRow, Stdout, Style, Syntax, expand_arrays, parse_ids, reject, rows_of_all},
};

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &[
        "-A --account=, -a --all, -r --array, -o --format=, -O --Format=, -j --job --jobs=, -l --long, --me, \
        -n --name=, -w --nodes --nodelist=, -h --noheader, --only-job-state, -p --partition=, -q --qos=, \
        -S --sort=, -t --state --states=, -u --users --user=",
    ],
    ignored: "--array-unique, -M --cluster --clusters=, --federation, --hide, --local, --noconvert, -P --priority, \
        --sibling, -v --verbose",
    refused: &[
        ("-i --iterate=", "use `watch squeue`"),
        ("--json, --yaml", "use `peerq jobs --json`"),
        ("-L --licenses=, -R --reservation=", "Peerq's jobs have no licences or reservations"),
        ("--start", "`peerq why ID` says when a job should start"),
        ("-s --steps?", "steps are not listed"),
    ],
};

const DEFAULT_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";

const FIELDS: &[Field<JobRow>] = &[
    ('i', "JobArrayID", "JOBID", fields::id),
    ('A', "JobID", "JOBID", fields::raw_id),
    ('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.job.id.to_string()),
    ('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| row.tasks.as_ref().map_or("N/A".into(), ToString::to_string)),
    ('j', "Name", "NAME", |row| row.job.name.clone()),
    ('u', "UserName", "USER", |row| row.job.user.clone()),
    ('U', "UserID", "UID", |row| row.job.uid.to_string()),
    ('P', "Partition", "PARTITION", |row| row.queue().into()),
    ('a', "Account", "ACCOUNT", |row| or_null(row.job.account.as_ref())),
    ('q', "QOS", "QOS", |row| or_null(row.job.qos.as_ref())),
    ('k', "Comment", "COMMENT", |row| or_null(row.job.comment.as_ref())),
    ('t', "StateCompact", "ST", fields::short_state),
    ('T', "State", "STATE", fields::state),
    ('r', "Reason", "REASON", fields::reason),
    ('R', "ReasonList", "NODELIST(REASON)", |row| match row.state {
        JobState::Pending | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => {
            format!("({})", fields::reason(row))
        }
        _ => fields::nodes(row),
    }),
    ('N', "NodeList", "NODELIST", fields::nodes),
    ('B', "BatchHost", "EXEC_HOST", |row| row.nodes.first().map_or("n/a", |node| node).into()),
    ('n', "ReqNodes", "REQ_NODES", |row| fold_hosts(&row.job.on)),
    ('x', "ExcNodes", "EXC_NODES", |row| fold_hosts(&row.job.not_on)),
    ('D', "NumNodes", "NODES", |row| row.job.node_count.to_string()),
    ('C', "NumCPUs", "CPUS", |row| row.all_cpus().to_string()),
    ('c', "MinCPUs", "MIN_CPUS", |row| row.cpus().to_string()),
    ('m', "MinMemory", "MIN_MEMORY", fields::memory),
    ('d', "MinTmpDisk", "MIN_TMP_DISK", |row| size(row.job.tmp_mib.unwrap_or(0))),
    ('b', "tres-per-node Gres", "TRES_PER_NODE", fields::gres),
    (' ', "tres-alloc tres", "TRES_ALLOC", fields::tres),
    (' ', "NumTasks", "TASKS", fields::ranks),
    (' ', "cpus-per-task", "CPUS_PER_TASK", |row| row.job.layout.cpus_per_rank.unwrap_or(1).to_string()),
    ('M', "TimeUsed", "TIME", |row| short_time(row.elapsed_s())),
    ('l', "TimeLimit", "TIME_LIMIT", |row| row.job.time_limit_s.map_or("UNLIMITED".into(), short_time)),
    ('L', "TimeLeft", "TIME_LEFT", |row| {
        row.job.time_limit_s.map_or("UNLIMITED".into(), |limit| short_time(limit.saturating_sub(row.elapsed_s())))
    }),
    ('V', "SubmitTime", "SUBMIT_TIME", |row| date(Some(row.job.submitted_ms), "")),
    ('S', "StartTime", "START_TIME", |row| date(row.started_ms.or(row.job.begins_ms), "N/A")),
    ('e', "EndTime", "END_TIME", |row| date(fields::end_ms(row), "N/A")),
    ('E', "Dependency", "DEPENDENCY", fields::dependency),
    ('Q', "PriorityLong", "PRIORITY", |row| fields::priority(row).to_string()),
    ('p', "Priority", "PRIORITY", |row| format!("{:.14}", f64::from(fields::priority(row)) / f64::from(u32::MAX))),
    ('y', "Nice", "NICE", |row| (-row.job.priority).to_string()),
    ('Z', "WorkDir", "WORK_DIR", |row| row.job.workdir.clone()),
    (' ', "StdOut", "STDOUT", |row| or_null(row.job.output.as_ref())),
    (' ', "StdErr", "STDERR", |row| or_null(row.job.error.as_ref().or(row.job.output.as_ref()))),
    (' ', "exit_code", "EXIT_CODE", fields::exit_code),
    (' ', "RestartCnt", "RESTART_COUNT", |row| row.job.attempt.saturating_sub(1).to_string()),
    (' ', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
];

const TASK_NUMBER_DIGITS: usize = 18;
/// A task's numeric id is useless when it is cut, so a narrow column shows `JOB_INDEX` instead.
const NARROW_ID: Field<JobRow> =
    ('A', "JobID", "JOBID", |row| if row.task().is_some() { fields::id(row) } else { fields::raw_id(row) });

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let default = || match env::var("SQUEUE_FORMAT2") {
        _ if args.has("--long") => Format::of_letters(LONG_FORMAT, FIELDS),
        Ok(names) => Format::of_names(&names, FIELDS),
        Err(_) => Format::of_letters(&env::var("SQUEUE_FORMAT").unwrap_or(DEFAULT_FORMAT.into()), FIELDS),
    };
    let mut format = Format::given(args, FIELDS).unwrap_or_else(default)?;
    let is_too_narrow = |width: usize| (1..TASK_NUMBER_DIGITS).contains(&width);
    for column in format.columns.iter_mut().filter(|it| it.field.0 == 'A' && it.width.is_some_and(is_too_narrow)) {
        column.field = &NARROW_ID;
    }
    let mut rows = fields::by_task(select_rows(args)?, args.has("--array"));
    rows.sort_by(|one, other| one.queue().cmp(other.queue()).then_with(|| rank(one).cmp(&rank(other))));
    for key in args.list("--sort").into_iter().rev() {
        sort(&mut rows, key)?;
    }
    format.print(out, &rows, args)?;
    // The process ends here, and freeing a long queue piece by piece would only delay that.
    std::mem::forget(rows);
    Ok(ExitCode::SUCCESS)
}

fn select_rows(args: &Args) -> peerq_model::Result<Vec<JobRow>> {
    if let Some(stray) = args.operands.first() {
        reject!("Unrecognized option: {stray}", remedy = "-j {stray}");
    }
    let (daemon, filter, ids) = (Daemon::find()?, Filter::of(args)?, parse_ids(&args.list("--jobs"))?);
    let admitted = |mut rows: Vec<JobRow>| {
        rows.retain(|row| filter.admits(row) && (filter.states.is_some() || !row.state.is_final()));
        rows
    };
    let (rows, _) = rows_of_all(&daemon, &ids)?;
    if ids.is_empty() {
        let shows_finished = filter.states.iter().flatten().any(|state| state.is_final());
        // As in Slurm, older jobs are for `sacct`.
        let ended = if shows_finished { EndedJobs::Recent } else { EndedJobs::None };
        let request = ListJobs { filter: filter.for_node(), ended, latest: None };
        return Ok(daemon.map_jobs(&request, |page| expand_arrays(&daemon, page).map(admitted))?.0);
    } else if rows.is_empty() && ids.len() == 1 {
        reject!("Invalid job id specified", remedy = "`squeue -t all`");
    }
    Ok(admitted(rows))
}

/// Slurm's order within a partition: by the state's letters, and then by priority.
fn rank(row: &JobRow) -> (u8, Reverse<i32>) {
    let state = match row.state {
        JobState::Pending => 1,
        JobState::Running => 2,
        JobState::Suspended => 3,
        _ => 0,
    };
    (state, Reverse(fields::priority(row)))
}

fn sort(rows: &mut [JobRow], key: &str) -> Result<()> {
    let format = Format::of_letters(&format!("%{}", key.trim_start_matches(['+', '-'])), FIELDS)?;
    let &(letter, _, _, text) = format.columns[0].field;
    let value = |row: &JobRow| {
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
