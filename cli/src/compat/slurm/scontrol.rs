//! `scontrol`

use std::{io::Write, process::ExitCode};

use peerq_api::{DrainChange, DrainTarget, JobChange};
use peerq_model::Result;

use super::{scontrol_show, values};
use crate::{
    client::Daemon,
    compat::common::{
        Args, Command, JobControl, Stdout, Style, Syntax, hosts, invalid, parse_ids, priority, reject, time_limit,
    },
    spec::Selection,
};

pub const COMMAND: Command = Command::new("scontrol", VERBS, &SYNTAX, main);
const VERBS: &str = "show | hold | release | suspend | resume | requeue | update | ping ...";

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a --all, -o --oneliner"],
    ignored: "-M --cluster --clusters=, -d --details, --federation, --hide, --local, -Q --quiet, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq show ID --json`"), ("-u --uid=", "run it as that user")],
};

fn main(args: &Args, out: &mut Stdout) -> anyhow::Result<ExitCode> {
    let (verb, rest) =
        args.operands.split_first().map_or((String::new(), &[][..]), |(verb, rest)| (verb.to_lowercase(), rest));
    let change = match &*verb {
        "show" => return scontrol_show::show(rest, args.has("--oneliner"), out),
        "update" => return Ok(update(rest)?),
        "ping" => {
            // The local node stands for the controller.
            writeln!(out, "Slurmctld(primary) at {} is UP", Daemon::find()?.status()?.node)?;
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
    Ok(change_jobs(JobControl::new()?, &changes)?)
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
    let nodes = hosts(nodes)?;
    if nodes.is_empty() {
        reject!("no node was given", remedy = "NodeName=a, or a range such as NodeName=gpu[1-4]");
    }
    Daemon::find()?.drain(DrainTarget::Named { nodes, gpu: None }, change)?;
    Ok(ExitCode::SUCCESS)
}
