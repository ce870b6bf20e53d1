//! A site's prolog and epilog, and what becomes of a node whose launches fail.

use super::*;

#[test]
fn hooks_run_around_each_job_and_the_gpu_is_held_until_the_epilog_ends() {
    let (machine, mut cluster) = (StandIn::new(a100s(1)), Cluster::empty());
    let note = |what: &str| format!("echo {what} $PEERQ_JOB_ID $PEERQ_GPU_UUIDS >>order");
    let hooks = [("prolog", &note("prolog")[..]), ("epilog", &format!("sleep 0.3; {}", note("epilog")))];
    let config = cluster.config_with("", &hooks);
    add_machine(&mut cluster, "a", &["--config", &config], &machine);
    let ids = [(); 2].map(|()| cluster[0].submit(&["--gpus", "1"], &note("job")));
    let lines = ids.iter().flat_map(|id| ["prolog", "job", "epilog"].map(|what| format!("{what} {id} GPU-0\n")));
    until_equal(|| cluster.read("order"), lines.collect::<String>());
}

#[test]
fn hooks_that_hang_are_ended_at_their_timeout_and_reported() {
    let mut cluster = Cluster::empty();
    let hooks = [("prolog", "test -e mended || sleep 600"), ("epilog", "sleep 600")];
    let config = cluster.config_with("hook_timeout = \"2s\"\n", &hooks);
    cluster.add("a", &["--cpus", "1", "--config", &config]);
    let job = cluster[0].finished(&cluster[0].submit(&[], "echo >ran"));
    assert_eq!(job["state"], "failed");
    assert_has(job["reason"].as_str().unwrap(), "prolog did not finish in 2s");
    assert_eq!(cluster.read("ran"), "");
    cluster.write("mended", "");
    cluster[0].await_node("a", "set_aside");
    for verb in ["status", "doctor"] {
        assert_has(&screen(&cluster[0], &[verb]), "epilog did not finish in 2s");
    }
    cluster[0].run(&["undrain"]).ok();
    assert_eq!(output(&cluster[0], &[], "echo ran"), "ran");
}

#[test]
fn a_failed_prolog_sends_the_job_elsewhere_and_three_set_the_node_aside() {
    let mut cluster = Cluster::empty();
    cluster.add("good", &["--cpus", "1"]);
    let prolog = "test -e mended && exit; echo $PEERQ_JOB_ID >>tried; echo no scratch disk >&2; exit 1";
    let config = cluster.config_with("", &[("prolog", prolog)]);
    cluster.add("broken", &["--cpus", "1", "--config", &config]);
    // With the good node full, the broken one looks idle and is offered every job.
    let (node, filler) = (&cluster[0], hold(&cluster, &["--on", "good"]));
    let ids = [(); 5].map(|()| node.submit(&[], "true"));
    node.await_node("broken", "set_aside");
    assert_has(&screen(node, &["status"]), "exit status 1: no scratch disk");
    cancel(node, &filler.id);
    for id in &ids {
        let job = node.finished(id);
        assert_eq!(
            serde_json::json!([job["state"], job["nodes"], job["attempt"]]),
            serde_json::json!(["completed", ["good"], 1])
        );
    }
    assert_eq!(cluster.read("tried").lines().count(), 3);

    cluster.write("mended", "");
    node.run(&["undrain", "broken"]).ok();
    assert_eq!(output(node, &["--on", "broken"], "echo $PEERQ_NODE"), "broken");
}

#[test]
fn a_script_that_fails_everywhere_sets_no_node_aside() {
    let cluster = Cluster::of(2);
    let no_interpreter = cluster.write("bad.sh", "#!/no/such/python\n");
    for name in ["a", "b"].repeat(4) {
        for words in [&["--", "false"][..], &["--", "sh", "-c", "kill -SEGV $$"], &[&no_interpreter]] {
            let id = cluster[0].run(&[&["submit", "--on", name], words].concat()).ok();
            assert_eq!(cluster[0].finished(id.trim())["state"], "failed");
        }
    }
    for name in ["a", "b"] {
        assert_eq!(output(&cluster[0], &["--on", name], "echo $PEERQ_NODE"), name);
        assert_eq!(cluster[0].view_of(name)["state"], "up");
    }
}
