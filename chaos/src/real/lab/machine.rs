//! One machine: its disk, clocks, network card, stand-in GPUs and processes.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::{
        signal::{Signal, kill},
        stat::{Mode, SFlag, makedev, mknod},
    },
    time::{ClockId, clock_gettime},
    unistd::Pid,
};

use super::{Client, Witness, cgroup::Cgroup, disk::Disk, eventually, switch, system, text, until};

pub const CORES: u32 = 4;
pub const GPUS: u32 = 2;

/// Set aside for local use, so no driver answers to it.
const STAND_IN_MAJOR: u64 = 120;
const FAKETIME: &str = "libfaketimeMT.so.1";
const NAMESPACES: [&str; 3] = ["net", "uts", "time"];
/// What the boot clock reads when the daemon first starts.
const BOOT_SECONDS: i64 = 5;

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Daemon,
    Supervisor,
}

pub struct Machine {
    pub client: Client,
    pub disk: Disk,
    /// Added to `peerq up`.
    pub options: Vec<String>,
    /// Whether [`Self::set_clock`] reaches the next daemon. It slows every reading of the wall clock.
    pub has_false_clock: bool,
    place: usize,
    dir: PathBuf,
    cgroup: Cgroup,
    daemon: Option<Child>,
    /// Whether the daemon has been asked to exit.
    is_stopping: bool,
}

/// The folder that holds libfaketime.
pub fn faketime() -> Option<PathBuf> {
    let multiarch = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let dirs = [&multiarch, "/usr/lib64", "/usr/lib", "/usr/local/lib"];
    dirs.into_iter().map(|dir| Path::new(dir).join("faketime")).find(|dir| dir.join(FAKETIME).exists())
}

/// The arguments of `tc`. A burst of less than 8 ms would keep a fast link from reaching its rate.
fn shaping(device: &str, kilobits_per_second: Option<u32>) -> String {
    let tbf = |rate: u32| format!("tbf rate {rate}kbit burst {} latency 300ms", rate.max(16 << 10));
    format!("qdisc replace dev {device} root {}", kilobits_per_second.map_or("pfifo".into(), tbf))
}

impl Machine {
    pub(super) fn build(
        root: &Path,
        name: &str,
        place: usize,
        cgroup: Cgroup,
        witness: &Witness,
        disk_bytes: u64,
    ) -> Result<Self> {
        let dir = root.join(name);
        fs::create_dir(&dir)?;
        cgroup.create()?;
        let mut config = File::create(dir.join("config.toml"))?;
        for gpu in 0..GPUS {
            let device = dir.join(format!("gpu{gpu}"));
            mknod(&device, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(STAND_IN_MAJOR, gpu.into()))?;
            writeln!(config, "[[gpu]]\ntype = \"stand-in\"\nmemory = \"16G\"\ndevices = [{device:?}]")?;
        }
        let disk = Disk::format(dir.join("disk"), disk_bytes)?;
        let (binary, work) = (root.join("peerq"), witness.dir.clone());
        let client = Client { name: name.into(), binary, dir: disk.mount.join("peerq"), work };
        let machine = Self {
            client,
            disk,
            options: Vec::new(),
            has_false_clock: false,
            place,
            dir,
            cgroup,
            daemon: None,
            is_stopping: false,
        };
        machine.set_clock(0)?;
        Ok(machine)
    }

    /// Starts the daemon in new namespaces, so that no connection survives and the boot clock begins again.
    pub fn boot(&mut self) -> Result<()> {
        NAMESPACES.iter().try_for_each(|kind| File::create(self.dir.join(kind)).map(drop))?;
        let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME)?.tv_sec();
        let (name, port, address) = (&self.client.name, self.port(), switch::address(self.place));
        let setup = format!(
            "echo {name} >/proc/sys/kernel/hostname && ip link set lo up &&
             ip link add eth0 address 02:00:00:00:00:{:02x} type veth peer name {port} netns {} &&
             ip address add {address}/24 dev eth0 && ip link set eth0 up",
            self.place + 1,
            nix::unistd::gettid(),
        );
        let (entrances, offset) = (self.entrances(), format!("--boottime={}", BOOT_SECONDS - uptime));
        let entrances = entrances.iter().map(String::as_str);
        system("unshare", &Vec::from_iter(entrances.chain([&offset, "--fork", "sh", "-c", &setup])))?;
        system("ip", &["link", "set", &port, "master", switch::BRIDGE, "up"])?;
        self.start_daemon()
    }

    pub fn start_daemon(&mut self) -> Result<()> {
        let mut command = Command::new("nsenter");
        command.args(self.entrances()).arg("env");
        if self.has_false_clock {
            // libfaketime garbles timers on the boot clock. The supervisor has those, and reads no wall clock; it
            // starts in another folder, where a relative path keeps the library from it.
            command.current_dir(faketime().context("libfaketime is gone")?).arg(format!("LD_PRELOAD=./{FAKETIME}"));
            command.env("FAKETIME_TIMESTAMP_FILE", self.dir.join("clock"));
            command.envs([("FAKETIME_NO_CACHE", "1"), ("FAKETIME_DONT_FAKE_MONOTONIC", "1"), ("NO_FAKE_STAT", "1")]);
        }
        command.arg(&self.client.binary).args(["up", "--cpus", &CORES.to_string(), "--mem", "4G", "--config"]);
        command.arg(self.dir.join("config.toml")).args(&self.options).env("PEERQ_DIR", &self.client.dir);
        // So that the host's real GPUs stay out of it.
        command.env("PEERQ_NVML_LIBRARY", self.dir.join("no-such-library"));
        let log = File::options().create(true).append(true).open(self.dir.join("log"))?;
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0);
        let doors = self.cgroup.dirs().iter().map(|dir| File::options().write(true).open(dir.join("cgroup.procs")));
        let doors = doors.collect::<Result<Vec<File>, _>>()?;
        // SAFETY: writing to an open file is safe between fork and exec.
        unsafe { command.pre_exec(move || doors.iter().try_for_each(|mut door| door.write_all(b"0"))) };
        self.daemon = Some(command.spawn()?);
        Ok(())
    }

    pub fn await_answer(&mut self) -> Result<()> {
        until("a node to answer", || Ok(self.has_exited() || self.client.ask(&["nodes"]).is_ok()))?;
        match self.exit_status() {
            Some(status) => bail!("the daemon of {} ended with {status}:\n{}", self.client.name, self.log()),
            None => Ok(()),
        }
    }

    /// How the daemon ended, if it has done so unasked and this is the first time of asking.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.daemon.as_mut().filter(|_| !self.is_stopping)?.try_wait().ok()??;
        self.daemon = None;
        Some(status)
    }

    /// The daemon's and the supervisor's, for a person who looks into a failure.
    pub fn log(&self) -> String {
        let supervisors = fs::read_dir(&self.client.dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let dirs = [self.dir.clone()].into_iter().chain(supervisors);
        dirs.filter_map(|dir| fs::read_to_string(dir.join("log")).ok()).collect()
    }

    /// The daemon and the supervisor, if the one answers and is connected to the other.
    pub fn processes(&self) -> Option<[Pid; 2]> {
        let (status, present) = (self.client.json(&["status"]).ok()?, self.cgroup.processes());
        let find = |key: &str| present.iter().copied().find(|pid| status[key] == pid.as_raw());
        Some([find("pid")?, find("supervisor_pid")?])
    }

    pub fn pid(&self, role: Role) -> Result<Pid> {
        let what = format!("{} to have a daemon and a supervisor", self.client.name);
        let [daemon, supervisor] = eventually(&what, || Ok(self.processes()))?;
        Ok(if matches!(role, Role::Daemon) { daemon } else { supervisor })
    }

    pub fn kill(&mut self, role: Role) -> Result<()> {
        kill(self.pid(role)?, Signal::SIGKILL)?;
        if matches!(role, Role::Daemon) { self.reap() } else { Ok(()) }
    }

    /// Every process stops at one instant, as when a lid closes.
    pub fn halt(&self) -> Result<()> {
        self.cgroup.freeze()
    }

    pub fn resume(&self) -> Result<()> {
        self.cgroup.thaw()
    }

    pub fn set_plugged(&self, is_plugged: bool) -> Result<()> {
        system("ip", &["link", "set", &self.port(), if is_plugged { "up" } else { "down" }])
    }

    /// Limits what the machine receives, with up to 300 ms of packets queued at the switch. `None` lifts the limit.
    pub fn limit_bandwidth(&self, kilobits_per_second: Option<u32>) -> Result<()> {
        system("tc", &Vec::from_iter(shaping(&self.port(), kilobits_per_second).split(' ')))
    }

    /// The same for what it sends, until it next boots.
    pub fn limit_sending(&self, kilobits_per_second: u32) -> Result<()> {
        let ([net, ..], line) = (self.entrances(), shaping("eth0", Some(kilobits_per_second)));
        system("nsenter", &Vec::from_iter([&net, "tc"].into_iter().chain(line.split(' '))))
    }

    /// All that the switch has received from it since it booted.
    pub fn sent_bytes(&self) -> Result<u64> {
        let output = Command::new("ip").args(["-json", "-stats", "link", "show", &self.port()]).output()?;
        let links: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        links[0]["stats64"]["rx"]["bytes"].as_u64().context("`ip` printed no count of bytes")
    }

    /// Kills every process. The others hear nothing of it, not even a closed connection.
    pub fn crash(&mut self) -> Result<()> {
        self.halt()?;
        system("ip", &["link", "delete", &self.port()])?;
        self.cgroup.kill()?;
        self.reap()?;
        NAMESPACES.iter().try_for_each(|kind| system("umount", &["--lazy", text(&self.dir.join(kind))?]))
    }

    /// As [`Self::crash`], and only synced bytes stay on the disk.
    pub fn cut_power(&mut self) -> Result<()> {
        self.halt()?;
        self.disk.lose_power()?;
        self.crash()
    }

    /// As an init system does it: TERM for the daemon, and when that has gone, the end of everything else.
    pub fn shut_down(&mut self) -> Result<()> {
        self.terminate()?;
        self.await_exit()?;
        self.crash()
    }

    /// Sends the daemon TERM, and returns at once. [`Self::await_exit`] must follow.
    pub fn terminate(&mut self) -> Result<()> {
        kill(self.pid(Role::Daemon)?, Signal::SIGTERM)?;
        self.is_stopping = true;
        Ok(())
    }

    pub fn await_exit(&mut self) -> Result<()> {
        until(&format!("the daemon of {} to shut down", self.client.name), || Ok(self.has_exited()))?;
        self.is_stopping = false;
        self.reap()
    }

    /// Makes every write to the files of the state folder fail, even through a descriptor that is already open.
    pub fn set_disk_failing(&self, is_failing: bool) -> Result<()> {
        let flag = if is_failing { "+i" } else { "-i" };
        let dir = text(&self.client.dir)?;
        system("find", &[dir, "-maxdepth", "1", "-type", "f", "-exec", "chattr", flag, "{}", "+"])?;
        // Otherwise a power cut just after the cure would bring the flags back, for good.
        system("sync", &["--file-system", dir])
    }

    /// For a machine that is off.
    pub fn wipe(&mut self) -> Result<()> {
        self.options.clear();
        Ok(fs::remove_dir_all(&self.client.dir)?)
    }

    /// Sets the daemon's wall clock this far from the true one.
    pub fn set_clock(&self, offset_s: i64) -> Result<()> {
        fs::write(self.dir.join("clock.new"), format!("{offset_s:+}\n"))?;
        Ok(fs::rename(self.dir.join("clock.new"), self.dir.join("clock"))?)
    }

    fn has_exited(&mut self) -> bool {
        self.daemon.as_mut().is_none_or(|daemon| daemon.try_wait().is_ok_and(|status| status.is_some()))
    }

    fn reap(&mut self) -> Result<()> {
        self.daemon.take().map(|mut daemon| daemon.wait()).transpose()?;
        Ok(())
    }

    fn port(&self) -> String {
        format!("port-{}", self.client.name)
    }

    /// Options that `unshare` and `nsenter` both take.
    fn entrances(&self) -> [String; 3] {
        NAMESPACES.map(|kind| format!("--{kind}={}", self.dir.join(kind).display()))
    }
}
