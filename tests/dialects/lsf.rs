//! `bjobs`, `bhosts`, `bqueues`, `bstop`, `bresume` and `bkill`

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
