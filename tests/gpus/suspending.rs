//! Moving a job off its GPU and back, with a stand-in for cuda-checkpoint.

use std::{fs, process::Command};

use nix::sys::signal::Signal;

use super::*;
use crate::support::signal;

/// One GPU, with a job on it that has 512 MiB of its memory.
struct Bench {
    cluster: Cluster,
    machine: StandIn,
    trainer: Holder,
}

impl Bench {
    fn new(options: &str) -> Self {
        let (machine, mut cluster) = (StandIn::new(a100s(1)), Cluster::empty());
        // Another process writes it: a descriptor of ours, inherited by a child, would make it "text file busy".
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/gpus/cuda-checkpoint.sh");
        assert!(
            Command::new("install").arg(source).arg(machine.root().join("cuda-checkpoint")).status().unwrap().success()
        );
        let mut node = cluster.prepare("a", &[]);
        node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
        node.env.push(("PATH".into(), format!("{}:/usr/bin:/bin", machine.root().display()).into()));
        cluster.admit(node);
        let shell = format!(
            "trap ': >{}/answer-$$' USR2; echo $$ >held-$PEERQ_JOB_ID; until [ -e go ]; do sleep 0.02; done",
            machine.root().display()
        );
        let options: Vec<&str> = ["--gpus", "1", "--cpus", "1"].into_iter().chain(options.split(' ')).collect();
        let trainer = started(&cluster, cluster[0].submit(&options, &shell));
        machine.change(|script| script.gpu("GPU-0").processes.push(FakeProcess::real(trainer.pid, 512)));
        Self { cluster, machine, trainer }
    }

    fn calls(&self) -> String {
        self.read("calls").trim().replace('\n', " ")
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.machine.root().join(name)).unwrap_or_default()
    }

    /// Returns the job's reason.
    #[track_caller]
    fn suspend(&self) -> String {
        self.cluster[0].run(&["suspend", &self.trainer.id]).ok();
        self.cluster[0].await_state(&self.trainer.id, "suspended")["reason"].as_str().unwrap().into()
    }

    /// A job that fails if the trainer is still on the GPU.
    fn borrow_gpu(&self, then: &str) -> String {
        let check =
            format!("! grep -q '^process GPU-0 {} ' {}/script", self.trainer.pid, self.machine.root().display());
        self.cluster[0].submit(&["--gpus", "1", "--cpus", "1", "--mem", "1G"], &format!("{check} && {then}"))
    }

    #[track_caller]
    fn finish(&self) {
        self.cluster[0].await_state(&self.trainer.id, "running");
        self.cluster.write("go", "");
        let job = self.cluster[0].finished(&self.trainer.id);
        assert_eq!((&job["state"], &job["attempt"]), (&"completed".into(), &1.into()));
    }
}

#[test]
fn a_suspended_job_lends_its_gpu_and_gets_it_back_once_the_borrower_ends() {
    let bench = Bench::new("--mem 1G");
    let (node, id) = (&bench.cluster[0], &bench.trainer.id);
    assert!(!bench.suspend().contains("stay held"));
    let borrower = bench.borrow_gpu(HOLD.replace("; ", " && ").as_str());
    started(&bench.cluster, borrower.clone());
    node.kill();
    node.start();
    node.run(&["resume", id]).ok();
    let next = bench.borrow_gpu("true");
    await_reason(node, id, "once the resources that it gave up are free again");
    assert_eq!(bench.calls(), "lock checkpoint");
    cancel(node, &borrower);
    node.await_state(id, "running");
    until_equal(|| bench.read(&format!("state-{}", bench.trainer.pid)), "running\n");
    assert_eq!(bench.calls(), "lock checkpoint restore unlock");
    assert_eq!(node.show(&next)["state"], "pending");
    bench.finish();
}

#[test]
fn an_urgent_job_borrows_the_gpu_of_a_preemptible_one_which_loses_no_work() {
    let bench = Bench::new("--mem 1G --preemptible");
    assert_eq!(bench.cluster[0].finished(&bench.borrow_gpu("true"))["state"], "completed");
    until_equal(|| bench.read(&format!("state-{}", bench.trainer.pid)), "running\n");
    assert_eq!(bench.calls(), "lock checkpoint restore unlock");
    bench.finish();
}

#[test]
fn after_a_failed_checkpoint_the_victim_is_requeued_and_the_urgent_job_waits_to_see_the_gpu_free() {
    let bench = Bench::new("--mem 1G --preemptible");
    let node = &bench.cluster[0];
    bench.machine.write("fail-checkpoint", "");
    let urgent = bench.borrow_gpu("true");
    until("the victim to end", || !is_alive(bench.trainer.pid));
    await_states(node, "foreign");
    await_reason(node, &urgent, "waiting for 1 free GPU");
    assert_eq!(bench.calls(), "lock checkpoint unlock");
    bench.machine.change(|script| script.gpu("GPU-0").processes.clear());
    assert_eq!(node.finished(&urgent)["state"], "completed");
    until_equal(|| node.show(&bench.trainer.id)["attempt"].clone(), 2);
}

#[track_caller]
fn assert_stays_held(bench: &Bench, cause: &str, calls: &str) {
    assert_has(&bench.suspend(), &format!("its GPUs stay held, as {cause}"));
    assert_eq!(bench.calls(), calls);
    await_reason(&bench.cluster[0], &bench.borrow_gpu("true"), "waiting for 1 free GPU");
    bench.cluster[0].run(&["resume", &bench.trainer.id]).ok();
    bench.finish();
}

#[test]
fn a_checkpoint_that_claims_success_and_frees_nothing_is_undone() {
    let bench = Bench::new("--mem 1G");
    bench.machine.write("fake-checkpoint", "");
    assert_stays_held(&bench, "the driver still shows process", "lock checkpoint restore unlock");
}

#[test]
fn a_tool_that_hangs_is_ended_and_the_gpu_stays_held() {
    let bench = Bench::new("--mem 1G");
    bench.machine.write("hang-lock", "");
    assert_stays_held(&bench, "`cuda-checkpoint --action lock` did not end within 20 s", "lock");
    assert!(!is_alive(bench.read("hung").trim().parse().unwrap()));
}

#[test]
fn gpu_memory_that_would_not_fit_in_the_jobs_own_memory_is_not_moved() {
    assert_stays_held(&Bench::new("--mem 512M"), "with its GPU memory it would need", "");
}

#[test]
fn gpu_memory_that_outgrows_the_jobs_own_just_before_the_lock_is_not_moved() {
    let bench = Bench::new("--mem 1G");
    bench.machine.write("grow", "");
    assert_stays_held(&bench, "with its GPU memory it would need 4.2G", "lock unlock");
}

#[test]
fn a_process_of_no_job_is_never_checkpointed() {
    let bench = Bench::new("--mem 1G");
    let stranger = FakeProcess::foreign(4_200_001, 0, "python", 64);
    bench.machine.change(|script| script.gpu("GPU-0").processes.push(stranger));
    assert_stays_held(&bench, "process 4200001, which is not the job's", "");
}

#[test]
fn without_the_tool_suspend_says_that_the_gpu_stays_held() {
    let (machine, mut cluster) = (StandIn::new(a100s(1)), Cluster::empty());
    let mut node = cluster.prepare("a", &[]);
    node.env.extend(machine.env().map(|(name, value)| (name.into(), value)));
    node.env.push(("PATH".into(), machine.root().into()));
    cluster.admit(node);
    let job = hold(&cluster, &["--gpus", "1"]);
    assert_has(&cluster[0].run(&["suspend", &job.id]).err, "its GPUs stay held, as a has no cuda-checkpoint");
    assert_eq!(cancel(&cluster[0], &job.id)["state"], "cancelled");
}

#[test]
fn a_failed_restore_ends_the_job_with_the_tools_words() {
    let bench = Bench::new("--mem 1G");
    let (node, id) = (&bench.cluster[0], &bench.trainer.id);
    bench.suspend();
    bench.machine.write("fail-restore", "");
    node.run(&["resume", id]).ok();
    let job = node.finished(id);
    assert_eq!(job["state"], "failed");
    assert_has(job["reason"].as_str().unwrap(), "Could not restore on process ID");
    assert_has(&node.run(&["logs", id]).ok(), "its GPU memory could not be restored");
}

#[test]
fn a_daemon_that_dies_in_the_middle_of_a_checkpoint_finishes_it_on_its_return() {
    let bench = Bench::new("--mem 1G");
    let (node, id) = (&bench.cluster[0], &bench.trainer.id);
    bench.machine.write("hang-checkpoint", "");
    let mut client = node.command(&["suspend", id]).stderr(std::process::Stdio::null()).spawn().unwrap();
    until("the tool to hang", || bench.read("hung").ends_with('\n'));
    client.kill().and_then(|()| client.wait()).unwrap();
    node.kill();
    signal(bench.read("hung").trim().parse().unwrap(), Signal::SIGKILL);
    fs::remove_file(bench.machine.root().join("hang-checkpoint")).unwrap();
    node.start();
    assert_eq!(node.finished(&bench.borrow_gpu("true"))["state"], "completed");
    assert_eq!(bench.calls(), "lock checkpoint unlock lock checkpoint");
    node.run(&["resume", id]).ok();
    bench.finish();
}
