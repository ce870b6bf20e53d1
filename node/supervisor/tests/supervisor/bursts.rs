//! Jobs that start in quick succession come from ready-made children, and must be no different for it.

use std::fs;

use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use peerq_supervisor::protocol::*;

use crate::{fence::fenced, harness::*};

/// The supervisor's children that are no job: the prefork workers, and their spares.
fn spare_children(node: &Node) -> Vec<i32> {
    let pid = node.hello.pid;
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    children.split_whitespace().map(|child| child.parse().unwrap()).collect()
}

/// Starts the same job many times at once, and returns how each went.
fn burst(node: &mut Node, mut make: impl FnMut(&mut Node) -> Launch) -> Vec<(Outcome, String)> {
    let runs: Vec<RunId> =
        (0..16).map(|_| make(node)).collect::<Vec<_>>().into_iter().map(|job| node.launch(job)).collect();
    runs.into_iter()
        .map(|run| {
            let ending = node.ending(run);
            node.send(Command::Forget { run });
            (ending.outcome, node.output(run))
        })
        .collect()
}

#[test]
fn a_burst_has_the_user_fence_and_descriptors_of_a_lone_job_whatever_befalls_the_spare_children() {
    const SCRIPT: &str = "#!/bin/sh\nid -u; id -G; ls /proc/$$/fd; cat /proc/$$/oom_score_adj; echo $PPID $WHOSE
        grep -E '^(Sig[BI]|Cap[EA])' /proc/self/status; grep -q \"$PEERQ_CGROUP\" /proc/$$/cgroup && echo fenced";
    let Some(mut node) = fenced() else { return };
    let job = |node: &mut Node| Launch { user: user(NOBODY), ..node.job(SCRIPT) };
    let lone = job(&mut node);
    let expected = (exited(0), node.output_of(lone));
    assert!(expected.1.ends_with("fenced\n"), "{expected:?}");

    let mut rounds_with_spares = 0;
    eventually("bursts that left spare children", || {
        // Neither someone else's job nor a failed start leaves anything behind for the next.
        burst(&mut node, |node| Launch { env: vec![(bytes("WHOSE"), bytes("root's"))], ..node.job("true") });
        let failed = burst(&mut node, |node| node.command(&["/no/such/program"]));
        assert!(failed.iter().all(|(outcome, _)| matches!(outcome, Outcome::Declined { fault: Fault::Job, .. })));
        // Spares go a second after the last start, so on a slow machine only jobs that end at once leave any.
        let spares = spare_children(&node);
        rounds_with_spares += usize::from(!spares.is_empty());
        if rounds_with_spares == 2 {
            spares.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
            eventually("they are reaped", || spare_children(&node).iter().all(|pid| !spares.contains(pid)));
        }
        burst(&mut node, job).into_iter().for_each(|ended| assert_eq!(ended, expected));
        rounds_with_spares == 3
    });
    eventually("the spare children go", || spare_children(&node).is_empty());
}
