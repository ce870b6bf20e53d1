//! The cgroup that holds all of one machine's processes, so that they can be halted and killed at one instant.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use procfs::process::Process;

use super::until;

const MOUNTS: &str = "/sys/fs/cgroup";

/// A folder in each v1 hierarchy, or one in v2. A supervisor makes its own beneath these, so they go with the lab.
#[derive(Clone)]
pub struct Cgroup {
    dirs: Vec<PathBuf>,
    freezer: PathBuf,
    is_v1: bool,
}

impl Cgroup {
    pub fn own() -> Result<Self> {
        let is_v1 = Path::new(MOUNTS).join("freezer/tasks").exists();
        let (mut dirs, mut freezer) = (Vec::new(), None);
        for cgroup in Process::myself()?.cgroups()? {
            let controllers = cgroup.controllers.join(",");
            let dir = Path::new(MOUNTS).join(&controllers).join(cgroup.pathname.trim_start_matches('/'));
            if controllers.is_empty() != is_v1 && dir.exists() {
                freezer = freezer.or((!is_v1 || controllers == "freezer").then(|| dir.clone()));
                dirs.push(dir);
            }
        }
        Ok(Self {
            dirs,
            freezer: freezer.with_context(|| format!("there is no cgroup freezer under {MOUNTS}"))?,
            is_v1,
        })
    }

    pub fn child(&self, name: &str) -> Self {
        let dirs = self.dirs.iter().map(|dir| dir.join(name)).collect();
        Self { dirs, freezer: self.freezer.join(name), is_v1: self.is_v1 }
    }

    pub fn dirs(&self) -> &[PathBuf] {
        &self.dirs
    }

    pub fn create(&self) -> Result<()> {
        for dir in &self.dirs {
            fs::create_dir(dir).with_context(|| format!("cannot create the cgroup {}", dir.display()))?;
            // A new v1 cpuset is empty, and takes no process.
            for kind in ["cpus", "mems"].into_iter().filter(|_| dir.join("cpuset.effective_cpus").exists()) {
                fs::write(
                    dir.join(format!("cpuset.{kind}")),
                    fs::read(dir.join(format!("../cpuset.effective_{kind}")))?,
                )?;
            }
        }
        Ok(())
    }

    /// Multiplies its share of a busy host's CPU time, where the host has that controller.
    pub fn scale_cpu_weight(&self, factor: usize) {
        let (file, default_weight): (&str, usize) = if self.is_v1 { ("cpu.shares", 1024) } else { ("cpu.weight", 100) };
        for dir in &self.dirs {
            drop(fs::write(dir.join(file), (factor * default_weight).to_string()));
        }
    }

    pub fn processes(&self) -> Vec<Pid> {
        let lists =
            subtree(&self.freezer).into_iter().filter_map(|dir| fs::read_to_string(dir.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| Vec::from_iter(list.lines().filter_map(|pid| pid.parse().ok())))
            .map(Pid::from_raw)
            .collect()
    }

    /// Returns once no process in it runs.
    pub fn freeze(&self) -> Result<()> {
        let (report, word) = if self.is_v1 { ("freezer.state", "FROZEN") } else { ("cgroup.events", "frozen 1") };
        until("a machine to halt", || {
            self.set_frozen(&self.freezer, true)?;
            Ok(fs::read_to_string(self.freezer.join(report))?.contains(word))
        })
    }

    pub fn thaw(&self) -> Result<()> {
        self.set_frozen(&self.freezer, false)
    }

    /// No process gets to see another die.
    pub fn kill(&self) -> Result<()> {
        self.freeze()?;
        self.processes().into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
        let dirs = subtree(&self.freezer);
        dirs.iter().try_for_each(|dir| self.set_frozen(dir, false))?;
        until("a machine's processes to die", || Ok(self.processes().is_empty()))
    }

    fn set_frozen(&self, dir: &Path, is_frozen: bool) -> Result<()> {
        let (file, words) =
            if self.is_v1 { ("freezer.state", ["THAWED", "FROZEN"]) } else { ("cgroup.freeze", ["0", "1"]) };
        fs::write(dir.join(file), words[usize::from(is_frozen)])
            .with_context(|| format!("cannot set {}", dir.display()))
    }
}

fn subtree(dir: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(dir).into_iter().flatten().flatten();
    let children = children.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.flat_map(|child| subtree(&child.path())).chain([dir.into()]).collect()
}
