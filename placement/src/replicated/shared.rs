//! Everything that placement gossips: inventories, ledgers, the queue, usage and settings. Any of it may be stale.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crdts::{CvRDT, LWWReg};
use peerq_gossip::{
    NodeId, State,
    codec::{Unknown, supersedes},
};
use serde::{Deserialize, Serialize};

use crate::{
    Queue, SettingKey, Settings,
    model::{
        GpuReading, GpuTime, JobKey, LedgerFact, LedgerId, Load, Machine, Payer, Position, Positions, RuleKind, Spent,
        Summary, TaskPage, Topic,
    },
    replicated::{pruned::Pruned, queue::Amended, settings::Register},
};

/// A value that one node alone writes, marked with its generation and a count within that.
pub type SingleWriter<T> = LWWReg<Arc<T>, (u32, u64)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fact {
    Machine(NodeId, SingleWriter<Machine>),
    Load(NodeId, SingleWriter<Load>),
    Readings(NodeId, SingleWriter<Vec<GpuReading>>),
    Job(Arc<Summary>),
    Cancel(JobKey),
    Ledger(LedgerFact),
    Setting(Register),
    Tasks(Arc<TaskPage>),
    Amendment(JobKey, Amended),
    Spent(NodeId, Payer, SingleWriter<Spent>),
    Pruned(Pruned),
    Archive(NodeId, SingleWriter<ArchiveFact>),
    GpuTime(NodeId, BudgetOwner, SingleWriter<GpuTime>),
}

/// A user or an account, by name.
pub type BudgetOwner = (RuleKind, String);

/// What a node says of its records. Most nodes have nothing to say.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ArchiveFact {
    /// The records in its own stream have lower numbers than this.
    pub own_records: u64,
    /// So many at the start of that stream are the history that format 1 kept on it.
    pub migrated_records: u64,
    /// It is a holder, and has all the records.
    pub is_complete: bool,
    /// Its disk has only the room that is kept for the ledgers, so it refuses new jobs.
    pub is_disk_full: bool,
    pub unknown: Unknown,
}

/// Facts are published in this order, so a ledger's tombstone follows its jobs' outcomes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum FactKey {
    Machine(NodeId),
    Load(NodeId),
    Readings(NodeId),
    Spent(NodeId, Box<Payer>),
    Tasks(JobKey, u16),
    Job(JobKey),
    Cancel(JobKey),
    Amendment(JobKey, Topic),
    Ledger(LedgerId),
    Setting(Box<SettingKey>),
    Pruned(u64),
    Archive(NodeId),
    GpuTime(NodeId, Box<BudgetOwner>),
}

impl FactKey {
    /// The ledger that the fact is pruned with.
    pub fn ledger(&self) -> Option<LedgerId> {
        match self {
            Self::Job(job) | Self::Tasks(job, _) | Self::Cancel(job) | Self::Amendment(job, _) => Some(job.ledger),
            Self::Ledger(id) => Some(*id),
            _ => None,
        }
    }
}

/// What merges have changed since the peer last looked.
#[derive(Default)]
pub struct Changes {
    pub inventories: bool,
    pub settings: bool,
    pub jobs: BTreeSet<JobKey>,
    /// The jobs that were cancelled or amended.
    pub amended: Vec<JobKey>,
    pub ledgers: BTreeSet<LedgerId>,
}

impl Changes {
    pub fn is_empty(&self) -> bool {
        !self.inventories
            && !self.settings
            && self.jobs.is_empty()
            && self.amended.is_empty()
            && self.ledgers.is_empty()
    }
}

#[derive(Default)]
pub struct Shared {
    pub queue: Queue,
    pub settings: Settings,
    machines: BTreeMap<NodeId, SingleWriter<Machine>>,
    loads: BTreeMap<NodeId, SingleWriter<Load>>,
    readings: BTreeMap<NodeId, SingleWriter<Vec<GpuReading>>>,
    ledgers: BTreeMap<LedgerId, LedgerFact>,
    spent: BTreeMap<Payer, BTreeMap<NodeId, SingleWriter<Spent>>>,
    archives: BTreeMap<NodeId, SingleWriter<ArchiveFact>>,
    gpu_times: BTreeMap<BudgetOwner, BTreeMap<NodeId, SingleWriter<GpuTime>>>,
    covered: Vec<FactKey>,
    pub(crate) changes: Changes,
}

impl Shared {
    pub fn machine(&self, node: NodeId) -> Option<&Machine> {
        self.machines.get(&node).map(|own| &*own.val)
    }

    pub fn load(&self, node: NodeId) -> Option<&Load> {
        self.loads.get(&node).map(|own| &*own.val)
    }

    pub fn inventories(&self) -> impl Iterator<Item = (&Machine, &Load)> {
        self.loads.iter().filter_map(|(node, load)| Some((self.machine(*node)?, &*load.val)))
    }

    pub fn readings(&self, node: NodeId) -> &[GpuReading] {
        self.readings.get(&node).map_or(&[], |own| &own.val)
    }

    /// What each payer's ended attempts have used, node by node.
    pub fn spending(&self) -> impl Iterator<Item = (&Payer, impl Iterator<Item = Spent>)> {
        self.spent.iter().map(|(payer, nodes)| (payer, nodes.values().map(|own| *own.val)))
    }

    pub fn spent(&self, node: NodeId, payer: &Payer) -> Option<&SingleWriter<Spent>> {
        self.spent.get(payer)?.get(&node)
    }

    pub fn gpu_time(&self, node: NodeId, owner: &BudgetOwner) -> Option<&SingleWriter<GpuTime>> {
        self.gpu_times.get(owner)?.get(&node)
    }

    /// From every node, including those that have gone.
    pub fn gpu_times(&self, owner: &BudgetOwner) -> impl Iterator<Item = &GpuTime> + use<'_> {
        self.gpu_times.get(owner).into_iter().flat_map(|nodes| nodes.values().map(|own| &*own.val))
    }

    pub fn archive(&self, node: NodeId) -> Option<&ArchiveFact> {
        self.archives.get(&node).map(|own| &*own.val)
    }

    /// As the node last said, even if it is down now.
    pub fn has_all_records(&self, node: NodeId) -> bool {
        self.archive(node).is_some_and(|fact| fact.is_complete)
    }

    /// The positions of the audit records, which are in each node's own stream after what it migrated.
    pub fn audit_positions(&self) -> Positions {
        let own = self.archives.iter().map(|(&node, fact)| (Position::stream_of(node), &fact.val));
        own.map(|(stream, fact)| Position::range(stream, fact.migrated_records..fact.own_records)).collect()
    }

    /// The positions at which there are, or were, records. An archive that covers them has all that this node knows of.
    pub fn expected_records(&self) -> Positions {
        let retired = self.retired_ledgers().map(|ledger| Position::of_ledgers(ledger.id, ledger.id));
        let own =
            self.archives.iter().map(|(&node, it)| Position::range(Position::stream_of(node), 0..it.val.own_records));
        self.queue.record_positions().chain(retired).chain(own).collect()
    }

    pub fn ledger(&self, id: LedgerId) -> Option<&LedgerFact> {
        self.ledgers.get(&id)
    }

    pub fn open_ledgers(&self) -> impl Iterator<Item = &LedgerFact> {
        self.ledgers.values().filter(|ledger| ledger.retired_with.is_none())
    }

    /// Those that have not been pruned yet.
    pub fn retired_ledgers(&self) -> impl Iterator<Item = &LedgerFact> {
        self.ledgers.values().filter(|ledger| ledger.retired_with.is_some())
    }

    pub fn is_retired(&self, id: LedgerId) -> bool {
        self.ledger(id).map_or_else(|| self.queue.is_pruned(id), |ledger| ledger.retired_with.is_some())
    }

    /// Whether the ledger has retired, and this node has the outcome of every job in it, or has no more need of them.
    pub fn is_history(&self, id: LedgerId) -> bool {
        let jobs = self.ledger(id).and_then(|ledger| ledger.retired_with);
        jobs.map_or_else(|| self.queue.is_pruned(id), |jobs| self.queue.has_all_outcomes(id, jobs))
    }

    pub(crate) fn own_load(&self, node: NodeId) -> Option<&SingleWriter<Load>> {
        self.loads.get(&node)
    }

    fn merge_ledger(&mut self, ledger: LedgerFact) -> bool {
        let rank = |ledger: &LedgerFact| (ledger.retired_with, ledger.version, ledger.steward);
        let is_newer =
            self.ledger(ledger.id).is_none_or(|held| supersedes((rank(&ledger), &ledger), (rank(held), held)))
                && !self.queue.is_pruned(ledger.id);
        if is_newer {
            self.changes.ledgers.insert(ledger.id);
            self.ledgers.insert(ledger.id, ledger);
        }
        is_newer
    }

    fn merge_pruned(&mut self, pruned: &Pruned) -> bool {
        let is_news = self.queue.merge_pruned(pruned);
        for ledgers in pruned.ledgers().filter(|_| is_news) {
            self.changes.jobs.extend(self.queue.drop_jobs(ledgers.clone(), &mut self.covered));
            for (id, _) in self.ledgers.extract_if(ledgers, |_, _| true) {
                self.changes.ledgers.insert(id);
                self.covered.push(FactKey::Ledger(id));
            }
        }
        is_news
    }
}

impl State for Shared {
    type Key = FactKey;
    type Fact = Fact;

    fn key(fact: &Fact) -> FactKey {
        match fact {
            Fact::Machine(node, _) => FactKey::Machine(*node),
            Fact::Load(node, _) => FactKey::Load(*node),
            Fact::Readings(node, _) => FactKey::Readings(*node),
            Fact::Job(summary) => FactKey::Job(summary.key),
            Fact::Cancel(job) => FactKey::Cancel(*job),
            Fact::Tasks(page) => FactKey::Tasks(page.job, page.page),
            Fact::Amendment(job, amended) => FactKey::Amendment(*job, amended.val.topic()),
            Fact::Spent(node, payer, _) => FactKey::Spent(*node, payer.clone().into()),
            Fact::Ledger(ledger) => FactKey::Ledger(ledger.id),
            Fact::Setting(register) => FactKey::Setting(Box::new(register.val.key())),
            Fact::Pruned(pruned) => FactKey::Pruned(pruned.block),
            Fact::Archive(node, _) => FactKey::Archive(*node),
            Fact::GpuTime(node, owner, _) => FactKey::GpuTime(*node, owner.clone().into()),
        }
    }

    fn merge(&mut self, fact: Fact) -> bool {
        let key = Self::key(&fact);
        let changed = match fact {
            Fact::Machine(node, machine) => merge_own(&mut self.machines, node, machine),
            Fact::Load(node, load) => merge_own(&mut self.loads, node, load),
            Fact::Readings(node, readings) => merge_own(&mut self.readings, node, readings),
            Fact::Job(summary) => self.queue.merge(summary),
            Fact::Cancel(job) => self.queue.request_cancel(job),
            Fact::Tasks(page) => self.queue.merge_page(page),
            Fact::Amendment(job, amended) => self.queue.merge_amendment(job, amended),
            Fact::Spent(node, payer, spent) => merge_own(self.spent.entry(payer).or_default(), node, spent),
            Fact::Ledger(ledger) => self.merge_ledger(ledger),
            Fact::Setting(register) => self.settings.merge(register),
            Fact::Pruned(pruned) => self.merge_pruned(&pruned),
            Fact::Archive(node, archive) => merge_own(&mut self.archives, node, archive),
            Fact::GpuTime(node, owner, used) => merge_own(self.gpu_times.entry(owner).or_default(), node, used),
        };
        match key {
            _ if !changed => {}
            FactKey::Machine(_) | FactKey::Load(_) => self.changes.inventories = true,
            FactKey::Job(job) | FactKey::Tasks(job, _) => drop(self.changes.jobs.insert(job)),
            FactKey::Cancel(job) | FactKey::Amendment(job, _) => self.changes.amended.push(job),
            FactKey::Setting(_) => self.changes.settings = true,
            FactKey::Readings(_)
            | FactKey::Spent(..)
            | FactKey::Ledger(_)
            | FactKey::Pruned(_)
            | FactKey::GpuTime(..)
            | FactKey::Archive(_) => {}
        }
        changed
    }

    fn fact(&self, key: &FactKey) -> Option<Fact> {
        Some(match key {
            FactKey::Machine(node) => Fact::Machine(*node, self.machines.get(node)?.clone()),
            FactKey::Load(node) => Fact::Load(*node, self.loads.get(node)?.clone()),
            FactKey::Readings(node) => Fact::Readings(*node, self.readings.get(node)?.clone()),
            FactKey::Job(job) => Fact::Job(self.queue.get(*job)?.clone()),
            FactKey::Cancel(job) => self.queue.is_cancel_requested(*job).then_some(Fact::Cancel(*job))?,
            FactKey::Tasks(job, page) => Fact::Tasks(self.queue.page(*job, *page)?.clone()),
            FactKey::Amendment(job, topic) => Fact::Amendment(*job, self.queue.amendment(*job, *topic)?.clone()),
            FactKey::Spent(node, payer) => Fact::Spent(*node, Payer::clone(payer), self.spent(*node, payer)?.clone()),
            FactKey::Ledger(id) => Fact::Ledger(self.ledger(*id)?.clone()),
            FactKey::Setting(key) => Fact::Setting(self.settings.register(key)?.clone()),
            FactKey::Pruned(block) => Fact::Pruned(self.queue.pruned(*block)?.clone()),
            FactKey::Archive(node) => Fact::Archive(*node, self.archives.get(node)?.clone()),
            FactKey::GpuTime(node, owner) => {
                Fact::GpuTime(*node, BudgetOwner::clone(owner), self.gpu_time(*node, owner)?.clone())
            }
        })
    }

    fn cover(&self, key: &FactKey) -> Option<FactKey> {
        key.ledger().filter(|&id| self.queue.is_pruned(id)).map(|id| FactKey::Pruned(Pruned::block_of(id)))
    }

    fn take_covered(&mut self) -> Vec<FactKey> {
        std::mem::take(&mut self.covered)
    }
}

fn merge_own<T: PartialEq>(map: &mut BTreeMap<NodeId, SingleWriter<T>>, node: NodeId, own: SingleWriter<T>) -> bool {
    let changes = map.get(&node).is_none_or(|held| held.marker < own.marker);
    map.entry(node).or_insert_with(|| own.clone()).merge(own);
    changes
}

#[cfg(test)]
mod tests {
    use peerq_gossip::{Gossip, NodeKey, Profile, WallTime, codec};
    use proptest::prelude::*;

    use super::*;
    use crate::{
        Setting,
        ledger::job::Job,
        model::{Amendment, JobState, OnLost, Rule, UserGroup},
        policy::is_grantable,
        testing,
    };

    /// Equal subjects and versions give equal facts, as they do in a cluster.
    fn fact((kind, subject, version): (u8, u16, u64)) -> Fact {
        let key = JobKey { ledger: LedgerId(u64::from(subject % 2)), index: subject };
        match kind {
            0 => {
                let mut summary =
                    Job::new(testing::job_info(subject.into(), Some(9)).into(), testing::payload(), version)
                        .summary(key);
                summary.claimable = version as u32 % 2;
                Fact::Job(summary.into())
            }
            1 => Fact::Cancel(key),
            2 => {
                let load = Load {
                    tenants: vec![Default::default(); version as usize],
                    closed: None,
                    unknown: Default::default(),
                };
                Fact::Load(NodeId(subject.into()), SingleWriter { val: load.into(), marker: (1, version) })
            }
            4 => {
                let val = Amendment::Priority { priority: version as i16, is_raised: false };
                Fact::Amendment(key, Amended { val, marker: (WallTime(version), NodeId(1)) })
            }
            5 => Fact::Tasks(
                TaskPage {
                    job: key,
                    page: 0,
                    version,
                    runs: vec![(version as u16, JobState::Failed)],
                    unknown: Default::default(),
                }
                .into(),
            ),
            6 => {
                let rule = (version % 2 == 0).then(|| {
                    Rule { max_jobs: Some(version as u32).filter(|most| *most > 0), ..Rule::default() }.into()
                });
                let val = Setting::Rule(RuleKind::Account, subject.to_string(), rule);
                Fact::Setting(Register { val, marker: (WallTime(version), NodeId(1)) })
            }
            7 => Fact::Pruned(Pruned::of(LedgerId(version), Some(WallTime(subject.into())))),
            8 => {
                let (id, origin, retired_with) = (key.ledger, NodeId(1), (version == 4).then_some(3));
                let keepers = Default::default();
                Fact::Ledger(LedgerFact {
                    id,
                    version,
                    origin,
                    keepers,
                    steward: origin,
                    retired_with,
                    unknown: Default::default(),
                })
            }
            9 => {
                let (listed, source) = ([version.to_string()].into(), NodeId(1));
                let (unlisted, is_stale, unknown) = Default::default();
                let group =
                    (version % 2 == 0).then(|| UserGroup { listed, unlisted, source, is_stale, unknown }.into());
                Fact::Setting(Register {
                    val: Setting::Group(subject.to_string(), group),
                    marker: (WallTime(version), source),
                })
            }
            10 => {
                let val = GpuTime { as_of: WallTime(version), ..GpuTime::default() }.into();
                Fact::GpuTime(
                    NodeId(subject.into()),
                    (RuleKind::User, "ada".into()),
                    SingleWriter { val, marker: (1, version) },
                )
            }
            _ => {
                let mode = [OnLost::Retry, OnLost::Wait, OnLost::Race][usize::from(subject)];
                let marker = (WallTime(version), NodeId(subject.into()));
                Fact::Setting(Register { val: Setting::DefaultOnLost(mode), marker })
            }
        }
    }

    fn merged(order: &[(u8, u16, u64)], keys: &[FactKey]) -> (Vec<u8>, Vec<crate::replicated::queue::ClassQueue>) {
        let mut shared = Shared::default();
        order.iter().for_each(|&recipe| _ = shared.merge(fact(recipe)));
        let settings = &shared.settings;
        assert_eq!(settings.has_caps(), settings.rules(RuleKind::Account).values().any(Rule::has_caps));
        let facts: Vec<_> = keys.iter().map(|key| shared.fact(key)).collect();
        assert!(keys.iter().zip(&facts).all(|(key, fact)| fact.is_some() != shared.cover(key).is_some()));
        (
            codec::encode(&(facts, shared.settings.rules(RuleKind::Account), shared.settings.groups())),
            shared.queue.claimable().map(|(_, line)| line.clone()).collect(),
        )
    }

    /// A runner would otherwise claim it, drop the claim for the tombstone, and look again at once, for ever.
    #[test]
    fn a_job_that_still_seems_to_wait_in_a_retired_ledger_cannot_be_granted() {
        let profile = Profile::new(NodeKey([1; 32]), "a".into(), String::new());
        let mut gossip = Gossip::recover(Default::default(), 0, profile, Vec::new(), &Default::default()).unwrap();
        let (Fact::Job(job), Fact::Ledger(mut ledger)) = (fact((0, 0, 1)), fact((8, 0, 1))) else { unreachable!() };
        ledger.keepers.voters.insert(gossip.me().id());
        for retired_with in [None, Some(1)] {
            gossip.write(Fact::Ledger(LedgerFact { retired_with, ..ledger.clone() }));
            assert_eq!(is_grantable(&gossip, &job), retired_with.is_none());
        }
    }

    proptest! {
        #[test]
        fn order_and_repeats_change_neither_the_facts_nor_the_index(
            (recipes, shuffled) in prop::collection::vec((0..11u8, 0..3u16, 0..5u64), 0..30)
                .prop_flat_map(|recipes| (Just(recipes.clone()), Just(recipes.repeat(2)).prop_shuffle())),
        ) {
            let keys: Vec<_> = recipes.iter().map(|&recipe| Shared::key(&fact(recipe))).collect();
            prop_assert_eq!(merged(&recipes, &keys), merged(&shuffled, &keys));
        }
    }
}
