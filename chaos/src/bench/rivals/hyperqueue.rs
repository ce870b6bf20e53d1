use std::{
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{REST, Scheduler, take_file};
use crate::bench::{NODES, SLOTS, output_of, plain_command};

const START_LIMIT: Duration = Duration::from_secs(30);
const NO_OUTPUT: [&str; 2] = ["--stdout=none", "--stderr=none"];

/// A server with a journal, and its workers.
pub struct HyperQueue {
    binary: PathBuf,
    daemons: Vec<Child>,
    folder: TempDir,
}

impl HyperQueue {
    pub fn start(binary: &Path) -> Result<Self> {
        let binary = binary.canonicalize().with_context(|| format!("there is no {}", binary.display()))?;
        let folder = tempfile::Builder::new().prefix("peerq-bench-").tempdir_in("/var/tmp")?;
        let mut hq = Self { binary, daemons: Vec::new(), folder };
        hq.start_daemon(&["server", "start", "--host", "127.0.0.1", "--journal", "journal"], 0)?;
        let worker = ["worker", "start", "--cpus", &SLOTS.to_string(), "--detect-resources=none"];
        (1..=NODES).try_for_each(|workers| hq.start_daemon(&worker, workers))?;
        Ok(hq)
    }

    fn start_daemon(&mut self, arguments: &[&str], workers: usize) -> Result<()> {
        self.daemons.push(self.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?);
        let began = Instant::now();
        while !self.ask(&["worker", "list"]).is_ok_and(|list| list.matches("RUNNING").count() == workers) {
            ensure!(began.elapsed() < START_LIMIT, "`hq {}` did not come up", arguments.join(" "));
            sleep(REST);
        }
        Ok(())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = plain_command(&self.binary);
        command.args(arguments).env("HQ_SERVER_DIR", self.folder.path().join("hq")).current_dir(self.folder.path());
        command
    }

    fn ask(&self, arguments: &[&str]) -> Result<String> {
        output_of(&mut self.command(arguments))
    }
}

impl Scheduler for HyperQueue {
    fn print_time(&self, _: usize) -> Result<String> {
        self.ask(&["submit", "--stdout=time", "--stderr=none", "--", "date", "+%s%N"])?;
        sleep(REST);
        self.ask(&["job", "wait", "last"])?;
        take_file(&self.folder.path().join("time"))
    }

    fn run_array(&self, tasks: usize) -> Result<()> {
        let array = format!("--array=1-{tasks}");
        self.ask(&[&["submit", "--wait", &array], &NO_OUTPUT[..], &["--", "/bin/true"]].concat()).map(drop)
    }

    fn submit_sleeper(&self, cores: usize, name: &str) -> Result<()> {
        let options = ["submit", "--cpus", &cores.to_string(), "--name", name, "--time-limit=10h"];
        self.ask(&[&options[..], &NO_OUTPUT, &["--", "sleep", "36000"]].concat()).map(drop)
    }

    fn list(&self) -> Result<(String, &'static str)> {
        Ok((self.ask(&["job", "list"])?, " WAITING "))
    }

    fn processes(&self) -> Vec<u32> {
        self.daemons.iter().map(Child::id).collect()
    }
}

/// A worker that is stopped in order ends its tasks.
impl Drop for HyperQueue {
    fn drop(&mut self) {
        drop(self.ask(&["job", "cancel", "all"]));
        drop(self.ask(&["server", "stop"]));
        sleep(Duration::from_secs(1));
        for daemon in &mut self.daemons {
            drop(daemon.kill());
            drop(daemon.wait());
        }
    }
}
