//! A job's output, read from any node.

use std::{fs::File, process::Stdio};

use crate::support::{AWAIT_GO, Cluster, Outcome, has_root};

#[test]
fn output_is_read_with_no_shared_file_system() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::of(1);
    cluster.admit(cluster.prepare("b", &[]).with_mounts(&format!("mount -t tmpfs own {}", cluster.work.display())));
    let id = cluster[0].submit(&["--on", "b"], "seq 200000");
    cluster[0].finished(&id);
    assert!(!cluster.work.join(format!("slurm-{id}.out")).exists());
    let expected: String = (1..=200_000).map(|line| format!("{line}\n")).collect();
    assert!(cluster[0].run(&["logs", &id]).ok() == expected);
    cluster[1].kill();
    cluster[0].await_node("b", "down");
    cluster[0].run(&["logs", &id]).refused("the output is on b, which does not answer");
}

#[test]
fn following_waits_for_the_start_outlasts_a_restart_and_ends_with_the_job() {
    let cluster = Cluster::of(3);
    let blocker = cluster[0].submit(&["--on", "b", "--cpus", "4"], AWAIT_GO);
    cluster[0].await_state(&blocker, "running");
    let id = cluster[0].submit(&["--on", "b"], &format!("echo one; {AWAIT_GO}; echo two"));
    let early = cluster[2].run(&["logs", &id]);
    assert!(early.out.is_empty() && early.err.contains("has not started yet"), "{early:?}");

    let seen = File::create(cluster.work.join("seen")).unwrap();
    let follower = cluster[2].command(&["logs", "-f", &id]).stdout(seen).stderr(Stdio::piped()).spawn().unwrap();
    cluster[0].run(&["cancel", &blocker]).ok();
    assert_eq!(cluster.await_line("seen"), "one");
    cluster[1].kill();
    cluster[1].start();
    cluster.write("go", "");
    Outcome::of_child(follower).ok();
    assert_eq!(cluster.read("seen"), "one\ntwo\n");
}

#[test]
fn an_array_is_read_whole_or_by_task() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--array", "1-9", "--cpus", "4"], "echo task $PEERQ_TASK_ID");
    cluster[1].finished(&id);
    assert_eq!(cluster[1].run(&["logs", &id]).ok(), (1..=9).map(|task| format!("task {task}\n")).collect::<String>());
    assert_eq!(cluster[1].run(&["logs", &format!("{id}_4")]).ok(), "task 4\n");
    cluster[1].run(&["logs", &format!("{id}_10")]).refused("has no task 10");
}

#[test]
fn a_named_output_file_starts_empty_and_a_removed_one_is_reported() {
    let cluster = Cluster::of(1);
    cluster.write("result", "from an earlier job\n");
    let id = cluster[0].submit(&["--output", "result"], "echo new");
    cluster[0].finished(&id);
    assert_eq!(cluster[0].run(&["logs", &id]).ok(), "new\n");
    std::fs::remove_file(cluster.work.join("result")).unwrap();
    cluster[0].run(&["logs", &id]).refused("No such file");
}

#[test]
fn the_last_lines_of_a_failed_job_outlast_its_file_and_its_node() {
    let cluster = Cluster::of(3);
    let id = cluster[0].submit(&["--on", "c", "--output", "log"], "seq 1000; echo broken >&2; exit 1");
    cluster[0].finished(&id);
    assert!(cluster[0].run(&["logs", &id]).ok().starts_with("1\n2\n"));
    std::fs::remove_file(cluster.work.join("log")).unwrap();
    let tail: String = (982..=1000).map(|line| format!("{line}\n")).chain(["broken\n".into()]).collect();
    let check = |options: &[&str]| {
        let outcome = cluster[0].run(&[&["logs", &id], options].concat());
        assert!(outcome.out == tail && outcome.err.contains("last lines") && outcome.code == Some(1), "{outcome:?}");
    };
    check(&[]);
    cluster[2].kill();
    cluster[0].await_node("c", "down");
    check(&[]);
    check(&["--follow"]);
}
