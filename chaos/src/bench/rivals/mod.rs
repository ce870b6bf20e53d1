//! The same few deeds, in each scheduler's own commands.

mod hyperqueue;
mod peerq;
mod slurm;

use std::{
    fs,
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result};

pub use self::{hyperqueue::HyperQueue, slurm::start_slurm};

/// Between timed starts, so that each meets an idle cluster, and the next command takes no core from it.
const REST: Duration = Duration::from_millis(40);

pub trait Scheduler: Sync {
    /// Lets the calling thread run its commands.
    fn enter(&self) -> Result<()> {
        Ok(())
    }

    /// Runs `date +%s%N` through the queue, and returns what it printed. `count` is how often this was done before.
    fn print_time(&self, count: usize) -> Result<String>;

    /// Runs that many `/bin/true` with no output files, and fails unless all complete.
    fn run_array(&self, tasks: usize) -> Result<()>;

    /// Submits a job that sleeps for hours on that many cores.
    fn submit_sleeper(&self, cores: usize, name: &str) -> Result<()>;

    /// `None` if it has none.
    fn srun(&self) -> Option<Command> {
        None
    }

    /// The plain list of jobs, and how the line of a waiting one shows that.
    fn list(&self) -> Result<(String, &'static str)>;

    fn processes(&self) -> Vec<u32>;

    /// Milliseconds from before the submitting command is spawned until the job reads the clock.
    fn start_latency(&self, count: usize) -> Result<f64> {
        sleep(REST);
        let began = SystemTime::now().duration_since(UNIX_EPOCH)?;
        let started = Duration::from_nanos(self.print_time(count)?.trim().parse().context("the job wrote no time")?);
        Ok(started.saturating_sub(began).as_secs_f64() * 1e3)
    }
}

fn take_file(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("the job left no {}", path.display()))?;
    Ok(fs::remove_file(path).map(|()| text)?)
}
