//! What the other schedulers' commands tell of jobs that have ended.

use std::os::unix::process::CommandExt;

use crate::support::{Cluster, NOBODY, Outcome, has_root};

#[test]
fn sacct_tells_what_was_given_from_what_was_asked() {
    let cluster = Cluster::with_gpus(1);
    let node = &cluster[0];
    let id = node.complete("sbatch --gres=gpu:2 --wrap true");
    let fields = "ReqCPUS,AllocCPUS,NCPUS,ReqTRES,AllocTRES";
    let expected = "1|4|4|cpu=1,gres/gpu=2,mem=4G,node=1|cpu=4,gres/gpu=2,mem=4G,node=1";
    assert_eq!(node.table(&format!("sacct -nPX -j {id} -o {fields}")), [expected]);
    assert!(node.shell(&format!("scontrol show job {id}")).ok().contains(" NumCPUs=4 "));
    assert!(node.shell(&format!("qstat -f {id}")).ok().contains("exec_host = n1/0-3"));
    assert_eq!(node.table(&format!("bjobs -noheader -o exec_host {id}")), ["4*n1"]);
}

#[test]
fn sacct_lists_each_step_once_for_all_its_nodes() {
    let cluster = Cluster::with_gpus(2);
    let node = &cluster[0];
    let steps = "srun -J first true; srun -N1 -n1 -w n2 --gres=gpu:1 sh -c \"exit 3\"; true";
    let id = node.complete(&format!("sbatch -J job -N2 -n4 --mem=1G --gres=gpu:1 --wrap '{steps}'"));
    let line = format!("sacct -nP -j {id} -o JobID,JobName,User,State,ExitCode,NTasks,AllocCPUS,NodeList");
    let rows = node.table(&line);
    assert!(rows[1].starts_with(&format!("{id}.batch|batch||COMPLETED|0:0|1|2|n")), "{rows:?}");
    assert_eq!(rows[2..], [format!("{id}.0|first||COMPLETED|0:0|4|4|n[1-2]"), format!("{id}.1|sh||FAILED|3:0|1|1|n2")]);
    assert_eq!(node.table(&format!("{line} -X")), rows[..1]);
    assert_eq!(node.table(&format!("sacct -nP -j {id} -o AllocTRES"))[3], "cpu=1,gres/gpu=1,mem=1G,node=1");

    let array = node.complete("sbatch -J array -a 4-5 --wrap 'srun true'");
    let expected = ["4", "4.batch", "4.0", "5", "5.batch", "5.0"].map(|part| format!("{array}_{part}"));
    assert_eq!(node.table("sacct -nP -S now-1hour --name array -o JobID"), expected);
    let partial = node.shell(&format!("sacct -nPX -o JobID -j 991,{id},{array}_6"));
    assert_eq!((partial.code, &partial.out), (Some(0), &format!("{id}\n")), "{partial:?}");
    assert!(partial.err.contains("there is no job 991") && partial.err.contains("no such task"), "{partial:?}");
}

#[test]
fn every_dialect_finds_a_job_that_has_left_the_queue() {
    let cluster = Cluster::forgetful(2, &[]);
    let node = &cluster[1];
    let id = cluster[0].queue("sbatch -J old -c 2 --wrap 'srun true; exit 3'");
    node.finished(&id);
    cluster.await_pruning();
    let expected = [format!("{id}|2|FAILED"), format!("{id}.batch|2|FAILED"), format!("{id}.0|2|COMPLETED")];
    assert_eq!(node.table(&format!("sacct -nP -j {id} -o JobID,AllocCPUS,State")), expected);
    for (line, part) in [
        ("sacct -S now-1hour", " old "),
        ("scontrol show job ID", " ExitCode=3:0"),
        ("qstat -x -f ID", "Exit_status = 3"),
        ("qstat -x", " old "),
        ("bjobs ID", " EXIT "),
        ("bjobs -a", " EXIT "),
    ] {
        let printed = node.shell(&line.replace("ID", &id)).ok();
        assert!(printed.contains(part), "{line}: {printed}");
    }
    let dependent = node.complete("echo true | bsub -w 'exit(old)'");
    assert_eq!(node.show(&dependent)["after"][0][1].to_string(), id);
    let again = node.finished(&node.queue(&format!("scontrol requeue {id}")));
    assert_eq!([again["rerun_of"].to_string(), again["exit_code"].to_string()], [id, "3".into()]);
}

#[test]
fn each_task_of_an_array_has_its_own_ending_in_every_dialect() {
    let cluster = Cluster::of(2);
    // The tasks wait for each other, so each has a node to itself. The second then outlasts the first.
    let script = "echo $PEERQ_NODE > on$SLURM_ARRAY_TASK_ID; until [ -s on1 -a -s on2 ]; do sleep 0.1; done\n\
                  [ $SLURM_ARRAY_TASK_ID = 1 ] && exit 3; sleep 2; kill -9 $$";
    cluster.write("job", script);
    let (node, id) = (&cluster[1], cluster[0].queue("sbatch -a 1-2 -c 4 job"));
    node.finished(&id);
    let [first, second] = ["on1", "on2"].map(|name| cluster.await_line(name));
    let expected = [format!("{id}_1|3:0|{first}"), format!("{id}_2|0:9|{second}")];
    assert_eq!(node.table(&format!("sacct -nPX -j {id} -o JobID,ExitCode,NodeList")), expected);
    assert_eq!(node.table(&format!("sacct -nPX -N {second} -o JobID")), [format!("{id}_2")]);
    let ends = node.table(&format!("sacct -nPX -j {id} -o End"));
    assert!(ends.len() == 2 && ends.iter().all(|end| end.starts_with("20")), "{ends:?}");
    let seconds = node.table(&format!("sacct -nP -j {id}_2 -o ElapsedRaw"));
    assert!(seconds[0].parse::<u32>().unwrap() >= 2, "{seconds:?}");
    let shown = node.shell(&format!("scontrol -o show job {id}_1")).ok();
    assert!(shown.contains(" ExitCode=3:0 ") && shown.contains(&format!(" NodeList={first} ")), "{shown}");
    assert!(node.shell(&format!("qstat -f '{id}[1]'")).ok().contains("exit_status = 3"));
    let expected = [format!("1 3 {first}"), format!("2 137 {second}")];
    assert_eq!(node.table("bjobs -d -noheader -o 'jobindex exit_code first_host'"), expected);
}

#[test]
fn sacct_filters_reach_the_tasks_of_an_array_in_another_state() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    for options in ["-J 'a,b' --wrap true", "-J 'a*' --wrap false", "-J all -a 0-1 --wrap 'exit $SLURM_ARRAY_TASK_ID'"]
    {
        node.finished(&node.queue(&format!("sbatch {options}")));
    }
    for (options, expected) in [
        ("-s CD", &["11", "31_0"][..]),
        ("-s failed", &["21", "31_1"]),
        ("-s R,PD", &[]),
        ("--name a,b", &["11"]),
        ("--name 'a*'", &["21"]),
        ("--name ''", &[]),
        ("-u nobody", &[]),
        ("-S now+1hour", &[]),
        ("-a -S 2020-01-01 -E now+1hour -N a", &["11", "21", "31_0", "31_1"]),
    ] {
        assert_eq!(node.table(&format!("sacct -nPX -o JobID -S now-1hour {options}")), expected, "{options}");
    }
}

#[test]
fn sacct_has_the_script_and_the_command_for_those_who_may_see_them() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("job.sh", "#!/bin/sh\necho $1\n");
    let script = node.complete("sbatch job.sh 'a secret'");
    let command = node.submit(&[], "true");
    let rule = "-".repeat(80);
    assert_eq!(
        node.shell(&format!("sacct -B -j {script},{command}")).ok(),
        format!("Batch Script for {script}\n{rule}\n#!/bin/sh\necho $1\nBatch Script for {command}\n{rule}\nNONE\n")
    );
    assert_eq!(
        node.table(&format!("sacct -nPX -o SubmitLine -j {script},{command}")),
        [&format!("{}/job.sh 'a secret'", cluster.work.display()), "sh -c true"]
    );
    node.shell("sacct --batch-script").refused("-j ID");
    if has_root() {
        let sacct = |option| Outcome::of(node.command_as(Some(NOBODY), &["-nPX", "-j", &script, option]).arg0("sacct"));
        assert_eq!(sacct("-oJobID,SubmitLine").ok(), format!("{script}|\n"));
        sacct("-B").refused("permission denied");
    }
}

/// Snakemake takes any other word than `CANCELLED` for a job that has not ended.
#[test]
fn sacct_names_who_cancelled_a_job_apart_from_its_state() {
    if !has_root() {
        return;
    }
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let ids = [(); 2].map(|()| node.run_as(NOBODY, &["submit", "--hold", "--", "true"]).ok().trim().to_string());
    node.run(&["cancel", &ids[0]]).ok();
    node.run_as(NOBODY, &["cancel", &ids[1]]).ok();
    ids.iter().for_each(|id| drop(node.finished(id)));
    assert_eq!(node.table("sacct -nP -S now-1hour -o State,CancelledBy"), ["CANCELLED|root", "CANCELLED|nobody"]);
}
