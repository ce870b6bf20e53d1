//! What owners and admins change after a submit, and the note that is kept of it for the referee.

use std::{collections::BTreeSet, ops::RangeInclusive, time::Duration};

use peerq_gossip::WallTime;
use peerq_placement::{
    Input, JobEdit, Setting, SettingKey,
    model::{Amendment, Eviction, Rule, RuleKind},
};

use super::{
    Rare,
    world::{HostId, World, tell},
};

/// All that was ever asked for a job, whether or not the request got anywhere.
#[derive(Default)]
pub struct Asked {
    pub cancels: Vec<RangeInclusive<u32>>,
    /// By task and attempt.
    pub requeues: BTreeSet<(Option<u32>, u32)>,
    pub time_limits: Vec<Option<Duration>>,
    pub suspension: bool,
    pub release: bool,
}

impl World {
    /// Like the daemon, it changes only a job that the host knows as unfinished.
    pub fn amend(&mut self, by: HostId, job: usize, amendment: Amendment) {
        let known = self.jobs[job].latest_key().and_then(|key| self.peer(by)?.gossip().state().queue.get(key));
        let Some(key) = known.filter(|it| !it.state().is_final()).map(|it| it.key) else { return };
        tell!(self, by, "is asked to change {}: {amendment:?}", self.jobs[job].work.name);
        let asked = &mut self.jobs[job].asked;
        match amendment {
            Amendment::Hold(held) => asked.release |= held.is_none(),
            Amendment::Priority { .. } | Amendment::Retry(_) => {}
            Amendment::TimeLimit(limit) => asked.time_limits.push(limit),
            Amendment::Suspend(wanted) => asked.suspension |= wanted,
            Amendment::CancelTasks(first, last) => asked.cancels.push(first..=last),
            Amendment::Evict(Eviction { task, attempt, .. }) => _ = asked.requeues.insert((task, attempt)),
        }
        self.input(by, Input::Edit(vec![(key, JobEdit::Amend(amendment))]));
    }

    /// Takes the first attempt that the host shows as running.
    pub fn requeue(&mut self, by: HostId, job: usize) {
        let known = self.jobs[job].latest_key().and_then(|key| self.peer(by)?.gossip().state().queue.get(key));
        let Some((info, live)) = known.and_then(|it| Some((&it.info, it.live.first()?))) else { return };
        if info.may_rerun() {
            let eviction =
                Eviction { task: info.task_at(live.place), attempt: live.number, preemptor: None, suspends: false };
            self.amend(by, job, Amendment::Evict(eviction));
        }
    }

    pub fn set_rule(&mut self, by: HostId, kind: RuleKind, name: &str, rule: Option<Rule>) {
        let stamp =
            |host| self.peer(host).map(|it| it.gossip().state().settings.stamp(&SettingKey::Rule(kind, name.into())));
        let Some(own) = stamp(by) else { return };
        if self.members().any(|other| stamp(other).is_some_and(|theirs| theirs > own)) {
            self.note(Rare::RivalRules);
        }
        self.referee.rules.note_written(kind, name, rule.clone());
        self.input(by, Input::Set(Setting::Rule(kind, name.into(), rule.map(Box::new))));
    }

    pub fn set_window(&mut self, by: HostId, host: HostId, begins: Option<WallTime>) {
        self.referee.rules.doubt();
        self.input(by, Input::Set(Setting::Window(self.hosts[host].id, begins)));
    }
}
