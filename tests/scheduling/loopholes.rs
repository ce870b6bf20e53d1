//! What an owner must not gain by extending, suspending or updating a job, or from a removed rule.

use std::os::unix::process::CommandExt;

use super::words;
use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root, until, until_equal};

impl Node {
    #[track_caller]
    fn as_owner(&self, line: &str) -> Outcome {
        self.run_as(NOBODY, &words(line))
    }

    /// Runs a command of Slurm, PBS or LSF, through a link that the owner can reach.
    #[track_caller]
    fn foreign(&self, line: &str) -> Outcome {
        let (binary, words) = (self.command_as(Some(NOBODY), &[]), words(line));
        let link = self.dir.with_file_name(words[0]);
        if !link.exists() {
            std::os::unix::fs::symlink(binary.get_program(), &link).unwrap();
        }
        let mut command = std::process::Command::new(link);
        command.uid(NOBODY);
        Outcome::of(
            command.args(&words[1..]).env("PEERQ_DIR", &self.dir).current_dir(binary.get_current_dir().unwrap()),
        )
    }

    #[track_caller]
    fn occupy_as_owner(&self, options: &str) -> String {
        let id = self.submit_as(NOBODY, options, AWAIT_GO);
        self.await_state(&id, "running");
        id
    }
}

#[test]
fn an_owner_extends_a_backfilled_job_only_up_to_the_booking() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(2);
    let node = &cluster[1];
    node.occupy("--on a --cpus 2 --time 1h");
    let big = node.submit(&words("--on a --cpus 4"), "true");
    node.await_reason(&big, "waiting for 4 free cores");
    let (small, elsewhere) = (node.occupy_as_owner("--on a --time 10m"), node.occupy_as_owner("--on b --time 10m"));
    let harm = format!("would delay job {big}");
    node.as_owner(&format!("update {small} --time none")).refused(&harm);
    node.foreign(&format!("scontrol update JobId={small} TimeLimit=30-0")).refused(&harm);
    node.foreign(&format!("qalter -l walltime=720:00:00 {small}")).refused(&harm);
    node.foreign(&format!("bmod -W 720:00 {small}")).refused(&harm);
    let refusal = node.as_owner(&format!("update {small} --time 30d")).err;
    let most = refusal.split_once("--time ").and_then(|(_, rest)| rest.split(',').next()).expect(&refusal);
    assert_eq!(node.show(&small)["time_limit_s"], 600);
    node.as_owner(&format!("update {small} --time {most}")).ok();
    assert!((3400..3600).contains(&node.show(&small)["time_limit_s"].as_u64().unwrap()));
    node.as_owner(&format!("update {small} --time 2h")).refused("no more than its");

    node.run(&words("drain b --at +2h")).ok();
    node.as_owner(&format!("update {elsewhere} --time 3h")).refused("would run into the maintenance of b");
    node.as_owner(&format!("update {elsewhere} --time 90m")).ok();
    node.run(&["update", &small, "--time", "30d"]).ok();
    assert_eq!([&small, &elsewhere].map(|id| node.show(id)["time_limit_s"].clone()), [30 * 86_400, 5400]);
}

#[test]
fn room_beside_a_booked_job_is_given_to_one_extension_only() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.occupy("--cpus 2 --time 1h");
    let [one, other] = [(); 2].map(|()| node.occupy_as_owner("--time 10m"));
    let big = node.submit(&["--cpus", "3"], "true");
    node.await_reason(&big, "waiting for 3 free cores");
    node.as_owner(&format!("update {one} {other} --time 30d")).refused(&format!("job {other} can have"));
    node.as_owner(&format!("update {other} --time 30d")).refused(&format!("would delay job {big}"));
    assert_eq!([&one, &other].map(|id| node.show(id)["time_limit_s"].clone()), [30 * 86_400, 600]);
}

#[test]
fn a_job_that_keeps_its_gpu_through_its_owners_suspension_is_charged_and_times_out() {
    let mut cluster = Cluster::empty();
    cluster.add_with_gpus("a", &["a100"]);
    let node = &cluster[0];
    let id = node.occupy("--gpus 1 --time 1h");
    assert!(node.run(&["suspend", &id]).err.contains("it is still charged, and its clock runs"));
    node.kill();
    node.start();
    let usage = || node.json(&["shares"])[0]["core_hours"].as_f64().unwrap();
    let before = usage();
    until("its usage to grow", || usage() > before);
    node.run(&["update", &id, "--time", "10s"]).ok();
    assert_eq!(node.finished(&id)["state"], "timeout");
    until("its whole time in its record", || node.json(&["history"])["attempts"][0]["seconds"].as_f64() >= Some(9.9));
}

#[test]
fn a_job_that_its_owner_suspended_is_still_preempted() {
    for (held, wanted) in [("--gpus 1 --mem 1G", "--gpus 1 --mem 1G"), ("--mem 4G", "--mem 1G")] {
        let mut cluster = Cluster::empty();
        cluster.add_with_gpus("a", &["a100"]);
        let node = &cluster[0];
        let id = node.occupy(&format!("{held} --preemptible"));
        node.run(&["suspend", &id]).ok();
        node.run(&["wait", &node.submit(&words(wanted), "true")]).ok();
        node.await_reason(&id, "it is suspended until you run");
        cluster.write("go", "");
        node.run(&["resume", &id]).ok();
        assert_eq!(node.finished(&id)["attempt"], 2);
    }
}

#[test]
fn an_admins_suspension_stops_the_clock_and_only_an_admin_ends_it() {
    if !has_root() {
        return;
    }
    let mut cluster = Cluster::empty();
    cluster.add_with_gpus("a", &["a100"]);
    let node = &cluster[0];
    let id = node.occupy_as_owner("--gpus 1 --cpus 1 --mem 1G --time 10s");
    node.as_owner(&format!("suspend {id}")).ok();
    node.run(&["suspend", &id]).ok();
    for verb in ["resume", "suspend", "requeue"] {
        node.as_owner(&format!("{verb} {id}")).refused("suspended by an admin");
    }
    for line in [
        "scontrol resume",
        "scontrol requeue",
        "scontrol requeuehold",
        "bresume",
        "bkill -s CONT",
        "qsig -s resume",
        "qrerun",
    ] {
        node.foreign(&format!("{line} {id}")).refused("suspended by an admin");
    }
    node.as_owner(&format!("signal --all CONT {id}")).ok();
    cluster.write("go", "");
    // It would see `go` if the signal had thawed it, and time out if its clock ran.
    node.run(&words("run --mem 1G -- sleep 11")).ok();
    node.await_reason(&id, "it continues when an admin resumes it");
    node.run(&["resume", &id]).ok();
    assert_eq!(node.finished(&id)["state"], "completed");
}

#[test]
fn an_admins_priority_stands_until_an_admin_gives_it_back() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let [id, array] = ["--hold", "--hold --array 1-3"].map(|options| node.submit_as(NOBODY, options, "true"));
    let (task, refusal) = (format!("{array}_2"), "was set by an admin");
    node.run(&["update", &id, &task, "--priority=-50"]).ok();
    for named in [&id, &array, &task] {
        node.as_owner(&format!("update {named} --priority 7")).refused(refusal);
    }
    node.as_owner(&format!("update {id} --priority 0 --cpus 2")).refused(refusal);
    for line in
        [format!("scontrol top {id}"), format!("scontrol top {array}"), format!("scontrol update JobId={id} Nice=0")]
    {
        node.foreign(&line).refused(refusal);
    }
    node.as_owner(&format!("update {id} {array} --cpus 2")).ok();
    node.as_owner(&format!("update {array}_3 --priority 7")).ok();
    node.as_owner(&format!("update {task} --priority 7")).refused(refusal);
    let priority = |id: &str| node.show(id)["priority"].clone();
    assert_eq!([&id, &task, &format!("{array}_3")].map(|id| priority(id)), [-50, -50, 7]);
    node.run(&["update", &id, "--priority", "0"]).ok();
    node.as_owner(&format!("update {id} --priority 7")).ok();
    assert_eq!(priority(&id), 7);
}

#[test]
fn the_jobs_of_a_removed_rule_wait_until_they_are_updated() {
    for kind in ["partition", "qos", "account"] {
        let cluster = Cluster::of(1);
        let node = &cluster[0];
        node.set(&format!("{kind} open default=true"), node);
        node.set(&format!("{kind} narrow max_jobs=1"), node);
        node.occupy(&format!("--{kind} narrow"));
        let ids = [(); 2].map(|()| node.submit(&[&format!("--{kind}"), "narrow"], "true"));
        node.await_reason(&ids[1], "is capped at 1");
        node.set(&format!("{kind} narrow --remove"), node);
        node.run(&["run", "--", "true"]).ok();
        assert!(node.run(&["why", &ids[0]]).ok().contains(&format!("its {kind} narrow was removed")));
        assert!(node.run(&["status"]).ok().contains("of 2 jobs was removed"));
        for (id, name) in ids.iter().zip(["open", "none"]) {
            node.run(&["update", id, &format!("--{kind}"), name]).ok();
            assert_eq!(node.finished(id)[kind], "open");
        }
    }
}

#[test]
fn a_running_job_escapes_no_time_limit_when_its_partition_is_removed() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.set("partition short max_time=1h", node);
    let id = node.occupy_as_owner("");
    node.set("partition short --remove", node);
    node.as_owner(&format!("update {id} --time 30d")).refused("partition short was removed");
    node.as_owner(&format!("update {id} --time 30m")).ok();
}

#[test]
fn an_urgent_job_that_is_declined_preempts_once_and_again_after_its_release() {
    let mut cluster = Cluster::empty();
    let config = cluster.config_with("", &[("prolog", "test $PEERQ_JOB_NAME != urgent || test -e mended")]);
    cluster.add("a", &["--config", &config]);
    let node = &cluster[0];
    node.submit(&words("--mem 4G --preemptible"), &format!("echo $PEERQ_ATTEMPT >> log; {AWAIT_GO}"));
    cluster.await_line("log");
    // With its begin time, it is too old to fail at its first decline.
    let urgent = node.submit(&words("--name urgent --begin +7s"), "true");
    // This reason is given only after a retry, with the victim running again.
    node.await_reason(&urgent, "a declined it, so it preempts nothing there for");
    assert_eq!(cluster.await_lines("log", 2), ["1", "2"]);
    cluster.write("mended", "");
    node.run(&["release", &urgent]).ok();
    assert_eq!(node.finished(&urgent)["state"], "completed");
    until_equal(|| cluster.read("log"), "1\n2\n3\n");
}
