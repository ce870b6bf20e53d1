//! The commands, a file each.

mod amend;
mod cancel;
mod doctor;
mod down;
mod drain;
mod exec;
mod fetch;
mod forward;
mod history;
mod import;
mod install;
mod invite;
mod links;
mod list;
mod logs;
mod manuals;
mod membership;
mod pam;
pub mod report;
mod rerun;
mod rules;
mod run;
mod set;
mod signal;
pub mod step;
pub mod submit;
mod top;
mod up;
pub mod wait;
pub mod welcome;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Args, Command, Subcommand};
use peerq_api::JobChange;
use peerq_gossip::Removal;

use crate::console::Format;

#[derive(Subcommand)]
pub enum Verb {
    /// Queue a script or a command, and print its id
    Submit(submit::Submit),
    /// Run a command through the queue, attached to this terminal
    Run(run::Run),
    /// Go back to a job of `peerq run --keep`
    Attach(run::Attach),
    /// Run a command, or a shell, inside a running job
    Exec(exec::Exec),
    /// Bring a job's port, such as Jupyter's, to this machine
    Forward(forward::Forward),
    /// Inside a job: start ranks of a command on its nodes
    Step(step::Step),
    /// Wait for jobs to end; succeed only if all completed
    Wait(wait::Wait),
    /// Print a job's output, from any node
    Logs(logs::Logs),
    /// Bring a job's results from the node where it ran
    Fetch(fetch::Fetch),
    /// Cancel jobs: TERM, then KILL after 10 s
    Cancel(cancel::Cancel),
    /// Send a signal to running jobs
    Signal(signal::Signal),
    /// List the unfinished jobs
    Jobs(list::Jobs),
    /// Show one job
    Show(list::Show),
    /// Say why a job waits, when it should start and what would start it now; or why it ended
    Why(list::Why),
    /// Set what a job asked for beside what it used, name its bottleneck, and advise the next request
    Report(report::Report),
    /// List what has run, on any node, with what it used
    History(history::History),
    /// Add up the GPU-hours and core-hours that were held and used
    Usage(history::Usage),
    /// Keep waiting jobs from starting
    Hold(amend::Jobs),
    /// Let held jobs start
    Release(amend::Jobs),
    /// Change a job's priority or time limit
    Update(amend::Update),
    /// Freeze running jobs, stop their clocks, and lend out their cores and, where it can be done, their GPUs
    Suspend(amend::Jobs),
    /// Let suspended jobs go on
    Resume(amend::Jobs),
    /// Stop a running job, and queue it again under the same id
    Requeue(amend::Requeue),
    /// Submit the failed tasks of an array again, and print the new id
    Rerun(rerun::Rerun),
    /// Show what each user has used, and what that means for their place in line
    Shares(Format),
    /// List the nodes, and what is free on each
    Nodes(Format),
    /// Show which GPUs are free now, and who holds the rest
    Gpus(Format),
    /// Watch the nodes, the GPUs, the queue and a job's output
    Top,
    /// Show the cluster's health
    Status(list::Status),
    /// Check this machine's driver, cgroups, port, peers, clock and user ids
    Doctor(Format),
    /// Run a node as a systemd unit, now and at each boot: found a cluster, join one, or upgrade
    Install(install::Install),
    /// Stop and remove that unit, and keep the node's data
    Uninstall(install::Uninstall),
    /// Run a node in the foreground: found a cluster, join one, or resume
    Up(up::Up),
    /// Stop this machine's node
    Down(down::Down),
    /// Print a ticket with which machines can join
    Invite(invite::Invite),
    /// Start no new job on a node, or on one of its GPUs
    Drain(drain::Drain),
    /// Put a node or a GPU back in service
    Undrain(drain::Target),
    /// Take this node out of the cluster for good, once its jobs have ended
    Leave,
    /// Stop serving a node's or a guest's key
    Revoke(membership::Node),
    /// Declare that a machine is gone, which frees the jobs that wait for it
    Forget(membership::Node),
    /// Show or change the cluster's settings
    Set(set::Set),
    /// Take over the partitions of a slurm.conf, and the accounts of a `sacctmgr dump`
    Import(import::Import),
    /// For pam_exec: keep a login off the GPUs that its user does not hold
    Pam(pam::Pam),
    /// Put sbatch, qsub, bsub and the rest into a folder, as links to this binary
    Links(links::Links),
    /// Print the script with which a shell completes these commands
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { dir: PathBuf },
    #[command(name = peerq_node::SUPERVISE_VERB, hide = true)]
    Supervise { dir: PathBuf },
}

impl Verb {
    /// The verbs that scripts call in loops, parsed without the cost of describing all the others. For help or a
    /// mistake it returns `None`, and the whole parser then has the right words.
    pub fn parse_frequent() -> Option<Self> {
        fn parse<T: Args>() -> Option<T> {
            let matches = T::augment_args(Command::new("")).try_get_matches_from(env::args_os().skip(1));
            T::from_arg_matches_mut(&mut matches.ok()?).ok()
        }
        match env::args_os().nth(1)?.to_str()? {
            "submit" => parse().map(Self::Submit),
            "run" => parse().map(Self::Run),
            "wait" => parse().map(Self::Wait),
            "jobs" => parse().map(Self::Jobs),
            "show" => parse().map(Self::Show),
            _ => None,
        }
    }

    pub fn run(self) -> Result<ExitCode> {
        match self {
            Self::Submit(verb) => verb.run(),
            Self::Run(verb) => verb.run(),
            Self::Attach(verb) => verb.run(),
            Self::Exec(verb) => verb.run(),
            Self::Fetch(verb) => verb.run(),
            Self::Forward(verb) => verb.run(),
            Self::Step(verb) => verb.run(),
            Self::Wait(verb) => verb.run(),
            Self::Logs(verb) => verb.run(),
            Self::Cancel(verb) => verb.run(),
            Self::Jobs(verb) => verb.run(),
            Self::Show(verb) => verb.run(),
            Self::Why(verb) => verb.run(),
            Self::Report(verb) => verb.run(),
            Self::History(verb) => verb.run(),
            Self::Usage(verb) => verb.run(),
            Self::Hold(jobs) => jobs.change(JobChange::Hold),
            Self::Release(jobs) => jobs.change(JobChange::Release),
            Self::Update(verb) => verb.run(),
            Self::Suspend(jobs) => jobs.change(JobChange::Suspend),
            Self::Resume(jobs) => jobs.change(JobChange::Resume),
            Self::Requeue(verb) => verb.run(),
            Self::Rerun(verb) => verb.run(),
            Self::Shares(format) => list::shares(format),
            Self::Nodes(format) => list::nodes(format),
            Self::Gpus(format) => list::gpus(format),
            Self::Status(verb) => verb.run(),
            Self::Doctor(format) => doctor::run(format),
            Self::Install(verb) => verb.run(),
            Self::Uninstall(verb) => verb.run(),
            Self::Up(verb) => verb.run(),
            Self::Down(verb) => verb.run(),
            Self::Invite(verb) => verb.run(),
            Self::Drain(verb) => verb.run(),
            Self::Undrain(target) => target.undrain(),
            Self::Leave => membership::leave(),
            Self::Revoke(node) => node.remove(Removal::Revoked),
            Self::Forget(node) => node.remove(Removal::Forgotten),
            Self::Set(verb) => verb.run(),
            Self::Signal(verb) => verb.run(),
            Self::Import(verb) => verb.run(),
            Self::Pam(verb) => verb.run(),
            Self::Links(verb) => verb.run(),
            Self::Top => top::run(),
            Self::Completions { shell } => manuals::completions(shell),
            Self::Man { dir } => manuals::man(&dir),
            Self::Supervise { dir } => Ok(peerq_supervisor::main(&dir)),
        }
    }
}
