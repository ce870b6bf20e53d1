//! Starts one node's ranks. All of it runs in a step runner, as the job's user.

use std::{
    collections::BTreeMap,
    fs::File,
    hash::{BuildHasher, RandomState},
    io,
    net::{Ipv4Addr, Ipv6Addr, TcpListener, UdpSocket},
    ops::Range,
    os::{fd::BorrowedFd, unix::net::UnixStream},
    time::Duration,
};

use nix::{
    sys::{
        prctl,
        signal::{SigSet, Signal},
        stat::{Mode, umask},
    },
    unistd::{getppid, setpgid, setsid},
};

use peerq_model::Error;

use super::{
    mpi::RankLink,
    program::{CANNOT_EXECUTE, Program},
    routes::{self, RankPipes},
};
use crate::{
    error::{cannot, one_line},
    protocol::{Launch, ResourceLimit},
    step::{MAX_RANKS_PER_NODE, Rank, Ranks},
    sys::{self, Pid},
    terminal,
};

/// Below the ports that Linux gives to outgoing connections, one of which could take it before rank 0 listens.
const MASTER_PORTS: Range<u16> = 15_000..29_000;
const PORT_TRIES: u32 = 256;
/// Clear of the descriptors that shell scripts pick by hand.
const PMI_FD: i32 = 236;

/// What a rank inherits from its job.
#[derive(Default)]
pub struct JobSettings {
    /// `NAME=value` entries that override the client's.
    pub variables: Vec<Vec<u8>>,
    pub limits: Vec<(ResourceLimit, u64)>,
    pub grace: Duration,
}

pub struct Started {
    pub number: u32,
    pub pid: Pid,
    pub has_terminal: bool,
}

pub struct Prepared {
    pub ranks: Ranks,
    pub command: Launch,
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
        let programs: BTreeMap<_, _> =
            ranks.each.iter().map(|it| (it.argv.as_ref().map(|it| it.first()), it)).collect();
        programs.into_values().try_for_each(|rank| program(&command, rank, &settings.variables).map(drop))?;
        routes::prepare_files(&ranks)?;
        let reservation = ranks.each.iter().any(|rank| rank.number == 0).then(reserve_port).transpose()?;
        Ok(Self { ranks, command, reservation })
    }

    pub fn master_port(&self) -> Option<u16> {
        Some(self.reservation.as_ref()?.local_addr().ok()?.port())
    }

    /// Starts the rank that is number `local` on this node.
    pub fn start(
        &self,
        local: usize,
        master_port: u16,
        link: Option<RankLink>,
        settings: &JobSettings,
    ) -> io::Result<(Started, RankPipes)> {
        let rank = &self.ranks.each[local];
        let (streams, pipes) = routes::connect(&self.ranks, rank)?;
        let (has_terminal, step_runner) = (rank.terminal.is_some(), nix::unistd::getpid());
        let pid = sys::fork(None, |_| {
            let detached =
                become_rank(&streams, has_terminal, link.as_ref().map(|it| &it.socket)).map_err(cannot("start a rank"));
            let mut variables = self.variables(local, master_port, settings);
            variables.extend(
                link.iter().flat_map(|it| it.variables.iter().cloned().chain([format!("PMI_FD={PMI_FD}").into()])),
            );
            let error = match detached.and_then(|()| program(&self.command, rank, &variables)) {
                Ok(_) if getppid() != step_runner => return CANNOT_EXECUTE,
                Ok(program) => program.execute(&[&settings.limits[..], &self.ranks.resource_limits].concat()),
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

fn program(command: &Launch, rank: &Rank, variables: &[Vec<u8>]) -> Result<Program, Error> {
    match rank.argv.clone() {
        Some(argv) => Program::prepare(&Launch { argv, ..command.clone() }, None, variables),
        None => Program::prepare(command, None, variables),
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

fn become_rank(streams: &[File; 3], has_terminal: bool, pmi: Option<&UnixStream>) -> io::Result<()> {
    (0..).zip(streams).try_for_each(|(fd, stream)| sys::copy_fd(stream, fd))?;
    pmi.map_or(Ok(()), |socket| sys::copy_fd(socket, 3))?;
    // SAFETY: this is a forked child, which never returns to the values that own them. The socket is at 3 until then.
    unsafe {
        sys::close_from(4);
        pmi.map_or(Ok(()), |_| sys::copy_fd(BorrowedFd::borrow_raw(3), PMI_FD))?;
        libc::close(3);
    }
    let this = nix::unistd::Pid::from_raw(0);
    if has_terminal { setsid().and_then(|_| terminal::adopt()) } else { setpgid(this, this) }?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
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
