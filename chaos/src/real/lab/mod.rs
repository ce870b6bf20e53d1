//! A few machines and a switch, made of namespaces, cgroups and loop devices, with a real `peerq` on each.
//!
//! Nothing here is visible from the host's network or mount table, and a janitor process clears up after the lab
//! however its owner ends.

mod cgroup;
mod client;
mod disk;
mod machine;
mod support;
mod switch;
mod witness;

use std::{
    fs::{self, Permissions},
    ops::{Index, IndexMut},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use cgroup::Cgroup;
pub use client::Client;
pub use machine::{CORES, GPUS, Machine, Role};
use nix::sched::{CloneFlags, unshare};
use peerq_model::Error;
pub use support::{PATIENCE, eventually, now, until};
use support::{system, text};
pub use switch::{Cut, Switch};
pub use witness::Witness;

const TOOLS: [&str; 9] = ["ip", "tc", "nft", "mkfs.ext4", "chattr", "unshare", "nsenter", "timeout", "bash"];
const DISK_BYTES: u64 = 64 << 20;

pub struct Lab {
    pub machines: Vec<Machine>,
    pub switch: Switch,
    pub witness: Witness,
    root: PathBuf,
    janitor: Child,
}

impl Lab {
    /// What this host lacks for a lab, if anything.
    pub fn lack() -> Option<String> {
        let path = std::env::var_os("PATH").unwrap_or_default();
        let is_missing = |tool: &&str| std::env::split_paths(&path).all(|dir| !dir.join(tool).exists());
        let tool = TOOLS.into_iter().find(is_missing).or(machine::faketime().is_none().then_some("libfaketime"));
        let tool =
            tool.map(|tool| format!("{tool}; install iproute2, nftables, e2fsprogs, libfaketime and util-linux"));
        (!nix::unistd::geteuid().is_root()).then(|| "root".into()).or(tool)
    }

    /// Builds machines `a`, `b`, `c`..., or `n0`, `n1`, `n2`... if there are more than 26. All are off.
    ///
    /// The calling thread moves into network and mount namespaces of its own, for good. Use the lab only from that
    /// thread, and from those that it starts afterwards.
    pub fn build(binary: &Path, size: usize) -> Result<Self> {
        Self::build_with_disks(binary, size, DISK_BYTES)
    }

    /// As [`Self::build`]. The disks are in memory, and take as much of it as is written to them.
    pub fn build_with_disks(binary: &Path, size: usize, disk_bytes: u64) -> Result<Self> {
        if let Some(lack) = Self::lack() {
            bail!("real faults need {lack}");
        }
        let missing = Error::not_found(format!("there is no binary {}", binary.display()));
        ensure!(binary.is_file(), missing.remedy("`cargo build`, or --binary"));
        ensure_room_for_neighbours(size)?;
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS).context("cannot make namespaces")?;
        system("mount", &["--make-rprivate", "/"])?;
        let switch = Switch::build()?;
        let root = tempfile::Builder::new().prefix("peerq-lab-").tempdir()?.keep().canonicalize()?;
        let cgroup = Cgroup::own()?.child(&root.file_name().unwrap_or_default().to_string_lossy());
        let janitor = Command::new("bash")
            .args(["-c", include_str!("janitor.sh"), "janitor"])
            .arg(&root)
            .args(cgroup.dirs())
            .stdin(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let mut lab = Self { machines: Vec::new(), switch, witness: Witness::at(root.join("work")), root, janitor };
        cgroup.create()?;
        // Otherwise two dozen machines would together get as much CPU time as one other process.
        cgroup.scale_cpu_weight((size / 3).max(1));
        system("mount", &["-t", "tmpfs", "-o", "mode=755", "lab", text(&lab.root)?])?;
        // A copy, so that a rebuild does not change the binary under a run.
        system("cp", &[text(binary)?, text(&lab.root.join("peerq"))?])?;
        fs::set_permissions(lab.root.join("peerq"), Permissions::from_mode(0o755))?;
        // libfaketime leaves a file there for each process that is killed.
        system("mount", &["-t", "tmpfs", "lab", "/dev/shm"])?;
        lab.witness.prepare()?;
        for place in 0..size {
            let letter = ('a'..='z').nth(place).filter(|_| size <= 26);
            let name = letter.map_or_else(|| format!("n{place}"), String::from);
            lab.machines.push(Machine::build(&lab.root, &name, place, cgroup.child(&name), &lab.witness, disk_bytes)?);
        }
        Ok(lab)
    }

    /// Boots every machine into one cluster, and returns once all see all.
    pub fn found(&mut self) -> Result<()> {
        let (founder, others) = self.machines.split_first_mut().context("a lab needs a machine")?;
        founder.boot()?;
        founder.await_answer()?;
        let ticket = founder.client.ask(&["invite"])?;
        for machine in others {
            machine.options.extend(["--join".into(), ticket.trim().into()]);
            machine.boot()?;
            machine.await_answer()?;
        }
        self.await_all_up()
    }

    pub fn await_all_up(&self) -> Result<()> {
        for client in self.clients() {
            until(&format!("{} to see every node as up", client.name), || {
                Ok(client.nodes_in("up")?.len() == self.machines.len())
            })?;
        }
        Ok(())
    }

    pub fn clients(&self) -> Vec<Client> {
        self.machines.iter().map(|machine| machine.client.clone()).collect()
    }
}

impl Index<usize> for Lab {
    type Output = Machine;

    fn index(&self, place: usize) -> &Machine {
        &self.machines[place]
    }
}

impl IndexMut<usize> for Lab {
    fn index_mut(&mut self, place: usize) -> &mut Machine {
        &mut self.machines[place]
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.machines.iter().for_each(|it| eprintln!("--- log of {}\n{}", it.client.name, it.log()));
        }
        // Waiting closes the janitor's input, which sets it going.
        drop(self.janitor.wait());
        self.machines.iter_mut().for_each(|machine| _ = machine.exit_status());
    }
}

/// All network namespaces share one ARP table, and the kernel drops packets once it is full.
fn ensure_room_for_neighbours(size: usize) -> Result<()> {
    let limit = fs::read_to_string("/proc/sys/net/ipv4/neigh/default/gc_thresh3").ok();
    let wanted = size * size;
    ensure!(
        limit.and_then(|limit| limit.trim().parse().ok()).is_none_or(|limit: usize| limit >= wanted),
        Error::failed(format!("the kernel's ARP table is too small for {size} machines"))
            .remedy(format!("`sysctl net.ipv4.neigh.default.gc_thresh3={}`", 2 * wanted))
    );
    Ok(())
}
