//! The real code paths, against the stand-in library and fake system roots.

#[path = "../../stand-in/stand_in.rs"]
mod stand_in;

mod amd;
mod driver;
mod health;
mod inventory;
mod readings;
mod topology;

use std::fs;
use std::path::Path;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use peerq_gpu::{Fault, Gpu, Monitor, Snapshot, Sources};
use stand_in::{FakeGpu, Script, StandIn};

/// Only a test that is about to fail waits this long.
const DEADLINE: Duration = Duration::from_secs(60);

/// Says that the test is skipped. In CI that is a failure.
fn skip(need: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {need}, and CI skips nothing");
    let line = format!("skipped, as it needs {need}: {}\n", std::thread::current().name().unwrap_or_default());
    // Unlike `eprintln!`, this is not captured.
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

/// A monitor and the snapshots that it delivers.
struct Watcher {
    monitor: Monitor,
    snapshots: Receiver<Snapshot>,
}

impl Watcher {
    fn start(sources: Sources) -> Self {
        let (sender, snapshots) = mpsc::channel();
        Self { monitor: Monitor::start(sources, move |snapshot| drop(sender.send(snapshot))).unwrap(), snapshots }
    }

    /// A snapshot whose round began after this call.
    fn now(&self) -> Snapshot {
        let asked = Instant::now();
        self.monitor.refresh();
        self.until(|snapshot| snapshot.began >= asked)
    }

    /// The next snapshot that fits, without asking for any.
    #[track_caller]
    fn until(&self, fits: impl Fn(&Snapshot) -> bool) -> Snapshot {
        let began = Instant::now();
        loop {
            let snapshot = self.snapshots.recv_timeout(DEADLINE).expect("a snapshot");
            if fits(&snapshot) {
                return snapshot;
            }
            assert!(began.elapsed() < DEADLINE, "still {snapshot:#?}");
        }
    }
}

fn sources(machine: &StandIn) -> Sources {
    Sources { nvml_library: machine.library(), ..Sources::under(machine.root()) }
}

/// A machine whose monitor has finished a round, and so is listening for events.
fn watch(script: Script) -> (StandIn, Watcher) {
    let machine = StandIn::new(script);
    let watcher = Watcher::start(sources(&machine));
    watcher.now();
    (machine, watcher)
}

fn a100s(uuids: &[&str]) -> Script {
    Script::with(uuids.iter().map(|uuid| FakeGpu::a100(uuid)))
}

fn each<'a, T>(snapshot: &'a Snapshot, part: impl Fn(&'a Gpu) -> T) -> Vec<T> {
    snapshot.gpus.iter().map(part).collect()
}

fn uuids(snapshot: &Snapshot) -> Vec<&str> {
    each(snapshot, |gpu| gpu.uuid.as_str())
}

fn faults(snapshot: &Snapshot) -> Vec<String> {
    each(snapshot, |gpu| gpu.fault.as_ref().map_or("ok".into(), Fault::to_string))
}

fn write(root: impl AsRef<Path>, path: &str, text: &str) {
    let path = root.as_ref().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("{text}\n")).unwrap();
}
