//! What becomes of a job whose node goes silent. Stopping a daemon silences it, and leaves its jobs running.

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, Cluster, Node, has_root, is_alive, signal, until};

/// Each attempt notes its number, node and process, and then beats until `go`.
const BEAT: &str = "echo $PEERQ_ATTEMPT $PEERQ_NODE $$ >> attempts; \
                    until [ -e go ]; do echo $PEERQ_ATTEMPT >> beats; sleep 0.1; done";

/// Returns the job's id, its runner and its process, once that runner is silent.
fn silence_the_runner_of<'a>(cluster: &'a Cluster, options: &[&str]) -> (String, &'a Node, u32) {
    let id = cluster[0].submit(&[&["--on", "b,c", "--lease", "3s"], options].concat(), BEAT);
    let attempt = cluster.await_line("attempts");
    let words: Vec<&str> = attempt.split(' ').collect();
    cluster[0].await_state(&id, "running");
    let runner = cluster.named(words[1]);
    signal(runner.pid(), Signal::SIGSTOP);
    (id, runner, words[2].parse().unwrap())
}

fn beats_of(cluster: &Cluster, attempt: &str) -> usize {
    cluster.read("beats").lines().filter(|beat| *beat == attempt).count()
}

/// Beats are at least 0.1 s apart, so these take longer than the lease and the steward's margin together.
fn await_beats_past_the_lease(cluster: &Cluster) {
    let before = beats_of(cluster, "1");
    until("the first attempt to go on", || beats_of(cluster, "1") > before + 90);
}

#[test]
fn retry_freezes_the_job_before_it_starts_elsewhere_and_kills_it_afterwards() {
    let cluster = Cluster::of(3);
    let (id, runner, pid) = silence_the_runner_of(&cluster, &[]);
    until("a second attempt", || beats_of(&cluster, "2") > 5);
    assert!(is_alive(pid));
    signal(runner.pid(), Signal::SIGCONT);
    until("the first attempt to be killed", || !is_alive(pid));
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
    assert!(cluster.read("beats").lines().is_sorted(), "the attempts overlapped");
}

#[test]
fn the_daemon_freezes_the_job_when_the_supervisor_cannot() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(3);
    cluster[0].submit(&["--on", "c", "--lease", "3s"], BEAT);
    cluster.await_line("beats");
    let stopped = [cluster[2].supervisor_pid(), cluster[0].pid(), cluster[1].pid()];
    stopped.into_iter().for_each(|pid| signal(pid, Signal::SIGSTOP));
    until("the freeze", || cluster[2].run(&["status"]).ok().contains("This node has frozen"));
    // One beat may have been under way, and asking the node twenty times takes longer than two more.
    let beats = beats_of(&cluster, "1");
    (0..20).for_each(|_| drop(cluster[2].run(&["status"])));
    let later = beats_of(&cluster, "1");
    stopped.into_iter().for_each(|pid| signal(pid, Signal::SIGCONT));
    assert!(later <= beats + 1, "{beats} beats became {later}");
}

#[test]
fn wait_and_no_requeue_let_the_job_run_on_and_start_no_other() {
    std::thread::scope(|scope| {
        for options in [&["--on-lost", "wait"][..], &["--no-requeue"]] {
            scope.spawn(move || {
                let cluster = Cluster::of(3);
                let (id, runner, _) = silence_the_runner_of(&cluster, options);
                await_beats_past_the_lease(&cluster);
                let remedy = format!("`peerq forget {}`", runner.name);
                assert!(cluster[0].show(&id)["reason"].as_str().unwrap().contains(&remedy));
                assert!(cluster[0].run(&["status"]).ok().contains(&remedy));
                signal(runner.pid(), Signal::SIGCONT);
                cluster.write("go", "");
                assert_eq!(cluster[0].finished(&id)["state"], "completed");
                assert_eq!(cluster.read("attempts").lines().count(), 1);
            });
        }
    });
}

#[test]
fn race_lets_the_job_run_on_and_starts_another() {
    let cluster = Cluster::of(3);
    let (id, runner, _) = silence_the_runner_of(&cluster, &["--on-lost", "race"]);
    until("a second attempt", || beats_of(&cluster, "2") > 0);
    let before = beats_of(&cluster, "1");
    until("the first attempt to go on", || beats_of(&cluster, "1") > before + 3);
    signal(runner.pid(), Signal::SIGCONT);
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

#[test]
fn a_rebooted_node_reports_its_losses_without_waiting_for_a_lease() {
    let cluster = Cluster::of(3);
    let submit = |options: &[&str]| {
        let shell = format!("echo >> started; {AWAIT_GO}");
        cluster[0].submit(&[&["--on", "b", "--lease", "24h"], options].concat(), &shell)
    };
    let ids = [submit(&[]), submit(&["--on-lost", "wait"]), submit(&["--no-requeue"])];
    cluster.await_lines("started", 3);
    cluster[1].crash();
    cluster.write("go", "");
    cluster[1].start();
    for (id, (state, attempt)) in ids.iter().zip([("completed", 2), ("completed", 2), ("lost", 1)]) {
        let job = cluster[2].finished(id);
        assert_eq!((&job["state"], &job["attempt"]), (&state.into(), &attempt.into()));
    }
}

#[test]
fn a_task_is_given_up_after_five_lost_attempts() {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&[], &format!("echo $PEERQ_ATTEMPT >> attempts; {AWAIT_GO}"));
    for attempt in 1..=5 {
        cluster.await_lines("attempts", attempt);
        cluster[0].crash();
        cluster[0].start();
    }
    let job = cluster[0].finished(&id);
    assert!(job["state"] == "lost" && job["reason"].as_str().unwrap().contains("each of 5 attempts"), "{job}");
    assert_eq!(cluster.read("attempts"), "1\n2\n3\n4\n5\n");
}
