//! Ranks in a run's fence. The test plays the step's client, and ignores its output.

use std::{io::Read, net::Ipv4Addr, os::unix::net::UnixStream};

use peerq_gossip::codec;
use peerq_supervisor::{protocol::*, step::*};

use crate::{harness::*, suspending};

/// Starts one rank of a line of shell, in a new placeholder.
fn placeholder_with_rank(node: &mut Node, shell: &str) -> (StepKey, UnixStream) {
    let job = Launch { is_placeholder: true, ..node.job("") };
    let key = StepKey { run: job.run, id: 1, uid: job.user.uid };
    node.begin(job);
    (key, start_step(node, key, 1, shell))
}

/// The step's number is its key's id.
fn start_step(node: &Node, key: StepKey, count: u32, shell: &str) -> UnixStream {
    let ranks = Ranks {
        argv: ["sh", "-c", shell].map(bytes).into(),
        env: vec![(bytes("PATH"), bytes("/usr/bin:/bin"))],
        workdir: bytes(&node.work),
        umask: 0o022,
        label: false,
        keeps_lines: true,
        appends: false,
        each: (0..count).map(|number| Rank { number, ..Rank::default() }).collect(),
        world_size: count,
        node_rank: 0,
        master: Ipv4Addr::LOCALHOST.into(),
        sets_plain_names: true,
        variables: Vec::new(),
        pid_variable: None,
        step: StepLabel { number: key.id as u32, name: "é".repeat(100), cpus: 3, gpus: 1 },
        resource_limits: Vec::new(),
        mpi: None,
    };
    let mut client = node.open(&Open::Step { key, is_new: true });
    let orders = [ToRanks::Prepare(Box::new(ranks)), ToRanks::Start { master_port: 1 }];
    let bytes = orders.iter().flat_map(codec::frame).collect::<Vec<_>>().into();
    codec::write_frame(&mut client, &ToJob::Input { offset: 0, bytes }).unwrap();
    client
}

fn pid_of_rank(node: &Node) -> u32 {
    let read = || std::fs::read_to_string(node.work.join("pid")).unwrap_or_default();
    eventually("the rank starts", || read().ends_with('\n'));
    read().trim().parse().unwrap()
}

fn handle(node: &mut Node) -> Handle {
    node.reconnect();
    let [(_, State::Live { handle, .. })] = &node.hello.runs[..] else { panic!("{:?}", node.hello.runs) };
    handle.clone()
}

pub fn check_ranks_belong_to_their_run(node: &mut Node) {
    let (key, _client) = placeholder_with_rank(node, &format!("echo $$ >pid; {TICKING}"));
    let (run, rank, handle) = (key.run, pid_of_rank(node), handle(node));
    assert_eq!(peerq_supervisor::run_of(rank, [(run, &handle)]), Some(run));
    node.await_ticking();

    suspending::suspend(node, run);
    node.await_stillness();
    let mut late = node.open(&Open::Step { key: StepKey { id: 2, ..key }, is_new: true });
    assert_eq!(late.read(&mut [0]).unwrap(), 0, "a step was started in a suspended run");
    suspending::resume(node, run);
    node.await_ticking();

    node.send(Command::Extend { run, deadline: Some(1) });
    let ticks = node.await_stillness();
    node.send(Command::Kill { run, cause: Cause::LeaseLost });
    assert_eq!(node.ending(run).withheld, None);
    assert!(!is_alive(rank));
    assert_eq!(node.await_stillness(), ticks);
}

pub fn check_successor_kills_ranks(node: &mut Node) {
    let (_, _client) = placeholder_with_rank(node, &format!("trap '' TERM; echo $$ >pid; {TICKING}"));
    let rank = pid_of_rank(node);
    node.await_ticking();
    node.crash();
    node.replace();
    assert!(!is_alive(rank));
    node.await_stillness();
}

#[test]
fn ranks_are_traced_frozen_and_killed_with_their_run() {
    check_ranks_belong_to_their_run(&mut Node::start());
}

#[test]
fn a_new_supervisor_kills_its_predecessors_ranks() {
    check_successor_kills_ranks(&mut Node::start());
}

#[test]
fn a_stopped_placeholder_waits_for_its_ranks_and_counts_their_memory() {
    let mut node = Node::start();
    let shell = "trap 'sleep 0.3; : >saved; exit' TERM; big=$(head -c 20000000 /dev/zero | tr '\\0' x)
                 echo $$ >pid; while :; do sleep 0.02; done";
    let (StepKey { run, .. }, _client) = placeholder_with_rank(&mut node, shell);
    pid_of_rank(&node);
    assert!(node.weigh(run) >= 20_000_000);
    node.send(Command::Stop { run, cause: Cause::Cancelled, line: None });
    assert!(node.ending(run).usage.peak_memory_bytes >= Some(20_000_000));
    assert!(node.work.join("saved").exists());
}

#[test]
fn a_rank_that_floods_a_silent_client_is_held_back_and_can_still_be_ended() {
    let mut node = Node::start();
    let shell = "echo $$ >pid; while :; do printf '%09999d\\n' 0; echo >>ticks; done";
    let (key, _client) = placeholder_with_rank(&mut node, shell);
    let rank = pid_of_rank(&node);
    assert!(node.await_stillness() * 10_000 < 8 * WINDOW_BYTES as u64);
    node.open(&Open::EndStep(key));
    eventually("the rank dies", || !is_alive(rank));
    let refusal = codec::read_frame(&mut node.open(&Open::Step { key, is_new: false }), MAX_STREAM_FRAME_BYTES);
    assert!(matches!(refusal, Ok(FromJob::Refused(_))));
    handle(&mut node);
}

#[test]
fn steps_are_recorded_with_their_use_even_if_they_are_killed_and_no_daemon_is_there() {
    let mut node = Node::start();
    // The 14th field of `stat` is the time in user mode, in hundredths of a second. Each rank then stays for as long
    // as two samples take.
    let work = "big=$(head -c 20000000 /dev/zero | tr '\\0' x)
                while read -r line </proc/$$/stat; set -- $line; [ ${14} -lt 30 ]; do :; done";
    let (key, _client) = placeholder_with_rank(&mut node, &format!("{work}; sleep 5; echo $$ >pid; exec sleep 600"));
    node.control = None;
    let shell = format!("{work}; sleep 5; echo $PPID >>runners; exit $((RANK * 4))");
    let _second = start_step(&node, StepKey { id: 2, ..key }, 2, &shell);
    pid_of_rank(&node);
    let runners = || std::fs::read_to_string(node.work.join("runners")).unwrap_or_default();
    eventually("the second step ends", || runners().lines().next().is_some_and(|it| !is_alive(it.parse().unwrap())));

    node.reconnect();
    node.send(Command::Kill { run: key.run, cause: Cause::TimeLimit });
    let Ending { steps, more_steps, .. } = node.ending(key.run);
    let described: Vec<_> = steps.iter().map(|it| (it.number, it.ranks, it.cpus, it.gpus, it.exit_code)).collect();
    assert_eq!((&described[..], more_steps), (&[(1, 1, 3, 1, None), (2, 2, 3, 1, Some(4))][..], 0));
    for step in &steps {
        let ranks = u64::from(step.ranks);
        assert!(step.used.cpu_ms >= Some(300 * ranks) && step.used.peak_mem_mib >= Some(19 * ranks), "{step:?}");
        assert!(step.ended.since(step.started).as_secs() >= 5 && step.name == "é".repeat(32), "{step:?}");
    }
}
