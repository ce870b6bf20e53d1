//! The commands of OpenPBS and Torque.

use serde_json::{Value, json};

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
    assert_eq!(node.table("qstat -B")[2], "peerq 0 5 2 2 1 0 0 0 Active");
    assert_eq!(node.table("qselect -s H; qselect -T -s Q -N job"), ["21.peerq", "31[2].peerq", "31[3].peerq"]);
    assert_eq!(node.table("qselect -u nobody"), [""; 0]);

    node.shell("qdel -t 2-3 '31[]' && qdel 11.peerq && qrls 21").ok();
    until_equal(|| states("-t 11 21 '31[2]'"), ["11.peerq a_b C", "21.peerq job R", "31[2].peerq job C"]);
    assert!(node.table("qstat -f 11").contains(&"exit_status = 271".into()));
    assert_eq!(node.table("qstat -p '31[]' | awk 'NR > 2 {print $4}'"), ["66"]);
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
    assert_eq!(node.table("pbsnodes -avS")[2], "n1 free -- -- n1 -- 4gb 4 0 2 --");
    assert_eq!(node.table("pbsnodes -aSj | cut -c-52,65-")[3], "n1 free 1 1 0 2/4 0/0 1/2 11.peerq");
    let json: Value = serde_json::from_str(&node.shell("pbsnodes -a -F json").ok()).unwrap();
    let n1 = &json["nodes"]["n1"];
    assert_eq!(
        json!([n1["resources_available"]["ngpus"], n1["resources_assigned"]["ncpus"], n1["jobs"]]),
        json!([2, 2, ["11.peerq"]])
    );
    node.shell("pbsnodes -o -N 'new fan' n1").ok();
    assert_eq!(node.table("pbsnodes -ln"), ["n1 offline new fan"]);
    node.shell("pbsnodes -c n1").ok();
    until_equal(|| node.shell("pbsnodes -l").ok(), "");
    node.shell("pbsnodes n9").refused("Unknown node n9");
}

#[test]
fn a_job_is_altered_signalled_and_run_again() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("job", format!("#PBS -o log -l ncpus=4\ntrap 'echo got' USR1; echo ready; {AWAIT_GO}\n"));
    let id = node.queue("qsub -h job");
    node.shell("qalter -l walltime=10:00 -p 7 -h n 11.peerq").ok();
    cluster.await_lines("log", 1);
    node.await_state(&id, "running");
    assert_eq!(json!([node.show(&id)["time_limit_s"], node.show(&id)["priority"]]), json!([600, 7]));
    node.shell("qalter -o log 11").refused("cannot change");
    assert_eq!(node.shell("qalter -p 1 991").code, Some(153));

    node.queue("echo true | qsub");
    until_equal(|| node.table("qstat -T 11 21 | awk 'NR > 5 {print $10, $NF ~ /:/}'"), ["R 0", "Q 1"]);
    node.shell("qsig -s SIGUSR1 11.peerq").ok();
    assert_eq!(cluster.await_lines("log", 2), ["ready", "got"]);
    node.shell("qsig -s suspend 11").ok();
    node.await_state(&id, "suspended");
    node.shell("qsig -s resume 11").ok();
    node.await_state(&id, "running");
    node.shell("qrerun 11").ok();
    until_equal(|| cluster.read("log").matches("ready").count(), 2);
}

#[test]
fn a_job_has_its_own_tmpdir_its_umask_and_its_sites_resources() {
    let cluster = Cluster::of(2);
    let node = &cluster[0];
    node.run(&["set", "node", "b", "features=hdr"]).ok();
    cluster.write("job", "#PBS -N j -W umask=27\necho $PEERQ_NODE $(umask) $(ls -A $TMPDIR)\necho $TMPDIR >&2\n");
    let sent = node.shell("mkdir logs; qsub -W block=true -l select=1:net=hdr,storage=a/b -o logs/ -e logs job");
    assert_eq!(sent.err, "qsub: warning: storage=a/b has no effect, as no node has the feature a/b\n");
    assert_eq!(cluster.read("logs/11.peerq.OU"), "b 0027\n");
    let folder = cluster.read("logs/11.peerq.ER");
    assert!(folder.starts_with('/'), "{folder}");
    until_equal(|| std::path::Path::new(folder.trim()).exists(), false);

    node.complete("cd logs; qsub -l host=a -k o -o other -e a:errors -u $(id -un) ../job");
    assert_eq!((cluster.read("j.o21").as_str(), cluster.read("errors").lines().count()), ("a 0027\n", 1));
    node.shell("qsub -u nobody job").refused("runs as whoever submits it");
}

#[test]
fn pbsdsh_starts_a_task_for_each_line_of_the_node_file() {
    let cluster = Cluster::of(2);
    cluster.write("task", "echo $PBS_VNODENUM.$PBS_NODENUM\n");
    let script = r#"#PBS -o log -j oe -l nodes=2:ppn=2
        cd /
        last=$(tail -1 $PBS_NODEFILE)
        for options in '' -u '-c 5' '-n 3' "-h $last.example.org"; do echo $(pbsdsh $options sh task | sort); done
        echo $(pbsdsh -s -- sh task)
        pbsdsh -n 1 sh -c 'exit 3'; echo status $?
        test "$(pbs_tmrsh $last -n printenv PEERQ_NODE)" = $last && echo there
        pbs_tmrsh $last sh -c 'exit 4'; echo status $?
        pbsdsh -h elsewhere true 2>/dev/null; echo status $?
    "#;
    cluster.write("job", script);
    cluster[0].complete("qsub job");
    let expected = "0.0 1.0 2.1 3.1\n0.0 2.1\n0.0 0.0 1.0 2.1 3.1\n3.1\n2.1\n0.0 1.0 2.1 3.1\n\
        pbsdsh: task 1 exit status 3\nstatus 0\nthere\nstatus 4\nstatus 1\n";
    assert_eq!(cluster.read("log"), expected);
    cluster[0].shell("pbsdsh true").refused("runs inside a job");
}
