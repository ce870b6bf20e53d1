//! `scontrol`

use std::{ffi::OsString, process::ExitCode};

use anyhow::{Error, Result, anyhow, bail};
use peerq_api::{DrainChange, DrainTarget, JobChange, Reply, Request};

use super::{scontrol_show, selecting::parse_ids, values};
use crate::{
    console::say,
    dialects::{
        Command,
        steering::{Deed, Steering},
        syntax::{Style, Syntax},
        values::{hosts, priority, time_limit},
    },
    home::{Home, unexpected},
};

pub const COMMAND: Command = Command {
    name: "scontrol",
    operands: "show | hold | release | suspend | resume | requeue | update | ping ...",
    syntax: &SYNTAX,
    main,
};

const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    works: &["-a --all, -o --oneliner"],
    idle: "-M --cluster --clusters=, -d --details, --federation, --hide, --local, -Q --quiet, -v --verbose",
    refused: &[("--json, --yaml", "use `peerq show ID --json`"), ("-u --uid=", "run it as that user")],
};

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let given = SYNTAX.read(words)?;
    let (verb, rest) =
        given.operands.split_first().map_or((String::new(), &[][..]), |(verb, rest)| (verb.to_lowercase(), rest));
    let change = match &*verb {
        "show" => return scontrol_show::show(rest, given.has("--oneliner")),
        "update" => return update(rest),
        "ping" => return ping(),
        "hold" | "uhold" => JobChange::Hold,
        "release" => JobChange::Release,
        "suspend" => JobChange::Suspend,
        "resume" => JobChange::Resume,
        "requeue" => JobChange::Requeue(None),
        _ => bail!("invalid keyword: {verb}\ntry: show, hold, release, suspend, resume, requeue, update or ping"),
    };
    let lists: Vec<&str> = rest.iter().map(|word| word.rsplit('=').next().unwrap_or_default()).collect();
    let (ids, mut steering) = (parse_ids(&lists)?, Steering::new()?);
    if ids.is_empty() {
        bail!("too few arguments for keyword:{verb}\ntry: a job's id after it");
    }
    for (&id, result) in ids.iter().zip(steering.apply(&ids, Deed::Change(change))?) {
        steering.report(id, &result, false);
    }
    Ok(steering.status(1))
}

/// The local node stands for the controller.
fn ping() -> Result<ExitCode> {
    let Reply::Status(status) = Home::find()?.ask(&Request::Status)? else { return unexpected() };
    say(format_args!("Slurmctld(primary) at {} is UP", status.node))?;
    Ok(ExitCode::SUCCESS)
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
        _ => {
            bail!("there is nothing to update\ntry: JobId=11 TimeLimit=2:00:00, or NodeName=a State=DRAIN Reason=TEXT")
        }
    }
}

fn update_jobs(jobs: &str, pairs: &[(String, &str)]) -> Result<ExitCode> {
    let (mut steering, mut changes) = (Steering::new()?, Vec::new());
    for id in parse_ids(&[jobs])? {
        let present_s = || Ok(steering.home.job(id.0).map_err(|error| error.to_string())??.time_limit_s);
        for (key, value) in pairs {
            changes.push((id, job_change(key, value, present_s).map_err(|it| anyhow!("{key}={value}: {it}"))?));
        }
    }
    for ((id, _), result) in changes.iter().zip(steering.change(&changes)?) {
        steering.report(*id, &result, false);
    }
    Ok(steering.status(1))
}

/// A limit that is moved becomes a fixed one here, so that a request that is sent again does not move it twice.
fn job_change(
    key: &str,
    value: &str,
    present_s: impl Fn() -> Result<Option<u64>, String>,
) -> Result<JobChange, String> {
    let moved = |by: &str, towards: fn(u64, u64) -> u64| {
        let by = values::time_limit(by)?.unwrap_or_default().as_secs();
        time_limit(towards(present_s()?.ok_or("the job has no limit to change")?, by).max(1))
    };
    Ok(match (key, value.split_at_checked(1)) {
        ("timelimit+", _) => JobChange::TimeLimit(moved(value, u64::saturating_add)?),
        ("timelimit-", _) => JobChange::TimeLimit(moved(value, u64::saturating_sub)?),
        ("timelimit", Some(("+", by))) => JobChange::TimeLimit(moved(by, u64::saturating_add)?),
        ("timelimit", Some(("-", by))) if by != "1" => JobChange::TimeLimit(moved(by, u64::saturating_sub)?),
        ("timelimit", _) => JobChange::TimeLimit(values::time_limit(value)?),
        ("priority", _) if value == "0" => JobChange::Hold,
        ("priority", _) => JobChange::Priority(priority(value)?),
        ("nice", _) => JobChange::Priority(-priority(value)?),
        _ => return Err("only TimeLimit, Priority and Nice can change; for the rest, submit the job again".into()),
    })
}

fn update_nodes(nodes: &str, pairs: &[(String, &str)]) -> Result<ExitCode> {
    let value = |name: &str| pairs.iter().find(|(key, _)| key == name).map(|(_, value)| *value);
    let is_known = pairs.iter().all(|(key, _)| key == "state" || key == "reason");
    let change = match (&*value("state").unwrap_or_default().to_lowercase(), value("reason")) {
        ("drain", Some(reason)) if is_known => DrainChange::Drain { reason: reason.into(), is_default: false },
        ("resume" | "undrain" | "idle", _) if is_known => DrainChange::Undrain,
        _ => bail!("only a node's draining can change\ntry: State=DRAIN Reason=TEXT, or State=RESUME"),
    };
    let nodes = hosts(nodes).map_err(Error::msg)?;
    if nodes.is_empty() {
        bail!("no node is named\ntry: NodeName=a, or a range such as NodeName=gpu[1-4]");
    }
    Home::find()?.ask(&Request::Drain(DrainTarget::Named { nodes, gpu: None }, change))?;
    Ok(ExitCode::SUCCESS)
}
