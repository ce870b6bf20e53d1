//! Attached runs, with the real client.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader, Read, Write},
    net::Shutdown,
    os::unix::{net::UnixStream, process::CommandExt},
    process::{Child, Command as Process, Stdio},
    thread,
    time::Duration,
};

use nix::{sys::signal::Signal, unistd::geteuid};
use peerq_supervisor::{PumpResult, Session, protocol::*};

use crate::harness::*;

fn attached(node: &mut Node, script: &str) -> Launch {
    Launch { attached: true, output: None, ..node.job(script) }
}

/// A session that reads `input`, and writes to the files `stdout` and `stderr`.
fn session(node: &Node, input: &[u8]) -> Session {
    fs::write(node.work.join("stdin"), input).unwrap();
    let create = |name| File::create(node.work.join(name)).unwrap().into();
    Session::with_streams(File::open(node.work.join("stdin")).unwrap().into(), create("stdout"), create("stderr"))
}

fn written(node: &Node, name: &str) -> String {
    fs::read_to_string(node.work.join(name)).unwrap()
}

fn client(node: &Node, run: RunId) -> Child {
    let mut client = Process::new(BINARY);
    client.arg("attach").arg(&node.dir).arg(run.to_string());
    client.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Splices as the daemon does, and dies in mid-frame once either direction has carried `budget` bytes.
fn failing_daemon(upstream: UnixStream, budget: u64) -> UnixStream {
    let (client, ours) = UnixStream::pair().unwrap();
    for (from, mut to) in [(upstream.try_clone().unwrap(), ours.try_clone().unwrap()), (ours, upstream)] {
        thread::spawn(move || {
            let _ = io::copy(&mut (&from).take(budget), &mut to);
            let _ = (from.shutdown(Shutdown::Both), to.shutdown(Shutdown::Both));
        });
    }
    client
}

#[test]
fn broken_connections_lose_and_repeat_nothing() {
    let mut node = Node::start();
    let input: String = (0..500_000).map(|n| format!("{n}\n")).collect();
    // Opening `/dev/stderr` works only if the pipe is the user's.
    let mut job = attached(&mut node, "tee /dev/stderr; echo end");
    job.user = if geteuid().is_root() { user(NOBODY) } else { job.user };
    let (run, _) = node.begin(job);
    let (mut session, mut connections) = (session(&node, input.as_bytes()), 0);
    loop {
        connections += 1;
        match session.pump(failing_daemon(node.open(&Open::Attach { run, client: 0 }), connections * 37_123 % 300_000))
        {
            PumpResult::Finished => break,
            PumpResult::Disconnected => assert!(connections < 5000),
            other => panic!("{other:?}"),
        }
    }
    assert!(connections > 10);
    assert!(written(&node, "stderr") == input && written(&node, "stdout") == input + "end\n");
    assert_eq!(node.ending(run).outcome, exited(0));
}

#[test]
fn output_waits_for_a_client_that_comes_after_the_end() {
    let mut node = Node::start();
    let job = Launch { time_limit: Some(Duration::from_secs(1)), ..attached(&mut node, "echo out; exec sleep 600") };
    let run = job.run;
    node.finish(job);
    assert!(matches!(
        session(&node, b"unread").pump(node.open(&Open::Attach { run, client: 0 })),
        PumpResult::Finished
    ));
    assert_eq!(written(&node, "stdout"), "out\n");
    assert!(written(&node, "stderr").contains("time limit"));
    for run in [run, 99] {
        eventually("it is refused", || {
            matches!(session(&node, b"").pump(node.open(&Open::Attach { run, client: 0 })), PumpResult::Refused(_))
        });
    }
}

#[test]
fn an_output_file_takes_the_output_of_an_attached_run() {
    let mut node = Node::start();
    let job = Launch { attached: true, ..node.job("cat") };
    let (run, _) = node.begin(job);
    assert!(matches!(
        session(&node, b"typed\n").pump(node.open(&Open::Attach { run, client: 0 })),
        PumpResult::Finished
    ));
    assert_eq!((node.output(run), written(&node, "stdout")), ("typed\n".into(), String::new()));
}

#[test]
fn a_job_with_no_client_is_held_back_and_then_stopped() {
    let mut node = Node::start();
    let job = attached(&mut node, "head -c 2000000 /dev/zero && : >all-written");
    let (run, _) = node.begin(job);
    assert_eq!(node.ending(run).outcome, stopped(libc::SIGTERM, Cause::ClientGone));
    assert!(!node.work.join("all-written").exists());
}

#[test]
fn signals_reach_the_job_even_while_output_is_held_up() {
    let mut node = Node::start();
    let job = attached(&mut node, "echo ready; exec yes");
    let (run, _) = node.begin(job);
    let mut client = client(&node, run);
    let mut stdout = BufReader::new(client.stdout.take().unwrap());
    stdout.read_line(&mut String::new()).unwrap();
    thread::sleep(Duration::from_millis(200));
    signal(client.id(), Signal::SIGUSR2);
    assert_eq!(node.ending(run).outcome, Outcome::Exited { status: Status::Signal(libc::SIGUSR2), cause: None });
    io::copy(&mut stdout, &mut io::sink()).unwrap();
    assert!(client.wait().unwrap().success());
}

#[test]
fn a_closed_stdout_is_reported() {
    let mut node = Node::start();
    let job = attached(&mut node, "exec yes");
    let (run, _) = node.begin(job);
    let mut client = client(&node, run);
    client.stdout = None;
    let output = client.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("OutputFailed(Stdout"));
}

#[test]
fn a_client_in_the_background_of_a_terminal_leaves_its_input_alone() {
    let mut node = Node::start();
    let job = attached(&mut node, "sleep 0.5; echo done");
    let (run, _) = node.begin(job);
    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut keyboard = File::from(terminal.master);
    keyboard.write_all(b"for the shell\n").unwrap();
    let mut shell = Process::new("bash");
    shell.args(["-mc", r#""$0" attach "$1" "$2" & wait $! && read line && echo $line"#, BINARY]);
    shell.arg(&node.dir).arg(run.to_string()).stdin(terminal.slave.try_clone().unwrap()).stderr(terminal.slave);
    let take_terminal = || {
        nix::unistd::setsid()?;
        // SAFETY: this request takes no pointer.
        Ok(nix::errno::Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map(drop)?)
    };
    // SAFETY: the closure makes only system calls.
    let output = unsafe { shell.pre_exec(take_terminal) }.output().unwrap();
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "done\nfor the shell\n");
}
