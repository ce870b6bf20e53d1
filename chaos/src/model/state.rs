//! A state of the model. A message that was sent is never taken away, so it may arrive at any time, again, or never.

use std::collections::BTreeSet;

use peerq_placement::{
    Epoch,
    inspect::{Pins, Renewal},
};

use super::ledger::Ledger;

/// Numbers a claim, and the attempt that it may become. Even ones are one runner's, and odd ones the other's.
pub type Slot = u8;
/// Ticks since something happened. It stops one past a lease, when nothing more can come of it.
pub type Age = u8;

#[derive(Clone, Debug, PartialEq, Hash)]
pub struct State {
    pub committed: Ledger,
    /// What a steward that was replaced, and has not heard so, takes for committed.
    pub deposed: Option<Ledger>,
    pub claims: Vec<Claim>,
    pub pins: Pins,
    pub renewals: u8,
    pub turns: u8,
    pub elections: u8,
    pub history: History,
}

#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct Claim {
    pub phase: Phase,
    /// Grants sent: the attempt's number, and whether it is pinned.
    pub grants: BTreeSet<(u32, bool)>,
    /// Renewals sent, those of them that wait for a majority to confirm the term, and the answers sent.
    pub asked: BTreeSet<Age>,
    pub unconfirmed: BTreeSet<Age>,
    pub answers: BTreeSet<(Age, Renewal, Epoch)>,
    /// The epochs that the runner has repeated, to say that it has a deadline again.
    pub repeated: BTreeSet<Epoch>,
    /// As the steward counts it.
    pub silence: Age,
    /// Since the first election after the last entry that named it. A steward must end this before it renews.
    pub unrenewed: Option<Age>,
    /// Its expiry, or its unpinning, is appended and not committed. No other entry has any effect before its commit, so
    /// the others are committed in one step, at any time.
    pub is_expiring: bool,
    pub is_unpinning: bool,
}

/// The runner's side.
#[derive(Clone, Copy, Debug, Default, PartialEq, Hash)]
pub enum Phase {
    #[default]
    Unmade,
    Open(Age),
    /// It is frozen whenever the request that its deadline counts from is too old. A pinned attempt has none.
    Started {
        number: u32,
        leased: Option<Age>,
        /// That of the latest answer that it has obeyed.
        epoch: Epoch,
    },
    Ended(End),
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum End {
    Exited,
    Lost,
    Unstarted,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub enum Proposal {
    Claim { slot: Slot, pinned: bool },
    Ending(Slot, End),
    Expire(Slot),
    Pin(Slot),
    Unpin(Slot),
    Renewing(Slot),
}

/// What no node knows, and the properties need.
#[derive(Clone, Debug, Default, PartialEq, Hash)]
pub struct History {
    pub latest_attempt: u32,
    pub had_outcome: bool,
    pub killed_in_lease: bool,
}

impl State {
    pub fn tick(&mut self, oldest: Age) {
        let older = |age: Age| (age + 1).min(oldest);
        for claim in &mut self.claims {
            if let Phase::Open(age) | Phase::Started { leased: Some(age), .. } = &mut claim.phase {
                *age = older(*age);
            }
            for ages in [&mut claim.asked, &mut claim.unconfirmed] {
                *ages = ages.iter().copied().map(older).collect();
            }
            claim.answers = claim.answers.iter().map(|&(age, answer, epoch)| (older(age), answer, epoch)).collect();
            (claim.silence, claim.unrenewed) = (older(claim.silence), claim.unrenewed.map(older));
        }
    }

    /// Drops what can have no more effect, so that states that differ only in that count as one.
    pub fn tidy(&mut self) {
        for (slot, claim) in (0..).zip(&mut self.claims) {
            if !matches!(claim.phase, Phase::Open(_)) {
                claim.grants.clear();
            }
            claim.answers.retain(|&(_, answer, _)| answer != Renewal::Expiring);
            claim.repeated.retain(|epoch| *epoch == self.pins.epoch());
            if matches!(claim.phase, Phase::Ended(_)) {
                claim.unconfirmed.clear();
                claim.answers.clear();
                // A late renewal could only put off the expiry, as the steward may do anyway.
                claim.asked.clear();
            }
            if self.committed.attempt(slot).is_none() {
                (claim.silence, claim.unrenewed, claim.is_expiring, claim.is_unpinning) = Default::default();
                claim.repeated.clear();
            }
        }
    }
}
