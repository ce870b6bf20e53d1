//! A supervisor that hangs swallows no job, and its running jobs keep their limits.

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, eventually, has_root, is_alive, signal, until};

/// A stopped supervisor. It is woken when this is dropped, so that a failing test leaves nothing behind.
struct Stopped(u32);

impl Stopped {
    fn supervisor_of(node: &Node) -> Self {
        let pid = node.supervisor_pid();
        signal(pid, Signal::SIGSTOP);
        Self(pid)
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        let _already_gone = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.0 as i32), Signal::SIGCONT);
    }
}

/// Shell that notes its process in this file, and then each TERM that it gets.
fn noting(file: &str, on_term: &str) -> String {
    format!("trap 'echo term >> {file}; {on_term}' TERM; echo $$ > {file}; {AWAIT_GO}")
}

fn await_recovery(node: &Node, name: &str) {
    node.await_node(name, "up");
    until("the node to be empty", || node.view_of(name)["jobs"] == 0);
    assert!(!node.run(&["status"]).ok().contains("does not answer"));
}

#[test]
fn a_launch_that_it_swallowed_runs_once_elsewhere_and_every_node_names_the_cause() {
    let mut cluster = Cluster::of(2);
    cluster.add("c", &["--cpus", "2"]);
    cluster[0].run(&["drain", "a"]).ok();
    cluster[0].run(&["drain", "b"]).ok();
    cluster[2].await_node("b", "draining");
    let stopped = Stopped::supervisor_of(&cluster[2]);
    let id = cluster[0].submit(&["--no-requeue", "-o", "out"], "echo $PEERQ_NODE $PEERQ_ATTEMPT | tee -a ran");
    until("c to be given the job", || {
        cluster[0].show(&id)["state"] == "running" || cluster[0].view_of("c")["state"] != "up"
    });
    cluster[0].run(&["undrain", "b"]).ok();
    cluster[0].await_state(&id, "completed");

    let waiting = cluster[0].submit(&["--on", "c"], "true");
    for node in &cluster.nodes {
        node.await_node("c", "stalled");
        assert_eq!(node.view_of("c")["reason"], "its supervisor does not answer");
        assert!(node.run(&["status"]).ok().contains("The supervisor of c does not answer"));
    }
    assert!(cluster[0].run(&["why", &waiting]).ok().contains("c (its supervisor does not answer)"));
    assert!(cluster[2].run(&["doctor"]).out.contains(&format!("kill -CONT {}", stopped.0)));

    drop(stopped);
    assert_eq!(cluster[0].finished(&waiting)["state"], "completed");
    await_recovery(&cluster[0], "c");
    assert_eq!([cluster.read("ran"), cluster.read("out")], ["b 1\n"; 2]);
}

/// With `restarts`, the supervisor is already hung when the daemon starts.
fn check_that_the_daemon_stands_in(uid: Option<u32>, restarts: bool) {
    let mut cluster = Cluster::empty();
    let mut node = cluster.prepare("a", &["--cpus", "8"]);
    node.uid = uid;
    if uid.is_some() {
        node.dir = cluster.work.join("a");
    }
    cluster.admit(node);
    let node = &cluster[0];
    let steady = node.submit(&[], &noting("steady", ""));
    let polite = node.submit(&[], &format!("setsid sleep 600 & echo $! > stray; {}", noting("polite", "exit 0")));
    let stubborn = node.submit(&[], &noting("stubborn", ""));
    let timed = node.submit(&["--time", "1h"], &noting("timed", "exit 0"));
    let ending = node.submit(&[], "echo $$ > ending; until [ -e end ]; do sleep 0.1; done; exit 7");
    let pids = ["steady", "polite", "stray", "stubborn", "timed", "ending"]
        .map(|file| cluster.await_line(file).parse::<u32>().unwrap());

    let stopped = Stopped::supervisor_of(node);
    // This one is sent before the daemon can know, and the others after.
    node.run(&["cancel", &stubborn]).ok();
    if restarts {
        node.kill();
        node.start();
    }
    node.await_node("a", "stalled");
    node.run(&["cancel", &polite]).ok();
    node.run(&["update", &timed, "--time", "2s"]).ok();
    cluster.write("end", "");
    let endings =
        [(&polite, "cancelled", 0), (&stubborn, "cancelled", 137), (&timed, "timeout", 0), (&ending, "failed", 7)];
    for (id, state, code) in endings {
        assert_eq!(node.await_state(id, state)["exit_code"], code);
    }
    assert_eq!(pids.map(is_alive), [true, false, false, false, false, false]);
    assert!(node.run(&["why", &steady]).ok().contains("the supervisor of a does not answer"));

    drop(stopped);
    node.await_node("a", "up");
    cluster.write("go", "");
    assert_eq!(node.finished(&steady)["attempt"], 1);
    await_recovery(node, "a");
    let terms = ["steady", "polite", "stubborn", "timed"].map(|file| cluster.read(file).matches("term").count());
    assert_eq!(terms, [0, 1, 1, 1]);
    assert!(node.run(&["logs", &timed]).ok().contains("time limit"));
}

#[test]
fn the_daemon_enforces_limits_and_cancels_and_reports_endings() {
    check_that_the_daemon_stands_in(None, false);
}

#[test]
fn so_does_a_daemon_that_starts_while_it_hangs() {
    check_that_the_daemon_stands_in(None, true);
}

#[test]
fn so_does_a_daemon_without_cgroups() {
    if has_root() {
        check_that_the_daemon_stands_in(Some(NOBODY), true);
    }
}

#[test]
fn a_restarted_daemon_freezes_and_thaws_jobs_by_their_leases() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "c", "--lease", "20s"], "until [ -e go ]; do echo >> beats; sleep 0.1; done");
    cluster.await_lines("beats", 1);
    let stopped = Stopped::supervisor_of(&cluster[2]);
    let others = [cluster[0].pid(), cluster[1].pid()];
    others.into_iter().for_each(|pid| signal(pid, Signal::SIGSTOP));
    cluster[2].kill();
    cluster[2].start();
    // Asking the node a hundred times takes longer than several beats.
    until("the freeze", || {
        let beats = cluster.read("beats");
        (0..100).all(|_| cluster[2].run(&["status"]).code == Some(0) && cluster.read("beats") == beats)
    });
    cluster[0].kill();
    cluster[1].kill();
    cluster[0].start();
    cluster[1].start();
    cluster.await_lines("beats", cluster.read("beats").len() + 5);
    cluster.write("go", "");
    assert_eq!(cluster[0].await_state(&id, "completed")["attempt"], 1);
    drop(stopped);
    await_recovery(&cluster[0], "c");
}

#[test]
fn the_daemon_answers_when_the_supervisors_socket_is_full_and_recovers_when_that_is_killed() {
    let cluster = Cluster::of(1);
    let done = cluster[0].submit(&[], "echo done");
    cluster[0].finished(&done);
    let stopped = Stopped::supervisor_of(&cluster[0]);
    let dirs = std::fs::read_dir(&cluster[0].dir).unwrap().map(|entry| entry.unwrap().path());
    let dir = dirs.filter(|path| path.join("socket").exists() && path.join("lock").exists()).last().unwrap();
    // A connection that is closed keeps its place until it is accepted.
    while peerq_supervisor::connect(&dir).is_ok() {}
    cluster[0].await_node("a", "stalled");
    assert!(cluster[0].run(&["logs", &done]).err.contains("supervisor does not answer"));
    let waiting = cluster[0].submit(&[], "true");
    signal(stopped.0, Signal::SIGKILL);
    assert_eq!(cluster[0].finished(&waiting)["attempt"], 1);
    await_recovery(&cluster[0], "a");
}

#[test]
fn a_suspension_that_it_never_carried_out_stops_no_charge() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.submit(&[], &noting("pid", "exit 0"));
    cluster.await_line("pid");
    let _stopped = Stopped::supervisor_of(node);
    let ordered = std::time::Instant::now();
    node.run(&["suspend", &id]).ok();
    node.await_node("a", "stalled");
    let ran_on = ordered.elapsed().as_secs_f64();
    node.run(&["cancel", &id]).ok();
    let seconds = eventually("its record", || node.json(&["history"])["attempts"][0]["seconds"].as_f64());
    assert!(seconds >= ran_on, "it ran on for {ran_on} s, and is charged for {seconds} s");
}

#[test]
fn a_job_that_keeps_its_gpu_while_suspended_still_reaches_its_time_limit() {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n");
    cluster.add("a", &["--config", &config]);
    let node = &cluster[0];
    let id = node.submit(&["--gpus", "1", "--mem", "1G", "--time", "15s"], &noting("pid", "exit 0"));
    cluster.await_line("pid");
    node.run(&["suspend", &id]).ok();
    // The supervisor reads its commands in order, so it then knows that the clock runs.
    node.run(&["run", "--mem", "1G", "--", "true"]).ok();
    let _stopped = Stopped::supervisor_of(node);
    assert_eq!(node.finished(&id)["state"], "timeout");
}
