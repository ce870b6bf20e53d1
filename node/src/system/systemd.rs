//! What the daemon does differently as the unit that `peerq install` writes.

use std::path::Path;

use sd_notify::NotifyState;
use tokio::process::Command;

/// The unit sets this to its own name.
pub const UNIT_VARIABLE: &str = "PEERQ_UNIT";

/// Lets `systemctl start` return. Outside a unit it does nothing.
pub fn announce_ready() {
    sd_notify::notify(&[NotifyState::Ready]).unwrap_or_else(|error| tracing::warn!("cannot tell systemd: {error}"));
}

/// On pure cgroup v2 the supervisor and its jobs get a scope of their own. In the unit's cgroup they would keep the
/// unit from starting again: a cgroup that hands out controllers takes no process, and that is where systemd before
/// 254 puts the daemon.
pub fn supervisor_command(program: &Path) -> Command {
    let is_pure_v2 = Path::new("/sys/fs/cgroup/cgroup.controllers").exists();
    let Some(unit) = std::env::var(UNIT_VARIABLE).ok().filter(|_| is_pure_v2) else { return Command::new(program) };
    let mut command = Command::new("systemd-run");
    // A predecessor's scope lasts until its successor has killed what is in it, so each has a new name.
    command.args(["--scope", "--quiet", "--collect", "--description=Peerq's jobs"]);
    command.arg(format!("--unit=peerq-jobs-{:08x}", rand::random::<u32>()));
    // At shutdown the order is reversed: the daemon goes first, then the jobs, then their file systems.
    let properties = ["Delegate=yes", "TasksMax=infinity", &format!("Before={unit}"), "After=remote-fs.target"];
    command.args(properties.map(|property| format!("--property={property}")));
    command.arg(program).env_remove("NOTIFY_SOCKET");
    command
}
