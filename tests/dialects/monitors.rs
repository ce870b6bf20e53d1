//! Real, unmodified programs that watch a Slurm cluster, against three nodes.

use std::{path::Path, process::Command};

use super::REPOSITORY;
use crate::support::{AWAIT_GO, Cluster, Node, Outcome, has_root, until_equal};

/// Jobs 11 and 21_1 run, and hold three GPUs of six. 21_2 waits for its array's limit, and 31 for GPUs.
fn busy() -> Cluster {
    let mut cluster = Cluster::empty();
    let config = cluster.write("node.toml", "[[gpu]]\ntype = \"a100-80gb\"\nmemory = \"80G\"\n".repeat(2));
    (1..=3).for_each(|number| cluster.add(&format!("n{number}"), &["--config", &config]));
    cluster.write("train.sh", format!("#!/bin/sh\necho loss fell in $SLURM_JOB_NAME; {AWAIT_GO}\n"));
    cluster[0].queue("sbatch -J train -w n2 --gres=gpu:a100:2 -c 2 --mem=1G -t 60 train.sh fast");
    cluster[0].queue("sbatch -J sweep -w n3 --gres=gpu:1 -c 1 --mem=1G -a 1-2%1 train.sh");
    cluster[0].queue("sbatch -J late -w n2 --gres=gpu:1 -c 1 --mem=1G train.sh");
    until_equal(|| cluster[0].table("squeue -h -S i -o '%i %t %N'"), ["11 R n2", "21_2 PD", "21_1 R n3", "31 PD"]);
    until_equal(|| cluster[0].table("sinfo -hN -O GresUsed:50").concat().matches("N/A").count(), 1);
    cluster
}

/// Runs a program of a Python environment under `target`, with no network.
fn offline(node: &Node, environment: &str, program: &str) -> Command {
    let mut command = node.program("unshare");
    command.arg("--net").arg(Path::new(REPOSITORY).join("target").join(environment).join("bin").join(program));
    command.env_remove("PYTHONDONTWRITEBYTECODE");
    command
}

/// The lines that a program of `tests/clients/requirements.txt` prints, without their padding.
fn lines_of(node: &Node, program: &str, arguments: &[&str]) -> Option<Vec<String>> {
    node.installed(program).filter(|_| has_root())?;
    let printed = Outcome::of(offline(node, "clients", program).args(arguments)).ok();
    Some(printed.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect())
}

#[track_caller]
fn await_screen(node: &Node, program: &str, patterns: &[&str]) {
    let root = Path::new(REPOSITORY);
    let mut screen = offline(node, "monitors", "python");
    screen.arg(root.join("tests/clients/screen.py")).arg(root.join("target/monitors/bin").join(program));
    let outcome = Outcome::of(screen.args(patterns));
    assert_eq!(outcome.code, Some(0), "{}{}", outcome.out, outcome.err);
}

#[test]
fn slurm_gpustat_counts_the_gpus_that_are_held_and_free() {
    let cluster = busy();
    let Some(lines) = lines_of(&cluster[0], "slurm_gpustat", &["--color=0"]) else { return };
    for expected in ["total 6 6 3", "a100_80gb 6 6 3", "root 3 a100_80gb: 3"] {
        assert!(lines.iter().any(|line| line == expected), "{expected}: {lines:#?}");
    }
    let lines = lines_of(&cluster[0], "slurm_gpustat", &["--color=0", "--verbose"]).unwrap();
    let is_n3 = |line: &String| line.starts_with("-> n3: 1 a100_80gb [cpu: 1/4, gres/gpu: 1/2, mem: 1 GB/4 GB] [root]");
    assert!(lines.iter().any(is_n3), "{lines:#?}");
}

#[test]
fn reportseff_tells_how_much_of_their_cores_memory_and_time_jobs_used() {
    let cluster = Cluster::of(3);
    let node = &cluster[0];
    // Each rank holds 100 MiB, and computes for a second of processor time.
    cluster.write("work.py", "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 1: pass\n");
    let id = node.complete("sbatch -N 2 -n 2 --mem=400 -t 1 --wrap 'srun /usr/bin/python3 work.py'");
    let waiting = node.queue("sbatch -H --wrap true");
    let format = "--format=JobID,State,CPUEff,MemEff,TimeEff";
    // Its default search finds output files, whose jobs may be long gone.
    let Some(lines) = lines_of(node, "reportseff", &["--no-color", format, &id, &waiting, "991"]) else { return };
    assert_eq!(lines[2], format!("{waiting} PENDING --- --- ---"));
    let cells: Vec<&str> = lines[1].split(' ').collect();
    assert_eq!(cells[..2], [&id, "COMPLETED"]);
    let [cpu, memory, time] = [2, 3, 4].map(|place| cells[place].trim_end_matches('%').parse::<f64>().unwrap());
    let elapsed_s: f64 = node.table(&format!("sacct -nX -j {id} -o ElapsedRaw"))[0].parse().unwrap();
    assert!((0.99..1.6).contains(&(cpu / 100.0 * elapsed_s)), "{lines:?} in {elapsed_s} s");
    assert!((25.0..35.0).contains(&memory), "{lines:?}");
    assert!((time - elapsed_s / 0.6).abs() < 0.1, "{lines:?}");
}

#[test]
#[ignore = "it needs turm; run .ci/monitors"]
fn turm_shows_the_jobs_and_follows_their_output() {
    let cluster = busy();
    let rows = [r"R +11 +main +root .*train", r"R +21_1 .*sweep", r"PD +21_2 .*sweep", r"PD +31 .*late"];
    await_screen(&cluster[0], "turm", &rows);
    // It has the details and the output of the first job.
    cluster[0].shell("scancel 21 31").ok();
    let details = [r"/train\.sh fast", "cpu=2,mem=1G,node=1,gres/gpu=2", r"slurm-11\.out", "loss fell in train"];
    await_screen(&cluster[0], "turm", &details);
}

#[test]
#[ignore = "it needs stui; run .ci/monitors"]
fn stui_shows_the_cluster_and_its_jobs() {
    let cluster = busy();
    let rows = [
        r"(?i)11 .*root +train +running +main +n2 +2 +gres/gpu",
        r"(?i)sweep +running +main +n3",
        r"(?i)late +pending",
    ];
    await_screen(&cluster[0], "stui", &[&rows[..], &["peerq"]].concat());
}
