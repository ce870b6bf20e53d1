//! What a job is given, and how it is stopped.

use std::{fs, time::Duration};

use nix::mount::{MsFlags, mount};
use peerq_supervisor::protocol::*;

use crate::harness::*;

#[test]
fn a_script_gets_its_arguments_environment_folder_and_limits() {
    let mut node = Node::start();
    let mut job = node.job("#!/bin/sh -e\necho \"$1|$A|$PWD|$(umask)|$(ulimit -n)|$(cat)\"; echo err >&2; exit 3");
    job.argv = vec![bytes("two words")];
    job.env.extend([(bytes("A"), bytes("first")), (bytes("A"), bytes("last"))]);
    (job.umask, job.resource_limits) = (Some(0o027), vec![(ResourceLimit::OpenFiles, 123)]);
    let (ending, output) = node.finish(job);
    assert_eq!(output, format!("two words|last|{}|0027|123|\nerr\n", node.work.display()));
    assert_eq!((ending.outcome, ending.withheld), (exited(3), None));
}

#[test]
fn a_job_inherits_nothing_of_the_supervisor() {
    let mut node = Node::start();
    let job = node.command(&["ls", "/proc/self/fd"]);
    assert_eq!(node.output_of(job), "0\n1\n2\n3\n", "the last is the listing's own");
    let job = node.command(&["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]);
    assert_eq!(node.output_of(job), "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    let job = node.command(&["cat", "/proc/self/oom_score_adj"]);
    assert!(!node.output_of(job).starts_with('-'));
    let job = node.command(&["cut", "-d ", "-f1,6", "/proc/self/stat"]);
    let output = node.output_of(job);
    let (pid, session) = output.trim().split_once(' ').unwrap();
    assert_eq!(pid, session);
}

#[test]
fn a_job_runs_as_its_user_and_its_script_is_private() {
    if lacks_root() {
        return;
    }
    let mut node = Node::start();
    // The second run uses the remembered account.
    for _ in 0..2 {
        let script =
            "id -u; id -G; grep -E '^Cap(Prm|Eff)' /proc/self/status; stat -Lc '%u %a' $0; sh -c \"tail -n1 $0\"\n#end";
        let job = Launch { user: user(NOBODY), ..node.job(script) };
        let none = "0000000000000000";
        assert_eq!(node.output_of(job), format!("65534\n65534\nCapPrm:\t{none}\nCapEff:\t{none}\n65534 500\n#end"));
    }
}

#[test]
fn a_script_runs_from_a_copy_that_bears_its_name_and_goes_with_it() {
    let mut node = Node::start();
    for (wish, name) in [("train.sh", "train.sh"), ("../x", "script"), ("..", "script"), ("a b", "script")] {
        let job = Launch { script_name: wish.into(), ..node.job("echo $0") };
        let copy = std::path::PathBuf::from(node.output_of(job).trim());
        assert!(copy.ends_with(name) && !copy.parent().unwrap().exists(), "{copy:?}");
    }
    let job = node.job("echo $0; sleep 600");
    let (run, _) = node.begin(job);
    let copy = node.first_line(run);
    assert_eq!(fs::read_to_string(&copy).unwrap(), "echo $0; sleep 600");
    node.crash();
    node.replace();
    assert!(!fs::exists(copy).unwrap());
}

#[test]
fn a_job_can_lock_memory_and_the_supervisor_is_sheltered_unless_hello_says_otherwise() {
    let mut node = Node::start();
    let job = node.job("ulimit -l");
    let locked = node.output_of(job);
    let score = fs::read_to_string(format!("/proc/{}/oom_score_adj", node.hello.pid)).unwrap();
    let admits = |words| node.hello.not_enforced.iter().any(|gap| gap.what.contains(words));
    assert_eq!(locked == "unlimited\n", !admits("can lock only"));
    assert_eq!(score == "-1000\n", !admits("OOM killer"));
}

#[test]
fn a_job_has_its_users_other_groups() {
    if lacks_private_mounts() {
        return;
    }
    let mut node = Node::start();
    let groups = node.work.join("group");
    fs::write(&groups, format!("lab:x:4321:{}\n", user(NOBODY).name)).unwrap();
    mount(Some(&groups), "/etc/group", None::<&str>, MsFlags::MS_BIND, None::<&str>).unwrap();
    let job = Launch { user: user(NOBODY), ..node.job("id -G") };
    assert_eq!(node.output_of(job), "65534 4321\n");
}

#[test]
fn a_limit_too_small_to_start_in_still_ends_the_run() {
    let mut node = Node::start();
    let mut job = node.job("exit 1");
    job.limits = Limits { cores: Some(0), memory_bytes: Some(0), processes: Some(0), ..Limits::default() };
    job.resource_limits = vec![(ResourceLimit::OpenFiles, 0)];
    let (ending, _) = node.finish(job);
    assert!(ending.outcome != exited(0) && ending.withheld.is_none(), "{ending:?}");
    let job = node.job("echo fine");
    assert_eq!(node.output_of(job), "fine\n");
}

#[test]
fn a_command_is_found_on_the_jobs_path_and_needs_no_shebang() {
    let mut node = Node::start();
    node.write_program("plain", "echo plain $1");
    let mut job = node.command(&["plain", "$x"]);
    job.env.push((bytes("PATH"), bytes(&node.work)));
    assert_eq!(node.output_of(job), "plain $x\n");
}

#[test]
fn output_is_appended_or_truncated_and_starts_with_the_marker() {
    let mut node = Node::start();
    let path = node.work.join("shared");
    fs::write(&path, "old\n").unwrap();
    for (append, expected) in [(true, "old\nmark\nnew\n"), (false, "mark\nnew\n")] {
        let output = Some(Output { path: bytes(&path), append, marker: Some("mark".into()), ..Output::default() });
        let job = Launch { output, ..node.job("echo new") };
        node.output_of(job);
        assert_eq!(fs::read_to_string(&path).unwrap(), expected);
    }
}

#[test]
fn a_repeated_launch_runs_once() {
    let mut node = Node::start();
    let job = node.job("echo >>count");
    let run = node.launch(job.clone());
    node.launch(job.clone());
    node.ending(run);
    node.launch(job);
    let job = node.job("sleep 0.1; cat count");
    assert_eq!(node.output_of(job), "\n");
}

#[test]
fn hundreds_of_short_runs_each_end_with_their_own_status() {
    let mut node = Node::start();
    for round in 0..50 {
        let launch = |slot| {
            let job = node.command(&["sh", "-c", &format!("exit {}", round + slot)]);
            (node.launch(job), round + slot)
        };
        for (run, code) in [0, 50, 100, 150].map(launch) {
            assert_eq!(node.ending(run).outcome, exited(code));
            node.send(Command::Forget { run });
        }
    }
    node.reconnect();
    assert_eq!(node.hello.runs, []);
}

#[test]
fn stop_sends_term_to_every_process_and_writes_its_line() {
    let mut node = Node::start();
    let job = node.job("trap 'wait; exit 7' TERM; sh -c 'echo ready; exec sleep 600' & wait");
    let (run, _) = node.begin(job);
    node.first_line(run);
    node.send(Command::Note { run, text: "a note".into() });
    node.send(Command::Stop { run, cause: Cause::Cancelled, line: Some("cancelled".into()) });
    node.send(Command::Stop { run, cause: Cause::LeaseLost, line: Some("again".into()) });
    assert_eq!(node.ending(run).outcome, Outcome::Exited { status: Status::Code(7), cause: Some(Cause::Cancelled) });
    assert!(node.output(run).contains("a note\n") && node.output(run).contains("cancelled\n"));
    assert!(!node.output(run).contains("again"));
}

#[test]
fn a_job_that_ignores_its_time_limit_is_killed_after_the_grace() {
    let mut node = Node::start();
    let job = Launch { time_limit: Some(Duration::from_secs(2)), ..node.job("trap '' TERM; exec sleep 600") };
    let start = std::time::Instant::now();
    let (ending, output) = node.finish(job);
    assert!(start.elapsed() >= GRACE);
    assert_eq!(ending.outcome, stopped(9, Cause::TimeLimit));
    assert_eq!(output, "peerq: stopping the job: its time limit of 0:00:02 is up\n");
}

#[test]
fn a_signal_sent_before_the_start_waits_for_it() {
    let mut node = Node::start();
    let job = node.command(&["sleep", "600"]);
    let run = node.launch(job);
    node.send(Command::Signal { run, signal: -5, reach: Reach::All });
    node.send(Command::Signal { run, signal: libc::SIGUSR1, reach: Reach::First });
    assert_eq!(node.ending(run).outcome, Outcome::Exited { status: Status::Signal(libc::SIGUSR1), cause: None });
}

#[test]
fn extreme_values_are_borne() {
    let mut node = Node::start();
    let mut job = node.job("echo fine");
    (job.time_limit, job.deadline) = (Some(Duration::MAX), Some(u64::MAX));
    (job.umask, job.grace, job.run) = (Some(u32::MAX), Duration::MAX, u64::MAX);
    job.resource_limits = vec![(ResourceLimit::OpenFiles, u64::MAX), (ResourceLimit::Stack, u64::MAX)];
    job.limits =
        Limits { cores: Some(u32::MAX), memory_bytes: Some(u64::MAX), processes: Some(u32::MAX), ..Limits::default() };
    let run = node.launch(job);
    node.send(Command::Note { run, text: "é".repeat(100_000) });
    assert_eq!(node.ending(run).outcome, exited(0));
}
