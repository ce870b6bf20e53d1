//! Files on their way to or from a job, as a tar. In neither direction can a path or a link lead out of the folder.

use std::{
    cell::Cell,
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt, symlink},
    path::{Component, Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use peerq_model::limits;
use tar::{Archive, Builder, Entry, EntryType, Header};

use crate::error::context;

/// The files, folders and links that a job may bring with it.
pub const MAX_FILES: usize = 200_000;
/// The tar that holds them, with room for each one's header, long name and padding.
pub const MAX_TAR_BYTES: u64 = limits::BUNDLE_BYTES + MAX_FILES as u64 * 4096;
/// All that describes one entry. The tar crate reads a name into memory, however long it claims to be.
const MAX_HEADER_BYTES: u64 = 64 << 10;
const BUFFER_BYTES: usize = 256 << 10;

/// Why an entry was not unpacked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Skipped {
    Escapes,
    IsInTheWay,
    IsSpecial,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Unpacked {
    pub files: u64,
    /// Files that were there already, byte for byte.
    pub unchanged: u64,
    pub skipped: u64,
}

/// The path without `.`, if it is relative and has no `..`.
pub fn inner_path(path: &Path) -> Option<PathBuf> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.map(|part| matches!(part, Component::Normal(_)).then_some(part)).collect()
}

/// Only leading `..`s are allowed, since one behind another link could lead anywhere.
pub fn link_stays_inside(link: &Path, target: &Path) -> bool {
    let parts: Vec<_> = target.components().filter(|part| *part != Component::CurDir).collect();
    let ups = parts.iter().take_while(|part| **part == Component::ParentDir).count();
    ups < link.components().count() && parts[ups..].iter().all(|part| matches!(part, Component::Normal(_)))
}

/// Whether a folder on the way from `root` to `path` is a link, or no folder.
pub fn is_behind_link(root: &Path, path: &Path) -> bool {
    let mut folders = path.ancestors().skip(1).filter(|folder| !folder.as_os_str().is_empty());
    folders.any(|folder| root.join(folder).symlink_metadata().is_ok_and(|it| !it.is_dir()))
}

/// Adds the file, folder or link at `path` beneath `root`. A file that is growing is cut to its size at the start.
pub fn pack(archive: &mut Builder<impl Write>, root: &Path, path: &Path) -> io::Result<()> {
    let (source, mut header) = (root.join(path), Header::new_gnu());
    let mut add = || {
        let metadata = source.symlink_metadata()?;
        header.set_mode(metadata.mode() & 0o777);
        // Only a file's time is restored, and any other would make a piece differ for nothing.
        header.set_mtime(if metadata.is_file() { metadata.mtime().max(0) as u64 } else { 0 });
        header.set_size(if metadata.is_file() { metadata.len() } else { 0 });
        if metadata.is_symlink() {
            header.set_entry_type(EntryType::Symlink);
            return archive.append_link(&mut header, path, fs::read_link(&source)?);
        } else if metadata.is_dir() {
            header.set_entry_type(EntryType::Directory);
            return archive.append_data(&mut header, path, io::empty());
        }
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let mut content = File::options().read(true).custom_flags(flags).open(&source)?.take(metadata.len());
        archive.append_data(&mut header, path, &mut content)?;
        if content.limit() > 0 { Err(io::Error::other("it shrank while it was read")) } else { Ok(()) }
    };
    add().map_err(|error| context(path.display(), error))
}

/// A file appears under its name only when it is whole. Without `overwrites`, nothing that is there is replaced.
pub fn unpack(
    source: impl Read,
    root: &Path,
    overwrites: bool,
    max_entries: usize,
    mut on_skip: impl FnMut(&Path, Skipped),
) -> io::Result<Unpacked> {
    let (mut unpacked, header_room) = (Unpacked::default(), Cell::new(Some(MAX_HEADER_BYTES)));
    for (index, entry) in Archive::new(HeaderLimit { source, room: &header_room }).entries()?.enumerate() {
        let mut entry = entry?;
        header_room.set(None);
        if index >= max_entries {
            return Err(io::Error::other(format!("there are over {max_entries} files, which is the limit")));
        }
        let name = entry.path()?.into_owned();
        let path = inner_path(&name).filter(|path| !is_behind_link(root, path) && !path.as_os_str().is_empty());
        let placed = path.map_or(Ok(Err(Skipped::Escapes)), |path| place(&mut entry, root, &path, overwrites));
        match placed.map_err(|error| context(name.display(), error))? {
            Ok(_) if entry.header().entry_type().is_dir() => {}
            Ok(true) => unpacked.files += 1,
            Ok(false) => unpacked.unchanged += 1,
            Err(why) => {
                unpacked.skipped += 1;
                on_skip(&name, why);
            }
        }
        // A skipped file must not count towards the next header. A sparse one, which is never sent, could be endless.
        if !entry.header().entry_type().is_gnu_sparse() {
            io::copy(&mut entry, &mut io::sink())?;
        }
        header_room.set(Some(MAX_HEADER_BYTES));
    }
    Ok(unpacked)
}

/// Fails once more than `room` is read, while there is such a limit.
struct HeaderLimit<'a, R> {
    source: R,
    room: &'a Cell<Option<u64>>,
}

impl<R: Read> Read for HeaderLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        let too_long = || io::Error::other(format!("a file's header is over {} KiB", MAX_HEADER_BYTES >> 10));
        self.room.set(self.room.get().map(|room| room.checked_sub(count as u64).ok_or_else(too_long)).transpose()?);
        Ok(count)
    }
}

/// Returns whether the entry was written.
fn place(
    entry: &mut Entry<impl Read>,
    root: &Path,
    path: &Path,
    overwrites: bool,
) -> io::Result<Result<bool, Skipped>> {
    let (target, kind, link) =
        (root.join(path), entry.header().entry_type(), entry.link_name()?.map(|it| it.into_owned()));
    match (kind, &link) {
        (EntryType::Symlink, Some(link)) if !link_stays_inside(path, link) => return Ok(Err(Skipped::Escapes)),
        (EntryType::Regular | EntryType::Directory, _) | (EntryType::Symlink, Some(_)) => {}
        _ => return Ok(Err(Skipped::IsSpecial)),
    }
    let present = target.symlink_metadata().ok();
    if present.as_ref().is_some_and(|it| it.is_dir() != kind.is_dir()) {
        return Ok(Err(Skipped::IsInTheWay));
    } else if kind.is_dir() {
        return fs::create_dir_all(&target).map(|()| Ok(true));
    }
    fs::create_dir_all(target.parent().unwrap_or(root))?;
    let partial = target.with_file_name(format!(".peerq-partial-{}", std::process::id()));
    let written =
        link.filter(|_| kind.is_symlink()).map_or_else(|| write(entry, &partial), |link| symlink(link, &partial));
    let placed = written.and_then(|()| match present {
        Some(_) if have_same_content(&partial, &target)? => Ok(Ok(false)),
        Some(_) if !overwrites => Ok(Err(Skipped::IsInTheWay)),
        _ => fs::rename(&partial, &target).map(|()| Ok(true)),
    });
    drop(fs::remove_file(&partial));
    placed
}

/// By content, since a size and a time to the second would miss a quick edit.
fn have_same_content(one: &Path, other: &Path) -> io::Result<bool> {
    let (ours, theirs) = (one.symlink_metadata()?, other.symlink_metadata()?);
    if ours.file_type() != theirs.file_type() || ours.len() != theirs.len() {
        return Ok(false);
    } else if ours.is_symlink() {
        return Ok(fs::read_link(one)? == fs::read_link(other)?);
    }
    let (files, mut pieces) = ([File::open(one)?, File::open(other)?], [Vec::new(), Vec::new()]);
    loop {
        for (file, piece) in files.iter().zip(&mut pieces) {
            piece.clear();
            file.take(BUFFER_BYTES as u64).read_to_end(piece)?;
        }
        if pieces[0] != pieces[1] || pieces[0].is_empty() {
            return Ok(pieces[0] == pieces[1]);
        }
    }
}

fn write(entry: &mut Entry<impl Read>, path: &Path) -> io::Result<()> {
    let file = File::options().write(true).create_new(true).mode(entry.header().mode()? & 0o777).open(path)?;
    let mut writer = io::BufWriter::with_capacity(BUFFER_BYTES, &file);
    if io::copy(entry, &mut writer)? < entry.size() {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    writer.flush()?;
    file.set_modified(UNIX_EPOCH.checked_add(Duration::from_secs(entry.header().mtime()?)).unwrap_or(UNIX_EPOCH))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Bypasses the builder's own checks, as a bad peer would.
    fn raw_entry(name: &str, link: Option<&str>) -> Vec<u8> {
        let mut header = Header::new_old();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_mode(0o644);
        header.set_mtime(0);
        header.set_size(0);
        if let Some(link) = link {
            header.set_entry_type(EntryType::Symlink);
            header.set_link_name_literal(link).unwrap();
        }
        header.set_cksum();
        header.as_bytes().to_vec()
    }

    fn beneath(folder: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        entries
            .flat_map(|path| if path.symlink_metadata().unwrap().is_dir() { beneath(&path) } else { vec![path] })
            .collect()
    }

    proptest! {
        #[test]
        fn no_archive_writes_or_points_outside_its_folder(
            entries in prop::collection::vec(("((a|b|\\.|\\.\\.)/){0,2}[ab]", prop::option::of("((a|b|\\.|\\.\\.)/){0,2}(a|\\.|\\.\\.)")), 1..8),
            overwrites: bool,
        ) {
            let outer = tempfile::tempdir().unwrap();
            let root = outer.path().canonicalize().unwrap().join("one/two/three");
            fs::create_dir_all(&root).unwrap();
            let archive: Vec<u8> = entries.iter().flat_map(|(name, link)| raw_entry(name, link.as_deref())).collect();
            let unpacked = unpack(&archive[..], &root, overwrites, MAX_FILES, |_, _| {}).unwrap();
            prop_assert_eq!(unpacked.files + unpacked.unchanged + unpacked.skipped, entries.len() as u64);
            for path in beneath(outer.path()) {
                prop_assert!(path.canonicalize().ok().is_none_or(|real| real.starts_with(&root)), "{path:?}");
            }
        }
    }

    #[test]
    fn too_many_files_and_an_endless_name_are_refused() {
        let root = tempfile::tempdir().unwrap();
        let three = ["a", "b", "c"].map(|name| raw_entry(name, None)).concat();
        let error = unpack(&three[..], root.path(), true, 2, |_, _| {}).unwrap_err();
        assert!(error.to_string().contains("over 2 files") && !root.path().join("c").exists(), "{error}");

        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 40);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a').take(16 * MAX_HEADER_BYTES));
        let error = unpack(endless, root.path(), true, 2, |_, _| {}).unwrap_err();
        assert!(error.to_string().contains("header is over"), "{error}");
    }

    #[test]
    fn a_large_file_that_is_skipped_does_not_hide_the_next() {
        let (from, into) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let mut archive = Builder::new(Vec::new());
        for name in ["a", "b"] {
            fs::write(from.path().join(name), vec![1; 4 * MAX_HEADER_BYTES as usize]).unwrap();
            pack(&mut archive, from.path(), Path::new(name)).unwrap();
        }
        fs::create_dir(into.path().join("a")).unwrap();
        let unpacked = unpack(&archive.into_inner().unwrap()[..], into.path(), true, 2, |_, _| {}).unwrap();
        assert_eq!(unpacked, Unpacked { files: 1, unchanged: 0, skipped: 1 });
    }

    #[test]
    fn an_absolute_name_or_link_is_skipped() {
        let root = tempfile::tempdir().unwrap();
        let inside = root.path().join("a");
        let archive = [raw_entry(inside.to_str().unwrap(), None), raw_entry("b", Some("/"))].concat();
        let unpacked = unpack(&archive[..], root.path(), true, 2, |_, why| assert_eq!(why, Skipped::Escapes)).unwrap();
        assert_eq!((unpacked.skipped, beneath(root.path())), (2, Vec::new()));
    }
}
