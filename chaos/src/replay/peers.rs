//! Real peers on a sound network, where a message or a sync takes a millisecond.
//!
//! Days of heartbeats would take hours to play. So whenever the cluster has gone quiet and nothing could start, the wall
//! clocks jump to the next submit or ending. Policy reads only those, and the protocol's timers only the monotonic ones.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use peerq_gossip::{Member, NodeId, NodeKey, Now, Profile, Random, Time, WallTime, journal::Records};
use peerq_model::{
    Cause, ClaimId, Command, Hardware, Machine, Outcome, Payload, Request, Submission, Submitted, Token, User,
};
use peerq_placement::{
    Effect, Input, Launch, Peer,
    policy::{Planner, open_targets},
};
use rand::{Rng, SeedableRng};

use super::trace::{DAWN, Job, Trace};
use crate::idle_archive;

const TICK: Duration = Duration::from_millis(1);
/// With no broadcast for this long, none is being gathered either.
const QUIET: Duration = Duration::from_millis(25);
const WARM_UP: Duration = Duration::from_secs(2);
/// Longer than any of the protocol's timers. A job that could start for this long and has not never will.
const STUCK: Duration = Duration::from_secs(60);
/// What a preempted job spends on its checkpoint and on loading it again.
const PREEMPTION_COST: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Run {
    /// Of its last attempt.
    pub start: WallTime,
    pub end: WallTime,
    pub preemptions: u32,
    /// The work that it has left, or had at its last start.
    left: Duration,
}

struct Host {
    peer: Peer,
    inbox: Vec<Input>,
    due: Time,
}

struct Cluster<'a> {
    jobs: &'a [Job],
    now: Now,
    hosts: Vec<Host>,
    by_id: BTreeMap<NodeId, usize>,
    last_news: Time,
    submitted: usize,
    runs: Vec<Run>,
    /// The job of each script that runs, by host and claim.
    scripts: BTreeMap<(usize, ClaimId), usize>,
    endings: BTreeSet<(WallTime, usize, ClaimId)>,
}

pub fn schedule(trace: &Trace, seed: u64) -> Result<Vec<Run>> {
    let mut cluster = Cluster::new(trace, seed)?;
    while cluster.now.time < Time::default() + WARM_UP {
        cluster.tick()?;
    }
    while let Some(next) = cluster.next_event() {
        cluster.now.wall = cluster.now.wall.max(next);
        cluster.settle()?;
    }
    ensure!(cluster.runs.iter().all(|run| run.end > WallTime(0)), "a job never ended");
    Ok(cluster.runs)
}

impl<'a> Cluster<'a> {
    fn new(Trace { machines, jobs }: &'a Trace, seed: u64) -> Result<Self> {
        let mut random = Random::seed_from_u64(seed);
        let now = Now { time: Time(1), wall: WallTime(DAWN.0 - 2 * WARM_UP.as_millis() as u64) };
        let member = |number| {
            let (key, name) = (NodeKey(random.random()), format!("node{number}"));
            let profile = Profile::new(key, name, String::new());
            Member::admitted(profile, number, now.wall)
        };
        let members: Vec<Member> = (1..).take(machines.len()).map(member).collect();
        let host = |(member, machine): (&Member, &Machine)| {
            let peer = Peer::recover(now, random.random(), member.profile.clone(), members.clone(), &Records::new())?;
            let hardware = Input::Hardware(Hardware { machine: machine.clone(), cores: Vec::new() });
            let inbox = vec![hardware, Input::Supervised(BTreeSet::new()), idle_archive::loaded()];
            Ok(Host { peer, inbox, due: now.time })
        };
        Ok(Self {
            jobs,
            now,
            hosts: members.iter().zip(machines).map(host).collect::<Result<_>>()?,
            by_id: members.iter().map(Member::id).zip(0..).collect(),
            last_news: now.time,
            submitted: 0,
            runs: jobs.iter().map(|job| Run { left: job.run_time, ..Run::default() }).collect(),
            scripts: BTreeMap::new(),
            endings: BTreeSet::new(),
        })
    }

    fn next_event(&self) -> Option<WallTime> {
        let arrival = self.jobs.get(self.submitted).map(|job| job.submitted);
        arrival.into_iter().chain(self.endings.first().map(|ending| ending.0)).min()
    }

    fn settle(&mut self) -> Result<()> {
        let began = self.now.time;
        loop {
            self.last_news = self.now.time;
            while self.now.time.since(self.last_news) < QUIET {
                self.tick()?;
                ensure!(self.now.time.since(began) < STUCK, "the cluster does not settle");
            }
            let gossip = self.hosts[0].peer.gossip();
            let mut planner = Planner::new(gossip.state(), self.now.wall, open_targets(gossip).collect(), None);
            planner.run(|_| true);
            if planner.starts.is_empty() && planner.evictions.is_empty() {
                return Ok(());
            }
        }
    }

    fn tick(&mut self) -> Result<()> {
        self.now = Now { time: self.now.time + TICK, wall: self.now.wall + TICK };
        while self.next_event().is_some_and(|next| next <= self.now.wall) {
            self.last_news = self.now.time;
            match self.endings.first().copied().filter(|ending| ending.0 <= self.now.wall) {
                Some((_, host, claim)) => {
                    self.endings.pop_first();
                    self.scripts.remove(&(host, claim)).into_iter().for_each(|job| self.runs[job].end = self.now.wall);
                    let outcome = Outcome { exit_code: Some(0), ..Cause::Exited.into() };
                    self.hosts[host].inbox.push(Input::Ended(claim, outcome, None));
                }
                None => self.submit_next(),
            }
        }
        let (now, mut effects) = (self.now, Vec::new());
        for (place, host) in
            self.hosts.iter_mut().enumerate().filter(|(_, it)| !it.inbox.is_empty() || it.due <= now.time)
        {
            mem::take(&mut host.inbox).into_iter().for_each(|input| host.peer.handle(now, input));
            effects.extend(host.peer.commit(now, |_| Ok(())).into_iter().map(|effect| (place, effect)));
            host.due = host.peer.next_deadline();
        }
        effects.into_iter().try_for_each(|(host, effect)| self.perform(host, effect))
    }

    /// Each user has an origin of their own.
    fn submit_next(&mut self) {
        let (index, job) = (self.submitted, &self.jobs[self.submitted]);
        self.submitted += 1;
        let user = User { name: job.class.payer.user.clone(), uid: 1000 + job.user as u32 };
        let (name, class) = (index.to_string(), job.class.clone());
        let request = Request { name, class, workdir: b"/".to_vec().into(), ..Request::default() };
        let command = Command::Program(vec![b"train".to_vec().into()]);
        let payload = Arc::new(Payload { command, ..Payload::default() }.split().0);
        let submission = Submission { token: Token(index as _), request, payload };
        let origin = job.user % self.hosts.len();
        self.hosts[origin].inbox.push(Input::Submit(user, submission.into()));
    }

    fn perform(&mut self, host: usize, effect: Effect) -> Result<()> {
        let from = self.hosts[host].peer.gossip().me().id();
        match effect {
            Effect::Send(to, message) => self.hosts[self.by_id[&to]].inbox.push(Input::Received(from, message)),
            Effect::Broadcast(message) => {
                self.last_news = self.now.time;
                let others = self.hosts.iter_mut().enumerate().filter(|(other, _)| *other != host);
                others.for_each(|(_, other)| other.inbox.push(Input::Received(from, message.clone())));
            }
            Effect::Archive(task) => {
                idle_archive::perform(from, task).for_each(|(to, input)| self.hosts[self.by_id[&to]].inbox.push(input));
            }
            Effect::Launch(launch) => self.launch(host, &launch)?,
            Effect::Stop(claim, _) | Effect::Kill(claim) => self.stop(host, claim),
            Effect::Submitted(_, Submitted::Accepted { .. }) => {}
            Effect::Submitted(_, other) => bail!("a submit was not accepted: {other:?}"),
            _ => {}
        }
        Ok(())
    }

    fn launch(&mut self, host: usize, launch: &Launch) -> Result<()> {
        self.hosts[host].inbox.push(Input::Started(launch.claim));
        if !launch.is_placeholder {
            let index: usize = launch.info.request.name.parse()?;
            let run = &mut self.runs[index];
            ensure!(mem::replace(&mut run.start, self.now.wall) == WallTime(0), "job {index} started twice");
            self.scripts.insert((host, launch.claim), index);
            self.endings.insert((run.start + run.left, host, launch.claim));
        }
        Ok(())
    }

    /// A script is stopped by a preemption, and the other nodes of a multi-node job once its script has ended.
    fn stop(&mut self, host: usize, claim: ClaimId) {
        let script = self.scripts.remove(&(host, claim));
        if let Some(run) = script.map(|job| &mut self.runs[job]) {
            let due = mem::take(&mut run.start) + run.left;
            self.endings.remove(&(due, host, claim));
            (run.left, run.preemptions) = (due.since(self.now.wall) + PREEMPTION_COST, run.preemptions + 1);
        }
        let outcome = Outcome { exit_code: script.map(|_| 143), ..Cause::Cancelled.into() };
        self.hosts[host].inbox.push(Input::Ended(claim, outcome, None));
    }
}
