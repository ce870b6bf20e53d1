//! GPUs and fences. NVML is a scripted stand-in; the device nodes, cgroups and processes are real.

mod config;
mod discovery;
mod doctor;
mod fence;
mod foreign;
mod health;
mod hooks;
mod idle;
mod inventory;
mod limits;
mod logins;
mod matching;
mod sharing;
#[path = "../../node/gpu/stand-in/stand_in.rs"]
pub mod stand_in;
mod suspending;
mod usage;

use std::path::PathBuf;

use serde_json::Value;

use self::stand_in::{FakeGpu, FakeProcess, Script, StandIn};
use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root, is_alive, skip, until, until_equal};

/// `GPU-0`, `GPU-1` and so on.
fn a100s(count: usize) -> Script {
    Script::with((0..count).map(|number| FakeGpu::a100(&format!("GPU-{number}"))))
}

fn without_driver(count: usize) -> Script {
    let mut script = a100s(count);
    script.driver = None;
    script
}

pub fn add_machine(cluster: &mut Cluster, name: &str, arguments: &[&str], machine: &StandIn) {
    let mut node = cluster.prepare(name, arguments);
    node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
    cluster.admit(node);
}

/// A cluster of one node, `a`. It comes last, so that it is dropped first.
fn one_node(arguments: &[&str], script: Script) -> (StandIn, Cluster) {
    let (machine, mut cluster) = (StandIn::new(script), Cluster::empty());
    add_machine(&mut cluster, "a", arguments, &machine);
    (machine, cluster)
}

/// As [`has_root`], for anything else that a test needs.
fn has(is_there: bool, what: &str) -> bool {
    if !is_there {
        skip(what);
    }
    is_there
}

fn can_fence(machine: &StandIn) -> bool {
    has_root() && has(machine.has_real_devices(), "a temporary folder that allows device nodes")
}

fn gpus(node: &Node) -> Vec<Value> {
    node.json(&["gpus"]).as_array().unwrap().clone()
}

fn gpu(node: &Node, uuid: &str) -> Value {
    gpus(node).into_iter().find(|gpu| gpu["uuid"] == uuid).unwrap_or_default()
}

/// One key of every GPU, with spaces between.
fn column(node: &Node, key: &str) -> String {
    let text = |gpu: &Value| gpu[key].as_str().map_or_else(|| gpu[key].to_string(), Into::into);
    gpus(node).iter().map(text).collect::<Vec<_>>().join(" ")
}

#[track_caller]
fn await_states(node: &Node, states: &str) {
    until_equal(|| column(node, "state"), states);
}

/// What a command prints, with the padding of its tables taken out.
fn screen(node: &Node, arguments: &[&str]) -> String {
    let lines =
        |text: String| text.lines().map(|it| it.split_whitespace().collect::<Vec<_>>().join(" ") + "\n").collect();
    lines(node.run(arguments).out)
}

#[track_caller]
fn assert_has(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in:\n{text}");
}

/// Runs a line of shell as a job, and returns what it printed.
#[track_caller]
fn output(node: &Node, options: &[&str], shell: &str) -> String {
    node.run(&[&["run"], options, &["--", "sh", "-c", shell]].concat()).ok().trim().into()
}

/// The UUIDs that a job with these options is given.
#[track_caller]
fn given(node: &Node, options: &[&str]) -> String {
    output(node, options, "echo $PEERQ_GPU_UUIDS")
}

/// A job that runs until it is cancelled.
struct Holder {
    id: String,
    pid: u32,
    uuids: String,
}

const HOLD: &str = "echo $$ $PEERQ_GPU_UUIDS >held-$PEERQ_JOB_ID; exec sleep 600";

#[track_caller]
fn hold(cluster: &Cluster, options: &[&str]) -> Holder {
    started(cluster, cluster[0].submit(options, HOLD))
}

#[track_caller]
fn started(cluster: &Cluster, id: String) -> Holder {
    let line = cluster.await_line(&format!("held-{id}"));
    let (pid, uuids) = line.split_once(' ').unwrap_or((&line, ""));
    Holder { pid: pid.parse().unwrap(), uuids: uuids.into(), id }
}

#[track_caller]
fn cancel(node: &Node, id: &str) -> Value {
    node.run(&["cancel", id]).ok();
    node.finished(id)
}

/// The reason is worked out from what the node has, so a job that has it is not merely slow to start.
#[track_caller]
fn await_reason(node: &Node, id: &str, part: &str) {
    let reason = || node.show(id)["reason"].as_str().map(String::from).unwrap_or_default();
    until_equal(|| Some(reason()).filter(|reason| !reason.contains(part)), None::<String>);
}

/// Shell that really opens each device, and prints `open` or `denied`. No driver stands behind them, so an open that
/// is let through ends in ENXIO.
fn try_devices(files: impl IntoIterator<Item = PathBuf>) -> String {
    let files: Vec<String> = files.into_iter().map(|file| file.display().to_string()).collect();
    let verdict = "s/.*No such device or address/open/; s/.*Operation not permitted/denied/";
    format!("echo $(LC_ALL=C cat {} 2>&1 | sed '{verdict}')", files.join(" "))
}
