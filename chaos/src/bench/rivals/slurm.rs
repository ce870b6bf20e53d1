use std::process::Command;

use anyhow::Result;

use super::Scheduler;
use crate::{
    bench::{NODES, SLOTS, output_of, plain_command, processes::family},
    slurm::{Node, Slurm},
};

/// The fastest that we know of. With an epilog, it refills a slot at once instead of at its next tick.
const SETTINGS: &str = "\
SchedulerType=sched/builtin
SchedulerParameters=partition_job_depth=500,sched_max_job_start=200,batch_sched_delay=0,sched_min_interval=0
Epilog=/bin/true
MinJobAge=5
SlurmctldPort=6810-6817
SlurmctldDebug=error
SlurmdDebug=error
DefMemPerCPU=100
MaxArraySize=1000001
MaxJobCount=1100000
PartitionName=main Nodes=ALL Default=YES";

pub fn start_slurm() -> Result<Slurm> {
    let names: Vec<String> = (0..NODES).map(|node| format!("n{node}")).collect();
    let nodes: Vec<_> = names.iter().map(|name| Node { name, cpus: SLOTS as u32, mem_mib: 4096, gpus: &[] }).collect();
    Slurm::start(&nodes, SETTINGS)
}

impl Scheduler for Slurm {
    fn enter(&self) -> Result<()> {
        self.take_in_thread()
    }

    /// `srun` starts a job far sooner than `sbatch` does.
    fn print_time(&self, _: usize) -> Result<String> {
        output_of(client(self, "srun").args(["date", "+%s%N"]))
    }

    fn run_array(&self, tasks: usize) -> Result<()> {
        let array = format!("--array=1-{tasks}");
        output_of(client(self, "sbatch").args([&array, "-o", "/dev/null", "--wrap", "exec /bin/true"]))?;
        // `sbatch --wait` looks only every few seconds, and then ever less often.
        while !output_of(client(self, "squeue").arg("--noheader"))?.is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
        let states = output_of(client(self, "squeue").args(["--noheader", "--states=all", "--format=%T"]))?;
        anyhow::ensure!(states.lines().all(|state| state == "COMPLETED"), "some of Slurm's tasks failed");
        Ok(())
    }

    fn submit_sleeper(&self, cores: usize, name: &str) -> Result<()> {
        let options = ["-c", &cores.to_string(), "-J", name, "-t", "600", "-o", "/dev/null"];
        output_of(client(self, "sbatch").args(options).args(["--wrap", "exec sleep 36000"])).map(drop)
    }

    fn srun(&self) -> Option<Command> {
        Some(client(self, "srun"))
    }

    fn list(&self) -> Result<(String, &'static str)> {
        Ok((output_of(&mut client(self, "squeue"))?, " PD "))
    }

    fn processes(&self) -> Vec<u32> {
        family(self.pid(), &["slurm", "munged"])
    }
}

fn client(slurm: &Slurm, name: &str) -> Command {
    let mut command = plain_command(format!("/usr/bin/{name}"));
    command.env("SLURM_CONF", slurm.conf()).current_dir("/tmp");
    command
}
