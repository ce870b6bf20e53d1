//! `LSB_*`

use super::context::{Context, Variables, set, set_if};

/// As in LSF, a longer `LSB_HOSTS` is left out.
const HOSTS_BYTES: usize = 4096;

pub(super) fn variables(context: &Context) -> Variables {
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
        set_if("LSB_HOSTS", (file.len() <= HOSTS_BYTES).then(|| file.trim_end().replace('\n', " "))),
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
