//! The variables and host files that a job of Slurm, PBS or LSF expects.

use peerq_api::units::{fold_counts, fold_hosts};
use peerq_gossip::NodeId;
use peerq_model::{CLUSTER_NAME, Dialect, MemRate, ONLY_QUEUE, Request};
use peerq_placement::{Launch, Peer};
use peerq_supervisor::protocol::ByteBuf;

use crate::{core::Core, execution::devices::DeviceGrant};

/// As in LSF, a longer `LSB_HOSTS` is left out.
const LSB_HOSTS_BYTES: usize = 4096;

/// One without a value is only taken out of the job's environment, where it would describe the job that submitted it.
type Variable = (&'static str, Option<Vec<u8>>);

#[derive(Default)]
pub struct Variables {
    /// A step may change these.
    pub of_job: Vec<Variable>,
    /// Each rank gets those of its own node.
    pub of_node: Vec<Variable>,
    pub files: Vec<(String, String)>,
}

struct Context<'a> {
    launch: &'a Launch,
    request: &'a Request,
    core: &'a Core,
    hosts: &'a [String],
    devices: &'a DeviceGrant,
}

pub fn of(dialect: Dialect, core: &Core, launch: &Launch, hosts: &[String], devices: &DeviceGrant) -> Variables {
    let context = Context { launch, request: &launch.info.request, core, hosts, devices };
    match dialect {
        Dialect::Native => Variables::default(),
        Dialect::Slurm => slurm(&context),
        Dialect::Pbs => pbs(&context),
        Dialect::Lsf => lsf(&context),
    }
}

pub fn stated(variables: &[Variable]) -> impl Iterator<Item = (ByteBuf, ByteBuf)> {
    variables.iter().filter_map(|(name, value)| Some((ByteBuf::from(name.as_bytes()), value.clone()?.into())))
}

impl Variables {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.of_job.iter().chain(&self.of_node).map(|(name, _)| *name)
    }
}

impl Context<'_> {
    fn node_count(&self) -> u32 {
        self.hosts.len() as u32
    }

    fn states_ranks(&self) -> bool {
        self.request.layout.ranks.or(self.request.layout.ranks_per_node).is_some()
    }

    /// Each node's ranks where the job states them, and else its cores.
    fn slots(&self) -> Vec<(&str, u32)> {
        let slots = |ranks| if self.states_ranks() { ranks } else { self.launch.allocation.cpus };
        self.hosts.iter().map(String::as_str).zip(self.request.layout.spread(self.node_count()).map(slots)).collect()
    }

    fn slot_count(&self) -> u64 {
        self.slots().iter().map(|(_, count)| u64::from(*count)).sum()
    }

    fn host_file(&self) -> String {
        self.slots().iter().map(|(host, count)| format!("{host}\n").repeat(*count as usize)).collect()
    }

    fn queue(&self) -> &str {
        self.request.class.partition.as_deref().unwrap_or(ONLY_QUEUE)
    }

    fn origin(&self) -> String {
        self.core.name_of(self.launch.info.origin)
    }

    fn last_index(&self) -> Option<u32> {
        self.launch.info.task_at(self.launch.info.task_count().saturating_sub(1))
    }

    fn index_step(&self) -> Option<u32> {
        self.request.array.as_ref().map(|array| if let [only] = array.spans[..] { only.step } else { 1 })
    }
}

fn set(name: &'static str, value: impl ToString) -> Variable {
    set_if(name, Some(value))
}

fn set_if(name: &'static str, value: Option<impl ToString>) -> Variable {
    (name, value.map(|value| value.to_string().into_bytes()))
}

fn slurm(context: &Context) -> Variables {
    let Context { launch, request, .. } = context;
    let (info, allocation, layout, nodes) = (&launch.info, &launch.allocation, request.layout, context.node_count());
    let id = launch.task.and_then(|task| info.number.task_id(task)).unwrap_or(info.number.0);
    // Lightning takes a count of tasks as a sign that srun has started them.
    let ranks = context.states_ranks().then(|| layout.rank_count(nodes));
    let (hosts, needs) = (fold_hosts(context.hosts), info.needs());
    let (per_cpu, per_gpu) = match needs.mem_rate.filter(|_| needs.mem_mib.is_none()) {
        Some(MemRate::PerCpu(mib)) => (Some(mib), None),
        Some(MemRate::PerGpu(mib)) => (None, Some(mib)),
        _ => (None, None),
    };
    // `mpirun` starts this many ranks. Where the job states none, Slurm gives as many as its cores could hold.
    let room = (allocation.cpus / layout.cpus_per_rank.unwrap_or(1).max(1)).max(1);
    let slots = |ranks| if context.states_ranks() { ranks } else { room };
    let gpu_kind =
        needs.gpus.iter().flat_map(|gpus| gpus.kinds.first()).map(|kind| format!("{kind}:")).collect::<String>();
    let of_job = vec![
        set("SLURM_CLUSTER_NAME", CLUSTER_NAME),
        set("SLURM_JOB_ID", id),
        set("SLURM_JOBID", id),
        set("SLURM_JOB_NAME", &request.name),
        set("SLURM_JOB_USER", &info.user.name),
        set("SLURM_JOB_UID", info.user.uid),
        set("SLURM_JOB_PARTITION", context.queue()),
        set_if("SLURM_JOB_ACCOUNT", request.class.payer.account.as_ref()),
        set_if("SLURM_JOB_QOS", request.class.qos.as_ref()),
        set("SLURM_JOB_NODELIST", &hosts),
        set("SLURM_NODELIST", &hosts),
        set("SLURM_JOB_NUM_NODES", nodes),
        set("SLURM_NNODES", nodes),
        set("SLURM_JOB_CPUS_PER_NODE", fold_counts((0..nodes).map(|_| allocation.cpus))),
        set("SLURM_TASKS_PER_NODE", fold_counts(layout.spread(nodes).map(slots))),
        set_if("SLURM_NTASKS", ranks),
        set_if("SLURM_NPROCS", ranks),
        set_if("SLURM_NTASKS_PER_NODE", layout.ranks_per_node),
        set_if("SLURM_CPUS_PER_TASK", layout.cpus_per_rank),
        set_if("SLURM_GPUS_PER_TASK", layout.gpus_per_rank.map(|count| format!("{gpu_kind}{count}"))),
        set_if("SLURM_MEM_PER_CPU", per_cpu),
        set_if("SLURM_MEM_PER_GPU", per_gpu),
        set_if("SLURM_MEM_PER_NODE", per_cpu.or(per_gpu).is_none().then_some(allocation.mem_mib)),
        set("SLURM_PROCID", 0),
        set("SLURM_LOCALID", 0),
        set("SLURM_NODEID", 0),
        set("SLURM_GTIDS", 0),
        set_if("SLURM_RESTART_COUNT", (launch.attempt > 1).then(|| launch.attempt - 1)),
        ("SLURM_SUBMIT_DIR", Some(request.submit_dir().into())),
        set("SLURM_SUBMIT_HOST", context.origin()),
        set_if("SLURM_ARRAY_JOB_ID", launch.task.map(|_| info.number)),
        set_if("SLURM_ARRAY_TASK_ID", launch.task),
        set_if("SLURM_ARRAY_TASK_COUNT", launch.task.map(|_| info.task_count())),
        set_if("SLURM_ARRAY_TASK_MIN", info.task_at(0)),
        set_if("SLURM_ARRAY_TASK_MAX", context.last_index()),
        set_if("SLURM_ARRAY_TASK_STEP", context.index_step()),
    ];
    let gpus: Vec<String> = context.devices.indices.iter().map(usize::to_string).collect();
    let of_node = vec![
        set("SLURMD_NODENAME", context.core.name()),
        set("SLURM_CPUS_ON_NODE", allocation.cpus),
        set_if("SLURM_GPUS_ON_NODE", Some(gpus.len()).filter(|count| *count > 0)),
        set_if("SLURM_JOB_GPUS", Some(gpus.join(",")).filter(|list| !list.is_empty())),
    ];
    Variables { of_job, of_node, files: Vec::new() }
}

/// Of Torque and PBS Pro alike.
fn pbs(context: &Context) -> Variables {
    let Context { launch, request, .. } = context;
    let (number, cpus) = (launch.info.number, launch.allocation.cpus);
    let index = launch.task.map(|task| format!("[{task}]")).unwrap_or_default();
    let of_job = vec![
        set("PBS_JOBID", format!("{number}{index}.{CLUSTER_NAME}")),
        set("PBS_JOBNAME", &request.name),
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
        set("PBS_NUM_PPN", cpus),
        set("PBS_NP", context.slot_count()),
        set("NCPUS", cpus),
        set_if("PBS_WALLTIME", request.class.time_limit.map(|limit| limit.as_secs())),
        set("PBS_NODENUM", 0),
        set("PBS_VNODENUM", 0),
        set("PBS_TASKNUM", 1),
    ];
    let files = vec![("PBS_NODEFILE".into(), context.host_file()), ("PBS_GPUFILE".into(), pbs_gpu_file(context))];
    Variables { of_job, of_node: Vec::new(), files }
}

/// Scripts hand these numbers to CUDA, so they are those that the job sees: from 0, where its other GPUs are hidden.
fn pbs_gpu_file(context: &Context) -> String {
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

fn lsf(context: &Context) -> Variables {
    let Context { launch, request, .. } = context;
    let (info, file, node) = (&launch.info, context.host_file(), context.core.name());
    let index = launch.task.map(|task| format!("[{task}]")).unwrap_or_default();
    let counted: Vec<String> = context.slots().iter().map(|(host, count)| format!("{host} {count}")).collect();
    let of_job = vec![
        set("LSB_JOBID", info.number),
        set("LSB_BATCH_JID", format!("{}{index}", info.number)),
        set("LSB_JOBNAME", format!("{}{index}", request.name)),
        set("LSB_JOBINDEX", launch.task.unwrap_or(0)),
        set_if("LSB_JOBINDEX_END", context.last_index()),
        set_if("LSB_JOBINDEX_STEP", context.index_step()),
        set("LSB_QUEUE", context.queue()),
        set("LSB_PROJECT_NAME", request.class.payer.account.as_deref().unwrap_or("default")),
        set_if("LSB_HOSTS", (file.len() <= LSB_HOSTS_BYTES).then(|| file.trim_end().replace('\n', " "))),
        set("LSB_MCPU_HOSTS", counted.join(" ")),
        set("LSB_DJOB_NUMPROC", context.slot_count()),
        set("LSB_MAX_NUM_PROCESSORS", context.slot_count()),
        set("LSB_SUB_HOST", context.origin()),
        ("LS_SUBCWD", Some(request.submit_dir().into())),
        ("LS_EXECCWD", Some(request.workdir.to_vec())),
        ("LSB_OUTPUTFILE", info.output_path(launch.task, node)),
        ("LSB_ERRORFILE", info.error_path(launch.task, node)),
        set_if("LSB_RESTART", (launch.attempt > 1).then_some("Y")),
    ];
    Variables { of_job, of_node: Vec::new(), files: vec![("LSB_DJOB_HOSTFILE".into(), file)] }
}
