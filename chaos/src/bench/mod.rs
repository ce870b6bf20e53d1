//! Benchmarks of real nodes on this machine: three of four slots, with syncs, replication and fencing on.

mod backlog;
pub(crate) mod cluster;
pub mod growth;
pub mod interactive;
pub mod nodes;
pub mod overload;
pub(crate) mod plot;
pub(crate) mod processes;
pub mod records;
mod rivals;
mod samples;
pub mod scripts;
pub mod side_by_side;
mod sockets;

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};

const NODES: usize = 3;
const SLOTS: usize = 4;
/// About as many as a login shell has. Every scheduler stores and ships them.
const VARIABLES: usize = 40;

pub(crate) fn build_release() -> Result<PathBuf> {
    let root = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..");
    let built =
        Command::new(env!("CARGO")).args(["build", "--release", "--package", "peerq"]).current_dir(&root).status()?;
    ensure!(built.success(), "the release build failed");
    Ok(root.join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into())).join("release/peerq"))
}

/// A command whose environment is the same wherever the benchmark is run from.
fn plain_command(program: impl AsRef<std::ffi::OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stdin(Stdio::null());
    command.envs((0..VARIABLES).map(|number| (format!("VARIABLE_{number}"), "value ".repeat(8))));
    command
}

/// What a command that must succeed prints.
fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let words: Vec<_> = command.get_args().map(|word| word.to_string_lossy()).collect();
    let (program, complaint) = (command.get_program().display(), String::from_utf8_lossy(&output.stderr));
    ensure!(output.status.success(), "{program} {}: {complaint}", words.join(" "));
    Ok(String::from_utf8(output.stdout)?)
}
