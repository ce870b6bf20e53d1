//! All that `top` shows.

use std::{
    env,
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    sync::{Arc, Mutex, PoisonError},
    thread,
};

use itertools::Itertools;
use peerq_api::{GpuView, JobView, NodeView, text::printable};
use peerq_model::{Error, JobState, Result};

use crate::client::{Daemon, is_own};

#[derive(Default)]
pub struct State {
    pub nodes: Vec<NodeView>,
    pub gpus: Vec<GpuView>,
    /// Those that run come first.
    pub jobs: Vec<JobView>,
    pub only_own: bool,
    /// A job's id, so that the cursor stays on it as the queue moves.
    selected: Option<u64>,
    pub output: Option<Tail>,
    /// Why the rest is out of date.
    pub error: Option<Error>,
}

impl State {
    pub fn refresh(&mut self, daemon: &Daemon) -> Result<()> {
        let cursor = self.cursor();
        (self.nodes, self.gpus, self.jobs) = (daemon.nodes()?, daemon.gpus()?, daemon.unfinished_jobs()?);
        self.jobs.retain(|job| !self.only_own || is_own(job));
        self.jobs.sort_by_key(|job| job.state == JobState::Pending);
        if !self.jobs.iter().any(|job| Some(job.id) == self.selected) {
            self.select(cursor);
        }
        Ok(())
    }

    pub fn cursor(&self) -> usize {
        self.jobs.iter().position(|job| Some(job.id) == self.selected).unwrap_or(0)
    }

    pub fn move_cursor(&mut self, rows: isize) {
        self.select(self.cursor().saturating_add_signed(rows));
    }

    pub fn toggle_output(&mut self) -> io::Result<()> {
        let shown = self.output.take().map(|tail| tail.job);
        self.output = self.selected.filter(|job| Some(*job) != shown).map(Tail::follow).transpose()?;
        Ok(())
    }

    fn select(&mut self, row: usize) {
        self.selected = self.jobs.get(row).or(self.jobs.last()).map(|job| job.id);
    }
}

const KEPT_BYTES: usize = 64 << 10;

/// The end of a job's output, as `peerq logs -f` brings it.
pub struct Tail {
    pub job: u64,
    reader: Child,
    bytes: Arc<Mutex<Vec<u8>>>,
}

impl Tail {
    pub fn follow(job: u64) -> io::Result<Self> {
        let ((mut pipe, writer), mut logs) = (io::pipe()?, Command::new(env::current_exe()?));
        logs.arg0("peerq").args(["logs", "--follow", &job.to_string()]);
        let reader = logs.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).spawn()?;
        let tail = Self { job, reader, bytes: Arc::default() };
        let (kept, mut chunk) = (tail.bytes.clone(), vec![0; KEPT_BYTES]);
        thread::Builder::new().spawn(move || {
            while let Ok(count @ 1..) = pipe.read(&mut chunk) {
                let mut kept = kept.lock().unwrap_or_else(PoisonError::into_inner);
                let surplus = (kept.len() + count).saturating_sub(KEPT_BYTES);
                kept.drain(..surplus);
                kept.extend(&chunk[..count]);
            }
        })?;
        Ok(tail)
    }

    /// Of a line that was redrawn, as a progress bar is, only its last state.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let text = String::from_utf8_lossy(&bytes);
        let last_state =
            |line: &str| line.rsplit('\r').find(|it| !it.is_empty()).unwrap_or_default().replace('\t', "    ");
        text.lines().tail(count).map(|line| printable(&last_state(line)).into()).collect()
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        drop(self.reader.kill().and_then(|()| self.reader.wait()));
    }
}
