//! A job in the words that `squeue`, `sacct` and `scontrol` share.

use peerq_api::{Awaited, units::fold_hosts};
use peerq_placement::model::{After, Array, JobState, MemRate};

use super::{
    format::{or_null, size},
    selecting::STATES,
};
use crate::dialects::rows::Row;

/// Slurm's priorities are positive.
const PRIORITY_OFFSET: i32 = 1001;

/// One row for all of an array's waiting tasks, and one for each other task.
pub fn by_task(rows: Vec<Row>, splits_waiting: bool) -> Vec<Row> {
    if rows.iter().all(|row| row.tasks.is_none()) {
        return rows;
    }
    let mut split = Vec::with_capacity(rows.len());
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        let is_folded = |row: &&Row| row.tasks.is_some() && row.state == JobState::Pending && !splits_waiting;
        split.extend(rows.iter().filter(|row| !is_folded(row)).flat_map(Row::each));
        if let Some(first) = rows.iter().find(is_folded) {
            let spans = rows.iter().filter(is_folded).flat_map(|row| &row.tasks).flat_map(|it| it.spans.clone());
            let max_running = first.job.array.as_ref().and_then(|array| array.indices.max_running);
            split.push(Row { tasks: Some(Array::joining(spans.collect(), max_running)), ..first.clone() });
        }
    }
    split
}

pub fn id(row: &Row) -> String {
    match (&row.tasks, row.task()) {
        (None, _) => row.job.id.to_string(),
        (_, Some(task)) => format!("{}_{task}", row.job.id),
        (Some(tasks), None) => format!("{}_[{tasks}]", row.job.id),
    }
}

/// What the job has in `SLURM_JOB_ID`.
pub fn raw_id(row: &Row) -> String {
    row.task().and_then(|task| row.number().task_id(task)).unwrap_or(row.job.id).to_string()
}

pub fn state(row: &Row) -> String {
    STATES.iter().find(|it| it.0 == row.state).map_or("", |it| it.1).into()
}

pub fn short_state(row: &Row) -> String {
    STATES.iter().find(|it| it.0 == row.state).map_or("", |it| it.2).into()
}

pub fn reason(row: &Row) -> String {
    match (row.state, row.job.awaits) {
        (JobState::Pending, Some(Awaited::Owner)) => "JobHeldUser",
        (JobState::Pending, Some(Awaited::Admin)) => "JobHeldAdmin",
        (JobState::Pending, Some(Awaited::Time)) => "BeginTime",
        (JobState::Pending, Some(Awaited::Dependency)) => "Dependency",
        (JobState::Pending, Some(Awaited::OwnTasks)) => "JobArrayTaskLimit",
        (JobState::Pending, Some(Awaited::Cap)) => "AssociationResourceLimit",
        (JobState::Pending, Some(Awaited::Nodes)) => "ReqNodeNotAvail",
        (JobState::Pending, Some(Awaited::Room)) => "Resources",
        (JobState::Pending, Some(Awaited::Turn)) => "Priority",
        (JobState::Failed, _) if row.job.signal.is_some() => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (JobState::Timeout, _) => "TimeLimit",
        (JobState::OutOfMemory, _) => "OutOfMemory",
        (JobState::Lost, _) => "NodeDown",
        _ => "None",
    }
    .into()
}

pub fn nodes(row: &Row) -> String {
    fold_hosts(&row.nodes)
}

pub fn priority(row: &Row) -> i32 {
    if row.job.held { 0 } else { i32::from(row.job.priority) + PRIORITY_OFFSET }
}

pub fn ranks(row: &Row) -> String {
    row.job.layout.rank_count(row.job.node_count).to_string()
}

/// As it was asked for, or else as it was given.
pub fn memory(row: &Row) -> String {
    size(match row.job.mem_rate {
        Some(MemRate::PerCpu(mib)) => mib,
        _ => row.job.mem_mib.or(row.job.given_mem_mib).unwrap_or(0),
    })
}

/// On all of its nodes, where that is known.
pub fn all_memory(row: &Row) -> Option<String> {
    let by_rate = row.job.mem_rate.and_then(|rate| match rate {
        MemRate::PerCpu(mib) => Some(mib * row.cpus()),
        MemRate::PerGpu(mib) => Some(mib * u64::from(row.job.gpus)),
        MemRate::WholeNode => None,
    });
    Some(size(row.job.mem_mib.or(row.job.given_mem_mib).or(by_rate)? * u64::from(row.job.node_count)))
}

pub fn gres(row: &Row) -> String {
    let kind = row.job.gpu_type.as_ref().map(|kind| format!("{kind}:")).unwrap_or_default();
    if row.job.gpus == 0 { "N/A".into() } else { format!("gres:gpu:{kind}{}", row.job.gpus) }
}

pub fn tres(row: &Row) -> String {
    let (nodes, gpus) = (row.job.node_count, row.job.gpus * row.job.node_count);
    let memory = all_memory(row).map(|size| format!(",mem={size}")).unwrap_or_default();
    let gpus = if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() };
    format!("cpu={}{memory},node={nodes}{gpus}", row.all_cpus())
}

pub fn dependency(row: &Row) -> String {
    let spell = |(after, job): &(After, u64)| match after {
        After::Start => format!("after:{job}"),
        After::Ok => format!("afterok:{job}"),
        After::NotOk => format!("afternotok:{job}"),
        After::Any => format!("afterany:{job}"),
        After::EachOk => format!("aftercorr:{job}"),
    };
    let all: Vec<_> = row.job.after.iter().map(|it| spell(it) + "(unfulfilled)").collect();
    let is_unmet = row.state == JobState::Pending && !matches!(row.job.awaits, Some(Awaited::Room | Awaited::Turn));
    or_null(is_unmet.then(|| all.join(",")))
}

/// `STATUS:SIGNAL`
pub fn exit_code(row: &Row) -> String {
    match row.job.signal.filter(|_| row.job.array.is_none()) {
        Some(signal) => format!("0:{signal}"),
        None => format!("{}:0", row.exit_code().unwrap_or(0)),
    }
}

/// When it ended, or else when its time is up.
pub fn end_ms(row: &Row) -> Option<u64> {
    row.ended_ms().or(row.started_ms.zip(row.job.time_limit_s).map(|(start, limit)| start + limit * 1000))
}
