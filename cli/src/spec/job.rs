//! The job spec, and the submission that it becomes.

use std::{os::unix::ffi::OsStringExt, path::PathBuf, sync::Arc};

use nix::sys::stat::{Mode, umask};
use peerq_api::Mail;
use peerq_model::{
    After, Bundle, Class, Dependency, Dialect, Inherited, JobNumber, Payload, Request, Result, Submission, Token,
    text::counted,
};
use rand::{Rng, TryRngCore, rngs::OsRng};
use serde_json::{Value, json};

use super::{
    diagnostics::Diagnostics,
    export::Export,
    limits::Propagation,
    program::Program,
    shape::{Amounts, Per, Shape},
    site_resource::SiteResource,
    values::JobRef,
};

#[derive(Default)]
pub struct JobSpec {
    /// The part that goes to the node as it is. The fields below fill in the rest.
    pub request: Request,
    pub name: Option<String>,
    pub shape: Shape,
    /// The job starts in whichever has room first.
    pub partitions: Vec<String>,
    pub workdir: Option<PathBuf>,
    /// Files that travel with the job, which then has a folder of its own.
    pub send_paths: Vec<PathBuf>,
    pub export: Export,
    pub propagation: Propagation,
    pub shell: Option<String>,
    /// For the script, after those that follow its name.
    pub arguments: Vec<String>,
    /// Dependencies on the submitter's jobs by name, in which `*` stands for any text.
    pub after_named: Vec<(After, String)>,
    /// The command returns only when the job has ended.
    pub waits: bool,
    pub mail: Mail,
    pub diagnostics: Diagnostics,
    /// In place of the submitter's own.
    pub umask: Option<u32>,
    pub site_resources: Vec<SiteResource>,
}

impl JobSpec {
    pub fn of(dialect: Dialect) -> Self {
        Self { request: Request { dialect, ..Request::default() }, ..Self::default() }
    }

    /// The spec of a job that has run, for options to change.
    pub fn again(request: Request) -> Self {
        let (shape, name) = (Shape::of(&request.class, request.layout), Some(request.name.clone()));
        Self {
            shape,
            name,
            partitions: request.partitions().into_iter().map(Into::into).collect(),
            request,
            ..Self::default()
        }
    }

    /// As [`Self::place`], for the spec that [`Self::again`] made of `earlier`. `choose` gives its count of nodes.
    pub fn place_again(&mut self, earlier: &Request, choose: impl FnOnce(&Self) -> Result<u32>) -> Result<()> {
        self.request.name = self.name.take().unwrap_or_else(|| earlier.name.clone());
        // A shape does not hold all that was stated, so a size that nobody changed is not worked out again.
        if self.shape == Shape::of(&earlier.class, earlier.layout) {
            self.request.set_partitions(self.partitions.clone());
            return Ok(());
        }
        self.place(choose(self)?);
        let (request, before) = (&mut self.request, &earlier.class);
        // Each rank keeps its share of whatever has not changed.
        let is_regrouped = (request.layout.ranks, request.layout.ranks_per_node)
            != (earlier.layout.ranks, earlier.layout.ranks_per_node);
        if (request.class.nodes, request.class.needs.cpus) == (before.nodes, before.needs.cpus) && !is_regrouped {
            request.layout.cpus_per_rank = earlier.layout.cpus_per_rank;
        }
        if (request.class.nodes, request.class.gpu_count()) == (before.nodes, before.gpu_count()) && !is_regrouped {
            request.layout.gpus_per_rank = earlier.layout.gpus_per_rank;
        }
        Ok(())
    }

    /// Gives a job that was submitted another folder to run in.
    pub fn move_to(&mut self, dir: PathBuf) {
        let dir = dir.components().collect::<PathBuf>().into_os_string().into_vec();
        let earlier = std::mem::replace(&mut self.request.workdir, dir.into());
        self.request.submit_dir.get_or_insert(earlier);
    }

    pub fn class(&mut self) -> &mut Class {
        Arc::make_mut(&mut self.request.class)
    }

    pub fn depend(&mut self, after: After, number: JobNumber) {
        let (number, task) = number.split_task_id();
        self.depend_on(after, JobRef(number, task));
    }

    pub fn depend_on(&mut self, after: After, JobRef(number, task): JobRef) {
        self.request.after.push(Dependency { task, ..Dependency::on(after, number) });
    }

    pub fn clear_dependencies(&mut self) {
        let request = &mut self.request;
        (request.after, request.singleton, request.needs_one_dependency, self.after_named) = Default::default();
    }

    /// Fixes the choices that the spec left open, and warns where the job then differs from what was asked for.
    pub fn place(&mut self, nodes: u32) {
        let shape = std::mem::take(&mut self.shape);
        self.request.layout = shape.distribute(nodes, self.class());
        self.request.set_partitions(self.partitions.clone());
        if shape.nodes.is_some_and(|stated| nodes < *stated.start()) {
            self.diagnostics.warn(format!("with so few tasks, the job takes only {}", counted(nodes, "node")));
        }
        let given = u64::from(self.request.class.gpu_count());
        if let Some(asked) = shape.gpus.get(&Per::Job).filter(|asked| (1..given).contains(asked)) {
            let warning =
                format!("every node of a job has the same number of GPUs, so it gets {given} and not {asked}");
            self.diagnostics.warn(warning);
        }
    }

    /// Call [`Self::place`] first. `here` is the folder that the job is submitted from, or that `bundle` unpacks into.
    pub fn into_submission(
        self,
        mut program: Program,
        here: PathBuf,
        bundle: Option<Bundle>,
        inherited: Inherited,
    ) -> Submission {
        let workdir: PathBuf = self.workdir.map_or(here.clone(), |dir| here.join(dir).components().collect());
        let request = Request {
            name: self.name.unwrap_or(program.name.clone()),
            submit_dir: self.request.submit_dir.or((workdir != here).then(|| here.into_os_string().into_vec().into())),
            workdir: workdir.into_os_string().into_vec().into(),
            has_bundle: !self.send_paths.is_empty(),
            ..self.request
        };
        program.words.extend(self.arguments.iter().map(Into::into));
        let inherited = Inherited { umask: self.umask.unwrap_or(inherited.umask), ..inherited };
        let script_path = program.path.take().map(|path| path.into_os_string().into_vec().into());
        let payload = Payload { command: program.into_command(self.shell.as_deref()), inherited, bundle, script_path };
        Submission { token: new_token(), request, payload: payload.into() }
    }

    /// What a dry run prints. Whatever the spec leaves open is null.
    pub fn summary(&self, program: &Program) -> Result<Value> {
        let (shape, mut class) = (&self.shape, Class::clone(&self.request.class));
        let nodes = *shape.node_counts()?.start();
        let (layout, is_fixed) = (shape.distribute(nodes, &mut class), !shape.is_open());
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
            "name": self.name.as_ref().unwrap_or(&program.name),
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
            "retries": Some(self.request.retries).filter(|retries| *retries > 0),
            "partition": Some(self.partitions.join(",")).filter(|names| !names.is_empty()),
        }))
    }
}

/// The usual generator first asks what the processor can do, which is slow in a virtual machine.
pub fn new_token() -> Token {
    Token(OsRng.unwrap_err().random())
}

pub fn current_umask() -> u32 {
    let mask = umask(Mode::from_bits_truncate(0o077));
    umask(mask);
    mask.bits()
}
