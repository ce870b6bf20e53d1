//! `sacct` and `sstat`, against a Slurm that has a database, and the lists of steps.

use peerq_chaos::slurm::ACCOUNTING;

use super::Twins;

/// Slurm also counts `billing`, and names who cancelled a job in its state.
const PLAIN: &str = "sed -E 's/billing=[0-9]+,//g; s/CANCELLED by 0/CANCELLED/'";

#[test]
fn sacct_and_sstat_agree_with_slurms() {
    let Some(twins) = Twins::start_with(ACCOUNTING) else { return };
    twins.cluster[0].run(&["set", "account", "lab"]).ok();
    twins.run("sacctmgr -i add account lab && sacctmgr -i add user root account=lab");
    let steps = r#"srun -J first true; srun -n1 sh -c "exit 3"; srun -n1 sh -c "kill -9 \$\$"; exit 2"#;
    twins.agree(&format!("cat > job <<'END'\n#!/bin/sh\n{steps}\nEND\n"));
    let submit = |options: &str| twins.submit(&format!("sbatch -A lab -t 20 {options}"));
    submit("-w gpu-node-01 --mem=1500 --gres=gpu:1 -c 2 --comment=first job");
    submit("-J wide -w gpu-node-02 -n 2 --mem=2G --wrap 'srun -J fit sleep 600'");
    submit("-J stopped -w gpu-node-03 --mem-per-cpu=100 --wrap 'exec sleep 600'");
    submit("-J unrun -H --mem=1G --wrap true");
    submit("-J held -H -N 2 --mem=1G --wrap true");
    twins.reach("squeue -hs -j 21,31 -o %i", "21.0\n21.batch\n31.batch\n");
    twins.agree("scancel 31 41");
    let states = "FAILED\nFAILED\nCOMPLETED\nFAILED\nCANCELLED\nRUNNING\nRUNNING\nRUNNING\nCANCELLED\nCANCELLED\nCANCELLED\nPENDING\n";
    twins.reach(&format!("sacct -nP -j 11,21,31,41,51 -o State | {PLAIN}"), states);

    for options in [
        "-j 11,21,51",
        "-j 11,21 -b -p",
        "-j 11.1,21.batch",
        "-j 991",
        "-j 11 -B",
        "-j 11 -l | head -n 2",
        "-nP -j 11,21,31,41,51 -o jobid,jobidraw,jobname,user,uid,group,gid,partition,account,cluster,comment,state,exitcode",
        "-nP -j 11,21,31,41,51 -o ncpus,allocnodes,nnodes,reqnodes,reqcpus,ntasks,nodelist,reqmem,reqtres,alloctres",
        "-nP -j 11,21,31,41,51 -o submit,start,end,timelimit,timelimitraw,suspended,restarts,workdir,exclusive",
        "-nPX -j 11 -o derivedexitcode",
        "-nP -j 11,21 -o reqmem,alloctres --units=G",
        "-nP -j 21 -o reqmem,alloctres --noconvert",
        "-nP -j 11 -o maxrss,averss,maxrssnode,totalcpu,avecpu | sed -E 's/[0-9]+K/NK/g; s/00:00[:.][0-9]+/T/g'",
        "-nPX -s R -o jobid",
        "-nPX -S now-1hour -E now -s F -o jobid",
        "-nPX -j 11,21,31 --ncpus=2 -N gpu-node-[02-03] -o jobid",
        "-o nonsense",
    ] {
        twins.agree(&format!("sacct {options} | {PLAIN}"));
    }
    let [slurms, ours] = twins.run("sacct --helpformat");
    let lacking = slurms.split_whitespace().filter(|name| !ours.split_whitespace().any(|own| own == *name));
    assert_eq!(lacking.collect::<Vec<_>>(), [""; 0]);
    for line in [
        "squeue -s",
        "squeue -s 21.0 -O StepID,JobID,StepName,StepState,NumTasks,NumCPUs,Nodes,TimeLimit",
        "sstat -j 21 -o jobid,ntasks,nodelist,alloctres%30",
        "sstat -aP -j 21 -o jobid,ntasks",
        "sstat -j 21 | head -n 2",
        "sstat -n -j 31",
        "sreport -t hours cluster AccountUtilizationByUser start=2020-01-01 end=2020-02-01",
        "sreport -P -T cpu,gres/gpu cluster UserUtilizationByAccount start=2020-01-01 end=2020-02-01",
        "sreport user top start=2020-01-01 end=2020-02-01",
    ] {
        twins.agree(line);
    }
    twins.agree_by_key("scontrol show step 21.0", |_| true, &[]);
    let alike = "job_id name user group account partition cluster nodes allocation_nodes required array comment.job \
        state.current exit_code time.limit working_directory stdin_expanded stdout_expanded steps.step.id \
        steps.step.name steps.state steps.exit_code steps.nodes steps.tasks steps.tres.allocated";
    twins.agree_in_json("sacct -j 11,21 --json | sed 's#\\\\/#/#g'", "jobs", alike);
    let alike = "id array name user partition state nodes number_cpus number_tasks tres.allocation time.limit";
    twins.agree_in_json("scontrol show step 21.0 --json", "steps", alike);
}
