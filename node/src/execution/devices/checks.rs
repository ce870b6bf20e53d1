//! What `peerq doctor` says of the GPU driver, with a node or without one.

use std::collections::BTreeMap;

use peerq_api::Check;
use peerq_gpu::{Driver, Snapshot};
use peerq_model::text::listed;

pub fn check_driver(snapshot: &Snapshot) -> Vec<Check> {
    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    snapshot.gpus.iter().for_each(|gpu| *counts.entry(&gpu.kind).or_default() += 1);
    let found = if counts.is_empty() {
        "no GPU".into()
    } else {
        listed(counts.iter().map(|(kind, count)| format!("{count} x {kind}")))
    };
    let driver = match &snapshot.driver {
        Driver::Loaded { version } => Check::ok("driver", format!("NVIDIA driver {version}; found {found}")),
        Driver::Absent { nvidia_hardware: false } => {
            Check::ok("driver", format!("no NVIDIA driver or hardware; found {found}"))
        }
        Driver::Absent { nvidia_hardware: true } => Check::fault(
            "driver",
            "there is an NVIDIA GPU, and no driver is loaded",
            "install NVIDIA's driver until `nvidia-smi` works; the node then finds the GPU with no restart",
        ),
        Driver::Failing { cause, remedy } => Check::fault("driver", cause, remedy),
    };
    let problems = snapshot.problems.iter().map(|it| Check::warning("driver", it, "compare with `nvidia-smi`"));
    [driver].into_iter().chain(problems).collect()
}

/// The driver resets no GPU while the daemon has NVML open.
pub fn check_fault(uuid: &str, cause: &str) -> Check {
    let remedy = format!("`peerq down` (jobs go on), reset or replace it, `peerq up`, `peerq undrain --gpu {uuid}`");
    Check::fault("gpus", format!("{uuid} is out of service: {cause}"), remedy)
}
