//! Runs a site's health check again and again. The node takes jobs only while its latest run has passed.

use std::{
    io,
    path::Path,
    process::{ExitStatus, Stdio},
    time::Duration,
};

use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use peerq_api::text::printable;
use peerq_model::text::duration_text;
use peerq_placement::{Fitness, Input};
use peerq_supervisor::STANDARD_PATH;
use tokio::{
    io::AsyncReadExt,
    net::unix::pipe::Receiver,
    process::Child,
    task::spawn_local,
    time::{sleep, timeout},
};

use crate::{config::Config, core::Core, system::programs::site_program};

/// This much of the end of its output is searched for its last line.
const MAX_TAIL_BYTES: usize = 400;
/// How long the rest of its output is waited for, since a process that it left behind may keep the pipe open.
const OUTPUT_WAIT: Duration = Duration::from_millis(200);

/// One run, in a process group of its own.
struct Run {
    child: Child,
    output: Receiver,
    tail: Vec<u8>,
}

/// Call it before the node can take its first job.
pub fn start(core: Core, config: &Config) {
    let Some(program) = config.health_check.clone() else { return };
    let (interval, limit) = (config.health_interval, config.hook_timeout);
    core.send(Input::Fitness(Fitness::Unknown));
    spawn_local(async move {
        let mut has_failed = false;
        loop {
            let (failure, run) = match Run::start(&program, core.name()) {
                Ok(mut run) => (run.failure(limit).await, Some(run)),
                Err(error) => (Some(format!("could not start: {error}")), None),
            };
            let failure = failure.map(|failure| format!("the health check {} {failure}", program.display()));
            match (std::mem::replace(&mut has_failed, failure.is_some()), &failure) {
                (false, Some(failure)) => tracing::error!("{failure}; taking no jobs until it passes"),
                (true, None) => tracing::info!("the health check passes again"),
                _ => {}
            }
            core.send(Input::Fitness(failure.map_or(Fitness::Passing, Fitness::Failing)));
            // One that hangs on a dead mount outlives KILL, and must not be joined by another at each interval.
            if let Some(mut run) = run {
                drop(run.child.wait().await);
            }
            sleep(interval).await;
        }
    });
}

impl Run {
    fn start(program: &Path, node: &str) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        let output = Receiver::from_owned_fd(reader.into())?;
        let mut command = site_program(program, STANDARD_PATH);
        command
            .env("PEERQ_NODE", node)
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        Ok(Self { child: command.spawn()?, output, tail: Vec::new() })
    }

    /// The end of a sentence about the check, or `None` if it has passed.
    async fn failure(&mut self, limit: Duration) -> Option<String> {
        let failure = match timeout(limit, self.status()).await {
            Ok(Ok(status)) if status.success() => return None,
            Ok(Ok(status)) => format!("failed with {}", status.to_string().replacen(':', "", 1)),
            Ok(Err(error)) => format!("could not be waited for: {error}"),
            Err(_) => format!("did not finish in {}", duration_text(limit.as_secs())),
        };
        self.kill();
        drop(timeout(OUTPUT_WAIT, read_tail(&mut self.output, &mut self.tail)).await);
        let tail = String::from_utf8_lossy(&self.tail);
        let last_line = tail.lines().map(str::trim).rfind(|line| !line.is_empty());
        Some(last_line.map_or(failure.clone(), |line| format!("{failure}: {}", printable(line))))
    }

    async fn status(&mut self) -> io::Result<ExitStatus> {
        tokio::select! {
            status = self.child.wait() => status,
            () = read_tail(&mut self.output, &mut self.tail) => self.child.wait().await,
        }
    }

    /// Does nothing once the child has been reaped, since its number may then be another's.
    fn kill(&self) {
        if let Some(pid) = self.child.id() {
            let _already_gone = killpg(Pid::from_raw(pid as i32), Signal::SIGKILL);
        }
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        self.kill();
    }
}

async fn read_tail(output: &mut Receiver, tail: &mut Vec<u8>) {
    let mut chunk = [0; 4096];
    while let Ok(count @ 1..) = output.read(&mut chunk).await {
        tail.extend(&chunk[..count]);
        tail.drain(..tail.len().saturating_sub(MAX_TAIL_BYTES));
    }
}
