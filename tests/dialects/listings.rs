//! What Slurm's listing and reporting commands tell of jobs that wait or run, and of what jobs have used.

use std::{
    io::{BufRead, BufReader},
    os::unix::process::CommandExt,
    process::Stdio,
};

use serde_json::Value;

use crate::support::{AWAIT_GO, Cluster, NOBODY, Node, Outcome, has_root, until, until_equal};

fn json(node: &Node, line: &str) -> Value {
    serde_json::from_str(&node.shell(line).ok()).unwrap()
}

#[test]
fn a_scripts_path_shows_to_its_owner_on_every_node_and_outlasts_the_job() {
    let cluster = Cluster::forgetful(2, &[]);
    let node = &cluster[1];
    cluster.write("secret.sh", "#!/bin/sh\nexit 1\n");
    let id = cluster[0].queue("sbatch -H -J plain ./secret.sh one 'two words'");
    let wrapped = cluster[0].queue("sbatch -H --wrap true");
    let command = format!("{}/secret.sh one 'two words'", cluster.work.display());
    assert_eq!(node.table(&format!("squeue -h -j {id},{wrapped} -o %o")), [&command, "(null)"]);
    assert_eq!(json(node, &format!("squeue -j {id} --json"))["jobs"][0]["command"], command);
    if has_root() {
        for line in ["squeue -o %all", "squeue --json", "scontrol show job", "sacct -a -Po all", "sacct -a --json"] {
            let words: Vec<&str> = line.split(' ').collect();
            let seen = Outcome::of(node.command_as(Some(NOBODY), &words[1..]).arg0(words[0])).ok();
            assert!(seen.contains("plain") && !seen.contains("secret") && !seen.contains("words"), "{line}: {seen}");
        }
    }
    node.shell(&format!("scontrol release {id} && scancel {wrapped}")).ok();
    node.finished(&id);
    cluster.await_pruning();
    let again = node.run(&["rerun", &id]).ok();
    for id in [&id, again.trim()] {
        assert!(node.shell(&format!("scontrol show job {id}")).ok().contains(&format!("\n   Command={command}\n")));
    }
}

#[test]
fn each_tasks_files_have_their_true_paths() {
    let cluster = Cluster::of(1);
    let (node, work) = (&cluster[0], cluster.work.display());
    cluster.write("in-7", "");
    let id = node.queue(&format!("sbatch -J fit -a 7-9%1 -o %x-%A-%a-%N.out -i in-%a --wrap 'echo here; {AWAIT_GO}'"));
    assert_eq!(cluster.await_line(&format!("fit-{id}-7-a.out")), "here");
    let shown = node.shell(&format!("scontrol show job {id}_7")).ok();
    let output = format!("{work}/fit-{id}-7-a.out");
    assert!(shown.contains(&format!("StdErr={output}\n   StdIn={work}/in-7\n   StdOut={output}\n")), "{shown}");
    let expected = [format!("{work}/%x-%A-%a-%N.out"), output];
    until_equal(|| node.table("squeue -h -O StdOut:0"), expected);
}

#[test]
fn waiting_jobs_have_starts_and_priorities_in_the_order_of_their_turns() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let submit = |options: &str| node.queue(&format!("sbatch -c 4 {options} --wrap '{AWAIT_GO}'"));
    let running = submit("-t 60");
    let started_s = node.await_state(&running, "running")["started_ms"].as_u64().unwrap() / 1000;
    let [second, first, held] = ["-t 10 --nice=5", "-t 30", "-H"].map(submit);
    let listed = node.table("SLURM_TIME_FORMAT=%s squeue --start -h -o '%i %Y %S %e'");
    for (row, (id, minutes)) in listed.iter().zip([(&first, [60, 90]), (&second, [90, 100])]) {
        let cells: Vec<&str> = row.split(' ').collect();
        assert_eq!(cells[..2], [id, "a"], "{listed:?}");
        let offsets = [2, 3].map(|place| (cells[place].parse::<u64>().unwrap() - started_s + 30) / 60);
        assert_eq!(offsets, minutes, "{listed:?}");
    }
    assert_eq!(listed[2..], [format!("{held} (null) N/A N/A")]);
    assert_eq!(node.table("sprio -h -S -Y -o '%i %N'"), [format!("{first} 0"), format!("{second} 5")]);
    assert_eq!(node.table(&format!("sprio -h -j {first} -o %Y")), node.table(&format!("squeue -h -j {first} -o %Q")));
    assert!(node.table("sprio -l")[0].starts_with("JOBID PARTITION USER ACCOUNT PRIORITY SITE AGE"));
}

#[test]
fn steps_that_run_are_listed_and_measured_from_any_node() {
    let cluster = Cluster::of(3);
    let node = &cluster[0];
    cluster.write(
        "hold.py",
        "import os, time\nheld = b'x' * (60 << 20)\nwhile not os.path.exists('go'): time.sleep(0.1)\n",
    );
    let id =
        node.queue("sbatch -x a -N 2 -n 4 --mem=1G --wrap 'srun -J early true; srun -J fit /usr/bin/python3 hold.py'");
    until_equal(|| node.table("squeue -hs -o '%i %j %A'"), [format!("{id}.1 fit 4"), format!("{id}.batch batch 1")]);
    assert_eq!(node.table(&format!("squeue -h -o %N -s {id}.1")), ["b,c"]);
    let states = ["|RUNNING", ".batch|RUNNING", ".0|COMPLETED", ".1|RUNNING"].map(|row| format!("{id}{row}"));
    assert_eq!(node.table(&format!("sacct -nP -j {id} -o JobID,State")), states);
    assert_eq!(node.table(&format!("sacct -nP -j {id}.0 -o JobName")), ["early"]);
    assert!(node.shell(&format!("scontrol show step {id}.1")).ok().contains("Nodes=2 CPUs=4 Tasks=4 Name=fit"));
    assert_eq!(json(node, "squeue -s --json")["steps"][0]["number_tasks"], 4);

    let mib_of = |step: &str| {
        let kib = node.shell(&format!("sstat -nP -j {id}{step} -o MaxRSS")).ok();
        kib.trim().trim_end_matches('K').parse::<u64>().unwrap_or(0) >> 10
    };
    // The first figure is of one rank, and the second of all that runs on the script's node.
    until("the ranks to be measured", || mib_of("") >= 60 && mib_of(".batch") >= 120);
    assert!(mib_of(".1") < 100);
    assert_eq!(node.table(&format!("sstat -an -j {id} -o JobID")), [format!("{id}.batch"), format!("{id}.1")]);
    cluster.write("go", "");
    node.finished(&id);
    let after = node.shell(&format!("sstat -n -j {id}"));
    assert!(after.out.is_empty() && after.err.contains("No steps running"), "{after:?}");

    let memory = |options: &str| node.table(&format!("sacct -nP -j {id} -o ReqMem,MaxRSS {options}"));
    assert_eq!([&memory("")[0], &memory("--noconvert")[0], &memory("--units=K")[0]], ["2G|", "2048M|", "2097152K|"]);
    assert!(memory("--units=G")[3].starts_with("|0.0") && memory("--units=G")[3].ends_with('G'));
    let report = node.table(&format!("seff {id}"));
    assert_eq!(report[3..6], ["State: COMPLETED (exit code 0)", "Nodes: 2", "Cores per node: 2"]);
    let used_mib: f64 = report[9].trim_start_matches("Memory Utilized: ").trim_end_matches(" MB").parse().unwrap();
    assert!((240.0..400.0).contains(&used_mib), "{report:?}");
    assert_eq!(report[10], format!("Memory Efficiency: {:.2}% of 2.00 GB (1.00 GB/node)", used_mib / 20.48));
}

#[test]
fn sacct_finds_the_steps_of_many_jobs_and_cuts_times_to_a_period() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let first = node.complete("sbatch --wrap 'srun sleep 3'");
    node.shell("for job in $(seq 105); do sbatch -Q -o /dev/null --wrap true; done").ok();
    until("the jobs to end", || node.table("squeue -h").is_empty());
    let ids = node.table("sacct -nP -S now-1hour -o JobID");
    assert_eq!((ids.len(), &ids[2]), (2 * 106 + 1, &format!("{first}.0")));

    let start_s: i64 = node.table(&format!("SLURM_TIME_FORMAT=%s sacct -nX -j {first} -o Start"))[0].parse().unwrap();
    let at = |offset| jiff::Timestamp::from_second(start_s + offset).unwrap().strftime("%FT%T").to_string();
    let period = format!("sacct -nPX -j {first} -S {} -E {} -o ElapsedRaw,Start", at(1), at(2));
    assert_eq!(node.table(&format!("{period} -T")), [format!("1|{}", at(1))]);
    // It was running in that period, and completed only after it.
    assert_eq!([node.table(&format!("{period} -s R")).len(), node.table(&format!("{period} -s CD")).len()], [1, 0]);
}

#[test]
fn sacct_lists_the_earlier_attempts_of_a_job_as_duplicates() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write(
        "job",
        format!("[ -n \"$SLURM_RESTART_COUNT\" ] && exit; srun true; scontrol requeue $SLURM_JOB_ID; {AWAIT_GO}"),
    );
    for (options, task) in [("", ""), ("-a 3", "_3")] {
        let id = node.complete(&format!("sbatch {options} job"));
        let rows = ["|REQUEUED|0", ".batch|CANCELLED|", ".0|COMPLETED|", "|COMPLETED|1", ".batch|COMPLETED|"];
        let (rows, line) =
            (rows.map(|row| format!("{id}{task}{row}")), format!("sacct -nP -j {id} -o JobID,State,Restarts"));
        assert_eq!(node.table(&format!("{line} -D")), rows);
        assert_eq!(node.table(&line), rows[3..]);
    }
}

#[test]
fn sreport_adds_up_use_by_account_and_user() {
    let cluster = Cluster::with_gpus(1);
    let node = &cluster[0];
    ["bio", "phys"].iter().for_each(|name| drop(node.run(&["set", "account", name]).ok()));
    node.complete("sbatch -A bio -c 4 --gres=gpu:2 --wrap 'sleep 2'");
    node.complete("sbatch -A phys -c 1 --wrap 'sleep 1'");
    let report = |words: &str| node.table(&format!("sreport -nP -t seconds {words} start=now-1hour end=now+1hour"));
    let held_s = |account: &str, key: &str| {
        node.shell(&format!("sacct -nPX -S now-1hour -A {account} -o {key}")).ok().trim().parse::<f64>().unwrap()
    };
    let rows = report("cluster AccountUtilizationByUser format=account,login,used");
    let (names, used): (Vec<_>, Vec<f64>) = rows
        .iter()
        .map(|row| row.rsplit_once('|').unwrap())
        .map(|(name, used)| (name, used.parse::<f64>().unwrap()))
        .unzip();
    assert_eq!(
        names,
        ["root|", "bio|", "bio|root", "phys|", "phys|root"].map(|it| it.replace("|root", &format!("|{}", user(node))))
    );
    assert!(used[1] >= 8.0 && (used[1] - held_s("bio", "CPUTimeRAW")).abs() <= 4.0, "{rows:?}");
    assert!(used[1] == used[2] && used[3] >= 1.0 && (used[0] - used[1] - used[3]).abs() <= 1.0, "{rows:?}");

    let gpus = report("-T gres/gpu:a100 cluster user accounts=bio format=account,tres,used");
    let gpu_s: f64 = gpus.concat().strip_prefix("bio|gres/gpu:a100|").unwrap().parse().unwrap();
    assert!((gpu_s * 2.0 - used[1]).abs() <= 2.0, "{gpus:?}");
    assert_eq!(report("user top group format=account,used"), [format!("bio, phys|{}", used[0])]);
    assert_eq!(report("user top topcount=1 format=account"), ["bio"]);
    assert!(node.table("sreport -n user top").is_empty());
    node.shell("sreport job SizesByAccount").refused("by account and by user");
}

fn user(node: &Node) -> String {
    node.shell("id -un").ok().trim().into()
}

#[test]
fn iterating_prints_the_table_again_after_a_change() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    for (command, format, change, expected) in [
        ("squeue", "%j", "sbatch -H -J new --wrap true", "new"),
        ("sinfo", "%T", "scontrol update NodeName=a State=DRAIN Reason=fan", "drained"),
    ] {
        let mut child = node
            .program(node.links().join(command))
            .args(["-hi1", "-o", format])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap).take(100);
        assert!(lines.any(|line| line.is_empty()));
        node.shell(change).ok();
        assert!(lines.any(|line| line == expected));
        // It ends once its reader has gone.
        drop(lines);
        assert_eq!(child.wait().unwrap().code(), Some(141));
    }
    node.shell("squeue -i 0").refused("--iterate takes seconds");
}
