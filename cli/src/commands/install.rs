//! `peerq install` and `peerq uninstall`

use std::{
    env,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, bail};
use clap::Args;
use peerq_api::{ClientError, request};
use peerq_model::{Error, text::counted};
use peerq_node::{Enrolment, Options};

use super::{
    systemd_unit as unit,
    up::{Down, Up},
};
use crate::{
    client::{Daemon, SYSTEM_DIR},
    output::remark,
};

const PACKAGED_PROGRAM: &str = "/usr/bin/peerq";
const COPIED_PROGRAM: &str = "/usr/local/bin/peerq";

#[derive(Args)]
#[command(after_help = "Run it again to upgrade, or to change options. Jobs keep running meanwhile.")]
pub struct Install {
    #[command(flatten)]
    up: Up,
    /// Drop the --cpus, --mem, --config, --http and --http-host that an earlier install was given
    #[arg(long)]
    reset_options: bool,
}

#[derive(Args)]
pub struct Uninstall {
    /// Cancel the jobs that run here. Without it, nothing is uninstalled while a job runs here
    #[arg(long)]
    cancel_jobs: bool,
}

impl Install {
    pub fn run(self) -> Result<ExitCode> {
        check_machine("install")?;
        let options = self.up.options()?;
        let former = fs::read_to_string(unit::PATH).ok();
        let stated = unit::quote(&start_options(&options)?)?;
        // An upgrade that dropped `--config` would let any job open the declared GPUs.
        let kept = former.as_deref().filter(|_| !self.reset_options).map_or("", unit::options_in);
        let words = unit::merge_options(kept, &stated);
        // The packages run the same check, at a time when they have no new program to ask.
        let check = Command::new("/bin/sh").args(["-c", include_str!("../../../packaging/preinstall")]).status();
        if !check.context("cannot run /bin/sh")?.success() {
            return Ok(ExitCode::FAILURE);
        }
        if former.is_some() {
            systemctl(&["stop", unit::NAME])?;
        }
        // Joining here keeps the ticket out of the unit, the journal and the disk.
        let has_ticket = options.join.is_some();
        let prepared = peerq_node::enrol(options).and_then(|enrolment| {
            let text = unit::text(install_program()?, &words);
            replace(unit::PATH, 0o644, text.as_bytes()).map(|()| enrolment)
        });
        if prepared.is_err() && former.is_some() {
            systemctl(&["start", unit::NAME]).unwrap_or_else(remark);
        }
        let enrolment = prepared?;
        for words in [&["daemon-reload"][..], &["enable", unit::NAME], &["start", unit::NAME]] {
            systemctl(words)?;
        }
        report(&enrolment, has_ticket);
        Ok(ExitCode::SUCCESS)
    }
}

impl Uninstall {
    pub fn run(self) -> Result<ExitCode> {
        check_machine("uninstall")?;
        if !Path::new(unit::PATH).exists() {
            remark(format_args!("there is no {}, so there is nothing to undo", unit::PATH));
            return Ok(ExitCode::SUCCESS);
        }
        match running_jobs()? {
            0 => {}
            _ if self.cancel_jobs => drop(Down { cancel_jobs: true }.run()?),
            count => bail!(
                Error::invalid(format!("this node still runs {}", counted(count, "job")))
                    .remedy("`peerq drain` and wait, or `peerq uninstall --cancel-jobs`")
            ),
        }
        systemctl(&["stop", unit::NAME])?;
        systemctl(&["disable", unit::NAME])?;
        fs::remove_file(unit::PATH).with_context(|| format!("cannot remove {}", unit::PATH))?;
        systemctl(&["daemon-reload"])?;
        remark(format_args!(
            "removed {}; the program and {SYSTEM_DIR} are kept, and `peerq install` resumes from there",
            unit::NAME
        ));
        Ok(ExitCode::SUCCESS)
    }
}

fn check_machine(command: &str) -> Result<(), Error> {
    if !nix::unistd::geteuid().is_root() {
        let remedy = format!("`sudo peerq {command}`; `peerq up` runs a node of your own without root");
        Err(Error::denied(format!("only root may {command} a node")).remedy(remedy))
    } else if !Path::new("/run/systemd/system").is_dir() {
        let remedy = "have its own init start `peerq up`, which stays in the foreground";
        Err(Error::invalid("systemd does not run this machine").remedy(remedy))
    } else if Daemon::dir_for_up()? != Path::new(SYSTEM_DIR) {
        let cause = format!("an installed node lives in {SYSTEM_DIR}, where every user finds it");
        Err(Error::invalid(cause).remedy("again without PEERQ_DIR"))
    } else {
        Ok(())
    }
}

/// The options that a node must be given at each start.
fn start_options(options: &Options) -> Result<Vec<String>> {
    let config = options.config.as_deref().map(std::path::absolute).transpose()?;
    let config = config.as_deref().map(|path| path.to_str().context("the config file's path is not UTF-8; rename it"));
    let words = [
        options.cpus.map(|cpus| format!("--cpus={cpus}")),
        options.mem_mib.map(|mib| format!("--mem={mib}M")),
        config.transpose()?.map(|path| format!("--config={path}")),
        options.http.map(|address| format!("--http={address}")),
    ];
    Ok(words.into_iter().flatten().chain(options.http_hosts.iter().map(|host| format!("--http-host={host}"))).collect())
}

/// Root must not run at each boot a file that a user could replace, and every user must be able to run it.
fn install_program() -> Result<&'static str> {
    let own = env::current_exe().context("cannot find this binary")?;
    if let Some(place) = [PACKAGED_PROGRAM, COPIED_PROGRAM].into_iter().find(|place| own == Path::new(place)) {
        return Ok(place);
    }
    replace(COPIED_PROGRAM, 0o755, File::open("/proc/self/exe")?)?;
    remark(format_args!("copied this program to {COPIED_PROGRAM}"));
    Ok(COPIED_PROGRAM)
}

/// By renaming, so that a crash leaves a whole file, and a supervisor that runs the old one is undisturbed.
fn replace(path: &str, mode: u32, mut content: impl Read) -> Result<()> {
    let draft = format!("{path}.new");
    let written = File::create(&draft).and_then(|mut file| {
        io::copy(&mut content, &mut file)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()
    });
    let renamed = written.and_then(|()| fs::rename(&draft, path)).inspect_err(|_| drop(fs::remove_file(&draft)));
    let remedy = "check that its folder exists, is writable and has room";
    Ok(renamed.map_err(|error| Error::failed(format!("cannot write {path}: {error}")).remedy(remedy))?)
}

fn systemctl(words: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").args(words).output().context("cannot run systemctl; check PATH")?;
    if !output.status.success() {
        let error = Error::failed(String::from_utf8_lossy(&output.stderr).trim()).remedy("`journalctl -u peerq`");
        bail!(error.within(format!("`systemctl {}` failed", words.join(" "))));
    }
    Ok(())
}

fn running_jobs() -> Result<u32> {
    match Daemon::at(SYSTEM_DIR.into()).call(&request::GetStatus) {
        Ok(status) => {
            let here = status.nodes.iter().find(|node| node.name == status.node && status.dir == SYSTEM_DIR);
            Ok(here.map_or(0, |node| node.jobs))
        }
        Err(error @ ClientError::Stalled(_)) => Err(error.into()),
        _ => Ok(0),
    }
}

fn report(Enrolment { name, listen, is_new }: &Enrolment, has_ticket: bool) {
    let how = match (is_new, has_ticket) {
        (true, true) => "joined the cluster",
        (true, false) => "founded a cluster",
        (false, true) => "is already in the ticket's cluster, and took its peers' addresses from it",
        (false, false) => "resumed",
    };
    remark(format_args!("{name} {how}; it runs as {} and starts at boot", unit::NAME));
    if let Some(port) = listen.map(|address| address.port()) {
        remark(format_args!(
            "open TCP port {port} to the other nodes: `ufw allow {port}/tcp`, or `firewall-cmd --permanent \
             --add-port={port}/tcp && firewall-cmd --reload`"
        ));
        remark("every local user can now submit; `peerq invite` prints a ticket for another machine");
    }
}
