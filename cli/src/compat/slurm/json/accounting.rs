//! Jobs and steps, as `sacct` gives them.

use itertools::Itertools;
use peerq_model::CLUSTER_NAME;
use serde_json::{Value, json};

use super::tree::{Tree, epoch_s, exit_code, infinite, limit_minutes, number, optional, text};
use crate::compat::slurm::{
    accounting_fields::{cancelled_by, least, most, node_list, submit_line},
    job_fields as fields, job_paths as paths,
    steps::{CPU_MS, Line, MEMORY_BYTES, Part, READ_BYTES, Reading, Step, WRITTEN_BYTES},
    tres::Tres,
};

/// A resource's type, name and id.
type Resource = (&'static str, &'static str, u32);

const CPU: Resource = ("cpu", "", 1);
const MEMORY: Resource = ("mem", "", 2);
const NODE: Resource = ("node", "", 4);
const DISK: Resource = ("fs", "disk", 6);
const GPU: Resource = ("gres", "gpu", 1001);

pub fn recorded_job(line: &Line, steps: Vec<Step>) -> Value {
    let (row, job) = (&line.row, &line.row.job);
    let steps = steps.into_iter().map(|it| step(&Line { step: Some(it.clone()), ..line.clone() }, &it));
    let throttle = job.array.as_ref().and_then(|array| array.indices.max_running);
    let tree = Tree::of([
        ("job_id", fields::raw_number(row).into()),
        ("array.job_id", job.array.as_ref().map_or(0, |_| job.id).into()),
        ("array.task_id", optional(row.task())),
        ("array.task", text(row.tasks.as_ref().filter(|_| row.task().is_none()))),
        ("array.limits.max.running.tasks", throttle.unwrap_or(0).into()),
        ("name", job.name.clone().into()),
        ("group", fields::group(row).unwrap_or_default().0.into()),
        ("partition", row.queue().into()),
        ("comment.job", text(job.comment.as_ref())),
        ("constraints", fields::features(row).into()),
        ("exclusive", fields::exclusive(row).into()),
        ("submit_line", submit_line(row).into()),
        ("state.current", json!([line.state()])),
        ("state.reason", fields::reason(row).into()),
        ("exit_code", exit_code(line.ending())),
        ("derived_exit_code", exit_code(line.derived_ending())),
        ("kill_request_user", cancelled_by(row).into()),
        ("hold", job.held.into()),
        ("priority", number(fields::priority(row))),
        ("restart_cnt", fields::restarts(row).into()),
        ("nodes", node_list(line).into()),
        ("allocation_nodes", line.tres().map_or(0, |tres| tres.nodes).into()),
        ("required.CPUs", fields::asked_tres(row).cpus.into()),
        ("required.memory_per_cpu", optional(fields::mem_per_cpu_mib(row))),
        ("required.memory_per_node", optional(fields::mem_per_node_mib(row))),
        ("tres.requested", counts(Some(fields::asked_tres(row)))),
        ("tres.allocated", counts(line.tres())),
        ("time.submission", epoch_s(Some(job.submitted_ms)).into()),
        ("time.eligible", epoch_s(fields::eligible_ms(row)).into()),
        ("time.start", epoch_s(line.started_ms()).into()),
        ("time.end", epoch_s(line.ended_ms()).into()),
        ("time.planned", number(fields::waited_s(row))),
        ("time.limit", limit_minutes(job.time_limit_s)),
        ("working_directory", job.workdir.clone().into()),
        ("steps", steps.collect()),
    ]);
    with_times(tree, line)
        .fill(job.user.clone(), "user association.user")
        .fill(text(job.account.as_ref()), "account association.account")
        .fill(text(job.qos.as_ref()), "qos qosreq")
        .fill(CLUSTER_NAME, "cluster association.cluster")
        .fill(paths::input(row), "stdin stdin_expanded")
        .fill(text(paths::output(row)), "stdout stdout_expanded")
        .fill(text(paths::error(row)), "stderr stderr_expanded")
        .fill("", "association.partition block comment.administrator comment.system container extra failed_node")
        .fill("", "licenses mcs.label reservation.name script used_gres wckey.wckey")
        .fill(0, "association.id het.job_id reservation.id segment_size")
        .fill(json!([]), "flags wckey.flags")
        .done()
}

fn step(line: &Line, step: &Step) -> Value {
    let taken_in = [(CPU, CPU_MS), (MEMORY, MEMORY_BYTES), (DISK, READ_BYTES)];
    let tree = Tree::of([
        ("step.id", line.id(fields::raw_id(&line.row)).into()),
        ("step.name", step.name.clone().into()),
        ("state", json!([fields::state_name(step.state)])),
        ("exit_code", exit_code(step.ending)),
        ("nodes.count", step.parts.len().into()),
        ("nodes.range", step.nodes().into()),
        ("nodes.list", step.parts.iter().map(|part| part.node.clone()).collect()),
        ("tasks.count", step.ranks().into()),
        ("time.start", number(epoch_s(line.started_ms()))),
        ("time.end", number(epoch_s(line.ended_ms()))),
        ("time.limit", infinite()),
        ("tres.allocated", counts(line.tres())),
        ("tres.requested", usage(step, &taken_in)),
        ("tres.consumed", usage(step, &[(DISK, WRITTEN_BYTES)])),
    ]);
    with_times(tree, line).fill("", "kill_request_user step.stderr step.stdin step.stdout submit_line").done()
}

/// Processor time is not measured apart for the user and the system. Clients add the two up, so all is the user's.
fn with_times(tree: Tree, line: &Line) -> Tree {
    let span = |ms: u64| json!({ "seconds": ms / 1000, "microseconds": ms % 1000 * 1000 });
    tree.fill(line.elapsed_s(), "time.elapsed")
        .fill(line.suspended_s(), "time.suspended")
        .fill(span(line.total(CPU_MS).unwrap_or(0)), "time.total time.user")
        .fill(span(0), "time.system")
}

fn count((kind, name, id): Resource, count: u64) -> Value {
    json!({ "type": kind, "name": name, "id": id, "count": count })
}

fn counts(tres: Option<Tres>) -> Value {
    let all = tres.into_iter().flat_map(|Tres { cpus, mem_mib, nodes, gpus }| {
        [(CPU, Some(cpus)), (MEMORY, mem_mib), (NODE, Some(nodes)), (GPU, Some(gpus).filter(|gpus| *gpus > 0))]
    });
    all.filter_map(|(resource, amount)| Some(count(resource, amount?))).collect()
}

fn usage(step: &Step, readings: &[(Resource, Reading)]) -> Value {
    let sums = |sum: fn(&Step, Reading) -> Option<u64>| {
        readings.iter().filter_map(|&(resource, reading)| Some(count(resource, sum(step, reading)?))).collect_vec()
    };
    let extremes = |find: fn(&Step, Reading) -> Option<(u64, &Part)>| {
        let placed = |&(resource, reading): &(Resource, Reading)| {
            let (amount, part) = find(step, reading)?;
            let mut value = count(resource, amount);
            value["node"] = part.node.clone().into();
            Some(value)
        };
        readings.iter().filter_map(placed).collect_vec()
    };
    json!({ "max": extremes(most), "min": extremes(least), "average": sums(Step::mean), "total": sums(Step::total) })
}
