//! What the referee checks for, and what it remembers between checks. The checks themselves are in `referee`.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    rc::Rc,
};

use peerq_gossip::{NodeId, WallTime};
use peerq_model::{ClaimId, LedgerId, Position, Positions, Record, Rule, RuleKind};

use super::{
    archive::Subject,
    disks::Ledger,
    world::{HostId, Micros},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Check {
    /// Promise 1: an acknowledged job is on enough disks, and is never lost.
    Durable,
    /// Promise 2: a task never runs in two places at once.
    NoOverlap,
    /// Promise 2: a job has one outcome, which is what happened, and which no node takes back.
    OneOutcome,
    /// A submit makes one job, or none if it was refused.
    OneJob,
    /// An array keeps to its `%N`.
    ArrayLimit,
    /// Promise 3: no core, memory or GPU is given twice.
    Exclusive,
    /// Promise 4: any connected group accepts jobs and runs them.
    Available,
    /// Promise 5: nothing kills or reruns an attempt that has its lease.
    Undisturbed,
    /// Promise 6: ledgers regain their voters, jobs that fit start, and `status` is healthy or names the cause.
    Progress,
    /// A multi-node script starts only once all its nodes are ready.
    AllNodes,
    /// Nothing starts before its dependency, its time or its release, or ends for a dependency that was met.
    InOrder,
    /// Only a job that opted in is preempted.
    OptedIn,
    /// A change to a job is allowed if, and only if, whoever asks has the right to make it.
    Access,
    /// In a healed cluster, every suspension and time limit has reached its attempts.
    Obeyed,
    /// Nodes agree on rules that an admin wrote, and keep to them.
    Rules,
    /// An attempt is launched with its own job's payload, and only once that is there.
    OwnPayload,
    /// A task fails at most once more than its `--retries`.
    Retries,
    /// A position has one record for good, which says what happened, and nothing has two.
    OneRecord,
    /// No outbox or archive lets go of a record until three disks have it, or as many as could take it.
    RecordCopies,
    /// A node that calls itself complete is. After healing every holder is, with the same usage, and others have nothing.
    Remembered,
    /// A disk that has erased a retired ledger never holds it again.
    StaysRetired,
    /// Only a job that has ended is pruned, and in the end nothing of it is left.
    Pruned,
    /// A store is called rolled back if, and only if, it is.
    Rollback,
    /// After healing, every job ends and every node agrees.
    Settles,
    /// A node can start from whatever it has stored.
    Recovers,
    NoSpin,
    NoPanic,
    /// A scenario's own `expect` line.
    Expected,
    /// A scenario's line cannot be understood.
    WellFormed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub check: Check,
    pub what: String,
}

#[derive(Default)]
pub struct Referee {
    pub job_names: BTreeMap<String, usize>,
    pub ledgers: BTreeMap<LedgerId, Ledger>,
    pub rules: Rules,
    /// The place in [`World::runs`] of each attempt, or part of one.
    pub launches: BTreeMap<(NodeId, ClaimId), usize>,
    pub records: Records,
    pub violation: Option<Violation>,
}

#[derive(Default)]
pub struct Records {
    /// Every record that was ever read from an outbox.
    pub seen: BTreeMap<Position, Sighting>,
    pub subjects: BTreeMap<Subject, BTreeSet<Position>>,
    /// The positions that any batch has vouched for.
    pub read: Positions,
    pub audits: Vec<Audit>,
    /// To damage.
    pub has_lost_a_copy: bool,
}

pub struct Sighting {
    pub record: Rc<Record>,
    pub since: Micros,
    /// The archives that stored it, and have not given it up.
    pub disks: BTreeSet<HostId>,
}

/// Something that an admin did.
pub struct Audit {
    pub host: HostId,
    /// No other has the same.
    pub details: String,
    pub is_on_disk: bool,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.check, self.what)
    }
}

impl Referee {
    pub fn verdict(&self) -> Result<(), Violation> {
        self.violation.clone().map_or(Ok(()), Err)
    }
}

pub type RuleName = (RuleKind, String);

#[derive(Default)]
pub struct Rules {
    pub written: BTreeMap<RuleName, Vec<Rule>>,
    pub agreed: Option<Agreed>,
}

/// What every node has stored. It binds the jobs that are submitted from then on.
pub struct Agreed {
    pub first_job: usize,
    pub rules: BTreeMap<RuleName, Rule>,
    pub windows: BTreeMap<HostId, WallTime>,
    /// The scenario keeps the cluster connected, so caps hold across ledgers.
    pub is_connected: bool,
}

impl Rules {
    pub fn note_written(&mut self, kind: RuleKind, name: &str, rule: Option<Rule>) {
        self.written.entry((kind, name.into())).or_default().extend(rule);
        self.doubt();
    }

    /// After an edit, a join or a jump of a clock, a node may rightly act on something other than what was agreed.
    pub fn doubt(&mut self) {
        self.agreed = None;
    }

    /// A job that names no partition may have been given any that was the default.
    pub fn was_ever_preemptible(&self, partition: Option<&str>) -> bool {
        let named = self.written.iter().filter(|((kind, _), _)| *kind == RuleKind::Partition);
        let mut rules = named.flat_map(|((_, name), rules)| rules.iter().map(move |rule| (name, rule)));
        rules.any(|(name, rule)| rule.preemptible && partition.map_or(rule.is_default, |own| own == name))
    }
}
