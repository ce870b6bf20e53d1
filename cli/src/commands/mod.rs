//! The commands. Each has a file, unless it is one call or belongs with another.

mod backup;
mod change;
mod doctor;
mod fetch;
mod forward;
mod help;
mod history;
mod install;
mod job_options;
mod jobs;
mod list;
mod logs;
mod membership;
mod pam;
mod report;
mod rules;
mod search;
mod set;
mod settings_file;
mod shell;
mod step;
mod submit;
mod systemd_unit;
mod top;
mod up;
mod update;
mod wait;

pub use self::step::run_if_remote_shell;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser};
use peerq_api::{DrainChange, JobChange, request};
use peerq_gossip::Removal;
use peerq_model::JobNumber;

use crate::{
    client::Daemon,
    output::{Format, colour, render},
    session,
    spec::{JobRef, Selection, parse_id, parse_job_ref, parse_selection},
};

/// A batch scheduler for GPU machines, with no master.
#[derive(Parser)]
#[command(name = "peerq", version, max_term_width = 110, after_help = help::OVERVIEW)]
struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Queue a script or a command, and print its id
    Submit(submit::Submit),
    /// Run a command through the queue, attached to this terminal
    Run(submit::Run),
    /// Reattach to a job that was started with `peerq run --keep`
    Attach {
        /// A job that was started with `peerq run --keep`
        #[arg(value_parser = parse_id)]
        id: JobNumber,
    },
    /// Run a command, or a shell, inside a running job
    Exec(step::Exec),
    /// Forward a job's port, such as Jupyter's, to this machine
    Forward(forward::Forward),
    /// Inside a job: start ranks of a command on its nodes
    Step(step::Step),
    /// Wait for jobs to end; succeed only if all completed
    Wait(wait::Wait),
    /// Print a job's output, from any node
    Logs(logs::Logs),
    /// Bring a job's results from the node where it ran
    Fetch(fetch::Fetch),
    /// Cancel jobs: TERM, then KILL after the grace, which is 30 s unless an admin has set it
    Cancel {
        /// A job, or some tasks of an array as ID_INDEX or ID_FIRST-LAST
        #[arg(required = true, value_name = "ID", value_parser = parse_selection)]
        ids: Vec<Selection>,
    },
    /// Send a signal to running jobs
    Signal(change::Signal),
    /// List the unfinished jobs, or find any job by name, state, node or folder
    Jobs(jobs::Jobs),
    /// Show one job: what it asked for, ran and used
    Show(list::Show),
    /// Say why a job waits, when it should start and what would start it now; or why it ended
    Why {
        #[arg(value_parser = parse_job_ref)]
        id: JobRef,
        #[command(flatten)]
        format: Format,
    },
    /// Compare what a job asked for with what it used, name its bottleneck, and suggest the next request
    Report(report::Report),
    /// List what has run, on any node, with what it used
    History(history::History),
    /// Add up the GPU-hours and core-hours that were held and used
    Usage(history::Usage),
    /// List what admins did, and what anyone did to another person's job
    Audit(history::Audit),
    /// Keep waiting jobs from starting
    Hold(change::Tasks),
    /// Let held jobs start
    Release(change::Tasks),
    /// Change what a waiting job asks for, or any job's time limit or name
    Update(Box<update::Update>),
    /// Freeze running jobs, and let other jobs use their cores and, where possible, their GPUs
    Suspend(change::Jobs),
    /// Resume suspended jobs
    Resume(change::Jobs),
    /// Stop a running job, and queue it again under the same id
    Requeue {
        /// A job, or one task of an array as ID_INDEX
        #[arg(required = true, value_name = "ID", value_parser = parse_job_ref)]
        ids: Vec<JobRef>,
    },
    /// Submit an ended job, or the failed tasks of an array, again, and print the new id
    Rerun(submit::Rerun),
    /// Show what each user has used, and what that means for their place in line
    Shares(Format),
    /// List the nodes, and what is free on each
    Nodes(Format),
    /// Show which GPUs are free now, and who holds the rest
    Gpus(Format),
    /// Watch the nodes, the GPUs, the queue and a job's output
    Top,
    /// Show the cluster's health
    Status {
        /// Exit with status 1 if anything is degraded
        #[arg(long)]
        check: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Check this machine's driver, cgroups, port, peers, clock and user ids
    Doctor(Format),
    /// Run a node as a systemd unit, now and at each boot: create a cluster, join one, or upgrade
    Install(install::Install),
    /// Stop and remove that unit, and keep the node's data
    Uninstall(install::Uninstall),
    /// Run a node in the foreground: create a cluster, join one, or resume
    Up(up::Up),
    /// Stop this machine's node
    Down(up::Down),
    /// Print a ticket that lets other machines join
    Invite(membership::Invite),
    /// Start no new job on a node, or on one of its GPUs
    Drain(membership::Drain),
    /// Put a node or a GPU back in service
    Undrain(membership::Target),
    /// Take this node out of the cluster for good, once its jobs have ended
    Leave,
    /// Revoke the key of a node or a guest, which shuts it out of the cluster
    Revoke(membership::Node),
    /// Declare that a machine is gone, which frees the jobs that wait for it
    Forget(membership::Node),
    /// Write this node's store, its jobs' scripts and files, and all the cluster's records to one file
    Backup(backup::Backup),
    /// Make a state folder from a backup, when no node of the cluster is left
    Restore(backup::Restore),
    /// Show or change the cluster's settings
    Set(set::Set),
    /// Import the partitions of a slurm.conf, and the accounts of a `sacctmgr dump`
    Import(rules::Import),
    /// For pam_exec: keep a login off the GPUs that its user does not hold
    Pam(pam::Pam),
    /// Put sbatch, qsub, bsub and the rest into a folder, as links to this binary
    Links {
        /// The folder, which is created if it does not exist
        dir: PathBuf,
    },
    /// Print a shell's completion script for these commands
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Man { dir: PathBuf },
    #[command(name = peerq_node::SUPERVISE_VERB, hide = true)]
    Supervise { dir: PathBuf },
}

pub fn run() -> Result<ExitCode> {
    let parse = || Arguments::from_arg_matches(&parser().get_matches()).unwrap_or_else(|error| error.exit()).command;
    let command = Command::parse_frequent().or_else(parse);
    colour::allow_on_terminal();
    command.map_or_else(list::overview, Command::run)
}

fn parser() -> clap::Command {
    help::with_examples(Arguments::command())
}

impl Command {
    /// The commands that scripts call in loops, parsed without the cost of describing all the others. For help or a
    /// mistake it returns `None`, and the full parser then prints the message.
    fn parse_frequent() -> Option<Self> {
        fn parse<T: Args>() -> Option<T> {
            let matches = T::augment_args(clap::Command::new("")).try_get_matches_from(env::args_os().skip(1));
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

    fn run(self) -> Result<ExitCode> {
        match self {
            Self::Submit(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Attach { id } => session::reattach(id),
            Self::Exec(command) => command.run(),
            Self::Fetch(command) => command.run(),
            Self::Forward(command) => command.run(),
            Self::Step(command) => command.run(),
            Self::Wait(command) => command.run(),
            Self::Logs(command) => command.run(),
            Self::Cancel { ids } => change::Tasks { ids }.change(JobChange::Cancel),
            Self::Jobs(command) => command.run(),
            Self::Show(command) => command.run(),
            Self::Why { id: JobRef(job, task), format } => {
                format.print(&Daemon::find()?.call(&request::Why { job, task })?, render::why)
            }
            Self::Report(command) => command.run(),
            Self::History(command) => command.run(),
            Self::Usage(command) => command.run(),
            Self::Audit(command) => command.run(),
            Self::Hold(jobs) => jobs.change(JobChange::Hold),
            Self::Release(jobs) => jobs.change(JobChange::Release),
            Self::Update(command) => command.run(),
            Self::Suspend(jobs) => jobs.change(JobChange::Suspend),
            Self::Resume(jobs) => jobs.change(JobChange::Resume),
            Self::Requeue { ids } => change::send(ids.iter().map(|id| (id.0, JobChange::Requeue(id.1)))),
            Self::Rerun(command) => command.run(),
            Self::Shares(format) => format.print(&Daemon::find()?.call(&request::ListShares)?[..], render::shares),
            Self::Nodes(format) => format.print(&Daemon::find()?.nodes()?[..], render::nodes),
            Self::Gpus(format) => list::gpus(format),
            Self::Status { check, format } => list::status(check, format),
            Self::Doctor(format) => doctor::run(format),
            Self::Install(command) => command.run(),
            Self::Uninstall(command) => command.run(),
            Self::Up(command) => command.run(),
            Self::Down(command) => command.run(),
            Self::Invite(command) => command.run(),
            Self::Drain(command) => command.run(),
            Self::Undrain(target) => target.send(DrainChange::Undrain),
            Self::Leave => membership::leave(),
            Self::Revoke(node) => node.remove(Removal::Revoked),
            Self::Forget(node) => node.remove(Removal::Forgotten),
            Self::Backup(command) => command.run(),
            Self::Restore(command) => command.run(),
            Self::Set(command) => command.run(),
            Self::Signal(command) => command.run(),
            Self::Import(command) => command.run(),
            Self::Pam(command) => command.run(),
            Self::Links { dir } => shell::links(&dir),
            Self::Top => top::run(),
            Self::Completions { shell } => shell::completions(parser(), shell),
            Self::Man { dir } => shell::man(parser(), &dir),
            Self::Supervise { dir } => Ok(peerq_supervisor::main(&dir)),
        }
    }
}
