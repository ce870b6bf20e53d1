//! The child that becomes a job's first process.
//!
//! It reports over a pipe that closes when it execs, so the supervisor never waits for it. While it prepares, its
//! process name says what it is doing, which explains a hang at no cost to the starts that have none.

use std::{
    convert::Infallible,
    ffi::CStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{ffi::OsStrExt, fs::OpenOptionsExt},
    },
    path::Path,
};

use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sched::{CpuSet, sched_setaffinity},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::SigSet,
        stat::{Mode, umask},
    },
};
use peerq_gossip::codec;
use serde::{Deserialize, Serialize};

use super::{account::Account, luggage, output::redirect, part_ways, program::Program, scratch, words};
use crate::{
    fence::Doorway,
    process::Inheritance,
    protocol::{Fault, HANG_LIMIT, Launch, MAX_REASON_BYTES, Outcome},
    sys::{self, Pid},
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
const HOLDING: &CStr = c"peerq:holding";

#[derive(Serialize, Deserialize)]
pub enum Report {
    LookedUp(Account),
    Failed(Outcome),
}

pub struct Job<'a> {
    pub launch: &'a Launch,
    /// A step has none.
    pub slot: Option<Entry>,
    pub inheritance: Inheritance,
    /// Known already, or else looked up by the child.
    pub account: Option<&'a Account>,
    pub cgroup: Option<Doorway<'a>>,
    /// Goes into the environment where there is no cgroup.
    pub mark: &'a str,
    pub scratch: Option<&'a Path>,
    /// The spooled copy of its script.
    pub script: Option<&'a Path>,
    /// An attached run's stdin, stdout and stderr.
    pub streams: [Option<File>; 3],
}

pub fn declined(fault: Fault, mut reason: String) -> Outcome {
    reason.truncate(reason.floor_char_boundary(MAX_REASON_BYTES));
    Outcome::Declined { reason, fault }
}

fn job_fault(reason: String) -> Outcome {
    declined(Fault::Job, reason)
}

fn node_fault<E: Into<io::Error>>(doing: &str) -> impl Fn(E) -> Outcome {
    move |error| declined(Fault::Node, format!("cannot {doing}: {}", words(error)))
}

impl Job<'_> {
    /// `report` is the writing end of the pipe for [`Report`]s.
    pub fn spawn(self, report: File) -> io::Result<Pid> {
        sys::fork(self.cgroup.and_then(|cgroup| cgroup.birthplace), |born_inside| self.begin(&report, born_inside))
    }

    /// In the child. It returns an exit status only if it did not become the job.
    pub(super) fn begin(&self, report: &File, born_inside: bool) -> i32 {
        let entered = match self.cgroup {
            Some(_) if born_inside => Ok(()),
            Some(cgroup) => cgroup.enter().map_err(node_fault("enter the job's cgroup")),
            None => prctl::set_child_subreaper(true).map_err(node_fault("follow the job's children")),
        };
        let [stdin, stdout, stderr] = self.streams.each_ref().map(Option::as_ref);
        if let Err(outcome) = entered.and_then(|()| sys::copy_fd(report, REPORT_FD).map_err(node_fault("report"))) {
            send(report, &Report::Failed(outcome));
            return 1;
        }
        let parted = part_ways(self.inheritance, &[stdin, stdout, stderr, None]);
        // SAFETY: it was opened above, and stays open until this process execs or exits.
        let report = unsafe { BorrowedFd::borrow_raw(REPORT_FD) };
        let Err(outcome) = parted.map_err(node_fault("detach the job")).and_then(|()| self.become_job(report));
        send(report, &Report::Failed(outcome));
        self.slot.iter().for_each(|slot| slot.fail(self.launch.run));
        1
    }

    fn become_job(&self, report: BorrowedFd) -> Result<Infallible, Outcome> {
        let launch = self.launch;
        fcntl(report, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).map_err(node_fault("report"))?;
        if launch.attached && launch.terminal.is_some() {
            terminal::adopt().map_err(node_fault("give the job its terminal"))?;
        }
        let account = match self.account {
            Some(account) => account.clone(),
            None => {
                at(AT_USER);
                let account = Account::look_up(&launch.user).map_err(job_fault)?;
                send(report, &Report::LookedUp(account.clone()));
                account
            }
        };
        if let Some(path) = self.scratch {
            at(AT_SCRATCH);
            scratch::make(path, &account)
                .map_err(node_fault(&format!("make the scratch folder {}", path.display())))?;
        }
        self.bind_to_cores().map_err(node_fault("bind the job to its cores"))?;
        let (open_files, max_files) = self.allow_open_files().map_err(node_fault("read the limit on open files"))?;
        account.assume().map_err(node_fault("become the job's user"))?;
        umask(Mode::from_bits_truncate(launch.umask.unwrap_or(0o022) & 0o777));

        at(AT_WORKDIR);
        let workdir = sys::path(&launch.workdir);
        if !launch.bundle.is_empty() {
            absolute(workdir).and_then(|folder| luggage::unpack(&launch.bundle, folder)).map_err(|error| {
                job_fault(format!("cannot unpack its files in {}: {}", workdir.display(), words(error)))
            })?;
        }
        absolute(workdir).and_then(std::env::set_current_dir).map_err(|error| {
            job_fault(format!("cannot enter the working folder {}: {}", workdir.display(), words(error)))
        })?;
        if launch.is_placeholder {
            return self.commit_to_start().and_then(|()| hold_place());
        }
        at(AT_COMMAND);
        let program = Program::prepare(launch, self.script, &self.own_variables()).map_err(job_fault)?;
        self.check_lease()?;
        if let Some(path) = launch.input.as_ref().map(|path| sys::path(path)) {
            at(AT_INPUT);
            absolute(path)
                .and_then(|path| File::options().read(true).custom_flags(libc::O_NOCTTY).open(path))
                .and_then(|file| sys::copy_fd(&file, 0))
                .map_err(|error| {
                    job_fault(format!("cannot read the input file {}: {}", path.display(), words(error)))
                })?;
            at(AT_COMMAND);
            self.check_lease()?;
        }
        for (stage, output, fds) in [(AT_OUTPUT, &launch.output, &[1, 2][..]), (AT_ERROR, &launch.error, &[2])] {
            let Some(output) = output else { continue };
            at(stage);
            redirect(output, fds).map_err(|error| {
                job_fault(format!(
                    "cannot write the output file {}: {}",
                    sys::path(&output.path).display(),
                    words(error)
                ))
            })?;
            at(AT_COMMAND);
            self.check_lease()?;
        }
        setrlimit(Resource::RLIMIT_NOFILE, open_files, max_files).map_err(node_fault("limit open files"))?;
        self.commit_to_start()?;
        Err(job_fault(program.execute()))
    }

    /// The `NAME=value` entries that override the environment of the job, and of each of its steps.
    pub(super) fn own_variables(&self) -> Vec<Vec<u8>> {
        let own = self.launch.node_env.iter().map(|(name, value)| [name.as_slice(), b"=", value].concat());
        let fence = self.cgroup.map_or(self.mark.into(), |cgroup| format!("PEERQ_CGROUP={}", cgroup.name).into());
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

    /// Raises the hard limit while that is still allowed, and returns the soft and hard limits to set last of all.
    pub(super) fn allow_open_files(&self) -> nix::Result<(u64, u64)> {
        let wanted = self.launch.open_files.unwrap_or(self.inheritance.open_files);
        let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let raised = wanted > most && setrlimit(Resource::RLIMIT_NOFILE, wanted, wanted).is_ok();
        Ok(if raised { (wanted, wanted) } else { (wanted.min(most), most) })
    }
}

/// Reports the start as an exec would, by closing the pipe, and then waits for an exit status on stdin, or KILL.
fn hold_place() -> Result<Infallible, Outcome> {
    at(HOLDING);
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

fn at(stage: &CStr) {
    let _ = prctl::set_name(stage);
}

fn send(pipe: impl AsFd, report: &Report) {
    // A blocking pipe takes all of it, unless the supervisor is gone.
    let _ = nix::unistd::write(pipe, &codec::frame(report));
}

pub fn absolute(path: &Path) -> io::Result<&Path> {
    if path.is_absolute() { Ok(path) } else { Err(io::Error::other("the path is not absolute")) }
}

/// Says what the child `pid`, which has still not become the job, is stuck on.
pub fn explain_hang(pid: Pid, launch: &Launch) -> Outcome {
    let stage = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
    let is = |name: &CStr| stage.trim_ascii() == name.to_bytes();
    let mount = "check its mount";
    let (fault, what, remedy) = match &launch.output {
        _ if is(AT_USER) => (Fault::Job, format!("looking up user {}", launch.user.name), "check the user directory"),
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
    declined(fault, format!("{what} hung for {} s; {remedy}", HANG_LIMIT.as_secs()))
}
