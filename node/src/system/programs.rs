//! Starts a site's own programs from the daemon.

use std::{io, path::Path};

use nix::{
    fcntl::{OFlag, open},
    sys::stat::Mode,
    unistd::write,
};
use tokio::process::Command;

/// It runs in `/`, with only this `PATH`, and is killed if it is dropped.
pub fn site_program(program: &Path, search_path: &str) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", search_path).current_dir("/").kill_on_drop(true);
    // SAFETY: it allocates nothing.
    unsafe { command.pre_exec(reset_oom_score) };
    command
}

/// A child must not inherit the daemon's exemption from the OOM killer.
fn reset_oom_score() -> io::Result<()> {
    let file = open(c"/proc/self/oom_score_adj", OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty());
    let _refused = file.and_then(|file| write(file, b"0"));
    Ok(())
}
