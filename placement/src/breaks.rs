//! Deliberate breaks, which show that the simulator's and the model's checks can fail.
//!
//! They need both the `chaos` feature and debug assertions. The feature alone would not do, since a build of the whole
//! workspace turns it on for `peerq` too. In any other build [`Break::is_on`] is the constant `false`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Break {
    /// Effects leave at once, and the journal is stored a second later.
    AcknowledgeBeforeSync,
    /// No lease ever runs out on the runner.
    SkipFreeze,
    /// A steward that has lost its majority stays on, and renews leases on its own word.
    RenewWithoutQuorum,
    /// What one open claim has reserved is offered to the next.
    ReuseReservation,
    /// A late seed is taken in spite of the tombstone.
    ReviveRetiredLedger,
    /// A pinned attempt expires like any other.
    ExpirePinned,
    /// A runner uses the whole lease, as if all clocks ran at one rate.
    IgnoreClockDrift,
    /// Raft messages reach the raft crate unchecked.
    TrustRaftMessages,
    /// A multi-node script starts as soon as its first node is ready.
    StartGangEarly,
    /// A suspended job resumes while another has what it lent.
    ResumeOverBorrower,
    /// A steward lets a task start before its dependency is met.
    IgnoreDependencies,
    /// A steward takes a pin back without waiting for the runner.
    UnpinUnasked,
    /// A runner obeys a pin that arrives after it was taken back.
    ObeyLatePin,
    /// A new steward renews a lease without saying so in the log.
    RenewUnlogged,
    /// A learner that was away, and has missed nothing, never counts as caught up.
    OverlookIdleLearner,
    /// No pin is ever taken back.
    KeepPins,
    /// A plan ends after 2,048 blocked classes.
    CutPlanShort,
    /// Every election starts the count of each lease afresh.
    RestartLeaseCount,
    /// Nothing is sent through another member.
    NeverRelay,
    /// An outbox drops a record that one archive has.
    ArchiveOnOneNode,
    /// A node that is no holder drops its records without waiting for the holders.
    DropUnconfirmedRecords,
    /// A ledger retires with records in its outbox.
    RetireUnarchived,
    /// A holder never fetches what it lacks.
    NeverRepair,
    /// A node leaves without handing its records over.
    LeaveWithRecords,
    /// A task with retries never runs out of them.
    RetryForEver,
    /// An owner may release a job that an admin holds.
    IgnoreAdminHold,
    /// The arbiter of caps counts no other steward's tally.
    IgnoreOtherTallies,
}

#[cfg(feature = "chaos")]
thread_local! {
    static CHOSEN: std::cell::Cell<Option<Break>> = const { std::cell::Cell::new(None) };
}

#[cfg(feature = "chaos")]
impl Break {
    /// Whether this build has them.
    pub const EXIST: bool = cfg!(debug_assertions);

    /// Breaks every peer on this thread.
    pub fn choose(chosen: Option<Self>) {
        CHOSEN.set(chosen);
    }
}

impl Break {
    #[cfg(all(feature = "chaos", debug_assertions))]
    pub fn is_on(self) -> bool {
        CHOSEN.get() == Some(self)
    }

    #[cfg(not(all(feature = "chaos", debug_assertions)))]
    pub const fn is_on(self) -> bool {
        false
    }
}
