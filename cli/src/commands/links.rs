//! `peerq links`

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Args;

use crate::{console::remark, dialects::COMMANDS};

#[derive(Args)]
pub struct Links {
    /// It is made if it is not there
    dir: PathBuf,
}

impl Links {
    pub fn run(self) -> Result<ExitCode> {
        let (binary, dir) = (env::current_exe().context("cannot find this binary")?, self.dir.display());
        let links: Vec<PathBuf> = COMMANDS.iter().map(|command| self.dir.join(command.name)).collect();
        // The folder may hold a real Slurm, which must stay whole.
        if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link, &binary)) {
            bail!("{} is there already, and is no link to peerq\ntry: an empty folder, first on PATH", taken.display());
        }
        let cannot_write = || format!("cannot make links in {dir}; name a folder that you may write");
        fs::create_dir_all(&self.dir).with_context(cannot_write)?;
        for link in links.iter().filter(|link| !fs::read_link(link).is_ok_and(|target| target == binary)) {
            drop(fs::remove_file(link));
            symlink(&binary, link).with_context(cannot_write)?;
        }
        let whole = self.dir.canonicalize()?;
        let search = env::var_os("PATH").unwrap_or_default();
        if !env::split_paths(&search).any(|folder| folder.canonicalize().is_ok_and(|folder| folder == whole)) {
            remark(format_args!("{dir} is not on PATH\ntry: export PATH=\"{}:$PATH\"", whole.display()));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A link to another copy of peerq counts, so that the links can follow a binary that has moved.
fn is_ours(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target == binary || target.ends_with("peerq"))
}
