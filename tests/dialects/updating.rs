//! Changes to a job that waits, and to single tasks of an array.

use itertools::Itertools;
use serde_json::json;

use crate::support::{AWAIT_GO, Cluster, NOBODY, has_root, until_equal};

#[test]
fn a_waiting_job_can_change_its_size_partition_name_and_dependency() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    node.run(&["set", "partition", "one", "nodes=n1", "default=true"]).ok();
    node.run(&["set", "partition", "two", "nodes=n2", "max_time=1h"]).ok();
    let never = node.queue("sbatch -H --wrap true");
    let shell = "echo $SLURM_JOB_NAME $SLURMD_NODENAME $SLURM_CPUS_ON_NODE $SLURM_MEM_PER_NODE $CUDA_VISIBLE_DEVICES";
    let id = node.queue(&format!("sbatch -n1 -c2 -t 120 -d afterok:{never} -o %x.out --wrap '{shell}'"));
    let update = |id: &str, pairs: &str| node.shell(&format!("scontrol update JobId={id} {pairs}"));
    update(&id, "Partition=two").refused("allows 1h");
    update(&id, "Gres=gpu:3").refused("3 GPUs");
    update(&never, &format!("Dependency=afterany:{id}")).refused("would wait for itself");
    update(&id, "Partition=two TimeLimit=30 Gres=gpu:2 MinMemoryNode=300 NumTasks=2 JobName=new").ok();
    assert_eq!(node.show(&id)["state"], "pending");
    update(&id, "Dependency=").ok();
    node.finished(&id);
    assert_eq!(cluster.read("new.out"), "new n2 4 300 0,1\n");
    update(&id, "JobName=late").refused("has already ended");
}

#[test]
fn a_running_job_keeps_its_size_and_its_file_but_can_change_its_name() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.submit(&["--name", "old", "--output", "%x.out"], &format!("echo said; {AWAIT_GO}"));
    cluster.await_line("old.out");
    node.run(&["update", &id, "--cpus", "2"]).refused("has started");
    node.run(&["update", &id, "--name", "new"]).ok();
    assert_eq!((node.show(&id)["name"].clone(), node.run(&["logs", &id]).ok()), (json!("new"), "said\n".into()));
}

#[test]
fn what_why_advises_can_be_run_as_it_stands() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    for name in ["n1", "n2"] {
        node.await_state(&node.submit(&["--on", name, "--cpus", "3", "--mem", "3G"], AWAIT_GO), "running");
    }
    let wishes = [&["--gpus", "1", "--mem", "1M"][..], &["--mem", "2G"], &["--exclusive", "--mem", "1M"]];
    for (options, obstacle) in
        wishes.into_iter().zip(["only for their default share of that node, 2 cores", "2G", "whole node"])
    {
        let id = node.submit(options, "true");
        let why = || node.json(&["why", &id]);
        until_equal(|| why()["obstacle"].as_str().unwrap().contains(obstacle) && why()["remedy"].is_string(), true);
        let advice = why()["remedy"].as_str().unwrap().to_string();
        node.run(&Vec::from_iter(["update", &id].into_iter().chain(advice.split(' ')))).ok();
        assert_eq!(node.finished(&id)["state"], "completed");
    }
}

#[test]
fn single_tasks_are_held_released_and_updated() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.queue(
        "sbatch -H -a 0-4%1 --mem=100 --wrap 'echo $SLURM_ARRAY_TASK_ID $SLURM_MEM_PER_NODE $SLURM_CPUS_ON_NODE >>ran'",
    );
    node.shell(&format!("scontrol update JobId={id}_3 MinMemoryNode=300 && scontrol release {id}_3")).ok();
    assert_eq!(cluster.await_line("ran"), "3 300 1");
    node.run(&["update", &format!("{id}_1"), "--mem", "200M"]).ok();
    node.run(&["update", &id, "--cpus", "2"]).ok();
    assert_eq!([0, 1].map(|task| node.show(&format!("{id}_{task}"))["mem_mib"].clone()), [100, 200]);
    node.run(&["update", &format!("{id}_1-2"), "--name", "own"]).refused("for all of them or for one");
    node.shell(&format!("scontrol release {id}_[0-1] {id}_4")).ok();
    assert_eq!(Vec::from_iter(cluster.await_lines("ran", 4)[1..].iter().sorted()), ["0 100 2", "1 200 2", "4 100 2"]);
    until_equal(|| node.table("squeue -h -o '%K %r'"), ["2%1 JobHeldUser"]);
    node.run(&["release", &id]).ok();
    assert_eq!(node.finished(&id)["state"], "completed");
}

#[test]
fn running_tasks_keep_their_gpus_in_the_count_when_their_array_changes() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    node.run(&["set", "user", "*", "max_gpus=2"]).ok();
    let id = node.submit(
        &["--array", "0-3%1", "--gpus", "2", "--cpus", "1", "--mem", "1M"],
        &format!("echo [$CUDA_VISIBLE_DEVICES] >>ran; {AWAIT_GO}"),
    );
    cluster.await_line("ran");
    node.shell(&format!("scontrol update JobId={id} Gres=gpu:0 ArrayTaskThrottle=2")).ok();
    assert_eq!(cluster.await_lines("ran", 2), ["[0,1]", "[]"]);
    let other = node.submit(&["--gpus", "1"], "true");
    assert!(node.show(&other)["reason"].as_str().unwrap().contains("with 2 in use"));
}

#[test]
fn an_admins_hold_on_one_task_outlasts_its_owners_release() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.run_as(NOBODY, &["submit", "--hold", "--array", "0-1", "--", "true"]).ok().trim().to_string();
    node.run(&["hold", &format!("{id}_1")]).ok();
    for named in [id.clone(), format!("{id}_0-1")] {
        node.run_as(NOBODY, &["release", &named]).refused("held by an admin");
    }
    node.run_as(NOBODY, &["release", &format!("{id}_0")]).ok();
    node.run(&["wait", &format!("{id}_0")]).ok();
    assert_eq!(node.show(&format!("{id}_1"))["reason"], "it is held by an admin");
}

#[test]
fn a_job_waits_for_one_task_for_one_of_several_jobs_or_for_the_tasks_that_match() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let array = node.queue("sbatch -H -a 1-3 --wrap 'test $SLURM_ARRAY_TASK_ID != 2'");
    let after = |list: String| node.queue(&format!("sbatch --wrap true -d {list}"));
    node.shell(&format!("sbatch -d afterok:{array}_9 --wrap true")).refused("no task 9");
    let (first, either) =
        (after(format!("afterok:{array}_1")), after(format!("'afterok:{array}_2?afterany:{array}_1'")));
    let (never, kept) =
        (after(format!("afterok:{array}_2")), after(format!("afterok:{array}_2 --kill-on-invalid-dep=no")));
    let matched = after(format!("aftercorr:{array} -a 1,2,7"));
    node.run(&["release", &format!("{array}_1-2")]).ok();
    assert_eq!(
        [&first, &either, &never].map(|id| node.finished(id)["state"].clone()),
        ["completed", "completed", "cancelled"]
    );
    until_equal(
        || node.show(&matched)["array"]["states"].clone(),
        json!({"completed": 1, "cancelled": 1, "pending": 1}),
    );
    assert_eq!(node.table(&format!("squeue -h -j {kept} -o %r")), ["DependencyNeverSatisfied"]);
    node.run(&["update", &kept, "--no-dependencies"]).ok();
    assert_eq!(node.finished(&kept)["state"], "completed");

    // In Slurm a cancel counts as a start.
    let held = node.queue("sbatch -H --wrap true");
    let (at_once, later) = (after(format!("after:{held}")), after(format!("after:{held}+60")));
    node.run(&["cancel", &held]).ok();
    assert_eq!(node.finished(&at_once)["state"], "completed");
    assert_eq!(node.table(&format!("squeue -h -j {later} -o %r")), ["BeginTime"]);
}

#[test]
fn a_job_of_several_partitions_starts_in_whichever_is_free_first() {
    let cluster = Cluster::of(2);
    let node = &cluster[0];
    let blockers = ["a", "b"].map(|name| {
        node.run(&["set", "partition", &format!("p{name}"), &format!("nodes={name}")]).ok();
        name
    });
    let blockers = blockers.map(|name| node.submit(&["--partition", &format!("p{name}"), "--cpus", "4"], AWAIT_GO));
    blockers.iter().for_each(|id| drop(node.await_state(id, "running")));
    let id = node.queue("sbatch -p pa,pb --wrap 'echo $SLURM_JOB_PARTITION >>ran'");
    assert_eq!(node.show(&id)["partitions"], json!(["pa", "pb"]));
    node.run(&["cancel", &blockers[1]]).ok();
    assert_eq!((node.finished(&id)["partition"].clone(), cluster.read("ran")), (json!("pb"), "pb\n".into()));

    node.run(&["cancel", &blockers[0]]).ok();
    node.queue(&format!("sbatch -p pa,pb -a 0-1 -c4 --wrap 'echo $SLURM_JOB_PARTITION >>tasks; {AWAIT_GO}'"));
    let mut partitions = cluster.await_lines("tasks", 2);
    partitions.sort();
    assert_eq!(partitions, ["pa", "pb"]);
}

#[test]
fn squeue_shows_tasks_that_differ_on_rows_of_their_own_and_every_form_of_dependency() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.queue("sbatch -b now+1hour -a 0-5 --mem=100 --wrap true");
    node.shell("scontrol uhold 11_2 && scontrol update JobId=11_[4-5] MinMemoryNode=200").ok();
    node.queue("sbatch -H --wrap true");
    node.queue("sbatch -d 'afterok:11_3?after:21+5' --wrap true");
    let rows = ["11_[0-1,3] 100M BeginTime", "11_2 100M JobHeldUser", "11_[4-5] 200M BeginTime"];
    until_equal(
        || node.table("squeue -h -j 11 -o '%i %m %r'").into_iter().sorted().collect::<Vec<_>>(),
        rows.iter().map(|it| it.to_string()).sorted().collect::<Vec<_>>(),
    );
    assert_eq!(node.table("squeue -h -j 31 -o %E"), ["afterok:11_3(unfulfilled)?after:21+5(unfulfilled)"]);
}

#[test]
fn qalter_and_bmod_change_what_a_waiting_job_asks_for() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let size = |id| json!(["name", "cpus", "mem_mib"].map(|key| node.show(id)[key].clone()));
    node.queue("echo true | qsub -h -l select=1:ncpus=4:mem=2gb");
    node.shell("qalter -N small -l select=1:ncpus=2 11 && qalter -l mem=1gb 11").ok();
    assert_eq!(size("11"), json!(["small", 2, 1024]));
    node.shell("bsub -n 4 -M 2GB -w 'done(11)' true && bmod -J less -n 2 -M 1GB 21").ok();
    assert_eq!(size("21"), json!(["less", 2, 1024]));
    node.shell("bmod -wn 21 && bwait -w 'done(11) || done(21)'").ok();
}

#[test]
fn a_tasks_own_request_outlasts_it_in_sacct_and_in_a_rerun() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    node.queue("sbatch -H -a 1-2 -t 1 -n1 --gpus-per-task=1 --mem=100 --wrap false");
    node.shell("scontrol update JobId=11_2 NumTasks=2 MinMemoryNode=300 TimeLimit=7 && scontrol release 11").ok();
    node.finished("11");
    let rows = ["11_1 00:01:00 100M", "11_2 00:07:00 300M"];
    until_equal(|| node.table("sacct -Xn -j 11 -o JobID,Timelimit,ReqMem"), rows);
    node.run(&["rerun", "11"]).refused("different requests");
    let again = node.show(node.run(&["rerun", "11_2"]).ok().trim());
    assert_eq!(json!([again["gpus"], again["mem_mib"]]), json!([2, 300]));
}

#[test]
fn an_owner_can_release_what_an_admin_held_with_uhold() {
    if has_root() {
        let cluster = Cluster::of(1);
        let node = &cluster[0];
        node.run_as(NOBODY, &["submit", "--begin", "+1h", "--", "true"]).ok();
        node.shell("scontrol uhold 11").ok();
        node.run_as(NOBODY, &["release", "11"]).ok();
        node.shell("scontrol hold 11").ok();
        node.run_as(NOBODY, &["release", "11"]).refused("admin");
    }
}

#[test]
fn a_task_gives_itself_a_name_and_a_comment() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let own = "scontrol update JobId=$SLURM_JOB_ID Name=run$SLURM_ARRAY_TASK_ID Comment=seed$SLURM_ARRAY_TASK_ID";
    let id = node.complete(&format!(
        "sbatch -J sweep -a 1-3 -o %x-%a --wrap 'echo said; [ $SLURM_ARRAY_TASK_ID = 3 ] || {own}'"
    ));
    assert_eq!(node.table("sacct -Xn -o JobID,JobName,Comment"), ["11_1 run1 seed1", "11_2 run2 seed2", "11_3 sweep"]);
    assert!(node.shell("scontrol show job 11_2").ok().contains("/sweep-2\n"));
    assert_eq!(node.run(&["logs", &format!("{id}_2")]).ok(), "said\n");
    assert_eq!(
        ["run2", "sweep"].map(|name| node.table(&format!("sacct -Xn -o JobID --name {name}"))),
        [["11_2"], ["11_3"]]
    );
    assert!(node.run(&["history", "--name", "run1"]).ok().contains("11_1"));

    node.queue("sbatch -H -a 1-2 -o %a.out --wrap 'echo $SLURM_JOB_NAME'");
    node.shell("scontrol update JobId=21_2 Name=early && scontrol update JobName=early Comment=x && scontrol release Name=early").ok();
    assert_eq!((cluster.await_line("2.out"), node.show("21_1")["state"].clone()), ("early".into(), json!("pending")));
}

#[test]
fn an_update_keeps_a_total_of_gpus_and_may_spread_a_job_anew() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    let size = |id| json!(["node_count", "gpus", "cpus"].map(|key| node.show(id)[key].clone()));
    node.shell("sbatch -H --gpus=2 --wrap true && scontrol update JobId=11 NumNodes=2").ok();
    assert_eq!(size("11"), json!([2, 1, null]));
    node.shell("echo 'echo $OMP_NUM_THREADS >threads' | qsub -h -l select=1:ncpus=2 && qalter -l select=2:ncpus=3 21")
        .ok();
    assert_eq!(size("21"), json!([2, 0, 3]));
    node.shell("bsub -H -n 2 true && bmod -n 8 31 && qrls 21").ok();
    assert_eq!((size("31"), cluster.await_line("threads")), (json!([2, 0, 4]), "3".into()));
    node.shell("bsub -H -n 4 true && bmod -R 'span[ptile=2]' 41").ok();
    node.shell("sbatch -H -n1 -c4 --wrap true && scontrol update JobId=51 NumTasks=2").ok();
    assert_eq!(["41", "51"].map(size), [json!([2, 0, 2]), json!([2, 0, 4])]);
    node.queue("sbatch -H -N1 -n1 -c4 --wrap true");
    node.shell("scontrol update JobId=61 NumTasks=2").refused("8 cores");
}

#[test]
fn a_renamed_singleton_waits_no_longer_and_only_unmet_dependencies_are_shown() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.complete("sbatch --wrap true");
    node.shell("sbatch -H -J one --wrap true && sbatch -J one -d singleton,afterok:11 --wrap true").ok();
    assert_eq!(node.table("squeue -h -j 31 -o %E"), ["singleton(unfulfilled)"]);
    node.shell("scontrol update JobId=31 Name=two").ok();
    assert_eq!(node.finished("31")["state"], "completed");
}

#[test]
fn scontrol_moves_files_reorders_holds_by_name_and_writes_a_script() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let job = |word| node.queue(&format!("sbatch -J pair -c4 -b now+1hour --wrap 'echo {word} >>../order; pwd'"));
    let ids = ["first", "second"].map(job);
    node.shell("mkdir sub && scontrol hold Name=pair && scontrol top 21").ok();
    node.shell("scontrol update JobId=11,21 WorkDir=sub StdOut=%j.log StartTime=now && scontrol release JobName=pair")
        .ok();
    ids.iter().for_each(|id| drop(node.finished(id)));
    assert_eq!(cluster.read("order"), "second\nfirst\n");
    assert!(cluster.read("sub/11.log").ends_with("/sub\n"));
    node.shell("scontrol write batch_script 21").ok();
    assert!(cluster.read("slurm-21.sh").contains("echo second"));

    node.queue(&format!("sbatch --wrap 'echo ran >>runs; {AWAIT_GO}'"));
    cluster.await_line("runs");
    node.shell("scontrol update JobId=31 StdOut=late").refused("has started");
    node.shell("scontrol requeuehold 31").ok();
    until_equal(|| node.table("squeue -h -j 31 -o '%t %r'"), ["PD JobHeldUser"]);
}

#[test]
fn an_exclusive_job_has_all_the_gpus_of_nodes_that_differ() {
    let mut cluster = Cluster::with_gpus(1);
    let config = cluster.write("large.toml", "[[gpu]]\ntype = \"a100\"\nmemory = \"40G\"\n".repeat(3));
    cluster.add("n2", &["--config", &config]);
    let node = &cluster[0];
    node.complete("sbatch -N2 --exclusive -o out --wrap 'srun printenv CUDA_VISIBLE_DEVICES | sort'");
    assert_eq!(cluster.read("out"), "0,1\n0,1,2\n");
    let seen = "sh -c 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES' | sort";
    let steps = ["--gres=gpu:1", "-N1 -n1 --gres=gpu:3", "-n5 --gpus-per-task=1"].map(|it| format!("srun {it} {seen}"));
    cluster.write("steps", format!("#!/bin/sh\n{}\n", steps.join("\n")));
    node.complete("sbatch -N2 --exclusive -o out steps");
    assert_eq!(cluster.read("out"), "n1 0\nn2 0\nn2 0,1,2\nn1 0\nn1 1\nn2 0\nn2 1\nn2 2\n");
    until_equal(|| node.table("sacct -XnP -j 21 -o AllocTRES"), ["cpu=8,gres/gpu=5,mem=8G,node=2"]);
    node.run(&["set", "user", "*", "max_gpus=4"]).ok();
    node.shell("sbatch -N2 --exclusive --wrap true").refused("it needs 5 GPUs");
}

#[test]
fn a_task_keeps_its_partitions_limit_and_a_wrong_partition_is_refused() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.run(&["set", "partition", "closed", "max_time=1h"]).ok();
    node.run(&["set", "partition", "open", "max_time=2h"]).ok();
    node.shell("sbatch -p open,zz --wrap true").refused("no partition \"zz\"");
    node.queue("sbatch -H -p closed,open -a 1 --wrap true");
    node.run(&["set", "partition", "closed", "max_jobs=0"]).ok();
    node.run(&["release", "11"]).ok();
    node.finished("11");
    assert_eq!(node.table("sacct -Xn -o Partition,Timelimit"), ["open 02:00:00"]);
}

#[test]
fn bsub_keeps_a_command_line_out_of_the_name_and_single_tasks_can_be_stopped() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.shell("bsub -H /bin/echo --token secret && bsub -H 'TOKEN=secret true'").ok();
    assert_eq!(["11", "21"].map(|id| node.show(id)["name"].clone()), ["echo", "bsub"]);
    node.shell("bsub -H -J 'a[1-2]' true && bresume '31[2]'").ok();
    node.run(&["wait", "31_2"]).ok();
    assert_eq!(node.show("31_1")["state"], "pending");
}

#[test]
fn a_singleton_goes_by_the_names_that_jobs_have_now() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let ids = ["-H", "-d singleton", ""].map(|it| node.queue(&format!("sbatch -J one {it} --wrap '{AWAIT_GO}'")));
    node.await_state(&ids[2], "running");
    node.run(&["cancel", &ids[0]]).ok();
    assert_eq!(node.show(&ids[1])["reason"], "it is waiting for job 31 to end");
    assert_eq!(node.table("squeue -h -j 21 -o %E"), ["singleton(unfulfilled)"]);
    node.shell("scontrol update JobId=31 Name=other").ok();
    node.await_state(&ids[1], "running");
}

#[test]
fn an_attempt_keeps_its_own_figures_and_state_in_sacct() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    node.queue(&format!("sbatch -c1 --mem=100 --gres=gpu:1 -t 5 --wrap 'echo >>ran; {AWAIT_GO}'"));
    cluster.await_line("ran");
    node.shell("scontrol requeuehold State=SpecialExit 11").ok();
    node.await_state("11", "pending");
    node.shell("scontrol update JobId=11 NumNodes=2 TimeLimit=9").ok();
    let row = "REQUEUED|cpu=1,gres/gpu=1,mem=100M,node=1|00:05:00";
    until_equal(|| node.table("sacct -DXnP -s RQ -o State,AllocTRES,Timelimit"), [row]);
    node.shell("sacct -S now -E now-1hour").refused("after the end time");

    node.queue(&format!("sbatch -a 1-2 --wrap 'echo >>ran; {AWAIT_GO}'"));
    cluster.await_lines("ran", 3);
    node.shell("scontrol requeue 21_2").ok();
    cluster.await_lines("ran", 4);
    until_equal(|| node.table("sacct -Xn -j 21 -o Restarts"), ["0", "1"]);
}
