//! The copies of scripts that jobs run, so that `$0` is an ordinary file with an ordinary name.
//!
//! Each is kept with its job's other files in a folder of the supervisor's, where only its own user may read it.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::{OpenOptionsExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use crate::{
    protocol::{Launch, RunId},
    state_dir::StateDir,
};

const PREFIX: &str = "script-";
const LONGEST_NAME: usize = 255;

/// Returns the path that the job will know it by. `None` if there is no script, or no room for it.
pub fn write(state_dir: &StateDir, launch: &Launch) -> Option<PathBuf> {
    // A new file would make the folder's deletion fail.
    let script = launch.script.as_ref().filter(|_| !state_dir.is_deleted())?;
    let folder = format!("{PREFIX}{}", launch.run);
    let file = format!("{folder}/{}", file_name(&launch.script_name));
    let put = |path: &Path, bytes: &[u8], mode| {
        let mut copy = File::options().write(true).create_new(true).mode(mode).open(path)?;
        copy.write_all(bytes)?;
        fchown(&copy, Some(launch.user.uid), None)
    };
    let copy = || -> io::Result<()> {
        fs::create_dir(state_dir.path(&folder))?;
        fs::set_permissions(state_dir.path(&folder), Permissions::from_mode(0o755))?;
        let path = state_dir.path(&file);
        put(&path, script, 0o500)?;
        launch.files.iter().try_for_each(|(variable, text)| put(&beside(&path, variable), text.as_bytes(), 0o400))
    };
    copy().inspect_err(|_| remove(state_dir, launch.run)).ok().map(|()| state_dir.dir.join(file))
}

/// Where one of [`Launch::files`] is kept. No script's copy has such a name.
pub fn beside(script: &Path, variable: &str) -> PathBuf {
    script.with_file_name(format!("@{variable}"))
}

pub fn remove(state_dir: &StateDir, run: RunId) {
    let _ = fs::remove_dir_all(state_dir.path(&format!("{PREFIX}{run}")));
}

/// For a supervisor that has no live run.
pub fn remove_all(state_dir: &StateDir) {
    let names = fs::read_dir(state_dir.path(".")).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.filter_map(|name| name.to_str()?.strip_prefix(PREFIX)?.parse().ok()).for_each(|run| remove(state_dir, run));
}

fn file_name(requested: &str) -> &str {
    let is_one_name = Path::new(requested).file_name().is_some_and(|name| name == requested);
    // Scripts often leave `$0` unquoted.
    let is_plain = requested.chars().all(|letter| letter.is_alphanumeric() || "-_.+".contains(letter));
    if is_one_name && is_plain && requested.len() <= LONGEST_NAME { requested } else { "script" }
}
