//! A runner that cannot serve a job passes it on, at no cost to either.

use std::fs;

use crate::support::{Cluster, Outcome, has_root, until};

/// Node `a` is as `mounts` leave it. Being the smaller, it is the best fit and is asked first.
fn check_that_a_declines(mounts: impl Fn(&str) -> String, uid: u32, command: &str, reason: &str) {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let project = cluster.work.join("project");
    fs::create_dir_all(project.join("bin")).unwrap();
    fs::copy("/bin/true", project.join("bin/tool")).unwrap();
    cluster.admit(cluster.prepare("a", &["--cpus", "1"]).with_mounts(&mounts(cluster.work.to_str().unwrap())));
    cluster.add("b", &[]);
    let submit = |on: &str| {
        let mut submit = cluster[1].command_as(Some(uid), &["submit", "--on", on, "-o", "/dev/null", "--", command]);
        Outcome::of(submit.current_dir(&project)).ok().trim().to_string()
    };

    let job = cluster[1].finished(&submit("a,b"));
    assert_eq!((&job["state"], &job["nodes"][0], &job["attempt"]), (&"completed".into(), &"b".into(), &1.into()));
    let id = submit("a");
    // A hang takes too long for the job to count as new.
    let state = if reason == "hung" { "pending" } else { "failed" };
    until("the decline", || {
        let job = cluster[1].show(&id);
        job["state"] == state && job["reason"].as_str().unwrap().contains(reason)
    });
    cluster[1].run(&["cancel", &id]);
    let mut healthy = cluster[1].command(&["run", "--on", "a", "--", "true"]);
    Outcome::of(healthy.current_dir("/")).ok();
}

#[test]
fn a_node_without_the_folder_declines() {
    check_that_a_declines(|work| format!("mount -t tmpfs own {work}"), 0, "true", "working folder");
}

#[test]
fn a_node_without_the_command_declines() {
    check_that_a_declines(|work| format!("mount -t tmpfs own {work}/project/bin"), 0, "bin/tool", "bin/tool");
}

#[test]
fn a_node_without_the_user_declines() {
    let mounts =
        |work: &str| format!("grep ^root: /etc/passwd > {work}/passwd && mount --bind {work}/passwd /etc/passwd");
    check_that_a_declines(mounts, 1, "true", "is unknown here");
}

#[test]
fn a_node_where_the_user_has_another_id_declines() {
    let mounts = |work: &str| {
        format!("sed s/:x:1:/:x:4321:/ /etc/passwd > {work}/passwd && mount --bind {work}/passwd /etc/passwd")
    };
    check_that_a_declines(mounts, 1, "true", "has uid 4321 here, not 1");
}

#[test]
fn a_node_whose_mount_hangs_declines() {
    // Nobody answers for this file system.
    let options = "fd=7,rootmode=40000,user_id=0,group_id=0";
    let mounts = |work: &str| format!("exec 7<>/dev/fuse && mount -i -t fuse -o {options} hung {work}/project");
    check_that_a_declines(mounts, 0, "true", "hung");
}

#[test]
fn a_backlog_on_a_hung_mount_leaves_room_for_other_jobs() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    let project = cluster.work.join("project");
    fs::create_dir(&project).unwrap();
    let options = "fd=7,rootmode=40000,user_id=0,group_id=0";
    let mounts = format!("exec 7<>/dev/fuse && mount -i -t fuse -o {options} hung {}", project.display());
    cluster.admit(cluster.prepare("a", &["--cpus", "2"]).with_mounts(&mounts));
    // One after the other, these would hang for longer than a test waits.
    let submit = || Outcome::of(cluster[0].command(&["submit", "--", "true"]).current_dir(&project)).ok();
    let stuck = [(); 40].map(|()| submit());
    cluster[0].await_state(&cluster[0].submit(&[], "true"), "completed");
    assert_ne!(cluster[0].show(stuck[39].trim())["state"], "failed");
}

#[test]
fn a_job_fails_only_once_every_node_has_declined_and_sets_none_aside() {
    let cluster = Cluster::of(3);
    cluster[2].kill();
    cluster[0].await_node("c", "down");
    let submit = || cluster[0].run(&["submit", "--", "no-such-command"]).ok().trim().to_string();
    let ids: Vec<String> = (0..5).map(|_| submit()).collect();
    until("the other two to decline", || {
        cluster[0].show(&ids[4])["reason"].as_str().unwrap_or_default().starts_with("it is waiting for c (down)")
    });
    ids.iter().for_each(|id| drop(cluster[0].run(&["cancel", id]).ok()));
    cluster[2].start();
    cluster[0].await_node("c", "up");
    for id in &[(); 5].map(|()| submit()) {
        let job = cluster[1].finished(id);
        assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains("no-such-command"), "{job}");
    }
    for name in ["a", "b", "c"] {
        cluster[0].run(&["run", "--on", name, "--", "true"]).ok();
    }
}
