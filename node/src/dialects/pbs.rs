//! `PBS_*`, of Torque and PBS Pro alike.

use peerq_gossip::NodeId;
use peerq_placement::model::CLUSTER_NAME;

use super::{Facts, Variables, set, set_if};

pub(super) fn variables(facts: &Facts) -> Variables {
    let Facts { launch, request, .. } = facts;
    let (number, cpus) = (launch.info.number, launch.allocation.cpus);
    let index = launch.task.map(|task| format!("[{task}]")).unwrap_or_default();
    let of_job = vec![
        set("PBS_JOBID", format!("{number}{index}.{CLUSTER_NAME}")),
        set("PBS_JOBNAME", &request.name),
        set("PBS_ENVIRONMENT", if request.attached { "PBS_INTERACTIVE" } else { "PBS_BATCH" }),
        set("PBS_QUEUE", facts.queue()),
        set("PBS_O_QUEUE", facts.queue()),
        set("PBS_SERVER", CLUSTER_NAME),
        set("PBS_O_SERVER", CLUSTER_NAME),
        set("PBS_O_HOST", facts.origin()),
        ("PBS_O_WORKDIR", Some(request.submit_dir().into())),
        ("PBS_JOBDIR", Some(request.workdir.to_vec())),
        set_if("PBS_ARRAYID", launch.task),
        set_if("PBS_ARRAY_INDEX", launch.task),
        set_if("PBS_ARRAY_ID", launch.task.map(|_| format!("{number}[].{CLUSTER_NAME}"))),
        set("PBS_NUM_NODES", facts.node_count()),
        set("PBS_NUM_PPN", cpus),
        set("PBS_NP", facts.slot_count()),
        set("NCPUS", cpus),
        set_if("PBS_WALLTIME", request.class.time_limit.map(|limit| limit.as_secs())),
        set("PBS_NODENUM", 0),
        set("PBS_VNODENUM", 0),
        set("PBS_TASKNUM", 1),
    ];
    let files = vec![("PBS_NODEFILE".into(), facts.host_file()), ("PBS_GPUFILE".into(), gpu_file(facts))];
    Variables { of_job, of_node: Vec::new(), files }
}

/// Scripts hand these numbers to CUDA, so they are those that the job sees: from 0, where its other GPUs are hidden.
fn gpu_file(facts: &Facts) -> String {
    let (launch, count) = (facts.launch, facts.launch.allocation.gpus.len());
    let real = facts.node.devices.borrow().indices(&launch.allocation.gpus);
    let visible: Option<Vec<usize>> = facts.visible.split(',').map(|number| number.parse().ok()).collect();
    let own = visible.filter(|numbers| numbers.len() == count).unwrap_or(real);
    let is_fenced = facts.node.supervisor.borrow().fences_devices;
    let numbers = |place: usize| match launch.peers.get(place).filter(|(peer, _)| *peer != facts.node.id) {
        None => own.clone(),
        Some(&(peer, _)) => held_on(facts, peer).filter(|_| !is_fenced).unwrap_or_else(|| (0..count).collect()),
    };
    let lines = |(place, host): (usize, &String)| -> String {
        numbers(place).iter().map(|number| format!("{host}-gpu{number}\n")).collect()
    };
    facts.hosts.iter().enumerate().map(lines).collect()
}

fn held_on(facts: &Facts, node: NodeId) -> Option<Vec<usize>> {
    let (peer, launch) = (facts.node.peer.borrow(), facts.launch);
    let shared = peer.gossip().state();
    let tenant = shared.load(node)?.tenants.iter().find(|it| (it.job, it.task) == (Some(launch.job), launch.task))?;
    let gpus = &shared.machine(node)?.gpus;
    Some((0..gpus.len()).filter(|&index| tenant.gpus.contains(&gpus[index].id())).collect())
}
