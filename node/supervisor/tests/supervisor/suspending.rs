//! Suspending and resuming. The `check_` functions also run without cgroups, in `unprivileged`.

use std::{thread, time::Duration};

use peerq_supervisor::protocol::*;

use crate::harness::*;

pub fn suspend(node: &mut Node, run: RunId) {
    node.send(Command::Suspend { run });
    node.await_event(Event::Suspended { run });
}

pub fn resume(node: &mut Node, run: RunId) {
    node.send(Command::Resume { run });
    node.await_event(Event::Resumed { run });
}

fn suspended_job(node: &mut Node, script: &str) -> (RunId, u64) {
    let job = node.job(script);
    let (run, _) = node.begin(job);
    node.await_ticking();
    suspend(node, run);
    (run, node.await_stillness())
}

pub fn check_independent_of_the_lease(node: &mut Node) {
    let (run, ticks) = suspended_job(node, TICKING);
    suspend(node, run);
    node.send(Command::Signal { run, signal: libc::SIGCONT, reach: Reach::All });
    node.send(Command::Extend { run, deadline: Some(1) });
    node.await_event(Event::Frozen { run });
    node.send(Command::Extend { run, deadline: None });
    node.await_event(Event::Thawed { run });
    node.reconnect();
    assert!(matches!(node.hello.runs[..], [(_, State::Live { frozen: false, suspended: true, .. })]));
    assert_eq!(node.await_stillness(), ticks, "a renewal thawed it");

    node.send(Command::Extend { run, deadline: Some(1) });
    resume(node, run);
    resume(node, run);
    node.reconnect();
    assert!(matches!(node.hello.runs[..], [(_, State::Live { frozen: true, suspended: false, .. })]));
    assert_eq!(node.await_stillness(), ticks, "it ran without a lease");
    node.send(Command::Extend { run, deadline: None });
    node.await_ticking();

    suspend(node, run);
    node.await_stillness();
    resume(node, run);
    node.await_ticking();
}

pub fn check_ends_without_running(node: &mut Node) {
    let stop = |run| Command::Stop { run, cause: Cause::Cancelled, line: None };
    let kill = |run| Command::Kill { run, cause: Cause::Cancelled };
    for end in [stop, kill] {
        let (run, ticks) = suspended_job(node, "trap 'echo >>ticks' TERM HUP CONT; while :; do echo >>ticks; done");
        node.send(end(run));
        assert_eq!(node.ending(run).outcome, stopped(9, Cause::Cancelled));
        assert_eq!(node.ticks(), ticks);
    }
}

#[test]
fn a_run_goes_on_only_when_it_has_a_lease_and_is_not_suspended() {
    check_independent_of_the_lease(&mut Node::start());
}

#[test]
fn a_suspended_job_is_ended_without_running_again() {
    check_ends_without_running(&mut Node::start());
}

#[test]
fn a_parked_run_reaches_its_time_limit_without_running_again() {
    let mut node = Node::start();
    let (run, ticks) = suspended_job(&mut node, TICKING);
    node.send(Command::Park { run, is_parked: true });
    node.send(Command::Limit { run, time_limit: Some(Duration::from_secs(3)) });
    assert_eq!(node.ending(run).outcome, stopped(9, Cause::TimeLimit));
    assert_eq!(node.await_stillness(), ticks);
}

#[test]
fn the_clock_stops_while_a_run_is_suspended_even_from_before_its_start() {
    let mut node = Node::start();
    let gate = node.work.join("gate");
    let script = format!("#!/bin/sh\nuntil [ -e {} ]; do sleep 0.01; done", gate.display());
    let prolog = Hook { path: node.write_program("prolog", &script), timeout: PATIENCE, env: Vec::new() };
    let limit = Duration::from_secs(2);
    let job = Launch { time_limit: Some(limit), prolog: Some(prolog), ..node.job("exec sleep 600") };
    let run = node.launch(job);
    node.send(Command::Suspend { run });
    node.reconnect();
    std::fs::write(gate, "").unwrap();
    node.await_event(Event::Suspended { run });
    thread::sleep(limit + limit / 4);
    let resumed = std::time::Instant::now();
    resume(&mut node, run);
    assert_eq!(node.ending(run).outcome, stopped(15, Cause::TimeLimit));
    assert!(resumed.elapsed() >= limit / 2);
}
