//! `srun` and `salloc`, and the interactive jobs of PBS and LSF.

use crate::support::{AWAIT_GO, Cluster, Node, Outcome, Terminal};

impl Node {
    /// Runs a line of shell as a batch job, and returns its output's lines in order.
    #[track_caller]
    fn batch(&self, options: &str, line: &str) -> Vec<String> {
        std::fs::write(self.dir.with_file_name("work").join("job.sh"), format!("#!/bin/bash\n{line}\n")).unwrap();
        let id = self.queue(&format!("sbatch {options} job.sh"));
        let (job, output) = (self.finished(&id), self.run(&["logs", &id]).ok());
        assert_eq!(job["state"], "completed", "{output}");
        sorted(&output)
    }

    fn terminal(&self, line: &str) -> Terminal {
        let mut command = self.program("sh");
        command.args(["-c", &format!("exec {line}")]);
        Terminal::run(command)
    }
}

fn sorted(text: &str) -> Vec<String> {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    lines.sort_unstable();
    lines
}

#[test]
fn a_step_inherits_its_jobs_tasks_or_takes_some_of_its_nodes() {
    let cluster = Cluster::with_gpus(2);
    let who =
        "sh -c 'echo $0 $SLURM_STEP_ID $SLURM_PROCID/$SLURM_NTASKS $SLURM_LOCALID $SLURM_NODEID $SLURM_GTIDS $RANK'";
    let script = format!(
        "srun {who} a; srun -m cyclic -n3 {who} b; srun --ntasks-per-node=1 {who} c
         last=$(scontrol show hostnames | tail -1)
         test $(srun -N1 -n1 -w $last printenv SLURMD_NODENAME) = $last || exit 1
         env $(env | grep ^SLURM_ | grep -v ^SLURM_JOB_ID= | sed 's/=.*//; s/^/-u /') srun -n1 {who} d"
    );
    let expected = [
        "a 0 0/4 0 0 0,1",
        "a 0 1/4 1 0 0,1",
        "a 0 2/4 0 1 2,3",
        "a 0 3/4 1 1 2,3",
        "b 1 0/3 0 0 0,2",
        "b 1 1/3 0 1 1",
        "b 1 2/3 1 0 0,2",
        "c 2 0/2 0 0 0",
        "c 2 1/2 0 1 1",
        "d 4 0/1 0 0 0",
    ];
    assert_eq!(cluster[0].batch("-N2 --ntasks-per-node=2", &script), expected);
}

#[test]
fn steps_in_the_background_take_turns_at_cores_and_gpus() {
    let cluster = Cluster::with_gpus(2);
    // Each holds a folder that is named for its GPU, and the first four wait until they are all there.
    cluster.write(
        "task.sh",
        "mine=$SLURMD_NODENAME-$CUDA_VISIBLE_DEVICES; mkdir $mine || exit; echo $mine >>seen
         until [ $(wc -l <seen) -ge 4 ]; do sleep 0.05; done; rmdir $mine; echo $mine",
    );
    let lines = cluster[0]
        .batch("-N2 -n8 --gres=gpu:2", "for i in $(seq 12); do srun -Q -n1 --gres=gpu:1 sh task.sh & done; wait");
    let mut places = lines.clone();
    places.dedup();
    assert_eq!((lines.len(), places), (12, ["n1-0", "n1-1", "n2-0", "n2-1"].map(String::from).into()));
}

#[test]
fn a_step_that_finds_no_room_waits_unless_it_overlaps_even_after_a_restart() {
    let cluster = Cluster::with_gpus(1);
    let id = cluster[0].queue(&format!("sbatch --wrap \"srun sh -c 'echo >up; {AWAIT_GO}'\""));
    cluster.await_line("up");
    cluster[0].kill();
    cluster[0].start();
    cluster[0].shell(&format!("srun --jobid {id} -I true")).refused("other steps hold");
    assert_eq!(cluster[0].shell(&format!("srun --jobid {id} --overlap srun echo nested")).ok(), "nested\n");
    cluster[0].shell(&format!("srun --jobid {id} -n2 true")).refused("More processors requested than permitted");
    cluster[0].shell(&format!("srun --jobid {id} -N2 -n2 true")).refused("more nodes");
    cluster[0].shell(&format!("srun --jobid {id} --gpus 1 true")).refused("needs 1 GPU");
}

#[test]
fn alone_it_makes_a_job_that_ends_as_its_worst_task_does() {
    let cluster = Cluster::with_gpus(2);
    let line = "echo word | srun -N2 -n3 -l -J trio sh -c 'read it; echo $it; exit $((SLURM_PROCID * 2))'";
    let Outcome { code, out, err } = cluster[0].shell(line);
    assert_eq!((code, sorted(&out)), (Some(4), ["0: word", "1: word", "2: word"].map(String::from).into()), "{err}");
    assert!(err.contains(": task 1: Exited with exit code 2") && err.starts_with("srun: error: n"), "{err}");
    assert_eq!(cluster[0].shell("srun --gres=gpu:2 printenv CUDA_VISIBLE_DEVICES").ok(), "0,1\n");
    let rows = cluster[0].table("sacct -nX -o jobname,state,exitcode");
    assert_eq!(rows, ["trio FAILED 4:0", "printenv COMPLETED 0:0"]);

    assert_eq!(cluster[0].shell("srun -n2 -K sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 600; false'").code, Some(143));
    assert_eq!(cluster[0].shell("srun -n2 -W1 sh -c '[ $SLURM_PROCID = 0 ] || exec sleep 600'").code, Some(143));
    assert_eq!(cluster[0].shell("SLURM_NTASKS=2 srun echo x").ok(), "x\nx\n");
    assert_eq!(cluster[0].shell("srun -Q yes | head -1").err, "");
    cluster[0].shell("srun -t 0:01 sleep 600").refused("ended as timeout");
    cluster[0].shell("srun no-such-command").refused("no-such-command");
    cluster[0].shell("srun -H -I true").refused("Unable to allocate resources");
    cluster[0].shell("srun --mpi=other true").refused("pmix, pmi2 or none");
}

#[test]
fn streams_go_to_files_by_their_patterns() {
    let cluster = Cluster::with_gpus(2);
    cluster.write("in", "read\n");
    cluster.write("0.02.out", "stale\n");
    let line = "-i in -o %s.%2t.out -e %x.err sh -c 'cat; echo $SLURM_PROCID >&2'";
    assert!(
        cluster[0]
            .batch("-J both -N2 -n3", &format!("srun {line}; srun -n1 --open-mode=append -o 0.00.out echo more"))
            .is_empty()
    );
    assert_eq!(
        ["0.00.out", "0.01.out", "0.02.out"].map(|name| cluster.read(name)),
        ["read\nmore\n", "read\n", "read\n"]
    );
    assert_eq!(sorted(&cluster.read("both.err")), ["0", "1", "2"]);
    cluster[0].shell("srun -o missing/%t true && test -f missing/0").ok();
    cluster[0].shell("srun -o both.err/%t true").refused("both.err/0");
}

#[test]
fn a_step_needs_only_its_jobs_own_nodes() {
    let cluster = Cluster::with_gpus(5);
    let script = format!("echo >up; {AWAIT_GO}; srun printenv SLURMD_NODENAME >names");
    cluster[0].queue(&format!("sbatch -w n[4-5] --wrap '{script}'"));
    cluster.await_line("up");
    (0..3).for_each(|node| cluster[node].kill());
    cluster.write("go", "");
    assert_eq!(sorted(&cluster.await_lines("names", 2).join("\n")), ["n4", "n5"]);
}

#[test]
fn salloc_runs_a_command_here_whose_steps_run_there() {
    let cluster = Cluster::with_gpus(3);
    let line =
        "salloc -w n[2-3] sh -c 'echo $SLURM_JOB_NUM_NODES $SLURMD_NODENAME; srun printenv SLURMD_NODENAME; exit 5'";
    let Outcome { code, out, err } = cluster[0].shell(line);
    assert_eq!((code, sorted(&out)), (Some(5), ["2", "n2", "n3"].map(String::from).into()), "{err}");
    assert!(err.contains("salloc: Granted job allocation ") && err.contains("salloc: Relinquishing job"), "{err}");
    cluster[0].shell("salloc -K sh -c 'scancel $SLURM_JOB_ID; exec sleep 600'").refused("has been revoked");

    let said = cluster[0].shell("salloc --no-shell -w n3").err;
    let id = said.split_whitespace().last().unwrap();
    assert_eq!(cluster[0].shell(&format!("srun --jobid={id} printenv SLURMD_NODENAME; scancel {id}")).ok(), "n3\n");
    cluster[0].await_state(id, "cancelled");
}

#[test]
fn every_dialect_gives_a_terminal() {
    let cluster = Cluster::with_gpus(2);
    for (line, variable) in [
        ("srun -w n2 --gres=gpu:1 --pty sh", "SLURM_JOB_ID"),
        ("salloc -w n2 --gres=gpu:1 srun --pty sh", "SLURM_JOB_ID"),
        ("qsub -I -l nodes=n2:gpus=1", "PBS_JOBID"),
        ("bsub -Is -m n2 -gpu num=1 sh", "LSB_JOBID"),
    ] {
        let mut terminal = cluster[0].terminal(line).await_raw();
        let answer = terminal.ask(&format!("$PEERQ_NODE $CUDA_VISIBLE_DEVICES $(stty size) ${{{variable}:+set}}"));
        assert_eq!(answer, "n2 0 30 100 set", "{line}");
        terminal.press("exit 3\r");
        assert_eq!((terminal.exit_code(), terminal.is_raw()), (Some(3), false), "{line}");
    }
    let Outcome { out, err, .. } = cluster[0].shell("echo piped | bsub -I -m n2 cat");
    assert!(out.ends_with(">.\npiped\n") && err.contains("<<Starting on n2>>"), "{out}{err}");
}
