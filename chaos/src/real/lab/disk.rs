//! A machine's disk: ext4 on a loop device, which can fill up and can lose what was not synced.

use std::{
    fs::{self, File},
    io::{ErrorKind, Write},
    path::PathBuf,
};

use anyhow::Result;

use super::{system, text};

pub struct Disk {
    pub mount: PathBuf,
    /// `mount` would reuse the loop device of an image with the same name, so each has a new one.
    generation: u32,
}

impl Disk {
    pub fn format(mount: PathBuf, bytes: u64) -> Result<Self> {
        fs::create_dir(&mount)?;
        let disk = Self { mount, generation: 0 };
        File::create(disk.image())?.set_len(bytes)?;
        let eager = "lazy_itable_init=0,lazy_journal_init=0";
        system("mkfs.ext4", &["-q", "-b", "4096", "-m", "0", "-E", eager, text(&disk.image())?])?;
        disk.attach()?;
        Ok(disk)
    }

    /// Goes on with a copy of what has reached the device. What was only in the page cache stays with the old one.
    pub fn lose_power(&mut self) -> Result<()> {
        let old = self.image();
        self.generation += 1;
        system("cp", &[text(&old)?, text(&self.image())?])?;
        system("umount", &["--lazy", text(&self.mount)?])?;
        fs::remove_file(old)?;
        self.attach()
    }

    /// Takes every free block. The filler is synced, so the disk is still full after a power cut.
    pub fn fill(&self) -> Result<()> {
        let mut filler = File::options().create(true).append(true).open(self.mount.join("filler"))?;
        // A sync gives back what delayed allocation had set aside.
        for size in [1 << 20, 4096, 4096] {
            let block = vec![0; size];
            match std::iter::repeat_with(|| filler.write_all(&block)).find_map(Result::err) {
                Some(error) if error.kind() != ErrorKind::StorageFull => return Err(error.into()),
                _ => filler.sync_all()?,
            }
        }
        Ok(())
    }

    pub fn make_room(&self) -> Result<()> {
        fs::remove_file(self.mount.join("filler"))?;
        Ok(File::open(&self.mount)?.sync_all()?)
    }

    fn image(&self) -> PathBuf {
        self.mount.with_extension(format!("{}.img", self.generation))
    }

    /// With so long a commit interval, the journal is written only when a program asks.
    fn attach(&self) -> Result<()> {
        system("mount", &["-t", "ext4", "-o", "loop,commit=600", text(&self.image())?, text(&self.mount)?])
    }
}
