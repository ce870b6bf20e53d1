//! What this binary writes for a shell: `peerq completions` and `peerq man`, from the help, and `peerq links`.

use std::{
    env, fs,
    io::{self, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Command;
use clap_complete::Shell;
use peerq_model::Error;

use crate::{compat, output::remark};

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

pub fn links(folder: &Path) -> Result<ExitCode> {
    let (binary, dir) = (env::current_exe().context("cannot find this binary")?, folder.display());
    let links: Vec<PathBuf> = compat::COMMANDS.iter().map(|command| folder.join(command.name)).collect();
    // The folder may hold a real Slurm, which must stay whole.
    if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link, &binary)) {
        let cause = format!("{} already exists, and is not a link to peerq", taken.display());
        bail!(Error::invalid(cause).remedy("an empty folder, first on PATH"));
    }
    let cannot_write =
        |error| Error::failed(format!("cannot make links in {dir}: {error}")).remedy("a folder that you may write");
    fs::create_dir_all(folder).map_err(cannot_write)?;
    for link in links.iter().filter(|link| !fs::read_link(link).is_ok_and(|target| target == binary)) {
        drop(fs::remove_file(link));
        symlink(&binary, link).map_err(cannot_write)?;
    }
    let whole = folder.canonicalize()?;
    let search = env::var_os("PATH").unwrap_or_default();
    if !env::split_paths(&search).any(|entry| entry.canonicalize().is_ok_and(|entry| entry == whole)) {
        let remedy = format!("export PATH=\"{}:$PATH\"", whole.display());
        remark(Error::not_found(format!("{dir} is not on PATH")).remedy(remedy));
    }
    Ok(ExitCode::SUCCESS)
}

/// A link to another copy of peerq counts, so that the links can follow a binary that has moved.
fn is_ours(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target == binary || target.ends_with("peerq"))
}
