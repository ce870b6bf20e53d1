//! A cgroup that keeps a login off some devices, and limits nothing else.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use cgroups_rs::fs::cgroup::get_cgroups_relative_paths;

use super::{
    devices::{self, Device},
    files, hierarchy,
};

pub struct LoginFence {
    dir: PathBuf,
    v2: bool,
    denied: Vec<Device>,
}

impl LoginFence {
    /// Moves the parent of this process into a new cgroup, beneath the one that both are in.
    pub fn around_parent(denied: &[PathBuf]) -> io::Result<Self> {
        let (base, v2) = own_cgroup().ok_or_else(|| io::Error::other("no cgroup that can deny devices is mounted"))?;
        let parent = std::os::unix::process::parent_id();
        let mut fence = Self { dir: base.join(format!("peerq-login-{}", std::process::id())), v2, denied: Vec::new() };
        hierarchy::make(&fence.dir)?;
        let entered = fence.deny_more(denied).and_then(|()| files::write(&fence.dir.join("cgroup.procs"), parent));
        entered.inspect_err(|_| files::remove(&fence.dir)).map(|()| fence)
    }

    pub fn deny_more(&mut self, paths: &[PathBuf]) -> io::Result<()> {
        devices::deny_more(&self.dir, self.v2, &mut self.denied, paths)
    }

    /// Returns whether it is gone. The kernel removes only a cgroup that has no process.
    pub fn remove_if_empty(&self) -> bool {
        fs::remove_dir(&self.dir).is_ok() || !self.dir.exists()
    }
}

/// The folder of the cgroup that controls this process's devices, and whether it is v2.
fn own_cgroup() -> Option<(PathBuf, bool)> {
    let own = get_cgroups_relative_paths().ok()?;
    let find = |controller| {
        Some((hierarchy::locate(controller, Path::new(own.get(controller)?)).next()?.0, controller == hierarchy::V2))
    };
    find("devices").or_else(|| find(hierarchy::V2))
}
