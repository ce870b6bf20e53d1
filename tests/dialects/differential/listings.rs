//! `sinfo`, `squeue` and `scontrol`.

use super::Twins;

fn busy() -> Option<Twins> {
    let twins = Twins::start()?;
    let submit = |options: &str| twins.submit(&format!("sbatch {options} --wrap 'exec sleep 600'"));
    submit("-J train --gres=gpu:7g.40gb:2 -c 2 --mem=16G -t 1-00:00:00 --comment=first");
    submit("-J finetune --gres=gpu:3g.20gb:1 -c 1 --mem=8G -t 4:00:00 -o out.%j -e err.%j");
    submit("-J evaluation -p short -w gpu-node-02 -n 3 --mem-per-cpu=1500");
    twins.reach("squeue -h -t R -o %i -S i", "11\n21\n31\n");
    submit("-J big --gres=gpu:7g.40gb:2 -c 1 --mem=32G -t 2-00:00:00");
    submit("-J after -d afterok:11 --mem=1000");
    submit("-J held -H -N 2 --mem=1536 -x gpu-node-01");
    twins.reach("squeue -h -t PD -o %r -S i", "Resources\nDependency\nJobHeldUser\n");
    twins.reach("sinfo -hN -p gpu -o %t", "idle\nalloc\nmix\n");
    Some(twins)
}

#[test]
fn sinfo_agrees_with_slurms() {
    let Some(twins) = busy() else { return };
    let compare = || {
        for options in [
            "",
            r#"-Ne -p gpu --format "%.15N %.4c %.7m %G""#,
            "-N -O nodelist,partition:15,Gres:30,GresUsed:50 -p gpu",
            "--Node --Format=NodeHost,Gres,GresUsed",
            // The last column is this machine's free memory in Slurm.
            "-N -O nodelist,partition,cpusstate,memory,allocmem,freemem -p gpu | sed -E '2,$s/[0-9]+ *$/FREE/'",
            // The order of a node's partitions varies in Slurm.
            "-N | sort",
            "-s",
            "-l",
            // Slurm has no scratch space configured, and Peerq does not say who drained a node when.
            "-Nl | sed -E '3,$s/^(.{61}).{9}/\\1/' | sort",
            "-R | sed -E '2,$s/^(.{20}).{30}/\\1/'",
            "-h -o %P",
            "-p short -o '%R|%a|%l|%L|%D|%A|%F|%C|%c|%m|%N'",
            "-t alloc",
            // Without both partition and state among the columns, Slurm's order varies.
            "-e -o '%P %c %m %N' | sort",
            "-o '%20N %10c %10m %25f %10G' | sort",
            "-o '%n %T %E' | sort",
            "-t idle,mix -n gpu-node-[01,03]",
            "-p nowhere",
            "-N -p gpu -S -c,-N -o '%N %c %z %X %Y %Z'",
            "-S -P,+m -e -o '%P %m %N'",
            "-N -p gpu -O NodeList,StateComplete,Weight,MaxCPUsPerNode,Comment",
            "-T",
        ] {
            twins.agree(&format!("sinfo {options}"));
        }
    };
    compare();
    twins.agree("scontrol update NodeName=gpu-node-[01,03] State=DRAIN Reason='new fan'");
    twins.reach("sinfo -hN -p gpu -o %T", "drained\nallocated\ndraining\n");
    compare();
}

#[test]
fn squeue_agrees_with_slurms() {
    let Some(twins) = busy() else { return };
    for options in [
        "",
        "-p gpu -O JobID:10,UserName:10,State:10,TimeUsed:10,TimeLimit:15,NumNodes:6,NumCPUs:5,MinMemory:15,\
         tres-per-node,NodeList:15,Reason",
        "-l",
        "--me -t running",
        "-u nobody",
        "-h -o '%i %t' -t all -u root",
        "--noheader --format='%i|%T' --job 21,41",
        "-n train,big -o '%.10i %9P %j|%a|%q|%k|%b|%C|%c|%m|%d|%l|%V|%Z|%U|%y|%F|%K'",
        "-o '%i %E %n %x %B %r'",
        "-t R -o '%i %S %e'",
        "-w gpu-node-02 -S -i",
        "-S t,-C,i -o '%i %t %C'",
        "-O JobID:.6,Name:12,StateCompact:4,NumTasks:6,cpus-per-task:4,ReasonList",
        "-o '%i %g %G %f %h %v %w %z %H %I %J %O %W %X'",
        "-O JobID,BatchFlag,Requeue,RestartCnt,NTPerNode,MaxNodes,Exclusive,tres-per-task,tres-per-job,StdIn",
        "--start -j 51,61 -S i",
        "--only-job-state -j 11",
        "-R none",
        "-j 991",
        "-t nonsense",
    ] {
        twins.agree(&format!("squeue {options}"));
    }
    twins.agree("scancel 41");
    twins.submit("sbatch -J sweep --gres=gpu:1g.5gb:1 -c 1 --array=0-7%2 --mem=2G -t 10 --wrap 'exec sleep 600'");
    twins.reach("squeue -h -n sweep -o %r", "JobArrayTaskLimit\nNone\nNone\n");
    for options in ["-n sweep", "-r -n sweep", "-j 71_1", "-n sweep -o '%i %F %K'", "-j 71_5 -o '%i %t'"] {
        twins.agree(&format!("squeue {options}"));
    }
    twins.agree("squeue -n sweep -O JobID:10,State:10,Reason | sed -E 's/^(7[2-9]  |8.  |71_.) /TASK /'");
    twins.agree("scancel '71_[3-4]' && scontrol suspend 21 && scontrol update JobId=11 TimeLimit=2-12");
    twins.reach("squeue -h -j 11,21,71 -t PD,S -o %i", "71_[2,5-7%2]\n21\n");
    twins.reach("squeue -h -j 11,41 -t all -o '%t %l' -S i", "R 2-12:00:00\nCA 2-00:00:00\n");
    twins.agree("squeue -n train,finetune,big -t all");
}

#[test]
fn scontrol_agrees_with_slurms() {
    let Some(twins) = busy() else { return };
    let left_out = |_: &str| true;
    // Slurm counts GPUs there only with a database. It shows the nodes of a waiting job as a range.
    let plain = "sed -E 's#,(billing|gres/gpu)=[0-9]+##g; s/NumNodes=2-2/NumNodes=2/'";
    for id in [11, 21, 31, 41, 51, 61] {
        let mut unlike = vec!["Priority", "AllocNode:Sid"];
        // Only 21 has a file for its errors. Without backfill, Slurm does not foresee the start of 41.
        unlike.extend((id != 21).then_some("StdErr"));
        unlike.extend(["StartTime", "EndTime", "SchedNodeList"].into_iter().filter(|_| id == 41));
        twins.agree_by_key(&format!("scontrol show job {id} | {plain}"), left_out, &unlike);
    }
    for node in ["gpu-node-01", "gpu-node-02", "gpu-node-03"] {
        twins.agree_by_key(
            &format!("scontrol -o show node {node} | {plain}"),
            left_out,
            &["CPULoad", "FreeMem", "NodeAddr", "TmpDisk"],
        );
    }
    for partition in ["gpu", "short"] {
        twins.agree_by_key(&format!("scontrol show partition {partition} | {plain}"), left_out, &[]);
    }
    let alike = "job_id array_job_id array_task_id name user_name user_id group_name partition comment job_state \
        state_reason exit_code dependency nice requeue batch_flag nodes required_nodes excluded_nodes node_count cpus \
        tasks memory_per_cpu memory_per_node tres_per_node time_limit stdout_expanded current_working_directory";
    // Slurm escapes slashes.
    let json = |line: &str| format!("{line} --json | sed 's#\\\\/#/#g'");
    for line in ["squeue -j 11", "squeue -j 51", "scontrol show job 21", "scontrol show job 31"] {
        twins.agree_in_json(&json(line), "jobs", alike);
    }
    twins.agree_in_json("squeue -j 11 --json", "jobs", "gres_detail job_resources.cpus job_resources.nodes.list");
    let alike = "name hostname state partitions cpus alloc_cpus real_memory alloc_memory gres gres_used sockets cores";
    twins.agree_in_json("scontrol show node gpu-node-02 --json", "nodes", alike);
    let alike = "name partition.state nodes.configured nodes.total cpus.total defaults.time maximums.time";
    twins.agree_in_json("scontrol show partition --json", "partitions", alike);
    let alike = "partition.name node nodes.nodes nodes.total cpus.allocated cpus.idle cpus.total memory.maximum gres";
    twins.agree_in_json("sinfo -p gpu -n gpu-node-03 --json", "sinfo", alike);
    for words in [
        "-d show job 11 | grep -oE '(JOB_| )GRES=.*'",
        "show reservation",
        "show hostnames 'gpu-node-[01-03]'",
        "show hostname 'a,n[8-11,15],m[098-101],r[1-2]n[01-02],b'",
        "show hostlist n1,n2,n3,n5,m09,m10,x",
        "show hostlist n3,n1,n2",
        "show hostlistsorted n10,n3,n1,n2",
        "show job 991 >/dev/null",
        "show node nowhere >/dev/null",
        "show partition nowhere >/dev/null",
        "show config | grep -E '^(ClusterName|SLURM_VERSION)' | cut -d . -f 1-2",
        "hold 991",
        "ping",
        "nonsense",
    ] {
        twins.agree(&format!("scontrol {words}"));
    }
}
