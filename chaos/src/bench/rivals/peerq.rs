use std::{process::Command, thread::sleep};

use anyhow::Result;

use super::{REST, Scheduler, take_file};
use crate::bench::{NODES, cluster::Cluster};

impl Scheduler for Cluster {
    /// On each node in turn.
    fn print_time(&self, count: usize) -> Result<String> {
        let id = self.ask(count % NODES, &["submit", "--time", "1m", "--output", "time", "--", "date", "+%s%N"])?;
        sleep(REST);
        self.ask(count % NODES, &["wait", &id])?;
        take_file(&self.work().join("time"))
    }

    fn run_array(&self, tasks: usize) -> Result<()> {
        let id =
            self.ask(0, &["submit", "--array", &format!("1-{tasks}"), "--output", "/dev/null", "--", "/bin/true"])?;
        self.ask(0, &["wait", &id]).map(drop)
    }

    fn submit_sleeper(&self, cores: usize, name: &str) -> Result<()> {
        let options = ["--cpus", &cores.to_string(), "--name", name, "--time", "10h", "--output", "/dev/null"];
        self.ask(0, &[&["submit"], &options[..], &["--", "sleep", "36000"]].concat()).map(drop)
    }

    fn srun(&self) -> Option<Command> {
        Some(self.linked("srun"))
    }

    fn list(&self) -> Result<(String, &'static str)> {
        Ok((self.ask(0, &["jobs"])?, " pending "))
    }

    fn processes(&self) -> Vec<u32> {
        (0..NODES).flat_map(|node| self.processes_of(node)).collect()
    }
}
