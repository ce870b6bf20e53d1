//! `peerq report` and `--like`, on real programs.

use std::fs;

use serde_json::{Value, json};

use crate::support::{AWAIT_GO, Cluster, Node, has_root, until, until_equal};

impl Node {
    pub fn report(&self, id: &str) -> Value {
        self.json(&["report", id])
    }

    /// Waits until the job's samples cover so many seconds.
    #[track_caller]
    pub fn await_samples(&self, id: &str, seconds: u64) {
        until("samples", || sampled_ms(&self.report(id)) >= seconds * 1000);
    }
}

fn sampled_ms(report: &Value) -> u64 {
    report["samples"].as_array().unwrap().iter().map(|sample| sample["span_ms"].as_u64().unwrap()).sum()
}

/// All four share one core, so each is measured on a crowded machine.
#[test]
fn real_programs_get_the_right_verdicts_on_a_crowded_core() {
    let mut cluster = Cluster::empty();
    // More cores than any machine has, so that jobs are not bound and `taskset` decides.
    cluster.add("a", &["--cpus", "4096"]);
    cluster.add("b", &[]);
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
    let core = (0..nix::sched::CpuSet::count()).rfind(|&core| allowed.is_set(core).unwrap()).unwrap();
    // The usual temporary folder may be in memory.
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let file = disk.path().join("file");
    let programs = [
        ("cpu", 2, "until [ -e go ]; do :; done & until [ -e go ]; do /bin/true; done".to_string()),
        ("memory", 1, "dd if=/dev/zero of=/dev/null bs=186M & mkfifo memory; cat memory".into()),
        (
            "io",
            1,
            format!(
                "until [ -e go ]; do dd if=/dev/zero of={} bs=256K count=200 oflag=direct,dsync; done",
                file.display()
            ),
        ),
        ("waiting", 1, "mkfifo waiting; cat waiting".into()),
    ];
    let submit = |shell: &str| {
        let words = [
            "submit",
            "--on",
            "a",
            "--cpus",
            "4",
            "--mem",
            "200M",
            "--",
            "taskset",
            "-c",
            &core.to_string(),
            "sh",
            "-c",
            shell,
        ];
        cluster[1].run(&words).ok().trim().to_string()
    };
    let ids: Vec<String> = programs.iter().map(|(.., shell)| submit(shell)).collect();
    ids.iter().for_each(|id| cluster[1].await_samples(id, 10));
    until_equal(|| cluster[1].report(&ids[1])["bottleneck"].clone(), "memory");
    ["go", "memory", "waiting"].iter().for_each(|name| drop(cluster.write(name, "")));
    for (id, (verdict, cpus, _)) in ids.iter().zip(programs) {
        assert_eq!(cluster[1].finished(id)["state"], "completed");
        let report = cluster[1].report(id);
        assert_eq!((&report["bottleneck"], &report["suggest"]["cpus"]), (&json!(verdict), &json!(cpus)), "{report}");
        assert_eq!(report["suggest"]["mem_mib"].as_u64() > Some(200), verdict == "memory", "{report}");
    }
    // Unscaled, a steady run this short gets the least margin, which has no spread in it.
    let screen = cluster[1].run(&["report", &ids[0], "--scale", "10"]).ok();
    for part in ["ASKED", "▁", "Bottleneck: CPU", "crowded", "Next time: --cpus 2 --mem ", "a spread of "] {
        assert!(screen.contains(part), "{part:?} is not in:\n{screen}");
    }
}

/// The work is paced by the clock, so that what it needs does not depend on the machine's load.
#[test]
fn a_smoke_run_s_advice_lets_the_full_run_finish_within_twice_its_needs() {
    let cluster = Cluster::of(1);
    let script = cluster.write("train.sh", "sleep 7; timeout $1 nice dd if=/dev/zero of=/dev/null bs=100M; true");
    let submit = |words: &[&str]| cluster[0].run(&[&["submit"], words].concat()).ok().trim().to_string();
    let smoke = submit(&["--cpus", "4", "--mem", "2G", &script, "3"]);
    cluster[0].finished(&smoke);
    let advised = cluster[0].json(&["report", &smoke, "--scale", "5"]);
    let full = cluster[0].finished(&submit(&["--like", &smoke, "--scale", "5", &script, "15"]));
    assert_eq!((&full["state"], &full["cpus"]), (&json!("completed"), &json!(1)), "{advised}");
    assert_eq!(
        (&full["mem_mib"], &full["time_limit_s"]),
        (&advised["suggest"]["mem_mib"], &advised["suggest"]["time_limit_s"])
    );
    let number = |value: &Value| value.as_u64().unwrap();
    assert!(number(&full["mem_mib"]) <= 2 * number(&full["usage"]["peak_mem_mib"]), "{advised}");
    // Five times the whole smoke run would be 50 s.
    assert!(
        number(&full["time_limit_s"]) * 1000 <= 2 * (number(&full["ended_ms"]) - number(&full["started_ms"])),
        "{advised}"
    );

    let asked = submit(&["--dry-run", "--json", "--like", &smoke, "--mem", "3G", &script]);
    let asked: Value = serde_json::from_str(&asked).unwrap();
    assert_eq!((&asked["mem_mib_per_node"], asked["time_limit_s"].is_u64()), (&json!(3072), true));
}

#[test]
fn a_job_that_ran_out_of_memory_is_advised_upward_and_then_fits() {
    if !has_root() {
        return;
    }
    let (cluster, program) = (Cluster::of(1), "dd if=/dev/zero of=/dev/null bs=90M count=1");
    let id = cluster[0].submit(&["--mem", "64M"], program);
    assert_eq!(cluster[0].finished(&id)["state"], "out_of_memory");
    let report = cluster[0].report(&id);
    assert_eq!((&report["bottleneck"], &report["suggest"]["mem_mib"]), (&json!("memory"), &json!(128)));
    assert_eq!(cluster[0].finished(&cluster[0].submit(&["--like", &id], program))["state"], "completed");
}

#[test]
fn a_job_that_ran_out_of_time_is_advised_upward_and_towards_a_checkpoint() {
    let cluster = Cluster::of(1);
    let id = cluster[0].submit(&["--time", "2s"], "sleep 600");
    assert_eq!(cluster[0].finished(&id)["state"], "timeout");
    let report = cluster[0].report(&id);
    assert_eq!(report["suggest"]["time_limit_s"], 4);
    assert!(report["findings"][0].as_str().unwrap().contains("--signal USR1@1 --requeue"), "{report}");
}

#[test]
fn too_few_samples_give_no_advice_and_many_tiny_jobs_should_be_an_array() {
    let cluster = Cluster::of(1);
    let (node, none) = (&cluster[0], json!({"cpus": null, "mem_mib": null, "gpus": null, "time_limit_s": null}));
    let (held, short) = (node.submit(&["--hold"], "true"), node.submit(&[], "true"));
    node.finished(&short);
    for id in [&held, &short] {
        let report = node.report(id);
        assert_eq!((&report["bottleneck"], &report["suggest"]), (&json!("not_enough_data"), &none));
        assert!(node.run(&["report", id]).ok().contains("not enough data"));
        node.run(&["submit", "--like", id, "--", "true"]).refused("not enough data");
    }
    node.run(&["report", "991"]).refused("no job 991");
    node.run(&["report", &format!("{short}_1")]).refused("not an array");
    for scale in ["0", "-2", "nan", "inf", "many"] {
        node.run(&["report", &short, "--scale", scale]).refused("times as much work");
    }
    node.run(&["submit", "--scale", "2", "--", "true"]).refused("--like");

    let ids: Vec<String> = (0..20).map(|seed| node.submit(&["--name", &format!("seed-{seed}")], "true")).collect();
    ids.iter().for_each(|id| drop(node.finished(id)));
    let report = node.report(&ids[3]);
    assert_eq!(report["bottleneck"], "scheduling");
    assert!(report["findings"][0].as_str().unwrap().contains("--array 1-20"), "{report}");
}

#[test]
fn an_array_is_sized_by_its_largest_task_on_whichever_node() {
    let cluster = Cluster::of(2);
    let id = cluster[0]
        .submit(&["--array", "1-90"], "[ $PEERQ_TASK_ID != 44 ] || dd if=/dev/zero of=/dev/null bs=80M count=1");
    cluster[1].finished(&id);
    let peak = |id: &str| cluster[1].report(id)["peak_mem_mib"].as_u64().unwrap();
    assert!(peak(&id) >= 70 && peak(&format!("{id}_44")) == peak(&id) && peak(&format!("{id}_45")) < 70);
    assert_eq!(cluster[1].report(&id)["task_count"], 90);
    cluster[1].run(&["report", &format!("{id}_91")]).refused("has no task 91");
}

#[test]
fn samples_outlast_a_restart_and_a_public_record_names_nothing() {
    let mut cluster = Cluster::of(1);
    cluster.add("secret-host", &[]);
    let (asker, runner) = (&cluster[0], &cluster[1]);
    asker.run(&["set", "account", "secret-account", "shares=1"]).ok();
    asker.run(&["set", "partition", "secret-partition", "nodes=secret-host"]).ok();
    let options = ["--name", "secret\x1b[2J", "--account", "secret-account", "--partition", "secret-partition"];
    let id = asker.submit(&[&options[..], &["--output", "secret-path", "--comment", "secret"]].concat(), AWAIT_GO);
    asker.await_samples(&id, 6);
    let before = runner.report(&id)["samples"][0].clone();
    runner.stop();
    runner.start();
    asker.await_node("secret-host", "up");
    asker.await_samples(&id, 7);
    cluster.write("go", "");
    asker.finished(&id);
    until_equal(|| asker.report(&id)["samples"][0].clone(), before);
    assert!(asker.run(&["report", &id]).ok().contains("secret\\u{1b}[2J"));

    let (public, whole) = (asker.run(&["report", &id, "--public"]).ok(), asker.report(&id));
    let (user, work) = (whole["user"].as_str().unwrap(), fs::canonicalize(&cluster.work).unwrap());
    for private in ["secret", &format!("\"{user}\""), work.to_str().unwrap(), "\"id\""] {
        assert!(!public.contains(private), "{private} is in {public}");
    }
    assert_eq!(serde_json::from_str::<Value>(&public).unwrap()["suggest"], whole["suggest"]);

    runner.stop();
    asker.await_node("secret-host", "down");
    let without = asker.run(&["report", &id, "--json"]);
    assert!(without.err.contains("on secret-host are missing"), "{without:?}");
    let without: Value = serde_json::from_str(&without.ok()).unwrap();
    assert_eq!([&without["bottleneck"], &without["peak_mem_mib"]], [&whole["bottleneck"], &whole["peak_mem_mib"]]);
}
