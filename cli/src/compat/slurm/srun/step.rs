//! Runs `srun`'s command as a step of a job that is running.

use std::{env, ffi::OsString, io::IsTerminal, path::PathBuf};

use anyhow::Result;
use nix::sys::signal::Signal;
use peerq_api::{
    StepSlot,
    units::{fold_counts, fold_hosts},
};
use peerq_supervisor::{
    protocol::Status,
    step::{Rank, Ranks, Route},
    terminal,
};

use super::{
    layout::StepLayout,
    programs::Programs,
    streams::{Streams, TaskInfo},
};
use crate::{
    compat::{
        common::{Args, reject},
        slurm::allocation::seconds,
    },
    output::remark,
    session::steps::{self, Failure, Mpi, Plan, RunningJob},
    spec::{JobSpec, Per, current_umask},
};

pub struct Step<'a> {
    pub job: RunningJob,
    pub args: &'a Args,
    /// What the options ask of the job.
    pub spec: JobSpec,
    /// The count of tasks where they state none.
    pub inherited: Option<u32>,
    pub programs: Option<Programs>,
}

type Variables = Vec<(String, String)>;

impl Step<'_> {
    /// Returns the highest status of any task.
    pub fn run(self, words: Vec<OsString>) -> Result<i32> {
        let (job, args) = (&self.job, self.args);
        let layout = StepLayout::of(job, &self.spec, args, self.inherited)?;
        let programs = self.programs.as_ref().map(|programs| programs.commands(layout.world_size())).transpose()?;
        let (limit, linger) = (seconds(args, "--immediate", "1")?, seconds(args, "--wait", "")?);
        // A step inside a step would wait for its own parent.
        let overlaps = args.has("--overlap") || env::var_os("SLURM_STEP_ID").is_some();
        let on_wait = || {
            if !args.has("--quiet") {
                remark(format_args!("Job {} step creation temporarily disabled, retrying", job.context.info.number));
            }
        };
        let (number, slots) = job.take_slots(layout.slot_request(&job.context, overlaps), limit, on_wait)?;

        let workdir: PathBuf =
            steps::current_dir()?.join(args.value("--chdir").unwrap_or_default()).components().collect();
        let mut environment = job.with_variables(self.spec.export.environment());
        environment
            .extend(self.variables(&layout, number, &slots).into_iter().map(|(name, it)| (name.into(), it.into())));
        let common = Ranks {
            label: args.has("--label"),
            keeps_lines: layout.world_size() > 1 && !args.has("--unbuffered"),
            appends: self.spec.request.append_output,
            world_size: layout.world_size(),
            resource_limits: self.spec.propagation.limits(),
            pid_variable: Some("SLURM_TASK_PID".into()),
            ..steps::ranks(words, environment, &workdir)
        };
        let mut streams = Streams::of(args, &job.context, &workdir, number);
        let on_node =
            |(node, slot): (usize, &StepSlot)| (slot.node, self.tasks(&layout, node, slot, &mut streams, &common));
        let mut plan = Plan::of(slots.iter().take(layout.ranks.len()).enumerate().map(on_node).collect())?;
        for rank in plan.shares.iter_mut().flat_map(|(_, ranks)| &mut ranks.each) {
            rank.argv = programs.as_ref().map(|all| all[rank.number as usize].clone());
        }
        plan.mpi = mpi(args)?;
        streams.open_shared(&mut plan, common.appends)?;
        let kills = args.value("--kill-on-bad-exit").map(Into::into).or(env::var("SLURM_KILL_BAD_EXIT").ok());
        plan.address_variable = Some("SLURM_LAUNCH_NODE_IPADDR");
        plan.ends_on_failure = kills.is_some_and(|value: String| value != "0");
        (plan.linger, plan.time_limit) = (linger.filter(|it| !it.is_zero()), self.spec.request.class.time_limit);

        (plan.name, plan.granted) = (self.spec.name.clone(), Some((number, slots)));

        let failures = job.launch(plan)?;
        failures.iter().for_each(report);
        Ok(failures.iter().map(Failure::code).max().unwrap_or(0))
    }

    /// Those that are the same for every task.
    fn variables(&self, layout: &StepLayout, number: u32, slots: &[StepSlot]) -> Variables {
        let hosts: Vec<_> = slots.iter().map(|slot| &self.job.context.nodes[slot.node as usize]).collect();
        let (nodes, ranks, spread) = (hosts.len(), layout.world_size(), fold_counts(layout.ranks.iter().copied()));
        let mut all = vec![
            ("SLURM_STEP_ID", number.to_string()),
            ("SLURM_STEPID", number.to_string()),
            ("SLURM_STEP_NODELIST", fold_hosts(&hosts)),
            ("SLURM_STEP_NUM_NODES", nodes.to_string()),
            ("SLURM_STEP_NUM_TASKS", ranks.to_string()),
            ("SLURM_STEP_TASKS_PER_NODE", spread.clone()),
            ("SLURM_DISTRIBUTION", layout.distribution.into()),
            ("SLURM_UMASK", format!("{:04o}", current_umask())),
        ];
        if !self.args.has("--preserve-env") {
            all.extend(["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, ranks.to_string())));
            all.extend([("SLURM_NNODES", nodes.to_string()), ("SLURM_TASKS_PER_NODE", spread)]);
        }
        let shape = &self.spec.shape;
        all.extend(shape.cpus.get(&Per::Rank).map(|count| ("SLURM_CPUS_PER_TASK", count.to_string())));
        all.extend(shape.ranks_per_node.map(|count| ("SLURM_NTASKS_PER_NODE", count.to_string())));
        all.extend(self.spec.name.clone().map(|name| ("SLURM_JOB_NAME", name)));
        owned(all)
    }

    /// The tasks of the step's `node`th node.
    fn tasks(&self, layout: &StepLayout, node: usize, slot: &StepSlot, streams: &mut Streams, common: &Ranks) -> Ranks {
        let context = &self.job.context;
        let all_gpus = context.gpus_on(slot.node);
        let gpus = if layout.gpus.is_some() { slot.gpus.clone() } else { (0..all_gpus).collect() };
        let has_terminal = self.args.has("--pty") && std::io::stdin().is_terminal();
        let rank = |(local, number): (u32, u32)| {
            let task_info = TaskInfo { rank: number, node_rank: node as u32, node: &context.nodes[slot.node as usize] };
            Rank {
                number,
                variables: owned([("SLURM_PROCID", number.to_string()), ("SLURM_LOCALID", local.to_string())]),
                gpus: Some(layout.gpus_of(node, local, &gpus)).filter(|own| !own.iter().copied().eq(0..all_gpus)),
                routes: if has_terminal { [const { Route::Nowhere }; 3] } else { streams.routes(task_info) },
                terminal: (has_terminal && number == 0).then(|| terminal::size_of(std::io::stdin())),
                argv: None,
            }
        };
        let numbers = layout.numbers[node].iter().map(|number| number.to_string()).collect::<Vec<_>>().join(",");
        let mut variables = vec![("SLURM_NODEID", node.to_string()), ("SLURM_GTIDS", numbers)];
        variables
            .extend((layout.gpus.is_some() && all_gpus > 0).then(|| ("SLURM_GPUS_ON_NODE", gpus.len().to_string())));
        let is_exact = ["--exact", "--exclusive", "--cpus-per-task"].iter().any(|option| self.args.has(option))
            || context.info.request.layout.cpus_per_rank.is_some();
        variables.extend(is_exact.then(|| ("SLURM_CPUS_ON_NODE", slot.cpus.to_string())));
        let each = (0..).zip(layout.numbers[node].iter().copied()).map(rank).collect();
        Ranks { each, node_rank: node as u32, variables: owned(variables), ..common.clone() }
    }
}

/// Both protocols are served whichever is named, since a script names the one that its own site happens to have.
pub fn mpi(args: &Args) -> Result<Mpi> {
    Ok(match args.value("--mpi").map(Into::into).or(env::var("SLURM_MPI_TYPE").ok()).as_deref() {
        Some("none") => Mpi::None,
        // `mpirun` starts its daemons so, and they are no ranks.
        None if args.has("--external-launcher") => Mpi::None,
        None | Some("pmi2" | "cray_shasta") => Mpi::Offered,
        Some(kind) if kind.starts_with("pmix") => Mpi::NeedsPmix,
        Some(kind) => reject!("--mpi cannot be {kind:?}", remedy = "pmix, pmi2 or none"),
    })
}

fn owned(variables: impl IntoIterator<Item = (&'static str, String)>) -> Variables {
    variables.into_iter().map(|(name, value)| (name.into(), value)).collect()
}

fn report(failure: &Failure) {
    let Failure::Rank { number, node, status } = failure else { return remark(format_args!("error: {failure}")) };
    let how = match *status {
        Status::Code(code) => format!("Exited with exit code {code}"),
        Status::Signal(signal) => match Signal::try_from(signal) {
            Ok(Signal::SIGKILL) => "Killed".into(),
            Ok(Signal::SIGTERM) => "Terminated".into(),
            Ok(Signal::SIGINT) => "Interrupt".into(),
            Ok(Signal::SIGABRT) => "Aborted".into(),
            Ok(Signal::SIGSEGV) => "Segmentation fault".into(),
            Ok(other) => format!("Ended by {other}"),
            Err(_) => format!("Ended by signal {signal}"),
        },
    };
    remark(format_args!("error: {node}: task {number}: {how}"));
}
