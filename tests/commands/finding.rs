//! `jobs` and `history` find jobs by id, name, state, node and folder, and list an array's tasks.

use std::fs;

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, Node, Outcome, until_equal};

/// These keys of each row of `jobs` or `history`, with spaces between.
#[track_caller]
fn rows(node: &Node, line: &str, keys: &[&str]) -> Vec<String> {
    let answer = node.json(&line.split(' ').collect::<Vec<_>>());
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let row = |row: &Value| keys.iter().map(|key| text(&row[key])).collect::<Vec<_>>().join(" ");
    answer.get("attempts").unwrap_or(&answer).as_array().unwrap().iter().map(row).collect()
}

#[test]
fn jobs_and_history_take_the_same_filters() {
    let cluster = Cluster::of(2);
    let mut ids = Vec::new();
    for (name, node, dir, shell) in
        [("fit-1", "a", "lab", "true"), ("fit-2", "b", "lab/deep", "exit 3"), ("100%_fit", "a", "label", "kill $$")]
    {
        fs::create_dir_all(cluster.work.join(dir)).unwrap();
        let mut submit = cluster[0].command(&["submit", "--name", name, "--on", node, "--", "sh", "-c", shell]);
        ids.push(Outcome::of(submit.current_dir(cluster.work.join(dir))).ok().trim().to_string());
        cluster[1].finished(ids.last().unwrap());
    }
    std::os::unix::fs::symlink("lab", cluster.work.join("link")).unwrap();
    let by_id = format!("{} {}", ids[2], ids[0]);
    for (options, expected) in [
        (&*by_id, &["fit-1", "100%_fit"][..]),
        ("--name fit-*", &["fit-1", "fit-2"]),
        ("--name fit-? --name 100%*", &["fit-1", "fit-2", "100%_fit"]),
        ("--name fit", &[]),
        ("--name %", &[]),
        ("--state FAILED", &["fit-2", "100%_fit"]),
        ("--state cd,Timeout", &["fit-1"]),
        ("--node B", &["fit-2"]),
        ("--dir lab", &["fit-1", "fit-2"]),
        ("--dir ./link/deep/", &["fit-2"]),
        ("--dir lab --state failed --node a", &[]),
        ("--user nobody", &[]),
    ] {
        for verb in ["history", "jobs --all"] {
            assert_eq!(rows(&cluster[1], &format!("{verb} {options}"), &["name"]), expected, "{verb} {options}");
        }
    }

    let held = cluster[1].submit(&["--name", "fit-3", "--hold"], "true");
    assert_eq!(rows(&cluster[1], "jobs --name fit-*", &["id"]), [held]);
    assert_eq!(rows(&cluster[1], "jobs --state failed,pd", &["name"]), ["fit-2", "100%_fit", "fit-3"]);
    assert!(cluster[1].run(&["jobs", "--name", "other"]).err.contains("--all adds"));
}

#[test]
fn a_filter_that_cannot_be_meant_is_refused() {
    let cluster = Cluster::of(1);
    for verb in ["jobs", "history"] {
        cluster[0].run(&[verb, "--state", "broken"]).refused("pending, running");
        cluster[0].run(&[verb, "--node", ""]).refused("node");
        cluster[0].run(&[verb, "--limit", "0"]).refused("1..=1000000");
        cluster[0].run(&[verb, "--name", &"*".repeat(2000)]).refused("at most 1024 bytes");
        cluster[0].run(&[verb, "train.sh"]).refused("a job's id");
        cluster[0].run(&[verb, "991"]).refused("no job 991");
    }
    cluster[0].run(&["jobs", "--state", "requeued"]).refused("peerq history --state requeued");
}

#[test]
fn a_limit_leaves_out_only_the_earliest_ended_jobs_and_says_so() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.submit(&["--hold", "--name", "waits"], "true");
    for name in ["one", "two", "three"] {
        node.finished(&node.submit(&["--name", name], "true"));
    }
    assert_eq!(rows(node, "jobs --all --limit 2", &["name"]), ["waits", "two", "three"]);
    assert!(node.run(&["jobs", "--all", "--limit", "2"]).err.contains("the latest 2; --limit"));
    assert_eq!(node.run(&["jobs", "--all", "--limit", "3"]).err, "");
}

#[test]
fn an_arrays_tasks_are_listed_each_with_its_own_ending() {
    let cluster = Cluster::of(2);
    let shell = format!("[ $PEERQ_TASK_ID -lt 30 ] || {{ {AWAIT_GO}; }}; exit $((PEERQ_TASK_ID % 20))");
    let (node, id) = (&cluster[1], cluster[0].submit(&["--array", "0-50:10%1", "--on", "b"], &shell));
    node.await_state(&format!("{id}_30"), "running");
    let (keys, line) = (["task", "state", "exit_code", "nodes"], format!("jobs {id}"));
    let expected = [
        r#"0 completed 0 ["b"]"#,
        r#"10 failed 10 ["b"]"#,
        r#"20 completed 0 ["b"]"#,
        r#"30 running null ["b"]"#,
        "null pending null []",
    ];
    until_equal(|| rows(node, &line, &keys), expected);
    assert_eq!(node.json(&["jobs", &id])[4]["array"]["states"], json!({ "pending": 2 }));
    let table = node.run(&["jobs", &id]).ok();
    assert!(table.contains(&format!("\n{id}_10 ")) && table.contains(&format!("\n{id}_[40-50:10] ")), "{table}");
    assert_eq!(rows(node, "jobs", &["task", "state"]), ["null running"]);
    assert_eq!(rows(node, "jobs --tasks --state failed", &["task"]), ["10"]);

    cluster.write("go", "");
    node.finished(&id);
    for verb in ["jobs", "history"] {
        assert_eq!(rows(node, &format!("{verb} {id} --state completed"), &["task"]), ["0", "20", "40"]);
        assert_eq!(rows(node, &format!("{verb} {id}_30 {id}_0"), &["task", "exit_code"]), ["0 0", "30 10"]);
        assert_eq!(rows(node, &format!("{verb} {id} --limit 2"), &["task"]), ["40", "50"]);
        assert_eq!(rows(node, &format!("{verb} {id} --node a"), &["task"]), [""; 0]);
    }
}

#[test]
fn the_tasks_of_a_huge_array_are_listed_within_the_limit() {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&["--array", "1-1000000", "--hold"], "true");
    assert_eq!(rows(&cluster[0], &format!("jobs {id}"), &["state"]), ["pending"]);
    cluster[0].run(&["cancel", &id]).ok();
    cluster[0].finished(&id);
    let listed = rows(&cluster[0], &format!("jobs {id} --limit 2"), &["task", "state"]);
    assert_eq!(listed, ["999999 cancelled", "1000000 cancelled"]);
}

#[test]
fn a_multi_node_job_has_one_row_with_its_own_state_whichever_of_its_nodes_is_named() {
    let cluster = Cluster::of(3);
    cluster[0].finished(&cluster[0].submit(&["--nodes", "2", "--on", "a,b"], "true"));
    for (nodes, count) in [("a", 1), ("b", 1), ("a,b", 1), ("c", 0)] {
        assert_eq!(rows(&cluster[2], &format!("history --node {nodes}"), &["state"]), vec!["completed"; count]);
    }
}
