//! NVIDIA's cuda-checkpoint, which moves a process's GPU memory into its host memory and back.

use std::{env, path::PathBuf, process::Stdio, time::Duration};

use peerq_model::{Error, Result};
use tokio::{process::Command, time::timeout};

use crate::config::is_executable;

pub const NAME: &str = "cuda-checkpoint";

/// How long a lock waits for the work that is queued on the GPU. It must be less than [`CALL_LIMIT`].
const LOCK_WAIT: Duration = Duration::from_secs(15);
const CALL_LIMIT: Duration = Duration::from_secs(20);
/// Far below what PCIe does, so that only a hang runs out of time.
const SLOWEST_COPY_MIB_PER_SECOND: u64 = 256;
const MAX_MESSAGE_CHARS: usize = 200;

pub struct CudaCheckpoint(PathBuf);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Running,
    Locked,
    Checkpointed,
}

impl CudaCheckpoint {
    /// Relative folders of `PATH` are passed over, since the tool runs with the daemon's rights.
    pub fn find() -> Option<Self> {
        let folders = env::var_os("PATH")?;
        let mut files = env::split_paths(&folders).filter(|dir| dir.is_absolute()).map(|dir| dir.join(NAME));
        files.find(|file| is_executable(file)).map(Self)
    }

    pub async fn state(&self, pid: u32) -> Result<State> {
        match self.call(&["--get-state"], pid, 0).await?.as_str() {
            "running" => Ok(State::Running),
            "locked" => Ok(State::Locked),
            "checkpointed" => Ok(State::Checkpointed),
            other => Err(Error::failed(format!("{NAME} reports the unknown state {other:?} for process {pid}"))),
        }
    }

    pub async fn lock(&self, pid: u32) -> Result<()> {
        self.call(&["--action", "lock", "--timeout", &LOCK_WAIT.as_millis().to_string()], pid, 0).await.map(drop)
    }

    /// `action` is `checkpoint`, `restore` or `unlock`.
    pub async fn act(&self, action: &str, pid: u32, copied_mib: u64) -> Result<()> {
        self.call(&["--action", action], pid, copied_mib).await.map(drop)
    }

    /// Returns what it printed.
    async fn call(&self, arguments: &[&str], pid: u32, copied_mib: u64) -> Result<String> {
        let limit = CALL_LIMIT + Duration::from_secs(copied_mib / SLOWEST_COPY_MIB_PER_SECOND);
        let mut command = Command::new(&self.0);
        command.args(arguments).args(["--pid", &pid.to_string()]).stdin(Stdio::null()).kill_on_drop(true);
        let call = format!("`{NAME} {}`", arguments[..arguments.len().min(2)].join(" "));
        match timeout(limit, command.output()).await {
            Ok(Ok(output)) if output.status.success() => Ok(one_line(&output.stdout)),
            Ok(Ok(output)) => {
                let message = one_line(&[output.stderr, output.stdout].join(&b' '));
                let cause = if message.is_empty() { output.status.to_string() } else { message };
                Err(Error::failed(format!("{call} failed: {cause}")))
            }
            Ok(Err(error)) => Err(Error::failed(format!("{call} cannot be run: {error}"))),
            Err(_) => Err(Error::failed(format!("{call} did not end within {} s", limit.as_secs()))),
        }
    }
}

fn one_line(output: &[u8]) -> String {
    let line = String::from_utf8_lossy(output).split_whitespace().collect::<Vec<_>>().join(" ");
    line.chars().take(MAX_MESSAGE_CHARS).collect()
}
