//! Real, unmodified programs that drive a scheduler, against three nodes.

use crate::support::{Cluster, Outcome, until_equal};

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
