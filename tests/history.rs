//! `peerq history` and `peerq usage`, which read the cluster's records.

use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, has_root, until, until_equal};

/// These keys of each attempt, with spaces between.
fn attempts(node: &Node, options: &[&str], keys: &[&str]) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let line = |attempt: &Value| keys.iter().map(|key| text(&attempt[key])).collect::<Vec<_>>().join(" ");
    node.json(&[&["history"], options].concat())["attempts"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn any_node_tells_what_ran_everywhere_even_on_a_node_that_has_gone() {
    let cluster = Cluster::of(3);
    for (node, shell) in [("b", "true"), ("c", "exit 3")] {
        cluster[0].finished(&cluster[0].submit(&["--on", node, "--name", &format!("on-{node}")], shell));
    }
    let unrun = cluster[0].submit(&["--hold", "--name", "unrun"], "true");
    cluster[0].run(&["cancel", &unrun]).ok();
    let keys = ["name", "node", "state", "exit_code"];
    let all = ["on-b b completed 0", "on-c c failed 3", "unrun null cancelled null"];
    cluster.nodes.iter().for_each(|node| until_equal(|| attempts(node, &[], &keys), all));
    assert_eq!(cluster[1].json(&["usage"])["usage"][0]["attempts"], 2);

    let usage = cluster[0].json(&["usage"])["usage"].take();
    let check = || {
        assert_eq!(attempts(&cluster[0], &[], &keys), all);
        assert_eq!(cluster[1].json(&["usage"])["usage"], usage);
    };
    cluster[2].kill();
    check();
    cluster[2].start();
    cluster.await_voters(3);
    cluster[2].await_node("a", "up");
    cluster[2].run(&["leave"]).ok();
    until_equal(|| cluster[0].view_of("c"), Value::Null);
    check();
}

#[test]
fn a_long_history_comes_in_pages_with_each_task_once() {
    let cluster = Cluster::of(2);
    cluster[0].finished(&cluster[0].submit(&["--array", "1-1100", "--output", "/dev/null"], "true"));
    let listed = attempts(&cluster[1], &["--limit", "5000"], &["task"]);
    let mut tasks: Vec<u32> = listed.iter().map(|task| task.parse().unwrap()).collect();
    tasks.sort_unstable();
    assert_eq!(tasks, (1..=1100).collect::<Vec<_>>());
    assert_eq!(attempts(&cluster[0], &["--limit", "7"], &["task"]), listed[1093..]);
    assert!(cluster[0].run(&["history"]).err.contains("the latest 50"));
    assert_eq!(cluster[1].json(&["usage"])["usage"][0]["attempts"], 1100);
}

#[test]
fn usage_goes_by_user_account_and_range_and_counts_what_still_runs() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run(&["set", "account", "lab", "shares=1"]).ok();
    node.finished(node.run_as(NOBODY, &["submit", "--account", "lab", "--cpus", "3", "--", "sleep", "1"]).ok().trim());
    let ran = node.json(&["history"])["attempts"][0].clone();
    node.await_samples(&node.submit(&[], AWAIT_GO), 1);

    let usage = |options: &[&str]| node.json(&[&["usage"], options].concat())["usage"].as_array().unwrap().clone();
    let seconds = |row: &Value| row["core_hours_held"].as_f64().unwrap() * 3600.0;
    let lab = usage(&["--account", "lab"]);
    assert_eq!((lab.len(), &lab[0]["user"], &lab[0]["type"]), (1, &json!("nobody"), &Value::Null));
    assert!((seconds(&lab[0]) - 3.0 * ran["seconds"].as_f64().unwrap()).abs() < 0.01, "{lab:?} {ran}");
    assert!(seconds(&usage(&["--user", "root"])[0]) >= 1.0);
    assert_eq!((usage(&[]).len(), usage(&["--by", "type"]).len()), (2, 1));
    assert_eq!(usage(&["--until", ran["ended"].as_str().unwrap()]), lab);
    assert_eq!(usage(&["--until", "2020-01-01"]).len() + attempts(node, &["--user", "root"], &[]).len(), 0);

    node.run(&["usage", "--since", "soon"]).refused("give a date");
    node.run(&["history", "--since", "1d", "--until", "2d"]).refused("not before");
    node.run_as(NOBODY, &["set", "retention", "1s"]).refused("only an admin");
}

#[test]
fn a_name_stays_text_in_the_terminal_and_in_csv() {
    let cluster = Cluster::of(1);
    let name = "=cmd|\"a\",\n\x1b[2J";
    cluster[0].finished(&cluster[0].submit(&["--name", name], "true"));
    assert_eq!(attempts(&cluster[0], &[], &["name"]), [name]);
    let (table, csv) = (cluster[0].run(&["history"]).ok(), cluster[0].run(&["history", "--csv"]).ok());
    assert!(table.lines().count() == 2 && !table.contains('\x1b'), "{table}");
    let [header, row] = csv.lines().collect::<Vec<_>>()[..] else { panic!("{csv}") };
    assert!(
        header.starts_with("id,task,attempt,name,") && row.starts_with(r#"11,,1,"'=cmd|""a"",\n\u{1b}[2J","#),
        "{csv}"
    );
    assert!(cluster[0].run(&["usage", "--csv", "--by", "user"]).ok().starts_with("user,attempts,gpu_hours_held,"));
}

#[test]
fn what_is_older_than_the_retention_is_deleted() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.submit(&[], AWAIT_GO);
    node.await_samples(&id, 1);
    cluster.write("go", "");
    node.finished(&id);
    let stored = || {
        node.stop();
        let count = |(file, query): (&str, &str)| -> u32 {
            rusqlite::Connection::open(node.dir.join(file)).unwrap().query_row(query, [], |row| row.get(0)).unwrap()
        };
        let of_jobs = "SELECT count(*) FROM records WHERE job > 0";
        let rows = [("records.db", of_jobs), ("store.db", "SELECT count(*) FROM traces")].map(count);
        node.start();
        rows
    };
    assert_eq!((stored(), attempts(node, &[], &["id"])), ([2, 1], vec![id]));
    assert_eq!(node.json(&["set"])["retention_s"], 400 * 86_400);
    node.run(&["set", "retention", "1s", "--yes"]).ok();
    until("an empty history", || attempts(node, &[], &[]).is_empty());
    assert!(node.run(&["usage", "--since", "1d"]).err.contains("set retention"));
    until_equal(stored, [0, 0]);
}

#[test]
fn an_attempt_that_died_with_its_machine_is_not_charged_for_the_outage() {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&["--no-requeue"], &format!("echo >started; {AWAIT_GO}"));
    cluster.await_line("started");
    let started_ms = cluster[0].await_state(&id, "running")["started_ms"].as_u64().unwrap();
    cluster[0].await_samples(&id, 1);
    cluster[0].crash();
    let now_ms = || UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
    let off_ms = now_ms();
    until("an outage as long as the run", || now_ms() - off_ms > off_ms - started_ms);
    cluster[0].start();
    assert_eq!(cluster[0].finished(&id)["state"], "lost");
    let charged_s = cluster[0].report(&id)["used"]["seconds"].as_f64().unwrap();
    assert!(charged_s * 1e3 <= (off_ms - started_ms) as f64, "{charged_s} s");
}
