//! The private one-node cluster that is started for a user on a machine that has no node.

use std::{
    env,
    fs::{self, DirBuilder, File},
    io,
    os::unix::{fs::DirBuilderExt, process::CommandExt},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use peerq_api::{ClientError, request::GetSettings};
use peerq_model::{Error, Result};

use super::daemon::{ANSWER_LIMIT, Daemon, unusable};
use crate::output::remark;

const START_PAUSE: Duration = Duration::from_millis(10);

impl Daemon {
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
