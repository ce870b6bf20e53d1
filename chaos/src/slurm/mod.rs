//! A real Slurm to compare with. `.ci/install` unpacks Debian's packages under `target`, and installs none of them.

use std::{
    ffi::OsStr,
    fmt::Write,
    fs,
    io::{BufRead, BufReader},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nix::{
    sched::{CloneFlags, setns, unshare},
    sys::stat::{Mode, SFlag, makedev, mknod},
};
use peerq_model::CLUSTER_NAME;
use tempfile::TempDir;

const PACKAGES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/slurm");
const SEARCH_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
const START_LIMIT: Duration = Duration::from_secs(80);
/// Nothing else listens in its network namespace.
const FIRST_PORT: u16 = 7001;

/// Settings with which Slurm also gets a database, as `sacct` and `sreport` need, and measures its steps.
pub const ACCOUNTING: &str = "AccountingStorageType=accounting_storage/slurmdbd\nAccountingStorageHost=127.0.0.1\n\
    AccountingStorageTRES=gres/gpu\nAccountingStoreFlags=job_comment,job_script\n\
    JobAcctGatherType=jobacct_gather/linux\nJobAcctGatherFrequency=1";
const DATABASE: &str = "DbdHost=localhost\nSlurmUser=root\nPidFile=/run/slurm/accounting.pid\n\
    StorageType=accounting_storage/mysql\nStorageHost=127.0.0.1\n";

pub struct Node<'a> {
    pub name: &'a str,
    pub cpus: u32,
    pub mem_mib: u64,
    /// The type of each.
    pub gpus: &'a [&'a str],
}

pub struct Slurm {
    /// The parent of the namespaces' first process.
    keeper: Child,
    folder: TempDir,
}

impl Slurm {
    pub fn is_unpacked() -> bool {
        Path::new(PACKAGES).join("usr/sbin/slurmdbd").exists()
    }

    /// `settings` are lines of slurm.conf, with at least a partition. It needs root.
    pub fn start(nodes: &[Node], settings: &str) -> Result<Self> {
        ensure!(Self::is_unpacked(), "Slurm is not in {PACKAGES}; run .ci/install");
        let folder = tempfile::Builder::new().prefix("peerq-slurm-").tempdir()?;
        configure(folder.path(), nodes, settings)?;
        let mut boot = isolated("unshare", folder.path());
        boot.args(["--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]);
        boot.args(["sh", "-c", include_str!("boot.sh"), "boot"]).arg(fs::canonicalize(PACKAGES)?).arg(folder.path());
        let keeper = boot.args(nodes.iter().map(|node| node.name)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut slurm = Self { keeper: keeper.context("cannot run unshare")?, folder };
        let mut said = String::new();
        BufReader::new(slurm.keeper.stdout.take().context("no pipe")?).read_line(&mut said)?;
        ensure!(said == "started\n", "Slurm's namespaces could not be set up; that needs root and overlayfs");
        let (began, all_idle) = (Instant::now(), format!("{} idle\n", nodes.len()));
        while slurm.command("sinfo", Path::new("/")).args(["-ho", "%D %t"]).output()?.stdout != all_idle.as_bytes() {
            ensure!(began.elapsed() < START_LIMIT, "Slurm's nodes did not come up:\n{}", slurm.log());
            sleep(Duration::from_millis(100));
        }
        Ok(slurm)
    }

    /// A program inside the namespaces, which are the only place where Slurm's commands exist.
    pub fn command(&self, program: impl AsRef<OsStr>, workdir: &Path) -> Command {
        let mut command = isolated("nsenter", self.folder.path());
        for (option, file) in [("mount", "mnt"), ("net", "net"), ("uts", "uts"), ("pid", "pid_for_children")] {
            command.arg(format!("--{option}=/proc/{}/ns/{file}", self.keeper.id()));
        }
        command.args(["env", "--chdir"]).arg(workdir).arg(program).stdin(Stdio::null());
        command
    }

    /// Moves the calling thread into the namespaces for good, where commands start at no extra cost. It can then start
    /// processes, but no thread.
    pub fn take_in_thread(&self) -> Result<()> {
        let open = |name| fs::File::open(format!("/proc/{}/ns/{name}", self.pid()));
        let namespaces = ["net", "uts", "pid_for_children", "mnt"].map(open);
        unshare(CloneFlags::CLONE_FS)?;
        namespaces.into_iter().try_for_each(|namespace| Ok(setns(namespace?, CloneFlags::empty())?))
    }

    /// All of its processes descend from this one.
    pub fn pid(&self) -> u32 {
        self.keeper.id()
    }

    pub fn conf(&self) -> PathBuf {
        self.folder.path().join("slurm.conf")
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("controller.log")).unwrap_or_default()
    }
}

impl Drop for Slurm {
    fn drop(&mut self) {
        drop(self.keeper.stdin.take());
        drop(self.keeper.wait());
    }
}

/// Without `SLURM_CONF`, Slurm's programs look for a controller in DNS.
fn isolated(program: &str, folder: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", SEARCH_PATH).env("TZ", "UTC").env("SLURM_CONF", folder.join("slurm.conf"));
    command
}

fn configure(folder: &Path, nodes: &[Node], settings: &str) -> Result<()> {
    let (dir, first) = (folder.display(), nodes.first().context("Slurm needs a node")?.name);
    // It must not touch this machine's cgroups, nor go by its hardware.
    let mut conf = format!(
        "ClusterName={CLUSTER_NAME}\nSlurmctldHost={first}\nMailProg=/bin/true\n\
         StateSaveLocation={dir}\nSlurmdSpoolDir={dir}/spool-%n\n\
         SlurmctldPidFile=/run/slurm/controller.pid\nSlurmdPidFile=/run/slurm/%n.pid\n\
         ProctrackType=proctrack/pgid\nTaskPlugin=task/none\nSlurmdParameters=config_overrides\n\
         SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\nGresTypes=gpu\n"
    );
    let mut gres = String::new();
    for (port, Node { name, cpus, mem_mib, gpus }) in (FIRST_PORT..).zip(nodes) {
        let kinds: Vec<_> =
            gpus.chunk_by(|one, next| one == next).map(|all| format!("gpu:{}:{}", all[0], all.len())).collect();
        let listed = if kinds.is_empty() { String::new() } else { format!("Gres={}", kinds.join(",")) };
        writeln!(
            conf,
            "NodeName={name} NodeAddr=127.0.0.1 Port={port} CPUs={cpus} CoresPerSocket={cpus} RealMemory={mem_mib} {listed}"
        )?;
        for (index, kind) in gpus.iter().enumerate() {
            let device: PathBuf = folder.join(format!("{name}-gpu{index}"));
            mknod(&device, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(1, 3))?;
            writeln!(gres, "NodeName={name} Name=gpu Type={kind} File={}", device.display())?;
        }
    }
    fs::write(folder.join("slurm.conf"), conf + settings + "\n")?;
    fs::write(folder.join("gres.conf"), gres)?;
    if settings.contains(ACCOUNTING) {
        fs::write(folder.join("slurmdbd.conf"), DATABASE)?;
        fs::set_permissions(folder.join("slurmdbd.conf"), fs::Permissions::from_mode(0o600))?;
    }
    Ok(fs::write(folder.join("cgroup.conf"), "CgroupPlugin=disabled\n")?)
}
