//! `qstat`, `qdel`, `qhold`, `qrls` and `pbsnodes`

use serde_json::Value;

use crate::support::{AWAIT_GO, Cluster, until_equal};

#[test]
fn jobs_are_listed_held_released_and_deleted() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let states = |options: &str| node.table(&format!("qstat {options} | awk 'NR > 2 {{print $1, $2, $5}}'"));
    cluster.write("job", AWAIT_GO);
    node.queue("qsub -N 'a b' -l nodes=1:ppn=3,walltime=1:00:00 job");
    node.await_state("11", "running");
    node.queue("qsub -l nodes=1:ppn=2 job");
    node.queue("qsub -t 1-3%1 job");
    node.shell("qhold 21.peerq").ok();
    let tasks = ["11.peerq a_b R", "21.peerq job H", "31[1].peerq job R", "31[2].peerq job Q", "31[3].peerq job Q"];
    until_equal(|| states("-t"), tasks);
    assert_eq!(states("'31[]'"), ["31[].peerq job R"]);
    assert!(node.table("qstat -rn1 -u $(id -un)")[5].contains("main a_b -- 1 3 -- 01:00:00 R"));
    assert!(node.table("qstat -f 11").contains(&"exec_host = a/0-2".into()));
    assert_eq!(node.table("qstat -Q")[2], "main 0 5 yes yes 2 2 1 --");

    node.shell("qdel -t 2-3 '31[]' && qdel 11.peerq && qrls 21").ok();
    until_equal(|| states("-t 11 21 '31[2]'"), ["11.peerq a_b C", "21.peerq job R", "31[2].peerq job C"]);
    cluster.write("go", "");
    node.finished("21");
    let json: Value = serde_json::from_str(&node.shell("qstat -x -f -F json 21").ok()).unwrap();
    let job = &json["Jobs"]["21.peerq"];
    assert_eq!(
        (&job["job_state"], &job["Exit_status"], &job["Resource_List"]["ncpus"]),
        (&"F".into(), &0.into(), &2.into())
    );
    assert_eq!(["qstat 991", "qdel 991.peerq"].map(|line| node.shell(line).code), [Some(153); 2]);
    node.shell("qdel job").refused("is not a job id");
}

#[test]
fn pbsnodes_shows_gpus_and_takes_nodes_offline() {
    let cluster = Cluster::with_gpus(1);
    let node = &cluster[0];
    node.queue(&format!("echo '{AWAIT_GO}' | qsub -l nodes=1:ppn=2:gpus=1"));
    node.await_state("11", "running");
    until_equal(
        || node.table("pbsnodes | grep -o 'gpu_state=[A-Za-z]*' | sort"),
        ["gpu_state=Exclusive", "gpu_state=Unallocated"],
    );
    let lines = node.table("pbsnodes -a");
    assert_eq!(lines[..5], ["n1", "state = free", "np = 4", "ntype = cluster", "jobs = 0-1/11.peerq"]);
    assert!(lines[6] == "gpus = 2" && lines[7].starts_with("gpu_status = gpu[1]=gpu_id="), "{lines:?}");
    node.shell("pbsnodes -o -N 'new fan' n1").ok();
    assert_eq!(node.table("pbsnodes -ln"), ["n1 offline new fan"]);
    node.shell("pbsnodes -c n1").ok();
    until_equal(|| node.shell("pbsnodes -l").ok(), "");
    node.shell("pbsnodes n9").refused("Unknown node n9");
}
