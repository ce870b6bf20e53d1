//! MPI libraries and PyTorch's launchers, unmodified, across three nodes.

use std::{fs, path::Path, process::Command, thread};

use nix::sched::{CloneFlags, unshare};

use super::REPOSITORY;
use crate::support::{Cluster, Outcome, has_root, skip};

/// The nodes talk over loopback, which the libraries leave out unless they are told. Over TCP, MPICH 4.0 often
/// hangs as it finalises, under its own `mpirun` too.
const LOOPBACK: &str = "export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader,tcp OMPI_MCA_btl_tcp_if_include=lo \
    OMPI_MCA_oob_tcp_if_include=lo PRTE_MCA_prte_if_include=near OMPI_ALLOW_RUN_AS_ROOT=1 \
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 UCX_TLS=sm,self";

/// Three nodes that have their own host names, which resolve. These launchers listen on every address and look names
/// up, so the calling thread first moves, for good, to a network of its own.
fn named_hosts() -> Cluster {
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    // With only 127.0.0.1, the resolver takes the machine to have no IPv4 at all.
    Outcome::of(Command::new("sh").args(["-c", "ip link set lo up && ip address add 127.1.1.1/8 dev lo"])).ok();
    // The daemons of Open MPI 5 never use loopback. Both ends of this link are here.
    let link = "ip link add near up type veth peer far && ip link set far up && ip address add 10.0.0.1/24 dev near";
    Outcome::of(Command::new("sh").args(["-c", link])).ok();
    let mut cluster = Cluster::empty();
    let hosts = cluster.write("hosts", "127.0.0.1 localhost\n127.0.0.11 n1\n127.0.0.12 n2\n127.0.0.13 n3\n");
    for name in ["n1", "n2", "n3"] {
        let mut node =
            cluster.prepare(name, &[]).with_mounts(&format!("mount --bind {hosts} /etc/hosts && hostname {name}"));
        node.wrapper.insert(1, "--uts".into());
        cluster.admit(node);
    }
    cluster
}

fn on_named_hosts(check: impl FnOnce(&Cluster) + Send) {
    if has_root() {
        thread::scope(|scope| _ = scope.spawn(|| check(&named_hosts())));
    }
}

/// `places` has, for each rank, the place of its node among the job's.
fn check_sum<const N: usize>(cluster: &Cluster, submit: &str, script: &str, places: [usize; N]) {
    println!("{submit}: {script}");
    cluster.write("job", script);
    drop(fs::remove_file(cluster.work.join("out")));
    let job = cluster[0].finished(&cluster[0].queue(&format!("{LOOPBACK}; {submit} -o out -e err job")));
    assert_eq!(job["state"], "completed", "{script}: {}", cluster.read("err"));
    let (node, sum) = (|place: usize| job["nodes"][place].as_str().unwrap(), N * (N - 1) / 2);
    let mut expected = Vec::from_iter((0..N).map(|rank| format!("rank {rank} on {} has {sum}", node(places[rank]))));
    let mut lines = Vec::from_iter(cluster.read("out").lines().map(String::from));
    [&mut lines, &mut expected].into_iter().for_each(|lines| lines.sort());
    assert_eq!(lines, expected, "{script}: {}", cluster.read("err"));
}

/// `prefix` is shell that goes before each script's command.
fn check_family(library: &str, mpirun: &str, prefix: &str) {
    if Command::new(mpirun).arg("--version").output().is_err() {
        return skip(mpirun);
    }
    let sum = format!("python3 {REPOSITORY}/tests/clients/mpi_sum.py {library}");
    let mpirun = format!("{mpirun} --bind-to none");
    on_named_hosts(|cluster| {
        let script = |launcher: &str| format!("{prefix}\n{launcher} {sum}\n");
        check_sum(cluster, "sbatch -N3 -n5", &script("srun"), [0, 0, 1, 1, 2]);
        check_sum(cluster, "sbatch -N2 -n4", &script("OMPI_MCA_pmix_base_collect_data=0 srun -m cyclic"), [0, 1, 0, 1]);
        check_sum(cluster, "sbatch -N2 -n4 -x n1", &script(&mpirun), [0, 0, 1, 1]);
        let submit = format!("{} submit --nodes 2 --cpus 2", crate::support::BINARY);
        check_sum(cluster, &submit, &script(&format!("{} step --ranks 3 --", crate::support::BINARY)), [0, 0, 1]);
        check_sum(cluster, &submit, &script(&mpirun), [0, 0, 1, 1]);

        // The others would wait for ever.
        for (ending, code) in [("abort", 7), ("exit", 9)] {
            cluster.write("job", format!("{prefix}\nsrun {sum} {ending}\n"));
            let job = cluster[0].finished(&cluster[0].queue(&format!("{LOOPBACK}; sbatch -N2 -n3 -o out job")));
            assert_eq!(job["exit_code"], code, "{}", cluster.read("out"));
        }
    });
}

#[test]
fn mpich_adds_up_ranks_under_every_launcher() {
    check_family("libmpich.so.12", "mpirun.mpich", "");
}

#[test]
fn open_mpi_4_adds_up_ranks_under_every_launcher() {
    check_family("libmpi.so.40", "mpirun.openmpi", "");
}

#[test]
#[ignore = "it needs Open MPI 5; run .ci/torchrun"]
fn open_mpi_5_adds_up_ranks_under_every_launcher() {
    let folder = Path::new(REPOSITORY).join("target/torch").canonicalize().unwrap().display().to_string();
    let prefix =
        format!("export PATH=$PATH:{folder}/bin PEERQ_PMIX_LIBRARY={folder}/lib/libpmix.so.2 OMPI_MCA_btl=self,sm,tcp");
    check_family(&format!("{folder}/lib/libmpi.so.40"), &format!("{folder}/bin/mpirun"), &prefix);
}

#[test]
fn a_step_says_when_open_mpi_would_miss_pmix() {
    let cluster = Cluster::of(1);
    let srun = |options: &str| cluster[0].shell(&format!("PEERQ_PMIX_LIBRARY=/none srun -n2 {options} true"));
    srun("--mpi=pmix").refused("install libpmix");
    cluster.write("ompi_info", "");
    let warned = cluster[0].shell("chmod +x ompi_info; PATH=$PWD:$PATH PEERQ_PMIX_LIBRARY=/none srun -n2 true");
    assert!(warned.err.contains("separate copies") && warned.code == Some(0), "{warned:?}");
    assert_eq!(srun("--mpi=none").err, "");
}

#[test]
#[ignore = "it needs PyTorch; run .ci/torchrun"]
fn torchrun_adds_up_ranks_across_two_nodes() {
    let script = format!(
        "#SBATCH --nodes=2 --ntasks=2 --cpus-per-task=2 --mem=3G
         head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
         address=$(srun --nodes=1 --ntasks=1 -w $head hostname --ip-address)
         export GLOO_SOCKET_IFNAME=lo
         srun bash -c \"{REPOSITORY}/target/torch/bin/torchrun --nnodes $SLURM_NNODES --nproc-per-node 2 \
             --node-rank \\$SLURM_NODEID --master-addr $address {REPOSITORY}/tests/clients/torch_sum.py\"\n"
    );
    on_named_hosts(|cluster| check_sum(cluster, "sbatch -x n1", &script, [0, 0, 1, 1]));
}

#[test]
#[ignore = "it needs DeepSpeed; run .ci/torchrun"]
fn deepspeed_discovers_one_world() {
    let python = format!("{REPOSITORY}/target/torch/bin/python");
    let script = format!(
        "export OMPI_MCA_btl=self,sm,tcp\nsrun {python} {REPOSITORY}/tests/clients/deepspeed_world.py | grep ^rank\n"
    );
    on_named_hosts(|cluster| check_sum(cluster, "sbatch -N2 -n4 --mem=3G", &script, [0, 0, 1, 1]));
}

#[test]
#[ignore = "it needs Lightning; run .ci/torchrun"]
fn lightning_runs_two_arrays_side_by_side() {
    on_named_hosts(|cluster| {
        let python = format!("{REPOSITORY}/target/torch/bin/python");
        cluster
            .write("job", format!("GLOO_SOCKET_IFNAME=lo srun {python} {REPOSITORY}/tests/clients/lightning_fit.py\n"));
        let line = "sbatch -w n1 -a 0 --ntasks-per-node=2 --mem=2G -o %A.out job";
        for id in [cluster[0].queue(line), cluster[0].queue(line)] {
            assert_eq!(cluster[0].finished(&id)["state"], "completed", "{}", cluster.read(&format!("{id}.out")));
        }
    });
}
