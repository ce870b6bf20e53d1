//! Jobs and steps, as `squeue` and `scontrol` give them.

use itertools::Itertools;
use peerq_api::units::fold_hosts;
use peerq_model::CLUSTER_NAME;
use serde_json::{Value, json};

use super::tree::{Tree, epoch_s, exit_code, infinite, limit_minutes, number, optional, text, unset};
use crate::compat::{
    common::JobRow,
    slurm::{
        accounting_fields::{node_list, submit_line},
        job_fields as fields, job_paths as paths,
        steps::{Line, Step},
        tres::Tres,
    },
};

/// What Slurm has for the index of a step's job that is no array.
const NO_TASK: u32 = u32::MAX - 1;

pub fn queued_job(row: &JobRow) -> Value {
    let (job, layout, time) = (&row.job, row.job.layout, |ms| number(epoch_s(ms)));
    let (group, dependency) = (fields::group(row).unwrap_or_default(), fields::dependency(row));
    let held = row.nodes.iter().filter(|_| row.gpus.is_some()).map(|node| fields::gres_on(row, node)).collect_vec();
    let tree = Tree::of([
        ("job_id", fields::raw_number(row).into()),
        ("array_job_id", number(job.array.as_ref().map_or(0, |_| job.id))),
        ("array_task_id", optional(row.task())),
        ("array_task_string", text(row.tasks.as_ref().filter(|_| row.task().is_none()))),
        ("array_max_tasks", number(job.array.as_ref().and_then(|array| array.indices.max_running).unwrap_or(0))),
        ("name", job.name.clone().into()),
        ("user_name", job.user.clone().into()),
        ("user_id", job.uid.into()),
        ("group_name", group.0.into()),
        ("group_id", group.1.into()),
        ("account", text(job.account.as_ref())),
        ("qos", text(job.qos.as_ref())),
        ("partition", row.queues().into()),
        ("cluster", CLUSTER_NAME.into()),
        ("comment", text(job.comment.as_ref())),
        ("command", text(row.command.as_ref())),
        ("submit_line", submit_line(row).into()),
        ("job_state", json!([fields::state(row)])),
        ("state_reason", fields::reason(row).into()),
        ("state_description", text(row.reason())),
        ("exit_code", exit_code(fields::ending(row))),
        ("dependency", text(Some(dependency).filter(|text| text != "(null)"))),
        ("hold", job.held.into()),
        ("priority", number(fields::priority(row))),
        ("nice", (-job.priority).into()),
        ("requeue", job.may_rerun.into()),
        ("restart_cnt", fields::restarts(row).into()),
        ("batch_flag", fields::is_batch(row).into()),
        ("allocating_node", job.origin.clone().into()),
        ("batch_host", text(row.nodes.first())),
        ("nodes", fields::nodes(row).into()),
        ("scheduled_nodes", fields::planned_nodes(row).into()),
        ("required_nodes", fold_hosts(&job.on).into()),
        ("excluded_nodes", fold_hosts(&job.not_on).into()),
        ("features", fields::features(row).into()),
        ("node_count", number(job.node_count)),
        ("cpus", number(row.all_cpus())),
        ("tasks", number(layout.rank_count(job.node_count))),
        ("tasks_per_node", number(layout.ranks_per_node.unwrap_or(0))),
        ("cpus_per_task", number(layout.cpus_per_rank.unwrap_or(1))),
        ("minimum_cpus_per_node", number(fields::min_cpus(row))),
        ("minimum_tmp_disk_per_node", number(job.tmp_mib.unwrap_or(0))),
        ("memory_per_cpu", optional(fields::mem_per_cpu_mib(row))),
        ("memory_per_node", optional(fields::mem_per_node_mib(row))),
        ("gres_detail", held.into()),
        ("job_resources", resources(row)),
        ("tres_per_node", text(fields::gres(row))),
        ("tres_per_task", text(fields::tres_per_task(row))),
        ("tres_req_str", fields::asked_tres(row).text().into()),
        ("tres_alloc_str", text(fields::given_tres(row).map(Tres::text))),
        ("time_limit", limit_minutes(job.time_limit_s)),
        ("eligible_time", time(fields::eligible_ms(row))),
        ("start_time", time(fields::start_ms(row))),
        ("end_time", time(fields::end_ms(row))),
        ("current_working_directory", job.workdir.clone().into()),
    ]);
    tree.fill(time(Some(job.submitted_ms)), "submit_time accrue_time")
        .fill(paths::input(row), "standard_input stdin_expanded")
        .fill(text(paths::output(row)), "standard_output stdout_expanded")
        .fill(text(paths::error(row)), "standard_error stderr_expanded")
        .fill("", JOB_TEXTS)
        .fill(number(0), JOB_NUMBERS)
        .fill(unset(), "billable_tres cores_per_socket sockets_per_node threads_per_core")
        .fill(infinite(), "tasks_per_core tasks_per_socket")
        .fill(0, "association_id core_spec required_switches segment_size sockets_per_board")
        .fill(false, "contiguous reboot")
        .fill(json!([]), "flags job_size_str mail_type priority_by_partition profile shared")
        .done()
}

const JOB_TEXTS: &str = "admin_comment batch_features burst_buffer burst_buffer_state cluster_features container \
    container_id cpus_per_tres cron extra failed_node federation_origin federation_siblings_active \
    federation_siblings_viable het_job_id_set licenses licenses_allocated mail_user mcs_label memory_per_tres network \
    prefer resv_name selinux_context system_comment tres_bind tres_freq tres_per_job tres_per_socket wckey";
const JOB_NUMBERS: &str = "deadline delay_boot het_job_id het_job_offset last_sched_evaluation max_cpus max_nodes \
    pre_sus_time preempt_time preemptable_time resize_time suspend_time tasks_per_board tasks_per_tres time_minimum";

fn resources(row: &JobRow) -> Value {
    let Some((cpus, mem_mib)) = row.given() else { return Value::Null };
    let part = |(index, name)| {
        let (cpus, memory) = (json!({ "count": cpus, "used": cpus }), json!({ "allocated": mem_mib, "used": mem_mib }));
        json!({ "index": index, "name": name, "cpus": cpus, "memory": memory, "sockets": [] })
    };
    let tree = Tree::of([
        ("cpus", row.all_cpus().into()),
        ("nodes.count", row.nodes.len().into()),
        ("nodes.list", fields::nodes(row).into()),
        ("nodes.whole", row.job.exclusive.into()),
        ("nodes.allocation", row.nodes.iter().enumerate().map(part).collect()),
    ]);
    tree.done()
}

pub fn running_step(line: &Line) -> Value {
    let (row, step) = (&line.row, line.step.as_ref());
    let tree = Tree::of([
        ("id", line.id(fields::raw_id(row)).into()),
        ("array.job_id", row.task().map_or(0, |_| row.job.id).into()),
        ("array.task_id", row.task().unwrap_or(NO_TASK).into()),
        ("name", text(step.map(|step| &step.name))),
        ("user", row.job.user.clone().into()),
        ("partition", row.queue().into()),
        ("cluster", CLUSTER_NAME.into()),
        ("state", json!([line.state()])),
        ("nodes", node_list(line).into()),
        ("number_cpus", line.cpus().into()),
        ("number_tasks", step.map_or(0, Step::ranks).into()),
        ("tres.allocation", text(line.tres().map(Tres::sorted_text))),
        ("time.start", number(epoch_s(line.started_ms()))),
        ("time.running", number(line.elapsed_s())),
        ("time.limit", infinite()),
    ]);
    tree.fill("", "container network reserved_ports stderr stdin stdout submit_line").done()
}
