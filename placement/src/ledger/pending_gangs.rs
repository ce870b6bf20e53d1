//! A steward gathers a claim from each node of a multi-node attempt, and grants all of them in one entry or none.

use std::{sync::Arc, time::Duration};

use peerq_gossip::{NodeId, Time};

use super::job::AttemptKey;
use crate::model::{ClaimId, Class};

/// Well within the time for which a runner keeps an unanswered claim's resources.
const GATHER_LIMIT: Duration = Duration::from_millis(600);

#[derive(Default)]
pub struct PendingGangs(Vec<PendingGang>);

struct PendingGang {
    class: Arc<Class>,
    parts: Vec<(NodeId, Option<ClaimId>)>,
    since: Time,
    is_refused: bool,
    /// The entry that grants it, once that is in the log.
    entry: Option<u64>,
}

impl PendingGangs {
    pub fn begin(&mut self, class: Arc<Class>, nodes: impl Iterator<Item = NodeId>, since: Time) {
        self.0.push(PendingGang {
            class,
            parts: nodes.map(|node| (node, None)).collect(),
            since,
            is_refused: false,
            entry: None,
        });
    }

    pub fn classes(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.0.iter().map(|gang| &gang.class)
    }

    pub fn logged(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.0.iter().filter(|gang| gang.entry.is_some()).map(|gang| &gang.class)
    }

    /// Those that have all their claims, and are not in the log yet.
    pub fn gathered(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.0.iter().filter(|gang| gang.is_gathered()).map(|gang| &gang.class)
    }

    /// Gives up the gathered ones of this class that the next [`Self::settle`] cannot log.
    pub fn refuse(&mut self, class: &Arc<Class>) {
        self.0.iter_mut().for_each(|gang| gang.is_refused |= gang.is_gathered() && gang.class == *class);
    }

    /// Returns whether some pending gang has the claim now.
    pub fn add_claim(&mut self, (runner, claim): AttemptKey, class: &Arc<Class>) -> bool {
        if self.0.iter().any(|gang| gang.parts.contains(&(runner, Some(claim)))) {
            return true;
        }
        let mut parts = self.0.iter_mut().filter(|gang| gang.class == *class).flat_map(|gang| &mut gang.parts);
        parts.find(|part| **part == (runner, None)).map(|(_, open)| *open = Some(claim)).is_some()
    }

    /// The runner has answered its nudge, so what it has not claimed it never will.
    pub fn note_answer(&mut self, runner: NodeId) {
        self.0.iter_mut().for_each(|gang| gang.is_refused |= gang.parts.contains(&(runner, None)));
    }

    /// Has `propose` log each complete pending gang, and returns the claims of those that are given up.
    pub fn settle(
        &mut self,
        (applied, now): (u64, Time),
        mut propose: impl FnMut(Arc<Class>, Vec<AttemptKey>) -> Option<u64>,
    ) -> Vec<AttemptKey> {
        for gang in self.0.iter_mut().filter(|gang| gang.is_gathered()) {
            gang.entry = propose(gang.class.clone(), gang.claims().collect());
        }
        self.forget_applied(applied);
        let has_failed =
            |it: &mut PendingGang| it.entry.is_none() && (it.is_refused || now.since(it.since) >= GATHER_LIMIT);
        self.0.extract_if(.., has_failed).flat_map(|gang| gang.claims().collect::<Vec<_>>()).collect()
    }

    pub fn forget_applied(&mut self, applied: u64) {
        self.0.retain(|gang| gang.entry.is_none_or(|entry| entry > applied));
    }
}

impl PendingGang {
    fn is_gathered(&self) -> bool {
        self.entry.is_none() && self.claims().count() == self.parts.len()
    }

    fn claims(&self) -> impl Iterator<Item = AttemptKey> {
        self.parts.iter().filter_map(|&(node, claim)| Some((node, claim?)))
    }
}
