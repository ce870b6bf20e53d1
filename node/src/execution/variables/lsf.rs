//! The variables and host files of a job of LSF.

use peerq_model::CLUSTER_NAME;

use super::context::{Context, Variables, set, set_if};

/// As in LSF, a longer `LSB_HOSTS` is left out.
const LSB_HOSTS_BYTES: usize = 4096;

pub(super) fn variables(context: &Context) -> Variables {
    let Context { launch, request, .. } = context;
    let (info, slots, node) = (&launch.info, slots(context), context.core.name());
    let (file, slot_count) = (context.host_file(&slots), slots.iter().copied().map(u64::from).sum::<u64>());
    let index = launch.task.map(|task| format!("[{task}]")).unwrap_or_default();
    let counted: Vec<String> =
        context.hosts.iter().zip(&slots).map(|(host, count)| format!("{host} {count}")).collect();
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
        set("LSB_DJOB_NUMPROC", slot_count),
        set("LSB_MAX_NUM_PROCESSORS", slot_count),
        set("LSB_SUB_HOST", context.origin()),
        set("LSB_SUB_USER", &info.user.name),
        set("LSFUSER", &info.user.name),
        set("LSB_EXEC_CLUSTER", CLUSTER_NAME),
        set_if("LSB_INTERACTIVE", request.attached.then_some("Y")),
        ("LS_SUBCWD", Some(request.submit_dir().into())),
        ("LS_EXECCWD", Some(request.workdir.to_vec())),
        ("LSB_OUTPUTFILE", info.output_path(launch.task, node)),
        ("LSB_ERRORFILE", info.error_path(launch.task, node)),
        set_if("LSB_RESTART", (launch.attempt > 1).then_some("Y")),
    ];
    let files = vec![("LSB_DJOB_HOSTFILE".into(), file.clone()), ("LSB_DJOB_RANKFILE".into(), file)];
    Variables { of_job, of_node: Vec::new(), files }
}

/// The slots of each node in turn.
fn slots(context: &Context) -> Vec<u32> {
    let (layout, needs, nodes) = (context.request.layout, context.launch.info.needs(), context.node_count());
    if !context.states_ranks() {
        // The cores that come with a GPU are not slots.
        let each = if needs.exclusive { context.launch.allocation.cpus } else { needs.cpus.unwrap_or(1) };
        return vec![each; nodes as usize];
    }
    let ranks = layout.rank_count(nodes);
    match layout.ranks_per_node.filter(|tile| *tile > 0 && ranks.div_ceil(*tile) == nodes) {
        // `ptile` fills each host, and leaves the rest to the last.
        Some(tile) => (0..nodes).map(|place| tile.min(ranks - place * tile)).collect(),
        None => layout.spread(nodes).collect(),
    }
}
