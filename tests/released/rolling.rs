//! Nodes upgrade one at a time, under running jobs.

use std::{env, fs, os::unix::fs::PermissionsExt, process::Command};

use peerq_model::RELEASE;

use crate::support::{AWAIT_GO, BINARY, Cluster, Outcome, until_equal};

/// `PEERQ_EARLIER` names the binary of an earlier release. Without it, this one stands in under another number.
fn earlier_binary(cluster: &Cluster) -> String {
    env::var("PEERQ_EARLIER").unwrap_or_else(|_| {
        let (path, other) = (cluster.work.join("earlier"), RELEASE.replace(|it: char| it.is_ascii_digit(), "0"));
        let script = format!("s/{}/{other}/g", RELEASE.replace('.', r"\."));
        // A child opens the file. Here, another test's fork could hold it open for writing, and it could not be run.
        let mut shell = Command::new("sh");
        shell.env("LC_ALL", "C").args(["-c", r#"sed "$0" "$1" > "$2""#, &script, BINARY]).arg(&path);
        assert!(shell.status().unwrap().success());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
        path.display().to_string()
    })
}

#[test]
fn a_mixed_cluster_shows_its_releases_and_runs_each_job_once() {
    let mut cluster = Cluster::empty();
    let (earlier, names) = (earlier_binary(&cluster), ["a", "b", "c"]);
    for name in names {
        let mut node = cluster.prepare(name, &[]);
        node.wrapper = ["sh", "-c", &format!("exec {earlier} \"$@\"")].map(Into::into).into();
        cluster.admit(node);
    }
    let old = Outcome::of(Command::new(&earlier).arg("--version")).ok().trim().replace("peerq ", "");
    assert_ne!(old, RELEASE);
    let start = |name| cluster[0].submit(&["--on", name], &format!("echo began >> {name}; {AWAIT_GO}"));
    let (ids, supervisors) = (names.map(start), [0, 1, 2].map(|node| cluster[node].supervisor_pid()));
    names.iter().for_each(|name| drop(cluster.await_line(name)));

    for upgraded in 0..names.len() {
        cluster[upgraded].stop();
        cluster.nodes[upgraded].wrapper.clear();
        cluster[upgraded].start();
        for (place, name) in names.into_iter().enumerate() {
            let release = if place <= upgraded { RELEASE } else { &old };
            for node in &cluster.nodes {
                until_equal(|| node.view_of(name)["release"].clone(), release);
            }
            let listed = cluster[upgraded].run(&["nodes"]).ok();
            assert!(
                listed.lines().any(|line| line.starts_with(name) && line.contains(&format!(" {release} "))),
                "{listed}"
            );
            // From the new release to either, and from the last node, which stays old the longest.
            for origin in [upgraded, names.len() - 1] {
                assert_eq!(cluster[origin].run(&["run", "--on", name, "--", "echo", "hello"]).ok(), "hello\n");
            }
        }
    }
    cluster.write("go", "");
    for (place, (name, id)) in names.into_iter().zip(&ids).enumerate() {
        assert_eq!(cluster[place].finished(id)["state"], "completed");
        assert_eq!((cluster.read(name), cluster[place].supervisor_pid()), ("began\n".into(), supervisors[place]));
    }
}
