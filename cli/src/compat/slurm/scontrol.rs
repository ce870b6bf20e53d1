//! `scontrol`

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt, process::ExitCode};

use anyhow::Context;
use nix::unistd::geteuid;
use peerq_api::{DrainChange, DrainTarget, JobChange, JobResult, RerunTasks, request};
use peerq_model::{Array, JobState, Result};

use super::{job_update, show::show};
use crate::{
    client::{Daemon, is_own},
    compat::common::{
        self, Args, JobControl, JobRow, OptionsOf, Stdout, Style, Syntax, parse_ids, reject, rows_of, unfinished_rows,
    },
    output::{print_bytes, say},
    session,
    spec::{JobSpec, Selection, parse_selection},
};

pub const VERBS: &str =
    "show | hold | release | suspend | resume | requeue | requeuehold | top | update | write | ping ...";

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
        "update" => return update(rest),
        "write" => return write_script(rest),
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
        "requeuehold" => JobChange::RequeueHeld(None),
        "top" => JobChange::Top,
        _ => reject!("invalid keyword: {verb}", remedy = "{VERBS}"),
    };
    let (control, mut changes) = (JobControl::new()?, Vec::new());
    for word in rest.iter().filter(|word| !word.eq_ignore_ascii_case("State=SpecialExit")) {
        changes.extend(jobs_of(&control.daemon, word)?.into_iter().map(|id| (id, change)));
    }
    match change {
        _ if changes.is_empty() => reject!("too few arguments for keyword:{verb}", remedy = "a job's id after it"),
        JobChange::Requeue(_) | JobChange::RequeueHeld(_) => requeue(control, &changes),
        _ => Ok(change_jobs(control, &changes)?),
    }
}

/// `11,21`, `JobId=11`, or `JobName=train` for those of the user's jobs that wait. Root's names cover everyone's.
fn jobs_of(daemon: &Daemon, word: &str) -> Result<Vec<Selection>> {
    let (key, value) = word.split_once('=').unwrap_or(("", word));
    if !["name", "jobname"].contains(&&*key.to_lowercase()) {
        return parse_ids(&[value]);
    }
    named_jobs(daemon, value, |state| state == JobState::Pending)
}

fn named_jobs(daemon: &Daemon, name: &str, is_open: fn(JobState) -> bool) -> Result<Vec<Selection>> {
    let is_meant =
        |row: &&JobRow| row.job.name == name && is_open(row.state) && (is_own(&row.job) || geteuid().is_root());
    let (rows, mut ids) = (unfinished_rows(daemon)?, Vec::new());
    for rows in rows.chunk_by(|one, next| one.job.id == next.job.id) {
        match rows.iter().all(|row| row.state.is_final() || is_meant(&row)) {
            true => ids.push(Selection(rows[0].number(), None)),
            false => ids.extend(rows.iter().filter(is_meant).map(JobRow::selection)),
        }
    }
    if ids.is_empty() {
        reject!("you have no job named {name:?} that this applies to", remedy = "`squeue --me`");
    }
    Ok(ids)
}

fn write_script(words: &[String]) -> anyhow::Result<ExitCode> {
    let (id, path) = match words {
        [what, id, path @ ..] if what.eq_ignore_ascii_case("batch_script") && path.len() < 2 => (id, path.first()),
        _ => reject!("only a job's script can be written", remedy = "`scontrol write batch_script ID [FILE]`"),
    };
    let Selection(job, _) = parse_selection(id)?;
    let script = Daemon::find()?.call_cluster(&request::GetScript { job })?;
    let path = path.cloned().unwrap_or(format!("slurm-{job}.sh"));
    if path == "-" {
        print_bytes(&script)?;
    } else {
        // A script may hold secrets.
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(&script)).with_context(|| format!("cannot write {path}"))?;
        say(format_args!("batch script for job {job} written to {path}"))?;
    }
    Ok(ExitCode::SUCCESS)
}

/// An id that has ended is never used again, so such a job becomes a new one, whose id is printed as `sbatch` would.
fn requeue(mut control: JobControl, changes: &[(Selection, JobChange)]) -> anyhow::Result<ExitCode> {
    let mut unconfirmed = None;
    for (&(id, change), result) in changes.iter().zip(control.change(changes)?) {
        let Some(tasks) = ended_tasks(&control.daemon, id, &result) else {
            control.report(id, &result, false);
            continue;
        };
        let hold = |mut spec: JobSpec| {
            spec.request.held = matches!(change, JobChange::RequeueHeld(_));
            Ok(spec)
        };
        match session::rerun(&control.daemon, id.0, tasks, hold) {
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
fn update(words: &[String]) -> anyhow::Result<ExitCode> {
    // `update job 11 ...` is `update JobId=11 ...`.
    let (mut words, mut pairs) = (words.iter(), Vec::new());
    while let Some(word) = words.next() {
        let (key, value) = word.split_once('=').unwrap_or_else(|| (word, words.next().map_or("", |value| value)));
        pairs.push((key.to_lowercase(), value));
    }
    let mut take =
        |names: &[&str]| pairs.iter().position(|(key, _)| names.contains(&&**key)).map(|at| pairs.remove(at).1);
    let (jobs, nodes) = (take(&["jobid", "job"]), take(&["nodename", "node"]));
    // Beside an id, a name is the job's new one.
    let name = (jobs, nodes).eq(&(None, None)).then(|| take(&["jobname"])).flatten();
    let ids = match (jobs, name, nodes) {
        (None, None, Some(nodes)) => return Ok(update_nodes(nodes, &pairs)?),
        (Some(jobs), None, None) if !pairs.is_empty() => parse_ids(&[jobs])?,
        (None, Some(name), None) if !pairs.is_empty() => named_jobs(&Daemon::find()?, name, |state| !state.is_final())?,
        _ => reject!("there is nothing to update", remedy = "JobId=11 TimeLimit=2:00:00, or NodeName=a State=RESUME"),
    };
    let mut control = JobControl::new()?;
    control.update(&ids, OptionsOf::Scontrol, |spec| Ok(job_update::apply(spec, &pairs)?))?;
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
