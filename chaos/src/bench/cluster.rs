//! Real nodes on loopback, for the length of a benchmark.

use std::{
    fs,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

const START_LIMIT: Duration = Duration::from_secs(30);

pub struct Cluster {
    binary: PathBuf,
    daemons: Vec<Child>,
    root: TempDir,
}

impl Cluster {
    pub fn start(binary: PathBuf, nodes: usize, slots: usize) -> Result<Self> {
        // Not /tmp, which is often in memory, where a sync costs nothing.
        let root = tempfile::Builder::new().prefix("peerq-bench-").tempdir_in("/var/tmp")?;
        let mut cluster = Self { binary: binary.canonicalize()?, daemons: Vec::new(), root };
        fs::create_dir(cluster.work())?;
        for node in 0..nodes {
            let mut up = cluster.command(node, &["up", "--listen", "127.0.0.1:0", "--cpus", &slots.to_string()]);
            if node > 0 {
                up.args(["--join", &cluster.ask(0, &["invite"])?]);
            }
            cluster.daemons.push(up.arg(format!("--name=n{node}")).stderr(Stdio::null()).spawn()?);
            (0..=node).try_for_each(|watcher| cluster.await_up(watcher, node + 1))?;
        }
        Ok(cluster)
    }

    pub fn work(&self) -> PathBuf {
        self.root.path().join("work")
    }

    pub fn ask(&self, node: usize, arguments: &[&str]) -> Result<String> {
        let output = self.command(node, arguments).output()?;
        ensure!(output.status.success(), "peerq {}: {}", arguments.join(" "), String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    /// One of the programs that `peerq links` makes.
    pub fn linked(&self, name: &str) -> Command {
        let mut command = self.command(0, &[]);
        command.arg0(name);
        command
    }

    /// The most memory that any daemon has had.
    pub fn peak_daemon_kib(&self) -> Result<u64> {
        let peak = |daemon: &Child| {
            let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).ok()?;
            status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?.parse().ok()
        };
        self.daemons.iter().filter_map(peak).max().context("no daemon's memory can be read")
    }

    pub fn command(&self, node: usize, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.args(arguments).env("PEERQ_DIR", self.root.path().join(format!("n{node}")));
        // Cargo sets this for what it runs, and it would make every job search those folders for its libraries.
        command.env_remove("LD_LIBRARY_PATH").current_dir(self.work()).stdin(Stdio::null());
        command
    }

    fn await_up(&self, watcher: usize, count: usize) -> Result<()> {
        let began = Instant::now();
        while self.ask(watcher, &["nodes", "--json"]).unwrap_or_default().matches(r#""state":"up""#).count() < count {
            ensure!(began.elapsed() < START_LIMIT, "the nodes did not come up");
            sleep(Duration::from_millis(20));
        }
        Ok(())
    }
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
