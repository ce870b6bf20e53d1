//! Real, unmodified programs that drive a scheduler, against three nodes.

use std::{process::Command, thread};

use nix::sched::{CloneFlags, unshare};

use super::REPOSITORY;
use crate::support::{Cluster, Outcome, has_root, skip, until_equal};

/// Each worker takes three of a node's four cores, so the three must spread.
fn check_dask(back_end: &str) {
    let cluster = Cluster::of(3);
    let Some(mut client) = cluster[0].client("dask_workers.py") else { return };
    assert_eq!(Outcome::of(client.arg(back_end)).ok(), "sum 328350 on a b c with 3 cores\n");
    let states = || {
        cluster[0].json(&["jobs", "--all"]).as_array().unwrap().iter().filter(|job| job["ended_ms"].is_u64()).count()
    };
    until_equal(states, 3);
}

#[test]
fn dask_jobqueue_runs_workers_through_slurm() {
    check_dask("SLURMCluster");
}

#[test]
fn dask_jobqueue_runs_workers_through_pbs() {
    check_dask("PBSCluster");
}

#[test]
fn dask_jobqueue_runs_workers_through_lsf() {
    check_dask("LSFCluster");
}

fn check_submitit(case: &str, expected: &str) {
    let cluster = Cluster::of(3);
    let Some(mut client) = cluster[0].client("submitit_jobs.py") else { return };
    assert_eq!(Outcome::of(client.arg(case)).ok().trim(), expected);
    assert_eq!(cluster[0].finished("11")["state"], "completed");
}

#[test]
fn submitit_runs_an_array() {
    check_submitit("array", "[(0, '0'), (1, '1'), (4, '2'), (9, '3')]");
}

#[test]
fn submitit_runs_ranks_on_two_nodes() {
    check_submitit("ranks", "[(0, 0, 0, 4, True), (1, 0, 1, 4, True), (2, 1, 0, 4, True), (3, 1, 1, 4, True)]");
}

#[test]
fn submitit_checkpoints_and_requeues() {
    check_submitit("requeue", "(2, '1')");
}

#[test]
fn snakemake_runs_a_workflow_with_its_slurm_executor() {
    let cluster = Cluster::of(3);
    let Some(mut snakemake) = cluster[0].installed("snakemake") else { return };
    cluster[0].run(&["set", "account", "lab"]).ok();
    cluster.write("Snakefile", include_str!("../clients/Snakefile"));
    snakemake.args(["--executor=slurm", "--jobs=2", "--scheduler=greedy"]);
    Outcome::of(snakemake.args(["--slurm-init-seconds-before-status-checks=1", "--seconds-between-status-checks=1"]))
        .ok();
    assert_eq!(cluster.read("total"), "9 with 2 cores in step 0\n16 with 2 cores in step 0\n");
    assert_eq!(cluster[0].table("sacct -nX -o account,state"), ["lab COMPLETED"; 2]);
}

#[test]
fn parsl_runs_workers_on_two_nodes() {
    let cluster = Cluster::of(3);
    let Some(mut client) = cluster[0].client("parsl_workers.py") else { return };
    assert_eq!(Outcome::of(&mut client).ok(), "ran on 2 nodes\n");
    assert_eq!(cluster[0].finished("11")["state"], "cancelled");
}

/// Three nodes that have their own host names, which resolve. These launchers listen on every address and look names
/// up, so the calling thread first moves, for good, to a network that has only loopback.
fn named_hosts() -> Cluster {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    // With only 127.0.0.1, the resolver takes the machine to have no IPv4 at all.
    Outcome::of(Command::new("sh").args(["-c", "ip link set lo up && ip address add 127.1.1.1/8 dev lo"])).ok();
    let mut cluster = Cluster::empty();
    let hosts = cluster.write("hosts", "127.0.0.1 localhost\n127.0.0.11 n1\n127.0.0.12 n2\n127.0.0.13 n3\n");
    for name in ["n1", "n2", "n3"] {
        let mut node =
            cluster.prepare(name, &[]).with_mounts(&format!("mount --bind {hosts} /etc/hosts && hostname {name}"));
        node.wrapper.insert(1, "--uts".into());
        cluster.admit(node);
    }
    cluster
}

/// The script runs on two nodes that it was not submitted on, with two ranks on each.
fn check_sum_of_ranks(script: &str) {
    if has_root() {
        thread::scope(|scope| _ = scope.spawn(|| run_ranks(&named_hosts(), script)));
    }
}

fn run_ranks(cluster: &Cluster, script: &str) {
    cluster.write("job", script);
    let job = cluster[0].finished(&cluster[0].queue("sbatch -x n1 -o out -e err job"));
    assert_eq!(job["state"], "completed", "{}", cluster.read("err"));
    let mut lines = cluster.await_lines("out", 4);
    lines.sort();
    let expected = (0..4).map(|rank| format!("rank {rank} on {} has 6", job["nodes"][rank / 2].as_str().unwrap()));
    assert_eq!(lines, expected.collect::<Vec<_>>());
}

#[test]
fn open_mpi_adds_up_ranks_across_two_nodes() {
    if Command::new("mpirun.openmpi").arg("--version").output().is_err() {
        return skip("Open MPI");
    }
    let loopback = "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";
    let run = format!(
        "mpirun.openmpi --allow-run-as-root --bind-to none {loopback} python3 {REPOSITORY}/tests/clients/mpi_sum.py"
    );
    check_sum_of_ranks(&format!("#SBATCH --nodes=2 --ntasks-per-node=2\n{run}\n"));
}

#[test]
#[ignore = "it needs PyTorch; run .ci/torchrun"]
fn torchrun_adds_up_ranks_across_two_nodes() {
    let script = format!(
        "#SBATCH --nodes=2 --ntasks=2 --cpus-per-task=2 --mem=3G
         head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
         address=$(srun --nodes=1 --ntasks=1 -w $head hostname --ip-address)
         export GLOO_SOCKET_IFNAME=lo
         srun bash -c \"{REPOSITORY}/target/torch/bin/torchrun --nnodes $SLURM_NNODES --nproc-per-node 2 \
             --node-rank \\$SLURM_NODEID --master-addr $address {REPOSITORY}/tests/clients/torch_sum.py\"\n"
    );
    check_sum_of_ranks(&script);
}
