//! Starts one node's ranks. All of it runs in a step runner, as the job's user.

use std::{
    fs::File,
    hash::{BuildHasher, RandomState},
    io,
    net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket},
    ops::Range,
};

use nix::{
    sys::{
        prctl,
        resource::{Resource, setrlimit},
        signal::{SigSet, Signal},
        stat::{Mode, umask},
    },
    unistd::{getppid, setpgid, setsid},
};

use peerq_model::Error;

use super::{
    program::Program,
    routes::{self, RankPipes},
};
use crate::{
    error::{cannot, one_line},
    protocol::Launch,
    step::{MAX_RANKS_PER_NODE, Ranks},
    sys::{self, Pid},
    terminal,
};

/// Below the ports that Linux gives to outgoing connections, one of which could take it before rank 0 listens.
const MASTER_PORTS: Range<u16> = 15_000..29_000;
const PORT_TRIES: u32 = 256;
/// What a shell returns for a command that it cannot run.
const CANNOT_EXECUTE: i32 = 127;

/// What a rank inherits from its job.
#[derive(Default)]
pub struct JobSettings {
    /// `NAME=value` entries that override the client's.
    pub variables: Vec<Vec<u8>>,
    /// The soft and the hard limit.
    pub open_files: (u64, u64),
}

pub struct Started {
    pub number: u32,
    pub pid: Pid,
    pub has_terminal: bool,
}

pub struct Prepared {
    pub ranks: Ranks,
    command: Launch,
    /// Holds the UDP port of the same number, which keeps other steps from choosing it.
    reservation: Option<UdpSocket>,
}

impl Prepared {
    /// Finds what would keep the ranks from starting, and enters their folder.
    pub fn new(mut ranks: Ranks, settings: &JobSettings) -> Result<Self, Error> {
        let fits = ranks.each.iter().all(|rank| rank.number < ranks.world_size);
        if !fits || !(1..=MAX_RANKS_PER_NODE as usize).contains(&ranks.each.len()) {
            return Err(Error::invalid(format!("a step must have 1 to {MAX_RANKS_PER_NODE} ranks on each node")));
        }
        umask(Mode::from_bits_truncate(ranks.umask & 0o777));
        let workdir = sys::path(&ranks.workdir);
        let entered = sys::absolute(workdir).and_then(std::env::set_current_dir);
        entered.map_err(cannot(format_args!("enter the folder {}", workdir.display())))?;
        let (argv, env) = (std::mem::take(&mut ranks.argv), std::mem::take(&mut ranks.env));
        let command = Launch { argv, env, ..Launch::default() };
        Program::prepare(&command, None, &settings.variables)?;
        routes::prepare_files(&ranks)?;
        let reservation = ranks.each.iter().any(|rank| rank.number == 0).then(reserve_port).transpose()?;
        Ok(Self { ranks, command, reservation })
    }

    pub fn master_port(&self) -> Option<u16> {
        Some(self.reservation.as_ref()?.local_addr().ok()?.port())
    }

    /// Starts the rank that is number `local` on this node.
    pub fn start(&self, local: usize, master_port: u16, settings: &JobSettings) -> io::Result<(Started, RankPipes)> {
        let rank = &self.ranks.each[local];
        let (streams, pipes) = routes::connect(&self.ranks, rank)?;
        let (has_terminal, step_runner) = (rank.terminal.is_some(), nix::unistd::getpid());
        let pid = sys::fork(None, |_| {
            let detached = become_rank(&streams, has_terminal, settings).map_err(cannot("start a rank"));
            let variables = self.variables(local, master_port, settings);
            let error = match detached.and_then(|()| Program::prepare(&self.command, None, &variables)) {
                Ok(_) if getppid() != step_runner => return CANNOT_EXECUTE,
                Ok(program) => program.execute(),
                Err(error) => error,
            };
            sys::log(format_args!("{}", one_line(error)));
            CANNOT_EXECUTE
        })?;
        // Both sides do it, so that the group is there for a signal whichever runs first. But the leader of a group
        // cannot start the session that a terminal needs.
        if !has_terminal {
            let _ = setpgid(nix::unistd::Pid::from_raw(pid), nix::unistd::Pid::from_raw(pid));
        }
        Ok((Started { number: rank.number, pid, has_terminal }, pipes))
    }

    /// Of two equal names the later wins. Call it in the rank's own process.
    fn variables(&self, local: usize, master_port: u16, settings: &JobSettings) -> Vec<Vec<u8>> {
        let (ranks, rank) = (&self.ranks, &self.ranks.each[local]);
        let own = [
            format!("RANK={}", rank.number),
            format!("LOCAL_RANK={local}"),
            format!("WORLD_SIZE={}", ranks.world_size),
            format!("LOCAL_WORLD_SIZE={}", ranks.each.len()),
            format!("NODE_RANK={}", ranks.node_rank),
            format!("MASTER_ADDR={}", ranks.master),
            format!("MASTER_PORT={master_port}"),
        ];
        let mut added: Vec<String> = own.iter().map(|entry| format!("PEERQ_{entry}")).collect();
        added.extend(own.into_iter().filter(|_| ranks.sets_plain_names));
        added.extend(ranks.variables.iter().chain(&rank.variables).map(|(name, value)| format!("{name}={value}")));
        added.extend(ranks.pid_variable.iter().map(|name| format!("{name}={}", std::process::id())));
        added.extend(rank.gpus.iter().flat_map(|gpus| settings.variables.iter().filter_map(|it| narrow(it, gpus))));
        settings.variables.iter().cloned().chain(added.into_iter().map(String::into_bytes)).collect()
    }
}

/// What a variable that lists the job's GPUs becomes, for a rank that has those in these places.
fn narrow(entry: &[u8], places: &[u32]) -> Option<String> {
    let (name, list) = str::from_utf8(entry).ok()?.split_once('=')?;
    let all: Vec<&str> = list.split(',').filter(|gpu| !gpu.is_empty()).collect();
    let own: Vec<&str> = match name {
        "CUDA_VISIBLE_DEVICES" | "ROCR_VISIBLE_DEVICES" => {
            places.iter().filter_map(|place| all.get(*place as usize).copied()).collect()
        }
        // It counts within what ROCr lets through.
        "HIP_VISIBLE_DEVICES" => all.into_iter().take(places.len()).collect(),
        _ => return None,
    };
    Some(format!("{name}={}", own.join(",")))
}

fn become_rank(streams: &[File; 3], has_terminal: bool, settings: &JobSettings) -> io::Result<()> {
    (0..).zip(streams).try_for_each(|(fd, stream)| sys::copy_fd(stream, fd))?;
    // SAFETY: this is a forked child, which never returns to the values that own them.
    unsafe { sys::close_from(3) };
    let this = nix::unistd::Pid::from_raw(0);
    if has_terminal { setsid().and_then(|_| terminal::adopt()) } else { setpgid(this, this) }?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    setrlimit(Resource::RLIMIT_NOFILE, settings.open_files.0, settings.open_files.1)?;
    Ok(SigSet::empty().thread_set_mask()?)
}

fn reserve_port() -> Result<UdpSocket, Error> {
    // Every step runner inherits the same keys from the supervisor, so its own id must tell it apart.
    let random = RandomState::new();
    let reserve = |attempt| {
        let port =
            MASTER_PORTS.start + (random.hash_one((std::process::id(), attempt)) % MASTER_PORTS.len() as u64) as u16;
        let reservation = UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).ok()?;
        drop(TcpListener::bind((Ipv4Addr::UNSPECIFIED, port)).ok()?);
        let over_v6 = TcpListener::bind((Ipv6Addr::UNSPECIFIED, port));
        (!over_v6.is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse)).then_some(reservation)
    };
    let none_free = || Error::unavailable(format!("no port in {MASTER_PORTS:?} is free for MASTER_PORT"));
    (0..PORT_TRIES).find_map(reserve).ok_or_else(none_free)
}
