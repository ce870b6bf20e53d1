//! Finds which cgroups this machine has, and makes the supervisor's own beneath the ones that it is in.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use cgroups_rs::fs::{cgroup::get_cgroups_relative_paths, hierarchies::mountinfo_self};
use nix::unistd::{AccessFlags, access};

use super::{devices, files, session::Process};
use crate::sys::{Pid, context};

/// The v1 controllers in use. On v2 the first three are part of every cgroup.
const CONTROLLERS: [&str; 7] = ["freezer", "cpuacct", "devices", "memory", "pids", "cpu", "cpuset"];
/// Where the daemon and the supervisor go on v2, so that their cgroup can hand out controllers.
const DAEMON_LEAF: &str = "peerq-daemon";

/// The supervisor's cgroup in one hierarchy.
pub struct Root {
    pub dir: PathBuf,
    /// Its path as `/proc/<pid>/cgroup` gives it.
    pub name: PathBuf,
    pub controllers: Vec<&'static str>,
}

pub struct Tree {
    pub v2: bool,
    pub roots: Vec<Root>,
    pub shortfall: Shortfall,
}

/// Why a controller may be missing, and what to do about it.
#[derive(Clone, Copy)]
pub struct Shortfall {
    pub cause: &'static str,
    pub remedy: &'static str,
}

impl Tree {
    /// Prefers v1, since a hybrid machine keeps its controllers there.
    pub fn plant(name: &str) -> Option<Self> {
        let own = get_cgroups_relative_paths().ok()?;
        let mut tree = Self::plant_v1(name, &own).or_else(|| Self::plant_v2(name, Path::new(own.get("")?)))?;
        // A kernel may have the controller and no quotas.
        for root in &mut tree.roots {
            let has_quota = ["cpu.max", "cpu.cfs_quota_us"].iter().any(|file| root.dir.join(file).exists());
            root.controllers.retain(|&controller| controller != "cpu" || has_quota);
        }
        Some(tree)
    }

    pub fn root(&self, controller: &str) -> Option<&Root> {
        self.roots.iter().find(|root| root.controllers.contains(&controller))
    }

    /// The hierarchy that gives a job its `PEERQ_CGROUP`.
    pub fn named(&self) -> &Root {
        self.root("devices").unwrap_or(&self.roots[0])
    }

    pub fn dirs(&self) -> Vec<PathBuf> {
        self.roots.iter().map(|root| root.dir.clone()).collect()
    }

    fn plant_v1(name: &str, own: &HashMap<String, String>) -> Option<Self> {
        let mounts = mountinfo_self();
        let shortfall = Shortfall {
            cause: "a v1 controller is not mounted, or not writable",
            remedy: "mount the devices, memory, pids, cpu and cpuset controllers where the node's user may write them",
        };
        let mut tree = Self { v2: false, roots: Vec::new(), shortfall };
        for controller in CONTROLLERS {
            let root = mounts.iter().find_map(|mount| {
                let has = |controller: &&str| mount.super_opts.iter().any(|option| option == controller);
                if !has(&controller) || tree.root(controller).is_some() {
                    return None;
                }
                let own = Path::new(own.get(controller)?);
                let dir = mount.mount_point.join(own.strip_prefix(&mount.mount_root).ok()?).join(name);
                make(&dir).ok()?;
                Some(Root { dir, name: own.join(name), controllers: CONTROLLERS.into_iter().filter(has).collect() })
            });
            tree.roots.extend(root);
            // The freezer comes first, so nothing is left behind when there is none.
            tree.root("freezer")?;
        }
        if let Some(root) = tree.root("memory") {
            // Both are inherited. The first would hang a job at its limit, and the second is off on old kernels.
            let _ = files::write(&root.dir.join("memory.oom_control"), 0);
            let _ = files::write(&root.dir.join("memory.use_hierarchy"), 1);
        }
        Some(tree)
    }

    fn plant_v2(name: &str, own: &Path) -> Option<Self> {
        let own = if own.ends_with(DAEMON_LEAF) { own.parent()? } else { own };
        let base = mounted_v2(own)?;
        access(&base.join("cgroup.procs"), AccessFlags::W_OK).ok()?;
        let dir = base.join(name);
        make(&dir).ok()?;
        if !dir.join("cgroup.freeze").exists() {
            files::remove(&dir);
            return None;
        }
        let mut controllers = vec!["freezer", "cpuacct"];
        if File::open(&dir).and_then(|dir| devices::deny(&dir, &[])).is_ok() {
            controllers.push("devices");
        }
        let offered = fs::read_to_string(base.join("cgroup.controllers")).unwrap_or_default();
        let offered: Vec<_> = CONTROLLERS.into_iter().filter(|c| offered.split_whitespace().any(|o| o == *c)).collect();
        let remedy = "start the node in a unit of its own: `sudo peerq install`";
        let mut shortfall = Shortfall { cause: "a controller is not delegated to the node's cgroup", remedy };
        if !offered.is_empty() && !vacate(&base) {
            shortfall.cause = "other processes share the node's cgroup";
        } else {
            let enable =
                |dir: &Path, name| files::write(&dir.join("cgroup.subtree_control"), format!("+{name}")).is_ok();
            controllers.extend(offered.into_iter().filter(|&name| enable(&base, name) && enable(&dir, name)));
        }
        Some(Self { v2: true, roots: vec![Root { dir, name: own.join(name), controllers }], shortfall })
    }
}

/// The folder of a v2 cgroup. cgroups-rs lists only v1 mounts.
pub fn mounted_v2(name: &Path) -> Option<PathBuf> {
    fs::read_to_string("/proc/self/mountinfo").ok()?.lines().find_map(|line| {
        let mut fields = line.split_once(" - cgroup2 ")?.0.split(' ').skip(3);
        let (mount_root, mount_point) = (fields.next()?, fields.next()?);
        Some(Path::new(mount_point).join(name.strip_prefix(mount_root).ok()?)).filter(|dir| dir.exists())
    })
}

/// Makes a cgroup that jobs can read their limits from. One that exists is taken over.
pub fn make(dir: &Path) -> io::Result<()> {
    match fs::create_dir(dir) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            return Err(context(format_args!("cannot create {}", dir.display()), error));
        }
        _ => fs::set_permissions(dir, fs::Permissions::from_mode(0o755))?,
    }
    // A new v1 cpuset is empty, and takes no process.
    if dir.join("cpuset.effective_cpus").exists() {
        for (from, to) in [("../cpuset.effective_cpus", "cpuset.cpus"), ("../cpuset.effective_mems", "cpuset.mems")] {
            files::write(&dir.join(to), fs::read_to_string(dir.join(from))?)?;
        }
    }
    Ok(())
}

/// Empties a v2 cgroup into its leaf, if all that is in it is this process and the forebears that run the same program.
fn vacate(base: &Path) -> bool {
    // The machine's root cgroup has no type, and is exempt from the rule.
    if !base.join("cgroup.type").exists() {
        return true;
    }
    let program = |pid: Pid| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    let me = std::process::id() as Pid;
    let ours: Vec<Pid> = Process::lineage(me).map(|p| p.pid).take_while(|&pid| program(pid) == program(me)).collect();
    let present = files::processes(base);
    let leaf = base.join(DAEMON_LEAF);
    present.iter().all(|pid| ours.contains(pid))
        && present.iter().all(|pid| make(&leaf).and_then(|()| files::write(&leaf.join("cgroup.procs"), pid)).is_ok())
}
