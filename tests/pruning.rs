//! Finished jobs leave the queue, and every command still works on them until the retention is over.

use std::{fs, os::unix::fs::PermissionsExt, process::Stdio};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, Node, Outcome, signal, until, until_equal};

fn ids(jobs: &Value) -> Vec<String> {
    jobs.as_array().unwrap().iter().map(|job| job["id"].to_string()).collect()
}

#[test]
fn a_job_that_has_left_the_queue_works_with_every_command_on_every_node() {
    let mut cluster = Cluster::forgetful(3, &[]);
    let done = cluster[0].submit(&["--name", "first", "--exclusive", "--comment", "a remark"], "echo hello");
    let failed = cluster[1].submit(&["--name", "second"], "exit 7");
    let before = cluster[0].finished(&done);
    cluster[0].finished(&failed);
    cluster.await_pruning();
    cluster.admit(cluster.prepare("late", &[]).forgetful());

    for node in &cluster.nodes {
        let job = node.show(&done);
        assert_eq!(job, before);
        assert_eq!([&job["cpus"], &job["given_cpus"], &job["comment"]], [&Value::Null, &json!(4), &json!("a remark")]);
        assert_eq!((&job["command"], &job["attempts"][0]["cpus"]), (&json!(["sh", "-c", "echo hello"]), &json!(4)));
        assert_eq!(node.run(&["logs", &done]).ok(), "hello\n");
        assert_eq!(node.run(&["logs", "--follow", &done]).ok(), "hello\n");
        assert_eq!(node.json(&["report", &done])["state"], "completed");
        assert!(node.run(&["why", &failed]).ok().contains("status 7"));
        node.run(&["wait", &done]).ok();
        assert_eq!(node.finished(&failed)["exit_code"], 7);
        let listing = node.shell(&format!("sacct -nPX -j {done} -o JobID,State,AllocCPUS")).ok();
        assert_eq!(listing, format!("{done}|COMPLETED|4\n"));
        assert_eq!(ids(&node.json(&["jobs", "--all"])), [&*done, &*failed]);
        for command in [&["cancel"][..], &["hold"], &["signal", "TERM"]] {
            let outcome = node.run(&[command, &[&done]].concat());
            assert!(outcome.err.contains("already"), "{outcome:?}");
        }
        node.run(&["show", "991"]).refused("there is no job 991");
    }

    let node = &cluster[2];
    let dependents = [("--after-ok", &done), ("--after-ok", &failed), ("--after-not-ok", &failed)];
    let [met, unmet, on_failure] = dependents.map(|(option, id)| node.finished(&node.submit(&[option, id], "true")));
    assert_eq!([&met, &unmet, &on_failure].map(|job| &job["state"]), ["completed", "cancelled", "completed"]);
    assert_eq!(unmet["reason"], format!("it waited for job {failed} to complete, but that job ended as failed"));
}

#[test]
fn a_job_that_has_left_the_queue_still_gives_its_advice_without_its_runner() {
    let cluster = Cluster::forgetful(2, &[]);
    let id = cluster[0].submit(&["--on", "a", "--cpus", "3"], "sleep 8");
    cluster[0].finished(&id);
    cluster.await_pruning();
    cluster[0].crash();
    let like = cluster[1].finished(&cluster[1].submit(&["--like", &id], "true"));
    assert_eq!(json!([like["state"], like["cpus"]]), json!(["completed", 1]));
}

#[test]
fn the_tasks_of_an_array_outlast_the_queue() {
    let cluster = Cluster::forgetful(2, &[]);
    let shell = "echo task $PEERQ_TASK_ID; test $PEERQ_TASK_ID != 2";
    let id = cluster[0].submit(&["--array", "1-3", "--cpus", "2"], shell);
    cluster[1].finished(&id);
    cluster.await_pruning();

    let (node, second) = (&cluster[1], format!("{id}_2"));
    let task = node.show(&second);
    assert_eq!(json!([task["state"], task["exit_code"], task["given_cpus"]]), json!(["failed", 1, 2]));
    assert_eq!(node.run(&["logs", &id]).ok(), "task 1\ntask 2\ntask 3\n");
    assert_eq!([&second, &format!("{id}_3")].map(|task| node.run(&["wait", task]).code), [Some(1), Some(0)]);
    node.run(&["show", &format!("{id}_4")]).refused("its tasks are 1-3");

    let follower = node.shell(&format!("sbatch --parsable -a 1-3 -d aftercorr:{id} --wrap true")).ok();
    assert_eq!(node.finished(follower.trim())["array"]["states"], json!({ "completed": 2, "cancelled": 1 }));
    let again = node.finished(node.run(&["rerun", &id]).ok().trim());
    assert_eq!((again["array"]["count"].clone(), again["rerun_of"].to_string()), (json!(1), id));
}

#[test]
fn a_list_has_each_job_once_and_in_order_wherever_it_is_kept() {
    let cluster = Cluster::forgetful(1, &[]);
    let node = &cluster[0];
    let mut all: Vec<String> = ["old-1", "old-2", "other"].map(|name| node.submit(&["--name", name], "true")).into();
    all.iter().for_each(|id| drop(node.finished(id)));
    cluster.await_pruning();
    // A job that waits keeps the one beside it in the queue, though that has its record.
    all.extend([node.submit(&["--hold"], "true"), node.submit(&["--name", "old-3"], "false")]);
    node.finished(&all[4]);

    let listed = |options: &[&str]| ids(&node.json(&[&["jobs", "--all"], options].concat()));
    assert_eq!(listed(&[]), all);
    assert_eq!(listed(&["--name", "old-*"]), [&*all[0], &all[1], &all[4]]);
    assert_eq!(listed(&["--state", "completed"]), all[..3]);
    assert_eq!(listed(&["--limit", "2"]), all[2..]);
}

#[test]
fn a_failed_job_still_has_its_last_lines_when_its_file_and_its_node_have_gone() {
    let cluster = Cluster::forgetful(3, &[]);
    let id = cluster[0].submit(&["--on", "c", "--output", "log"], "seq 100; exit 1");
    cluster[0].finished(&id);
    let check = |why: &str| {
        let outcome = cluster[0].run(&["logs", &id]);
        assert!(outcome.err.contains(why) && outcome.err.contains("only the last lines"), "{outcome:?}");
        assert!(outcome.out.ends_with("\n99\n100\n") && !outcome.out.starts_with("1\n"), "{outcome:?}");
    };
    fs::rename(cluster.work.join("log"), cluster.work.join("moved")).unwrap();
    check("No such file");
    cluster.await_pruning();
    cluster[2].crash();
    cluster[0].await_node("c", "down");
    check("c, where the job ran, does not answer");
    cluster[0].run(&["forget", "c"]).ok();
    check("c, where the job ran, is no longer in the cluster");
    fs::rename(cluster.work.join("moved"), cluster.work.join("log")).unwrap();
    assert_eq!(cluster[0].run(&["logs", &id]).ok().lines().count(), 100);
}

#[test]
fn records_that_cannot_be_reached_are_not_taken_for_no_job() {
    let mut cluster = Cluster::forgetful(3, &[]);
    let id = cluster[0].submit(&[], "true");
    cluster[0].finished(&id);
    cluster.await_pruning();
    cluster.admit(cluster.prepare("d", &[]).forgetful());
    let node = &cluster[3];
    node.show(&id);
    for name in ["a", "b", "c"] {
        cluster.named(name).crash();
    }
    ["a", "b", "c"].iter().for_each(|name| node.await_node(name, "down"));

    node.run(&["show", &id]).refused("cannot tell whether");
    node.run(&["cancel", &id]).refused("cannot tell whether");
    node.run(&["submit", "--after-ok", &id, "--", "true"]).refused("cannot tell whether");
    assert_eq!(node.run(&["jobs", "--all"]).code, Some(1));
    // The others may have crashed before they had stored that d is a member.
    cluster[0].start();
    until_equal(|| node.run(&["wait", &id]).code, Some(0));
}

#[test]
fn a_wait_and_a_mail_outlast_the_pruning_of_their_job() {
    let mut cluster = Cluster::forgetful(3, &[]);
    let mailer = cluster.write("mailer", format!("#!/bin/sh\necho $PEERQ_EVENT >> {}/sent\n", cluster.work.display()));
    fs::set_permissions(&mailer, fs::Permissions::from_mode(0o755)).unwrap();
    let config = cluster.write("node.toml", format!("mailer = \"{mailer}\""));
    cluster.admit(cluster.prepare("d", &["--config", &config]).forgetful());
    let sleeper = &cluster[3];
    let id = sleeper.submit(&["--on", "a", "--mail", "end"], &format!("{AWAIT_GO}; exit 5"));
    let waiting = sleeper.command(&["wait", &id]).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    sleeper.await_state(&id, "running");

    signal(sleeper.pid(), Signal::SIGSTOP);
    cluster.write("go", "");
    cluster[0].finished(&id);
    until("the queue to drop the job", || cluster[0].ended_in_queue() == 0);
    signal(sleeper.pid(), Signal::SIGCONT);
    let waited = Outcome::of_child(waiting);
    assert!(waited.code == Some(1) && waited.err.contains("status 5"), "{waited:?}");
    assert_eq!(cluster.await_line("sent"), "failed");
}

#[test]
fn nodes_that_leave_one_after_another_take_no_record_along() {
    let mut cluster = Cluster::forgetful(1, &[]);
    let id = cluster[0].submit(&[], "echo early; exit 3");
    cluster[0].finished(&id);
    cluster.await_pruning();
    for (index, name) in ["b", "c"].into_iter().enumerate() {
        cluster.admit(cluster.prepare(name, &[]).forgetful());
        cluster[index].run(&["leave"]).ok();
        until("the daemon to exit", || !cluster[index].is_running());
    }
    let job = cluster[2].show(&id);
    assert_eq!(json!([job["exit_code"], job["nodes"], job["command"][2]]), json!([3, ["a"], "echo early; exit 3"]));
}

#[test]
fn after_the_retention_a_job_is_gone_from_every_node_and_is_refused_clearly() {
    let cluster = Cluster::of(3);
    let (first, second, absent) = (&cluster[0], &cluster[1], &cluster[2]);
    let id = first.submit(&["--array", "1-3", "--name", "long-forgotten"], "true");
    assert_eq!(absent.finished(&id)["state"], "completed");
    absent.stop();

    first.run(&["set", "retention", "1s", "--yes"]).ok();
    let is_gone = |node: &Node| node.run(&["jobs", "--all", "--json"]).ok().trim() == "[]";
    until("the job to be pruned", || is_gone(first) && is_gone(second));
    absent.start();
    until("the absent node to follow", || is_gone(absent));

    for node in [first, second, absent] {
        until("its record to go", || node.run(&["show", &id]).err.contains("no longer kept"));
        node.run(&["submit", "--after-ok", &id, "--", "true"]).refused("no longer kept");
        assert!(!node.run(&["history"]).ok().contains("long-forgotten"));
        assert_eq!(node.shell(&format!("sacct -n -j {id}")).out, "");
    }
    assert!(second.json(&["shares"]).as_array().unwrap().iter().any(|row| row["core_hours"].as_f64() > Some(0.0)));

    absent.stop();
    let store = rusqlite::Connection::open(absent.dir.join("store.db")).unwrap();
    let query = "SELECT count(*) FROM records WHERE instr(value, CAST('long-forgotten' AS BLOB))";
    assert_eq!(store.query_row(query, [], |row| row.get::<_, u32>(0)).unwrap(), 0);
}
