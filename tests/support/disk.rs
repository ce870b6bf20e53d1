//! A small disk for a node's state folder. It needs root.

use std::{fs, path::PathBuf, process::Command};

use nix::sys::statvfs::statvfs;

use super::{Cluster, Node, Outcome};

/// It is unmounted when this is dropped, which must be after its cluster.
pub struct Disk(PathBuf);

impl Cluster {
    /// Adds a node whose state folder is on a disk of this size.
    pub fn with_small_disk(mut self, name: &str, size: &str) -> (Disk, Self) {
        let node = self.prepare(name, &[]);
        fs::create_dir(&node.dir).unwrap();
        let options = format!("size={size},mode=755");
        Outcome::of(Command::new("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&node.dir)).ok();
        let disk = Disk(node.dir.clone());
        self.admit(node);
        (disk, self)
    }
}

impl Node {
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
