//! The columns of `squeue`, for jobs and for steps.

use peerq_api::units::fold_hosts;
use peerq_model::{CLUSTER_NAME, JobState};

use super::{
    accounting_fields::node_list,
    format::{Field, date, or_null, short_time, size},
    job_fields as fields, job_paths as paths,
    steps::{Line, Step},
};
use crate::compat::common::JobRow;

pub const JOB_FIELDS: &[Field<JobRow>] = &[
    ('i', "JobArrayID", "JOBID", fields::id),
    ('A', "JobID", "JOBID", fields::raw_id),
    ('F', "ArrayJobID", "ARRAY_JOB_ID", |row| row.job.id.to_string()),
    ('K', "ArrayTaskID", "ARRAY_TASK_ID", |row| or_na(row.tasks.as_ref())),
    ('j', "Name", "NAME", |row| row.job.name.clone()),
    ('u', "UserName", "USER", |row| row.job.user.clone()),
    ('U', "UserID", "UID", |row| row.job.uid.to_string()),
    ('g', "GroupName", "GROUP", |row| or_null(fields::group(row).map(|(name, _)| name))),
    ('G', "GroupID", "GROUP", |row| or_null(fields::group(row).map(|(_, gid)| gid))),
    ('P', "Partition", "PARTITION", JobRow::queues),
    ('a', "Account", "ACCOUNT", |row| or_null(row.job.account.as_ref())),
    ('q', "QOS", "QOS", |row| or_null(row.job.qos.as_ref())),
    ('k', "Comment", "COMMENT", |row| or_null(row.job.comment.as_ref())),
    ('o', "Command", "COMMAND", |row| or_null(row.command.as_ref())),
    ('t', "StateCompact", "ST", fields::short_state),
    ('T', "State", "STATE", fields::state),
    ('r', "Reason", "REASON", fields::reason),
    ('R', "ReasonList", "NODELIST(REASON)", |row| match row.state {
        JobState::Pending | JobState::Failed | JobState::Timeout | JobState::OutOfMemory => {
            ["(", &fields::reason(row), ")"].concat()
        }
        _ => fields::nodes(row),
    }),
    ('N', "NodeList", "NODELIST", fields::nodes),
    ('Y', "SchedNodes", "SCHEDNODES", |row| or_null(Some(fields::planned_nodes(row)))),
    ('B', "BatchHost", "EXEC_HOST", |row| row.nodes.first().map_or("n/a", |node| node).into()),
    (' ', "AllocNodes", "ALLOC_NODES", |row| row.job.origin.clone()),
    ('n', "ReqNodes", "REQ_NODES", |row| fold_hosts(&row.job.on)),
    ('x', "ExcNodes", "EXC_NODES", |row| fold_hosts(&row.job.not_on)),
    ('f', "Feature", "FEATURES", |row| or_null(Some(fields::features(row)))),
    ('D', "NumNodes", "NODES", |row| row.job.node_count.to_string()),
    (' ', "MaxNodes", "MAX_NODES", |row| row.job.node_count.to_string()),
    ('C', "NumCPUs", "CPUS", |row| row.all_cpus().to_string()),
    (' ', "MaxCPUs", "MAX_CPUS", |row| row.all_cpus().to_string()),
    ('c', "MinCPUs", "MIN_CPUS", |row| fields::min_cpus(row).to_string()),
    ('m', "MinMemory", "MIN_MEMORY", fields::memory),
    ('d', "MinTmpDisk", "MIN_TMP_DISK", |row| size(row.job.tmp_mib.unwrap_or(0))),
    ('b', "tres-per-node Gres", "TRES_PER_NODE", |row| or_na(fields::gres(row))),
    (' ', "tres-per-task", "TRES_PER_TASK", |row| or_na(fields::tres_per_task(row))),
    (' ', "tres-alloc tres", "TRES_ALLOC", |row| fields::given_tres(row).unwrap_or(fields::asked_tres(row)).text()),
    (' ', "NumTasks", "TASKS", fields::ranks),
    (' ', "NTPerNode", "NTASKS_PER_NODE", |row| row.job.layout.ranks_per_node.unwrap_or(0).to_string()),
    (' ', "cpus-per-task CPUsPerTask", "CPUS_PER_TASK", |row| row.job.layout.cpus_per_rank.unwrap_or(1).to_string()),
    (' ', "Exclusive", "EXCLUSIVE", fields::exclusive),
    ('M', "TimeUsed", "TIME", |row| short_time(row.elapsed_s())),
    ('l', "TimeLimit", "TIME_LIMIT", |row| row.job.time_limit_s.map_or("UNLIMITED".into(), short_time)),
    ('L', "TimeLeft", "TIME_LEFT", |row| time_left_s(row).map_or("UNLIMITED".into(), short_time)),
    (' ', "PendingTime", "PENDING_TIME", |row| {
        (row.started_ms.unwrap_or_else(fields::now_ms).saturating_sub(row.job.submitted_ms) / 1000).to_string()
    }),
    ('V', "SubmitTime", "SUBMIT_TIME", |row| date(Some(row.job.submitted_ms), "")),
    (' ', "EligibleTime", "ELIGIBLE_TIME", |row| date(fields::eligible_ms(row), "N/A")),
    (' ', "AccrueTime", "ACCRUE_TIME", |row| date(Some(row.job.submitted_ms), "")),
    ('S', "StartTime", "START_TIME", |row| date(fields::start_ms(row), "N/A")),
    ('e', "EndTime", "END_TIME", |row| date(fields::end_ms(row), "N/A")),
    ('E', "Dependency", "DEPENDENCY", fields::dependency),
    ('Q', "PriorityLong", "PRIORITY", |row| fields::priority(row).to_string()),
    ('p', "Priority", "PRIORITY", |row| format!("{:.14}", f64::from(fields::priority(row)) / f64::from(u32::MAX))),
    ('y', "Nice", "NICE", |row| (-row.job.priority).to_string()),
    ('Z', "WorkDir", "WORK_DIR", |row| row.job.workdir.clone()),
    (' ', "StdIn", "STDIN", paths::input),
    (' ', "StdOut", "STDOUT", |row| or_null(paths::output(row))),
    (' ', "StdErr", "STDERR", |row| or_null(paths::error(row))),
    (' ', "exit_code", "EXIT_CODE", |row| fields::ending_text(fields::ending(row))),
    (' ', "RestartCnt", "RESTART_COUNT", |row| fields::restarts(row).to_string()),
    (' ', "Requeue", "REQUEUE", |row| u8::from(row.job.may_rerun).to_string()),
    (' ', "BatchFlag", "BATCH_FLAG", |row| u8::from(fields::is_batch(row)).to_string()),
    (' ', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
    // No job has these, so they read as they do in Slurm for a job that does not ask for them.
    ('h', "OverSubscribe Shared", "OVER_SUBSCRIBE", |_| "NO".into()),
    ('O', "Contiguous", "CONTIGUOUS", |_| "0".into()),
    ('z', "SCT", "S:C:T", |_| "*:*:*".into()),
    ('H', "Sockets", "SOCKETS_PER_NODE", |_| "*".into()),
    ('I', "Cores", "CORES_PER_SOCKET", |_| "*".into()),
    ('J', "Threads", "THREADS_PER_CORE", |_| "*".into()),
    ('X', "CoreSpec", "CORE_SPEC", not_applicable),
    ('s', "SLUID", "SLUID", null),
    ('v', "Reservation", "RESERVATION", null),
    ('w', "WCKey", "WCKEY", null),
    ('W', "Licenses LicensesAlloc", "LICENSES", null),
    (' ', "admin_comment", "ADMIN_COMMENT", null),
    (' ', "system_comment", "SYSTEM_COMMENT", null),
    (' ', "BurstBuffer", "BURST_BUFFER", null),
    (' ', "Container", "CONTAINER", null),
    (' ', "MCSLabel", "MCSLABEL", null),
    (' ', "Network", "NETWORK", null),
    (' ', "Prefer", "PREFER", null),
    (' ', "Reboot", "REBOOT", |_| "0".into()),
    (' ', "MinTime", "TIME_MIN", |_| "0:00".into()),
    (' ', "Deadline", "DEADLINE", not_applicable),
    (' ', "PreemptTime", "PREEMPT_TIME", not_applicable),
    (' ', "HetJobID PackJobID", "HET_JOB_ID", not_applicable),
    (' ', "HetJobOffset PackJobOffset", "HET_JOB_OFFSET", not_applicable),
    // A job's GPUs and what goes with them are all told for each node.
    (' ', "tres-per-job", "TRES_PER_JOB", not_applicable),
    (' ', "tres-per-socket", "TRES_PER_SOCKET", not_applicable),
    (' ', "cpus-per-tres", "CPUS_PER_TRES", not_applicable),
    (' ', "mem-per-tres", "MEM_PER_TRES", not_applicable),
];

/// A task's numeric id is useless when it is cut, so a narrow column shows `JOB_INDEX` instead.
pub const NARROW_ID: Field<JobRow> =
    ('A', "JobID", "JOBID", |row| if row.task().is_some() { fields::id(row) } else { fields::raw_id(row) });

pub const STEP_FIELDS: &[Field<Line>] = &[
    ('i', "StepID", "STEPID", |it| it.id(fields::id(&it.row))),
    (' ', "JobID", "JOB_ID", |it| fields::raw_id(&it.row)),
    (' ', "ArrayJobID", "ARRAY_JOB_ID", |it| it.row.task().map_or(0, |_| it.row.job.id).to_string()),
    (' ', "ArrayTaskID", "ARRAY_TASK_ID", |it| or_na(it.row.task())),
    ('j', "StepName", "NAME", |it| or_null(it.step.as_ref().map(|step| &step.name))),
    (' ', "StepState", "STATE", Line::state),
    ('u', "UserName", "USER", |it| it.row.job.user.clone()),
    ('U', "UserID", "UID", |it| it.row.job.uid.to_string()),
    ('P', "Partition", "PARTITION", |it| it.row.queue().into()),
    ('N', "Nodes", "NODELIST", node_list),
    ('A', "NumTasks", "TASKS", |it| or_null(it.step.as_ref().map(Step::ranks))),
    (' ', "NumCPUs", "NUM_CPUS", |it| it.cpus().to_string()),
    ('b', "tres-per-node Gres", "TRES_PER_NODE", |it| {
        let gpus = it.step.iter().flat_map(|step| &step.parts).map(|part| part.gpus).max();
        or_na(gpus.filter(|gpus| *gpus > 0).map(|gpus| format!("gres/gpu:{gpus}")))
    }),
    ('S', "StartTime", "START_TIME", |it| date(it.started_ms(), "N/A")),
    ('M', "TimeUsed", "TIME", |it| short_time(it.elapsed_s())),
    ('l', "TimeLimit", "TIME_LIMIT", |_| "UNLIMITED".into()),
    (' ', "Cluster", "CLUSTER", |_| CLUSTER_NAME.into()),
];

/// The value by which a field is sorted, where that is not its text.
pub fn job_number(letter: char, row: &JobRow) -> Option<u64> {
    Some(match letter {
        'i' | 'A' => row.job.id,
        'M' => row.elapsed_s(),
        'l' => row.job.time_limit_s.unwrap_or(u64::MAX),
        'L' => time_left_s(row).unwrap_or(u64::MAX),
        'V' => row.job.submitted_ms,
        'S' => fields::start_ms(row).unwrap_or(u64::MAX),
        'e' => fields::end_ms(row).unwrap_or(u64::MAX),
        'm' => fields::mem_per_cpu_mib(row).or(fields::mem_per_node_mib(row)).unwrap_or(0),
        'd' => row.job.tmp_mib.unwrap_or(0),
        'p' => fields::priority(row).unsigned_abs().into(),
        _ => return None,
    })
}

pub fn step_number(letter: char, line: &Line) -> Option<u64> {
    match letter {
        'i' => Some(line.row.job.id),
        'M' => Some(line.elapsed_s()),
        'S' => line.started_ms(),
        _ => None,
    }
}

fn time_left_s(row: &JobRow) -> Option<u64> {
    row.job.time_limit_s.map(|limit| limit.saturating_sub(row.elapsed_s()))
}

fn or_na(value: Option<impl ToString>) -> String {
    value.map_or("N/A".into(), |value| value.to_string())
}

fn null(_: &JobRow) -> String {
    "(null)".into()
}

fn not_applicable(_: &JobRow) -> String {
    "N/A".into()
}
