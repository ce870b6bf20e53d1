//! `peerq completions` and `peerq man`, which both come from the help.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap_complete::Shell;

pub fn completions(shell: Shell) -> Result<ExitCode> {
    // The generator panics if a write fails.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::command(), "peerq", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(dir: &Path) -> Result<ExitCode> {
    let written = fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(crate::command(), dir));
    written
        .with_context(|| format!("cannot write man pages in {}; name a folder that you may write", dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
