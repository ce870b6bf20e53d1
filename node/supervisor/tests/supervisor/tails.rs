//! The last lines of a failed run's output.

use std::{fs, os::unix::fs::PermissionsExt};

use peerq_supervisor::protocol::*;

use crate::harness::*;

fn tail_of(ending: &Ending) -> &str {
    str::from_utf8(&ending.tail).unwrap()
}

fn numbers(range: std::ops::RangeInclusive<u32>) -> String {
    range.map(|number| format!("{number}\n")).collect()
}

#[test]
fn only_a_run_that_fails_has_a_tail() {
    let mut node = Node::start();
    for (script, expected) in [
        ("seq 100000; exit 3", numbers(99_981..=100_000)),
        ("echo dying; kill -9 $$", "dying\n".into()),
        ("seq 100", String::new()),
    ] {
        let job = node.job(script);
        assert_eq!(tail_of(&node.finish(job).0), expected, "{script}");
    }
    let stops = [(Cause::Cancelled, ""), (Cause::TimeLimit, "working\nwhy\n")];
    for (cause, expected) in stops {
        let job = node.job("echo working; exec sleep 600");
        let (run, _) = node.begin(job);
        node.first_line(run);
        node.send(Command::Stop { run, cause, line: Some("why".into()) });
        assert_eq!(tail_of(&node.ending(run)), expected);
    }
}

#[test]
fn the_error_file_comes_last_and_one_file_is_never_repeated() {
    let mut node = Node::start();
    let error = Some(Output { path: bytes(node.work.join("errors")), ..Output::default() });
    let job = Launch { error, ..node.job("seq 201 300 >&2; seq 100; exit 1") };
    assert_eq!(tail_of(&node.finish(job).0), numbers(96..=100) + &numbers(286..=300));

    let mut job = node.job("echo out; echo err >&2; exit 1");
    job.error = job.output.clone();
    assert_eq!(tail_of(&node.finish(job).0), "out\nerr\n");
}

#[test]
fn a_tail_waits_in_the_folder_and_the_environment_never_does() {
    let mut node = Node::start();
    let mut job = node.job("until [ -e go ]; do sleep 0.01; done; echo last; exit 1");
    job.env.push((bytes("TOKEN"), bytes("a-secret-token")));
    let (run, _) = node.begin(job);
    let holds_secret = |node: &Node| {
        let files = walkdir::WalkDir::new(&node.dir).into_iter().flatten().filter(|it| it.file_type().is_file());
        files.filter_map(|it| fs::read(it.path()).ok()).any(|it| it.windows(14).any(|part| part == b"a-secret-token"))
    };
    assert!(!holds_secret(&node));
    node.control = None;
    fs::write(node.work.join("go"), "").unwrap();
    eventually("it is saved", || fs::metadata(node.dir.join(format!("result-{run}"))).is_ok_and(|it| it.len() > 0));
    assert!(!holds_secret(&node));
    node.crash();
    node.replace();
    let [(_, State::Ended(ending))] = &node.hello.runs[..] else { panic!("{:?}", node.hello.runs) };
    assert_eq!(tail_of(ending), "last\n");
}

#[test]
fn a_tail_is_only_what_its_user_may_read_from_a_regular_file() {
    if lacks_root() {
        return;
    }
    let mut node = Node::start();
    for (name, mode) in [("closed", 0o640), ("open", 0o644)] {
        fs::write(node.work.join(name), name).unwrap();
        fs::set_permissions(node.work.join(name), fs::Permissions::from_mode(mode)).unwrap();
    }
    for (replace, expected) in [("ln -s open", "open"), ("ln -s closed", ""), ("mkfifo", ""), ("ln -s /dev/zero", "")] {
        let mut job = Launch { user: user(NOBODY), ..node.job("") };
        job.script = Some(bytes(format!("rm {0}.out && {replace} {0}.out && exit 7", job.run)));
        let run = node.launch(job);
        let ending = node.ending(run);
        assert_eq!((tail_of(&ending), &ending.outcome), (expected, &exited(7)), "{replace}");
    }
}
