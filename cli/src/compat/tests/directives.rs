//! Directives mean what the manuals of Slurm, PBS and LSF say.

use jiff::{Timestamp, civil::date, tz::TimeZone};
use peerq_gossip::WallTime;
use peerq_model::{After, Class, MemRate, Reach, Threads};

use super::{script, spec, summary_of};
use crate::compat::{lsf, pbs, slurm};

#[track_caller]
fn check(mark: &str, cases: &[(&str, &str)]) {
    for (directives, expected) in cases {
        assert_eq!(summary_of(script(mark, directives)).as_deref(), Ok(*expected), "{directives}");
        assert_eq!(spec(&script(mark, directives)).diagnostics.refusals, [""; 0]);
    }
}

/// Cores, memory and GPUs of each of so many nodes.
fn on_each(nodes: u32, mark: &str, directives: &str) -> (Option<u32>, Option<u64>, u32) {
    let (shape, mut class) = (spec(&script(mark, directives)).shape, Class::default());
    assert!(shape.node_counts().unwrap().contains(&nodes), "{directives}");
    shape.distribute(nodes, &mut class);
    (class.needs.cpus, class.needs.mem_mib, class.gpu_count() / nodes)
}

#[test]
fn sbatch_lines() {
    check(
        "#SBATCH",
        &[
            ("-t 10", "time_limit_s=600"),
            ("-t10:30", "time_limit_s=630"),
            ("--time 2-12", "time_limit_s=216000"),
            ("--time=2-", "time_limit_s=172800"),
            ("-t 5 ; --time=Infinite", ""),
            ("--mem=1500k --job-n 'a b'", "mem_mib_per_node=2 name=a b"),
            ("-J a\\ b#c", "name=a b"),
            ("-J \"a#b\" # it's a comment", "name=a#b"),
            ("–J “a b” —mem=1G", "mem_mib_per_node=1024 name=a b"),
            ("-HN2 --exclusive -c4", "cpus_per_task=4 nodes=2"),
            ("--gres=gpu:3090:2", "gpu_type=3090 gpus_per_node=2 gpus_total=2"),
            ("--gres=gpu:a100", "gpu_type=a100 gpus_per_node=1 gpus_total=1"),
            ("--gres=gpu:2 ; --gres=none", ""),
            ("--gres=gpu:a100:1 ; --gres=gpu:2", "gpus_per_node=2 gpus_total=2"),
            ("-G 8 --gpus-per-node=4", "gpus_per_node=4 gpus_total=8 nodes=2"),
            ("-G 4 --gpus-per-task=2", "gpus_total=4 tasks=2"),
            ("-N2 -G4 --ntasks-per-gpu=2", "gpus_per_node=2 gpus_total=4 nodes=2 tasks=8"),
            ("-n 10 --ntasks-per-node=4", "nodes=3 tasks=10"),
            ("-N 4 -n 2", "nodes=2 tasks=2"),
            ("-N 2-4 --ntasks-per-node=2 --gres=gpu:8", "gpus_per_node=8"),
            ("-w gpu[1-3]", "nodes=3"),
            ("-a 0-100:5%4", "array_count=21 array_max_running=4"),
            ("-a 1-5,3-9", "array_count=9"),
        ],
    );
}

#[test]
fn pbs_lines() {
    check(
        "#PBS",
        &[
            ("-l walltime=10", "time_limit_s=10"),
            ("-l walltime=1:00:00:01.5", "time_limit_s=86401"),
            ("-l mem=1gw", "mem_mib_per_node=8192"),
            ("-l mem=3145728", "mem_mib_per_node=3"),
            ("-l nodes=4:ppn=2, mem=16gb", "cpus_per_task=1 mem_mib_per_node=4096 nodes=4 tasks=8"),
            ("-l nodes=a:ppn=2+b:ppn=2", "cpus_per_task=1 nodes=2 tasks=4"),
            ("-l nodes=2 ; -l nodes=3:gpus=1", "gpus_per_node=1 gpus_total=3 nodes=3 tasks=3"),
            ("-l select=2:ncpus=8:mpiprocs=2:ngpus=4", "cpus_per_task=4 gpus_total=8 tasks=4"),
            ("-l select=2:ncpus=8:mem=1gb -l place=pack", "cpus_per_task=8 mem_mib_per_node=2048 nodes=1 tasks=2"),
            (
                "-l select=ncpus=2:ngpus=1:gpu_model=T4",
                "cpus_per_task=2 gpu_type=T4 gpus_per_node=1 gpus_total=1 nodes=1 tasks=1",
            ),
            ("-l vmem=2gb", "mem_mib_per_node=2048"),
            ("-l vmem=2gb,mem=1gb", "mem_mib_per_node=1024"),
            ("-l select=1:vmem=2gb", "mem_mib_per_node=2048 nodes=1 tasks=1"),
            ("-l ncpus=12,ngpus=2", "cpus_per_task=12 gpus_per_node=2 gpus_total=2 nodes=1"),
            ("-l walltime=5,\\\nmem=1gb", "mem_mib_per_node=1024 time_limit_s=5"),
            ("-N a#b -q gpu@server # why", "name=a#b partition=gpu"),
            ("-J 2-7:2 -W max_run_subjobs=2", "array_count=3 array_max_running=2"),
            ("-t 0-24%10", "array_count=25 array_max_running=10"),
        ],
    );
}

#[test]
fn bsub_lines() {
    check(
        "#BSUB",
        &[
            ("-W 10:00 -We 5 -N", "time_limit_s=36000"),
            ("-W 90/hostA -qlong", "partition=long time_limit_s=5400"),
            ("-M4194304", "mem_mib_per_node=4096"),
            ("-M 2GB! -R rusage[mem=4000]", "mem_mib_per_node=4000"),
            ("-n 4 -R 'rusage[mem=1G/task] span[ptile=2]'", "mem_mib_per_node=2048 nodes=2 tasks=4"),
            ("-n 4,8 -gpu num=1/task", "gpus_total=4 tasks=4"),
            ("-R 'affinity[core(4)]'", "cpus_per_task=4 nodes=1 tasks=1"),
            ("-n 2 -R 'affinity[thread(1,same=core)*3:cpubind=core]'", "cpus_per_task=3 tasks=2"),
            ("-R span[ptile=4]", "nodes=1 tasks=1"),
            ("-gpu -", "gpus_per_node=1 gpus_total=1"),
            ("-gpu num=2 ; -gpu gmodel=TeslaV100-32G", "gpu_type=TeslaV100 gpus_per_node=2 gpus_total=2"),
            ("-J 'a[1-9:2,20]%3'", "array_count=6 array_max_running=3 name=a"),
        ],
    );
}

#[test]
fn a_size_is_spread_over_the_nodes() {
    assert_eq!(on_each(3, "#SBATCH", "-n 10 -c 2 --gpus-per-task=1 --mem=1G"), (Some(8), Some(1024), 4));
    assert_eq!(on_each(2, "#SBATCH", "-G 6 --cpus-per-gpu=4"), (Some(12), None, 3));
    assert_eq!(on_each(1, "#SBATCH", "-n 8 -O"), (None, None, 0));
    assert_eq!(on_each(2, "#PBS", "-l select=3:ncpus=4:mem=1gb:ngpus=1"), (Some(8), Some(2048), 2));
    assert_eq!(on_each(2, "#PBS", "-l procs=6,pmem=1gb,mem=2gb"), (Some(3), Some(3072), 0));
    assert_eq!(on_each(2, "#BSUB", "-n 6 -R rusage[mem=8G/job] -gpu num=2"), (Some(3), Some(4096), 2));
    assert_eq!(on_each(2, "#BSUB", "-n 9 -R 'span[ptile=8] rusage[mem=1G/task]'"), (Some(8), Some(8192), 0));
    assert_eq!(on_each(3, "#PBS", "-l select=1:ncpus=1:mem=2gb+2:ncpus=4:mem=1gb"), (Some(4), Some(2048), 0));
    let mut class = Class::default();
    spec(&script("#SBATCH", "--mem=0G")).shape.distribute(1, &mut class);
    assert_eq!(class.needs.mem_rate, Some(MemRate::WholeNode));
}

#[test]
fn a_bad_value_is_refused_with_its_line() {
    let slurm =
        ["-t 2h", "--mem=1.5G", "-N 0", "-N 4-2", "-c -1", "-a 5-1", "--gres=gpu:a:b", "-J two words", "-J 'open"];
    let more =
        ["--cpus=8", "--hold=yes", "--mem", "--mem=1G --mem-per-cpu=1G", "--signal=X:1", "-d afterok:", "hetjob"];
    let pbs = ["-l walltime=1h", "-l mem=4xb", "-l nodes=0", "-l select=1:ppn", "-j x", "-l nodes=1,select=1", "-a 99"];
    let lsf = ["-W 1:00:00", "-n 0", "-gpu num=x", "-gpu count=1", "-R span[ptile=0]", "-R 'rusage[mem=1'", "-J a[1-"];
    for (mark, cases) in [("#SBATCH", &slurm[..]), ("#SBATCH", &more), ("#PBS", &pbs), ("#BSUB", &lsf)] {
        for directives in cases {
            let refusal = summary_of(script(mark, &format!(" ; {directives}"))).unwrap_err();
            assert!(refusal.cause.starts_with("line 3 of job.sh: "), "{directives}: {refusal}");
        }
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_and_never_dropped() {
    let slurm = [
        "--reservation=x",
        "--gres=gpu:1,fpga:1",
        "--tres-per-task=gres/fpga=1",
        "-L matlab",
        "--tiem 5",
        "-G a:1,b:1",
    ];
    let pbs = ["-X", "-l select=1:ngpus=1+2:ncpus=4", "-W nosuch=1", "-W stagein=a@b:c", "-W depend=before:1"];
    let lsf = [
        "-XF",
        "-R select[maxmem>9]",
        "-R span[block=2]",
        "-gpu mps=yes",
        "-w 'done(1) || done(2) && done(3)'",
        "-nosuch",
    ];
    for (mark, cases) in [("#SBATCH", &slurm[..]), ("#PBS", &pbs), ("#BSUB", &lsf)] {
        for directives in cases {
            let refusals = spec(&script(mark, directives)).diagnostics.refusals;
            assert!(
                matches!(&refusals[..], [one] if one.starts_with("line 2 of job.sh: ")),
                "{directives}: {refusals:?}"
            );
        }
    }
}

#[test]
fn each_dialect_looks_for_directives_in_its_own_places() {
    let cases = [
        ("set -e\n#SBATCH -t 1\n#SBATCH -c 2\n", "", "line 2 of job.sh and 1 more: #SBATCH is ignored after"),
        ("true\n#PBS -N a\n", "", "line 2 of job.sh: #PBS is ignored after"),
        ("true\n#BSUB -J a\n", "name=a", ""),
        (" #SBATCH -J a\ntrue\n", "", "line 1 of job.sh: #SBATCH is ignored when it is indented"),
        (":\n  #PBS -N a\n#PBS_O_WORKDIR is set\ntrue\n", "name=a", ""),
        ("# BSUB -J a\ntrue\n", "", "line 1 of job.sh: #BSUB is ignored with a space"),
        ("#SBATCH -J a\n# SBATCH -c 2\n##SBATCH -c 2\ntrue\n", "name=a", ""),
        ("#BSUB -J a\nbsub <<-'END'\n#BSUB -J b\nEND\necho $((1<<x))\n#BSUB -W 1\n", "name=a time_limit_s=60", ""),
        ("#PBS -N a\n#SBATCH -J b -t 1\ntrue\n", "name=a time_limit_s=60", "as in Slurm"),
        ("#PBS -N a\n#SBATCH -J b --ignore-pbs\ntrue\n", "name=b", ""),
        ("#BSUB -M 4000\ntrue\n", "mem_mib_per_node=4", "4000 is read as KB"),
        ("#BSUB -M 32000\ntrue\n", "mem_mib_per_node=32", "32000 is read as KB"),
        ("#BSUB -R rusage[mem=20]\ntrue\n", "", "line 1 of job.sh: rusage[mem=20] is left out"),
        ("#BSUB -R rusage[mem=20MB]\ntrue\n", "mem_mib_per_node=20", ""),
    ];
    for (script, expected, warning) in cases {
        let warnings = spec(script).diagnostics.warnings.join("\n");
        assert_eq!(summary_of(script).as_deref(), Ok(expected), "{script}");
        assert!(warnings.starts_with(warning) && warnings.is_empty() == warning.is_empty(), "{script}{warnings}");
    }
}

#[test]
fn conditions_on_nodes_become_features_and_names() {
    let needs = |mark, directives| {
        let needs = spec(&script(mark, directives)).request.class.needs.clone();
        let features: Vec<_> = needs.features.iter().map(|all| all.join("&")).collect();
        [features.join("|"), needs.on.join(","), needs.not_on.join(",")]
    };
    assert_eq!(needs("#SBATCH", "-C 'ib&(A|b)' -x n[1-2],m"), ["ib&a|ib&b", "", "m,n1,n2"]);
    assert_eq!(needs("#PBS", "-l nodes=x:ib:ppn=2:gpus=1:shared,feature=a|b"), ["a&ib|b&ib", "x", ""]);
    assert_eq!(
        needs("#BSUB", "-R \"select[(a || b) && hname!='n4' && mem>9]\" -R ib -m 'x+2 y'"),
        ["a&ib|b&ib", "x,y", "n4"]
    );
}

#[test]
fn a_sites_resource_is_a_feature_where_a_node_has_it_and_otherwise_a_warning() {
    let settled = |mark, directives| {
        let mut spec = spec(&script(mark, directives));
        spec.settle_site_resources(&["HDR", "matlab", "arch=zen", "zen", "4"].map(Into::into));
        assert_eq!(spec.diagnostics.refusals, [""; 0]);
        (spec.request.class.needs.features.concat().join("&"), spec.diagnostics.warnings.join("\n"))
    };
    for (mark, directives, features, warning) in [
        ("#PBS", "-l select=1:interconnect=hdr:arch=zen:matlab=True", "hdr&arch=zen&matlab", ""),
        ("#PBS", "-l net=edr ; -l net=hdr,matlab=2", "hdr&matlab", ""),
        ("#PBS", "-l storage=gdata/a", "", "storage=gdata/a has no effect, as no node has the feature gdata/a"),
        ("#PBS", "-l seats=4", "", "seats=4 has no effect, as no node has the feature seats"),
        ("#PBS", "-l select=1:hdr=false", "", "hdr=false has no effect, as no node has the feature hdr_false"),
        ("#BSUB", "-R 'select[model==Zen && ut<0.5] rusage[matlab=1]'", "zen&matlab", ""),
    ] {
        assert_eq!(settled(mark, directives), (features.into(), warning.into()), "{directives}");
    }
    let many: Vec<_> = (0..65).map(|number| format!("r{number}=1")).collect();
    assert!(summary_of(script("#PBS", &format!("-l {}", many.join(",")))).unwrap_err().cause.contains("at most 64"));
}

#[test]
fn threads_follow_the_first_chunk_in_openpbs_and_are_left_alone_in_torque() {
    for (directives, expected) in [
        ("-N plain", Some(Threads::StatedCores)),
        ("-l select=2:ncpus=8", Some(Threads::Count(8))),
        ("-l select=1:ncpus=2+4:ncpus=8", Some(Threads::Count(2))),
        ("-l select=2:ncpus=8,place=scatter", Some(Threads::StatedCores)),
        ("-l select=1:ncpus=8:ompthreads=3", Some(Threads::Count(3))),
        ("-l nodes=2:ppn=8", None),
        ("-l procs=8", None),
        ("-v OMP_NUM_THREADS=5", None),
    ] {
        assert_eq!(spec(&script("#PBS", directives)).shape.threads, expected, "{directives}");
    }
}

#[test]
fn dependencies_and_signals_keep_their_meaning() {
    let after = |mark, directives| -> Vec<_> {
        spec(&script(mark, directives)).request.after.iter().map(|it| (it.after, it.number.0)).collect()
    };
    let expected = [(After::Ok, 11), (After::Ok, 21), (After::Any, 31)];
    assert_eq!(after("#SBATCH", "-d after:1 -d afterok:11:21,afterany:31"), expected);
    assert_eq!(after("#PBS", "-W depend=afterok:11.peerq:21[].peerq,afteranyarray:31[]"), expected);
    assert_eq!(after("#BSUB", "-w '11 && (done(21) && ended( 31 ))'"), expected);
    assert_eq!(after("#BSUB", "-w 'numdone(11,*) && numdone(21, *) && numended(31 , *)'"), expected);
    let warning = |mark, directives| {
        spec(&script(mark, directives)).request.warning.map(|it| (it.signal, it.before.as_secs(), it.reach))
    };
    assert_eq!(warning("#SBATCH", "--signal=SIGUSR1@90"), Some((10, 90, Reach::Steps)));
    assert_eq!(warning("#SBATCH", "--signal B:15"), Some((15, 60, Reach::First)));
    assert_eq!(warning("#BSUB", "-wt 5 -wa USR2"), Some((12, 300, Reach::All)));
    assert!(!spec(&script("#SBATCH", "--requeue")).request.requeue);
}

#[test]
fn start_times_read_as_each_dialect_writes_them() {
    let now = date(2027, 1, 4).at(9, 30, 0, 0).to_zoned(TimeZone::UTC).unwrap();
    let text = |at: Option<WallTime>| {
        at.map(|at| Timestamp::from_millisecond(at.0 as i64).unwrap().strftime("%y-%m-%d %R").to_string())
    };
    let slurm = [
        ("now+120", "27-01-04 09:32"),
        ("now+1hour", "27-01-04 10:30"),
        ("4:15 PM", "27-01-04 16:15"),
        ("midnight", "27-01-05 00:00"),
        ("tomorrow", "27-01-05 00:00"),
        ("02/20/27", "27-02-20 00:00"),
        ("022027", "27-02-20 00:00"),
        ("2027-03-01T12:34:00", "27-03-01 12:34"),
    ];
    for (written, expected) in slurm {
        assert_eq!(text(slurm::values::parse_time(written, &now).ok()).as_deref(), Some(expected), "{written}");
    }
    let expected = ["27-01-05 08:00", "27-02-03 08:00", "28-02-29 08:00", "29-01-01 08:00"].map(|it| Some(it.into()));
    assert_eq!(
        ["0800", "030800", "02290800.30", "202901010800"].map(|it| text(pbs::qsub::parse_time(it, &now))),
        expected
    );
    assert_eq!(["8:0", "3:8:0", "2:29:8:0", "2029:1:1:8:0"].map(|it| text(lsf::bsub::parse_time(it, &now))), expected);
}
