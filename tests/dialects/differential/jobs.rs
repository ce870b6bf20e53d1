//! What a batch job finds, leaves and returns.

use super::{PAGE, Twins};

pub const VARIABLES: &str = "env | grep -E \"^(SLURM|SRUN)\"";

const IN_NODE_ORDER: [&str; 4] = ["SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURMD_NODENAME", "SLURM_JOB_GPUS"];

pub fn is_explained(name: &str) -> bool {
    PAGE.lines().any(|row| row.starts_with("| Variables that are not set") && row.contains(&format!("`{name}`")))
}

#[test]
fn a_batch_jobs_variables_agree_with_slurms() {
    let Some(twins) = Twins::start() else { return };
    for (number, options) in [
        "-w gpu-node-01 --mem=1G",
        "-J train --gres=gpu:7g.40gb:2 -c 2 --mem=16G -t 10",
        "--gpus=3g.20gb:1 -c 1 --mem-per-gpu=8G -p short",
        "-w gpu-node-02 -n 2 --gpus-per-task=3g.20gb:1 -c 1 --mem-per-cpu=100",
        "-w gpu-node-[02-03] --ntasks-per-node=2 -c 2 --mem=1G --gpus-per-node=7g.40gb:1",
        "-w gpu-node-[01-03] -N 3 --mem=1G --export=NONE -d afterok:11",
        "-w gpu-node-03 --exclusive --mem=1G --gres=gpu:2",
        "-w gpu-node-01 --gres=gpu:1 --cpus-per-gpu=2 --mem=1G --open-mode=append",
    ]
    .into_iter()
    .enumerate()
    {
        twins.submit(&format!("sbatch {options} -o env{number} --wrap '{VARIABLES}; echo end'"));
        twins.reach(&format!("tail -n 1 env{number} && squeue -h"), "end\n");
        let unlike: &[&str] = match options {
            _ if options.contains('[') => &IN_NODE_ORDER,
            _ if options.contains("--gpus-per-task") => &["SLURM_GPUS_PER_TASK"],
            _ => &[],
        };
        twins.agree_by_key(&format!("cat env{number} # {options}\n"), is_explained, unlike);
    }
    twins.submit(&format!("sbatch -a 2-8:3 -w gpu-node-01 --mem=1G -o task%a --wrap '{VARIABLES}; echo end'"));
    twins.reach("tail -qn 1 task2 task5 task8", "end\nend\nend\n");
    twins.agree_by_key("cat task5", is_explained, &["SLURM_JOB_ID", "SLURM_JOBID"]);
}

#[test]
fn files_and_exit_statuses_agree_with_slurms() {
    let Some(twins) = Twins::start() else { return };
    let script = r"printf '#!/bin/sh\n#SBATCH -J talk --mem=1G\necho out $1 $PWD $(cat); echo err >&2; exit $1\n'";
    twins.agree(&format!("{script} > job; echo in > input; mkdir sub"));
    for options in [
        "job 0",
        "-o %x-%j-%u-%N.%%.txt -e %4j.err -w gpu-node-01 -i input job 3",
        "--parsable -D sub job 0",
        "-a 7 -o %A_%3a.log < job",
        "--mem=1G --wrap 'kill -9 $$'",
    ] {
        twins.submit(&format!("sbatch {options}"));
    }
    assert_eq!(twins.submit("sbatch --wait -o /dev/null job 5"), "Submitted batch job 61\nstatus 5\n");
    twins.submit("sbatch -a 1-2 job 0");
    let endings =
        "11 COMPLETED\n21 FAILED\n31 COMPLETED\n41_7 COMPLETED\n51 FAILED\n61 FAILED\n71_1 COMPLETED\n71_2 COMPLETED\n";
    twins.reach("squeue -h -t all -o '%i %T' | sort", endings);
    twins.agree("grep -r '' . | sort");
    twins.agree("for id in 11 21 51; do scontrol show job $id | grep -oE ' (ExitCode|Reason)=[^ ]*'; done");
    twins.agree("squeue -t F -o '%i %t %R' -S i");
    for line in [
        "sbatch -p nowhere job",
        "sbatch --gres=gpu:7g.40gb:5 job",
        "sbatch --mem=1.5G job",
        "sbatch -t soon job",
        "sbatch -d afterok:991 job",
        "sbatch --no-such-option job",
        "sbatch no-such-file",
        "sbatch --version | grep -o ' [0-9]*\\.[0-9]*' | head -n 1",
        "scancel",
        "scancel 11",
        "scancel -s USR1 11",
        "scancel nonsense",
    ] {
        twins.agree(line);
    }
    assert_eq!(twins.run("sbatch -w gpu-node-[01-02] --gpus-per-node=1 job >/dev/null"), ["status 0\n"; 2]);
    // The manual lists these.
    for line in ["sbatch -N 4 job", "sbatch -p short -t 2-0 job", "scancel 991", "scontrol show hostnames"] {
        assert_eq!(twins.run(&format!("{line} >/dev/null")), ["status 0\n", "status 1\n"], "{line}");
    }
}
