//! `peerq links`, and scripts with directives through `submit`, `sbatch`, `qsub` and `bsub`.

use std::fs;

use serde_json::json;

use crate::support::{AWAIT_GO, Cluster};

#[test]
fn links_are_made_again_and_never_over_another_program() {
    let cluster = Cluster::empty();
    let node = cluster.prepare("absent", &[]);
    assert!(node.run(&["links", "bin"]).err.contains("is not on PATH"));
    node.run(&["links", "bin"]).ok();
    for link in fs::read_dir(cluster.work.join("bin")).unwrap().map(|entry| entry.unwrap().file_name()) {
        let name = link.to_str().unwrap();
        assert!(node.shell(&format!("bin/{name} --help")).ok().starts_with(&format!("Usage: {name} ")));
    }
    cluster.write("qsub", "the real one");
    node.run(&["links", "."]).refused("is not a link to peerq");
    assert_eq!((cluster.read("qsub").as_str(), cluster.work.join("sbatch").exists()), ("the real one", false));
}

#[test]
fn sbatch_runs_a_script_from_windows_with_its_files_and_arguments() {
    let cluster = Cluster::of(1);
    let script =
        "\u{feff}#SBATCH -J train -o %x-%j.out\n#SBATCH -e %x.err -i in --wckey=w --hint=x\ncat; echo $1 >&2\n";
    cluster.write("job.sh", script.replace('\n', " \r\n"));
    cluster.write("in", "input\n");
    let sent = cluster[0].shell("sbatch --wait job.sh --mem");
    assert_eq!(sent.err, "sbatch: accepted, with no effect here: --wckey, --hint\n");
    assert_eq!(sent.ok(), "Submitted batch job 11\n");
    assert_eq!([cluster.read("train-11.out"), cluster.read("train.err")], ["input\n", "--mem\n"]);
    assert_eq!(cluster[0].run(&["logs", "--errors", "11"]).ok(), "--mem\n");

    let waited = cluster[0].shell("echo 'exit 7' | sbatch --parsable -W");
    assert_eq!((waited.code, waited.out.as_str()), (Some(7), "21\n"));
    for mode in ["truncate", "append"] {
        cluster[0].complete(&format!("mkdir -p sub; sbatch -D sub -o log --open-mode={mode} --wrap 'basename $PWD'"));
    }
    assert_eq!(cluster.read("sub/log"), "sub\nsub\n");
}

#[test]
fn the_command_line_overrides_variables_and_they_override_the_header() {
    let cluster = Cluster::of(1);
    let asked = |line: &str| {
        let job = cluster[0].show(&cluster[0].queue(line));
        json!([job["name"], job["time_limit_s"], job["cpus"], job["mem_mib"]])
    };
    cluster.write("slurm", "#SBATCH -J head -t 1 -c 2 --mem-per-cpu=1G -H\ntrue\n");
    assert_eq!(
        asked("SBATCH_JOB_NAME=var SBATCH_TIMELIMIT=2 sbatch -t 3 --mem=1G slurm"),
        json!(["var", 180, 2, 1024])
    );
    let native = format!("{} submit --cpus 3 --time 9s --mem 5M slurm", crate::support::BINARY);
    assert_eq!(asked(&native), json!(["head", 9, 3, 5]));
    cluster.write("pbs", "#PBS -N head -h -l nodes=1:ppn=2,walltime=10,mem=1gb\ntrue\n");
    assert_eq!(asked("qsub -l walltime=1:00 pbs -N line"), json!(["line", 60, 2, 1024]));
    cluster.write("lsf", "#BSUB -J head -H -n 2 -W 1 -M 1GB\ntrue\n");
    assert_eq!(asked("bsub -W 1:00 < lsf"), json!(["head", 3600, 2, 1024]));
    assert_eq!(asked("LSF_UNIT_FOR_LIMITS=GB bsub -M 2 lsf"), json!(["head", 60, 2, 2048]));
}

#[test]
fn a_refusal_names_its_line_and_queues_nothing() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("bad", "#!/bin/sh\n\n#SBATCH --mem=lots\ntrue\n");
    node.shell("sbatch bad").refused("sbatch: error: line 3 of bad: --mem cannot be \"lots\"");
    cluster.write("booked", "#SBATCH -c 2\n#SBATCH --reservation=demo\ntrue\n");
    node.run(&["submit", "booked"]).refused("line 2 of booked: --reservation is refused");
    assert_eq!(node.understand("booked")["cpus_per_task"], 2);
    for line in ["qsub -I -X", "bsub -Is -XF bash", "sbatch --x11"] {
        node.shell(line).refused("X11 is not forwarded");
    }
    node.shell("sbatch --pty").refused("no terminal");
    node.shell("sbatch -c 5 --wrap true").refused("5 cores");
    node.shell("qsub < /dev/null").refused("is empty");
    assert!(node.shell("sbatch --test-only -c 2 --wrap true").err.contains("using 2 processors on nodes a"));
    node.shell("sbatch --test-only --gpus 99 --wrap true").refused("GPU");
    assert_eq!(node.json(&["jobs", "--all"]), json!([]));
    assert!(node.shell("printf 'set -e\\n#PBS -N late\\n' | qsub").err.contains("line 2 of stdin: #PBS is ignored"));
}

#[test]
fn qsub_names_its_files_as_pbs_does_and_starts_at_home() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    cluster.write("job", "#PBS -N a\necho $(basename $PWD) $(basename $PBS_O_WORKDIR) $X; echo bad >&2\n");
    assert_eq!(node.shell("mkdir 5%j logs; cd 5%j; qsub -W block=true -v \"X='1,2'\" ../job").ok(), "11.peerq\n");
    assert_eq!([cluster.read("5%j/a.o11"), cluster.read("5%j/a.e11")], ["work 5%j 1,2\n", "bad\n"]);
    assert_eq!(node.shell("qsub -W block=true -t 1-2 -j oe -o logs job").ok(), "21[].peerq\n");
    node.complete("qsub -J 3-4 -j eo -e '$PBS_JOBNAME.^array_index^' job");
    assert_eq!([cluster.read("logs/a.o21-2"), cluster.read("a.4")], ["work work\nbad\n"; 2]);
}

#[test]
fn bsub_takes_commands_appends_and_waits_for_names() {
    let cluster = Cluster::of(1);
    let node = &cluster[0];
    let first = node.shell(&format!("bsub -J first -o log '{AWAIT_GO}; echo one'"));
    assert_eq!(first.ok(), "Job <11> is submitted to default queue <main>.\n");
    let second = node.queue("bsub -w 'done(fir*)' -o log echo \"it's  \\$two\" '|' tr t T");
    assert_eq!(node.show(&second)["reason"], "it is waiting for job 11 to complete");
    cluster.write("go", "");
    node.finished(&second);
    assert_eq!(cluster.read("log"), "one\niT's  $Two\n");
    node.shell("bsub -K -J 'a[2-3]' -oo log -eo %J.%I 'echo $LSB_JOBINDEX >&2'").ok();
    assert_eq!(cluster.read("31.3"), "3\n");
    node.shell("bsub -w 'ended(none)' true").refused("none of your jobs has that name");
}

#[test]
fn tasks_take_the_fewest_nodes_in_the_first_partition_that_holds_them() {
    let cluster = Cluster::with_gpus(3);
    let node = &cluster[0];
    let size = |line: &str| {
        let job = node.show(&node.queue(line));
        json!([job["node_count"], job["cpus"], job["gpus"], job["partition"]])
    };
    assert_eq!(size("sbatch -H -n 4 --wrap true"), json!([1, 4, 0, null]));
    assert_eq!(size("sbatch -H -n 5 -c 2 --wrap true"), json!([3, 4, 0, null]));
    assert_eq!(size("sbatch -H -G a100:4 --wrap true"), json!([2, null, 2, null]));
    assert_eq!(size("echo true | qsub -h -l select=4:ncpus=1:ngpus=1"), json!([2, 2, 2, null]));
    node.run(&["set", "partition", "small", "nodes=n1"]).ok();
    node.run(&["set", "partition", "large", "nodes=n[2-3]"]).ok();
    assert_eq!(size("bsub -H -q 'small large' -n 6 true"), json!([2, 3, 0, "large"]));
    node.shell("bsub -H -q 'none small large' -n 6 true").refused("no partition \"none\"");
    node.shell("sbatch -p large -n 9 --wrap true").refused("9 cores");
}

#[test]
fn slurms_warning_reaches_only_steps_unless_it_says_b() {
    let cluster = Cluster::of(1);
    let listener = |name| format!("sh -c 'trap \"echo {name}; exit\" USR1; {AWAIT_GO}'");
    let (child, step) = (listener("child"), listener("step"));
    // The warning comes once the job is five seconds old.
    cluster.write("job", format!("trap 'echo shell' USR1\n{child} &\nsrun {step} &\nwait $!\necho end\n"));
    for (flags, expected) in [("", "step\nend\n"), ("B:", "shell\nend\n")] {
        cluster[0].complete(&format!("sbatch -o log -e /dev/null -t 2 --signal={flags}USR1@115 job"));
        assert_eq!(cluster.read("log"), expected);
    }
}
