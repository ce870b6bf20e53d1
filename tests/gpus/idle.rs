//! Jobs that hold GPUs and do not use them.

use serde_json::json;

use super::*;

/// Only `GPU-0` is at work.
fn one_busy_of(count: usize) -> Script {
    let mut script = a100s(count);
    script.gpu("GPU-0").use_percent = Some(90);
    script
}

#[test]
fn a_job_that_holds_two_gpus_and_uses_one_is_flagged_and_advised_one() {
    let (_machine, mut cluster) = one_node(&[], one_busy_of(3));
    cluster.add("b", &[]);
    let (half, idle, asker) = (hold(&cluster, &["--gpus", "a100:2"]), hold(&cluster, &["--gpus", "1"]), &cluster[1]);
    assert_eq!(half.uuids, "GPU-0,GPU-1");
    for holder in [&half, &idle] {
        asker.await_samples(&holder.id, 8);
        cancel(asker, &holder.id);
    }
    let report = asker.report(&half.id);
    assert_eq!((&report["bottleneck"], &report["suggest"]["gpus"]), (&json!("gpu"), &json!(1)), "{report}");
    assert_eq!((&report["gpus"][0]["idle"], &report["gpus"][1]["idle"]), (&json!(false), &json!(true)));
    for part in ["GPU 0 40G 90% busy", "GPU 1 40G IDLE", "It held 2 GPUs and used 1. More GPUs would not help."] {
        assert_has(&screen(asker, &["report", &half.id]), part);
    }
    assert!(!asker.run(&["report", &half.id, "--public"]).ok().contains("GPU-0"));
    let again = asker.show(&asker.submit(&["--like", &half.id, "--hold"], "true"));
    assert_eq!((&again["gpus"], &again["gpu_type"]), (&json!(1), &json!("a100")));
    let report = asker.report(&idle.id);
    assert_eq!((&report["bottleneck"], &report["suggest"]["gpus"]), (&json!("idle_gpu"), &json!(0)), "{report}");

    let attempts = asker.json(&["history"])["attempts"].clone();
    let seconds = |place: usize| attempts[place]["seconds"].as_f64().unwrap();
    let usage = asker.json(&["usage"])["usage"][0].clone();
    let is_near = |key: &str, seconds: f64| (usage[key].as_f64().unwrap() * 3600.0 - seconds).abs() < 0.01;
    assert!(is_near("gpu_hours_held", 2.0 * seconds(0) + seconds(1)), "{usage} {attempts}");
    assert!(is_near("gpu_hours_used", 0.9 * seconds(0)) && usage["type"] == "a100-40gb", "{usage} {attempts}");
}

#[test]
fn an_admin_can_have_idle_jobs_warned_and_then_ended() {
    let mut script = one_busy_of(4);
    script.gpu("GPU-3").use_percent = None;
    let (_machine, cluster) = one_node(&[], script);
    let node = &cluster[0];
    let [half, idle, unread] = ["2", "1", "1"].map(|count| hold(&cluster, &["--gpus", count]));
    assert_eq!([&half.uuids, &idle.uuids, &unread.uuids], ["GPU-0,GPU-1", "GPU-2", "GPU-3"]);
    node.run(&["set", "idle-gpus", "--warn", "5m", "--end", "1m"]).refused("warned before it is ended");
    assert_has(&screen(node, &["set", "idle-gpus", "--warn", "1s", "--end", "3s"]), "warn after 1s, end after 3s");

    let (ended, log) = (node.finished(&idle.id), |holder: &Holder| cluster.read(&format!("slurm-{}.out", holder.id)));
    assert_eq!(ended["state"], "failed");
    assert_has(ended["reason"].as_str().unwrap(), "its GPUs sat idle for 3s");
    assert_has(log(&idle).lines().next().unwrap(), "it is ended in 2s unless it uses one");
    until_equal(|| log(&half), "peerq: warning: 1 of the job's 2 GPUs did nothing for 1s\n");
    assert!(is_alive(half.pid) && is_alive(unread.pid) && log(&unread).is_empty());
    assert_has(&screen(node, &["set", "idle-gpus", "--off"]), "idle-gpus off");
}

#[test]
fn a_multi_node_job_is_idle_only_when_all_its_nodes_are() {
    let (machines, mut cluster) =
        (["GPU-a", "GPU-b"].map(|it| StandIn::new(Script::with([FakeGpu::a100(it)]))), Cluster::empty());
    add_machine(&mut cluster, "a", &[], &machines[0]);
    add_machine(&mut cluster, "b", &[], &machines[1]);
    let gang = hold(&cluster, &["--nodes", "2", "--gpus", "1"]);
    let (other, uuid) = if gang.uuids == "GPU-a" { (&machines[1], "GPU-b") } else { (&machines[0], "GPU-a") };
    other.change(|script| script.gpu(uuid).use_percent = Some(80));
    cluster.nodes.iter().for_each(|node| until_equal(|| gpu(node, uuid)["use_percent"].clone(), 80));
    cluster[0].run(&["set", "idle-gpus", "--warn", "1s", "--end", "2s"]).ok();
    assert_has(&cluster.await_line(&format!("slurm-{}.out", gang.id)), "1 of the job's 2 GPUs did nothing");
    cluster[0].await_samples(&gang.id, 8);
    assert!(is_alive(gang.pid));
    other.change(|script| script.gpu(uuid).use_percent = Some(0));
    assert_eq!(cluster[0].finished(&gang.id)["state"], "failed");
    let gpus = cluster[0].report(&gang.id)["gpus"].clone();
    assert_eq!(json!([gpus[0]["idle"], gpus[1]["idle"], gpus[1]["node_rank"]]), json!([true, false, 1]));
}

#[test]
fn suspending_a_job_that_keeps_its_gpu_does_not_hide_that_it_is_idle() {
    let (machine, mut cluster) = (StandIn::new(a100s(1)), Cluster::empty());
    let mut node = cluster.prepare("a", &[]);
    node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
    // So that it finds no cuda-checkpoint.
    node.env.push(("PATH".into(), machine.root().into()));
    cluster.admit(node);
    let (node, job) = (&cluster[0], hold(&cluster, &["--gpus", "1"]));
    assert_has(&node.run(&["suspend", &job.id]).err, "its GPUs stay held");
    node.run(&["set", "idle-gpus", "--warn", "1s", "--end", "2s"]).ok();
    assert_has(node.finished(&job.id)["reason"].as_str().unwrap(), "sat idle for 2s");
}
