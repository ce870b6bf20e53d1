//! What a job of each dialect finds in its environment.

use crate::support::{BINARY, Cluster};

#[track_caller]
fn assert_has(text: &str, lines: &str) {
    let missing: Vec<_> = lines.split(';').map(str::trim).filter(|line| !text.lines().any(|it| it == *line)).collect();
    assert!(missing.is_empty(), "{missing:?} are missing");
}

#[test]
fn a_slurm_job_is_told_its_nodes_tasks_and_gpus() {
    let cluster = Cluster::with_gpus(2);
    let step = format!("{BINARY} step -- sh -c 'echo step $SLURMD_NODENAME $SLURM_JOB_GPUS'");
    cluster.write("job", format!("#SBATCH -J j -N2 -n3 -c2 --gres=gpu:2 --mem-per-cpu=100\nenv\n{step}\n"));
    let id = cluster[0].complete("SLURM_ARRAY_TASK_ID=9 sbatch -o env job");
    let (text, nodes) = (cluster.read("env"), cluster[0].show(&id)["nodes"].clone());
    let list = if nodes[0] == "n1" { "n[1-2]" } else { "n[2,1]" };
    assert_has(&text, &format!("SLURM_JOB_NODELIST={list}; SLURM_SUBMIT_DIR={}", cluster.work.display()));
    assert_has(
        &text,
        "SLURM_JOB_ID=11; SLURM_JOB_NAME=j; SLURM_NNODES=2; SLURM_NTASKS=3; SLURM_TASKS_PER_NODE=2,1; SLURM_PROCID=0;
         SLURM_CPUS_PER_TASK=2; SLURM_JOB_CPUS_PER_NODE=4(x2); SLURM_MEM_PER_CPU=100; SLURM_GPUS_ON_NODE=2;
         SLURM_SUBMIT_HOST=n1; step n1 0,1; step n2 0,1",
    );
    assert!(!text.contains("SLURM_ARRAY") && !text.contains("SLURM_MEM_PER_NODE") && !text.contains("PBS_"));
}

#[test]
fn each_task_of_a_slurm_array_has_a_number_that_names_it() {
    let cluster = Cluster::of(1);
    cluster[0].complete("SECRET=1 KEPT=2 sbatch -a 2-8:3 -o %A_%2a --export=KEPT,SET=3 --wrap env");
    let text = cluster.read("11_05");
    assert_has(
        &text,
        "SLURM_ARRAY_JOB_ID=11; SLURM_ARRAY_TASK_ID=5; SLURM_ARRAY_TASK_COUNT=3; SLURM_ARRAY_TASK_MIN=2;
         SLURM_ARRAY_TASK_MAX=8; SLURM_ARRAY_TASK_STEP=3; SLURM_JOB_ID=1000000000110329; KEPT=2; SET=3",
    );
    assert!(!text.contains("SECRET") && !text.contains("SLURM_NTASKS"));
    assert_eq!(cluster[0].show("1000000000110329")["task"], 5);
}

#[test]
fn a_pbs_job_has_a_line_for_each_mpi_process_and_each_gpu() {
    let cluster = Cluster::with_gpus(2);
    cluster.write("job", "#PBS -N j -o env\nenv\necho $(sort $PBS_NODEFILE)\necho $(sort $PBS_GPUFILE)\n");
    cluster[0].complete("qsub -l nodes=2:ppn=3:gpus=2,walltime=5:00 job");
    assert_has(
        &cluster.read("env"),
        "PBS_JOBID=11.peerq; PBS_JOBNAME=j; PBS_NP=6; PBS_NUM_NODES=2; PBS_NUM_PPN=3; PBS_WALLTIME=300;
         PBS_ENVIRONMENT=PBS_BATCH; n1 n1 n1 n2 n2 n2; n1-gpu0 n1-gpu1 n2-gpu0 n2-gpu1",
    );
    cluster[0].complete("qsub -l select=1:ncpus=3:host=n2 -J 7-7 job");
    assert_has(
        &cluster.read("env"),
        "PBS_JOBID=21[7].peerq; PBS_ARRAY_INDEX=7; PBS_ARRAYID=7; NCPUS=3; OMP_NUM_THREADS=3; n2",
    );
    cluster[0].complete("qsub -l select=1:ncpus=4:mpiprocs=2:ompthreads=2:host=n1 job");
    assert_has(&cluster.read("env"), "OMP_NUM_THREADS=2; NCPUS=2; n1 n1");
    cluster[0].complete("OMP_NUM_THREADS=9 qsub -l select=2:ncpus=3 job");
    assert_has(&cluster.read("env"), "OMP_NUM_THREADS=3; NCPUS=3; n1 n2");
    cluster[0].complete("qsub -l select=2:ncpus=2:host=n1 job");
    assert_has(&cluster.read("env"), "OMP_NUM_THREADS=2; PEERQ_CPUS=4; n1 n1");
    let id = cluster[0].complete(&format!("{BINARY} submit --cpus 3 --on n1 job"));
    assert_has(&cluster.read("env"), "OMP_NUM_THREADS=3; n1");
    cluster[0].complete(&format!("{BINARY} rerun {id} --cpus 2"));
    assert_has(&cluster.read("env"), "OMP_NUM_THREADS=2; NCPUS=2");
    cluster[0].complete("OMP_NUM_THREADS=9 qsub -l nodes=n1:ppn=2 -n -t 4 -w /usr job");
    assert_has(&cluster.read("env-4"), "OMP_NUM_THREADS=9; PBS_JOBNAME=j-4; PBS_NUM_PPN=2; PBS_O_WORKDIR=/usr; n1 n1");
    cluster[0].shell(&format!("{BINARY} set account lab users=$(id -un)")).ok();
    cluster[0].complete("qsub -A lab -P other job");
    assert_has(&cluster.read("env"), "PBS_ACCOUNT=lab");
}

#[test]
fn an_lsf_job_is_told_its_slots() {
    let cluster = Cluster::of(1);
    cluster.write("job", "#BSUB -J j[4-8:4] -n 2 -o env.%I\nenv\necho file $(cat $LSB_DJOB_HOSTFILE)\n");
    cluster[0].complete(&format!("{BINARY} submit job"));
    assert_has(
        &cluster.read("env.4"),
        "LSB_JOBID=11; LSB_JOBINDEX=4; LSB_JOBINDEX_END=8; LSB_JOBNAME=j[4]; LSB_HOSTS=a a; LSB_MCPU_HOSTS=a 2;
         LSB_DJOB_NUMPROC=2; LSB_QUEUE=main; file a a",
    );
}

#[test]
fn ptile_fills_each_host_and_a_gpus_cores_are_not_slots() {
    let cluster = Cluster::with_gpus(2);
    cluster.write("job", "#BSUB -oo env\nenv\necho counts $(uniq -c $LSB_DJOB_RANKFILE | awk '{print $1}')\n");
    cluster[0].complete("bsub -n 4 -R 'span[ptile=3]' < job");
    assert_has(&cluster.read("env"), "counts 3 1; PEERQ_CPUS=3; LSB_DJOB_NUMPROC=4");
    cluster[0].complete("bsub -gpu num=1 < job");
    assert_has(&cluster.read("env"), "counts 1; PEERQ_CPUS=2; LSB_DJOB_NUMPROC=1");
}
