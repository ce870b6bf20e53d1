//! A short outage of a file server or a user directory fails no job that had been waiting.

use std::{
    fs,
    time::{SystemTime, UNIX_EPOCH},
};

use crate::support::{AWAIT_GO, Cluster, Node, Outcome, has_root, until};

const NOTE: &str = "echo $PEERQ_ATTEMPT >> ../ran";

/// Waits until the job is no longer new, as a new one that every node declines fails.
fn await_age(node: &Node, id: &str) {
    let submitted = node.show(id)["submitted_ms"].as_u64().unwrap();
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
    let seen = now().max(submitted);
    until("the job to have waited", || now() > seen + 5500);
}

fn await_retries(node: &Node, id: &str, cause: &str) {
    until("`why` to name the cause", || {
        let why = node.run(&["why", id]).ok();
        assert!(!why.contains("is failed"), "{why}");
        why.contains("is tried again") && why.contains(cause)
    });
    until("`status` to say so", || node.run(&["status"]).ok().contains("and will be tried again"));
}

#[test]
fn a_backlog_of_every_kind_outlasts_a_missing_folder() {
    let mut cluster = Cluster::empty();
    ["a", "b", "c"].into_iter().for_each(|name| cluster.add(name, &["--cpus", "1"]));
    let (node, project, away) = (&cluster[0], cluster.work.join("project"), cluster.work.join("away"));
    fs::create_dir(&project).unwrap();
    let submit = |options: &[&str], shell: &str| {
        let mut submit = node.command(&[&["submit"], options, &["--", "sh", "-c", shell]].concat());
        Outcome::of(submit.current_dir(&project)).ok().trim().to_string()
    };
    let array = submit(&["--array", "1-9"], &format!("{NOTE}; cd ..; {AWAIT_GO}"));
    cluster.await_lines("ran", 3);
    let mut ids: Vec<String> = (0..20).map(|_| submit(&["--no-requeue"], NOTE)).collect();
    ids.push(submit(&["--nodes", "2"], NOTE));
    ids.push(submit(&["--after-ok", &ids[0]], NOTE));
    let held = submit(&["--hold"], NOTE);
    await_age(node, &held);

    fs::rename(&project, &away).unwrap();
    cluster.write("go", "");
    node.run(&["release", &held]).ok();
    for id in [&array, &ids[19], &ids[20], &held] {
        await_retries(&cluster[1], id, "cannot enter the working folder");
    }
    for name in ["a", "b", "c"] {
        node.run(&["run", "--on", name, "--", "true"]).ok();
    }

    fs::rename(&away, &project).unwrap();
    for id in ids.iter().chain([&array, &held]) {
        assert_eq!(node.finished(id)["state"], "completed");
    }
    assert_eq!(cluster.read("ran"), "1\n".repeat(9 + 23));
    assert!(!node.run(&["status"]).ok().contains("declined"));
}

#[test]
fn a_job_outlasts_a_missing_output_folder_or_program() {
    let cluster = Cluster::of(1);
    let (node, shared, away) = (&cluster[0], cluster.work.join("mounted"), cluster.work.join("away"));
    fs::create_dir(&shared).unwrap();
    // A folder that is merely missing would be made.
    std::os::unix::fs::symlink(&shared, cluster.work.join("shared")).unwrap();
    std::os::unix::fs::symlink("/bin/true", shared.join("true")).unwrap();
    let writer = node.submit(&["--hold", "-o", "shared/out"], "true");
    let user = node.run(&["submit", "--hold", "--", "shared/true"]).ok().trim().to_string();
    await_age(node, &user);
    fs::rename(&shared, &away).unwrap();
    node.run(&["release", &writer, &user]).ok();
    await_retries(node, &writer, "shared/out");
    await_retries(node, &user, "shared/true");
    fs::rename(&away, &shared).unwrap();
    for id in [&writer, &user] {
        assert_eq!(node.finished(id)["state"], "completed");
    }
}

#[test]
fn a_job_outlasts_a_missing_user() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let users = fs::read_to_string("/etc/passwd").unwrap();
    let passwd = cluster.write("passwd", &users);
    cluster.admit(cluster.prepare("a", &[]).with_mounts(&format!("mount --bind {passwd} /etc/passwd")));
    let node = &cluster[0];
    let id = node.run_as(1, &["submit", "--hold", "--", "true"]).ok().trim().to_string();
    await_age(node, &id);
    cluster.write("passwd", "root:x:0:0::/root:/bin/sh\n");
    node.run_as(1, &["release", &id]).ok();
    await_retries(node, &id, "is unknown here");
    // That a user had no name during the outage is not remembered after it.
    node.run_as(2, &["jobs"]).ok();
    cluster.write("passwd", &users);
    node.run_as(2, &["run", "--", "true"]).ok();
    assert_eq!(node.finished(&id)["state"], "completed");
}

#[test]
fn a_node_that_declined_a_job_is_asked_again() {
    let cluster = Cluster::of(2);
    cluster[1].run(&["drain", "b"]).ok();
    std::os::unix::fs::symlink("later", cluster.work.join("link")).unwrap();
    let id = cluster[1].submit(&["-o", "link/out"], "true");
    until("the decline", || cluster[0].run(&["why", &id]).ok().contains("a declined it"));
    fs::create_dir(cluster.work.join("later")).unwrap();
    assert_eq!(cluster[0].await_state(&id, "completed")["nodes"][0], "a");
}
