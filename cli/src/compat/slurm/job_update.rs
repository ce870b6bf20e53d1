//! The keys of `scontrol update JobId=...`, most of which are options of `sbatch` under other names.

use peerq_model::{Layout, Result};

use super::{sbatch::Sbatch, values};
use crate::{
    compat::common::{count_within, invalid, reject, time_limit},
    spec::{JobSpec, Per},
};

const OPTIONS: [(&str, &str); 28] = [
    ("account", "--account"),
    ("comment", "--comment"),
    ("cpuspertask", "--cpus-per-task"),
    ("dependency", "--dependency"),
    ("eligibletime", "--begin"),
    ("excnodelist", "--exclude"),
    ("features", "--constraint"),
    ("gres", "--gres"),
    ("jobname", "--job-name"),
    ("mincpusnode", "--mincpus"),
    ("minmemorycpu", "--mem-per-cpu"),
    ("minmemorynode", "--mem"),
    ("mintmpdisknode", "--tmp"),
    ("name", "--job-name"),
    ("nice", "--nice"),
    ("numnodes", "--nodes"),
    ("numtasks", "--ntasks"),
    ("partition", "--partition"),
    ("priority", "--priority"),
    ("qos", "--qos"),
    ("reqnodelist", "--nodelist"),
    ("starttime", "--begin"),
    ("stderr", "--error"),
    ("stdin", "--input"),
    ("stdout", "--output"),
    ("taskspernode", "--ntasks-per-node"),
    ("trespernode", "--gres"),
    ("workdir", "--chdir"),
];

/// `pairs` have their keys in lower case.
pub fn apply(spec: JobSpec, pairs: &[(String, &str)]) -> Result<JobSpec> {
    let (layout, mut job) = (spec.request.layout, Sbatch::of(spec));
    for (key, value) in pairs {
        set(&mut job, key, value, layout).map_err(|error| error.within(format!("{key}={value}")))?;
    }
    if pairs.iter().any(|(key, value)| key == "reqnodelist" && !value.is_empty()) {
        // As in a submit, the job takes all the nodes that it names.
        let is_counted = pairs.iter().any(|(key, _)| key == "numnodes");
        let class = &job.spec.request.class;
        job.spec.shape.nodes.take_if(|_| !is_counted && class.needs.on.len() > class.nodes as usize);
        job.finish();
    }
    Ok(job.spec)
}

fn set(job: &mut Sbatch, key: &str, value: &str, layout: Layout) -> Result<()> {
    let spec = &mut job.spec;
    // Cores that were stated for each task follow the number of tasks.
    if ["cpuspertask", "numtasks", "taskspernode"].contains(&key) || (key == "numnodes" && layout.ranks.is_some()) {
        let each = spec.shape.cpus.get(&Per::Rank).copied().or(layout.cpus_per_rank.map(Into::into));
        (spec.shape.cpus, spec.shape.ranks_share_cores) =
            (each.map(|each| (Per::Rank, each)).into_iter().collect(), false);
    }
    if let Some(each) = layout.gpus_per_rank.filter(|_| ["numtasks", "taskspernode", "numnodes"].contains(&key)) {
        spec.shape.gpus = [(Per::Rank, each.into())].into();
    }
    spec.shape.is_spread &= key != "numnodes";
    if spec.shape.is_spread && ["cpuspertask", "numtasks", "taskspernode"].contains(&key) {
        spec.shape.nodes = None;
    }
    if ["gres", "trespernode"].contains(&key) {
        spec.shape.gpus.remove(&Per::Job);
    }
    let limit_s = spec.request.class.time_limit.map(|limit| limit.as_secs());
    let adjusted = |by: &str, towards: fn(u64, u64) -> u64| {
        let by = values::time_limit(by)?.unwrap_or_default().as_secs();
        let left = towards(limit_s.ok_or(invalid!("the job has no limit to change"))?, by);
        if left == 0 { Err(invalid!("that would leave the job no time")) } else { time_limit(left) }
    };
    match (key, value.split_at_checked(1)) {
        ("timelimit+", _) => spec.class().time_limit = adjusted(value, u64::saturating_add)?,
        ("timelimit-", _) => spec.class().time_limit = adjusted(value, u64::saturating_sub)?,
        ("timelimit", Some(("+", by))) => spec.class().time_limit = adjusted(by, u64::saturating_add)?,
        ("timelimit", Some(("-", by))) if by != "1" => spec.class().time_limit = adjusted(by, u64::saturating_sub)?,
        ("timelimit", _) => spec.class().time_limit = values::time_limit(value)?,
        ("priority", _) if value == "0" => spec.request.held = true,
        ("dependency", _) if ["", "0"].contains(&value) => spec.clear_dependencies(),
        ("reqnodelist", None) => (spec.class().needs.on, spec.class().node_set) = Default::default(),
        ("excnodelist", None) => spec.class().needs.not_on.clear(),
        ("gres" | "trespernode", _) if ["", "0"].contains(&value) => spec.shape.gpus.clear(),
        ("arraytaskthrottle", _) => {
            let array = spec.request.array.as_mut().ok_or(invalid!("the job is not an array"))?;
            array.max_running = Some(count_within(value, 0, u32::MAX)?).filter(|most| *most > 0);
        }
        ("numcpus", _) => {
            spec.shape.cpus =
                [(Per::Job, count_within(value.split('-').next().unwrap_or(value), 1, u32::MAX)?.into())].into();
        }
        ("tresperjob" | "trespertask", _) => {
            spec.shape.gpus.clear();
            let per_job = value.trim_start_matches("gres").trim_start_matches(['/', ':']).strip_prefix("gpu");
            let per_job = per_job
                .filter(|_| key == "tresperjob")
                .map(|rest| rest.trim_start_matches([':', '=']).replace('=', ":"));
            job.set(
                if per_job.is_some() { "--gpus" } else { "--tres-per-task" },
                key,
                per_job.as_deref().unwrap_or(value),
            )?;
        }
        _ => {
            let Some((_, option)) = OPTIONS.iter().find(|(known, _)| *known == key) else {
                reject!("there is no such key, or it cannot change after the submit", remedy = "a new job");
            };
            job.set(option, key, value)?;
        }
    }
    Ok(())
}
