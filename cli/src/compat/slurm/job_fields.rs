//! The fields of a job that `squeue`, `sacct` and `scontrol` all print.

use std::{cell::RefCell, collections::BTreeMap, ffi::CStr, rc::Rc};

use itertools::Itertools;
use jiff::Timestamp;
use nix::unistd::{Group, Uid, User};
use peerq_api::{DependencyState, DependencyView, PendingReason, units::fold_hosts};
use peerq_model::{After, Array, Dialect, JobState, Layout, MemRate};

use super::{
    format::{or_null, size},
    node_fields::{gpu_type, gres_used},
    tres::Tres,
};
use crate::{compat::common::JobRow, spec::STATES};

/// Slurm's priorities are positive.
const PRIORITY_OFFSET: i32 = 1001;
/// Above the highest that a job can have of its own.
const LAST_TURN_PRIORITY: i32 = 2 * PRIORITY_OFFSET;

/// One row for all of an array's waiting tasks, and one for each other task.
pub fn by_task(rows: Vec<JobRow>, splits_waiting: bool) -> Vec<JobRow> {
    if rows.iter().all(|row| row.tasks.is_none()) {
        return rows;
    }
    let mut split = Vec::with_capacity(rows.len());
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        let is_folded = |row: &&JobRow| row.tasks.is_some() && row.state == JobState::Pending && !splits_waiting;
        split.extend(rows.iter().filter(|row| !is_folded(row)).flat_map(JobRow::each));
        // Tasks that were held or updated apart have a view of their own.
        for first in rows.iter().filter(is_folded).unique_by(|row| Rc::as_ptr(&row.job)) {
            let alike = rows.iter().filter(is_folded).filter(|row| Rc::ptr_eq(&row.job, &first.job));
            let spans = alike.flat_map(|row| &row.tasks).flat_map(|it| it.spans.clone());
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
    raw_number(row).to_string()
}

pub fn raw_number(row: &JobRow) -> u64 {
    row.task().and_then(|task| row.number().task_id(task)).unwrap_or(row.job.id)
}

pub fn state(row: &JobRow) -> String {
    state_name(row.state)
}

pub fn state_name(state: JobState) -> String {
    STATES.iter().find(|it| it.0 == state).map_or("", |it| it.1).into()
}

pub fn short_state(row: &JobRow) -> String {
    STATES.iter().find(|it| it.0 == row.state).map_or("", |it| it.2).into()
}

pub fn reason(row: &JobRow) -> String {
    if let Some(signal) = row.signal().filter(|_| row.state == JobState::Failed) {
        // SAFETY: for any number, this returns a C string that lasts until this thread calls it again.
        let name = unsafe { CStr::from_ptr(nix::libc::strsignal(signal)) };
        return format!("RaisedSignal:{signal}({})", name.to_string_lossy());
    }
    match (row.state, row.job.awaits) {
        (JobState::Pending, Some(PendingReason::Owner)) => "JobHeldUser",
        (JobState::Pending, Some(PendingReason::Admin)) => "JobHeldAdmin",
        (JobState::Pending, Some(PendingReason::Time)) => "BeginTime",
        (JobState::Pending, Some(PendingReason::Dependency)) => "Dependency",
        (JobState::Pending, Some(PendingReason::FailedDependency)) => "DependencyNeverSatisfied",
        (JobState::Pending, Some(PendingReason::OwnTasks)) => "JobArrayTaskLimit",
        (JobState::Pending, Some(PendingReason::Cap)) => "AssociationResourceLimit",
        (JobState::Pending, Some(PendingReason::Nodes)) => "ReqNodeNotAvail",
        (JobState::Pending, Some(PendingReason::Room)) => "Resources",
        (JobState::Pending, Some(PendingReason::Turn)) => "Priority",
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

/// Where its turn is known, a higher one goes first. Otherwise it follows from the job's own priority.
pub fn priority(row: &JobRow) -> i32 {
    match &row.turn {
        _ if row.job.held => 0,
        Some(turn) => LAST_TURN_PRIORITY.saturating_add_unsigned(turn.behind),
        None => i32::from(row.job.priority) + PRIORITY_OFFSET,
    }
}

/// The name and id of its user's primary group, as this machine knows them.
pub fn group(row: &JobRow) -> Option<(String, u32)> {
    thread_local!(static KNOWN: RefCell<BTreeMap<u32, Option<(String, u32)>>> = RefCell::default());
    let find = || {
        let gid = User::from_uid(Uid::from_raw(row.job.uid)).ok()??.gid;
        Some((Group::from_gid(gid).ok().flatten().map_or(gid.to_string(), |group| group.name), gid.as_raw()))
    };
    KNOWN.with_borrow_mut(|known| known.entry(row.job.uid).or_insert_with(find).clone())
}

/// Whether it has a batch step. What `srun` and `salloc` submit only holds resources for steps.
pub fn is_batch(row: &JobRow) -> bool {
    !(row.job.attached && row.job.dialect == Dialect::Slurm)
}

pub fn restarts(row: &JobRow) -> u32 {
    let attempt = row.attempt.as_ref().map_or(row.job.attempt, |last| last.number);
    // A job that waits again has been restarted, although it has yet to run again.
    match (row.state, &row.tasks) {
        (JobState::Pending, None) => attempt,
        // An array's count is that of the task that has run most often.
        (JobState::Pending, Some(_)) => 0,
        _ => attempt.saturating_sub(1),
    }
}

pub fn features(row: &JobRow) -> String {
    let is_mixed = row.job.features.len() > 1;
    let all = |names: &Vec<String>| match names.join("&") {
        text if is_mixed && names.len() > 1 => format!("({text})"),
        text => text,
    };
    row.job.features.iter().map(all).join("|")
}

pub fn exclusive(row: &JobRow) -> String {
    if row.job.exclusive { "NODE" } else { "NO" }.into()
}

pub fn ranks(row: &JobRow) -> String {
    row.job.layout.rank_count(row.job.node_count).to_string()
}

/// As it was asked for, or else as it was given.
pub fn memory(row: &JobRow) -> String {
    size(mem_per_cpu_mib(row).or(mem_per_node_mib(row)).unwrap_or(0))
}

pub fn mem_per_cpu_mib(row: &JobRow) -> Option<u64> {
    if let Some(MemRate::PerCpu(mib)) = row.job.mem_rate { Some(mib) } else { None }
}

pub fn mem_per_node_mib(row: &JobRow) -> Option<u64> {
    row.job.mem_mib.or(row.job.given_mem_mib).filter(|_| mem_per_cpu_mib(row).is_none())
}

/// What it asked for on each node, where that is known.
fn asked_mem_mib(row: &JobRow) -> Option<u64> {
    row.job.mem_mib.or(match row.job.mem_rate {
        Some(MemRate::PerCpu(mib)) => Some(mib.saturating_mul(row.job.cpus.unwrap_or(1).into())),
        Some(MemRate::PerGpu(mib)) => Some(mib.saturating_mul(row.job.gpus.into())),
        Some(MemRate::WholeNode) | None => None,
    })
}

/// The fewest cores that it needs on a node.
pub fn min_cpus(row: &JobRow) -> u32 {
    let Layout { ranks, ranks_per_node, cpus_per_rank, .. } = row.job.layout;
    match (ranks, ranks_per_node) {
        // Slurm is free to spread such ranks.
        (Some(_), None) => cpus_per_rank.unwrap_or(1),
        _ => row.job.cpus.unwrap_or(1),
    }
}

/// Its GPUs on each node. A type that it asked for in part, such as `a100`, is named as its nodes name it.
pub fn gres(row: &JobRow) -> Option<String> {
    let held = row.gpus.as_ref().and_then(|gpus| gpus.first()).map(|gpu| &gpu.kind);
    let kind = row.job.gpu_type.as_ref().map(|asked| gpu_type(held.unwrap_or(asked)) + ":").unwrap_or_default();
    (row.job.gpus > 0).then(|| format!("gres/gpu:{kind}{}", row.job.gpus))
}

/// The GPUs that it holds on one node, as `gpu:TYPE:COUNT(IDX:0-1)`.
pub fn gres_on(row: &JobRow, node: &str) -> String {
    gres_used(row.gpus.iter().flat_map(|gpus| gpus.iter()).filter(|gpu| gpu.node == node))
}

pub fn tres_per_task(row: &JobRow) -> Option<String> {
    let Layout { cpus_per_rank, gpus_per_rank, .. } = row.job.layout;
    let parts = [cpus_per_rank.map(|cpus| format!("cpu={cpus}")), gpus_per_rank.map(|gpus| format!("gres/gpu={gpus}"))];
    Some(parts.into_iter().flatten().join(",")).filter(|text| !text.is_empty())
}

/// `None` until it has started.
pub fn given_tres(row: &JobRow) -> Option<Tres> {
    let mem_mib = row.given().map(|(_, mib)| mib).or(asked_mem_mib(row));
    let exact =
        |[cpus, mem_mib, gpus]: [u64; 3]| Tres { cpus, mem_mib: Some(mem_mib), nodes: row.job.node_count.into(), gpus };
    row.started_ms.map(|_| row.given_in_all().map_or_else(|| on_each_node(row, row.cpus(), mem_mib), exact))
}

/// As in Slurm, a job that left its memory to the default is said to have asked for that.
pub fn asked_tres(row: &JobRow) -> Tres {
    on_each_node(row, row.job.cpus.unwrap_or(1).into(), asked_mem_mib(row).or(row.given().map(|(_, mib)| mib)))
}

fn on_each_node(row: &JobRow, cpus: u64, mem_mib: Option<u64>) -> Tres {
    let nodes = u64::from(row.job.node_count);
    let mem_mib = mem_mib.map(|mib| mib.saturating_mul(nodes));
    Tres { cpus: cpus * nodes, mem_mib, nodes, gpus: u64::from(row.job.gpus) * nodes }
}

pub fn dependency(row: &JobRow) -> String {
    let kind = |after: &After| match after {
        After::Start | After::StartOrEnd => "after",
        After::Ok => "afterok",
        After::NotOk => "afternotok",
        After::Any => "afterany",
        After::EachOk => "aftercorr",
    };
    let text = |DependencyView { after, job, task, delay_s, is_namesake, state }: &DependencyView| {
        let task = task.map(|task| format!("_{task}")).unwrap_or_default();
        let delay = if *delay_s > 0 { format!("+{}", delay_s / 60) } else { String::new() };
        let subject = if *is_namesake { "singleton".into() } else { format!("{}:{job}{task}{delay}", kind(after)) };
        format!("{subject}({})", if *state == DependencyState::Failed { "failed" } else { "unfulfilled" })
    };
    let unmet =
        row.job.dependencies.iter().filter(|it| it.state != DependencyState::Met && row.state == JobState::Pending);
    or_null(Some(unmet.map(text).unique().join(if row.job.needs_one_dependency { "?" } else { "," })))
}

/// Its exit status, or else the signal that killed it.
pub fn ending(row: &JobRow) -> (i32, i32) {
    row.signal().map_or_else(|| (row.exit_code().unwrap_or(0), 0), |signal| (0, signal))
}

pub fn ending_text((status, signal): (i32, i32)) -> String {
    format!("{status}:{signal}")
}

/// When it could first have started. That is unknown while it is held, or waits for another job or its own tasks.
pub fn eligible_ms(row: &JobRow) -> Option<u64> {
    use PendingReason::{Admin, Dependency, FailedDependency, OwnTasks, Owner};
    let is_kept = row.state == JobState::Pending
        && matches!(row.job.awaits, Some(Owner | Admin | Dependency | FailedDependency | OwnTasks));
    (!is_kept).then(|| row.job.submitted_ms.max(row.job.begins_ms.unwrap_or(0)))
}

/// The seconds from then until it started, or until now.
pub fn waited_s(row: &JobRow) -> u64 {
    let end = row.started_ms.or(row.job.ended_ms).unwrap_or_else(now_ms);
    eligible_ms(row).map_or(0, |eligible| (end / 1000).saturating_sub(eligible / 1000))
}

/// When it started, or else when it should.
pub fn start_ms(row: &JobRow) -> Option<u64> {
    let begins_ms = row.job.begins_ms.filter(|_| row.job.awaits == Some(PendingReason::Time));
    row.started_ms.or_else(|| row.turn.as_ref()?.start_ms).or(begins_ms)
}

/// When it ended, or else when its time is up.
pub fn end_ms(row: &JobRow) -> Option<u64> {
    let limit_ms = row.job.time_limit_s.map(|limit| limit.saturating_mul(1000));
    row.ended_ms().or(start_ms(row).zip(limit_ms).map(|(start, limit)| start.saturating_add(limit)))
}

/// Where it should start.
pub fn planned_nodes(row: &JobRow) -> String {
    row.turn.as_ref().map(|turn| fold_hosts(&turn.nodes)).unwrap_or_default()
}

pub fn now_ms() -> u64 {
    Timestamp::now().as_millisecond().try_into().unwrap_or(0)
}
