//! The variables and host files that a job of Slurm, PBS or LSF expects.

mod context;
mod lsf;
mod pbs;

use peerq_api::units::{fold_counts, fold_hosts};
use peerq_model::{CLUSTER_NAME, Dialect, MemRate};
use peerq_placement::Launch;
use peerq_supervisor::protocol::ByteBuf;

pub use self::context::Variables;
use self::context::{Context, Variable, set, set_if};
use crate::{core::Core, execution::devices::DeviceGrant};

pub fn of(dialect: Dialect, core: &Core, launch: &Launch, hosts: &[String], devices: &DeviceGrant) -> Variables {
    let context = Context { launch, request: &launch.info.request, core, hosts, devices };
    match dialect {
        Dialect::Native => Variables::default(),
        Dialect::Slurm => slurm(&context),
        Dialect::Pbs => pbs::variables(&context),
        Dialect::Lsf => lsf::variables(&context),
    }
}

pub fn stated(variables: &[Variable]) -> impl Iterator<Item = (ByteBuf, ByteBuf)> {
    variables.iter().filter_map(|(name, value)| Some((ByteBuf::from(name.as_bytes()), value.clone()?.into())))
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
    let started =
        context.core.read(|peer| peer.runner().running().find(|it| it.claim == launch.claim).map(|it| it.started));
    let started_s = started.map(|time| time.0 / 1000);
    // Slurm gives a job with no limit a year.
    let limit_s = request.class.time_limit.map_or(365 * 86_400, |limit| limit.as_secs());
    let of_job = vec![
        set_if("ENVIRONMENT", (!request.attached).then_some("BATCH")),
        set_if("SLURM_JOB_START_TIME", started_s),
        set_if("SLURM_JOB_END_TIME", started_s.map(|start| start + limit_s)),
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
