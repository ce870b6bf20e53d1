//! The command line, aimed at one machine. It runs outside the machine, so it outlives a crash and asks again.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::{Command, Output, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::{eventually, now, witness};
use crate::check::{Account, Job, Ledger, Mode, Reply, Status};

/// Longer than a submit goes on asking by itself.
const COMMAND_LIMIT: &str = "180";
/// How `peerq submit` exits when it has an id and no confirmation.
const UNCONFIRMED: i32 = 3;

#[derive(Clone)]
pub struct Client {
    pub name: String,
    pub(super) binary: PathBuf,
    pub(super) dir: PathBuf,
    pub(super) work: PathBuf,
}

#[derive(Deserialize)]
struct Named {
    name: String,
    state: String,
}

#[derive(Deserialize)]
struct Unfinished {
    id: u64,
    name: String,
    held: bool,
    pinned: bool,
}

#[derive(Deserialize)]
struct Health {
    nodes: Vec<Named>,
    ledgers: Vec<Ledger>,
    problems: Vec<peerq_api::Problem>,
}

impl Client {
    /// Returns what a command that must succeed printed.
    pub fn ask(&self, arguments: &[&str]) -> Result<String> {
        let Output { status, stdout, stderr } = self.run(arguments)?;
        let (command, complaint) = (arguments.join(" "), String::from_utf8_lossy(&stderr));
        ensure!(status.success(), "`peerq {command}` on {} failed ({status}): {complaint}", self.name);
        Ok(String::from_utf8(stdout)?)
    }

    pub fn json(&self, arguments: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.ask(&[arguments, &["--json"]].concat())?)?)
    }

    pub fn nodes_in(&self, state: &str) -> Result<Vec<String>> {
        let nodes: Vec<Named> = serde_json::from_str(&self.ask(&["nodes", "--json"])?)?;
        Ok(nodes.into_iter().filter(|node| node.state == state).map(|node| node.name).collect())
    }

    /// The state of every job that this node knows of, by label.
    pub fn states(&self) -> Result<BTreeMap<String, String>> {
        let jobs: Vec<Named> = serde_json::from_str(&self.ask(&["jobs", "--all", "--json"])?)?;
        Ok(jobs.into_iter().map(|job| (job.name, job.state)).collect())
    }

    /// A node that does not answer has that as its one problem.
    pub fn status(&self) -> Status {
        let machine = self.name.clone();
        let ask = || {
            let Output { status, stdout, stderr } = self.run(&["status", "--check", "--json"])?;
            let Health { nodes, ledgers, problems } =
                serde_json::from_slice(&stdout).with_context(|| String::from_utf8_lossy(&stderr).into_owned())?;
            let jobs = self.unfinished()?;
            anyhow::Ok(Status {
                machine: machine.clone(),
                passes_check: status.success(),
                problems: problems.into_iter().map(|problem| problem.what).collect(),
                not_up: nodes.into_iter().filter(|node| node.state != "up").map(|node| node.name).collect(),
                ledgers,
                pinned: jobs.iter().filter(|job| job.pinned).map(|job| job.name.clone()).collect(),
                unfinished: jobs.into_iter().map(|job| job.name).collect(),
            })
        };
        ask().unwrap_or_else(|error| Status { machine, problems: vec![format!("{error:#}")], ..Status::default() })
    }

    /// Fails if the node says that either result is incomplete.
    pub fn account(&self, when: &str) -> Result<Account> {
        let rows = serde_json::from_value(self.json(&["history", "--limit", "1000000"])?["attempts"].take())?;
        let sums: Vec<BTreeMap<String, Value>> = serde_json::from_value(self.json(&["usage"])?["usage"].take())?;
        let mut usage: BTreeMap<String, f64> = BTreeMap::new();
        for (field, sum) in sums.into_iter().flatten().filter_map(|(field, sum)| Some((field, sum.as_f64()?))) {
            *usage.entry(field).or_default() += sum;
        }
        Ok(Account { machine: self.name.clone(), when: when.into(), heard: now(), rows, usage })
    }

    pub fn release_held_jobs(&self) -> Result<()> {
        let mut held = self.unfinished()?.into_iter().filter(|job| job.held);
        held.try_for_each(|job| self.ask(&["release", &job.id.to_string()]).map(drop))
    }

    fn unfinished(&self) -> Result<Vec<Unfinished>> {
        Ok(serde_json::from_value(self.json(&["jobs"])?)?)
    }

    /// `None` while the job has not ended.
    pub fn ending(&self, id: u64) -> Result<Option<String>> {
        let job: Named = serde_json::from_value(self.json(&["show", &id.to_string()])?)?;
        Ok(Some(job.state).filter(|state| Self::is_final(state)))
    }

    pub fn await_ending(&self, id: u64) -> Result<String> {
        eventually(&format!("job {id} to end, as {} sees it", self.name), || self.ending(id))
    }

    pub fn is_final(state: &str) -> bool {
        !["pending", "running", "suspended"].contains(&state)
    }

    /// Submits the witness script, to run only `on` these nodes if any are named. Any reply is a success here.
    pub fn submit(&self, job: &Job, on: &[&str]) -> Result<Reply> {
        let Job { label, cores, gpus, lease_s, beats, .. } = job;
        let mode = match job.mode {
            Mode::Retry => "--on-lost retry",
            Mode::Wait => "--on-lost wait",
            Mode::Race => "--on-lost race",
            Mode::NoRequeue => "--no-requeue",
        };
        let limit = job.max_at_once.map(|limit| format!("%{limit}")).unwrap_or_default();
        let array = job.array.map(|count| format!("--array 1-{count}{limit}")).unwrap_or_default();
        let on: String = on.iter().map(|node| format!("--on {node} ")).collect();
        let hold = if job.is_held { "--hold" } else { "" };
        let script = witness::write_script(&self.work, label)?;
        let line = format!(
            "submit --name {label} --cpus {cores} --mem 64M --gpus {gpus} --lease {lease_s}s {mode} {array} {on} \
             {hold} --output output.{label} {script} {label} {beats}"
        );
        let mut command = self.command(&Vec::from_iter(line.split_whitespace()));
        let Output { status, stdout, stderr } = command.env(witness::LABEL_VARIABLE, label).output()?;
        let complaint = String::from_utf8_lossy(&stderr).trim().to_string();
        let id = || String::from_utf8_lossy(&stdout).trim().parse().context("`peerq submit` printed no id");
        Ok(match status.code() {
            Some(0) => Reply::Acknowledged(id()?),
            Some(UNCONFIRMED) => Reply::Unconfirmed(id()?),
            Some(1) if complaint.contains("may or may not be queued") => Reply::Unknown,
            Some(1) => Reply::Refused(complaint),
            _ => bail!("`peerq {line}` on {} ended with {status}: {complaint}", self.name),
        })
    }

    /// Submits a job that must be acknowledged, and returns its id.
    pub fn queue(&self, job: &Job, on: &[&str]) -> Result<u64> {
        match self.submit(job, on)? {
            Reply::Acknowledged(id) => Ok(id),
            other => bail!("{} did not acknowledge {}: {other:?}", self.name, job.label),
        }
    }

    /// `peerq ARGUMENTS`, aimed at this machine, with no input.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("timeout");
        command.args(["--foreground", COMMAND_LIMIT]).arg(&self.binary).args(arguments).stdin(Stdio::null());
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("PEERQ_DIR", &self.dir);
        command.current_dir(&self.work);
        command
    }

    fn run(&self, arguments: &[&str]) -> Result<Output> {
        self.command(arguments).output().context("cannot run a client")
    }
}
