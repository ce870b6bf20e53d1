//! `peerq doctor`. With no node to ask, it still checks the driver.

use std::{env, path::Path, process::ExitCode, time::Duration};

use anyhow::Result;
use peerq_api::{Check, Reply, Request, Verdict};
use peerq_gpu::Sources;
use peerq_node::{check_driver, check_fault};

use crate::{
    console::Format,
    home::{Daemon, unexpected},
    render,
};

const DRIVER_LIMIT: Duration = Duration::from_secs(8);

pub fn run(format: Format) -> Result<ExitCode> {
    let mut checks = match Daemon::find()?.ask(&Request::Doctor) {
        Ok(Reply::Checks(checks)) => checks,
        Ok(_) => return unexpected(),
        Err(error) => without_a_node(&error.to_string()),
    };
    checks.push(containers());
    format.print(&checks[..], render::checks)?;
    Ok(if checks.iter().any(|check| check.verdict == Verdict::Fault) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn without_a_node(error: &str) -> Vec<Check> {
    let snapshot = peerq_gpu::probe(&Sources::from_env(), DRIVER_LIMIT);
    let faults = snapshot.gpus.iter().filter_map(|gpu| Some(check_fault(&gpu.uuid, &gpu.fault.as_ref()?.to_string())));
    let (cause, remedy) = error.split_once("\ntry: ").unwrap_or((error, "`peerq up`"));
    let finding = format!("{cause}, so cgroups, port, peers, clocks and user ids go unchecked");
    check_driver(&snapshot).into_iter().chain(faults).chain([Check::fault("node", finding, remedy)]).collect()
}

fn containers() -> Check {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_installed = |name: &str| env::split_paths(&path).any(|dir| dir.join(name).exists());
    if !is_installed("docker") && !Path::new("/var/run/docker.sock").exists() {
        return Check::ok("containers", "no Docker here, whose containers would start outside a job's fence");
    }
    Check::warning(
        "containers",
        "Docker's daemon starts containers outside the job's fence; Apptainer and rootless runtimes stay inside",
        "docker run --cgroup-parent \"$PEERQ_CGROUP\" --gpus \"\\\"device=$PEERQ_GPU_UUIDS\\\"\" ... (needs Docker's cgroupfs driver)",
    )
}
