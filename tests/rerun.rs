//! `peerq rerun` and `scontrol requeue` make a new job of one that has ended.

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root, until_equal};

/// Returns the new job's id.
#[track_caller]
fn rerun(node: &Node, id: &str, options: &str) -> String {
    node.run(&[&["rerun", id][..], &options.split_whitespace().collect::<Vec<_>>()].concat()).ok().trim().into()
}

fn values(job: &Value, keys: &str) -> Value {
    keys.split(' ').map(|key| job[key].clone()).collect()
}

#[test]
fn a_failed_job_runs_again_with_its_own_script_and_environment_after_its_node_has_died() {
    let cluster = Cluster::of(3);
    let script = cluster.write("job.sh", format!("echo $1 $COLOUR >> ran; test -e mended\n# {}", "x".repeat(2000)));
    let mut submit = cluster[0].command(&["submit", "--not-on", "a", &script, "argument"]);
    let id = Outcome::of(submit.env("COLOUR", "red")).ok().trim().to_string();
    assert_eq!(cluster[1].finished(&id)["state"], "failed");
    cluster.write("job.sh", "echo another script >> ran");
    cluster.write("mended", "");
    cluster[0].kill();
    cluster[1].await_node("a", "down");

    let again = Outcome::of(cluster[1].command(&["rerun", &id]).env("COLOUR", "blue").current_dir("/"));
    let job = cluster[2].finished(again.ok().trim());
    assert_eq!(values(&job, "state name rerun_of"), json!(["completed", "job.sh", id.parse::<u64>().unwrap()]));
    assert_eq!(cluster.read("ran"), "argument red\nargument red\n");
    assert_eq!(cluster[2].show(&id)["state"], "failed");
}

#[test]
fn a_completed_job_gets_the_present_environment_and_its_owner_is_told() {
    let cluster = Cluster::of(1);
    let run = |words: &[&str], colour| Outcome::of(cluster[0].command(words).env("COLOUR", colour));
    let id = run(&["submit", "--", "sh", "-c", "echo $COLOUR >> ran"], "red").ok().trim().to_string();
    cluster[0].finished(&id);
    let again = run(&["rerun", &id], "blue");
    assert!(again.err.contains("has your present one"), "{again:?}");
    cluster[0].finished(again.ok().trim());
    assert_eq!(cluster.read("ran"), "red\nblue\n");
}

#[test]
fn options_change_only_what_they_name() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let options = "--name first --cpus 2 --mem-per-cpu 100 --time 1h --comment note --on a --preemptible --retries 1 \
                   --on-lost wait --lease 1m --priority -5 --output log";
    let id = node.submit(&options.split_whitespace().collect::<Vec<_>>(), "false");
    let kept = "comment on preemptible on_lost lease_s priority output workdir command";
    let changed = "name cpus mem_mib mem_rate time_limit_s retries layout";
    let first = node.finished(&id);
    let same = node.finished(&rerun(node, &id, ""));
    let other = node.finished(&rerun(node, &id, "--name second --cpus 3 --mem 1G -t 5 --retries 0"));
    assert_eq!([&same, &other].map(|job| values(job, kept)), [(); 2].map(|()| values(&first, kept)));
    assert_eq!(values(&same, changed), values(&first, changed));
    assert_eq!(
        values(&other, "name cpus mem_mib mem_rate time_limit_s attempt"),
        json!(["second", 3, 1024, null, 300, 1])
    );

    let held = node.json(&["rerun", &id, "--hold"])["id"].to_string();
    assert_eq!(values(&node.show(&held), "state held"), json!(["pending", true]));
    node.run(&["rerun", &id, "--cpus", "64"]).refused("64");
    node.run(&["rerun", &held]).refused("has not ended");
    node.run(&["rerun", "991"]).refused("no job 991");
    node.run(&["requeue", &id]).refused(&format!("`peerq rerun {id}`"));
}

#[test]
fn a_slurm_job_keeps_its_tasks_and_variables() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.shell("sbatch -W -n 2 -c 2 --wrap 'echo $SLURM_NTASKS $SLURM_CPUS_PER_TASK $SLURM_JOB_ID >> ran'").ok();
    let said = node.shell("scontrol requeue 11").ok();
    assert_eq!(said, "Submitted batch job 21\n");
    node.finished("21");
    node.finished(&rerun(node, "11", "--cpus 2"));
    assert_eq!(cluster.read("ran"), "2 2 11\n2 2 21\n2 1 31\n");
}

#[test]
fn any_of_an_arrays_tasks_can_run_again() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let shell = format!("[ $PEERQ_TASK_ID != 8 ] || {{ {AWAIT_GO}; }}; [ $PEERQ_TASK_ID != 4 ]");
    let id = node.submit(&["--array", "2-8:2"], &shell);
    (2..=6).step_by(2).for_each(|task| drop(node.finished(&format!("{id}_{task}"))));
    let tasks = |new: &str| -> Vec<u64> {
        node.finished(new);
        node.json(&["jobs", new]).as_array().unwrap().iter().map(|task| task["task"].as_u64().unwrap()).collect()
    };
    let requeue = |what: &str| {
        node.shell(&format!("scontrol requeue {what}")).ok().rsplit(' ').next().unwrap().trim().to_string()
    };
    assert_eq!(tasks(&rerun(node, &id, "")), [4]);
    assert_eq!(tasks(&rerun(node, &format!("{id}_6"), "")), [6]);
    assert_eq!(tasks(&requeue(&format!("{id}_2"))), [2]);
    cluster.write("go", "");
    node.finished(&id);
    assert_eq!(tasks(&rerun(node, &id, "--array 1,9")), [1, 9]);
    assert_eq!(tasks(&requeue(&format!("'{id}_[3-8]'"))), [4, 6, 8]);
    assert_eq!(tasks(&requeue(&id)), [2, 4, 6, 8]);
    node.run(&["rerun", &format!("{id}_3")]).refused("task");
}

#[test]
fn sent_files_come_along_unless_new_ones_are_sent() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let run = |words: &[&str]| {
        let id = Outcome::of(node.command(words).env("PEERQ_SEND_DIR", cluster.root.path())).ok().trim().to_string();
        node.finished(&id);
        (node.run(&["logs", &id]).ok(), id)
    };
    cluster.write("data", "old\n");
    let (_, id) = run(&["submit", "--send", "data", "--", "sh", "-c", "cat data; echo edited >data; false"]);
    cluster.write("data", "new\n");
    assert_eq!([run(&["rerun", &id]).0, run(&["rerun", &id, "--send", "data"]).0], ["old\n", "new\n"]);
}

#[test]
fn a_rerun_is_its_owners_job_without_a_priority_that_an_admin_raised() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.run_as(NOBODY, &["submit", "--hold", "--", "false"]).ok().trim().to_string();
    node.run(&["update", &id, "--priority", "900"]).ok();
    node.run_as(NOBODY, &["release", &id]).ok();
    assert_eq!(node.finished(&id)["priority"], 900);
    let by_owner = node.run_as(NOBODY, &["rerun", &id]).ok().trim().to_string();
    for again in [by_owner, rerun(node, &id, "--mem 100")] {
        assert_eq!(values(&node.finished(&again), "user priority"), json!(["nobody", 0]));
    }
    let completed = node.run_as(NOBODY, &["submit", "--", "true"]).ok().trim().to_string();
    node.finished(&completed);
    node.run(&["rerun", &completed]).refused("only its owner may rerun it");
    node.run_as(1, &["rerun", &id]).refused("permission denied");
    node.run(&["rerun", &id, "--output", "elsewhere"]).refused("owner");
}

#[test]
fn a_rerun_can_move_off_the_node_that_its_job_was_tied_to() {
    let cluster = Cluster::of(2);
    let (node, id) = (&cluster[0], cluster[0].submit(&["--on", "b"], "false"));
    node.finished(&id);
    assert_eq!(node.finished(&rerun(node, &id, "--not-on b"))["nodes"], json!(["a"]));
    node.run(&["rerun", &id, "--on", "b", "--not-on", "b"]).refused("excludes every node");
    cluster[1].run(&["leave"]).ok();
    until_equal(|| node.view_of("b"), Value::Null);
    node.run(&["rerun", &id]).refused("no node is named");
    assert_eq!(node.finished(&rerun(node, &id, "--unset on"))["nodes"], json!(["a"]));
}
