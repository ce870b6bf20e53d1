//! Turns a job spec into a submission. The cluster decides how many nodes, and which jobs a name means.

use std::{
    env,
    io::{self, IsTerminal},
    ops::RangeInclusive,
    os::unix::ffi::OsStringExt,
};

use peerq_api::{GpuView, NodeView};
use peerq_model::{
    Class, Dialect, Error, Gpu, GpuNeeds, Inherited, JobNumber, ResourceLimit, Result, Submission, kind_matches,
};

use super::upload::{choose_folder, upload};
use crate::{
    client::Daemon,
    output::remark,
    spec::{Diagnostics, JobSpec, Program, Propagation, current_umask},
};

/// Asks the node only where the spec leaves it a choice.
pub fn prepare(mut spec: JobSpec, program: Program) -> anyhow::Result<Submission> {
    settle(&mut spec)?;
    let gone = |error| Error::failed(format!("the current folder is gone: {error}")).remedy("`cd` to one that exists");
    let here = env::current_dir().map_err(gone)?;
    let (folder, bundle) = match (&spec.send_paths[..], &spec.workdir) {
        ([], _) => (here, None),
        (paths, None) => (choose_folder(), Some(upload(&Daemon::find_or_start()?, &here, paths)?)),
        (_, Some(_)) => {
            let cause = "with --send a job has a folder of its own, but its script's directives name another";
            anyhow::bail!(Error::invalid(cause).remedy("`cd` in the script"));
        }
    };
    let inherited = inherited(&spec);
    Ok(spec.into_submission(program, folder, bundle, inherited))
}

/// Makes the choices that the spec leaves open.
fn settle(spec: &mut JobSpec) -> Result<()> {
    spec.diagnostics.require_no_refusal()?;
    let counts = spec.shape.node_counts()?;
    look_up_names(spec)?;
    spec.place(choose_node_count(spec, counts)?);
    print_warnings(&spec.diagnostics);
    Ok(())
}

/// Finds out what the spec's names of jobs and of a site's resources stand for.
pub(super) fn look_up_names(spec: &mut JobSpec) -> Result<()> {
    if !spec.site_resources.is_empty() {
        let features = Daemon::find_or_start()?.nodes()?.into_iter().flat_map(|node| node.features);
        spec.settle_site_resources(&features.collect::<Vec<_>>());
    }
    find_named_jobs(spec)
}

/// What the job takes over from this process.
pub fn inherited(spec: &JobSpec) -> Inherited {
    // PBS and LSF pass on no limits, but a node's own limit on open files is often too low for a data loader.
    let is_passed = |(limit, _): &(ResourceLimit, u64)| {
        *limit == ResourceLimit::OpenFiles
            || matches!(spec.request.dialect, Dialect::Native | Dialect::Slurm)
            || matches!(spec.propagation, Propagation::Only(_))
    };
    let mut limits = Vec::from_iter(spec.propagation.limits().into_iter().filter(is_passed));
    let open_files = limits.extract_if(.., |(limit, _)| *limit == ResourceLimit::OpenFiles).last().map_or(0, |it| it.1);
    Inherited {
        environment: spec.export.environment().into_iter().map(|(name, it)| (name.into_vec(), it.into_vec())).collect(),
        umask: current_umask(),
        open_files,
        limits,
        login_path: spec.export.login_path().map(Into::into),
        unknown: Default::default(),
    }
}

pub fn print_warnings(diagnostics: &Diagnostics) {
    diagnostics.warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
    if !diagnostics.ignored.is_empty() {
        remark(format_args!("accepted, with no effect here: {}", diagnostics.ignored.join(", ")));
    }
}

pub fn read_stdin_script(name: &str) -> Result<Program> {
    if io::stdin().is_terminal() {
        remark("type the script, and end it with Ctrl-D");
    }
    Program::stdin(name)
}

/// The fewest nodes whose hardware could hold the job, in the first partition that has enough. If none has, the node
/// that refuses the least count says why.
pub(super) fn choose_node_count(spec: &JobSpec, counts: RangeInclusive<u32>) -> Result<u32> {
    let first = *counts.start();
    if !spec.shape.is_open() {
        return Ok(first);
    }
    let daemon = Daemon::find_or_start()?;
    let (nodes, gpus, queues) = (daemon.nodes()?, daemon.gpus()?, daemon.queues()?);
    let mut class = Class::clone(&spec.request.class);
    let named = spec.partitions.iter().map(Some).chain(spec.partitions.is_empty().then_some(None));
    for name in named {
        let queue = queues.iter().find(|queue| name.map_or(queue.is_default, |name| queue.has_name(name)));
        if name.is_some() && queue.is_none() {
            continue;
        }
        for count in counts.clone().take(nodes.len()) {
            spec.shape.distribute(count, &mut class);
            let members = nodes.iter().filter(|node| queue.is_none_or(|queue| queue.has(node)));
            if members.filter(|node| could_hold(node, &gpus, &class)).count() >= count as usize {
                return Ok(count);
            }
        }
    }
    Ok(first)
}

fn could_hold(node: &NodeView, gpus: &[GpuView], class: &Class) -> bool {
    let needs = &class.needs;
    let own = gpus.iter().filter(|gpu| gpu.node == node.name);
    let own = Vec::from_iter(own.map(|it| Gpu {
        kind: it.kind.clone(),
        model: it.model.clone(),
        is_mig: it.mig,
        ..Gpu::default()
    }));
    let has = |one: &String| {
        node.features.iter().any(|it| it.eq_ignore_ascii_case(one)) || own.iter().any(|gpu| kind_matches(one, gpu))
    };
    let has_all = |all: &Vec<String>| all.iter().all(has);
    let has_gpus = |wanted: &GpuNeeds| {
        let suitable =
            own.iter().filter(|gpu| wanted.kinds.is_empty() || wanted.kinds.iter().any(|it| kind_matches(it, gpu)));
        suitable.count() >= wanted.count as usize
    };
    let cpus = needs.cpus.unwrap_or(1);
    needs.allows(&node.name)
        && (needs.features.is_empty() || needs.features.iter().any(has_all))
        && cpus <= node.cpus
        && needs.stated_mem_mib(cpus, node.mem_mib).is_none_or(|mib| mib <= node.mem_mib)
        && needs.gpus.as_ref().is_none_or(has_gpus)
}

/// A name means the latest of the submitter's jobs that has it, and those that have not ended. A pattern means all.
pub fn find_named_jobs(spec: &mut JobSpec) -> Result<()> {
    if spec.after_named.is_empty() {
        return Ok(());
    }
    let daemon = Daemon::find()?;
    for (after, name) in std::mem::take(&mut spec.after_named) {
        let mut named = daemon.own_jobs_named(&name)?;
        let Some(latest) = named.last().map(|job| job.id) else {
            let cause = format!("this job depends on {name:?}, and none of your jobs has that name");
            return Err(Error::not_found(cause).remedy("the job's id"));
        };
        named.retain(|job| !job.state.is_final() || job.id == latest || name.contains('*'));
        named.iter().for_each(|job| spec.depend(after, JobNumber(job.id)));
    }
    Ok(())
}
