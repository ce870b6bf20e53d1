//! What owners and admins change after a submit, and the note that is kept of it for the referee.

use std::{collections::BTreeSet, ops::RangeInclusive, time::Duration};

use peerq_gossip::{Gossip, WallTime};
use peerq_model::{
    ALL_TASKS, Amendment, AuditRecord, Eviction, Rule, RuleKind, Setting, SettingKey, Summary, TaskChange, User,
};
use peerq_placement::{
    Input, JobEdit, Shared,
    policy::{Action, Actor, authorize, check_extension},
};

use super::{
    Rare,
    verdict::Audit,
    world::{HostId, World, tell},
};

/// Who asks for a change to a job.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Owner,
    /// Another ordinary user.
    Stranger,
    /// Root, on a member.
    Admin,
    /// Root, on a guest machine.
    Guest,
}

/// All that was ever asked for a job, whether or not the request got anywhere.
#[derive(Default)]
pub struct Asked {
    pub cancels: Vec<RangeInclusive<u32>>,
    /// By task and attempt.
    pub requeues: BTreeSet<(Option<u32>, u32)>,
    pub time_limits: Vec<Option<Duration>>,
    pub cpus: Vec<u32>,
    pub suspension: bool,
    pub release: bool,
}

impl World {
    /// Decides as the daemon does, and returns the edits that are to be written, if it is allowed.
    pub fn authorized(&mut self, (by, role): (HostId, Role), job: usize, mut edit: JobEdit) -> Option<Vec<JobEdit>> {
        let gossip = self.peer(by)?.gossip();
        let shared = gossip.state();
        let known = self.jobs[job].latest_key().and_then(|key| shared.queue.get(key));
        let Some(summary) = known.filter(|it| self.job_of(&it.info.request) == Some(job)).cloned() else {
            // The host cannot tell whose job it is. An admin's edit goes ahead, so that some overtake their jobs.
            return (role == Role::Admin).then_some(vec![edit]);
        };
        let user = match role {
            Role::Owner => self.jobs[job].work.owner(),
            Role::Stranger => User { name: "eve".into(), uid: 1001 },
            Role::Admin | Role::Guest => User { name: "root".into(), uid: 0 },
        };
        let actor = Actor { is_operator: user.uid == 0, is_guest: role == Role::Guest, user };
        let action = match &mut edit {
            JobEdit::Cancel | JobEdit::Amend(Amendment::CancelTasks(..)) => Action::Cancel,
            JobEdit::Amend(Amendment::Hold(held)) => {
                *held = held.map(|_| actor.hold_on(&summary.info));
                Action::ChangeHold(summary.key, ALL_TASKS)
            }
            JobEdit::Amend(Amendment::OfTasks(tasks, TaskChange::Hold(_))) => Action::ChangeHold(summary.key, *tasks),
            JobEdit::Amend(Amendment::Priority { .. }) => Action::SetPriority(summary.key, ALL_TASKS),
            JobEdit::Amend(Amendment::OfTasks(tasks, TaskChange::Priority { .. })) => {
                Action::SetPriority(summary.key, *tasks)
            }
            JobEdit::Amend(Amendment::Suspend(_) | Amendment::Evict(_)) => Action::Interrupt(summary.key),
            JobEdit::Amend(Amendment::TimeLimit(limit)) => Action::SetTimeLimit(*limit),
            JobEdit::Amend(_) => Action::Change,
        };
        let is_allowed = authorize(&actor, action, &summary.info, shared).is_ok();
        let now = self.hosts[by].clock.read(self.now).wall;
        let written = match &edit {
            JobEdit::Cancel => None,
            JobEdit::Amend(amendment) => Some(as_written(&actor, &summary, amendment, gossip, now)),
        };
        let written = written.map_or(vec![edit.clone()], |all| all.into_iter().map(JobEdit::Amend).collect());
        self.check_access((by, role), &summary, (&edit, &written), is_allowed);
        is_allowed.then_some(written)
    }

    /// Like the daemon, it changes only a job that the host knows as unfinished.
    pub fn amend(&mut self, (by, role): (HostId, Role), job: usize, amendment: Amendment) {
        let known = self.jobs[job].latest_key().and_then(|key| self.peer(by)?.gossip().state().queue.get(key));
        let Some(key) = known.filter(|it| !it.state().is_final()).map(|it| it.key) else { return };
        let written = self.authorized((by, role), job, JobEdit::Amend(amendment.clone()));
        let Some(written) = written.filter(|edits| !edits.is_empty()) else { return };
        tell!(self, by, "is asked to change {}: {amendment:?}", self.jobs[job].work.name);
        let asked = &mut self.jobs[job].asked;
        match amendment {
            Amendment::Hold(held) => asked.release |= held.is_none(),
            Amendment::OfTasks(_, TaskChange::Hold(held)) => asked.release |= held.is_none(),
            Amendment::TimeLimit(limit) | Amendment::OfTasks(_, TaskChange::TimeLimit(limit)) => {
                asked.time_limits.push(limit)
            }
            Amendment::OfTasks(_, TaskChange::Terms { ref terms, .. }) => asked.cpus.extend(terms.class.needs.cpus),
            Amendment::Suspend(wanted) => asked.suspension |= wanted,
            Amendment::CancelTasks(first, last) => asked.cancels.push(first..=last),
            Amendment::Evict(Eviction { task, attempt, .. }) => _ = asked.requeues.insert((task, attempt)),
            _ => {}
        }
        self.input(by, Input::Edit(written.into_iter().map(|edit| (key, edit)).collect()));
    }

    /// Takes the first attempt that the host shows as running.
    pub fn requeue(&mut self, (by, role): (HostId, Role), job: usize) {
        let known = self.jobs[job].latest_key().and_then(|key| self.peer(by)?.gossip().state().queue.get(key));
        let Some((info, live)) = known.and_then(|it| Some((&it.info, it.live.first()?))) else { return };
        if info.may_rerun() {
            let eviction = Eviction::requeue(info.task_at(live.place), live.number);
            self.amend((by, role), job, Amendment::Evict(eviction));
        }
    }

    pub fn set_rule(&mut self, by: HostId, kind: RuleKind, name: &str, rule: Option<Rule>) {
        let stamp =
            |host| self.peer(host).map(|it| it.gossip().state().settings.stamp(&SettingKey::Rule(kind, name.into())));
        let Some(own) = stamp(by) else { return };
        if self.members().any(|other| stamp(other).is_some_and(|theirs| theirs > own)) {
            self.note(Rare::RivalRules);
        }
        self.audit(by, "set");
        self.referee.rules.note_written(kind, name, rule.clone());
        self.input(by, Input::Set(Setting::Rule(kind, name.into(), rule.map(Box::new))));
    }

    /// An admin has asked this of the host.
    pub fn audit(&mut self, host: HostId, action: &str) {
        if !self.hosts[host].is_member() || self.peer(host).is_none() {
            return;
        }
        let details = format!("[action {}]", self.referee.records.audits.len());
        self.referee.records.audits.push(Audit { host, details: details.clone(), is_on_disk: false });
        let record = AuditRecord {
            time: self.hosts[host].clock.read(self.now).wall,
            user: User { name: "root".into(), uid: 0 },
            node: self.name(host).into(),
            action: action.into(),
            details,
            jobs: Vec::new(),
            owner: None,
            unknown: Default::default(),
        };
        self.input(host, Input::Audit(record.into()));
    }

    pub fn set_window(&mut self, by: HostId, host: HostId, begins: Option<WallTime>) {
        self.referee.rules.doubt();
        self.input(by, Input::Set(Setting::Window(self.hosts[host].id, begins)));
    }
}

/// An extension that would be in another's way comes to nothing.
fn as_written(
    actor: &Actor,
    job: &Summary,
    asked: &Amendment,
    gossip: &Gossip<Shared>,
    now: WallTime,
) -> Vec<Amendment> {
    let shared = gossip.state();
    let (tasks, change) = match (asked, asked.task_change()) {
        (&Amendment::Suspend(suspends), _) => return actor.suspension(job, suspends, shared),
        (_, Some((tasks, TaskChange::Priority { priority, .. }))) => {
            (tasks, actor.priority_change(job, tasks, priority, &shared.settings))
        }
        (_, Some((tasks, TaskChange::TimeLimit(limit)))) => {
            if !actor.is_admin(&shared.settings) && check_extension(gossip, job, &[tasks], limit, &[], now).is_err() {
                return Vec::new();
            }
            (tasks, actor.time_limit_change(job, limit, &shared.settings))
        }
        _ => return vec![asked.clone()],
    };
    vec![Amendment::of_tasks(Some(tasks).filter(|it| *it != ALL_TASKS), change)]
}
