//! The fields of a job that `squeue`, `sacct` and `scontrol` all print.

use peerq_api::{PendingReason, units::fold_hosts};
use peerq_model::{After, Array, JobState, MemRate};

use super::format::{or_null, size};
use crate::{compat::common::JobRow, spec::STATES};

/// Slurm's priorities are positive.
const PRIORITY_OFFSET: i32 = 1001;

/// One row for all of an array's waiting tasks, and one for each other task.
pub fn by_task(rows: Vec<JobRow>, splits_waiting: bool) -> Vec<JobRow> {
    if rows.iter().all(|row| row.tasks.is_none()) {
        return rows;
    }
    let mut split = Vec::with_capacity(rows.len());
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        let is_folded = |row: &&JobRow| row.tasks.is_some() && row.state == JobState::Pending && !splits_waiting;
        split.extend(rows.iter().filter(|row| !is_folded(row)).flat_map(JobRow::each));
        if let Some(first) = rows.iter().find(is_folded) {
            let spans = rows.iter().filter(is_folded).flat_map(|row| &row.tasks).flat_map(|it| it.spans.clone());
            let max_running = first.job.array.as_ref().and_then(|array| array.indices.max_running);
            split.push(JobRow { tasks: Some(Array::joining(spans.collect(), max_running)), ..first.clone() });
        }
    }
    split
}

pub fn id(row: &JobRow) -> String {
    match (&row.tasks, row.task()) {
        (None, _) => row.job.id.to_string(),
        (_, Some(task)) => format!("{}_{task}", row.job.id),
        (Some(tasks), None) => format!("{}_[{tasks}]", row.job.id),
    }
}

/// What the job has in `SLURM_JOB_ID`.
pub fn raw_id(row: &JobRow) -> String {
    row.task().and_then(|task| row.number().task_id(task)).unwrap_or(row.job.id).to_string()
}

pub fn state(row: &JobRow) -> String {
    STATES.iter().find(|it| it.0 == row.state).map_or("", |it| it.1).into()
}

pub fn short_state(row: &JobRow) -> String {
    STATES.iter().find(|it| it.0 == row.state).map_or("", |it| it.2).into()
}

pub fn reason(row: &JobRow) -> String {
    match (row.state, row.job.awaits) {
        (JobState::Pending, Some(PendingReason::Owner)) => "JobHeldUser",
        (JobState::Pending, Some(PendingReason::Admin)) => "JobHeldAdmin",
        (JobState::Pending, Some(PendingReason::Time)) => "BeginTime",
        (JobState::Pending, Some(PendingReason::Dependency)) => "Dependency",
        (JobState::Pending, Some(PendingReason::OwnTasks)) => "JobArrayTaskLimit",
        (JobState::Pending, Some(PendingReason::Cap)) => "AssociationResourceLimit",
        (JobState::Pending, Some(PendingReason::Nodes)) => "ReqNodeNotAvail",
        (JobState::Pending, Some(PendingReason::Room)) => "Resources",
        (JobState::Pending, Some(PendingReason::Turn)) => "Priority",
        (JobState::Failed, _) if row.signal().is_some() => "JobLaunchFailure",
        (JobState::Failed, _) => "NonZeroExitCode",
        (JobState::Timeout, _) => "TimeLimit",
        (JobState::OutOfMemory, _) => "OutOfMemory",
        (JobState::Lost, _) => "NodeDown",
        _ => "None",
    }
    .into()
}

pub fn nodes(row: &JobRow) -> String {
    fold_hosts(&row.nodes)
}

pub fn priority(row: &JobRow) -> i32 {
    if row.job.held { 0 } else { i32::from(row.job.priority) + PRIORITY_OFFSET }
}

pub fn ranks(row: &JobRow) -> String {
    row.job.layout.rank_count(row.job.node_count).to_string()
}

/// As it was asked for, or else as it was given.
pub fn memory(row: &JobRow) -> String {
    size(match row.job.mem_rate {
        Some(MemRate::PerCpu(mib)) => mib,
        _ => row.job.mem_mib.or(row.job.given_mem_mib).unwrap_or(0),
    })
}

/// What it asked for on each node, where that is known.
fn asked_mem_mib(row: &JobRow) -> Option<u64> {
    row.job.mem_mib.or(match row.job.mem_rate {
        Some(MemRate::PerCpu(mib)) => Some(mib.saturating_mul(row.job.cpus.unwrap_or(1).into())),
        Some(MemRate::PerGpu(mib)) => Some(mib.saturating_mul(row.job.gpus.into())),
        Some(MemRate::WholeNode) | None => None,
    })
}

fn on_all_nodes(row: &JobRow, mib: u64) -> String {
    size(mib.saturating_mul(row.job.node_count.into()))
}

/// On all of its nodes. As in Slurm, a job that left it to the default is said to have asked for that.
pub fn asked_memory(row: &JobRow) -> Option<String> {
    asked_mem_mib(row).or(row.given().map(|(_, mib)| mib)).map(|mib| on_all_nodes(row, mib))
}

/// On all of its nodes.
pub fn asked_cpus(row: &JobRow) -> u64 {
    u64::from(row.job.cpus.unwrap_or(1)) * u64::from(row.job.node_count)
}

pub fn gres(row: &JobRow) -> String {
    let kind = row.job.gpu_type.as_ref().map(|kind| format!("{kind}:")).unwrap_or_default();
    if row.job.gpus == 0 { "N/A".into() } else { format!("gres:gpu:{kind}{}", row.job.gpus) }
}

/// What it was given, or until then what it asks for.
pub fn tres(row: &JobRow) -> String {
    tres_of(row, row.all_cpus(), row.given().map(|(_, mib)| on_all_nodes(row, mib)).or_else(|| asked_memory(row)))
}

pub fn asked_tres(row: &JobRow) -> String {
    tres_of(row, asked_cpus(row), asked_memory(row))
}

fn tres_of(row: &JobRow, cpus: u64, memory: Option<String>) -> String {
    let nodes = u64::from(row.job.node_count);
    tres_text(cpus, memory, nodes, u64::from(row.job.gpus) * nodes)
}

pub fn tres_text(cpus: u64, memory: Option<String>, nodes: u64, gpus: u64) -> String {
    let memory = memory.map(|size| format!(",mem={size}")).unwrap_or_default();
    let gpus = if gpus > 0 { format!(",gres/gpu={gpus}") } else { String::new() };
    format!("cpu={cpus}{memory},node={nodes}{gpus}")
}

pub fn dependency(row: &JobRow) -> String {
    let kind = |after: &After| match after {
        After::Start => "after",
        After::Ok => "afterok",
        After::NotOk => "afternotok",
        After::Any => "afterany",
        After::EachOk => "aftercorr",
    };
    let all: Vec<_> = row.job.after.iter().map(|(after, job)| format!("{}:{job}(unfulfilled)", kind(after))).collect();
    let is_unmet =
        row.state == JobState::Pending && !matches!(row.job.awaits, Some(PendingReason::Room | PendingReason::Turn));
    or_null(is_unmet.then(|| all.join(",")))
}

/// `STATUS:SIGNAL`
pub fn exit_code(row: &JobRow) -> String {
    match row.signal() {
        Some(signal) => format!("0:{signal}"),
        None => format!("{}:0", row.exit_code().unwrap_or(0)),
    }
}

/// When it ended, or else when its time is up.
pub fn end_ms(row: &JobRow) -> Option<u64> {
    row.ended_ms().or(row.started_ms.zip(row.job.time_limit_s).map(|(start, limit)| start + limit * 1000))
}
