//! Real nodes on loopback, for the length of a benchmark.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use peerq_api::{
    Client, NodeState, NodeView, Request,
    request::{GetSettings, ListJobs, ListNodes},
};
use tempfile::TempDir;

use super::{output_of, plain_command, processes};

const PATIENCE: Duration = Duration::from_secs(120);
const CONFIG_NAME: &str = "config.toml";

pub struct Cluster {
    binary: PathBuf,
    slots: usize,
    daemons: Vec<Child>,
    root: TempDir,
}

impl Cluster {
    pub fn start(binary: PathBuf, nodes: usize, slots: usize) -> Result<Self> {
        Self::start_with(binary, nodes, slots, "")
    }

    /// `config` is the text of every node's config file.
    pub fn start_with(binary: PathBuf, nodes: usize, slots: usize, config: &str) -> Result<Self> {
        // Not /tmp, which is often in memory, where a sync costs nothing.
        let root = tempfile::Builder::new().prefix("peerq-bench-").tempdir_in("/var/tmp")?;
        let mut cluster = Self { binary: binary.canonicalize()?, slots, daemons: Vec::new(), root };
        fs::create_dir(cluster.work())?;
        fs::write(cluster.root.path().join(CONFIG_NAME), config)?;
        for node in 0..nodes {
            cluster.add()?;
            await_that("a node to serve", || cluster.request(node, &GetSettings).is_ok())?;
        }
        cluster.await_all_up()?;
        Ok(cluster)
    }

    pub fn await_all_up(&self) -> Result<()> {
        let count_up = |all: &[NodeView]| all.iter().filter(|it| it.state == NodeState::Up).count();
        let sees_all = |node| self.request(node, &ListNodes).is_ok_and(|all| count_up(&all) == self.daemons.len());
        (0..self.daemons.len()).try_for_each(|node| await_that("every node to be up", || sees_all(node)))
    }

    /// Starts one more daemon, without waiting for it.
    pub fn add(&mut self) -> Result<usize> {
        let node = self.daemons.len();
        let ticket = (node > 0).then(|| self.ask(0, &["invite"])).transpose()?;
        let mut arguments = vec!["--listen", "127.0.0.1:0"];
        arguments.extend(ticket.iter().flat_map(|ticket| ["--join", ticket]));
        self.daemons.push(self.spawn(node, &arguments)?);
        Ok(node)
    }

    /// As [`Self::ask`], without the cost of a process.
    pub fn request<R: Request>(&self, node: usize, request: &R) -> Result<R::Reply> {
        Ok(Client::send(&self.dir(node), request)?.receive_within(PATIENCE)?)
    }

    pub fn count_jobs(&self, node: usize, request: &ListJobs) -> Result<usize> {
        let mut count = 0;
        Client::send(&self.dir(node), request)?.receive_each(Some(PATIENCE), |jobs| count += jobs.len())?;
        Ok(count)
    }

    pub fn work(&self) -> PathBuf {
        self.root.path().join("work")
    }

    pub fn ask(&self, node: usize, arguments: &[&str]) -> Result<String> {
        let mut said = output_of(&mut self.command(node, arguments))?;
        said.truncate(said.trim_end().len());
        Ok(said)
    }

    /// One of the programs that `peerq links` makes.
    pub fn linked(&self, name: &str) -> Command {
        let mut command = self.command(0, &[]);
        command.arg0(name);
        command
    }

    /// The largest of the daemons' `VmRSS` (their memory now) or `VmHWM` (their peak).
    pub fn max_daemon_mib(&self, memory: processes::Memory) -> f64 {
        self.daemons.iter().map(|daemon| processes::mib(&[daemon.id()], memory)).fold(0.0, f64::max)
    }

    pub fn daemon(&self, node: usize) -> u32 {
        self.daemons[node].id()
    }

    /// Its daemon and its supervisor.
    pub fn processes_of(&self, node: usize) -> Vec<u32> {
        let name = self.binary.file_name().unwrap_or_default().to_string_lossy();
        processes::family(self.daemon(node), &[&name[..name.floor_char_boundary(15)]])
    }

    pub fn dir(&self, node: usize) -> PathBuf {
        self.root.path().join(format!("n{node}"))
    }

    /// Fails if any daemon has called another down, or frozen a job.
    pub fn check_calm(&self) -> Result<()> {
        for node in 0..self.daemons.len() {
            let log = fs::read_to_string(self.dir(node).with_extension("log"))?;
            let alarm = log.lines().find(|line| line.contains(" is down") || line.contains("froze a job"));
            ensure!(alarm.is_none(), "n{node} logged: {}", alarm.unwrap_or_default());
        }
        Ok(())
    }

    pub fn kill(&mut self, node: usize) -> Result<()> {
        Ok(self.daemons[node].kill().and_then(|()| self.daemons[node].wait()).map(drop)?)
    }

    /// Kills a node's daemon and starts another, without waiting for it.
    pub fn restart(&mut self, node: usize) -> Result<()> {
        self.kill(node)?;
        self.daemons[node] = self.spawn(node, &[])?;
        Ok(())
    }

    pub fn command(&self, node: usize, arguments: &[&str]) -> Command {
        let mut command = plain_command(&self.binary);
        command.args(arguments).env("PEERQ_DIR", self.dir(node)).current_dir(self.work());
        command
    }

    fn spawn(&self, node: usize, arguments: &[&str]) -> Result<Child> {
        let mut up = self.command(node, &["up", "--cpus", &self.slots.to_string(), &format!("--name=n{node}")]);
        up.arg("--config").arg(self.root.path().join(CONFIG_NAME));
        Ok(up.args(arguments).stderr(File::create(self.dir(node).with_extension("log"))?).spawn()?)
    }
}

pub fn await_that(what: &str, mut holds: impl FnMut() -> bool) -> Result<()> {
    let began = Instant::now();
    while !holds() {
        ensure!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        // Looking must not take much from what it times, nor add much to the time.
        sleep(Duration::from_millis(1).max(began.elapsed() / 20));
    }
    Ok(())
}

/// The supervisors go when their folders do.
impl Drop for Cluster {
    fn drop(&mut self) {
        for daemon in &mut self.daemons {
            drop(daemon.kill());
            drop(daemon.wait());
        }
    }
}
