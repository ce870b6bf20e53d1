//! The variables, node file and GPU file of a job of OpenPBS or Torque.

use peerq_gossip::NodeId;
use peerq_model::{CLUSTER_NAME, Threads};
use peerq_placement::{Launch, Peer};

use super::context::{Context, Variables, set, set_if};
use crate::execution::devices::DeviceGrant;

pub(super) fn variables(context: &Context) -> Variables {
    let Context { launch, request, .. } = context;
    let (number, cpus) = (launch.info.number, launch.allocation.cpus);
    let index = launch.task.map(|task| format!("[{task}]")).unwrap_or_default();
    let name_suffix = launch.task.filter(|_| request.names_tasks).map(|task| format!("-{task}")).unwrap_or_default();
    // A slot is an MPI process, however many cores it has.
    let slots: Vec<u32> = request.layout.spread(context.node_count()).collect();
    let threads = request.layout.threads.map(|threads| match threads {
        Threads::Count(count) => count,
        Threads::StatedCores => launch.info.needs().cpus.unwrap_or(1),
    });
    let mut of_job = vec![
        set("PBS_JOBID", format!("{number}{index}.{CLUSTER_NAME}")),
        set("PBS_JOBNAME", format!("{}{name_suffix}", request.name)),
        set_if("PBS_ACCOUNT", request.class.payer.account.as_ref()),
        set("PBS_ENVIRONMENT", if request.attached { "PBS_INTERACTIVE" } else { "PBS_BATCH" }),
        set("PBS_QUEUE", context.queue()),
        set("PBS_O_QUEUE", context.queue()),
        set("PBS_SERVER", CLUSTER_NAME),
        set("PBS_O_SERVER", CLUSTER_NAME),
        set("PBS_O_HOST", context.origin()),
        ("PBS_O_WORKDIR", Some(request.submit_dir().into())),
        ("PBS_JOBDIR", Some(request.workdir.to_vec())),
        set_if("PBS_ARRAYID", launch.task),
        set_if("PBS_ARRAY_INDEX", launch.task),
        set_if("PBS_ARRAY_ID", launch.task.map(|_| format!("{number}[].{CLUSTER_NAME}"))),
        set("PBS_NUM_NODES", context.node_count()),
        set("PBS_NUM_PPN", slots.first().unwrap_or(&1)),
        set("PBS_NP", request.layout.rank_count(context.node_count())),
        set("NCPUS", threads.unwrap_or(cpus)),
        set_if("PBS_WALLTIME", request.class.time_limit.map(|limit| limit.as_secs())),
        set("PBS_NODENUM", 0),
        set("PBS_VNODENUM", 0),
        set("PBS_TASKNUM", 1),
    ];
    // Under Torque, a job keeps the value that it was submitted with.
    of_job.extend(threads.map(|count| set("OMP_NUM_THREADS", count)));
    let files = vec![("PBS_NODEFILE".into(), context.host_file(&slots)), ("PBS_GPUFILE".into(), gpu_file(context))];
    Variables { of_job, of_node: Vec::new(), files }
}

/// Scripts hand these numbers to CUDA, so they are those that the job sees: from 0, where its other GPUs are hidden.
fn gpu_file(context: &Context) -> String {
    let (core, launch, count) = (context.core, context.launch, context.launch.allocation.gpus.len());
    let DeviceGrant { visible, indices, is_fenced, .. } = context.devices;
    let visible = visible.iter().find(|(name, _)| name == "CUDA_VISIBLE_DEVICES").map_or("", |(_, value)| value);
    let visible: Option<Vec<usize>> = visible.split(',').map(|number| number.parse().ok()).collect();
    let own = visible.filter(|numbers| numbers.len() == count).unwrap_or_else(|| indices.clone());
    let numbers = |place: usize| match launch.peers.get(place).filter(|(peer, _)| *peer != core.id()) {
        None => own.clone(),
        Some(_) if *is_fenced => (0..count).collect(),
        Some(&(node, _)) => core.read(|peer| held_on(peer, launch, node)).unwrap_or_else(|| (0..count).collect()),
    };
    let lines = |(place, host): (usize, &String)| -> String {
        numbers(place).iter().map(|number| format!("{host}-gpu{number}\n")).collect()
    };
    context.hosts.iter().enumerate().map(lines).collect()
}

fn held_on(peer: &Peer, launch: &Launch, node: NodeId) -> Option<Vec<usize>> {
    let shared = peer.gossip().state();
    let tenant = shared.load(node)?.tenants.iter().find(|it| (it.job, it.task) == (Some(launch.job), launch.task))?;
    let gpus = &shared.machine(node)?.gpus;
    Some((0..gpus.len()).filter(|&index| tenant.gpus.contains(&gpus[index].id())).collect())
}
