//! The reserve of free disk. Sent files stop first, then scripts, then records, and what is left is for `store.db`, so
//! that nobody's data can stop a node from voting.

use std::path::Path;

use nix::sys::statvfs::statvfs;
use peerq_model::{Error, Result, text::size_text};

/// Each blob takes an inode, and the node needs a few of its own.
const RESERVED_INODES: u64 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Files,
    /// Also an environment or a command line.
    Script,
    Records,
}

#[derive(Clone, Copy, Debug)]
pub struct Disk {
    free: u64,
    total: u64,
}

impl Disk {
    /// A disk that cannot be measured counts as having room. A write then tells.
    pub fn measure(dir: &Path) -> Self {
        match statvfs(dir) {
            Ok(disk) if disk.blocks() > 0 => {
                let bytes = |blocks: u64| blocks.saturating_mul(disk.fragment_size());
                let has_inodes = disk.files() == 0 || disk.files_available() > RESERVED_INODES.min(disk.files() / 8);
                Self { free: if has_inodes { bytes(disk.blocks_available()) } else { 0 }, total: bytes(disk.blocks()) }
            }
            _ => Self { free: u64::MAX, total: u64::MAX },
        }
    }

    /// How many more bytes would have to be free before these are written.
    pub fn shortfall(self, bytes: u64, purpose: Purpose) -> u64 {
        self.reserve(purpose).saturating_add(bytes).saturating_sub(self.free)
    }

    /// `whose` stands before "disk".
    pub fn check(self, bytes: u64, purpose: Purpose, whose: &str, dir: &Path) -> Result<()> {
        if self.shortfall(bytes, purpose) == 0 {
            return Ok(());
        }
        let (free, reserve) = (size_text(self.free >> 20), size_text(self.reserve(purpose).div_ceil(1 << 20)));
        let (what, otherwise) = match purpose {
            Purpose::Files => ("these files", ", or send fewer files"),
            Purpose::Script => ("new jobs' scripts and environments", ""),
            Purpose::Records => ("more records", ", or shorten the retention"),
        };
        let needed = if bytes >> 20 > 0 {
            format!("at least {} more is needed, ", size_text(bytes >> 20))
        } else {
            String::new()
        };
        let cause =
            format!("{whose} disk is too full for {what}: {needed}{free} is free, and {reserve} must stay free");
        Err(Error::failed(cause).remedy(format!("make room on the disk of {}{otherwise}", dir.display())))
    }

    fn reserve(self, purpose: Purpose) -> u64 {
        let for_files = (self.total / 4).min(1 << 30);
        match purpose {
            Purpose::Files => for_files,
            Purpose::Script => for_files / 2,
            Purpose::Records => for_files / 4,
        }
    }
}

/// Refuses a write that would eat into the reserve. It blocks for one system call.
pub fn check(dir: &Path, bytes: u64, purpose: Purpose) -> Result<()> {
    Disk::measure(dir).check(bytes, purpose, "the node's", dir)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_disk_up_to_a_limit_and_files_stop_first() {
        let shortfalls = |free_mib: u64, total_mib: u64| {
            let disk = Disk { free: free_mib << 20, total: total_mib << 20 };
            [Purpose::Files, Purpose::Script, Purpose::Records].map(|purpose| disk.shortfall(1 << 20, purpose) >> 20)
        };
        assert_eq!(shortfalls(6, 64), [11, 3, 0]);
        assert_eq!(shortfalls(600, 1 << 20), [425, 0, 0]);
    }
}
