//! Many real peers on the modelled network, played a millisecond at a time. Their own work takes no simulated time, so
//! the CPU time that it really took is counted apart.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use nix::time::{ClockId, clock_gettime};
use peerq_gossip::{Member, NodeId, NodeKey, Now, Profile, Random, Time, WallTime, codec, journal::Records};
use peerq_model::{
    Cause, Class, Command, Gpu, GpuNeeds, Hardware, Machine, Needs, Outcome, Payload, Request, Submission, Submitted,
    Token, User,
};
use peerq_placement::{ArchiveTask, Effect, Input, Peer};
use rand::{Rng, SeedableRng};

use super::network::{HEARTBEAT, Network, Tick};
use crate::idle_archive;

pub const GPUS_PER_NODE: usize = 8;
pub const SECOND: Tick = 1000;
const SYNC: Tick = 1;
const RUN_TIME: Tick = SECOND;
const DAWN: WallTime = WallTime(1_800_000_000_000);
const USERS: usize = 20;
/// The job names it by its hash. Copying it is no part of the peer's work, and is not counted.
const SCRIPT_BYTES: usize = 2000;
/// Nothing that is waited for takes nearly this long.
const PATIENCE: Tick = 60 * SECOND;

pub struct Cluster {
    pub now: Tick,
    pub random: Random,
    pub network: Network,
    pub peers: Vec<Peer>,
    /// What all the peers together have taken.
    pub cpu: Duration,
    pub jobs: Vec<Job>,
    /// The jobs that have started, in that order.
    pub started: Vec<usize>,
    ids: Vec<NodeId>,
    places: BTreeMap<NodeId, usize>,
    inboxes: Vec<Vec<Input>>,
    /// When each peer next has something to do, and when its sync is over.
    clocks: Vec<(Tick, Tick)>,
    arrivals: BTreeMap<Tick, Vec<(usize, Input)>>,
}

pub struct Job {
    pub origin: usize,
    pub submitted: Tick,
    pub started: Option<Tick>,
}

impl Cluster {
    /// Returns once every node knows every other's machine, and holds the same writes.
    pub fn start(nodes: usize, seed: u64) -> Result<Self> {
        let mut random = Random::seed_from_u64(seed);
        let member = |number: u32| {
            let (key, name) = (NodeKey(random.random()), format!("node{number}"));
            let (addresses, release) = (vec![((0x0a00_0000 + number).to_be_bytes(), 7070).into()], "0.1.0".into());
            let profile = Profile { addresses, ..Profile::new(key, name, release) };
            Member::admitted(profile, number, DAWN)
        };
        let members: Vec<Member> = (1..).take(nodes).map(member).collect();
        let (mut peers, mut inboxes) = (Vec::new(), Vec::new());
        for Member { profile, .. } in &members {
            // Each boots at a moment of its own, so that their rounds of pings do not fall together.
            let booted = moment(random.random_range(0..SECOND / 2));
            peers.push(Peer::recover(booted, random.random(), profile.clone(), members.clone(), &Records::new())?);
            inboxes.push(vec![
                Input::Hardware(hardware(&mut random)),
                Input::Supervised(BTreeSet::new()),
                idle_archive::loaded(),
            ]);
        }
        let ids: Vec<NodeId> = members.iter().map(Member::id).collect();
        let mut cluster = Self {
            now: SECOND / 2,
            random,
            network: Network::new(nodes),
            peers,
            cpu: Duration::ZERO,
            jobs: Vec::new(),
            started: Vec::new(),
            places: ids.iter().copied().zip(0..).collect(),
            ids,
            inboxes,
            clocks: vec![(0, 0); nodes],
            arrivals: BTreeMap::new(),
        };
        let mut effects = cluster.step_peers()?;
        // The first pings make the connections on which the first broadcasts travel.
        let pings: Vec<_> = effects.extract_if(.., |(.., effect)| matches!(effect, Effect::Send(..))).collect();
        pings.into_iter().try_for_each(|(node, at, effect)| cluster.perform(node, at, effect))?;
        cluster.network.heartbeat(cluster.now, &mut cluster.random);
        effects.into_iter().try_for_each(|(node, at, effect)| cluster.perform(node, at, effect))?;
        // Long enough for what was learnt to be stored, and for the advertisements of it to end.
        cluster.pass(5 * SECOND)?;
        cluster.pass_until("agreement", Self::agrees)?;
        Ok(cluster)
    }

    pub fn agrees(&self) -> bool {
        self.peers.windows(2).all(|pair| pair[0].gossip().digest() == pair[1].gossip().digest())
    }

    pub fn claims(&self) -> u64 {
        self.peers.iter().fold(0, |sum, peer| sum + peer.runner().next_claim().0)
    }

    pub fn give(&mut self, node: usize, input: Input) {
        self.inboxes[node].push(input);
    }

    /// A job of one GPU.
    pub fn submit(&mut self, origin: usize) {
        let (index, user) = (self.jobs.len(), origin % USERS);
        self.jobs.push(Job { origin, submitted: self.now, started: None });
        let needs = Needs { gpus: Some(GpuNeeds { count: 1, ..GpuNeeds::default() }), ..Needs::default() };
        let class = Class { needs, time_limit: Some(Duration::from_secs(3600)), ..Class::default() }.into();
        let workdir = format!("/home/user{user}/projects/experiment").into_bytes().into();
        let request = Request { name: index.to_string(), class, workdir, ..Request::default() };
        let command = Command::Script { body: vec![b':'; SCRIPT_BYTES].into(), arguments: Vec::new() };
        let payload = Arc::new(Payload { command, ..Payload::default() }.split().0);
        let submission = Submission { token: Token(index as u128), request, payload };
        self.give(
            origin,
            Input::Submit(User { name: format!("user{user}"), uid: 1000 + user as u32 }, submission.into()),
        );
    }

    pub fn pass(&mut self, span: Tick) -> Result<()> {
        (0..span).try_for_each(|_| self.tick())
    }

    pub fn pass_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) -> Result<()> {
        let began = self.now;
        while !holds(self) {
            ensure!(self.now < began + PATIENCE, "a minute has passed without {what}");
            self.tick()?;
        }
        Ok(())
    }

    pub fn tick(&mut self) -> Result<()> {
        self.now += 1;
        if self.now.is_multiple_of(HEARTBEAT) {
            self.network.heartbeat(self.now, &mut self.random);
        }
        self.arrivals.remove(&self.now).into_iter().flatten().for_each(|(node, input)| self.give(node, input));
        self.step_peers()?.into_iter().try_for_each(|(node, at, effect)| self.perform(node, at, effect))
    }

    /// Returns each effect with its node, and when its sync is over.
    fn step_peers(&mut self) -> Result<Vec<(usize, Tick, Effect)>> {
        let (began, now, mut effects) = (cpu_time()?, moment(self.now), Vec::new());
        for (node, (inbox, (due, free_at))) in self.inboxes.iter_mut().zip(&mut self.clocks).enumerate() {
            if self.now < *free_at || (inbox.is_empty() && self.now < *due) {
                continue;
            }
            let peer = &mut self.peers[node];
            mem::take(inbox).into_iter().for_each(|input| peer.handle(now, input));
            *free_at = self.now;
            let done = peer.commit(now, |_| {
                *free_at += SYNC;
                Ok(())
            });
            effects.extend(done.into_iter().map(|effect| (node, *free_at, effect)));
            *due = peer.next_deadline().0.div_ceil(1000);
        }
        self.cpu += cpu_time()?.saturating_sub(began);
        Ok(effects)
    }

    fn perform(&mut self, node: usize, at: Tick, effect: Effect) -> Result<()> {
        let mut arrive = |at, node, input| self.arrivals.entry(at).or_default().push((node, input));
        match effect {
            Effect::Send(to, message) => {
                let to = self.places[&to];
                let arrival = self.network.send(at, (node, to), codec::frame(&message).len());
                arrive(arrival, to, Input::Received(self.ids[node], message));
            }
            Effect::Broadcast(message) => {
                for (to, from, hops) in self.network.broadcast(node, codec::encode(&message).len()) {
                    arrive(at + hops, to, Input::Received(self.ids[from], message.clone()));
                }
            }
            Effect::Launch(launch) => {
                let job: usize = launch.info.request.name.parse()?;
                ensure!(self.jobs[job].started.replace(at).is_none(), "job {job} started twice");
                self.started.push(job);
                let outcome = Outcome { exit_code: Some(0), ..Cause::Exited.into() };
                arrive(at + 1, node, Input::Started(launch.claim));
                arrive(at + RUN_TIME, node, Input::Ended(launch.claim, outcome, None));
            }
            Effect::Archive(task) => {
                let done = match &task {
                    ArchiveTask::Offer(to, positions) if *to != self.ids[node] => {
                        let (to, batch) = (self.places[to], self.peers[node].unarchived(positions));
                        let offer = codec::encode(positions).len();
                        let legs =
                            [((node, to), offer), ((to, node), offer), ((node, to), codec::encode(&batch).len())];
                        let stored = legs.into_iter().fold(at, |at, (way, bytes)| self.network.send(at, way, bytes));
                        self.network.send(stored + SYNC, (to, node), offer)
                    }
                    _ => at + SYNC,
                };
                idle_archive::perform(self.ids[node], task)
                    .for_each(|(to, input)| arrive(done, self.places[&to], input));
            }
            Effect::Submitted(_, Submitted::Accepted { .. }) => {}
            Effect::Submitted(..) | Effect::Freeze(_) | Effect::Kill(_) | Effect::RolledBack(_) => {
                bail!("{effect:?}, though nothing has failed")
            }
            _ => {}
        }
        Ok(())
    }
}

fn moment(tick: Tick) -> Now {
    Now { time: Time(tick * 1000), wall: WallTime(DAWN.0 + tick) }
}

fn cpu_time() -> Result<Duration> {
    Ok(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)?.into())
}

fn hardware(random: &mut Random) -> Hardware {
    let gpu = |_| {
        let uuid = format!("GPU-{:036x}", random.random::<u128>());
        Gpu { uuid, kind: "a100-80gb".into(), mem_mib: 80 << 10, ..Gpu::default() }
    };
    let gpus = (0..GPUS_PER_NODE).map(gpu).collect();
    Hardware { machine: Machine { cpus: 64, mem_mib: 512 << 10, gpus, ..Machine::default() }, cores: Vec::new() }
}
