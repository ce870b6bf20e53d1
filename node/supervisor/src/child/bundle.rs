//! The folder of a job that brought its files: telling its results from what was sent, and sending them back. All of it
//! runs as the user.

use std::{
    fs::{File, Metadata},
    io::{self, BufWriter, ErrorKind, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, SystemTime},
};

use peerq_gossip::codec;
use walkdir::WalkDir;

use super::scratch;
use crate::{
    bundle,
    error::context,
    protocol::{ByteBuf, FetchScope, FromFile, MAX_CHUNK_BYTES},
    sys,
};

/// Whatever has changed since this file is a result.
const STAMP: &str = ".peerq-sent";
/// File times move in ticks of a few milliseconds, or on old file systems of a second.
const STAMP_TRIES: u32 = 1100;

/// Marks all that the folder holds now as sent.
pub fn stamp(folder: &Path) -> io::Result<()> {
    let stamp = File::create(folder.join(STAMP))?;
    let unpacked_at = changed_at(&stamp.metadata()?);
    for _ in 0..STAMP_TRIES {
        stamp.set_modified(SystemTime::now())?;
        if changed_at(&stamp.metadata()?) > unpacked_at {
            break;
        }
        sleep(Duration::from_millis(1));
    }
    Ok(())
}

/// Another user could have made it first, as its name is known and its parent is writable by all.
pub fn require_own(folder: &Path) -> io::Result<()> {
    let metadata = folder.symlink_metadata()?;
    let is_own = metadata.is_dir() && metadata.uid() == nix::unistd::geteuid().as_raw();
    if is_own { Ok(()) } else { Err(io::Error::other("the folder belongs to another user")) }
}

fn changed_at(metadata: &Metadata) -> (i64, i64) {
    (metadata.ctime(), metadata.ctime_nsec())
}

/// Sends the total size, and then a tar.
pub fn send(folder: &Path, wanted: &FetchScope, socket: &mut impl Write) -> io::Result<()> {
    let paths = match wanted {
        FetchScope::Removal => return require_own(folder).and_then(|()| scratch::remove(folder)),
        FetchScope::Results => {
            let since = changed_at(&require_own(folder).and_then(|()| folder.join(STAMP).metadata())?);
            list(folder, Path::new(""), |path, metadata| changed_at(metadata) >= since && path != Path::new(STAMP))?
        }
        FetchScope::Paths(paths) => {
            let listed = paths.iter().map(|path| {
                let path = bundle::inner_path(sys::path(path)).filter(|path| !bundle::is_behind_link(folder, path));
                list(folder, &path.ok_or(io::Error::other("a path leads outside the folder"))?, |_, _| true)
            });
            listed.collect::<io::Result<Vec<_>>>()?.concat()
        }
    };
    codec::write_frame(socket, &FromFile::Size(paths.iter().map(|(_, size)| size).sum()))?;
    let mut archive = tar::Builder::new(BufWriter::with_capacity(MAX_CHUNK_BYTES, Frames(socket)));
    for (path, _) in &paths {
        match bundle::pack(&mut archive, folder, path) {
            // A job that is running may remove its files.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => {
                // Dropping it would write an end, as if the archive were whole.
                std::mem::forget(archive);
                return Err(error);
            }
            Ok(()) => {}
        }
    }
    archive.into_inner()?.flush()
}

/// The files and links at or beneath `start`, with their sizes. No link is followed.
fn list(folder: &Path, start: &Path, is_wanted: impl Fn(&Path, &Metadata) -> bool) -> io::Result<Vec<(PathBuf, u64)>> {
    let mut found = Vec::new();
    for entry in WalkDir::new(folder.join(start)).follow_root_links(false).sort_by_file_name() {
        let (metadata, entry) = match entry.and_then(|entry| Ok((entry.metadata()?, entry))) {
            Err(error) if error.depth() > 0 && error.io_error().is_some_and(|it| it.kind() == ErrorKind::NotFound) => {
                continue;
            }
            Err(error) => {
                let name = error.path().and_then(|path| path.strip_prefix(folder).ok()).unwrap_or(start).to_owned();
                return Err(context(name.display(), error.into_io_error().unwrap_or(ErrorKind::Other.into())));
            }
            Ok(read) => read,
        };
        let path = entry.path().strip_prefix(folder).map_err(io::Error::other)?;
        if (metadata.is_file() || metadata.is_symlink()) && is_wanted(path, &metadata) {
            found.push((path.into(), metadata.len()));
        }
    }
    Ok(found)
}

struct Frames<'a, W>(&'a mut W);

impl<W: Write> Write for Frames<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_CHUNK_BYTES)];
        codec::write_frame(self.0, &FromFile::Data(ByteBuf::from(chunk))).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
