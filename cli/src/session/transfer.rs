//! Packs the files of `--send`, and reads what a job's node sends back.

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, BufRead, BufReader, Cursor, Read},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use flate2::{Compression, write::GzEncoder};
use ignore::WalkBuilder;
use peerq_gossip::codec;
use peerq_model::{Error, limits, text::size_text};
use peerq_supervisor::{
    bundle::{self, MAX_FILES, MAX_UNPACKED_BYTES},
    protocol::{FromFile, MAX_STREAM_FRAME_BYTES},
};

use crate::output::TransferBar;

/// On a disk of the runner's own, and not emptied at a reboot.
const DEFAULT_PARENT: &str = "/var/tmp";

/// The folder that the job will have on each of its nodes.
pub fn choose_folder() -> PathBuf {
    let parent = env::var_os("PEERQ_SEND_DIR").map(PathBuf::from).filter(|parent| parent.is_absolute());
    parent.unwrap_or(DEFAULT_PARENT.into()).join(format!("peerq-{:016x}", rand::random::<u64>()))
}

/// Each path keeps its place beneath `here`, so a command names it as it would on this machine.
pub fn pack(here: &Path, sent: &[PathBuf]) -> Result<Vec<u8>> {
    let mut found = BTreeSet::new();
    sent.iter().try_for_each(|path| find(here, path, &mut found))?;
    let total: u64 = found.iter().map(|(_, size)| size).sum();
    let too_large = || {
        let (largest, size) = found.iter().max_by_key(|(_, size)| *size).cloned().unwrap_or_default();
        let largest = format!("the largest is {} ({})", largest.display(), size_text(size.div_ceil(1 << 20)));
        Error::invalid(format!("the files to send are over the limit of 64 MiB, or 8 MiB compressed; {largest}"))
            .remedy("list data in .gitignore, or send fewer paths")
    };
    if total > MAX_UNPACKED_BYTES {
        bail!(too_large());
    }
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let mut bar = TransferBar::new("packing", total);
    for (path, size) in &found {
        bundle::pack(&mut archive, here, path).context("cannot send a file")?;
        bar.advance(*size);
        if archive.get_ref().get_ref().len() > limits::BUNDLE_BYTES {
            bail!(too_large());
        }
    }
    Ok(archive.into_inner()?.finish()?)
}

fn find(here: &Path, sent: &Path, found: &mut BTreeSet<(PathBuf, u64)>) -> Result<()> {
    let start = bundle::inner_path(sent.strip_prefix(here).unwrap_or(sent));
    let Some(start) = start.filter(|start| !bundle::is_behind_link(here, start)) else {
        let cause = format!("{} is outside the current folder", sent.display());
        bail!(Error::invalid(cause).remedy("`cd` to a folder that holds everything that you send"));
    };
    let whole: PathBuf = here.join(&start).components().collect();
    let is_link = whole.symlink_metadata().with_context(|| format!("cannot send {}", sent.display()))?.is_symlink();
    let mut walk = WalkBuilder::new(&whole);
    walk.hidden(false).ignore(false).require_git(false).max_depth(is_link.then_some(0));
    for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
        let entry = entry.context("cannot list the files to send")?;
        let (path, metadata) = (entry.path().strip_prefix(here)?, entry.path().symlink_metadata()?);
        if metadata.is_symlink() && !bundle::link_stays_inside(path, &fs::read_link(entry.path())?) {
            let cause = format!("{} is a link that leads out of the current folder", path.display());
            bail!(Error::invalid(cause).remedy("list it in .gitignore"));
        }
        if (metadata.is_file() || metadata.is_symlink() || metadata.is_dir()) && !path.as_os_str().is_empty() {
            found.insert((path.into(), if metadata.is_file() { metadata.len() } else { 0 }));
        }
        if found.len() > MAX_FILES {
            let cause = format!("there are over {MAX_FILES} files to send, which is the limit");
            bail!(Error::invalid(cause).remedy("list some in .gitignore"));
        }
    }
    Ok(())
}

/// The bytes that a job's node sends in frames. The last frame marks their end, so that a break is never taken for it.
pub struct Download {
    stream: BufReader<UnixStream>,
    chunk: Cursor<Vec<u8>>,
    has_ended: bool,
    bar: Option<TransferBar>,
}

impl Download {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream: BufReader::new(stream), chunk: Cursor::default(), has_ended: false, bar: None }
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.fill_buf()?.is_empty() && !self.has_ended {
            let remedy = "again, once `peerq nodes` shows the node as up";
            let broken = |_| io::Error::other(Error::unavailable("the connection broke").remedy(remedy));
            match codec::read_frame(&mut self.stream, MAX_STREAM_FRAME_BYTES).map_err(broken)? {
                FromFile::Size(total) => self.bar = Some(TransferBar::new("fetching", total)),
                FromFile::Data(bytes) => {
                    self.bar.iter_mut().for_each(|bar| bar.advance(bytes.len() as u64));
                    self.chunk = Cursor::new(bytes.into_vec());
                }
                FromFile::End => self.has_ended = true,
                FromFile::Failed(cause) => return Err(io::Error::other(cause)),
            }
        }
        self.chunk.read(buffer)
    }
}
