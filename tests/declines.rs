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
    let job = cluster[1].finished(&submit("a"));
    assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains(reason), "{job}");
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
fn a_job_fails_only_once_every_node_has_declined_and_sets_none_aside() {
    let cluster = Cluster::of(3);
    cluster[2].kill();
    cluster[0].await_node("c", "down");
    let submit = || cluster[0].run(&["submit", "--", "no-such-command"]).ok().trim().to_string();
    let ids: Vec<String> = (0..5).map(|_| submit()).collect();
    until("the other two to decline", || {
        cluster[0].show(&ids[4])["reason"].as_str().unwrap_or_default().starts_with("waiting for c (down)")
    });
    cluster[2].start();
    for id in &ids {
        let job = cluster[1].finished(id);
        assert!(job["state"] == "failed" && job["reason"].as_str().unwrap().contains("no-such-command"), "{job}");
    }
    for name in ["a", "b", "c"] {
        cluster[0].run(&["run", "--on", name, "--", "true"]).ok();
    }
}
