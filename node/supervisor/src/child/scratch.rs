//! A job's scratch folder.

use std::{
    ffi::{CStr, CString},
    fs::{DirBuilder, File},
    hash::{BuildHasher, RandomState},
    io,
    os::fd::{AsFd, BorrowedFd},
    os::unix::ffi::OsStrExt,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
};

use nix::{
    dir::Dir,
    errno::Errno,
    fcntl::{AT_FDCWD, OFlag},
    sys::stat::{FchmodatFlags, Mode, fchmodat},
    unistd::{UnlinkatFlags, geteuid, unlinkat},
};

use super::account::Account;
use crate::{protocol::RunId, sys::absolute};

/// Each level holds a descriptor and a stack frame. A deeper tree is left, and reported.
const MAX_DEPTH: usize = 900;

/// The name cannot be guessed, so nobody can take it first in a shared parent.
pub fn choose(parent: &Path, run: RunId) -> PathBuf {
    parent.join(format!("peerq-{:016x}", RandomState::new().hash_one(run)))
}

pub fn make(path: &Path, account: &Account) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(absolute(path)?)?;
    let folder = File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path)?;
    fchown(folder, Some(account.uid), Some(account.gid))
}

/// Removes a tree without following a link or entering a mount.
pub fn remove(path: &Path) -> io::Result<()> {
    Ok(remove_at(AT_FDCWD, &CString::new(path.as_os_str().as_bytes())?, 0)?)
}

fn remove_at(parent: BorrowedFd, name: &CStr, depth: usize) -> nix::Result<()> {
    match unlinkat(parent, name, UnlinkatFlags::NoRemoveDir) {
        Ok(()) | Err(Errno::ENOENT) => return Ok(()),
        Err(Errno::EISDIR) => {}
        Err(error) => return Err(error),
    }
    // A mount point answers EBUSY, so it is never entered.
    match unlinkat(parent, name, UnlinkatFlags::RemoveDir) {
        Err(Errno::ENOTEMPTY | Errno::EEXIST) if depth < MAX_DEPTH => {}
        other => return other,
    }
    if !geteuid().is_root() {
        // Build tools leave read-only folders behind. Without root, all that a link could reach is the job's anyway.
        fchmodat(parent, name, Mode::S_IRWXU, FchmodatFlags::FollowSymlink)?;
    }
    let mut folder =
        Dir::openat(parent, name, OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC, Mode::empty())?;
    let names: Vec<CString> = folder.iter().flatten().map(|entry| entry.file_name().to_owned()).collect();
    let entries = names.iter().filter(|name| !matches!(name.to_bytes(), b"." | b".."));
    // One entry that stays is no reason to leave the others.
    let results: Vec<_> = entries.map(|name| remove_at(folder.as_fd(), name, depth + 1)).collect();
    results.into_iter().collect::<nix::Result<()>>()?;
    unlinkat(parent, name, UnlinkatFlags::RemoveDir)
}
