//! A supervisor in a temporary folder, and the daemon's end of its control connection.

use std::{
    fs,
    io::Write,
    os::unix::{fs::PermissionsExt, net::UnixStream},
    path::{Path, PathBuf},
    process::{Child, Command as Process},
    thread,
    time::{Duration, Instant},
};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, kill},
    unistd::{self, Pid, geteuid},
};
use peerq_gossip::codec;
use peerq_supervisor::protocol::*;
use tempfile::TempDir;

pub const GRACE: Duration = Duration::from_secs(10);
pub const BINARY: &str = env!("CARGO_BIN_EXE_supervisor-under-test");
pub const NOBODY: u32 = 65534;
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Tells whether a test must be skipped for want of `what`. In CI that is a failure.
pub fn lacks(present: bool, what: &str) -> bool {
    if !present {
        assert!(std::env::var_os("CI").is_none(), "this test needs {what}");
        // Unlike `eprintln!`, this is not captured.
        let _ = writeln!(std::io::stderr(), "skipping {}: it needs {what}", thread::current().name().unwrap());
    }
    !present
}

pub fn lacks_root() -> bool {
    lacks(geteuid().is_root(), "root")
}

/// Gives this thread, and what it starts, mounts of their own. Tells whether the test must be skipped.
pub fn lacks_private_mounts() -> bool {
    let private = || mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>);
    lacks(unshare(CloneFlags::CLONE_NEWNS).and_then(|()| private()).is_ok(), "root and mount namespaces")
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(10));
    }
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn bytes(path: impl AsRef<Path>) -> ByteBuf {
    ByteBuf::from(path.as_ref().as_os_str().as_encoded_bytes())
}

pub fn user(uid: u32) -> User {
    User { name: unistd::User::from_uid(uid.into()).unwrap().map(|user| user.name).unwrap_or_default(), uid }
}

pub fn exited(code: i32) -> Outcome {
    Outcome::Exited { status: Status::Code(code), cause: None }
}

pub fn stopped(signal: i32, cause: Cause) -> Outcome {
    Outcome::Exited { status: Status::Signal(signal), cause: Some(cause) }
}

pub fn in_millis(millis: u64) -> Option<Micros> {
    Some(peerq_supervisor::now() + millis * 1000)
}

pub fn cgroup_of(handle: &Handle) -> &Path {
    let Tracking::Cgroup(paths) = &handle.tracking else { panic!("the run has no cgroup") };
    &paths.freezer
}

pub struct Node {
    pub dir: PathBuf,
    /// Open to every user.
    pub work: PathBuf,
    pub hello: Hello,
    pub process: Child,
    pub control: Option<UnixStream>,
    uid: u32,
    /// Events that came while another was awaited.
    seen: Vec<Event>,
    last_run: RunId,
    root: TempDir,
}

impl Node {
    pub fn start() -> Self {
        Self::start_as(geteuid().as_raw())
    }

    pub fn start_as(uid: u32) -> Self {
        Self::start_with(uid, |dir| serve(dir, uid))
    }

    pub fn start_with(uid: u32, spawn: impl FnOnce(&Path) -> Child) -> Self {
        let root = TempDir::new().unwrap();
        // The state folder is closed to other users, and its path is too long for a socket address.
        let (work, state) = (root.path().join("work"), root.path().join("state-".repeat(20)));
        for (path, mode) in [(root.path(), 0o755), (&work, 0o777), (&state, 0o700)] {
            fs::create_dir_all(path).unwrap();
            fs::set_permissions(path, fs::Permissions::from_mode(mode)).unwrap();
        }
        std::os::unix::fs::chown(&state, Some(uid), None).unwrap();
        let dir = state.join("supervisor");
        let process = spawn(&dir);
        let (control, hello) = greet(&dir);
        Self { dir, work, hello, process, control: Some(control), uid, seen: Vec::new(), last_run: 0, root }
    }

    pub fn reconnect(&mut self) {
        let (control, hello) = greet(&self.dir);
        (self.control, self.hello, self.seen) = (Some(control), hello, Vec::new());
    }

    pub fn crash(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    pub fn replace(&mut self) {
        self.process = serve(&self.dir, self.uid);
        self.reconnect();
    }

    pub fn await_exit(&mut self) {
        eventually("the supervisor exits", || self.process.try_wait().unwrap().is_some());
        assert!(self.process.wait().unwrap().success());
    }

    pub fn open(&self, open: &Open) -> UnixStream {
        open_at(&self.dir, open).unwrap()
    }

    /// A launch of a script, with its output in a file.
    pub fn job(&mut self, script: &str) -> Launch {
        self.last_run += 1;
        Launch {
            run: self.last_run,
            user: user(self.uid),
            workdir: bytes(&self.work),
            script: Some(ByteBuf::from(script)),
            env: vec![(bytes("PATH"), bytes("/usr/bin:/bin")), (bytes("HELPER"), bytes(BINARY))],
            output: Some(Output { path: bytes(self.output_path(self.last_run)), ..Output::default() }),
            grace: GRACE,
            ..Launch::default()
        }
    }

    pub fn command(&mut self, argv: &[&str]) -> Launch {
        Launch { script: None, argv: argv.iter().map(bytes).collect(), ..self.job("") }
    }

    pub fn send(&mut self, command: Command) {
        codec::write_frame(self.control.as_mut().unwrap(), &command).unwrap();
    }

    pub fn launch(&mut self, launch: Launch) -> RunId {
        let run = launch.run;
        self.send(Command::Launch(Box::new(launch)));
        run
    }

    /// Launches, and waits for the start.
    pub fn begin(&mut self, launch: Launch) -> (RunId, Handle) {
        let id = self.launch(launch);
        let handle = self.expect(|event| match event {
            Event::Started { run, handle } if *run == id => Some(handle.clone()),
            Event::Ended { run, ending } if *run == id => panic!("run {id} did not start: {ending:?}"),
            _ => None,
        });
        (id, handle)
    }

    /// Launches, waits for the end, forgets, and returns the ending and the output.
    pub fn finish(&mut self, launch: Launch) -> (Ending, String) {
        let run = self.launch(launch);
        let ending = self.ending(run);
        self.send(Command::Forget { run });
        (ending, self.output(run))
    }

    /// The output of a job that must succeed.
    #[track_caller]
    pub fn output_of(&mut self, launch: Launch) -> String {
        let (ending, output) = self.finish(launch);
        assert_eq!(ending.outcome, exited(0), "{output}");
        output
    }

    pub fn ending(&mut self, id: RunId) -> Ending {
        self.expect(|event| match event {
            Event::Ended { run, ending } if *run == id => Some(ending.clone()),
            _ => None,
        })
    }

    pub fn released(&mut self, id: RunId) -> Option<String> {
        self.expect(|event| match event {
            Event::Released { run, trouble, epilog_failure } if *run == id => {
                Some(epilog_failure.clone().or(trouble.clone()))
            }
            _ => None,
        })
    }

    pub fn weigh(&mut self, id: RunId) -> u64 {
        self.send(Command::MeasureMemory { run: id });
        self.expect(|event| match event {
            Event::MemoryMeasured { run, held_bytes } if *run == id => Some(*held_bytes),
            _ => None,
        })
    }

    pub fn await_event(&mut self, wanted: Event) {
        self.expect(|event| (*event == wanted).then_some(()));
    }

    pub fn has_ended(&self, id: RunId) -> bool {
        self.seen.iter().any(|event| matches!(event, Event::Ended { run, .. } if *run == id))
    }

    fn expect<T>(&mut self, pick: impl Fn(&Event) -> Option<T>) -> T {
        loop {
            if let Some((index, found)) = self.seen.iter().enumerate().find_map(|(i, event)| Some((i, pick(event)?))) {
                self.seen.remove(index);
                return found;
            }
            match codec::read_frame(self.control.as_mut().unwrap(), MAX_CONTROL_FRAME_BYTES) {
                Ok(event) => self.seen.push(event),
                Err(error) => {
                    panic!("{error}, after {:?}; log: {:?}", self.seen, fs::read_to_string(self.dir.join("log")))
                }
            }
        }
    }

    pub fn output_path(&self, run: RunId) -> PathBuf {
        self.work.join(format!("{run}.out"))
    }

    pub fn output(&self, run: RunId) -> String {
        fs::read_to_string(self.output_path(run)).unwrap_or_default()
    }

    /// Waits for a run's first line of output.
    pub fn first_line(&self, run: RunId) -> String {
        eventually("the job writes a line", || self.output(run).contains('\n'));
        self.output(run).lines().next().unwrap().into()
    }

    pub fn write_program(&self, name: &str, body: &str) -> PathBuf {
        // Were this process to write it, another test's fork could hold it open and make it unrunnable.
        let path = self.work.join(name);
        let writer =
            Process::new("sh").args(["-c", r#"printf %s "$1" >"$0"; chmod 755 "$0""#]).arg(&path).arg(body).status();
        assert!(writer.unwrap().success());
        path
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Ok(None) = self.process.try_wait() {
            let _ = kill(Pid::from_raw(self.process.id() as i32), Signal::SIGCONT);
        }
        let _ = fs::remove_dir_all(&self.dir);
        let _ = self.process.wait();
        let _ = fs::remove_dir_all(self.root.path());
    }
}

pub fn serve(dir: &Path, uid: u32) -> Child {
    let other = (uid != geteuid().as_raw()).then(|| uid.to_string());
    Process::new(BINARY).arg("serve").arg(dir).args(other).spawn().unwrap()
}

fn open_at(dir: &Path, open: &Open) -> std::io::Result<UnixStream> {
    let mut stream = peerq_supervisor::connect(dir)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    codec::write_frame(&mut stream, open)?;
    Ok(stream)
}

fn greet(dir: &Path) -> (UnixStream, Hello) {
    let mut stream = None;
    eventually("the supervisor listens", || {
        stream = open_at(dir, &Open::Control).ok();
        stream.is_some()
    });
    let mut stream = stream.unwrap();
    let Event::Hello(hello) = codec::read_frame(&mut stream, MAX_CONTROL_FRAME_BYTES).unwrap() else {
        panic!("no Hello")
    };
    (stream, hello)
}

/// A script with a child that has left its session and lost its parent. Its first line of output is that child's pid.
pub const DETACHING: &str = "(setsid sh -c 'echo $$; : >detached; exec sleep 600' &)
    until [ -e detached ]; do sleep 0.01; done; rm detached\n";

/// A script whose detached child adds to the file `ticks` for as long as it runs.
pub const TICKING: &str = "(setsid sh -c 'while :; do echo >>ticks; sleep 0.01; done' &); exec sleep 600";

impl Node {
    pub fn ticks(&self) -> u64 {
        fs::metadata(self.work.join("ticks")).map_or(0, |file| file.len())
    }

    pub fn await_ticking(&self) {
        let before = self.ticks();
        eventually("the job ticks", || self.ticks() > before + 1);
    }

    /// Returns the count at which the ticks have stopped.
    pub fn await_stillness(&self) -> u64 {
        eventually("the job is still", || {
            let before = self.ticks();
            thread::sleep(Duration::from_millis(400));
            self.ticks() == before
        });
        self.ticks()
    }
}
