//! Which node a command talks to, and the private one that is started where there is none.

use std::{
    env,
    fmt::Display,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use nix::unistd::{geteuid, gethostname};
use peerq_api::{Client, ClientError, Request, SOCKET_NAME, STORE_NAME, request::GetSettings};
use peerq_model::{Error, Result};

use crate::output::remark;

pub const SYSTEM_DIR: &str = "/var/lib/peerq";

/// A node answers well within this, unless it is stopped or its disk hangs.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(20);
pub(super) const CLUSTER_ANSWER_LIMIT: Duration = Duration::from_secs(600);
/// How long a command that is under way waits for its node to restart.
const RESTART_LIMIT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const START_PAUSE: Duration = Duration::from_millis(10);

/// The node on this machine, which may not be running.
#[derive(Clone)]
pub struct Daemon {
    pub dir: PathBuf,
    is_private: bool,
}

impl Daemon {
    pub fn at(dir: PathBuf) -> Self {
        Self { dir, is_private: false }
    }

    /// `PEERQ_DIR`; else the user's own node, the machine's, or the user's private one, whichever has a store.
    pub fn find() -> Result<Self> {
        if let Some(dir) = named_dir() {
            return Ok(Self::at(dir));
        }
        let own = user_dir();
        let candidates = own.iter().map(|dir| dir.join("node")).chain([SYSTEM_DIR.into()]);
        let installed: Vec<PathBuf> = candidates.filter(|dir| dir.join(STORE_NAME).exists()).collect();
        let running = installed.iter().find(|dir| dir.join(SOCKET_NAME).exists());
        match running.or(installed.last()) {
            Some(dir) => Ok(Self::at(dir.clone())),
            None => Ok(Self { dir: own?.join("private"), is_private: true }),
        }
    }

    /// Where `peerq up` keeps its state.
    pub fn dir_for_up() -> Result<PathBuf> {
        match named_dir() {
            Some(dir) => Ok(dir),
            None if geteuid().is_root() => Ok(SYSTEM_DIR.into()),
            None => Ok(user_dir()?.join("node")),
        }
    }

    pub fn send<R: Request>(&self, request: &R) -> Result<Client<R>, ClientError> {
        Client::send(&self.dir, request).map_err(|error| match error {
            ClientError::NotRunning(_) if self.is_private => ClientError::NoNode,
            other => other,
        })
    }

    pub fn call<R: Request>(&self, request: &R) -> Result<R::Reply, ClientError> {
        self.send(request)?.receive_within(ANSWER_LIMIT)
    }

    /// For a request that the node passes to other nodes in turn, each under a time limit of its own.
    pub fn call_cluster<R: Request>(&self, request: &R) -> Result<R::Reply, ClientError> {
        self.send(request)?.receive_within(CLUSTER_ANSWER_LIMIT)
    }

    /// Repeats `attempt` across a restart of the node. A node that was never there is an error at once.
    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T, ClientError>) -> Result<T, ClientError> {
        let mut absent_since = None;
        loop {
            match attempt() {
                Err(ClientError::Interrupted) => absent_since = Some(Instant::now()),
                Err(error)
                    if error.is_transient() && absent_since.is_some_and(|since| since.elapsed() < RESTART_LIMIT) => {}
                result => return result,
            }
            sleep(RETRY_PAUSE);
        }
    }

    /// As [`Self::find`], but starts the private node if that is the one and it is not running.
    pub fn find_or_start() -> Result<Self> {
        let daemon = Self::find()?;
        if daemon.is_private && !daemon.is_running() && daemon.start_private()? {
            remark(
                "no node is installed here, so a private one-node cluster was started for you; `peerq down` ends it",
            );
        }
        Ok(daemon)
    }

    fn is_running(&self) -> bool {
        !matches!(self.send(&GetSettings), Err(ClientError::NoNode))
    }

    /// Returns false if another command has started it meanwhile.
    fn start_private(&self) -> Result<bool> {
        let (log_path, unusable) = (self.dir.join("log"), |error| unusable(&self.dir, error));
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir).map_err(unusable)?;
        let log = File::options().create(true).append(true).open(&log_path).map_err(unusable)?;
        let log_start = log.metadata().map_err(unusable)?.len() as usize;
        // A second node would wait for the folder, and take it over if the first stopped soon.
        let folder = File::open(&self.dir).map_err(unusable)?;
        if folder.lock().is_ok() && self.is_running() {
            return Ok(false);
        }
        let failed = |error: io::Error| Error::failed(error).within("cannot start a private node");
        let mut command = Command::new(env::current_exe().map_err(failed)?);
        command.arg0("peerq");
        command.args(["up", "--private", "--listen", "127.0.0.1:0"]).env("PEERQ_DIR", &self.dir).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // SAFETY: `setsid` is safe between fork and exec. It keeps the terminal's signals from the node.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
        let (mut node, began) = (command.spawn().map_err(failed)?, Instant::now());
        // Where folders cannot be locked, another command may have started one too. Whichever wins will do.
        while self.call(&GetSettings).is_err() {
            if (node.try_wait().map_err(failed)?.is_some() && !self.is_running()) || began.elapsed() > ANSWER_LIMIT {
                let log = fs::read(&log_path).unwrap_or_default();
                let written = String::from_utf8_lossy(log.get(log_start..).unwrap_or_default());
                return Err(Error::failed(format!("the private node did not start. Its log says:\n{written}")));
            }
            sleep(START_PAUSE);
        }
        Ok(true)
    }
}

fn named_dir() -> Option<PathBuf> {
    env::var_os("PEERQ_DIR").filter(|dir| !dir.is_empty()).map(Into::into)
}

fn unusable(dir: &Path, cause: impl Display) -> Error {
    Error::failed(format!("cannot keep a node's state in {}: {cause}", dir.display()))
        .remedy("set XDG_STATE_HOME to a folder that you may write")
}

/// One for each host, because machines often share a home folder.
fn user_dir() -> Result<PathBuf> {
    let host = gethostname().unwrap_or_default().to_string_lossy().replace('/', "_");
    let is_ours = |dir: &PathBuf| fs::metadata(dir).is_ok_and(|metadata| metadata.uid() == geteuid().as_raw());
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    if let Some(state) = state.or_else(|| env::home_dir().filter(is_ours).map(|home| home.join(".local/state"))) {
        return Ok(state.join("peerq").join(host));
    }
    // Someone else could have made this first, and would then be sent our environment.
    let dir = env::temp_dir().join(format!("peerq-{}", geteuid()));
    drop(DirBuilder::new().mode(0o700).create(&dir));
    match fs::symlink_metadata(&dir) {
        Ok(made) if made.is_dir() && made.uid() == geteuid().as_raw() && made.mode() & 0o077 == 0 => Ok(dir),
        _ => Err(unusable(&dir, "it is not a private folder of yours")),
    }
}
