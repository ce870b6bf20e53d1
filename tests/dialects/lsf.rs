//! LSF's commands.

use crate::support::{AWAIT_GO, Cluster, until_equal};

#[test]
fn jobs_are_listed_stopped_resumed_and_killed() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let states = |options: &str| node.table(&format!("bjobs -noheader -o \"id stat name delimiter=','\" {options}"));
    assert_eq!(node.shell("bjobs").err, "bjobs: No unfinished job found\n");
    node.queue(&format!("bsub -J train -n 3 '{AWAIT_GO}'"));
    node.await_state("11", "running");
    node.queue(&format!("bsub -J 'long_sweep[1-2]' -n 4 '{AWAIT_GO}'"));
    let table = node.table("bjobs");
    assert_eq!(table[0], "JOBID USER STAT QUEUE FROM_HOST EXEC_HOST JOB_NAME SUBMIT_TIME");
    assert!(table[1].contains("RUN main a 3*a train") && table[3].contains("PEND main a *_sweep[2]"), "{table:?}");
    assert_eq!(node.table("bhosts")[1], "a ok - 4 3 3 0 0 0");
    assert_eq!(node.table("bqueues")[1], "main 0 Open:Active - - - - 11 8 3 0");
    assert_eq!(node.table("bjobs -sum")[1], "3 0 0 0 8 0");
    assert_eq!(node.table("bjobs -A -noheader | awk '{$3 = \"\"; print}'"), ["21 long_sweep[1-2] 2 2 0 0 0 0 0 0"]);
    assert_eq!(node.table("bjobs -W | awk '{print NF}'"), ["15"; 4]);
    assert_eq!(node.table("bhosts -o 'hname max run'"), ["HOST_NAME MAX RUN", "a 4 3"]);
    assert!(node.shell("bqueues -o pend -json").ok().contains(r#""PEND": "8""#));

    assert_eq!(node.shell("bstop 21 11").ok(), "Job <21> is being stopped\nJob <11> is being stopped\n");
    until_equal(|| states(""), ["11,USUSP,train", "21,PSUSP,long_sweep[1]", "21,PSUSP,long_sweep[2]"]);
    node.shell("bkill '21[1]' && bresume 11").ok();
    until_equal(|| states("-a"), ["11,RUN,train", "21,PSUSP,long_sweep[2]", "21,EXIT,long_sweep[1]"]);
    assert_eq!(
        node.shell("bresume -J 'long*' && bkill -J train").ok(),
        "Job <21> is being resumed\nJob <11> is being terminated\n"
    );
    until_equal(|| states("-r"), ["21,RUN,long_sweep[2]"]);
    assert!(node.shell("bjobs -l 11").ok().contains("Status <EXIT>"));
    node.shell("bkill 11").refused("Job <11>: Job has already finished");
    node.shell("bjobs 991").refused("Job <991> is not found");
    node.shell("bjobs -o colour").refused("not a valid field name");
}

#[test]
fn bkill_signals_a_job_on_another_node() {
    let cluster = Cluster::of(2);
    cluster.write("job", format!("#BSUB -m b -o log -e /dev/null\ntrap 'echo got' USR2; echo ready; {AWAIT_GO}\n"));
    let id = cluster[0].queue("bsub < job");
    cluster.await_lines("log", 1);
    cluster[0].await_state(&id, "running");
    assert_eq!(cluster[0].shell("bkill -s USR2 0").ok(), "Job <11> is being signaled\n");
    cluster.await_lines("log", 2);
    cluster[0].run(&["signal", "USR2", &id]).ok();
    assert_eq!(cluster.await_lines("log", 3), ["ready", "got", "got"]);
    cluster[0].shell("bkill -s NOISE 11").refused("is not a signal");
    cluster.write("go", "");
    assert_eq!(cluster[0].finished(&id)["state"], "completed");
}

#[test]
fn a_job_is_modified_peeked_at_requeued_and_waited_for() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let id = node.queue(&format!("bsub -H -J first -o log -e err 'echo out; echo err >&2; {AWAIT_GO}; exit 3'"));
    assert_eq!(node.shell("bmod -W 1:30 -sp 5 11").ok(), "Parameters of job <11> are being changed\n");
    assert_eq!([&node.show(&id)["time_limit_s"], &node.show(&id)["priority"]], [5400, 5]);
    assert_eq!(node.shell("bmod -W 1 991").code, Some(255));
    node.shell("bpeek 11").refused("Not yet started");
    node.shell("bresume 11 && bwait -w 'started(first)'").ok();
    cluster.await_lines("err", 1);
    node.await_state(&id, "running");
    assert_eq!(node.shell("bpeek").ok(), "<< output from stdout >>\nout\n<< output from stderr >>\nerr\n");
    assert_eq!(node.shell("brequeue 11").ok(), "Job <11> is being requeued\n");
    until_equal(|| cluster.read("log").lines().filter(|line| *line == "out").count(), 2);
    node.shell("touch go; bwait -t 5 -w 'ended(11) && exit(first)'").ok();
    assert_eq!(node.show(&id)["state"], "failed");
    node.shell("bwait -w 'done(11)'").refused("never satisfied");
}

#[test]
fn a_command_is_expanded_in_the_job_and_memory_follows_the_sites_settings() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    node.complete(r"bsub -J 'a[7]' echo input.\$LSB_JOBINDEX 'f(x)' '>out'");
    assert_eq!(cluster.read("out"), "input.7 f(x)\n");
    let spooled = node.queue("echo 'echo early' > job; bsub -H -Zs -oo out job");
    node.shell("echo 'echo late' > job; bresume 21").ok();
    node.finished(&spooled);
    assert_eq!(cluster.read("out"), "early\n");

    let line = "LSF_ENVDIR=$PWD bsub -H -n 2 -R 'rusage[mem=1]' true";
    assert!(node.shell(line).err.contains("rusage[mem=1] is left out"));
    assert!(node.show("31")["mem_mib"].is_null());
    std::fs::create_dir_all(cluster.work.join("lsbatch/lab/configdir")).unwrap();
    cluster.write("lsf.conf", "LSF_UNIT_FOR_LIMITS=GB\n");
    cluster.write("lsbatch/lab/configdir/lsb.params", "RESOURCE_RESERVE_PER_TASK = Y # as most sites\n");
    assert_eq!(node.show(&node.queue(line))["mem_mib"], 2048);
}

#[test]
fn blaunch_starts_a_task_for_each_slot_or_named_host() {
    let cluster = Cluster::of(2);
    let script = r#"#BSUB -o log -n 4 -R span[ptile=3]
        set -- $LSB_MCPU_HOSTS
        echo $(blaunch 'echo $LSF_PM_TASKID:$PEERQ_NODE' | sort | tr $1$3 xy)
        echo $(blaunch -z "$3 $3" printenv PEERQ_NODE | tr $3 y)
        blaunch -u $LSB_DJOB_HOSTFILE echo | wc -l
        echo piped | blaunch $3 cat
        echo piped | blaunch -n $3 cat
        blaunch -no-shell $3 echo '$HOME'
        blaunch $3 exit 5; echo status $?
        blaunch -z elsewhere true 2>/dev/null; echo status $?
    "#;
    cluster.write("job", script);
    cluster[0].complete("bsub < job");
    assert_eq!(cluster.read("log"), "1:x 2:x 3:x 4:y\ny y\n4\npiped\n$HOME\nstatus 5\nstatus 1\n");
    cluster[0].shell("blaunch true").refused("runs inside a job");
}
