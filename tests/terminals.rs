//! `run`, `attach` and `exec` on a real terminal.

use nix::sys::signal::Signal;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Terminal, has_root, is_alive, signal, until, until_equal};

fn shell_on_b(node: &Node, options: &[&str]) -> Terminal {
    Terminal::run(node.command(&[&["run", "--on", "b"], options, &["--", "bash", "--norc"]].concat())).await_raw()
}

#[track_caller]
fn check_is_a_real_terminal(terminal: &mut Terminal) {
    assert_eq!(terminal.ask("$PEERQ_NODE $(stty size)"), "b 30 100");
    terminal.resize(50, 132);
    until_equal(|| terminal.ask("$(stty size)"), "50 132");

    terminal.press("sh -c 'trap \"echo a''wake\" CONT; echo sleep''ing; while :; do sleep 0.1; done'\r");
    terminal.see("sleeping");
    terminal.press("\x1a");
    terminal.see("Stopped");
    terminal.press("fg\r");
    terminal.see("awake\r");
    terminal.press("\x03");
    terminal.see("bash-");
    assert_eq!(terminal.ask("$?"), "130");

    terminal.press("exit 7\r");
    assert_eq!(terminal.exit_code(), Some(7));
    assert!(!terminal.is_raw());
}

#[test]
fn run_gives_a_terminal_with_sizes_job_control_and_interrupts() {
    check_is_a_real_terminal(&mut shell_on_b(&Cluster::of(2)[0], &[]));
}

#[test]
fn exec_gives_one_inside_a_running_job() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--on", "b"], &format!("cksum </proc/self/cgroup >fence; {AWAIT_GO}"));
    let fence = cluster.await_line("fence");
    let mut terminal = Terminal::run(cluster[0].command(&["exec", &id, "--", "bash", "--norc"])).await_raw();
    assert_eq!(terminal.ask("$PEERQ_JOB_ID $(cksum </proc/self/cgroup)"), format!("{id} {fence}"));
    check_is_a_real_terminal(&mut terminal);
    assert_eq!(cluster[0].show(&id)["state"], "running");
}

#[test]
fn a_waiting_run_says_why_and_gives_up_at_an_interrupt() {
    let cluster = Cluster::of(1);
    cluster[0].submit(&["--cpus", "4"], AWAIT_GO);
    let mut terminal = Terminal::run(cluster[0].command(&["run", "--", "bash"]));
    terminal.see("is pending: ");
    terminal.press("\x03");
    terminal.see("is cancelled");
    assert_eq!(terminal.exit_code(), Some(130));
}

#[test]
fn a_client_that_vanishes_or_escapes_frees_its_job() {
    let cluster = Cluster::of(2);
    for vanishes in [true, false] {
        let terminal = shell_on_b(&cluster[0], &["--cpus", "4"]);
        let (id, pid) = (terminal.ask("$PEERQ_JOB_ID"), terminal.ask("$$").parse().unwrap());
        if vanishes {
            signal(terminal.child.id(), Signal::SIGKILL)
        } else {
            terminal.press("~.")
        }
        cluster[0].await_state(&id, "cancelled");
        until("the shell to end", || !is_alive(pid));
    }
}

#[test]
fn a_kept_job_works_on_alone_and_is_taken_up_from_any_node() {
    let cluster = Cluster::of(2);
    let first = shell_on_b(&cluster[0], &["--keep", "30m"]);
    let id = first.ask("$PEERQ_JOB_ID");
    first.press(&format!("word=remembered; echo >waits; {AWAIT_GO}; seq 200000; echo >flooded\r"));
    cluster.await_line("waits");
    drop(first);
    cluster.write("go", "");
    cluster.await_line("flooded");

    let mut second = Terminal::run(cluster[1].command(&["attach", &id])).await_raw();
    second.see("199999\r\n200000");
    assert_eq!(second.ask("$word"), "remembered");
    let mut third = Terminal::run(cluster[0].command(&["attach", &id])).await_raw();
    second.see("another client attached");
    assert_eq!((second.exit_code(), third.ask("$word").as_str()), (Some(1), "remembered"));
    third.press("~.");
    third.see(&format!("peerq attach {id}"));
    assert_eq!(third.exit_code(), Some(0));

    let mut last = Terminal::run(cluster[0].command(&["attach", &id])).await_raw();
    last.press("exit 3\r");
    assert_eq!(last.exit_code(), Some(3));
    cluster[0].run(&["attach", &id]).refused("already ended");
}

#[test]
fn a_kept_job_that_nobody_takes_up_ends() {
    let cluster = Cluster::of(2);
    let terminal = shell_on_b(&cluster[0], &["--keep", "5s"]);
    let id = terminal.ask("$PEERQ_JOB_ID");
    signal(terminal.child.id(), Signal::SIGHUP);
    assert_eq!(cluster[0].finished(&id)["state"], "cancelled");
    cluster[0].run(&["run", "--keep", "25h", "--", "true"]).refused("24h");
}

#[test]
fn a_terminal_outlasts_a_restart_of_both_daemons() {
    let cluster = Cluster::of(2);
    let terminal = shell_on_b(&cluster[0], &[]);
    let pid = terminal.ask("$$");
    for node in [&cluster[0], &cluster[1]] {
        node.kill();
        node.start();
    }
    assert_eq!(terminal.await_raw().ask("$$"), pid);
}

#[test]
fn only_its_owner_enters_a_job() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let id =
        cluster[0].run_as(NOBODY, &["submit", "--on", "b", "--", "sh", "-c", &format!("echo >up; {AWAIT_GO}")]).ok();
    let id = id.trim();
    cluster.await_line("up");
    assert_eq!(cluster[0].run_as(NOBODY, &["exec", id, "--", "id", "-u"]).ok().trim(), NOBODY.to_string());
    for (node, uid) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        cluster[node].run_as(uid, &["exec", id, "--", "true"]).refused("permission denied");
        cluster[node].run_as(uid, &["forward", id, "8888"]).refused("permission denied");
    }
    let kept = shell_on_b(&cluster[0], &["--keep", "1m"]);
    cluster[0].run_as(NOBODY, &["attach", &kept.ask("$PEERQ_JOB_ID")]).refused("permission denied");
    cluster[0].run_as(NOBODY, &["attach", id]).refused("not run with --keep");
}

#[test]
fn exec_passes_streams_and_status_and_names_what_is_wrong() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--nodes", "2"], &format!("echo >up; {AWAIT_GO}"));
    cluster.await_line("up");
    let outcome =
        cluster[0].run(&["exec", &id, "--node", "b", "--", "sh", "-c", "echo $PEERQ_NODE; echo aside >&2; exit 4"]);
    assert_eq!((outcome.code, outcome.out.as_str(), outcome.err.as_str()), (Some(4), "b\n", "aside\n"));
    cluster[0].run(&["exec", &id, "--node", "z", "--", "true"]).refused("does not have z");
    cluster[0].run(&["exec", &id, "--", "no-such-command"]).refused("no-such-command");
    cluster[0].run(&["exec", &cluster[0].submit(&["--hold"], "true"), "--", "true"]).refused("is not running");
}
