//! Cores, memory, nodes and GPUs together, which Slurm calls trackable resources.

use itertools::Itertools;

use super::format::size;

/// Over all the nodes of a job, step or partition.
#[derive(Clone, Copy)]
pub struct Tres {
    pub cpus: u64,
    pub mem_mib: Option<u64>,
    pub nodes: u64,
    pub gpus: u64,
}

impl Tres {
    /// In the order of `squeue` and `scontrol`.
    pub fn text(self) -> String {
        self.parts().into_iter().flatten().join(",")
    }

    /// In the order of `sacct`.
    pub fn sorted_text(self) -> String {
        self.parts().into_iter().flatten().sorted().join(",")
    }

    fn parts(self) -> [Option<String>; 4] {
        [
            Some(format!("cpu={}", self.cpus)),
            self.mem_mib.map(|mib| format!("mem={}", size(mib))),
            Some(format!("node={}", self.nodes)),
            (self.gpus > 0).then(|| format!("gres/gpu={}", self.gpus)),
        ]
    }
}
