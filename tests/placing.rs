//! Which job starts, and where.

use std::collections::BTreeSet;

use crate::support::{AWAIT_GO, Cluster, until_equal};

#[test]
fn a_job_takes_the_node_that_it_fits_best() {
    let mut cluster = Cluster::empty();
    for (name, cpus, mem) in [("large", "16", "16G"), ("small", "2", "2G"), ("medium", "8", "8G")] {
        cluster.add(name, &["--cpus", cpus, "--mem", mem]);
    }
    for (cpus, expected) in [("2", "small"), ("8", "medium"), ("16", "large")] {
        let id = cluster[0].submit(&["--cpus", cpus], AWAIT_GO);
        assert_eq!(cluster[0].await_state(&id, "running")["nodes"][0], expected);
    }
}

#[test]
fn higher_priority_goes_first_and_then_the_older_job() {
    let cluster = Cluster::of(1);
    cluster[0].await_state(&cluster[0].submit(&["--cpus", "4"], AWAIT_GO), "running");
    for (priority, name) in [("-5", "last"), ("0", "second"), ("10", "first"), ("0", "third")] {
        cluster[0].submit(&["--cpus", "4", "--priority", priority], &format!("echo {name} >> order"));
    }
    cluster.write("go", "");
    assert_eq!(cluster.await_lines("order", 4), ["first", "second", "third", "last"]);
}

#[test]
fn a_waiting_job_says_what_is_short() {
    let cluster = Cluster::of(1);
    cluster[0].await_state(&cluster[0].submit(&["--cpus", "2", "--mem", "3G"], AWAIT_GO), "running");
    let short =
        [(["--cpus", "3"], "it is waiting for 3 free cores"), (["--mem", "2G"], "it is waiting for 2G of free memory")];
    let ids = short.map(|(options, reason)| {
        let id = cluster[0].submit(&options, "test -e go");
        until_equal(|| cluster[0].show(&id)["reason"].clone(), reason);
        id
    });
    cluster[0].run(&["run", "--", "true"]).ok();
    cluster.write("go", "");
    cluster[0].run(&["wait", &ids[0], &ids[1]]).ok();
}

#[test]
fn a_declared_gpu_has_one_job_at_a_time() {
    let mut cluster = Cluster::of(1);
    let config = cluster.write("gpus.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n".repeat(2));
    cluster.add("b", &["--config", &config]);
    cluster.add("c", &["--config", &config]);
    let shell = "gpu=$PEERQ_NODE-$CUDA_VISIBLE_DEVICES; echo $gpu >> used; flock -n $gpu.lock sleep 0.3";
    let ids: Vec<String> =
        (0..24).map(|count| cluster[count % 3].submit(&["--gpus", "1", "--cpus", "1"], shell)).collect();
    for id in &ids {
        assert_eq!(cluster[0].finished(id)["state"], "completed");
    }
    let used: BTreeSet<String> = cluster.await_lines("used", 24).into_iter().collect();
    assert!(used.is_subset(&["b-0", "b-1", "c-0", "c-1"].map(Into::into).into()), "{used:?}");
}
