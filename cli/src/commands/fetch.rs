//! `peerq fetch`

use std::{
    fs, io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use peerq_api::{Fetching, Reply, Request};
use peerq_placement::{model::JobNumber, policy::counted};
use peerq_supervisor::bundle::{self, Skipped};

use crate::{
    console::remark,
    download::Download,
    home::{Daemon, unexpected},
    ids::parse_id,
};

/// A job of nothing but clashes should not fill the screen.
const MAX_TOLD: usize = 20;

#[derive(Args)]
pub struct Fetch {
    /// A job of yours, running or ended
    #[arg(value_parser = parse_id)]
    id: JobNumber,
    /// Files or folders within the job's folder [default: all that a job of --send has made or changed]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Put them here
    #[arg(long, value_name = "DIR", default_value = ".")]
    into: PathBuf,
    /// Only from this node [default: each where it ran]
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
        let Reply::Job(job) = daemon.ask(&Request::Show(self.id))? else { return unexpected() };
        if let Some(path) = self.paths.iter().find(|path| bundle::inner_path(path).is_none()) {
            bail!("{} leads out of the job's folder\ntry: a path within {}", path.display(), job.workdir);
        } else if self.remove && !job.state.is_final() {
            bail!("job {} is {}, and still needs its folder\ntry: without --remove", self.id, job.state);
        } else if job.nodes.is_empty() {
            bail!("job {0} has not run\ntry: `peerq why {0}`", self.id);
        }
        // Of a lone task's attempts, the last has the results.
        let earlier = if job.array.is_none() && job.node_count == 1 { job.nodes.len() - 1 } else { 0 };
        let nodes = self.node.clone().map_or_else(|| job.nodes[earlier..].to_vec(), |node| vec![node]);
        let failures = nodes.iter().filter_map(|node| self.fetch_from(&daemon, node).err());
        if failures.inspect(|error| remark(format_args!("{error:#}"))).count() > 0 {
            return Ok(ExitCode::FAILURE);
        }
        if self.remove {
            // These are about to be the only copies.
            let synced = fs::File::open(&self.into).and_then(|folder| Ok(nix::unistd::syncfs(folder)?));
            synced.with_context(|| format!("cannot sync {}, so nothing was removed", self.into.display()))?;
        }
        for node in nodes.iter().filter(|_| self.remove) {
            let removed = io::copy(&mut self.open(&daemon, node, Fetching::Removal)?, &mut io::sink());
            removed.with_context(|| format!("on {node}"))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    fn fetch_from(&self, daemon: &Daemon, node: &str) -> Result<()> {
        let paths: Vec<_> = self.paths.iter().map(|path| path.as_os_str().as_bytes().to_vec().into()).collect();
        let mut download =
            self.open(daemon, node, if paths.is_empty() { Fetching::Results } else { Fetching::Paths(paths) })?;
        fs::create_dir_all(&self.into).with_context(|| format!("cannot make {}", self.into.display()))?;
        let mut skipped = Vec::new();
        let on_skip = |path: &Path, why| skipped.extend((skipped.len() < MAX_TOLD).then(|| explain(path, why)));
        let unpacked = bundle::unpack(&mut download, &self.into, self.overwrite, on_skip)
            .and_then(|unpacked| io::copy(&mut download, &mut io::sink()).map(|_| unpacked))
            .with_context(|| format!("cannot fetch from {node}"))?;
        drop(download);
        skipped.into_iter().for_each(remark);
        let unchanged =
            if unpacked.unchanged > 0 { format!("; {} here already", unpacked.unchanged) } else { String::new() };
        remark(format_args!("fetched {} from {node}{unchanged}", counted(unpacked.files, "file")));
        if unpacked.skipped > 0 {
            bail!("skipped {} of {node}", counted(unpacked.skipped, "file"));
        }
        Ok(())
    }

    fn open(&self, daemon: &Daemon, node: &str, wanted: Fetching) -> Result<Download> {
        let mut client = daemon.send(&Request::Fetch { job: self.id, node: node.into(), wanted })?;
        client.receive()?;
        Ok(Download::new(client.into_stream()))
    }
}

fn explain(path: &Path, why: Skipped) -> String {
    let why = match why {
        Skipped::Escapes => "leads out of the folder, or through a link",
        Skipped::IsInTheWay => "differs from what is here; use --overwrite, or --into another folder",
        Skipped::IsSpecial => "is no plain file",
    };
    format!("{} {why}", path.display())
}
