//! A job as it was asked for, in any dialect, and the one submission that all of them become.

mod bundle;
mod export;
mod fit;
mod notes;
mod shape;
mod work;

use std::{env, os::unix::ffi::OsStringExt, path::PathBuf, process::ExitCode, sync::Arc};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::{
    resource::{Resource, getrlimit},
    stat::{Mode, umask},
};
use peerq_api::Mail;
use peerq_placement::{
    Submission,
    model::{After, Class, Dependency, Dialect, JobNumber, Payload, Request, Token},
    policy::counted,
};
use peerq_supervisor::Session;
use rand::{Rng, TryRngCore, rngs::OsRng};
use serde_json::{Value, json};

pub use self::{
    export::Export,
    notes::Notes,
    shape::{Amounts, Per, Shape},
    work::Work,
};
use crate::{
    attached::{self, Attached, conclude},
    console::remark,
    ids::Target,
    verbs::{
        submit::{self, Sent},
        wait,
    },
};

#[derive(Default)]
pub struct JobSpec {
    /// What needs no working out. The fields below fill in the rest.
    pub request: Request,
    pub name: Option<String>,
    pub shape: Shape,
    /// Any one of them will do.
    pub partitions: Vec<String>,
    pub workdir: Option<PathBuf>,
    /// Files that travel with the job, which then has a folder of its own.
    pub sent: Vec<PathBuf>,
    pub export: Export,
    pub shell: Option<String>,
    /// For the script, after those that follow its name.
    pub arguments: Vec<String>,
    /// Dependencies on the submitter's jobs by name, in which `*` stands for any text.
    pub after_named: Vec<(After, String)>,
    /// The command returns only when the job has ended.
    pub waits: bool,
    pub mail: Mail,
    pub notes: Notes,
}

impl JobSpec {
    pub fn of(dialect: Dialect) -> Self {
        Self { request: Request { dialect, ..Request::default() }, ..Self::default() }
    }

    pub fn class(&mut self) -> &mut Class {
        Arc::make_mut(&mut self.request.class)
    }

    pub fn depend(&mut self, after: After, number: JobNumber) {
        self.request.after.push(Dependency { after, number, job: None });
    }

    /// Asks the node only where the job spec leaves it a choice.
    pub fn submission(mut self, mut work: Work) -> Result<Submission> {
        self.notes.require_no_refusal()?;
        let counts = self.shape.node_counts().map_err(|problem| anyhow!(problem))?;
        fit::find_named_jobs(&mut self)?;
        let (partition, nodes) = fit::choose(&self, counts)?;
        let shape = std::mem::take(&mut self.shape);
        self.request.layout = shape.spread(nodes, self.class());
        self.class().partition = partition;
        if shape.nodes.is_some_and(|stated| nodes < *stated.start()) {
            self.notes.warn(format!("with so few tasks, the job takes only {}", counted(nodes, "node")));
        }
        let given = u64::from(self.request.class.gpu_count());
        if let Some(asked) = shape.gpus.get(&Per::Job).filter(|asked| (1..given).contains(asked)) {
            self.notes.warn(format!("every node of a job has as many GPUs, so it gets {given} and not {asked}"));
        }
        self.notes.tell();

        let here = env::current_dir().context("the current folder is gone; `cd` to one that exists")?;
        let has_bundle = !self.sent.is_empty();
        if has_bundle && self.workdir.is_some() {
            bail!("with --send a job has a folder of its own, and its header names another\ntry: `cd` in the script");
        }
        let bundle = if has_bundle { bundle::pack(&here, &self.sent)? } else { Vec::new() };
        let here = if has_bundle { bundle::choose_folder() } else { here };
        let workdir: PathBuf = self.workdir.map_or(here.clone(), |dir| here.join(dir).components().collect());
        let request = Request {
            name: self.name.unwrap_or(work.name.clone()),
            submit_dir: (workdir != here).then(|| here.into_os_string().into_vec().into()),
            workdir: workdir.into_os_string().into_vec().into(),
            has_bundle,
            ..self.request
        };
        work.words.extend(self.arguments.iter().map(Into::into));
        let environment = self.export.environment().into_iter();
        let payload = Payload {
            command: work.into_command(self.shell.as_deref()),
            environment: environment.map(|(name, value)| (name.into_vec(), value.into_vec())).collect(),
            umask: own_umask(),
            open_files: getrlimit(Resource::RLIMIT_NOFILE)?.0,
            bundle: bundle.into(),
        };
        // The usual generator first asks what the processor can do, which is slow in a virtual machine.
        Ok(Submission { token: Token(OsRng.unwrap_err().random()), request, payload: payload.into() })
    }

    /// `announce` prints the job's id in the command's own words.
    pub fn submit(self, work: Work, announce: impl FnOnce(&Sent) -> Result<()>) -> Result<ExitCode> {
        if self.request.attached {
            bail!(
                "the script asks for an interactive job, which this command cannot start\ntry: `qsub -I`, `bsub -I` or `peerq run`"
            );
        }
        let (waits, mail) = (self.waits, self.mail.clone());
        let sent = submit::send_with_mail(self.submission(work)?, mail)?;
        announce(&sent)?;
        if !waits {
            return Ok(sent.status());
        }
        let job = wait::until_final(&sent.home, Target(sent.number, None))?;
        Ok(conclude(&job))
    }

    /// As [`Self::submit`], with this process's streams for the job's. `on_start` is told the job's node.
    pub fn attach(
        mut self,
        work: Work,
        announce: impl FnOnce(&Sent) -> Result<()>,
        on_start: impl FnOnce(JobNumber, &str),
    ) -> Result<ExitCode> {
        let request = &mut self.request;
        request.terminal.take_if(|_| request.input.is_some() || request.output.is_some() || request.error.is_some());
        let (has_terminal, keep) = (request.terminal.is_some(), request.keep);
        let sent = attached::submit(self.submission(work)?)?;
        announce(&sent)?;
        let number = sent.number;
        Attached::new(sent, Session::new()?, has_terminal, keep).run(|node| on_start(number, node))
    }

    /// The request as it was understood, in which what it leaves open is null.
    pub fn understood(&self, work: &Work) -> Result<Value> {
        let (shape, mut class) = (&self.shape, Class::clone(&self.request.class));
        let nodes = *shape.node_counts().map_err(|problem| anyhow!(problem))?.start();
        let (layout, is_fixed) = (shape.spread(nodes, &mut class), !shape.is_open());
        let is_known = |amounts: &Amounts| is_fixed || amounts.keys().all(|per| *per == Per::Node);
        let has_ranks = layout.ranks.is_some() || (layout.ranks_per_node.is_some() && is_fixed);
        let (needs, array) = (&class.needs, self.request.array.as_ref());
        let gpus = needs.gpus.as_ref().map(|gpus| gpus.count).or((!shape.gpus.is_empty()).then_some(0));
        let total = match shape.gpus.first_key_value() {
            Some((Per::Job, total)) => Some(*total),
            Some((Per::Node, 1..)) if !is_fixed => None,
            Some((Per::Rank, each)) if has_ranks => Some(each.saturating_mul(layout.rank_count(nodes).into())),
            Some((Per::Rank, 1..)) if !is_fixed => None,
            _ => gpus.map(|count| u64::from(count) * u64::from(nodes)),
        };
        Ok(json!({
            "name": self.name.as_ref().unwrap_or(&work.name),
            "nodes": (is_fixed && (shape.nodes.is_some() || layout.ranks.is_some() || nodes > 1)).then_some(nodes),
            "tasks": has_ranks.then(|| layout.rank_count(nodes)).or(shape.chunks),
            "cpus_per_task": layout.cpus_per_rank,
            "gpus_per_node": gpus.filter(|_| is_known(&shape.gpus)),
            "gpus_total": total,
            "gpu_type": needs.gpus.as_ref().map(|gpus| gpus.kinds.join("|")).filter(|kinds| !kinds.is_empty()),
            "mem_mib_per_node": needs.mem_mib.filter(|_| is_known(&shape.mem_mib)),
            "mem_mib_per_cpu": shape.mem_mib.get(&Per::Cpu),
            "time_limit_s": class.time_limit.map(|limit| limit.as_secs()),
            "array_count": array.map(|array| array.count()),
            "array_max_running": array.and_then(|array| array.max_running),
            "partition": Some(self.partitions.join(",")).filter(|names| !names.is_empty()),
        }))
    }

    /// Says what a submit would have said.
    pub fn rehearse(&self) {
        self.notes.tell();
        self.notes.refusals.iter().for_each(remark);
    }
}

pub fn own_umask() -> u32 {
    let mask = umask(Mode::from_bits_truncate(0o077));
    umask(mask);
    mask.bits()
}
