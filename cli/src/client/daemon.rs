//! Which node a command talks to, and the private one that is started where there is none.

use std::{
    env,
    fs::{self, DirBuilder, File},
    os::unix::{
        fs::{DirBuilderExt, MetadataExt},
        process::CommandExt,
    },
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::unistd::{geteuid, gethostname};
use peerq_api::{Client, ClientError, Reply, Request};
use peerq_node::STORE_NAME;

use crate::console::remark;

pub const SYSTEM_DIR: &str = "/var/lib/peerq";

/// A node answers well within this, unless it is stopped or its disk hangs.
pub const ANSWER_LIMIT: Duration = Duration::from_secs(20);
const GATHER_LIMIT: Duration = Duration::from_secs(600);
/// How long a command that is under way waits for its node to restart.
const RESTART_LIMIT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const START_PAUSE: Duration = Duration::from_millis(10);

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
            return Ok(Self { dir, is_private: false });
        }
        let own = user_dir();
        let candidates = own.iter().map(|dir| dir.join("node")).chain([SYSTEM_DIR.into()]);
        let installed: Vec<PathBuf> = candidates.filter(|dir| dir.join(STORE_NAME).exists()).collect();
        let running = installed.iter().find(|dir| dir.join(peerq_api::SOCKET_NAME).exists());
        match running.or(installed.last()) {
            Some(dir) => Ok(Self { dir: dir.clone(), is_private: false }),
            None => Ok(Self { dir: own?.join("private"), is_private: true }),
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

    /// Where `peerq up` keeps its state.
    pub fn for_up() -> Result<PathBuf> {
        match named_dir() {
            Some(dir) => Ok(dir),
            None if geteuid().is_root() => Ok(SYSTEM_DIR.into()),
            None => Ok(user_dir()?.join("node")),
        }
    }

    pub fn send(&self, request: &Request) -> Result<Client, ClientError> {
        Client::send(&self.dir, request).map_err(|error| match error {
            ClientError::NotRunning(_) if self.is_private => ClientError::NoNode,
            other => other,
        })
    }

    pub fn ask(&self, request: &Request) -> Result<Reply, ClientError> {
        self.send(request)?.receive_within(ANSWER_LIMIT)
    }

    /// For a request that the node puts to other nodes in turn, each under a time limit of its own.
    pub fn ask_everyone(&self, request: &Request) -> Result<Reply, ClientError> {
        self.send(request)?.receive_within(GATHER_LIMIT)
    }

    /// Repeats `attempt` across a restart of the node. A node that was never there is an error at once.
    pub fn persist<T>(&self, mut attempt: impl FnMut() -> Result<T, ClientError>) -> Result<T, ClientError> {
        let mut absent_since = None;
        loop {
            match attempt() {
                Err(ClientError::Interrupted) => absent_since = Some(Instant::now()),
                Err(error)
                    if error.is_passing() && absent_since.is_some_and(|since| since.elapsed() < RESTART_LIMIT) => {}
                result => return result,
            }
            sleep(RETRY_PAUSE);
        }
    }

    fn is_running(&self) -> bool {
        !matches!(Client::send(&self.dir, &Request::Settings), Err(ClientError::NotRunning(_)))
    }

    /// Returns false if another command has started it meanwhile.
    fn start_private(&self) -> Result<bool> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir).with_context(|| cannot_use(&self.dir))?;
        let log_path = self.dir.join("log");
        let log = File::options().create(true).append(true).open(&log_path).with_context(|| cannot_use(&self.dir))?;
        // A second node would wait for the folder, and take it over if the first stopped soon.
        let turn = File::open(&self.dir).with_context(|| cannot_use(&self.dir))?;
        if turn.lock().is_ok() && self.is_running() {
            return Ok(false);
        }
        let mut command = Command::new(env::current_exe()?);
        command.arg0("peerq");
        command.args(["up", "--private", "--listen", "127.0.0.1:0"]).env("PEERQ_DIR", &self.dir).current_dir("/");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log);
        // SAFETY: `setsid` is safe between fork and exec. It keeps the terminal's signals from the node.
        unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
        let mut node = command.spawn().context("cannot start a private node")?;
        let began = Instant::now();
        // Where folders cannot be locked, another command may have started one too. Whichever wins will do.
        while self.ask(&Request::Settings).is_err() {
            if (node.try_wait()?.is_some() && !self.is_running()) || began.elapsed() > ANSWER_LIMIT {
                let log = fs::read_to_string(&log_path).unwrap_or_default();
                bail!("the private node did not start: {}", log.rsplit("peerq: ").next().unwrap_or_default());
            }
            sleep(START_PAUSE);
        }
        Ok(true)
    }
}

/// For a reply that does not go with its request.
pub fn unexpected<T>() -> Result<T> {
    bail!("the node gave an answer that does not fit the request\ntry: the `peerq` of the node's own release")
}

fn named_dir() -> Option<PathBuf> {
    env::var_os("PEERQ_DIR").filter(|dir| !dir.is_empty()).map(Into::into)
}

fn cannot_use(dir: &Path) -> String {
    format!("cannot keep a node's state in {}; set XDG_STATE_HOME to a folder that you may write", dir.display())
}

/// One for each host, because machines often share a home folder.
fn user_dir() -> Result<PathBuf> {
    let host = gethostname().unwrap_or_default().to_string_lossy().replace('/', "_");
    let is_ours = |dir: &PathBuf| fs::metadata(dir).is_ok_and(|metadata| metadata.uid() == geteuid().as_raw());
    let state = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    if let Some(state) = state.or_else(|| env::home_dir().filter(is_ours).map(|daemon| daemon.join(".local/state"))) {
        return Ok(state.join("peerq").join(host));
    }
    // Someone else could have made this first, and would then be sent our environment.
    let dir = env::temp_dir().join(format!("peerq-{}", geteuid()));
    drop(DirBuilder::new().mode(0o700).create(&dir));
    match fs::symlink_metadata(&dir) {
        Ok(made) if made.is_dir() && made.uid() == geteuid().as_raw() && made.mode() & 0o077 == 0 => Ok(dir),
        _ => bail!(cannot_use(&dir)),
    }
}
