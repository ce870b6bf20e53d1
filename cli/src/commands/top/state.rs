//! All that `top` shows.

use std::io;

use peerq_api::{GpuView, JobView, NodeView};
use peerq_model::{Error, JobState, Result};

use super::tail::Tail;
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
        (self.nodes, self.gpus, self.jobs) = (daemon.nodes()?, daemon.gpus()?, daemon.jobs(false)?);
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
