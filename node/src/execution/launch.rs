//! Turns a granted attempt into the supervisor's command, with its environment, output files, limits and hooks.

use std::{os::unix::ffi::OsStrExt, path::PathBuf, rc::Rc, sync::Arc};

use peerq_api::StepContext;
use peerq_model::{ClaimId, Command, Dialect, Payload, ResourceLimit, is_inherited};
use peerq_placement::Launch;
use peerq_supervisor::protocol::{self, ByteBuf, Hook, Limits, Output};

use super::{
    devices::{DeviceGrant, Devices},
    mpirun,
    node_gpus::node_gpus,
    supervisor::grace_of,
    variables,
};
use crate::{cluster::calls::StepTarget, config::Config, core::Core};

/// Processes and threads that a job may have: enough for data loaders, and too few to use up the machine's.
const BASE_PROCESSES: u32 = 4096;
const PROCESSES_PER_CORE: u32 = 1024;

/// How far a file server's clock may be behind, before a job's own output is taken for an earlier file.
const MAX_CLOCK_SKEW_S: u64 = 86_400;

pub struct Launcher {
    core: Core,
    config: Rc<Config>,
    devices: Rc<Devices>,
    state_dir: PathBuf,
}

impl Launcher {
    pub fn new(core: Core, config: Rc<Config>, devices: Rc<Devices>, state_dir: PathBuf) -> Self {
        mpirun::link_remote_shell(&state_dir);
        Self { core, config, devices, state_dir }
    }

    pub fn command(&self, launch: &Launch, payload: Payload) -> protocol::Launch {
        let (Launch { info, allocation, .. }, Payload { command, inherited: given, .. }) = (launch, payload);
        let (devices, config, name) = (self.devices.grant(allocation), &self.config, self.core.name());
        let peers = launch.peers.iter().map(|(peer, _)| self.core.name_of(*peer));
        let nodes: Vec<String> = if launch.peers.is_empty() { vec![name.into()] } else { peers.collect() };
        let native = [
            ("PEERQ_JOB_ID", info.number.to_string()),
            ("PEERQ_TASK_ID", launch.task.unwrap_or(0).to_string()),
            ("PEERQ_ATTEMPT", launch.attempt.to_string()),
            ("PEERQ_JOB_NAME", info.request.name.clone()),
            ("PEERQ_JOB_USER", info.user.name.clone()),
            ("PEERQ_NODE", name.into()),
            ("PEERQ_NODES", nodes.join(",")),
            ("PEERQ_NODE_COUNT", nodes.len().to_string()),
            ("PEERQ_CLAIM", launch.claim.0.to_string()),
            ("PEERQ_CPUS", allocation.cpus.to_string()),
            ("PEERQ_MEM_MIB", allocation.mem_mib.to_string()),
            ("PEERQ_GPU_UUIDS", devices.uuids.join(",")),
        ];
        let mut native: Vec<(String, String)> = native.into_iter().map(|(name, value)| (name.into(), value)).collect();
        native.extend(allocation.share_mib.map(|mib| ("PEERQ_GPU_SHARE_MIB".into(), mib.to_string())));

        let bytes = |text: &[u8]| ByteBuf::from(text);
        let mut dialect = variables::of(info.request.dialect, &self.core, launch, &nodes, &devices);
        let has = |wanted: &str| given.environment.variables().any(|(name, _)| name == wanted.as_bytes());
        let is_slurm = info.request.dialect == Dialect::Slurm;
        dialect.of_node.extend((is_slurm || has("HOSTNAME")).then(|| ("HOSTNAME", Some(name.into()))));
        dialect.of_job.extend((is_slurm && !has("TMPDIR")).then(|| ("TMPDIR", Some(b"/tmp".into()))));
        // What a submitting job was told of its own nodes is not its user's choice.
        let is_chosen = |name: &str| has(name) && !has("PEERQ_CLAIM");
        // PBS and LSF have a file of hosts already, which comes first among theirs.
        let by_cores = || nodes.iter().map(|node| format!("{node}\n").repeat(allocation.cpus as usize)).collect();
        let hosts =
            (!is_slurm && nodes.len() > 1).then(|| dialect.files.first().map_or_else(by_cores, |it| it.1.clone()));
        mpirun::add_variables(&mut dialect, hosts.map(|file| (&*self.state_dir, file)), is_chosen);
        let is_stale = |name: &[u8]| {
            !is_inherited(name) || name.starts_with(b"SLURM_STEP") || dialect.names().any(|it| it.as_bytes() == name)
        };
        let inherited = given.environment.variables().filter(|(name, _)| !is_stale(name));
        let inherited = inherited.map(|(name, value)| (bytes(name), bytes(value)));
        let added = native.iter().chain(&devices.visible);
        let added = added.map(|(name, value)| (bytes(name.as_bytes()), bytes(value.as_bytes())));
        let state_dir = (bytes(b"PEERQ_DIR"), bytes(self.state_dir.as_os_str().as_bytes()));

        let is_placeholder = launch.is_placeholder || command == Command::Nothing;
        let (script, argv) = match command {
            Command::Script { body, arguments } => (Some(body), arguments),
            Command::Program(words) => (None, words),
            Command::Nothing => (None, Vec::new()),
        };
        let is_rerun = launch.attempt > 1;
        // A later attempt's file is its own, unless it is clearly older than the job.
        let cutoff = if is_rerun { (info.submitted.0 / 1000).saturating_sub(MAX_CLOCK_SKEW_S) } else { u64::MAX };
        let output = info.output_path(launch.task, name).filter(|_| !is_placeholder).map(|path| Output {
            path: path.into(),
            append: is_rerun || info.request.append_output || info.tasks_share_output(),
            marker: is_rerun
                .then(|| format!("peerq: attempt {} of job {} starts on {name}", launch.attempt, info.number)),
            rename_older_than: (info.has_default_output() && !info.request.append_output).then_some(cutoff),
        });
        let error = info.error_path(launch.task, name).filter(|_| !is_placeholder).map(|path| Output {
            path: path.into(),
            append: is_rerun || info.request.append_error || info.tasks_share_error(),
            marker: None,
            rename_older_than: (info.has_default_error() && !info.request.append_error).then_some(cutoff),
        });
        let hook = |path| Hook { path, timeout: config.hook_timeout, env: native.clone() };
        let default_processes = BASE_PROCESSES.saturating_add(PROCESSES_PER_CORE.saturating_mul(allocation.cpus));
        let open_files = (given.open_files > 0).then_some((ResourceLimit::OpenFiles, given.open_files));
        protocol::Launch {
            run: launch.claim.0,
            user: info.user.clone(),
            workdir: info.request.workdir.clone(),
            script,
            script_name: info.request.name.clone(),
            argv,
            env: inherited.chain(variables::stated(&dialect.of_job)).collect(),
            node_env: added.chain([state_dir]).chain(variables::stated(&dialect.of_node)).collect(),
            files: dialect.files,
            umask: Some(given.umask),
            resource_limits: given.limits.iter().copied().chain(open_files).collect(),
            login_path: given.login_path.clone(),
            grace: self.core.read(|peer| grace_of(peer, info)),
            output,
            error,
            input: info.input_path(launch.task, name).map(Into::into),
            attached: info.request.attached && !launch.is_placeholder,
            terminal: info.request.terminal,
            keep: info.request.keep,
            is_placeholder,
            time_limit: info.request.class.time_limit,
            warning: info.request.warning,
            deadline: launch.deadline.map(|deadline| deadline.0),
            limits: Limits {
                cores: Some(allocation.cpus),
                binding: devices.binding.clone(),
                memory_bytes: Some(allocation.mem_mib.saturating_mul(1 << 20)),
                processes: Some(config.max_processes.unwrap_or(default_processes)),
                denied_devices: devices.denied.clone(),
            },
            // PBS gives every job a `TMPDIR`, and its scripts empty that folder without looking.
            scratch_parent: (allocation.tmp_mib > 0 || info.request.dialect == Dialect::Pbs)
                .then(|| config.scratch.clone()),
            prolog: config.prolog.clone().map(hook),
            epilog: config.epilog.clone().map(hook),
        }
    }

    /// The variables are those of `dialect`, or else of the job's own.
    pub fn step_target(&self, claim: ClaimId, dialect: Option<Dialect>) -> Option<StepTarget> {
        let launch = self.core.read(|peer| {
            peer.runner().running().find(|it| it.claim == claim).map(|attempt| Launch {
                claim,
                job: attempt.job,
                info: attempt.info.clone(),
                payload: Arc::default(),
                task: attempt.task,
                attempt: attempt.number,
                allocation: attempt.allocation.clone(),
                deadline: None,
                peers: if attempt.peers.is_empty() { vec![(self.core.id(), claim)] } else { attempt.peers.clone() },
                is_placeholder: attempt.is_placeholder(),
            })
        })?;
        let dialect = dialect.unwrap_or(launch.info.request.dialect);
        let nodes: Vec<String> = launch.peers.iter().map(|(peer, _)| self.core.name_of(*peer)).collect();
        let of_job = variables::of(dialect, &self.core, &launch, &nodes, &DeviceGrant::default()).of_job;
        let context = StepContext {
            info: launch.info.clone(),
            task: launch.task,
            nodes,
            cpus: launch.allocation.cpus,
            gpus: self.core.read(|peer| {
                peer.runner().running().find(|it| it.claim == launch.claim).map(|it| node_gpus(peer, it))
            })?,
            variables: of_job.into_iter().map(|(name, value)| (name.into(), value.map(Into::into))).collect(),
        };
        Some(StepTarget { attempt: launch.attempt, peers: launch.peers, context })
    }
}
