//! Nodes and partitions, as `scontrol` and `sinfo` give them.

use peerq_model::CLUSTER_NAME;
use serde_json::{Value, json};

use super::tree::{Tree, infinite, limit_minutes, number, optional, text, unset};
use crate::{
    client::Queue,
    compat::{
        common::SLURM_RELEASE,
        slurm::node_fields::{Host, names, total_tres},
    },
};

pub fn node(host: &Host) -> Value {
    let (node, [configured, allocated]) = (&host.node, host.tres());
    let tree = Tree::of([
        ("address", host.address().into()),
        ("cluster_name", CLUSTER_NAME.into()),
        ("version", SLURM_RELEASE.into()),
        ("state", host.flags().into()),
        ("reason", text(node.reason.as_ref())),
        ("partitions", node.partitions.clone().into()),
        ("alloc_cpus", node.used_cpus.into()),
        ("alloc_idle_cpus", node.cpus.saturating_sub(node.used_cpus).into()),
        ("real_memory", node.mem_mib.into()),
        ("alloc_memory", node.used_mem_mib.into()),
        ("free_mem", number(host.free_mem_mib())),
        ("temporary_disk", node.tmp_mib.into()),
        ("gres", host.gres().into()),
        ("gres_used", host.gres_used().into()),
        ("gres_drained", "N/A".into()),
        ("tres", configured.into()),
        ("tres_used", allocated.into()),
    ]);
    tree.fill(node.name.clone(), "name hostname")
        .fill(node.cpus, "cpus effective_cpus cores")
        .fill(node.features.clone(), "features active_features")
        .fill(1, "boards sockets threads weight")
        .fill(0, "cpu_load port specialized_cores specialized_memory")
        .fill(unset(), "boot_time last_busy reason_changed_at slurmd_start_time")
        .fill("", "architecture comment extra mcs_label operating_system owner reason_set_by_user reservation")
        .done()
}

/// `hosts` are all of the cluster's.
pub fn partition(queue: &Queue, hosts: &[&Host]) -> Value {
    let (members, rule) = (Vec::from_iter(hosts.iter().copied().filter(|host| queue.has(&host.node))), &queue.rule);
    let tres = total_tres(&members);
    let tree = Tree::of([
        ("name", queue.name.clone().into()),
        ("flags", if queue.is_default { json!(["DEFAULT"]) } else { json!([]) }),
        ("partition.state", json!(["UP"])),
        ("nodes.configured", names(&members).into()),
        ("nodes.total", tres.nodes.into()),
        ("cpus.total", tres.cpus.into()),
        ("tres.configured", tres.text().into()),
        ("defaults.time", optional(rule.default_time.map(|time| time.as_secs().div_ceil(60)))),
        ("defaults.partition_memory_per_node", number(rule.default_mem_mib.unwrap_or(0))),
        ("maximums.time", limit_minutes(queue.max_time_s())),
        ("priority.tier", rule.priority.into()),
        ("priority.job_factor", 1.into()),
    ]);
    tree.fill(infinite(), "maximums.nodes maximums.cpus_per_node")
        .fill(unset(), "defaults.partition_memory_per_cpu maximums.partition_memory_per_cpu")
        .fill(number(0), "maximums.partition_memory_per_node")
        .fill(0, "grace_time minimums.nodes")
        .fill("", "accounts.allowed accounts.deny alternate cluster groups.allowed nodes.allowed_allocation")
        .fill("", "qos.allowed qos.assigned qos.deny tres.billing_weights")
        .done()
}

/// Nodes of one partition that are alike, and in the same state.
pub fn node_group(queue: &Queue, members: &[&Host], all: &[&Host]) -> Value {
    let first = |value: fn(&Host) -> String| text(members.first().map(|host| value(host)));
    let amount = |amount: fn(&Host) -> u64| members.first().map_or(0, |host| amount(host));
    let sums = |counts: fn(&Host) -> [u32; 4]| {
        let sum = |place: usize| members.iter().map(|host| u64::from(counts(host)[place])).sum::<u64>();
        json!({ "allocated": sum(0), "idle": sum(1), "other": sum(2), "total": sum(3) })
    };
    let tree = Tree::of([
        ("partition", partition(queue, all)),
        ("node.state", members.first().map(|host| host.flags()).unwrap_or_default().into()),
        ("nodes", sums(Host::counts)),
        ("nodes.nodes", members.iter().map(|host| host.node.name.clone()).collect()),
        ("cpus", sums(Host::cpus)),
        ("cpus.per_node.max", infinite()),
        ("memory.allocated", amount(|host| host.node.used_mem_mib).into()),
        ("gres.total", first(Host::gres)),
        ("gres.used", first(Host::gres_used)),
        ("reason.description", first(|host| host.node.reason.clone().unwrap_or_default())),
    ]);
    tree.fill(amount(|host| host.node.cpus.into()), "cpus.minimum cpus.maximum cores.minimum cores.maximum")
        .fill(amount(|host| host.node.mem_mib), "memory.minimum memory.maximum")
        .fill(number(amount(Host::free_mem_mib)), "memory.free.minimum memory.free.maximum")
        .fill(amount(|host| host.node.tmp_mib), "disk.minimum disk.maximum")
        .fill(first(Host::features), "features.total features.active")
        .fill(1, "sockets.minimum sockets.maximum threads.minimum threads.maximum weight.minimum weight.maximum")
        .fill(0, "cpus.load.minimum cpus.load.maximum port reason.time")
        .fill(json!([]), "nodes.addresses nodes.hostnames")
        .fill("", "cluster comment extra reason_set_by_user reservation")
        .done()
}
