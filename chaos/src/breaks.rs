//! The names of the deliberate breaks.

use peerq_model::{Error, Result};
pub use peerq_placement::inspect::Break;

/// Lists each break once, in such a way that a missing one does not compile.
macro_rules! names {
    ($($variant:ident: $name:literal,)*) => {
        pub const ALL: &[Break] = &[$(Break::$variant,)*];

        pub fn name(chosen: Break) -> &'static str {
            match chosen { $(Break::$variant => $name,)* }
        }
    };
}

names! {
    AcknowledgeBeforeSync: "acknowledge-before-sync",
    SkipFreeze: "skip-freeze",
    RenewWithoutQuorum: "renew-without-quorum",
    ReuseReservation: "reuse-reservation",
    ReviveRetiredLedger: "revive-retired-ledger",
    ExpirePinned: "expire-pinned",
    IgnoreClockDrift: "ignore-clock-drift",
    TrustRaftMessages: "trust-raft-messages",
    StartGangEarly: "start-gang-early",
    ResumeOverBorrower: "resume-over-borrower",
    IgnoreDependencies: "ignore-dependencies",
    UnpinUnasked: "unpin-unasked",
    ObeyLatePin: "obey-late-pin",
    RenewUnlogged: "renew-unlogged",
    OverlookIdleLearner: "overlook-idle-learner",
    KeepPins: "keep-pins",
    CutPlanShort: "cut-plan-short",
    RestartLeaseCount: "restart-lease-count",
    NeverRelay: "never-relay",
    ArchiveOnOneNode: "archive-on-one-node",
    DropUnconfirmedRecords: "drop-unconfirmed-records",
    RetireUnarchived: "retire-unarchived",
    NeverRepair: "never-repair",
    LeaveWithRecords: "leave-with-records",
    RetryForEver: "retry-for-ever",
    IgnoreAdminHold: "ignore-admin-hold",
    IgnoreOtherTallies: "ignore-other-tallies",
}

pub fn named(text: &str) -> Result<Break> {
    if !Break::EXIST {
        return Err(Error::invalid("a release build has no breaks").remedy("build with `--profile sim`"));
    }
    let names = || Vec::from_iter(ALL.iter().copied().map(name)).join(", ");
    ALL.iter()
        .copied()
        .find(|&it| name(it) == text)
        .ok_or_else(|| Error::not_found(format!("the breaks are {}", names())))
}
