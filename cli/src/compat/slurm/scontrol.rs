//! `scontrol`

use std::{io::Write, process::ExitCode};

use peerq_api::{DrainChange, DrainTarget, JobChange, JobResult, RerunTasks, request};
use peerq_model::{Array, Result};

use super::{job_update, show::show};
use crate::{
    client::Daemon,
    compat::common::{self, Args, JobControl, OptionsOf, Stdout, Style, Syntax, parse_ids, reject, rows_of},
    output::say,
    session,
    spec::Selection,
};

pub const VERBS: &str = "show | hold | release | suspend | resume | requeue | update | ping ...";

pub const SYNTAX: Syntax = Syntax {
    style: Style::Getopt,
    supported: &["-a --all, -d --details, --yaml --json?, -o --oneliner"],
    ignored: "-M --cluster --clusters=, --federation, --hide, --local, -Q --quiet, -v --verbose",
    refused: &[("-u --uid=", "run it as that user")],
};

pub fn main(args: &Args, out: &mut Stdout) -> anyhow::Result<ExitCode> {
    let (verb, rest) =
        args.operands.split_first().map_or((String::new(), &[][..]), |(verb, rest)| (verb.to_lowercase(), rest));
    let change = match &*verb {
        "show" => return show(rest, args, out),
        "update" => return Ok(update(rest)?),
        "ping" => {
            // The local node stands for the controller.
            writeln!(out, "Slurmctld(primary) at {} is UP", Daemon::find()?.call(&request::GetStatus)?.node)?;
            return Ok(ExitCode::SUCCESS);
        }
        "hold" => JobChange::Hold,
        "uhold" => JobChange::HoldForOwner(None),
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
    let (mut control, ids) = (JobControl::new()?, parse_ids(&[jobs])?);
    if let Some(changes) = job_update::plain_changes(pairs)?.filter(|_| ids.iter().all(|id| id.1.is_none())) {
        let each = ids.iter().flat_map(|&id| changes.iter().map(move |&change| (id, change)));
        return change_jobs(control, &Vec::from_iter(each));
    }
    control.update(&ids, OptionsOf::Scontrol, |spec| Ok(job_update::apply(spec, pairs)?));
    Ok(control.status(1))
}

fn change_jobs(mut control: JobControl, changes: &[(Selection, JobChange)]) -> Result<ExitCode> {
    for ((id, _), result) in changes.iter().zip(control.change(changes)?) {
        control.report(*id, &result, false);
    }
    Ok(control.status(1))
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
