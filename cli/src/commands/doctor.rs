//! `peerq doctor`. With no node to ask, it still checks the driver.

use std::{env, path::Path, process::ExitCode, time::Duration};

use anyhow::Result;
use peerq_api::{Check, Verdict, request};
use peerq_gpu::Sources;
use peerq_model::Error;
use peerq_node::{check_driver, check_fault};

use crate::{
    client::Daemon,
    output::{Format, render, success_if},
};

const DRIVER_LIMIT: Duration = Duration::from_secs(8);

pub fn run(format: Format) -> Result<ExitCode> {
    let mut checks = Daemon::find()?.call(&request::Doctor).unwrap_or_else(|error| without_a_node(error.into()));
    checks.push(containers());
    format.print(&checks[..], render::checks)?;
    Ok(success_if(checks.iter().all(|check| check.verdict != Verdict::Fault)))
}

fn without_a_node(error: Error) -> Vec<Check> {
    let snapshot = peerq_gpu::probe(&Sources::from_env(), DRIVER_LIMIT);
    let faults = snapshot.gpus.iter().filter_map(|gpu| Some(check_fault(&gpu.uuid, &gpu.fault.as_ref()?.to_string())));
    let (cause, remedy) = (error.cause, error.remedy.as_deref().unwrap_or("`peerq up`"));
    let finding = format!("{cause}, so cgroups, port, peers, clocks and user ids were not checked");
    check_driver(&snapshot).into_iter().chain(faults).chain([Check::fault("node", finding, remedy)]).collect()
}

fn containers() -> Check {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_installed = |name: &str| env::split_paths(&path).any(|dir| dir.join(name).exists());
    if !is_installed("docker") && !Path::new("/var/run/docker.sock").exists() {
        return Check::ok("containers", "Docker is not installed, so no container can start outside a job's cgroup");
    }
    Check::warning(
        "containers",
        "Docker's daemon starts containers outside the job's cgroup; Apptainer and rootless runtimes stay inside",
        "docker run --cgroup-parent \"$PEERQ_CGROUP\" --gpus \"\\\"device=$PEERQ_GPU_UUIDS\\\"\" ... (needs Docker's cgroupfs driver)",
    )
}
