//! `peerq completions` and `peerq man`, which both come from the help.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::Result;
use clap::Command;
use clap_complete::Shell;
use peerq_model::Error;

pub fn completions(mut parser: Command, shell: Shell) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut parser, "peerq", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(parser: Command, dir: &Path) -> Result<ExitCode> {
    let written = fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(parser, dir));
    let failed = |error| Error::failed(format!("cannot write man pages in {}: {error}", dir.display()));
    written.map_err(|error| failed(error).remedy("a folder that you may write"))?;
    Ok(ExitCode::SUCCESS)
}
