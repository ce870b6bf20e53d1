//! Lists the files of `--send`, and uploads the pieces of them that the node lacks.

use std::{
    collections::BTreeMap,
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use ignore::WalkBuilder;
use peerq_api::{
    ClientError, request,
    upload::{Uploaded, Uploader},
};
use peerq_model::{Bundle, Error, limits, text::size_text};
use peerq_supervisor::{
    bundle::{self, MAX_FILES, MAX_TAR_BYTES},
    pieces::PieceWriter,
};

use crate::{
    client::{ANSWER_LIMIT, Daemon},
    output::{TransferBar, remark},
};

/// An upload whose connection breaks goes on, up to this many connections.
const MAX_TRIES: u32 = 5;
/// Of a smaller bundle, nobody wonders how much was sent.
const REPORTED_BYTES: u64 = 16 << 20;
/// A file's header in a tar, and the padding that it has on average.
const USUAL_OVERHEAD_BYTES: u64 = 768;
/// On a disk of the runner's own, and not emptied at a reboot.
const DEFAULT_PARENT: &str = "/var/tmp";

/// The folder that the job will have on each of its nodes.
pub fn choose_folder() -> PathBuf {
    let parent = env::var_os("PEERQ_SEND_DIR").map(PathBuf::from).filter(|parent| parent.is_absolute());
    parent.unwrap_or(DEFAULT_PARENT.into()).join(format!("peerq-{:016x}", rand::random::<u64>()))
}

/// The size of each file, folder or link. Their order is that of the tar, which must not vary.
type Files = BTreeMap<PathBuf, u64>;

/// Each path keeps its place beneath `here`, so a command names it as it would on this machine.
pub fn upload(daemon: &Daemon, here: &Path, paths: &[PathBuf]) -> Result<Bundle> {
    let mut files = Files::new();
    paths.iter().try_for_each(|path| find(here, path, &mut files))?;
    let total = files.values().fold(0, |total: u64, size| total.saturating_add(*size));
    if total > limits::BUNDLE_BYTES {
        let (largest, size) = files.iter().max_by_key(|(_, size)| **size).context("there are no files")?;
        bail!(too_large(&format!("; the largest is {} ({})", largest.display(), mib_text(*size))));
    }
    let mut tries = 0;
    let uploaded = daemon.retry(|| {
        let mut client = daemon.send(&request::Upload)?;
        tries += 1;
        let bar = TransferBar::new("sending", total + files.len() as u64 * USUAL_OVERHEAD_BYTES);
        let sent = client.receive_within(ANSWER_LIMIT);
        match sent.and_then(|()| send(Uploader::new(client.into_stream()), here, &files, bar)) {
            // The node keeps what it has, so the next try sends only the rest.
            Err(error) if tries < MAX_TRIES => Err(error),
            Err(error) => Ok(Err(error.into())),
            Ok(uploaded) => Ok(uploaded),
        }
    });
    let Uploaded { bundle, sent_bytes } = uploaded??;
    if bundle.bytes >= REPORTED_BYTES && sent_bytes < bundle.bytes {
        let (sent, all) = (mib_text(sent_bytes), mib_text(bundle.bytes));
        remark(format_args!("sent {sent} of {all}; the node had the rest"));
    }
    Ok(bundle)
}

/// The outer error is the node's, and the inner one is about a file.
fn send(mut uploader: Uploader, here: &Path, files: &Files, bar: TransferBar) -> Result<Result<Uploaded>, ClientError> {
    let mut added = Ok(());
    let pieces = PieceWriter::new(|piece| {
        if added.is_ok() {
            added = uploader.add(piece);
        }
        added.as_ref().copied().map_err(|_| io::ErrorKind::BrokenPipe.into())
    });
    let packed = pack(Metered { inner: pieces, bar, bytes: 0 }, here, files).and_then(|it| it.inner.finish());
    added?;
    match packed.context("cannot send a file") {
        Ok(()) => uploader.finish().map(Ok),
        Err(error) => Ok(Err(error)),
    }
}

fn pack<W: Write>(into: W, here: &Path, files: &Files) -> io::Result<W> {
    let mut archive = tar::Builder::new(into);
    files.keys().try_for_each(|path| bundle::pack(&mut archive, here, path))?;
    archive.into_inner()
}

/// Shows the progress of the tar, and holds it to its limit, since a file may grow after it was listed.
struct Metered<W> {
    inner: W,
    bar: TransferBar,
    bytes: u64,
}

impl<W: Write> Write for Metered<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.bytes += count as u64;
        self.bar.advance(count as u64);
        if self.bytes > MAX_TAR_BYTES { Err(io::Error::other(too_large(""))) } else { Ok(count) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

fn too_large(detail: &str) -> Error {
    Error::invalid(format!("the files to send are over the limit of {} GiB{detail}", limits::BUNDLE_BYTES >> 30))
        .remedy("list data in .gitignore, or send fewer paths")
}

fn mib_text(bytes: u64) -> String {
    size_text(bytes.div_ceil(1 << 20))
}

fn find(here: &Path, sent: &Path, found: &mut Files) -> Result<()> {
    let start = bundle::inner_path(sent.strip_prefix(here).unwrap_or(sent));
    let Some(start) = start.filter(|start| !bundle::is_behind_link(here, start)) else {
        let cause = format!("{} is outside the current folder", sent.display());
        bail!(Error::invalid(cause).remedy("`cd` to a folder that holds everything that you send"));
    };
    let whole: PathBuf = here.join(&start).components().collect();
    let is_link = whole.symlink_metadata().with_context(|| format!("cannot send {}", sent.display()))?.is_symlink();
    let mut walk = WalkBuilder::new(&whole);
    // Only with this do the files above a repository's root stop counting, as they do for git.
    let is_in_repository = whole.ancestors().any(|folder| folder.join(".git").exists());
    walk.hidden(false).ignore(false).require_git(is_in_repository).max_depth(is_link.then_some(0));
    for entry in walk.filter_entry(|entry| entry.file_name() != ".git").build() {
        let entry = entry.context("cannot list the files to send")?;
        let (path, metadata) = (entry.path().strip_prefix(here)?, entry.path().symlink_metadata()?);
        if metadata.is_symlink() && !bundle::link_stays_inside(path, &fs::read_link(entry.path())?) {
            let cause = format!("{} is a link that leads out of the current folder", path.display());
            bail!(Error::invalid(cause).remedy("list it in .gitignore"));
        }
        if (metadata.is_file() || metadata.is_symlink() || metadata.is_dir()) && !path.as_os_str().is_empty() {
            found.insert(path.into(), if metadata.is_file() { metadata.len() } else { 0 });
        }
        if found.len() > MAX_FILES {
            let cause = format!("there are over {MAX_FILES} files to send, which is the limit");
            bail!(Error::invalid(cause).remedy("list some in .gitignore"));
        }
    }
    Ok(())
}
