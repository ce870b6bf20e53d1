//! The names of the deliberate breaks.

pub use peerq_placement::inspect::Break;

pub const ALL: [Break; 19] = [
    Break::AcknowledgeBeforeSync,
    Break::SkipFreeze,
    Break::RenewWithoutQuorum,
    Break::ReuseReservation,
    Break::ReviveRetiredLedger,
    Break::ExpirePinned,
    Break::IgnoreClockDrift,
    Break::TrustRaftMessages,
    Break::StartGangEarly,
    Break::ResumeOverBorrower,
    Break::IgnoreDependencies,
    Break::UnpinUnasked,
    Break::ObeyLatePin,
    Break::RenewUnlogged,
    Break::OverlookIdleLearner,
    Break::KeepPins,
    Break::CutPlanShort,
    Break::RestartLeaseCount,
    Break::NeverRelay,
];

pub fn name(chosen: Break) -> &'static str {
    match chosen {
        Break::AcknowledgeBeforeSync => "acknowledge-before-sync",
        Break::SkipFreeze => "skip-freeze",
        Break::RenewWithoutQuorum => "renew-without-quorum",
        Break::ReuseReservation => "reuse-reservation",
        Break::ReviveRetiredLedger => "revive-retired-ledger",
        Break::ExpirePinned => "expire-pinned",
        Break::IgnoreClockDrift => "ignore-clock-drift",
        Break::TrustRaftMessages => "trust-raft-messages",
        Break::StartGangEarly => "start-gang-early",
        Break::ResumeOverBorrower => "resume-over-borrower",
        Break::IgnoreDependencies => "ignore-dependencies",
        Break::UnpinUnasked => "unpin-unasked",
        Break::ObeyLatePin => "obey-late-pin",
        Break::RenewUnlogged => "renew-unlogged",
        Break::OverlookIdleLearner => "overlook-idle-learner",
        Break::KeepPins => "keep-pins",
        Break::CutPlanShort => "cut-plan-short",
        Break::RestartLeaseCount => "restart-lease-count",
        Break::NeverRelay => "never-relay",
    }
}

pub fn named(text: &str) -> Result<Break, String> {
    if !Break::EXIST {
        return Err("a release build has no breaks; build with `--profile sim`".into());
    }
    ALL.into_iter().find(|&it| name(it) == text).ok_or_else(|| format!("the breaks are {}", ALL.map(name).join(", ")))
}
