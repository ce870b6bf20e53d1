//! An array's tasks, one by one.

use serde_json::json;

use crate::support::{AWAIT_GO, Cluster};

#[test]
fn tasks_are_cancelled_and_shown_one_by_one() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--array", "0-50:10%2"], &format!("echo $PEERQ_TASK_ID >> ran; {AWAIT_GO}"));
    let task = |index: u32| format!("{id}_{index}");
    cluster.await_lines("ran", 2);
    cluster[1].run(&["cancel", &format!("{id}_[15-40]")]).ok();
    cluster[1].run(&["cancel", &task(0)]).ok();
    assert_eq!(cluster[1].finished(&task(0))["exit_code"], 143);
    assert_eq!(cluster.await_lines("ran", 3)[2], "50");
    let shown = cluster[1].await_state(&task(50), "running");
    assert_eq!((&shown["task"], shown["nodes"].as_array().unwrap().len()), (&50.into(), 1));
    assert_eq!(cluster[1].show(&task(30))["state"], "cancelled");
    cluster[1].run(&["cancel", &task(7)]).refused("has no such task");
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["array"]["states"], json!({"completed": 2, "cancelled": 4}));
}

#[test]
fn any_of_a_million_tasks_can_be_asked_about() {
    let cluster = Cluster::of(2);
    let id = cluster[0].submit(&["--array", "1-1000000%1", "--hold"], "echo $PEERQ_TASK_ID >> ran");
    cluster[1].run(&["cancel", &format!("{id}_2-999998")]).ok();
    assert_eq!(cluster[1].show(&format!("{id}_999999"))["state"], "pending");
    cluster[1].run(&["release", &id]).ok();
    assert_eq!(cluster[1].finished(&format!("{id}_1000000"))["state"], "completed");
    assert_eq!(cluster.read("ran"), "1\n999999\n1000000\n");
    assert_eq!(cluster[1].show(&format!("{id}_500000"))["state"], "cancelled");
}

#[test]
fn one_command_reruns_only_the_tasks_that_failed() {
    let cluster = Cluster::of(2);
    let shell = "test -e mended && echo $PEERQ_TASK_ID >> again || exit $((PEERQ_TASK_ID % 4 == 0))";
    let id = cluster[0].submit(&["--array", "2-200:2", "-o", "/dev/null"], shell);
    assert_eq!(cluster[1].finished(&id)["array"]["states"], json!({"completed": 50, "failed": 50}));
    cluster.write("mended", "");
    cluster[0].kill();
    cluster[0].start();
    cluster[1].await_node("a", "up");
    let second = cluster[1].run(&["rerun", &id, "--time", "1h"]).ok().trim().to_string();
    assert_eq!(cluster[1].finished(&second)["time_limit_s"], 3600);
    let mut again: Vec<u32> = cluster.await_lines("again", 50).iter().map(|line| line.parse().unwrap()).collect();
    again.sort();
    assert_eq!(again, (4..=200).step_by(4).collect::<Vec<_>>());
    let unfinished = cluster[1].submit(&["--array", "1-2", "--hold"], "true");
    cluster[1].run(&["rerun", &unfinished]).refused("no task of job");
}
