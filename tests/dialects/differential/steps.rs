//! `srun`, as a step and alone.

use super::{
    Twins,
    jobs::{VARIABLES, is_explained},
};

/// Runs a script as a job, and leaves all that it wrote in `out`.
fn run_script(twins: &Twins, options: &str, script: &str) {
    twins.agree(&format!("rm -f out; cat > job <<'END'\n#!/bin/bash\n{script}\necho end\nEND\n"));
    twins.submit(&format!("sbatch --mem=1G -o out {options} job"));
    twins.reach("tail -n 1 out && squeue -h", "end\n");
}

#[test]
fn a_steps_variables_agree_with_slurms() {
    let Some(twins) = Twins::start() else { return };
    let of_last = format!("sh -c '[ $SLURM_PROCID != $((SLURM_NTASKS - 1)) ] || {VARIABLES}'");
    let steps = ["", "-n 1", "-n 1 -c 1 --gres=gpu:1 -J other"];
    let script: String =
        (0..).zip(steps).map(|(number, step)| format!("srun {step} {of_last} > step{number}\n")).collect();
    for job in ["-w gpu-node-01 -n 2 -c 2 --gres=gpu:2", "-w gpu-node-03 -c 1 --gres=gpu:1"] {
        run_script(&twins, job, &script);
        for (number, step) in steps.iter().enumerate() {
            let mut unlike = vec!["SLURM_TASK_PID", "SLURM_LAUNCH_NODE_IPADDR"];
            unlike.extend((!job.contains("-n 2") && step.is_empty()).then_some("SLURM_DISTRIBUTION"));
            twins.agree_by_key(&format!("cat step{number} # srun {step} in {job}\n"), is_explained, &unlike);
        }
    }
}

#[test]
fn the_output_and_status_of_steps_agree_with_slurms() {
    let Some(twins) = Twins::start() else { return };
    let script = r#"
        where='echo $SLURM_PROCID $SLURM_LOCALID $SLURM_NODEID of $SLURM_NTASKS on $SLURM_STEP_NUM_NODES as $SLURM_STEP_TASKS_PER_NODE'
        for options in '' '-n 3' '-N 1 -n 2' '-n 2 --ntasks-per-node=1' '-m cyclic' '-n 1' '-n 6 -O' '-r 1 -N 1 -n 1'; do
            echo "srun $options"; srun -l $options sh -c "$where" 2>/dev/null | sort
        done
        srun -n 1 -N 1 -w gpu-node-02 printenv SLURMD_NODENAME
        echo typed | srun -l cat | sort
        echo typed | srun -l -i 1 cat
        srun -n 2 --ntasks-per-node=1 -o 'rank-%j.%s-%t-%n' echo filed; grep '' rank-* | sort
        srun printenv SLURM_LAUNCH_NODE_IPADDR | uniq | cut -d . -f 1
        srun -n 1 -N 1 -D /usr --export=ALL,SET=1 sh -c 'echo $PWD $SET'
        srun -n 1 -N 1 -w gpu-node-01 sh -c 'exit 3'; echo "status $?"
        srun -n 1 -N 1 -w gpu-node-01 sh -c 'kill -9 $$' 2>&1 | grep error:; echo "status $PIPESTATUS"
        exec 2>/dev/null
        srun sh -c 'exit $SLURM_PROCID'; echo "status $?"
        srun -n 1 -N 1 no-such-program || echo failed
        srun -n 99 true; echo "status $?"
        srun -N 3 true; echo "status $?"
        srun --no-such-option true; echo "status $?"
    "#;
    run_script(&twins, "-w gpu-node-[01-02] --ntasks-per-node=2 -n 4", script);
    // Slurm says these when it has not yet cleared away the step before.
    twins.agree("grep -v -e 'step creation temporarily disabled' -e 'Step created for job' out");
    twins.submit(
        "srun -Q --mem=1G -w gpu-node-03 -n 2 -l sh -c 'echo $SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_NTASKS' | sort",
    );
    twins.submit("srun -Q --mem=1G -w gpu-node-03 sh -c 'exit 7' 2>&1");
    twins.submit("salloc --mem=1G -w gpu-node-03 -n 2 srun printenv SLURM_JOB_NODELIST 2>/dev/null");
    twins.reach("squeue -h -t all -o %T -S i", "COMPLETED\nCOMPLETED\nFAILED\nCOMPLETED\n");
}
