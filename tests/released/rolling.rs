//! Nodes upgrade one at a time under running jobs, to a build with more fields, and go back. `.ci/upgrades` makes it.

use std::path::PathBuf;

use peerq_model::RELEASE;

use super::other_build;
use crate::support::{AWAIT_GO, BINARY, Cluster, Outcome, until, until_equal};

const NAMES: [&str; 3] = ["a", "b", "c"];

/// Restarts one node with another program, and checks that every node can still run a job on the others.
fn switch(cluster: &mut Cluster, node: usize, program: impl Into<PathBuf>, release: &str) {
    cluster[node].stop();
    cluster.nodes[node].program = program.into();
    cluster[node].start();
    for origin in &cluster.nodes {
        until_equal(|| origin.view_of(NAMES[node])["release"].clone(), release);
        // The first node is drained for most of the test.
        for name in &NAMES[1..] {
            origin.await_node(name, "up");
            assert_eq!(origin.run(&["run", "--on", name, "--", "echo", "hello"]).ok(), "hello\n");
        }
        until("the cluster to be whole", || origin.run(&["status", "--check"]).code == Some(0));
    }
}

fn start_long_job(cluster: &Cluster, node: usize, options: &[&str], file: &str) -> String {
    let options = [&["--on", NAMES[node]], options].concat();
    let id = cluster[node].submit(&options, &format!("echo began $PLANTED >> {file}; {AWAIT_GO}"));
    cluster.await_line(file);
    id
}

#[test]
#[ignore = "needs the builds of .ci/upgrades"]
fn a_cluster_upgrades_node_by_node_under_running_jobs_and_goes_back() {
    let (later, later_release) = (other_build("PEERQ_LATER"), format!("{RELEASE}-later"));
    let mut cluster = Cluster::of(3);
    cluster.await_voters(3);
    let long = [1, 2].map(|node| start_long_job(&cluster, node, &[], NAMES[node]));
    let supervisors = [1, 2].map(|node| cluster[node].supervisor_pid());

    // Only `a` is idle, so only its supervisor is replaced.
    switch(&mut cluster, 0, &later, &later_release);
    let planted = start_long_job(&cluster, 0, &["--planted", "early"], "a");
    cluster[0].run(&["set", "user", "ada", "planted=7", "shares=2"]).ok();
    until("the rule to spread", || cluster[1].run(&["set"]).ok().contains("shares=2"));
    cluster[1].run(&["set", "user", "ada", "max_jobs=9"]).ok();
    let has_whole_rule = |rules: String| ["planted=7", "shares=2", "max_jobs=9"].iter().all(|key| rules.contains(key));
    until("an earlier node's edit to keep the new key", || has_whole_rule(cluster[0].run(&["set"]).ok()));

    // Each release's command line reads the other's daemon, and an earlier daemon takes no job that it cannot check.
    assert!(!cluster[1].show(&planted).as_object().unwrap().contains_key("planted"));
    let crossed = |client: usize, daemon: usize, words: &[&str]| {
        Outcome::of(cluster[client].command(words).env("PEERQ_DIR", &cluster[daemon].dir))
    };
    for (client, daemon) in [(0, 1), (1, 0)] {
        assert!(crossed(client, daemon, &["show", &planted]).ok().contains("running"));
    }
    crossed(0, 1, &["submit", "--planted", "x", "--", "true"]).refused("release does not have");
    cluster[0].run(&["submit", "--planted", "x", "--on", "b", "--", "true"]).refused("runs a release without");

    // Earlier nodes have room for this job, and decline it.
    cluster[0].run(&["drain"]).ok();
    let waiting = cluster[0].submit(&["--planted", "late"], "echo $PLANTED >> waited");
    let is_declined_by = |cluster: &Cluster, asked: usize, names: &str| {
        let reason = format!("it needs planted, which the release on {names} does not support");
        until(&reason, || cluster[asked].run(&["why", &waiting]).out.contains(&reason));
    };
    (0..3).for_each(|asked| is_declined_by(&cluster, asked, "b, c"));

    // Their daemons are upgraded, and their supervisors, which have jobs, are not.
    for node in [1, 2] {
        switch(&mut cluster, node, &later, &later_release);
        assert_eq!(cluster[node].show(&waiting)["planted"], "late");
        assert!(has_whole_rule(cluster[node].run(&["set"]).ok()));
    }
    is_declined_by(&cluster, 1, "b, c");
    assert!(cluster[1].run(&["status"]).ok().contains("the supervisor of b, c is from an earlier release"));

    // With every node back on the earlier release, only bytes that none of them understands hold the new fields.
    for node in 0..3 {
        switch(&mut cluster, node, BINARY, RELEASE);
    }
    is_declined_by(&cluster, 0, "a, b, c");
    cluster[2].run(&["update", &waiting, "--time", "1h"]).ok();
    cluster.write("go", "");
    for (id, (file, line)) in
        long.iter().chain([&planted]).zip([("b", "began\n"), ("c", "began\n"), ("a", "began early\n")])
    {
        let job = cluster[0].finished(id);
        assert_eq!((&job["state"], &job["attempt"], cluster.read(file)), (&"completed".into(), &1.into(), line.into()));
    }
    assert_eq!([1, 2].map(|node| cluster[node].supervisor_pid()), supervisors);
    assert_eq!(cluster[0].show(&waiting)["state"], "pending");

    // A new node learns it all from those, and is the first that can run the job.
    let mut fresh = cluster.prepare("d", &[]);
    fresh.program = later;
    cluster.admit(fresh);
    assert_eq!(cluster[3].finished(&waiting)["state"], "completed");
    assert_eq!(cluster.read("waited"), "late\n");
    assert_eq!(cluster[3].show(&planted)["planted"], "early");
    assert!(has_whole_rule(cluster[3].run(&["set"]).ok()));
}
