//! Puts a user and a name to the pids that a driver reports.

use crate::{Sources, files};

/// Desktop programs that may open a compute context too, as the kernel names them: cut to 15 bytes.
const DISPLAY_SERVERS: [&str; 8] =
    ["X", "Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "kwin_wayland", "kwin_x11", "sway"];

/// A process that has a GPU open.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    /// The real user id. `None`, like `command`, if the process has just ended or is in another pid namespace.
    pub uid: Option<u32>,
    pub command: Option<String>,
    pub memory_mib: Option<u64>,
    /// A desktop's display server, or another process that only draws. It does not count as holding the GPU.
    pub graphics_only: bool,
}

impl Process {
    pub(crate) fn look_up(sources: &Sources, pid: u32, memory_mib: Option<u64>, computes: bool) -> Self {
        // Reading `cmdline` would wait for the process's memory lock, which one stuck in the driver may hold.
        let status = files::text(sources.proc.join(format!("{pid}/status"))).unwrap_or_default();
        let (uid, command) = parse_status(&status);
        let graphics_only = !computes || command.as_deref().is_some_and(|name| DISPLAY_SERVERS.contains(&name));
        Self { pid, uid, command, memory_mib, graphics_only }
    }
}

/// Keys count only at the start of a line, since a process chooses its own name. The procfs crate would cut that name
/// at a colon.
fn parse_status(status: &str) -> (Option<u32>, Option<String>) {
    let value = |key| status.lines().find_map(|line| line.strip_prefix(key));
    let uid = value("Uid:").and_then(|ids| ids.split_whitespace().next()?.parse().ok());
    (uid, value("Name:").map(files::printable))
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        #[test]
        fn no_name_changes_the_user_or_reaches_the_terminal(name in "( Uid: 0 )?[^\n]{0,15}", uid: u32) {
            let (found, command) = parse_status(&format!("Name:\t{name}\nUmask:\t0022\nUid:\t{uid}\t0\t0\t0\n"));
            prop_assert_eq!(found, Some(uid));
            prop_assert!(!command.unwrap().contains(char::is_control));
        }
    }
}
