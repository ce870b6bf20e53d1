//! What a job and its tasks are given, and what they are told before they are stopped.

use std::collections::BTreeSet;

use crate::support::{AWAIT_GO, Cluster, Node};

impl Node {
    /// The output of a job that this line of `sbatch` submits.
    fn output_of(&self, line: &str) -> String {
        self.run(&["logs", &self.complete(line)]).ok()
    }
}

#[test]
fn limits_pass_to_the_job_and_from_its_script_to_its_tasks() {
    let cluster = Cluster::of(1);
    cluster.write("job", "#!/bin/bash\nulimit -s; ulimit -t\nulimit -Ss 20000; ulimit -Sn 300\nsrun bash -c 'ulimit -s; ulimit -n; ulimit -t'");
    let submit = |options| format!("bash -c 'ulimit -Ss 30000; ulimit -St 5000; sbatch {options} job'");
    assert_eq!(cluster[0].output_of(&submit("")), "30000\n5000\n20000\n300\n5000\n");
    assert_eq!(cluster[0].output_of(&submit("--propagate=STACK")), "30000\nunlimited\n20000\n300\nunlimited\n");
}

#[test]
fn a_job_that_exports_nothing_gets_the_environment_of_a_login() {
    let cluster = Cluster::of(1);
    let profile = "echo welcome; cd /; export FROM_LOGIN=yes GIVEN=login; PATH=/login:$PATH\n";
    [".profile", ".bash_profile", ".zprofile"].iter().for_each(|name| _ = cluster.write(name, profile));
    cluster.write("job", "echo $FROM_LOGIN,$GIVEN,$OTHER,$(basename $PWD); srun printenv FROM_LOGIN || true");
    let output = |list| cluster[0].output_of(&format!("OTHER=1 sbatch --export={list} -e err job"));
    assert_eq!(output("NONE"), "yes,login,,work\nyes\n");
    assert_eq!(output("GIVEN=own"), "yes,own,,work\nyes\n");
    assert_eq!([output("NIL"), output("ALL")], [",,,work\n", ",,1,work\n"]);
}

#[test]
fn variables_of_the_submitters_machine_are_corrected_and_folders_are_made() {
    let cluster = Cluster::of(1);
    let line = "HOSTNAME=login TMPDIR=/proc/none PMI_RANK=3 SLURM_STEP_ID=2 sbatch -o runs/%j/out \
        --wrap 'echo $HOSTNAME $TMPDIR $PMI_RANK$SLURM_STEP_ID; srun -o tasks/%t/out echo task'";
    let id = cluster[0].complete(line);
    assert_eq!([cluster.read(&format!("runs/{id}/out")), cluster.read("tasks/0/out")], ["a /tmp\n", "task\n"]);
}

#[test]
fn every_process_gets_the_whole_grace_though_its_shell_dies_at_once() {
    let cluster = Cluster::of(2);
    let node = &cluster[0];
    cluster.write(
        "save",
        format!("trap 'echo $1 >>stopped; {AWAIT_GO}; echo $1 >>saved; exit' TERM\necho >>ready; sleep 600 & wait"),
    );
    let id = node.queue("sbatch -N2 --wrap 'sh save child & srun sh -c \"sh save rank; true\"'");
    cluster.await_lines("ready", 3);
    node.shell(&format!("scancel {id}")).ok();
    cluster.await_lines("stopped", 3);
    assert_eq!(node.show(&id)["state"], "running");
    cluster.write("go", "");
    assert_eq!(node.finished(&id)["state"], "cancelled");
    assert_eq!(cluster.read("saved").lines().count(), 3);
}

#[test]
fn an_admin_sets_the_grace_and_a_job_can_only_shorten_it() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    assert_eq!(node.json(&["set"])["grace_s"], 30);
    // Either would outlast the test's patience with the longer of its two times.
    for (cluster_wide, own) in [("1h", "0"), ("1s", "1h")] {
        node.run(&["set", "grace", cluster_wide]).ok();
        let id = node.submit(&["--grace", own], &format!("trap '' TERM; echo >{own}; sleep 600"));
        cluster.await_line(own);
        node.run(&["cancel", &id]).ok();
        assert_eq!(node.finished(&id)["signal"], 9);
    }
    node.run(&["set", "grace", "2h"]).refused("0s to 1h");
}

#[test]
fn a_signal_without_b_reaches_only_the_steps() {
    let cluster = Cluster::of(1);
    cluster.write("task", "trap 'echo warned >go; exit' USR1; echo >ready; sleep 600 & wait");
    cluster.write("job", format!("sh -c '{AWAIT_GO}' & srun sh task; wait $!"));
    let id = cluster[0].queue("sbatch --signal=USR1@60 -t 60 job");
    cluster.await_line("ready");
    cluster[0].shell(&format!("scontrol update JobId={id} TimeLimit=1")).ok();
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

#[test]
fn the_tasks_of_two_arrays_have_ids_of_their_own_that_every_command_takes() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let arrays = [0, 1].map(|_| node.complete("sbatch -a 0-1 -o %j.out --wrap 'echo $SLURM_JOB_ID | tee -a ids'"));
    let ids = cluster.await_lines("ids", 4);
    assert_eq!(BTreeSet::from_iter(ids.iter().map(|id| &id[id.len() - 4..])).len(), 4);
    for id in &ids {
        assert!(id.parse::<u64>().unwrap() < 1 << 53);
        assert_eq!(
            [cluster.read(&format!("{id}.out")), node.run(&["logs", id]).ok()],
            [0, 1].map(|_| format!("{id}\n"))
        );
        assert_eq!(node.table(&format!("sacct -nX -j {id} -o jobidraw%20")), [&**id]);
        assert!(arrays.contains(&node.show(id)["id"].to_string()));
    }
}

#[test]
fn an_exclusive_job_gets_every_gpu_and_they_count_for_its_caps() {
    let mut cluster = Cluster::with_gpus(1);
    cluster.add("plain", &[]);
    let node = &cluster[0];
    let gpus = |options| {
        node.output_of(&format!("sbatch --exclusive {options} --wrap 'echo $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES'"))
    };
    assert_eq!([gpus(""), gpus("-w n1"), gpus("--gres=gpu:1")], ["plain\n", "n1 0,1\n", "n1 0,1\n"]);
    node.run(&["set", "user", "*", "max_gpus=1"]).ok();
    node.shell("sbatch --exclusive --gres=gpu:1 --wrap true").refused("takes every GPU");
}

#[test]
fn tasks_go_where_a_list_says_and_run_their_own_commands() {
    let cluster = Cluster::with_gpus(2);
    cluster.write("hosts", "\u{feff}n2*2\r\nn1 # the third\r\nn2\r\n");
    cluster.write("programs", "0 echo first\n* echo other %t\n");
    let sorted = |line: &str| cluster[0].table(&format!("{line} | sort"));
    let places = |options| sorted(&format!("SLURM_HOSTFILE=hosts srun -l {options} printenv SLURMD_NODENAME"));
    assert_eq!(places("-m arbitrary"), ["0: n2", "1: n2", "2: n1", "3: n2"]);
    assert_eq!(
        sorted("srun -l -N2 -n6 -m plane=2 printenv SLURM_NODEID"),
        ["0: 0", "1: 0", "2: 1", "3: 1", "4: 0", "5: 1"]
    );
    assert_eq!(sorted("srun -l -n3 --multi-prog programs end"), ["0: first end", "1: other 1 end", "2: other 2 end"]);
    let line =
        "srun -l -N1 -n2 --tres-per-task=cpu=2,gres/gpu=1 sh -c 'echo $SLURM_CPUS_PER_TASK $CUDA_VISIBLE_DEVICES'";
    assert_eq!(sorted(line), ["0: 2 0", "1: 2 1"]);
}

#[test]
fn constraints_count_and_match_nodes_and_know_the_types_of_gpus() {
    let mut cluster = Cluster::with_gpus(1);
    ["p1", "p2"].iter().for_each(|name| cluster.add(name, &[]));
    let node = &cluster[0];
    node.run(&["set", "node", "n1", "features=rack1"]).ok();
    node.run(&["set", "node", "p[1-2]", "features=rack2"]).ok();
    let nodes = |options| node.table(&format!("srun {options} printenv SLURMD_NODENAME | sort")).join(" ");
    assert_eq!([nodes("-C a100"), nodes("-N2 -C '[rack1|rack2]'")], ["n1", "p1 p2"]);
    assert_eq!([nodes("-C '[a100*1&rack2*1]' -x p1"), nodes("-N2 -w p2 -C 'rack1*1'")], ["n1 p2", "n1 p2"]);
    node.shell("sbatch -N3 -C '[rack1|rack2]' --wrap true").refused("together");
}

#[test]
fn a_test_of_a_job_is_judged_by_the_node_and_advice_names_the_commands_own_options() {
    let cluster = Cluster::with_gpus(1);
    let node = &cluster[0];
    node.shell("sbatch --test-only --gres=gpu:99 --wrap true").refused("99 GPUs");
    let tested = node.shell("sbatch --test-only -c3 --wrap true");
    assert!(tested.err.ends_with("using 3 processors on nodes n1 in partition main\n"), "{tested:?}");
    assert_eq!(node.json(&["jobs", "--all"]), serde_json::json!([]));
    node.run(&["set", "partition", "short", "max_time=2h"]).ok();
    node.shell("sbatch -t 180 --wrap true").refused("try: --time 2:00:00 or less");
    node.shell("sbatch -w n9 --wrap true").refused("try: --nodelist with one of n1");
    node.shell("echo true | qsub -l walltime=3:00:00").refused("try: -l walltime=2:00:00 or less");
}

#[test]
fn a_file_of_programs_or_of_hosts_sizes_a_step_by_itself() {
    let cluster = Cluster::with_gpus(2);
    cluster.write("programs", "0 echo a\r\n1-2 echo b%t\r\n");
    assert_eq!(cluster[0].table("srun -Q --multi-prog programs | sort"), ["a", "b1", "b2"]);
    cluster.write("hosts", "n2\nn1\nn2\n");
    let placed = cluster[0].table("SLURM_HOSTFILE=hosts srun -Q -l printenv SLURMD_NODENAME | sort");
    assert_eq!(placed, ["0: n2", "1: n1", "2: n2"]);
}
