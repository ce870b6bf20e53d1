//! Starting, killing and asking real nodes.

use std::{
    cell::RefCell,
    ffi::OsString,
    fs::{self, File, Permissions},
    ops::Index,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    sync::atomic::{AtomicU32, Ordering},
};

use nix::sys::signal::{SigHandler, Signal};
use serde_json::Value;
use tempfile::TempDir;

use super::{Outcome, eventually, is_alive, signal, until, until_equal};

pub const BINARY: &str = env!("CARGO_BIN_EXE_peerq");

pub struct Cluster {
    pub nodes: Vec<Node>,
    /// Where commands run, and so where jobs write. Anyone may write there.
    pub work: PathBuf,
    /// A loopback address of its own, so that no other test can take a port while its node is down.
    pub ip: String,
    pub root: TempDir,
}

pub struct Node {
    pub name: String,
    pub dir: PathBuf,
    /// What follows `peerq up`.
    pub arguments: Vec<String>,
    /// The daemon's extra variables.
    pub env: Vec<(OsString, OsString)>,
    /// A command that the daemon is started through, such as `unshare`.
    pub wrapper: Vec<String>,
    /// The binary of both its daemon and its clients.
    pub program: PathBuf,
    /// Runs the daemon, and the commands that ask it, as this user.
    pub uid: Option<u32>,
    work: PathBuf,
    daemon: RefCell<Option<Child>>,
}

impl Cluster {
    pub fn empty() -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(1);
        let (count, pid) = (COUNT.fetch_add(1, Ordering::Relaxed), std::process::id());
        let root = tempfile::Builder::new()
            .prefix("peerq-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir()
            .unwrap();
        let work = root.path().canonicalize().unwrap().join("work");
        fs::create_dir(&work).unwrap();
        fs::set_permissions(&work, Permissions::from_mode(0o1777)).unwrap();
        Self {
            nodes: Vec::new(),
            work,
            ip: format!("127.{}.{}.{}", 1 + pid % 250, pid / 250 % 250, 1 + count % 250),
            root,
        }
    }

    /// Nodes `a`, `b`, `c`... of four cores each, which all see each other as up.
    pub fn of(size: usize) -> Self {
        let mut cluster = Self::empty();
        for name in ('a'..='z').take(size) {
            cluster.add(&name.to_string(), &[]);
        }
        cluster
    }

    /// A node that is not started yet. It has four cores and 4G unless `arguments` say otherwise.
    pub fn prepare(&self, name: &str, arguments: &[&str]) -> Node {
        let listen = format!("{}:0", self.ip);
        let usual = [["--name", name], ["--listen", &listen], ["--cpus", "4"], ["--mem", "4G"]];
        let usual = usual.iter().filter(|[option, _]| !arguments.contains(option)).flatten();
        Node {
            name: name.into(),
            dir: self.work.with_file_name(name),
            arguments: usual.chain(arguments).map(|word| word.to_string()).collect(),
            // So that a machine's real GPUs stay out of the tests.
            env: vec![("PEERQ_NVML_LIBRARY".into(), self.work.join("no-such-library").into())],
            wrapper: Vec::new(),
            program: BINARY.into(),
            uid: None,
            work: self.work.clone(),
            daemon: RefCell::default(),
        }
    }

    pub fn add(&mut self, name: &str, arguments: &[&str]) {
        self.admit(self.prepare(name, arguments));
    }

    /// Starts a prepared node. The first founds the cluster, and the rest join it.
    pub fn admit(&mut self, mut node: Node) {
        if let Some(member) = self.nodes.iter().find(|member| member.is_running()) {
            node.arguments.extend(["--join".into(), member.ticket()]);
        }
        node.start();
        let name = node.name.clone();
        self.nodes.push(node);
        for member in self.nodes.iter().filter(|member| member.is_running()) {
            member.await_node(&name, "up");
        }
    }

    pub fn named(&self, name: &str) -> &Node {
        self.nodes.iter().rfind(|node| node.name == name).unwrap()
    }

    /// Waits until every ledger that the first running node knows of has this many voters.
    pub fn await_voters(&self, count: usize) {
        let node = self.nodes.iter().find(|node| node.is_running()).unwrap();
        until("full sets of keepers", || {
            let status = node.json(&["status"]);
            status["ledgers"]
                .as_array()
                .unwrap()
                .iter()
                .all(|ledger| ledger["voters"].as_array().unwrap().len() == count)
        });
    }

    /// Writes a file in the working folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.work.join(name), content).unwrap();
        self.work.join(name).display().to_string()
    }

    /// Writes each hook as a script, and returns the path of a config file that has them after `settings`.
    pub fn config_with(&self, settings: &str, hooks: &[(&str, &str)]) -> String {
        let mut config = settings.to_string();
        for (kind, shell) in hooks {
            let path = self.work.join(kind);
            let script = format!("#!/bin/sh\ncd {}\n{shell}\n", self.work.display());
            // Were this process to write it, another test's fork could hold it open, and it could not be executed.
            let write =
                Command::new("sh").args(["-c", "printf %s \"$1\" >$0; chmod +x $0"]).arg(&path).arg(script).status();
            assert!(write.unwrap().success());
            config += &format!("{kind} = {path:?}\n");
        }
        self.write("node.toml", config)
    }

    /// Empty if there is no such file.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.work.join(name)).unwrap_or_default()
    }

    /// Waits until the file has this many lines, and returns them.
    #[track_caller]
    pub fn await_lines(&self, name: &str, count: usize) -> Vec<String> {
        until(&format!("{count} lines in {name}"), || self.read(name).matches('\n').count() >= count);
        self.read(name).lines().map(Into::into).collect()
    }

    /// Waits for a job to write a whole line to this file, and returns the file's text.
    #[track_caller]
    pub fn await_line(&self, name: &str) -> String {
        eventually(&format!("a line in {name}"), || self.read(name).strip_suffix('\n').map(Into::into))
    }
}

impl Index<usize> for Cluster {
    type Output = Node;

    fn index(&self, index: usize) -> &Node {
        &self.nodes[index]
    }
}

impl Node {
    /// `peerq ARGUMENTS`, aimed at this node.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_as(self.uid, arguments)
    }

    pub fn command_as(&self, uid: Option<u32>, arguments: &[&str]) -> Command {
        let mut command = Command::new(self.binary_for(uid));
        command.args(arguments).env("PEERQ_DIR", &self.dir).current_dir(&self.work).stdin(Stdio::null());
        // SAFETY: `signal` is safe between fork and exec. Tests that are run in the background inherit an ignored INT.
        unsafe { command.pre_exec(|| Ok(nix::sys::signal::signal(Signal::SIGINT, SigHandler::SigDfl).map(drop)?)) };
        if let Some(uid) = uid {
            command.uid(uid).gid(uid).env("PATH", "/usr/bin:/bin");
        }
        command
    }

    #[track_caller]
    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    #[track_caller]
    pub fn run_as(&self, uid: u32, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command_as(Some(uid), arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.run(&[arguments, &["--json"]].concat()).ok()).unwrap()
    }

    #[track_caller]
    pub fn ticket(&self) -> String {
        self.run(&["invite"]).ok().trim().into()
    }

    /// Submits a line of shell, and returns the job's id.
    #[track_caller]
    pub fn submit(&self, options: &[&str], shell: &str) -> String {
        self.run(&[&["submit"], options, &["--", "sh", "-c", shell]].concat()).ok().trim().into()
    }

    #[track_caller]
    pub fn show(&self, id: &str) -> Value {
        let shown = self.run(&["show", id, "--json"]);
        let job: Value = serde_json::from_str(&shown.out).unwrap_or_else(|_| panic!("{shown:?}"));
        // Only the view of an ended job whose records are out of reach comes with a failure.
        let is_unfinished = ["pending", "running", "suspended"].iter().any(|state| job["state"] == *state);
        assert_eq!(shown.code, Some(i32::from(job["incomplete"].is_string() && !is_unfinished)), "{shown:?}");
        job
    }

    /// Waits for the job to end, however it does, and returns its view.
    #[track_caller]
    pub fn finished(&self, id: &str) -> Value {
        let waited = self.run(&["wait", id]);
        let job = self.show(id);
        assert_eq!(waited.code == Some(0), job["state"] == "completed", "{waited:?} {job}");
        job
    }

    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) -> Value {
        until_equal(|| self.show(id)["state"].clone(), state);
        self.show(id)
    }

    /// How this node sees another.
    pub fn view_of(&self, name: &str) -> Value {
        let nodes = self.json(&["nodes"]);
        nodes.as_array().unwrap().iter().find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_node(&self, name: &str, state: &str) {
        until_equal(|| self.view_of(name)["state"].clone(), state);
    }

    /// Gives the daemon and its jobs mounts of their own, which this line of shell sets up. It needs root.
    pub fn with_mounts(mut self, shell: &str) -> Self {
        self.wrapper =
            ["unshare", "--mount", "sh", "-c", &format!("{shell} && exec \"$0\" \"$@\"")].map(Into::into).into();
        self
    }

    /// `peerq up` with this node's arguments.
    pub fn up(&self) -> Command {
        let mut command = self.command(&["up"]);
        if let Some((program, rest)) = self.wrapper.split_first() {
            command = Command::new(program);
            command.args(rest).args([BINARY, "up"]).env("PEERQ_DIR", &self.dir).stdin(Stdio::null());
        }
        command.args(&self.arguments).envs(self.env.iter().cloned());
        command
    }

    /// Starts the daemon, or starts it again, and returns once it answers.
    #[track_caller]
    pub fn start(&self) {
        let log = File::options().create(true).append(true).open(self.dir.with_extension("log")).unwrap();
        let earlier = self.daemon.replace(Some(self.up().stdout(Stdio::null()).stderr(log).spawn().unwrap()));
        assert!(earlier.is_none_or(|mut earlier| earlier.try_wait().unwrap().is_some()), "it was still running");
        until("the node to answer", || {
            assert!(self.is_running(), "{} did not start: {}", self.name, self.log());
            self.run(&["status"]).code == Some(0)
        });
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.with_extension("log")).unwrap_or_default()
    }

    pub fn is_running(&self) -> bool {
        self.daemon.borrow_mut().as_mut().is_some_and(|daemon| daemon.try_wait().unwrap().is_none())
    }

    pub fn pid(&self) -> u32 {
        self.daemon.borrow().as_ref().unwrap().id()
    }

    pub fn supervisor_pid(&self) -> u32 {
        eventually("a supervisor", || self.json(&["status"])["supervisor_pid"].as_u64()) as u32
    }

    /// Kills the daemon alone. Its supervisor and jobs go on.
    pub fn kill(&self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill().unwrap();
            daemon.wait().unwrap();
        }
    }

    /// Kills the daemon, the supervisor and the jobs, as a crash of the machine would.
    pub fn crash(&self) {
        let supervisor = self.supervisor_pid();
        self.kill();
        signal(supervisor, Signal::SIGSTOP);
        let children = fs::read_to_string(format!("/proc/{supervisor}/task/{supervisor}/children")).unwrap();
        for job in children.split_whitespace().map(|pid| nix::unistd::Pid::from_raw(pid.parse().unwrap())) {
            let _already_gone =
                (nix::sys::signal::killpg(job, Signal::SIGKILL), nix::sys::signal::kill(job, Signal::SIGKILL));
        }
        signal(supervisor, Signal::SIGKILL);
        until("the supervisor to die", || !is_alive(supervisor));
    }

    /// Shuts the daemon down in good order.
    #[track_caller]
    pub fn stop(&self) {
        self.run(&["down"]).ok();
        until("the daemon to exit", || !self.is_running());
    }

    /// The build folder may be closed to other users.
    fn binary_for(&self, uid: Option<u32>) -> PathBuf {
        let reachable = self.work.with_file_name("peerq");
        if uid.is_some() && !reachable.exists() && fs::hard_link(BINARY, &reachable).is_err() {
            assert!(Command::new("cp").arg(BINARY).arg(&reachable).status().unwrap().success());
        }
        if uid.is_some() { reachable } else { self.program.clone() }
    }
}

/// A supervisor kills its jobs and removes its cgroups when its folder goes. One that was killed needs a successor.
impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let news: Vec<&str> = log.lines().filter(|line| !line.contains("not enforced")).collect();
            eprintln!("--- log of {}\n{}", self.name, news.join("\n"));
        }
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        for dir in entries
            .filter(|path| path.is_dir() && path.file_name().unwrap().to_string_lossy().starts_with("supervisor-"))
        {
            if peerq_supervisor::connect(&dir).is_err() {
                let successor = self
                    .command(&["supervise", dir.to_str().unwrap()])
                    .stdout(Stdio::null())
                    .stderr(Stdio::null())
                    .spawn();
                let Ok(mut successor) = successor else { continue };
                while peerq_supervisor::connect(&dir).is_err()
                    && successor.try_wait().is_ok_and(|status| status.is_none())
                {
                    std::thread::yield_now();
                }
                drop(fs::remove_dir_all(&dir));
                drop(successor.wait());
            }
        }
    }
}
