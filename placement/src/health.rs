//! What is amiss with jobs and links, as data. `status` puts it into words, and the simulator checks it against the truth.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use peerq_gossip::{Gossip, LARGE_CLUSTER, NodeId, Time};

use crate::{
    Shared,
    context::Context,
    model::{JobKey, JobNumber, LedgerFact, OnLost},
    policy::{Planner, is_grantable, keepers, open_targets},
};

const PLAN_INTERVAL: Duration = Duration::from_secs(5);
/// A job is overdue once so many plans in a row have started it. Fewer would report a busy moment.
const OVERDUE_AFTER_PLANS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Degradation {
    /// The ledgers of so many unfinished jobs are in this state, for want of these nodes.
    Ledgers { state: LedgerHealth, jobs: usize, absent: BTreeSet<NodeId> },
    /// No lease will end these jobs' attempts on a node that is down.
    Stranded(NodeId, BTreeSet<JobNumber>),
    /// These jobs are still pinned, though their ledgers are whole.
    Pinned(BTreeSet<JobNumber>),
    /// These jobs have room, and do not start.
    Overdue(BTreeSet<JobNumber>),
    /// That node answers only through the other.
    Relayed { node: NodeId, via: NodeId },
    /// These holders of the cluster's records do not have them all yet.
    CopyingRecords(BTreeSet<NodeId>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum LedgerHealth {
    /// It lost its majority to `forget`. It is rebuilt once every member answers, so those are the nodes that it wants.
    Rebuilding,
    NoQuorum,
    /// One more loss would stop it.
    NoSpare,
    /// It has a voter to spare, and fewer than the cluster could give it.
    Short,
}

/// Notices jobs that do not start, whatever the cause. It plans like a steward, and remembers what it would start.
#[derive(Default)]
pub(crate) struct Watchdog {
    next_plan: Time,
    /// Each job's version, and how many plans in a row have started it in that.
    planned: BTreeMap<JobKey, (u64, u32)>,
}

impl Watchdog {
    pub fn advance(&mut self, ctx: &Context) {
        if ctx.now.time < self.next_plan {
            return;
        }
        self.next_plan = ctx.now.time + PLAN_INTERVAL * ctx.gossip.size().div_ceil(LARGE_CLUSTER) as u32;
        let earlier = std::mem::take(&mut self.planned);
        if ctx.shared().queue.claimable().next().is_none() {
            return;
        }
        let mut planner = Planner::new(ctx.shared(), ctx.now.wall, open_targets(&ctx.gossip).collect(), None);
        planner.run(|job| is_grantable(&ctx.gossip, job));
        for job in planner.starts.iter().map(|start| start.job) {
            let before = earlier.get(&job.key).filter(|(version, _)| *version == job.version).map_or(0, |it| it.1);
            self.planned.insert(job.key, (job.version, before.saturating_add(1)));
        }
    }

    fn overdue(&self, shared: &Shared) -> BTreeSet<JobNumber> {
        let often = self.planned.iter().filter(|(_, (_, plans))| *plans >= OVERDUE_AFTER_PLANS);
        let unchanged =
            often.filter_map(|(key, (version, _))| shared.queue.get(*key).filter(|it| it.version == *version));
        unchanged.map(|job| job.info.number).collect()
    }
}

/// How many voters a ledger has while every member is up.
pub fn full_voters(gossip: &Gossip<Shared>) -> usize {
    let members = || gossip.members().current();
    keepers::voter_count(members().count(), members().filter(|it| !it.profile.part_time).count()).unwrap_or(1)
}

pub(crate) fn degradations(gossip: &Gossip<Shared>, watchdog: &Watchdog) -> Vec<Degradation> {
    let (shared, full) = (gossip.state(), full_voters(gossip));
    let mut ledgers: BTreeMap<LedgerHealth, (usize, BTreeSet<NodeId>)> = BTreeMap::new();
    let (mut stranded, mut pinned) = (BTreeMap::<NodeId, BTreeSet<JobNumber>>::new(), BTreeSet::new());
    for ledger in shared.open_ledgers() {
        let (jobs, trouble) = (shared.queue.unfinished_in(ledger.id).count(), ledger_health(gossip, ledger, full));
        let is_whole = trouble.is_none() && full > 1;
        // An origin leaves a ledger that has no quorum, so one with no job holds nothing up.
        if let Some((state, absent)) = trouble.filter(|(state, _)| jobs > 0 || *state > LedgerHealth::NoQuorum) {
            let sum = ledgers.entry(state).or_default();
            sum.0 += jobs;
            sum.1.extend(absent);
        }
        let unfinished = shared.queue.unfinished_in(ledger.id).filter_map(|key| shared.queue.get(key));
        for job in unfinished.filter(|job| !job.cancelled && !job.info.request.attached) {
            let waits = job.info.on_lost == OnLost::Wait || !job.info.may_rerun();
            for attempt in job.live.iter().filter(|attempt| waits || attempt.pinned) {
                if !gossip.is_up(attempt.runner) && !gossip.members().is_gone(attempt.runner) {
                    stranded.entry(attempt.runner).or_default().insert(job.info.number);
                } else if attempt.pinned && is_whole {
                    pinned.insert(job.info.number);
                }
            }
        }
    }
    let overdue = watchdog.overdue(shared);
    let relayed = gossip.detours().filter_map(|route| Some(Degradation::Relayed { node: route.to, via: route.via? }));
    (ledgers.into_iter().map(|(state, (jobs, absent))| Degradation::Ledgers { state, jobs, absent }))
        .chain(stranded.into_iter().map(|(node, jobs)| Degradation::Stranded(node, jobs)))
        .chain((!pinned.is_empty()).then_some(Degradation::Pinned(pinned)))
        .chain((!overdue.is_empty()).then_some(Degradation::Overdue(overdue)))
        .chain(relayed)
        .collect()
}

/// `None` for a ledger that has all its voters. `full` is from [`full_voters`].
pub fn ledger_health(gossip: &Gossip<Shared>, ledger: &LedgerFact, full: usize) -> Option<(LedgerHealth, Vec<NodeId>)> {
    let keepers = &ledger.keepers;
    let works = |node| gossip.is_up(node) && !gossip.cannot_write(node);
    let working = keepers.count_voters(works);
    let absent = || keepers.voters.iter().copied().filter(|&it| !works(it) && !gossip.members().is_gone(it)).collect();
    if !keepers.has_majority(|voter| !gossip.members().is_gone(voter)) {
        let members = gossip.members().current().map(|member| member.id());
        Some((LedgerHealth::Rebuilding, members.filter(|&member| !works(member)).collect()))
    } else if working < keepers.majority() {
        Some((LedgerHealth::NoQuorum, absent()))
    } else if working < full.max(keepers.voters.len()) {
        Some((if working == keepers.majority() { LedgerHealth::NoSpare } else { LedgerHealth::Short }, absent()))
    } else {
        None
    }
}
