//! `peerq fetch`

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use peerq_api::{FetchTarget, request};
use peerq_model::{Error, JobNumber, text::counted};
use peerq_supervisor::bundle::{self, Skipped};

use crate::{
    client::Daemon,
    output::{print_error, remark},
    session::Download,
    spec::parse_id,
};

/// A long list of skipped files should not fill the screen.
const MAX_MESSAGES: usize = 20;

#[derive(Args)]
pub struct Fetch {
    /// A job of yours, running or ended
    #[arg(value_parser = parse_id)]
    id: JobNumber,
    /// Files or folders within the job's folder [default: everything that a job submitted with --send has made or changed]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The folder to put them in
    #[arg(long, value_name = "DIR", default_value = ".")]
    into: PathBuf,
    /// Only from this node [default: every node where it ran]
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Replace files here that differ
    #[arg(long)]
    overwrite: bool,
    /// Then remove the folder that --send made, if the job has ended and nothing was skipped
    #[arg(long, conflicts_with = "paths")]
    remove: bool,
}

impl Fetch {
    pub fn run(self) -> Result<ExitCode> {
        let daemon = Daemon::find()?;
        let (id, job) = (self.id, daemon.job(self.id)?);
        if let Some(path) = self.paths.iter().find(|path| bundle::inner_path(path).is_none()) {
            let cause = format!("{} leads out of the job's folder", path.display());
            bail!(Error::invalid(cause).remedy(format!("a path within {}", job.workdir)));
        } else if self.remove && !job.state.is_final() {
            let cause = format!("job {id} is {}, and still needs its folder", job.state);
            bail!(Error::invalid(cause).remedy("without --remove"));
        } else if job.nodes.is_empty() {
            bail!(Error::invalid(format!("job {id} has not run")).remedy(format!("`peerq why {id}`")));
        }
        // Of a lone task's attempts, the last has the results.
        let earlier = if job.array.is_none() && job.node_count == 1 { job.nodes.len() - 1 } else { 0 };
        let nodes = self.node.clone().map_or_else(|| job.nodes[earlier..].to_vec(), |node| vec![node]);
        let failures = nodes.iter().filter_map(|node| self.fetch_from(&daemon, node).err());
        if failures.inspect(print_error).count() > 0 {
            return Ok(ExitCode::FAILURE);
        }
        if self.remove {
            // These are about to be the only copies.
            let synced = fs::File::open(&self.into).and_then(|folder| Ok(nix::unistd::syncfs(folder)?));
            synced.with_context(|| format!("cannot sync {}, so nothing was removed", self.into.display()))?;
        }
        for node in nodes.iter().filter(|_| self.remove) {
            let removed = io::copy(&mut self.open(&daemon, node, FetchTarget::Removal)?, &mut io::sink());
            removed.with_context(|| format!("on {node}"))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn fetch_from(&self, daemon: &Daemon, node: &str) -> Result<()> {
        let paths: Vec<_> = self.paths.iter().map(|path| path.as_os_str().as_bytes().to_vec().into()).collect();
        let mut download =
            self.open(daemon, node, if paths.is_empty() { FetchTarget::Results } else { FetchTarget::Paths(paths) })?;
        fs::create_dir_all(&self.into).with_context(|| format!("cannot make {}", self.into.display()))?;
        let mut skipped = Vec::new();
        let on_skip = |path: &Path, why| skipped.extend((skipped.len() < MAX_MESSAGES).then(|| explain(path, why)));
        let unpacked = bundle::unpack(&mut download, &self.into, self.overwrite, usize::MAX, on_skip)
            .and_then(|unpacked| io::copy(&mut download, &mut io::sink()).map(|_| unpacked))
            .with_context(|| format!("cannot fetch from {node}"))?;
        drop(download);
        skipped.into_iter().for_each(remark);
        let unchanged =
            if unpacked.unchanged > 0 { format!("; {} here already", unpacked.unchanged) } else { String::new() };
        remark(format_args!("fetched {} from {node}{unchanged}", counted(unpacked.files, "file")));
        if unpacked.skipped > 0 {
            bail!(Error::failed(format!("skipped {} from {node}", counted(unpacked.skipped, "file"))));
        }
        Ok(())
    }

    fn open(&self, daemon: &Daemon, node: &str, target: FetchTarget) -> Result<Download> {
        let mut client = daemon.send(&request::Fetch { job: self.id, node: node.into(), target })?;
        client.receive()?;
        Ok(Download::new(client.into_stream()))
    }
}

fn explain(path: &Path, why: Skipped) -> String {
    let why = match why {
        Skipped::Escapes => "leads out of the folder, or through a link",
        Skipped::IsInTheWay => "differs from what is here; use --overwrite, or --into another folder",
        Skipped::IsSpecial => "is not a regular file",
    };
    format!("{} {why}", path.display())
}
