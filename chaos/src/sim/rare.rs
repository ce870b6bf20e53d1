//! Counts of the states that a run must reach for its silence to mean something.

use std::{collections::BTreeMap, fmt};

macro_rules! rare_states {
    ($($name:ident: $text:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Rare { $(#[doc = $text] $name,)* }

        impl Rare {
            pub const ALL: &[Self] = &[$(Self::$name,)*];

            fn text(self) -> &'static str {
                match self { $(Self::$name => $text,)* }
            }
        }
    };
}

rare_states! {
    Accepted: "a submit was acknowledged",
    Unconfirmed: "a submit ended unconfirmed",
    RepeatedSubmit: "a client repeated its submit",
    LedgerFull: "a ledger turned a submit away",
    Launched: "an attempt started",
    LateLaunch: "a launch came past its deadline",
    Frozen: "an attempt was frozen",
    FrozenByDaemon: "the daemon froze an attempt that had no supervisor",
    Stalled: "a daemon stood in for a hung supervisor",
    Withdrawn: "a launch was taken back from a hung supervisor",
    Thawed: "an attempt was thawed",
    Killed: "an attempt was killed for a lost lease",
    Retried: "a task ran again",
    Raced: "two attempts of a `race` task ran at once",
    PinnedGrant: "a grant was issued pinned",
    PinnedLater: "a running attempt was pinned",
    Unpinned: "a pin was taken back",
    Disowned: "a runner gave a grant back unstarted",
    Declined: "a runner declined a job",
    GaveUp: "a job failed because every node declined",
    StartedAfterDecline: "a job started on a node that had declined it",
    HeldForDeclines: "a job was held after an hour of declines (only in a scenario)",
    NodeFault: "a launch failed by the node's fault",
    Staged: "a runner fetched a job's files",
    FailedStaging: "a runner failed to fetch a job's files",
    FailureRetried: "a task ran again after it had failed",
    Stopped: "a cancel stopped a running attempt",
    EndedLost: "a job ended as lost",
    SharedGpu: "two attempts shared a GPU",
    ArrayAtLimit: "an array ran at its `%N`",
    GangStarted: "a multi-node script started",
    GangCalledOff: "a multi-node attempt was called off before its script",
    GangHalted: "a multi-node script was stopped for another of its nodes",
    DependencyMet: "a job started after one of another origin",
    TaskFollowed: "a task started while the array that it follows went on",
    SingletonFollowed: "a singleton started after its namesake",
    Unmet: "a job ended for a dependency that could not be met",
    Began: "a job started after its `--begin`",
    Released: "a job started after its release",
    StrangerRefused: "a change to another user's job was refused",
    OwnerRefused: "an owner was refused a change that only an admin may make",
    TaskCancelled: "a cancel stopped one task of an array",
    LimitChanged: "a running attempt's time limit changed",
    Warned: "an attempt was warned of its time limit",
    TimedOut: "an attempt reached its time limit",
    Requeued: "a task ran again after a requeue",
    Suspended: "an attempt was suspended",
    Resumed: "an attempt was resumed",
    BorrowedCore: "an attempt took a suspended one's core",
    BorrowedGpu: "an attempt took a suspended one's GPU",
    FailedCheckpoint: "a checkpoint failed",
    FailedRestore: "a restore failed",
    PreemptionNotice: "an attempt was warned of its preemption",
    PreemptedBySuspension: "a preemption suspended an attempt",
    PreemptedByRequeue: "a preemption stopped an attempt",
    AtCap: "a user ran at a cap",
    BeforeWindow: "a job started ahead of a maintenance window",
    RivalRules: "two admins edited one rule, each unaware of the other",
    SurvivedRestart: "an attempt outlived its daemon",
    CrashInSync: "a daemon died during a sync",
    FailedSync: "a sync failed on a full disk",
    Election: "a keeper asked for votes",
    HandOver: "a steward handed over",
    Forwarded: "a keeper passed a request on",
    Relayed: "a grant went around a dropped link",
    Congested: "a slow link dropped a message",
    Snapshot: "a steward sent a snapshot",
    BlankKeeper: "a keeper lacked its ledger",
    Retired: "a ledger retired",
    Pruned: "a ledger's jobs were pruned",
    PrunedUnseen: "a node heard of a pruning before the job's ending",
    DependencyPruned: "a job ended because its dependency had been pruned",
    Compacted: "a keeper compacted its log",
    KeeperReplaced: "a keeper that was down for minutes was replaced",
    Rebuilt: "a ledger was rebuilt after `forget`",
    RebuiltUnderRun: "a ledger was rebuilt while its jobs ran",
    BrokenCall: "a call for records broke off",
    RecordsRefused: "a full disk could not take records",
    FewCopies: "a record was archived on fewer than three nodes, for want of any more",
    DroppedRecords: "a stand-in dropped records that the holders had",
    HandedOver: "a node left after handing its records over",
    DamagedRecord: "an archive lost a record to damage",
    RepeatedRecord: "two positions had records of the same thing",
    LostRecords: "a holder said that some records were lost",
    HolderForgotten: "usage was the same after a holder was forgotten",
    SplitWork: "both sides of a partition accepted and ran a job",
    WorkAmidFaults: "a sound node accepted and ran a job amid faults",
    Ring: "a cluster was large enough for ring watching",
    Large: "a cluster had over 64 nodes",
    ProgressAmidFaults: "progress was checked while a fault lasted",
    NumberClash: "two nodes drew the same number",
    Left: "a node left",
    Revoked: "a key was revoked",
    Forgotten: "a node was forgotten",
    RolledBack: "a rolled-back store was detected",
    Garbled: "an altered message was decoded (only with `--garble`)",
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tally(BTreeMap<Rare, Count>);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
struct Count {
    seeds: u64,
    times: u64,
}

impl Tally {
    pub(super) fn note(&mut self, state: Rare) {
        self.0.entry(state).or_insert(Count { seeds: 1, times: 0 }).times += 1;
    }

    pub fn add(&mut self, other: &Self) {
        for (&state, more) in &other.0 {
            let count = self.0.entry(state).or_default();
            count.seeds += more.seeds;
            count.times += more.times;
        }
    }

    pub fn times(&self, state: Rare) -> u64 {
        self.0.get(&state).map_or(0, |count| count.times)
    }

    pub fn unreached(&self) -> Vec<Rare> {
        Rare::ALL.iter().copied().filter(|state| !self.0.contains_key(state)).collect()
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| State | Seeds | Times |\n|---|---:|---:|")?;
        Rare::ALL.iter().try_for_each(|state| {
            let Count { seeds, times } = self.0.get(state).copied().unwrap_or_default();
            writeln!(f, "| {} | {seeds} | {times} |", state.text())
        })
    }
}
