//! `peerq links`

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use peerq_model::Error;

use crate::{compat, output::remark};

#[derive(Args)]
pub struct Links {
    /// The folder, which is created if it does not exist
    dir: PathBuf,
}

impl Links {
    pub fn run(self) -> Result<ExitCode> {
        let (binary, dir) = (env::current_exe().context("cannot find this binary")?, self.dir.display());
        let links: Vec<PathBuf> = compat::COMMANDS.iter().map(|command| self.dir.join(command.name)).collect();
        // The folder may hold a real Slurm, which must stay whole.
        if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link, &binary)) {
            let cause = format!("{} already exists, and is not a link to peerq", taken.display());
            bail!(Error::invalid(cause).remedy("an empty folder, first on PATH"));
        }
        let cannot_write =
            |error| Error::failed(format!("cannot make links in {dir}: {error}")).remedy("a folder that you may write");
        fs::create_dir_all(&self.dir).map_err(cannot_write)?;
        for link in links.iter().filter(|link| !fs::read_link(link).is_ok_and(|target| target == binary)) {
            drop(fs::remove_file(link));
            symlink(&binary, link).map_err(cannot_write)?;
        }
        let whole = self.dir.canonicalize()?;
        let search = env::var_os("PATH").unwrap_or_default();
        if !env::split_paths(&search).any(|folder| folder.canonicalize().is_ok_and(|folder| folder == whole)) {
            let remedy = format!("export PATH=\"{}:$PATH\"", whole.display());
            remark(Error::not_found(format!("{dir} is not on PATH")).remedy(remedy));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A link to another copy of peerq counts, so that the links can follow a binary that has moved.
fn is_ours(link: &Path, binary: &Path) -> bool {
    fs::read_link(link).is_ok_and(|target| target == binary || target.ends_with("peerq"))
}
