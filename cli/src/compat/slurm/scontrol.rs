//! `scontrol`

use std::{env, io::Write, process::ExitCode};

use anyhow::bail;
use peerq_api::{
    DrainChange, DrainTarget, JobChange, JobResult, RerunTasks, request,
    text::printable,
    units::{expand_hosts, fold_hosts},
};
use peerq_model::{Array, CLUSTER_NAME, MemRate, Result, limits};

use super::{
    format::{date, long_time, or_null, size},
    job_fields as fields,
    node_fields::{Host, host_order, hosts},
    values,
};
use crate::{
    client::{Daemon, Queue},
    compat::common::{
        self, Args, JobControl, JobRow, SLURM_RELEASE, Stdout, Style, Syntax, invalid, parse_ids, priority, reject,
        rows_of, rows_of_all, time_limit, unfinished_rows, with_attempts,
    },
    output::{Gaps, say},
    session,
    spec::Selection,
};

pub const VERBS: &str = "show | hold | release | suspend | resume | requeue | update | ping ...";

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a --all, -o --oneliner"],
    ignored: "-M --cluster --clusters=, -d --details, --federation, --hide, --local, -Q --quiet, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq show ID --json`"), ("-u --uid=", "run it as that user")],
};

pub fn main(args: &Args, out: &mut Stdout) -> anyhow::Result<ExitCode> {
    let (verb, rest) =
        args.operands.split_first().map_or((String::new(), &[][..]), |(verb, rest)| (verb.to_lowercase(), rest));
    let change = match &*verb {
        "show" => return show(rest, args.has("--oneliner"), out),
        "update" => return Ok(update(rest)?),
        "ping" => {
            // The local node stands for the controller.
            writeln!(out, "Slurmctld(primary) at {} is UP", Daemon::find()?.call(&request::GetStatus)?.node)?;
            return Ok(ExitCode::SUCCESS);
        }
        "hold" | "uhold" => JobChange::Hold,
        "release" => JobChange::Release,
        "suspend" => JobChange::Suspend,
        "resume" => JobChange::Resume,
        "requeue" => JobChange::Requeue(None),
        _ => reject!("invalid keyword: {verb}", remedy = "{VERBS}"),
    };
    let lists: Vec<&str> = rest.iter().map(|word| word.rsplit('=').next().unwrap_or_default()).collect();
    let changes: Vec<_> = parse_ids(&lists)?.into_iter().map(|id| (id, change)).collect();
    if changes.is_empty() {
        reject!("too few arguments for keyword:{verb}", remedy = "a job's id after it");
    }
    if verb == "requeue" { requeue(&changes) } else { Ok(change_jobs(JobControl::new()?, &changes)?) }
}

/// An id that has ended is never used again, so such a job becomes a new one, whose id is printed as `sbatch` would.
fn requeue(changes: &[(Selection, JobChange)]) -> anyhow::Result<ExitCode> {
    let (mut control, mut unconfirmed) = (JobControl::new()?, None);
    for (&(id, _), result) in changes.iter().zip(control.change(changes)?) {
        let Some(tasks) = ended_tasks(&control.daemon, id, &result) else {
            control.report(id, &result, false);
            continue;
        };
        match session::rerun(&control.daemon, id.0, tasks, Ok) {
            Ok(job) => {
                say(format_args!("Submitted batch job {}", job.number))?;
                unconfirmed = unconfirmed.or((!job.is_confirmed).then(|| job.status()));
            }
            Err(error) => control.fail(format_args!("{error:#}")),
        }
    }
    Ok(unconfirmed.unwrap_or(control.status(1)))
}

/// What to run again, if it was not requeued because all that the id names has ended.
fn ended_tasks(daemon: &Daemon, id: Selection, result: &JobResult) -> Option<RerunTasks> {
    match (result, id.1) {
        (JobResult::Ended(_), None) => Some(RerunTasks::All),
        // These tasks may have ended while others of their array go on.
        (JobResult::Ended(_) | JobResult::Refused(_), Some(_)) => {
            let rows = rows_of(daemon, id).ok().filter(|rows| !rows.is_empty())?;
            let spans = rows.iter().flat_map(|row| &row.tasks).flat_map(|tasks| tasks.spans.clone()).collect();
            let max_running = rows[0].job.array.as_ref()?.indices.max_running;
            rows.iter().all(|row| row.state.is_final()).then(|| RerunTasks::Some(Array::joining(spans, max_running)))
        }
        _ => None,
    }
}

/// Every pair is checked before anything is changed.
fn update(words: &[String]) -> Result<ExitCode> {
    // `update job 11 ...` is `update JobId=11 ...`.
    let (mut words, mut pairs) = (words.iter(), Vec::new());
    while let Some(word) = words.next() {
        let (key, value) = word.split_once('=').unwrap_or_else(|| (word, words.next().map_or("", |value| value)));
        pairs.push((key.to_lowercase(), value));
    }
    let mut take =
        |names: &[&str]| pairs.iter().position(|(key, _)| names.contains(&&**key)).map(|at| pairs.remove(at).1);
    match (take(&["jobid", "job"]), take(&["nodename", "node"])) {
        (Some(jobs), None) if !pairs.is_empty() => update_jobs(jobs, &pairs),
        (None, Some(nodes)) => update_nodes(nodes, &pairs),
        _ => reject!("there is nothing to update", remedy = "JobId=11 TimeLimit=2:00:00, or NodeName=a State=RESUME"),
    }
}

fn update_jobs(jobs: &str, pairs: &[(String, &str)]) -> Result<ExitCode> {
    let (control, mut changes) = (JobControl::new()?, Vec::new());
    for id in parse_ids(&[jobs])? {
        let current_s = || Ok(control.daemon.job(id.0)?.time_limit_s);
        for (key, value) in pairs {
            changes.push((id, job_change(key, value, current_s).map_err(|it| it.within(format!("{key}={value}")))?));
        }
    }
    change_jobs(control, &changes)
}

fn change_jobs(mut control: JobControl, changes: &[(Selection, JobChange)]) -> Result<ExitCode> {
    for ((id, _), result) in changes.iter().zip(control.change(changes)?) {
        control.report(*id, &result, false);
    }
    Ok(control.status(1))
}

/// A relative time limit is made absolute here, so that a request that is sent again does not apply it twice.
fn job_change(key: &str, value: &str, current_s: impl Fn() -> Result<Option<u64>>) -> Result<JobChange> {
    let adjusted = |by: &str, towards: fn(u64, u64) -> u64| {
        let by = values::time_limit(by)?.unwrap_or_default().as_secs();
        time_limit(towards(current_s()?.ok_or(invalid!("the job has no limit to change"))?, by).max(1))
    };
    Ok(match (key, value.split_at_checked(1)) {
        ("timelimit+", _) => JobChange::TimeLimit(adjusted(value, u64::saturating_add)?),
        ("timelimit-", _) => JobChange::TimeLimit(adjusted(value, u64::saturating_sub)?),
        ("timelimit", Some(("+", by))) => JobChange::TimeLimit(adjusted(by, u64::saturating_add)?),
        ("timelimit", Some(("-", by))) if by != "1" => JobChange::TimeLimit(adjusted(by, u64::saturating_sub)?),
        ("timelimit", _) => JobChange::TimeLimit(values::time_limit(value)?),
        ("priority", _) if value == "0" => JobChange::Hold,
        ("priority", _) => JobChange::Priority(priority(value)?),
        ("nice", _) => JobChange::Priority(-priority(value)?),
        _ => reject!("only TimeLimit, Priority and Nice can change; for the rest, submit the job again"),
    })
}

fn update_nodes(nodes: &str, pairs: &[(String, &str)]) -> Result<ExitCode> {
    let value = |name: &str| pairs.iter().find(|(key, _)| key == name).map(|(_, value)| *value);
    let is_known = pairs.iter().all(|(key, _)| key == "state" || key == "reason");
    let change = match (&*value("state").unwrap_or_default().to_lowercase(), value("reason")) {
        ("drain", Some(reason)) if is_known => DrainChange::Drain { reason: reason.into(), is_default: false },
        ("resume" | "undrain" | "idle", _) if is_known => DrainChange::Undrain,
        _ => reject!("a node can only be drained or resumed", remedy = "State=DRAIN Reason=TEXT, or State=RESUME"),
    };
    let nodes = common::hosts(nodes)?;
    if nodes.is_empty() {
        reject!("no node was given", remedy = "NodeName=a, or a range such as NodeName=gpu[1-4]");
    }
    Daemon::find()?.call(&request::Drain { target: DrainTarget::Named { nodes, gpu: None }, change })?;
    Ok(ExitCode::SUCCESS)
}

const ENTITIES: &str = "job, node, partition, config, hostnames or hostlist";

fn show(words: &[String], is_one_line: bool, out: &mut Stdout) -> anyhow::Result<ExitCode> {
    let words: Vec<&str> = words.iter().flat_map(|word| word.splitn(2, '=')).collect();
    let (subject, name) = (words.first().unwrap_or(&"").to_lowercase(), words.get(1).copied());
    let names = || name.map(expand_hosts).transpose();
    let mut gaps = Gaps::default();
    let records = match subject.trim_end_matches('s') {
        "hostname" => {
            let list = name.map(Into::into).or(env::var("SLURM_JOB_NODELIST").ok());
            let list: String = list.ok_or(invalid!("host list is empty", remedy = "a list such as gpu[1-4]"))?;
            expand_hosts(&list)?.iter().try_for_each(|host| writeln!(out, "{}", printable(host)))?;
            Vec::new()
        }
        "hostlist" | "hostlistsorted" => {
            let mut names = names()?.unwrap_or_default();
            if subject.ends_with("sorted") {
                names.sort_by_cached_key(|name| host_order(name));
            }
            writeln!(out, "{}", printable(&fold_hosts(&names))).map(|()| Vec::new())?
        }
        "config" => {
            let values = [
                ("ClusterName", CLUSTER_NAME),
                ("MaxArraySize", &limits::ARRAY_TASKS.to_string()),
                ("SLURM_VERSION", SLURM_RELEASE),
            ];
            values.iter().try_for_each(|(key, value)| writeln!(out, "{key:<23} = {value}")).map(|()| Vec::new())?
        }
        "job" | "jobid" => jobs(&Daemon::find()?, name, &mut gaps)?,
        "node" => {
            let (mut hosts, names) = (hosts(&Daemon::find()?)?, names()?);
            let is_unknown = |name: &&String| !hosts.iter().any(|host| host.node.name == **name);
            if let Some(unknown) = names.iter().flatten().find(is_unknown) {
                reject!("Node {unknown} not found", remedy = "`sinfo -N`");
            }
            hosts.retain(|host| names.as_ref().is_none_or(|names| names.contains(&host.node.name)));
            hosts.iter().map(node).collect()
        }
        "partition" => {
            let daemon = Daemon::find()?;
            let (hosts, mut queues) = (hosts(&daemon)?, daemon.queues()?);
            queues.retain(|queue| name.is_none_or(|name| queue.has_name(name)));
            if queues.is_empty() {
                bail!(invalid!("Partition {} not found", name.unwrap_or_default()).remedy("`sinfo`"));
            }
            queues.iter().map(|queue| partition(queue, &hosts)).collect()
        }
        _ => reject!("invalid entity:{subject} for keyword:show", remedy = "{ENTITIES}"),
    };
    for lines in records {
        let lines: Vec<_> = lines.iter().filter(|line| !line.is_empty()).map(|line| printable(line)).collect();
        if is_one_line { writeln!(out, "{}", lines.join(" ")) } else { writeln!(out, "{}\n", lines.join("\n   ")) }?;
    }
    Ok(gaps.report())
}

fn jobs(daemon: &Daemon, ids: Option<&str>, gaps: &mut Gaps) -> Result<Vec<Vec<String>>> {
    let (named, missing) = rows_of_all(daemon, &parse_ids(ids.as_slice())?)?;
    if !missing.is_empty() {
        reject!("Invalid job id specified", remedy = "`sacct`");
    }
    let rows = if ids.is_none() { unfinished_rows(daemon)? } else { named };
    Ok(fields::by_task(with_attempts(daemon, rows, gaps)?, false).iter().map(job).collect())
}

fn job(row: &JobRow) -> Vec<String> {
    let (job, hosts) = (&row.job, |names: &[String]| or_null(Some(fold_hosts(names))));
    let array =
        row.tasks.as_ref().map(|tasks| format!(" ArrayJobId={} ArrayTaskId={tasks}", job.id)).unwrap_or_default();
    let (account, qos, state) = (or_null(job.account.as_ref()), or_null(job.qos.as_ref()), fields::state(row));
    let attempt = row.attempt.as_ref().map_or(job.attempt, |last| last.number);
    let (restarts, limit) = (attempt.saturating_sub(1), job.time_limit_s.map_or("UNLIMITED".into(), long_time));
    let (cpus, each) = (row.all_cpus(), job.layout.cpus_per_rank.unwrap_or(1));
    let memory_unit = if matches!(job.mem_rate, Some(MemRate::PerCpu(_))) { "CPU" } else { "Node" };
    vec![
        format!("JobId={}{array} JobName={}", fields::raw_id(row), job.name),
        format!("UserId={}({})", job.user, job.uid),
        format!("Priority={} Nice={} Account={account} QOS={qos}", fields::priority(row), -job.priority),
        format!("JobState={state} Reason={} Dependency={}", fields::reason(row), fields::dependency(row)),
        format!("Requeue={} Restarts={restarts} ExitCode={}", u8::from(job.may_rerun), fields::exit_code(row)),
        format!("RunTime={} TimeLimit={limit}", long_time(row.elapsed_s())),
        format!("SubmitTime={}", date(Some(job.submitted_ms), "")),
        format!("StartTime={} EndTime={}", date(row.started_ms, "Unknown"), date(fields::end_ms(row), "Unknown")),
        format!("Partition={}", row.queue()),
        format!("ReqNodeList={} ExcNodeList={}", hosts(&job.on), hosts(&job.not_on)),
        format!("NodeList={}", fields::nodes(row)),
        row.nodes.first().map(|host| format!("BatchHost={host}")).unwrap_or_default(),
        format!("NumNodes={} NumCPUs={cpus} NumTasks={} CPUs/Task={each}", job.node_count, fields::ranks(row)),
        format!("TRES={}", fields::tres(row)),
        format!("MinMemory{memory_unit}={}", fields::memory(row)),
        format!("WorkDir={}", job.workdir),
        job.comment.as_ref().map(|text| format!("Comment={text}")).unwrap_or_default(),
        format!("StdErr={}", or_null(job.error.as_ref().or(job.output.as_ref()))),
        format!("StdIn={}", job.input.as_deref().unwrap_or("/dev/null")),
        format!("StdOut={}", or_null(job.output.as_ref())),
        if job.gpus > 0 { format!("TresPerNode={}", fields::gres(row)) } else { String::new() },
    ]
}

fn node(host: &Host) -> Vec<String> {
    let (node, (gpus, used_gpus)) = (&host.node, host.gpu_counts());
    let tres = |cpus: u32, mib: u64, gpus: usize| match (cpus, gpus) {
        (0, 0) => String::new(),
        (_, 0) => format!("cpu={cpus},mem={}", size(mib)),
        _ => format!("cpu={cpus},mem={},gres/gpu={gpus}", size(mib)),
    };
    let state = match host.state().0 {
        "drained" => "IDLE+DRAIN".into(),
        "draining" => "MIXED+DRAIN".into(),
        "down*" => "DOWN+NOT_RESPONDING".into(),
        state => state.to_uppercase(),
    };
    vec![
        format!("NodeName={}", node.name),
        format!("CPUAlloc={} CPUEfctv={1} CPUTot={1}", node.used_cpus, node.cpus),
        format!("AvailableFeatures={}", host.features()),
        format!("ActiveFeatures={}", host.features()),
        format!("Gres={}", host.gres()),
        format!("NodeHostName={}", node.name),
        format!("RealMemory={} AllocMem={}", node.mem_mib, node.used_mem_mib),
        format!("State={state}"),
        format!("Partitions={}", if node.partitions.is_empty() { "(null)".into() } else { node.partitions.join(",") }),
        format!("CfgTRES={}", tres(node.cpus, node.mem_mib, gpus)),
        format!("AllocTRES={}", tres(node.used_cpus, node.used_mem_mib, used_gpus)),
        node.reason.as_ref().map(|reason| format!("Reason={reason}")).unwrap_or_default(),
    ]
}

fn partition(queue: &Queue, hosts: &[Host]) -> Vec<String> {
    let members = || hosts.iter().filter(|host| queue.has(&host.node));
    let (nodes, cpus) = (members().count(), members().map(|host| host.node.cpus).sum::<u32>());
    let (mib, gpus) =
        (members().map(|host| host.node.mem_mib).sum(), members().map(|host| host.gpu_counts().0).sum::<usize>());
    vec![
        format!("PartitionName={}", queue.name),
        format!("Default={}", if queue.is_default { "YES" } else { "NO" }),
        format!("DefaultTime={}", queue.rule.default_time.map_or("NONE".into(), |it| long_time(it.as_secs()))),
        format!("MaxNodes=UNLIMITED MaxTime={}", queue.max_time_s().map_or("UNLIMITED".into(), long_time)),
        format!("Nodes={}", fold_hosts(&members().map(|host| &host.node.name).collect::<Vec<_>>())),
        format!("State=UP TotalCPUs={cpus} TotalNodes={nodes}"),
        format!("TRES=cpu={cpus},mem={},node={nodes},gres/gpu={gpus}", size(mib)),
    ]
}
