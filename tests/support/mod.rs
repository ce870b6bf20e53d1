//! Real clusters on loopback, driven only through the command line.

mod cluster;
mod disk;
pub mod keys;
pub mod network;
pub mod noise;
mod outcome;
pub mod records;
mod terminal;

use std::{
    fmt::Debug,
    thread::sleep,
    time::{Duration, Instant},
};

pub use cluster::{BINARY, Cluster, Node};
use nix::{sys::signal::Signal, unistd::Pid};
pub use outcome::Outcome;
pub use terminal::Terminal;

/// Tests wait for a condition and never for a time. This only ends one that would hang.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub const NOBODY: u32 = 65534;

/// Shell that goes on until the test writes the file `go`.
pub const AWAIT_GO: &str = "until [ -e go ]; do sleep 0.1; done";

/// Looks until `look` gives a value.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let (began, mut pause) = (Instant::now(), Duration::from_millis(5));
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) {
    eventually(what, || holds().then_some(()));
}

/// As [`until`], and shows the last value if it never matches.
#[track_caller]
pub fn until_equal<T: PartialEq<E> + Debug, E: Debug>(mut look: impl FnMut() -> T, expected: E) {
    let began = Instant::now();
    let last =
        eventually("a value", || Some(look()).filter(|value| *value == expected || began.elapsed() > PATIENCE / 2));
    assert_eq!(last, expected);
}

/// Says that this test is skipped, and why. In CI nothing may be.
pub fn skip(need: &str) {
    assert!(std::env::var_os("CI").is_none(), "this test needs {need}, and CI skips nothing");
    let line = format!("skipped, as it needs {need}: {}\n", std::thread::current().name().unwrap_or_default());
    // Past the test harness, which hides what a passing test prints.
    std::io::Write::write_all(&mut std::io::stderr(), line.as_bytes()).unwrap();
}

/// Returns false, and says so, where the test must be skipped.
pub fn has_root() -> bool {
    let is_root = nix::unistd::geteuid().is_root();
    if !is_root {
        skip("root");
    }
    is_root
}

pub fn signal(pid: u32, signal: Signal) {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// A zombie does not count.
pub fn is_alive(pid: u32) -> bool {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(") ").next().is_some_and(|rest| !rest.is_empty() && !rest.starts_with('Z'))
}
