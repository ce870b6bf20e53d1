//! The child that becomes a job's first process.
//!
//! It reports over a pipe that closes when it execs, so the supervisor never waits for it. While it prepares, its
//! process name says what it is doing, which explains a hang at no cost to the starts that have none.

use std::{convert::Infallible, ffi::CStr, fmt::Display, fs::File, io, os::unix::prelude::*, path::Path};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sched::{CpuSet, sched_setaffinity},
    sys::{
        prctl,
        signal::SigSet,
        stat::{Mode, umask},
    },
};
use peerq_gossip::codec;
use peerq_model::Error;
use serde::{Deserialize, Serialize};

use super::{
    account::Account,
    limits, login,
    output::redirect,
    program::{CANNOT_EXECUTE, Program},
    scratch,
};
use crate::{
    error::{cannot, one_line},
    fence::{CgroupTarget, process_tree},
    process::{self, ChildDefaults},
    protocol::{Fault, HANG_LIMIT, Launch, MAX_REASON_BYTES, Outcome, ResourceLimit},
    sys::{self, Pid, absolute},
    table::Entry,
    terminal,
};

/// Room for an account with the most groups that Linux allows.
pub const MAX_REPORT_BYTES: usize = 512 << 10;
/// In the supervisor this number is its folder, so it is never one of the pipes that the child still needs.
const REPORT_FD: i32 = 3;

const AT_USER: &CStr = c"peerq:user";
const AT_SCRATCH: &CStr = c"peerq:scratch";
const AT_WORKDIR: &CStr = c"peerq:workdir";
const AT_COMMAND: &CStr = c"peerq:command";
const AT_OUTPUT: &CStr = c"peerq:output";
const AT_ERROR: &CStr = c"peerq:error";
const AT_INPUT: &CStr = c"peerq:input";
const AT_LOGIN: &CStr = c"peerq:login";
const HOLDING: &CStr = c"peerq:holding";

#[derive(Serialize, Deserialize)]
pub enum StartStatus {
    LookedUp(Account),
    Failed(Outcome),
}

pub struct Job<'a> {
    pub launch: &'a Launch,
    /// A step has none.
    pub slot: Option<Entry>,
    pub defaults: ChildDefaults,
    /// Known already, or else looked up by the child.
    pub account: Option<&'a Account>,
    pub cgroup: Option<CgroupTarget<'a>>,
    /// Goes into the environment where there is no cgroup.
    pub env_marker: &'a str,
    pub scratch: Option<&'a Path>,
    /// The spooled copy of its script.
    pub script: Option<&'a Path>,
    /// An attached run's stdin, stdout and stderr.
    pub streams: [Option<File>; 3],
}

pub fn declined(fault: Fault, error: Error) -> Outcome {
    Outcome::Declined { reason: reason_of(error), fault }
}

pub fn reason_of(error: Error) -> String {
    let mut reason = one_line(error);
    reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    reason
}

fn job_fault<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Outcome {
    move |error| declined(Fault::Job, cannot(action)(error))
}

fn node_fault<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Outcome {
    move |error| declined(Fault::Node, cannot(action)(error))
}

impl Job<'_> {
    /// `report` is the writing end of the pipe for [`StartStatus`]s.
    pub fn spawn(self, report: File) -> io::Result<Pid> {
        sys::fork(self.cgroup.and_then(|cgroup| cgroup.clone_into), |is_in_cgroup| self.begin(&report, is_in_cgroup))
    }

    /// In the child. It returns an exit status only if it did not become the job.
    pub(super) fn begin(&self, report: &File, is_in_cgroup: bool) -> i32 {
        let entered = match self.cgroup {
            Some(_) if is_in_cgroup => Ok(()),
            Some(cgroup) => cgroup.enter().map_err(node_fault("enter the job's cgroup")),
            None => prctl::set_child_subreaper(true).map_err(node_fault("follow the job's children")),
        };
        let [stdin, stdout, stderr] = self.streams.each_ref().map(Option::as_ref);
        if let Err(outcome) =
            entered.and_then(|()| sys::copy_fd(report, REPORT_FD).map_err(node_fault("set up the job's status pipe")))
        {
            send(report, &StartStatus::Failed(outcome));
            return 1;
        }
        let detached = process::detach_child(self.defaults, &[stdin, stdout, stderr, None]);
        // SAFETY: it was opened above, and stays open until this process execs or exits.
        let report = unsafe { BorrowedFd::borrow_raw(REPORT_FD) };
        let Err(outcome) = detached.map_err(node_fault("detach the job")).and_then(|()| self.become_job(report));
        send(report, &StartStatus::Failed(outcome));
        self.slot.iter().for_each(|slot| slot.fail(self.launch.run));
        1
    }

    fn become_job(&self, report: BorrowedFd) -> Result<Infallible, Outcome> {
        let launch = self.launch;
        fcntl(report, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(node_fault("set up the job's status pipe"))?;
        if launch.attached && launch.terminal.is_some() {
            terminal::adopt().map_err(node_fault("give the job its terminal"))?;
        }
        let account = match self.account {
            Some(account) => account.clone(),
            None => {
                set_stage(AT_USER);
                let account = Account::look_up(&launch.user).map_err(|error| declined(Fault::Job, error))?;
                send(report, &StartStatus::LookedUp(account.clone()));
                account
            }
        };
        if let Some(path) = self.scratch {
            set_stage(AT_SCRATCH);
            scratch::make(path, &account)
                .map_err(node_fault(format_args!("make the scratch folder {}", path.display())))?;
        }
        self.bind_to_cores().map_err(node_fault("bind the job to its cores"))?;
        let limits = self.allow_limits();
        account.assume().map_err(node_fault("become the job's user"))?;
        umask(Mode::from_bits_truncate(launch.umask.unwrap_or(0o022) & 0o777));

        set_stage(AT_WORKDIR);
        let workdir = sys::path(&launch.workdir);
        let entered = absolute(workdir).and_then(std::env::set_current_dir);
        entered.map_err(job_fault(format_args!("enter the working folder {}", workdir.display())))?;
        if launch.is_placeholder {
            return self.commit_to_start().and_then(|()| run_placeholder());
        }
        set_stage(AT_COMMAND);
        let prepare = |launch: &Launch| Program::prepare(launch, self.script, &self.own_variables());
        let program = launch.login_path.is_none().then(|| prepare(launch)).transpose();
        let program = program.map_err(|error| declined(Fault::Job, error))?;
        self.check_lease()?;
        if let Some(path) = launch.input.as_ref().map(|path| sys::path(path)) {
            set_stage(AT_INPUT);
            absolute(path)
                .and_then(|path| File::options().read(true).custom_flags(libc::O_NOCTTY).open(path))
                .and_then(|file| sys::copy_fd(&file, 0))
                .map_err(job_fault(format_args!("read the input file {}", path.display())))?;
            set_stage(AT_COMMAND);
            self.check_lease()?;
        }
        for (stage, output, fds) in [(AT_OUTPUT, &launch.output, &[1, 2][..]), (AT_ERROR, &launch.error, &[2])] {
            let Some(output) = output else { continue };
            set_stage(stage);
            let path = sys::path(&output.path).display();
            redirect(output, fds).map_err(job_fault(format_args!("write the output file {path}")))?;
            set_stage(AT_COMMAND);
            self.check_lease()?;
        }
        self.commit_to_start()?;
        if let Some(program) = program {
            return Err(declined(Fault::Job, program.execute(&limits)));
        }
        // Login scripts are the user's own and may be slow, so they run as part of the job.
        // SAFETY: this never returns to the values that own them.
        unsafe { sys::close_from(REPORT_FD) };
        set_stage(AT_LOGIN);
        sys::exit_after(|| {
            let env = login::environment(&launch.env, launch.login_path.as_deref().map_or(&[], |it| it));
            let program = env.and_then(|env| prepare(&Launch { env, ..launch.clone() }));
            sys::log(format_args!("{}", one_line(program.map_or_else(|error| error, |it| it.execute(&limits)))));
            CANNOT_EXECUTE
        })
    }

    /// The `NAME=value` entries that override the environment of the job, and of each of its steps.
    pub(super) fn own_variables(&self) -> Vec<Vec<u8>> {
        let own = self.launch.node_env.iter().map(|(name, value)| [name.as_slice(), b"=", value].concat());
        let fence = self.cgroup.map_or(self.env_marker.into(), |cgroup| format!("PEERQ_CGROUP={}", cgroup.name).into());
        let scratch = self.scratch.map(|path| [b"TMPDIR=", path.as_os_str().as_bytes()].concat());
        own.chain([fence]).chain(scratch).collect()
    }

    fn check_lease(&self) -> Result<(), Outcome> {
        let is_late = self.launch.deadline.is_some_and(|deadline| deadline <= sys::now());
        if is_late || self.slot.is_some_and(|slot| slot.is_withdrawn()) { Err(Outcome::Lost) } else { Ok(()) }
    }

    /// After this the daemon can no longer give the launch to another node.
    fn commit_to_start(&self) -> Result<(), Outcome> {
        self.check_lease()?;
        if self.slot.is_none_or(|slot| slot.start(self.launch.run)) { Ok(()) } else { Err(Outcome::Lost) }
    }

    /// This is all the binding there is without a cpuset. With one, it undoes an affinity that the daemon was given.
    pub(super) fn bind_to_cores(&self) -> nix::Result<()> {
        let Some(binding) = self.launch.limits.binding.as_ref().filter(|b| !b.cores.is_empty()) else { return Ok(()) };
        let mut cores = CpuSet::new();
        binding.cores.iter().try_for_each(|&core| cores.set(core as usize))?;
        sched_setaffinity(nix::unistd::Pid::from_raw(0), &cores)
    }

    /// Call it before giving up root. It returns the limits to set last of all.
    pub(super) fn allow_limits(&self) -> Vec<(ResourceLimit, u64)> {
        limits::allow(&self.launch.resource_limits, self.defaults.open_files)
    }
}

/// Reports the start as an exec would, by closing the pipe, and then waits for an exit status on stdin, or KILL.
fn run_placeholder() -> Result<Infallible, Outcome> {
    set_stage(HOLDING);
    SigSet::all().thread_block().map_err(node_fault("block signals"))?;
    // SAFETY: this never returns to the values that own them.
    unsafe { sys::close_from(REPORT_FD) };
    let mut status = [0];
    if nix::unistd::read(io::stdin(), &mut status) == Ok(1) {
        // SAFETY: this is a forked child, which must run none of its parent's exit handlers.
        unsafe { libc::_exit(status[0].into()) }
    }
    loop {
        nix::unistd::pause();
    }
}

fn set_stage(stage: &CStr) {
    let _ = prctl::set_name(stage);
}

fn send(pipe: impl AsFd, report: &StartStatus) {
    // A blocking pipe takes all of it, unless the supervisor is gone.
    let _ = nix::unistd::write(pipe, &codec::frame(report));
}

/// Says what the child `pid`, which has still not become the job, is stuck on.
pub fn explain_hang(pid: Pid, launch: &Launch) -> Outcome {
    let stage = process_tree::stat(pid).map(|process| process.comm).unwrap_or_default();
    let is = |name: &CStr| stage.as_bytes() == name.to_bytes();
    let mount = "check that its file system is responding";
    let (fault, what, remedy) = match &launch.output {
        _ if is(AT_USER) => {
            (Fault::Job, format!("looking up user {}", launch.user.name), "check the directory service, such as LDAP")
        }
        _ if is(AT_WORKDIR) => {
            (Fault::Job, format!("entering the working folder {}", sys::path(&launch.workdir).display()), mount)
        }
        _ if is(AT_COMMAND) => (Fault::Job, "loading the command".into(), "check the mounts on the job's PATH"),
        Some(output) if is(AT_OUTPUT) => {
            (Fault::Job, format!("opening the output file {}", sys::path(&output.path).display()), mount)
        }
        _ if is(AT_ERROR) => (Fault::Job, "opening the error file".into(), mount),
        _ if is(AT_INPUT) => (Fault::Job, "opening the input file".into(), mount),
        _ if is(AT_SCRATCH) => (Fault::Node, "making the scratch folder".into(), mount),
        _ => (Fault::Node, "starting the job".into(), "check the node's load"),
    };
    declined(fault, Error::failed(format!("{what} hung for {} s", HANG_LIMIT.as_secs())).remedy(remedy))
}
