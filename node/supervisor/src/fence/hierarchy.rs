//! Finds which cgroups this machine has, and makes the supervisor's own beneath the ones that it is in.

use std::{
    collections::HashMap,
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use cgroups_rs::fs::cgroup::get_cgroups_relative_paths;
use nix::unistd::{AccessFlags, access};
use procfs::process::MountInfo;

use super::{devices, files, process_tree};
use crate::{error::context, protocol::CgroupPaths, sys::Pid};

/// The v1 controllers in use. On v2 the first three are part of every cgroup.
const CONTROLLERS: [&str; 7] = ["freezer", "cpuacct", "devices", "memory", "pids", "cpu", "cpuset"];
/// What `/proc/<pid>/cgroup` gives as the controller of v2.
pub const V2: &str = "";
/// Where the daemon and the supervisor go on v2, so that their cgroup can hand out controllers.
const DAEMON_LEAF: &str = "peerq-daemon";

/// The supervisor's cgroup in one hierarchy.
pub struct Root {
    pub dir: PathBuf,
    /// Its path as `/proc/<pid>/cgroup` gives it.
    pub name: PathBuf,
    pub controllers: Vec<&'static str>,
}

pub struct Hierarchies {
    pub v2: bool,
    pub roots: Vec<Root>,
    pub why_missing: MissingController,
}

/// Why a controller may be missing, and what to do about it.
#[derive(Clone, Copy)]
pub struct MissingController {
    pub cause: &'static str,
    pub remedy: &'static str,
}

impl Hierarchies {
    /// Prefers v1, since a hybrid machine keeps its controllers there.
    pub fn create(name: &str) -> Option<Self> {
        let own = get_cgroups_relative_paths().ok()?;
        let mut hierarchies = Self::create_v1(name, &own).or_else(|| Self::create_v2(name, Path::new(own.get(V2)?)))?;
        // A kernel may have the controller and no quotas.
        for root in &mut hierarchies.roots {
            let has_quota = ["cpu.max", "cpu.cfs_quota_us"].iter().any(|file| root.dir.join(file).exists());
            root.controllers.retain(|&controller| controller != "cpu" || has_quota);
        }
        Some(hierarchies)
    }

    pub fn root(&self, controller: &str) -> Option<&Root> {
        self.roots.iter().find(|root| root.controllers.contains(&controller))
    }

    /// The hierarchy that gives a job its `PEERQ_CGROUP`.
    pub fn named(&self) -> &Root {
        self.root("devices").unwrap_or(&self.roots[0])
    }

    pub fn paths(&self) -> CgroupPaths {
        let [memory, cpuacct] = ["memory", "cpuacct"].map(|controller| Some(self.root(controller)?.dir.clone()));
        let name = self.named().name.to_string_lossy().into();
        CgroupPaths { v2: self.v2, name, freezer: self.roots[0].dir.clone(), memory, cpuacct }
    }

    fn create_v1(name: &str, own: &HashMap<String, String>) -> Option<Self> {
        let why_missing = MissingController {
            cause: "a v1 controller is not mounted, or not writable",
            remedy: "mount the devices, memory, pids, cpu and cpuset controllers where the node's user may write them",
        };
        let mut hierarchies = Self { v2: false, roots: Vec::new(), why_missing };
        for controller in CONTROLLERS {
            if let Some(own) = own.get(controller).map(Path::new).filter(|_| hierarchies.root(controller).is_none())
                && let Some((base, mount)) = locate(controller, own).find(|(base, _)| make(&base.join(name)).is_ok())
            {
                let controllers = CONTROLLERS.into_iter().filter(|it| mount.super_options.contains_key(*it)).collect();
                hierarchies.roots.push(Root { dir: base.join(name), name: own.join(name), controllers });
            }
            // The freezer comes first, so nothing is left behind when there is none.
            hierarchies.root("freezer")?;
        }
        if let Some(root) = hierarchies.root("memory") {
            // Both are inherited. The first would hang a job at its limit, and the second is off on old kernels.
            let _ = files::write(&root.dir.join("memory.oom_control"), 0);
            let _ = files::write(&root.dir.join("memory.use_hierarchy"), 1);
        }
        Some(hierarchies)
    }

    fn create_v2(name: &str, own: &Path) -> Option<Self> {
        let own = if own.ends_with(DAEMON_LEAF) { own.parent()? } else { own };
        let (base, _) = locate(V2, own).next()?;
        access(&base.join("cgroup.procs"), AccessFlags::W_OK).ok()?;
        let dir = base.join(name);
        make(&dir).ok()?;
        if !dir.join("cgroup.freeze").exists() {
            files::remove(&dir);
            return None;
        }
        let mut controllers = vec!["freezer", "cpuacct"];
        if File::open(&dir).and_then(|dir| devices::attach_filter(&dir, &[])).is_ok() {
            controllers.push("devices");
        }
        let offered = fs::read_to_string(base.join("cgroup.controllers")).unwrap_or_default();
        let offered: Vec<_> = CONTROLLERS.into_iter().filter(|c| offered.split_whitespace().any(|o| o == *c)).collect();
        let remedy = "start the node in a unit of its own: `sudo peerq install`";
        let mut why_missing = MissingController { cause: "a controller is not delegated to the node's cgroup", remedy };
        if !offered.is_empty() && !move_to_leaf(&base) {
            why_missing.cause = "other processes share the node's cgroup";
        } else {
            let enable =
                |dir: &Path, name| files::write(&dir.join("cgroup.subtree_control"), format!("+{name}")).is_ok();
            controllers.extend(offered.into_iter().filter(|&name| enable(&base, name) && enable(&dir, name)));
        }
        Some(Self { v2: true, roots: vec![Root { dir, name: own.join(name), controllers }], why_missing })
    }
}

/// The folders of the cgroup `name`, one in each mount of this controller. cgroups-rs lists only v1 mounts.
pub fn locate(controller: &str, name: &Path) -> impl Iterator<Item = (PathBuf, &'static MountInfo)> {
    static MOUNTS: LazyLock<Vec<MountInfo>> = LazyLock::new(|| {
        // Line by line, so that one oddly named mount hides no other.
        let bytes = fs::read("/proc/self/mountinfo").unwrap_or_default();
        let text = String::from_utf8_lossy(&bytes);
        text.lines().flat_map(MountInfo::from_line).filter(|mount| mount.fs_type.starts_with("cgroup")).collect()
    });
    MOUNTS.iter().filter_map(move |mount| {
        let fits =
            if controller == V2 { mount.fs_type == "cgroup2" } else { mount.super_options.contains_key(controller) };
        let dir = mount.mount_point.join(name.strip_prefix(&mount.root).ok()?);
        (fits && dir.exists()).then_some((dir, mount))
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

/// Empties a v2 cgroup into its leaf, if all that is in it is this process and the ancestors that run the same program.
fn move_to_leaf(base: &Path) -> bool {
    // The machine's root cgroup has no type, and is exempt from the rule.
    if !base.join("cgroup.type").exists() {
        return true;
    }
    let program = |pid: Pid| fs::metadata(format!("/proc/{pid}/exe")).ok().map(|file| (file.dev(), file.ino()));
    let me = std::process::id() as Pid;
    let ours: Vec<Pid> =
        process_tree::ancestry(me).map(|p| p.pid).take_while(|&pid| program(pid) == program(me)).collect();
    let present = files::processes(base);
    let leaf = base.join(DAEMON_LEAF);
    present.iter().all(|pid| ours.contains(pid))
        && present.iter().all(|pid| make(&leaf).and_then(|()| files::write(&leaf.join("cgroup.procs"), pid)).is_ok())
}
