//! Slurm's commands that list and control jobs.

use crate::support::{AWAIT_GO, Cluster, NOBODY, has_root, until_equal};

#[test]
fn scancel_takes_ids_tasks_and_filters() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    for options in ["-J keep", "-J drop", "-J sweep -a 1-9%1"] {
        node.queue(&format!("sbatch {options} --wrap '{AWAIT_GO}'"));
    }
    node.await_state("31_1", "running");
    node.shell("scancel").refused("No job identification");
    node.shell("scancel --me ''").refused("No job identification");
    node.shell("scancel --name '' && scancel -n drop && scancel '31_[2-3,5]'").ok();
    node.await_state("21", "cancelled");
    let states = || node.show("31")["array"]["states"].to_string();
    until_equal(states, r#"{"cancelled":3,"pending":5,"running":1}"#);
    node.shell("scancel --me --state=PD").ok();
    until_equal(states, r#"{"cancelled":8,"running":1}"#);
    assert_eq!(node.show("11")["state"], "running");
    node.shell("scancel 991 11 21").refused("no job 991");
    node.await_state("11", "cancelled");
    node.shell("scancel 11.0").refused("Invalid job id");
}

#[test]
fn scancel_signals_the_shell_only_when_told_to() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let listen = |name| format!("trap \"echo {name}\" USR1; echo ready; {AWAIT_GO}");
    cluster.write("job", format!("srun sh -c '{}' &\n{}\n", listen("child"), listen("shell")));
    node.queue("sbatch -a 1-2 -o log%a -e /dev/null job");
    cluster.await_lines("log1", 2);
    cluster.await_lines("log2", 2);
    node.shell("scancel 11_1 --signal SIGUSR1").ok();
    assert_eq!(cluster.await_lines("log1", 3)[2..], ["child"]);
    node.shell("scancel -b -s USR1 11").ok();
    assert_eq!(cluster.await_lines("log1", 4)[2..], ["child", "shell"]);
    assert_eq!(cluster.await_lines("log2", 3)[2..], ["shell"]);
    node.shell("scancel -f -s 10 11_2").ok();
    assert!(cluster.await_lines("log2", 5).contains(&"child".into()));
    if has_root() {
        node.run_as(NOBODY, &["signal", "KILL", "11"]).refused("permission denied");
    }
}

/// Three nodes with MIG instances. The next two tests expect the layouts that Slurm has for such a cluster.
fn mig_cluster() -> Cluster {
    let mut cluster = Cluster::empty();
    let kinds = [vec!["1g.5gb"; 14], vec!["3g.20gb", "3g.20gb", "7g.40gb"], vec!["7g.40gb"; 2]];
    for (number, kinds) in (1..).zip(kinds) {
        let tables: String =
            kinds.iter().map(|kind| format!("[[gpu]]\ntype = \"{kind}\"\nmemory = \"5G\"\n")).collect();
        let config = cluster.write(&format!("{number}.toml"), tables);
        cluster.add(&format!("gpu-node-0{number}"), &["--config", &config, "--mem", "64000"]);
    }
    cluster[0].run(&["set", "partition", "gpu", "nodes=gpu-node-[01-03]"]).ok();
    for options in [
        "-J train --gres=gpu:7g.40gb:2 -c 2 --mem=16G -t 1-00:00:00",
        "-J finetune --gres=gpu:3g.20gb:1 -c 1 --mem=8G -t 4:00:00",
        "-J sweep --gres=gpu:1g.5gb:1 -c 1 --array=0-7%2 --mem=2G -t 10",
        "-J big --gres=gpu:7g.40gb:2 --mem=32G -t 2-00:00:00",
        "-J after -d afterok:11 --mem=1000",
        "-J held -H --mem=1000",
    ] {
        cluster[0].queue(&format!("sbatch -p gpu {options} --wrap 'exec sleep 600'"));
    }
    until_equal(|| cluster[0].table("squeue -h -t R -o %N").concat().matches("gpu-node").count(), 4);
    cluster
}

#[test]
fn sinfo_prints_what_slurm_prints() {
    let cluster = mig_cluster();
    let check = |line: &str, expected: &[&str]| {
        until_equal(
            || cluster[0].shell(line).ok().lines().map(|it| it.trim_end().into()).collect::<Vec<String>>(),
            expected,
        );
    };
    check(
        "sinfo",
        &[
            "PARTITION AVAIL  TIMELIMIT  NODES  STATE NODELIST",
            "gpu*         up   infinite      3    mix gpu-node-[01-03]",
        ],
    );
    check(
        "sinfo -Ne -p gpu --format '%.15N %.4c %.7m %G'",
        &[
            "       NODELIST CPUS  MEMORY GRES",
            "    gpu-node-01    4   64000 gpu:1g.5gb:14",
            "    gpu-node-02    4   64000 gpu:3g.20gb:2,gpu:7g.40gb:1",
            "    gpu-node-03    4   64000 gpu:7g.40gb:2",
        ],
    );
    check(
        "sinfo -N -O nodelist,partition:15,Gres:30,GresUsed:50 -p gpu -n gpu-node-03",
        &[
            "NODELIST            PARTITION      GRES                          GRES_USED",
            "gpu-node-03         gpu*           gpu:7g.40gb:2                 gpu:7g.40gb:2(IDX:0-1)",
        ],
    );
    let usage = cluster[0].table("sinfo -N -O nodelist,partition,cpusstate,memory,allocmem,freemem -p gpu");
    assert_eq!(usage[0], "NODELIST PARTITION CPUS(A/I/O/T) MEMORY ALLOCMEM FREE_MEM");
    assert_eq!(usage[3], "gpu-node-03 gpu* 2/2/0/4 64000 16384 47616");
    assert_eq!(cluster[0].table("sinfo --Node --Format=NodeHost,Gres,GresUsed")[0], "HOSTNAMES GRES GRES_USED");
    cluster[0].shell("scontrol update NodeName=gpu-node-02 State=DRAIN Reason='new fan'").ok();
    check(
        "sinfo -h -o '%t %F %C %N %E'",
        &["drng 1/0/0/1 1/0/3/4 gpu-node-02 new fan", "mix 2/0/0/2 4/4/0/8 gpu-node-[01,03] none"],
    );
    let shown = cluster[0].shell("scontrol -o show node gpu-node-02").ok();
    assert!(shown.contains(" AllocMem=8192 ") && shown.contains(" State=MIXED+DRAIN "), "{shown}");
    cluster[0].shell("sinfo -o %j").refused("Invalid format");
}

#[test]
fn squeue_prints_what_slurm_prints() {
    let cluster = mig_cluster();
    let node = &cluster[0];
    let expected = [
        "             JOBID PARTITION     NAME ST  NODES NODELIST(REASON)",
        "        31_[2-7%2]       gpu    sweep PD      1 (JobArrayTaskLimit)",
        "                41       gpu      big PD      1 (Resources)",
        "                51       gpu    after PD      1 (Dependency)",
        "                61       gpu     held PD      1 (JobHeldUser)",
        "                11       gpu    train  R      1 gpu-node-03",
        "                21       gpu finetune  R      1 gpu-node-02",
        "              31_0       gpu    sweep  R      1 gpu-node-01",
        "              31_1       gpu    sweep  R      1 gpu-node-01\n",
    ];
    until_equal(|| node.shell("squeue -o '%.18i %.9P %.8j %.2t %.6D %R'").ok(), expected.join("\n"));
    assert!(
        node.shell("squeue")
            .ok()
            .starts_with("             JOBID PARTITION     NAME     USER ST       TIME  NODES NODELIST(REASON)\n")
    );
    let fields =
        "JobID:10,State:10,TimeUsed:10,TimeLimit:15,NumNodes:6,NumCPUs:5,MinMemory:15,tres-per-node,NodeList:15,Reason";
    assert_eq!(
        node.shell(&format!("squeue -p gpu -n big -O {fields}")).ok(),
        "JOBID     STATE     TIME      TIME_LIMIT     NODES CPUS MIN_MEMORY     TRES_PER_NODE       NODELIST       REASON              \n\
         41        PENDING   0:00      2-00:00:00     1     1    32G            gres/gpu:7g.40gb:2                 Resources           \n"
    );
    assert_eq!(
        node.table("squeue -hr --job 31_[1-3],11 --format='%i|%T' -S -i"),
        ["31_2|PENDING", "31_3|PENDING", "31_1|RUNNING", "11|RUNNING"]
    );
    node.shell("squeue -j 991").refused("Invalid job id specified");
}

#[test]
fn sacct_tells_how_jobs_and_tasks_ended_from_any_node() {
    let cluster = Cluster::of(2);
    for options in ["-J a_very_long_name --wrap 'kill -9 $$'", "-a 1-2 --wrap 'exit $((SLURM_ARRAY_TASK_ID * 3 - 3))'"]
    {
        cluster[1].finished(&cluster[0].queue(&format!("sbatch -w a {options}")));
    }
    let expected = ["JobID|State|ExitCode|NodeList", "11|FAILED|0:9|a", "21_1|COMPLETED|0:0|a", "21_2|FAILED|3:0|a"];
    until_equal(|| cluster[1].table("sacct -o jobid,State,ExitCode,NodeList -X --parsable2 -j 21 -j 11,21"), expected);
    assert_eq!(
        cluster[1].shell("sacct -Xn -S now-1hour -s F --name a_very_long_name -o jobname,state%-8").ok(),
        "a_very_lo+ FAILED   \n"
    );
    assert_eq!(cluster[1].shell("sacct -n -E now-1hour").ok(), "");
    cluster[1].shell("sacct -nu root -o Account%256 '|' tail").refused("Unknown arguments");
}

#[test]
fn scontrol_holds_updates_suspends_and_lets_a_task_requeue_itself() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let script = format!(
        "echo ${{SLURM_RESTART_COUNT:-0}} >> runs; [ -n \"$SLURM_RESTART_COUNT\" ] || scontrol requeue $SLURM_JOB_ID; {AWAIT_GO}"
    );
    cluster.write("job", script);
    node.queue("sbatch -H -a 4 -t 10 job");
    node.shell("scontrol update JobId=11 TimeLimit=+1:00:00 Nice=5 && scontrol release 11").ok();
    assert_eq!(cluster.await_lines("runs", 2), ["0", "1"]);
    node.await_state("11", "running");
    node.shell("scontrol suspend 11").ok();
    let shown = node.shell("scontrol show job 11_4").ok();
    for part in
        ["ArrayJobId=11 ArrayTaskId=4", "JobState=SUSPENDED", "TimeLimit=01:10:00", "Nice=5", "\n   NodeList=a\n"]
    {
        assert!(shown.contains(part), "{shown}");
    }
    node.shell("scontrol resume 11").ok();
    node.await_state("11", "running");
    node.shell("scontrol update job 11 NumNodes=2").refused("has started");
    assert_eq!(node.shell("scontrol show hostnames 'a,n[08-10]'").ok(), "a\nn08\nn09\nn10\n");
    assert!(node.shell("scontrol show partition").ok().contains("TotalCPUs=4 TotalNodes=1"));
}
