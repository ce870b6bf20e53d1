//! `--retries` runs a task that failed again, under the same id.

use serde_json::json;

use super::words;
use crate::support::Cluster;

#[test]
fn a_task_is_retried_until_it_completes_or_has_no_retries_left() {
    let cluster = Cluster::of(2);
    let shell = "echo $PEERQ_ATTEMPT >> ran$PEERQ_TASK_ID; [ $PEERQ_ATTEMPT = $PEERQ_TASK_ID ] || exit 7";
    let id = cluster[0].submit(&words("--array 1-4 --retries 2"), shell);
    let job = cluster[1].finished(&id);
    assert_eq!((&job["array"]["states"], &job["retries"]), (&json!({ "completed": 3, "failed": 1 }), &json!(2)));
    assert_eq!(
        ["ran1", "ran2", "ran3", "ran4"].map(|it| cluster.read(it)),
        ["1\n", "1\n2\n", "1\n2\n3\n", "1\n2\n3\n"]
    );
    let tasks = cluster[1].json(&["jobs", &id]);
    let endings: Vec<_> = tasks.as_array().unwrap().iter().map(|it| json!([it["attempt"], it["exit_code"]])).collect();
    assert_eq!(json!(endings), json!([[1, 0], [2, 0], [3, 0], [3, 7]]));
    assert_eq!(cluster[1].json(&["history", &id])["attempts"].as_array().unwrap().len(), 9);
    assert!(cluster[1].run(&["show", &id]).ok().contains("up to 2"));
}

#[test]
fn a_signal_is_retried_but_not_a_timeout_or_a_cancel() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let killed = node.submit(&words("--retries 1"), "[ $PEERQ_ATTEMPT = 2 ] || kill -9 $$");
    let dependent = node.submit(&["--after-ok", &killed], "true");
    let (slow, cancelled) = (node.submit(&words("--retries 3 --time 1s"), "sleep 600"), node.occupy("--retries 3"));
    node.run(&["cancel", &cancelled]).ok();
    let endings =
        [killed, dependent, slow, cancelled].map(|id| node.finished(&id)).map(|it| json!([it["state"], it["attempt"]]));
    assert_eq!(json!(endings), json!([["completed", 2], ["completed", 1], ["timeout", 1], ["cancelled", 1]]));
}

#[test]
fn retries_show_in_a_dry_run_and_are_refused_where_they_cannot_work() {
    let cluster = Cluster::of(1);
    let run = |line: &str| cluster[0].run(&words(&format!("{line} -- true")));
    assert!(run("submit --retries 4 --dry-run --json").ok().contains(r#""retries":4"#));
    run("submit --retries 101").refused("0..=100");
    run("submit --retries -1").refused("0..=100");
    run("submit --retries 1 --no-requeue").refused("--retries goes with neither");
    run("run --retries 1").refused("--retries goes with neither");
}
