//! One machine: its hardware, clocks and disk, which outlast its daemon.

use peerq_gossip::{
    LARGE_CLUSTER, Member, NodeId, NodeKey, Now, Profile, Time, WallTime,
    journal::{Records, Writes},
};
use peerq_model::{Core, Gpu, Hardware, Machine};
use peerq_placement::COPIES;
use rand::Rng;

use super::{
    Rare,
    archive::Archive,
    daemon::Daemon,
    supervisor::Supervisor,
    world::{HostId, MS, Micros, World},
};

pub const GPU_MIB: u64 = 40 << 10;
/// Past this many nodes, each watches only some of the others.
const RING_SIZE: usize = 17;
const MILLION: u128 = 1_000_000;
const FIRST_WALL_MS: u64 = 1_800_000_000_000;

/// What is bought and plugged in.
#[derive(Clone, Debug)]
pub struct Shape {
    /// The cluster sees only what precedes a dot, so `a.2` is `a` reinstalled.
    pub name: String,
    pub cpus: u32,
    pub gpus: u32,
    /// It has the tool that moves a suspended job off its GPUs.
    pub lends_gpus: bool,
    pub zone: Option<String>,
    pub part_time: bool,
    /// Microseconds that its clock counts in a true second.
    pub clock_rate: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    /// It waits for a member to let it in.
    Joining,
    Member,
    /// It may go on running, unheard.
    Revoked,
    /// It runs from an old copy of its disk, and has not been told.
    RolledBack,
    /// It will never run again. Its disk is kept only for the referee.
    Gone,
}

pub struct Clock {
    rate: u64,
    /// The monotonic clock starts again at every power-on.
    pub powered_on: Micros,
    pub wall_offset_ms: i64,
}

pub struct Host {
    pub id: NodeId,
    pub shape: Shape,
    pub profile: Profile,
    pub hardware: Hardware,
    pub fate: Fate,
    pub introduction: Vec<Member>,
    pub clock: Clock,
    pub lost_power: Option<Micros>,
    pub disk: Records,
    pub archive: Archive,
    pub backup: Option<(Records, Archive)>,
    /// It said that it had handed everything over.
    pub has_left: bool,
    /// How many daemons it has started.
    pub life: u64,
    /// When it last knew of no node that could take a record, of only one, and of only two.
    pub last_with_takers: [Option<Micros>; COPIES],
    pub is_disk_full: bool,
    /// Its launches fail, as with a broken prolog.
    pub is_faulty: bool,
    /// The files and accounts of all users but root are out of reach, and a launch takes this long to find that out.
    pub outage: Option<Micros>,
    pub daemon: Option<Box<Daemon>>,
    pub supervisor: Supervisor,
}

impl Shape {
    /// Ordinary jobs take a GiB with each core. That leaves one core and one MiB for a canary, however busy it is.
    fn hardware(&self) -> Hardware {
        let gpu = |place| Gpu {
            uuid: format!("GPU-{}-{place}", self.name),
            kind: "a100".into(),
            mem_mib: GPU_MIB,
            ..Gpu::default()
        };
        let (cpus, mem_mib) = (self.cpus + 1, (u64::from(self.cpus) << 10) + 1);
        let gpus = (0..self.gpus).map(gpu).collect();
        let machine = Machine { cpus, mem_mib, gpus, can_lend_gpus: self.lends_gpus, ..Machine::default() };
        Hardware { machine, cores: (0..cpus).map(|id| Core { id, numa: id % 2 }).collect() }
    }
}

impl Clock {
    pub fn read(&self, now: Micros) -> Now {
        let counted = |span: Micros| (u128::from(span) * u128::from(self.rate) / MILLION) as u64;
        let wall = (FIRST_WALL_MS + counted(now) / MS).saturating_add_signed(self.wall_offset_ms);
        Now { time: Time(counted(now - self.powered_on) + 1), wall: WallTime(wall) }
    }

    /// The true time at which it first reads `time`.
    pub fn when(&self, time: Time) -> Micros {
        let span = (u128::from(time.0.saturating_sub(1)) * MILLION).div_ceil(self.rate.into());
        self.powered_on.saturating_add(span.try_into().unwrap_or(Micros::MAX))
    }
}

impl Host {
    pub fn is_member(&self) -> bool {
        self.fate == Fate::Member
    }

    /// Whether its power has been off for minutes.
    pub fn is_long_off(&self, now: Micros) -> bool {
        self.daemon.is_none() && self.lost_power.is_some_and(|since| now > since + 200_000 * MS)
    }

    pub fn store(&mut self, writes: Writes) {
        for (key, value) in writes {
            match value {
                Some(value) => self.disk.insert(key, value),
                None => self.disk.remove(&key),
            };
        }
    }
}

impl World {
    /// What a wall clock with no drift and no jump reads after this long.
    pub fn true_wall(&self, after: Micros) -> WallTime {
        WallTime(FIRST_WALL_MS + (self.now + after) / MS)
    }

    pub fn add_host(&mut self, shape: Shape) -> HostId {
        let key = NodeKey(self.dice.0.random());
        let profile = Profile {
            format: peerq_gossip::codec::FORMAT,
            unknown: Default::default(),
            key,
            name: shape.name.split('.').next().unwrap_or_default().into(),
            addresses: Vec::new(),
            release: String::new(),
            zone: shape.zone.clone(),
            part_time: shape.part_time,
        };
        self.by_id.insert(key.id(), self.hosts.len());
        if self.hosts.len() == RING_SIZE {
            self.note(Rare::Ring);
        }
        if self.hosts.len() == LARGE_CLUSTER {
            self.note(Rare::Large);
        }
        self.hosts.push(Host {
            id: key.id(),
            profile,
            hardware: shape.hardware(),
            fate: Fate::Joining,
            introduction: Vec::new(),
            clock: Clock { rate: shape.clock_rate, powered_on: self.now, wall_offset_ms: 0 },
            lost_power: None,
            disk: Records::new(),
            archive: Archive::default(),
            backup: None,
            has_left: false,
            life: 0,
            last_with_takers: [None; COPIES],
            is_disk_full: false,
            is_faulty: false,
            outage: None,
            daemon: None,
            supervisor: Supervisor::default(),
            shape,
        });
        self.hosts.len() - 1
    }
}
