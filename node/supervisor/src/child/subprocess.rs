//! The small children around a run: its prolog, its epilog, the removal of its scratch folder, and its notes.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::{fs::OpenOptionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    signal::Signal,
    stat::{Mode, umask},
};

use peerq_model::Error;

use super::{account::Account, program::STANDARD_PATH, scratch};
use crate::{
    error::describe,
    poller::{NOTHING, Poller, READ, Token, Watched},
    process::{ChildDefaults, detach_child, with_timeout},
    protocol::{Hook, MAX_CHUNK_BYTES, Micros, Status},
    sys::{self, Pid},
};

/// This much of the end of a subprocess's output goes into the reason for its failure.
const MAX_TAIL_BYTES: usize = 400;
/// Enough for millions of files. Past it the disk counts as hung, and the run's resources are released anyway.
const SCRATCH_LIMIT: Duration = Duration::from_secs(600);

/// A child whose failure is reported, with the last line of its output.
pub struct Subprocess {
    pub pid: Pid,
    pub until: Micros,
    name: String,
    limit: Duration,
    output: Watched,
    tail: Vec<u8>,
}

pub enum Work {
    /// With its kind: "prolog" or "epilog".
    Hook(&'static str, Hook),
    RemoveScratch(PathBuf),
}

impl Work {
    fn perform(&self, defaults: ChildDefaults) -> io::Result<()> {
        match self {
            Work::RemoveScratch(path) => scratch::remove(path),
            Work::Hook(_, Hook { path, env, .. }) => {
                umask(Mode::from_bits_truncate(0o022));
                setrlimit(Resource::RLIMIT_NOFILE, defaults.open_files, getrlimit(Resource::RLIMIT_NOFILE)?.1)?;
                Err(Command::new(path).env_clear().env("PATH", STANDARD_PATH).envs(env.iter().cloned()).exec())
            }
        }
    }
}

impl Subprocess {
    pub fn start(work: Work, poller: &Poller, token: Token, defaults: ChildDefaults) -> Result<Self, Error> {
        let (name, limit) = match &work {
            Work::Hook(kind, hook) => (format!("the {kind} {}", hook.path.display()), hook.timeout),
            Work::RemoveScratch(path) => (format!("removing the scratch folder {}", path.display()), SCRATCH_LIMIT),
        };
        let failed = |error| Error::failed(format!("{name} could not start: {}", describe(error)));
        let (reader, writer) = sys::pipe().map_err(failed)?;
        let output = poller.watch_pipe(reader, token, READ).map_err(failed)?;
        let pid = sys::fork(None, |_| {
            // A successor could not enforce its timeout.
            let _ = prctl::set_pdeathsig(Signal::SIGKILL);
            let result =
                detach_child(defaults, &[None, Some(&writer), Some(&writer)]).and_then(|()| work.perform(defaults));
            result.map_err(|error| write!(io::stderr(), "{}", describe(error))).map_or(1, |()| 0)
        });
        Ok(Self { pid: pid.map_err(failed)?, until: sys::from_now(limit), name, limit, output, tail: Vec::new() })
    }

    pub fn read_output(&mut self) {
        if let Ok(0) = sys::read_into(&self.output.file, &mut self.tail, MAX_CHUNK_BYTES) {
            let _ = self.output.want(NOTHING);
        }
        self.tail.drain(..self.tail.len().saturating_sub(MAX_TAIL_BYTES));
    }

    pub fn kill(&self) {
        // It may not have made its own group yet.
        sys::kill(self.pid, libc::SIGKILL);
        sys::kill(-self.pid, libc::SIGKILL);
    }

    /// `status` is `None` if its time is up.
    pub fn finish(mut self, status: Option<Status>) -> Result<(), Error> {
        let failure = match status {
            Some(Status::Code(0)) => return Ok(()),
            Some(status) => format!("{} failed with {status}", self.name),
            None => {
                self.kill();
                format!("{} did not finish in {:?}", self.name, self.limit)
            }
        };
        self.read_output();
        let tail = String::from_utf8_lossy(&self.tail);
        let last_line = tail.lines().map(str::trim).rfind(|line| !line.is_empty());
        Err(last_line.map_or_else(|| Error::failed(&failure), |line| Error::failed(line).within(&failure)))
    }
}

/// Appends `text` to a job's output file, as its user. A file that has gone is not made again.
pub fn append_note(defaults: ChildDefaults, account: &Account, path: &Path, text: &str) -> io::Result<Pid> {
    let append = || {
        account.assume()?;
        let mut file = File::options().append(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open(path)?;
        file.write_all(text.as_bytes())
    };
    sys::fork(None, |_| detach_child(defaults, &[]).and_then(|()| with_timeout(append)).map_or(1, |()| 0))
}

/// Removes a scratch folder whose run is gone. The child may outlive the supervisor.
pub fn discard_scratch(defaults: ChildDefaults, path: &Path) -> io::Result<Pid> {
    sys::fork(None, |_| detach_child(defaults, &[]).and_then(|()| scratch::remove(path)).map_or(1, |()| 0))
}
