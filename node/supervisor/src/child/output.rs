//! Opens a job's output files. It runs as the user.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

use crate::{protocol::Output, sys};

/// How many earlier files of one name are kept beside it. Past that, the job appends to the last.
const MAX_EARLIER_FILES: u32 = 1000;

/// The file is always in append mode, so that the supervisor's notes and the job never overwrite each other.
pub fn redirect(output: &Output, fds: &[i32]) -> io::Result<()> {
    let path = sys::absolute(sys::path(&output.path))?;
    if let Some(cutoff) = output.rename_older_than {
        // A file that cannot be renamed is appended to, which loses nothing either.
        drop(rename_earlier(path, cutoff));
    }
    let keeps = output.append || output.rename_older_than.is_some();
    let flags = libc::O_APPEND | libc::O_NOCTTY | if keeps { 0 } else { libc::O_TRUNC };
    let mut file =
        open_with_folder(File::options().write(true).create(true).truncate(false).custom_flags(flags), path)?;
    if let Some(marker) = &output.marker {
        file.write_all(format!("{marker}\n").as_bytes())?;
    }
    fds.iter().try_for_each(|&fd| sys::copy_fd(&file, fd))
}

/// Makes the file's folder too, if that is missing.
pub fn open_with_folder(options: &fs::OpenOptions, path: &Path) -> io::Result<File> {
    match (options.open(path), path.parent()) {
        (Err(error), Some(folder)) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(folder).and_then(|()| options.open(path))
        }
        (opened, _) => opened,
    }
}

/// Renames the file to the first of `NAME.old-1`, `NAME.old-2` and so on that is free.
fn rename_earlier(path: &Path, cutoff: u64) -> io::Result<()> {
    let found = path.metadata()?;
    if !found.is_file() || found.len() == 0 || u64::try_from(found.mtime()).unwrap_or(0) >= cutoff {
        return Ok(());
    }
    for number in 1..=MAX_EARLIER_FILES {
        let new = path.with_added_extension(format!("old-{number}"));
        // NFS has no rename that refuses to replace, so the name is taken first.
        match File::create_new(&new) {
            Ok(_) => return fs::rename(path, &new).inspect_err(|_| drop(fs::remove_file(&new))),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
