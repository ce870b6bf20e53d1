//! The parts of multi-node attempts.

use std::collections::BTreeSet;

use crate::sim::{Check, Rare, run::Run, world::World};

impl World {
    /// The run itself if it has one node, and otherwise each part of its attempt that was launched.
    pub fn parts_of(&self, place: usize) -> impl Iterator<Item = usize> {
        let peers = &self.runs[place].peers;
        peers
            .iter()
            .filter_map(|part| self.referee.launches.get(part).copied())
            .chain(peers.is_empty().then_some(place))
    }

    /// The part that runs its attempt's script, if that has started.
    pub(super) fn script_of(&self, place: usize) -> Option<usize> {
        self.parts_of(place).find(|&part| !self.runs[part].is_placeholder && self.runs[part].clock_start.is_some())
    }

    /// A script has started. Another node may have failed since it was ready, which nobody could know in time.
    pub(super) fn check_all_nodes(&mut self, place: usize) {
        let script = &self.runs[place];
        let is_ready = |part: &&Run| {
            part.clock_start.is_some()
                && (part.job, part.task, part.attempt) == (script.job, script.task, script.attempt)
        };
        let ready = self.parts_of(place).map(|part| &self.runs[part]).filter(is_ready);
        let (ready, wanted) = (ready.map(|part| part.host).collect::<BTreeSet<_>>().len(), self.nodes_of(place));
        if wanted > 1 {
            self.note(Rare::GangStarted);
        }
        self.require(ready == wanted, Check::AllNodes, |world| {
            format!("{} started with {ready} of {wanted} nodes", world.label(place))
        });
    }

    /// Whether another part of the run's attempt has failed, ended or never begun.
    pub(super) fn has_lost_a_part(&self, place: usize) -> bool {
        let (run, mut others) = (&self.runs[place], self.parts_of(place).filter(|&part| part != place));
        let may_be_given_up = self.is_salvaged(run.job) || self.jobs[run.job].work.request.attached;
        self.nodes_of(place) > 1
            && (may_be_given_up
                || self.parts_of(place).count() < self.nodes_of(place)
                || others.any(|part| self.runs[part].outcome().is_some() || self.may_count_as_lost(part)))
    }

    fn nodes_of(&self, place: usize) -> usize {
        self.jobs[self.runs[place].job].work.request.class.nodes as usize
    }
}
