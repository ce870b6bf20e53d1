//! Caps across origins, and on cores, memory and waiting jobs.

use std::process::Stdio;

use super::words;
use crate::support::{AWAIT_GO, Cluster, Outcome};

#[test]
fn a_cap_holds_when_every_node_submits_at_once() {
    let mut cluster = Cluster::empty();
    ["a", "b", "c"].iter().for_each(|name| cluster.add_with_gpus(name, &["a100"; 2]));
    cluster[0].set("user * max_gpus=2", &cluster[1]);
    cluster[0].set("user * max_gpus=2", &cluster[2]);
    let shell = "echo + >> moves; sleep 0.2; echo - >> moves";
    for _ in 0..6 {
        let submits = cluster.nodes.iter().map(|node| {
            let mut command = node.command(&["submit", "--gpus", "2", "--on", &node.name, "--", "sh", "-c", shell]);
            command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
        });
        for (submit, node) in Vec::from_iter(submits).into_iter().zip(&cluster.nodes) {
            node.run(&["wait", Outcome::of_child(submit).ok().trim()]).ok();
        }
    }
    assert_eq!(cluster.read("moves"), "+\n-\n".repeat(18));

    // The oldest node was the one that kept count.
    cluster[0].kill();
    let first = cluster[1].occupy("--gpus 2");
    let second = cluster[2].submit(&["--gpus", "1"], "true");
    cluster[2].await_reason(&second, "is capped at 2 GPUs, with 2 in use");
    cluster[1].run(&["cancel", &first]).ok();
    assert_eq!(cluster[2].finished(&second)["state"], "completed");
}

#[test]
fn cores_and_memory_are_capped_even_where_they_are_left_to_the_default() {
    let mut cluster = Cluster::empty();
    ["a", "b"].iter().for_each(|name| cluster.add_with_gpus(name, &["a100"; 2]));
    let node = &cluster[0];
    node.set("user * max_cpus=3", &cluster[1]);
    for options in ["--cpus 4", "--gpus 2", "--exclusive", "--nodes 2 --cpus 2"] {
        node.run(&words(&format!("submit {options} -- true"))).refused("it needs 4 cores, and user");
    }
    node.occupy("--gpus 1");
    let second = node.submit(&["--gpus", "1"], AWAIT_GO);
    node.await_reason(&second, "is capped at 3 cores, with 2 in use");
    node.run(&["update", &second, "--cpus", "1"]).ok();
    node.await_state(&second, "running");

    node.set("user * max_cpus=none max_mem=4.5G", &cluster[1]);
    node.await_reason(&node.submit(&[], "true"), "is capped at 4.5G of memory, with 4G in use");
    assert_eq!(node.finished(&node.submit(&["--mem", "512M"], "true"))["state"], "completed");
}

#[test]
fn a_job_over_the_cap_on_waiting_ones_is_refused() {
    let cluster = Cluster::of(2);
    let (a, b) = (&cluster[0], &cluster[1]);
    a.set("qos small max_waiting=3", b);
    let submit = |options: &str| b.run(&words(&format!("submit --hold --qos small {options} -- true")));
    submit("--array 1-4").refused("a smaller array");
    a.occupy("--qos small");
    let held = a.submit(&words("--hold --qos small --array 1-2"), "true");
    b.await_state(&held, "pending");
    submit("").ok();
    submit("").refused("qos small is capped at 3 waiting jobs per user, has 3, and this would add 1");
    let other = b.submit(&["--hold"], "true");
    b.run(&["update", &other, "--qos", "small"]).refused("capped at 3 waiting jobs");
    b.run(&["update", &held, "--cpus", "2"]).ok();
    b.run(&["cancel", &held]).ok();
    b.await_state(&held, "cancelled");
    submit("--array 1-2").ok();
}
