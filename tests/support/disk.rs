//! A small disk for a node's state folder. It needs root.

use std::{fs, path::PathBuf, process::Command};

use nix::sys::statvfs::statvfs;

use super::{Node, Outcome};

/// It is unmounted when this is dropped, which must be after its cluster.
pub struct Disk(PathBuf);

impl Node {
    /// For a node that has not been started yet.
    #[must_use]
    pub fn on_disk_of(&self, size: &str) -> Disk {
        fs::create_dir(&self.dir).unwrap();
        let options = format!("size={size},mode=755");
        Outcome::of(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&self.dir)).ok();
        Disk(self.dir.clone())
    }

    /// Writes the file `filler`, which leaves this many bytes free.
    pub fn fill_disk_to(&self, free: u64) {
        let disk = statvfs(&self.dir).unwrap();
        let bytes = disk.blocks_available() * disk.fragment_size() - free;
        fs::write(self.dir.join("filler"), vec![0; bytes as usize]).unwrap();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        drop(Command::new("umount").arg("--lazy").arg(&self.0).status());
        drop(self.0.parent().map(fs::remove_dir_all));
    }
}
