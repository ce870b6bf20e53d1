//! Jobs that wait for other jobs, or for a time.

use serde_json::json;

use crate::support::{AWAIT_GO, Cluster};

#[test]
fn each_kind_of_dependency_holds_across_origins() {
    let cluster = Cluster::of(3);
    let good = cluster[0].submit(&["--hold"], &format!("echo > started; {AWAIT_GO}; echo > ended"));
    let bad = cluster[1].submit(&[], &format!("{AWAIT_GO}; exit 1"));
    let after = |option: &str, ids: &str, shell: &str| cluster[2].submit(&[option, ids], shell);
    let start = after("--after-start", &good, "test ! -e go");
    let met = [
        after("--after-ok", &good, "test -e ended"),
        after("--after-not-ok", &bad, "test -e go"),
        after("--after-any", &format!("{good},{bad}"), "test -e ended"),
    ];
    let doomed = after("--after-ok", &bad, "echo > wrong");
    let unmet = [
        (
            after("--after-ok", &doomed, "echo > wrong"),
            format!("job {doomed} to complete, but that job ended as cancelled"),
        ),
        (after("--after-start", &doomed, "echo > wrong"), "but that job ended without starting".into()),
        (after("--after-not-ok", &good, "echo > wrong"), "but that job completed".into()),
        (doomed, format!("job {bad} to complete, but that job ended as failed")),
    ];
    cluster[0].await_reason(&start, &format!("waiting for job {good} to start"));
    cluster[1].run(&["release", &good]).ok();
    cluster[0].run(&["wait", &start]).ok();
    cluster.write("go", "");
    met.iter().for_each(|id| drop(cluster[0].run(&["wait", id]).ok()));
    for (id, reason) in unmet {
        let job = cluster[1].finished(&id);
        assert!(job["state"] == "cancelled" && job["reason"].as_str().unwrap().contains(&reason), "{job}");
    }
    assert_eq!(cluster.read("wrong"), "");
    cluster[0].run(&["submit", "--after-ok", "991", "--", "true"]).refused("there is no job 991");
}

#[test]
fn an_array_follows_another_task_by_task() {
    let cluster = Cluster::of(2);
    let shell = format!("case $PEERQ_TASK_ID in 2) exit 1;; 3) {AWAIT_GO};; esac; echo > made-$PEERQ_TASK_ID");
    let first = cluster[0].submit(&["--array", "1-4"], &shell);
    let second = cluster[1].submit(&["--array", "1-4", "--after-each", &first], "test -e made-$PEERQ_TASK_ID");
    cluster[0].run(&["wait", &format!("{second}_1"), &format!("{second}_4")]).ok();
    assert_eq!(cluster[0].finished(&format!("{second}_2"))["state"], "cancelled");
    assert_eq!(cluster[0].show(&format!("{second}_3"))["state"], "pending");
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&second)["array"]["states"], json!({"completed": 3, "cancelled": 1}));
    let longer = cluster[0].submit(&["--array", "1-5", "--after-each", &first], "true");
    assert_eq!(cluster[0].finished(&longer)["array"]["states"], json!({"completed": 3, "cancelled": 2}));
}

#[test]
fn singletons_run_one_at_a_time_even_when_submitted_at_once() {
    let cluster = Cluster::of(3);
    let submits = (0..8).map(|_| {
        let mut submit = cluster[0].command(&["submit", "--singleton", "--", "flock", "-n", "lock", "sleep", "0.2"]);
        std::thread::spawn(move || crate::support::Outcome::of(&mut submit).ok())
    });
    for id in submits.collect::<Vec<_>>() {
        cluster[1].run(&["wait", id.join().unwrap().trim()]).ok();
    }
    cluster[0].occupy("--name one");
    cluster[0].run(&["run", "--name", "other", "--singleton", "--", "true"]).ok();
}

#[test]
fn a_job_begins_no_sooner_than_it_says() {
    let cluster = Cluster::of(1);
    let later = cluster[0].submit(&["--begin", "+1h"], "true");
    let job = cluster[0].finished(&cluster[0].submit(&["--begin", "+2s"], "true"));
    // The time was read a moment before the submit.
    assert!(job["started_ms"].as_u64().unwrap() >= cluster[0].show(&later)["submitted_ms"].as_u64().unwrap() + 2000);
    cluster[0].await_reason(&later, "waiting for its begin time, which is in 59m");
}
