//! One job inside its ledger: which tasks wait, which run, and how the rest ended.

mod amend;
mod gang;
mod groups;
mod renumber;
mod summary;
pub mod task_set;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    ops::Range,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{NodeId, WallTime};
use rangemap::RangeMap;
use serde::{Deserialize, Serialize};

use self::task_set::TaskSet;
use crate::{
    breaks::Break,
    model::{
        AttemptDetails, Canceller, Cause, ClaimId, Class, Held, JobInfo, JobState, Layout, LiveAttempt, OnLost,
        Outcome, PayloadRef, Summary, TaskLabels, TaskPage, Terms, Topic, limits,
    },
    replicated::queue::Amended,
    wire::HeldAttempt,
};

/// Added to a lease before it expires. It covers the time that a runner takes to freeze a job.
pub const EXPIRY_MARGIN: Duration = Duration::from_secs(3);

/// A runner and its claim name an attempt.
pub type AttemptKey = (NodeId, ClaimId);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job<P = PayloadRef> {
    pub info: Arc<JobInfo>,
    pub payload: Option<Arc<P>>,
    /// The index of the last entry that changed the job.
    pub version: u64,
    pub attempts: BTreeMap<AttemptKey, LiveAttempt>,
    pub declined_by: BTreeSet<NodeId>,
    pub last_decline: Option<(NodeId, String)>,
    pub cancelled: bool,
    pub has_run: bool,
    cancelled_tasks: TaskSet,
    held: Option<Held>,
    is_suspended: bool,
    /// The latest that it has taken on each topic.
    amendments: BTreeMap<Topic, Amended>,
    /// The places that wait for a dependency, or for their time to begin.
    gated: TaskSet,
    /// The other places that were never granted.
    fresh: TaskSet,
    gangs: BTreeMap<u32, Gang>,
    /// How often each unfinished task was requeued. Those attempts do not count as lost.
    requeues: BTreeMap<u32, u32>,
    /// The places that wait for another try, with the number that their next attempt takes.
    again: BTreeMap<u32, u32>,
    finished: RangeMap<u32, JobState>,
    counts: BTreeMap<JobState, u32>,
    nodes: Vec<NodeId>,
    highest_attempt: u32,
    started: Option<WallTime>,
    ended: Option<WallTime>,
    outcome: Option<Outcome>,
    pages_are_lost: bool,
    /// No attempt takes a number up to this, as lost entries may have used them.
    skipped_attempts: u32,
    /// How often each unfinished task has failed, and was run again for `--retries`.
    failures: BTreeMap<u32, u32>,
    /// These three are as in [`Summary`].
    given: Option<(u32, u64)>,
    cancellers: Vec<Canceller>,
    pub records: u64,
    /// How many of its records keep the end of an attempt's output.
    tails: u32,
    /// The places that an update has given other terms than the request's.
    own_terms: Vec<(Terms, TaskSet)>,
    /// What tasks were granted, where that is not the request's class and layout.
    granted: BTreeMap<u32, (Arc<Class>, Layout)>,
    /// The places that were held or released after the whole job last was.
    task_holds: RangeMap<u32, Option<Held>>,
    /// As `again`, for the places that an update has put back among the gated.
    gated_again: BTreeMap<u32, u32>,
    /// How often its dependencies or its begin time have changed.
    pub gate_revision: u32,
    task_labels: TaskLabels,
    is_suspended_by_admin: bool,
    declines: u32,
    /// When each node first and last declined it, since a task last ran there or the job was released.
    declined_between: BTreeMap<NodeId, (WallTime, WallTime)>,
    #[serde(skip)]
    changed_pages: BTreeSet<u16>,
}

/// An attempt on several nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Gang {
    number: u32,
    /// The first runs the script.
    parts: Vec<AttemptKey>,
    /// The most severe ending of a part so far. Once there is one, the other parts must stop.
    verdict: Option<(Severity, Outcome)>,
}

/// One part's ending makes the others end too. The most severe is the likeliest cause, and so the attempt's outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
enum Severity {
    Halted,
    ScriptFailed,
    LimitBroken,
    Requeued,
    NodeLost,
    Completed,
    ScriptNeverRan,
}

impl Job {
    pub fn new(info: Arc<JobInfo>, payload: Arc<PayloadRef>, version: u64) -> Self {
        Self { payload: Some(payload), version, ..Self::without_payload(info) }
    }

    /// A job that only gossip remembers. Its attempts may finish, but none can start.
    pub fn without_payload(info: Arc<JobInfo>) -> Self {
        let (request, mut fresh, mut gated) = (&info.request, TaskSet::default(), TaskSet::default());
        if request.after.is_empty() && request.begin.is_none() { &mut fresh } else { &mut gated }
            .add(0..info.task_count());
        Self {
            held: request.held.then_some(Held::ByOwner),
            info,
            fresh,
            gated,
            cancelled_tasks: TaskSet::default(),
            is_suspended: false,
            amendments: BTreeMap::new(),
            gangs: BTreeMap::new(),
            requeues: BTreeMap::new(),
            pages_are_lost: false,
            skipped_attempts: 0,
            failures: BTreeMap::new(),
            given: None,
            cancellers: Vec::new(),
            records: 0,
            tails: 0,
            own_terms: Vec::new(),
            granted: BTreeMap::new(),
            task_holds: RangeMap::new(),
            gated_again: BTreeMap::new(),
            gate_revision: 0,
            task_labels: TaskLabels::default(),
            is_suspended_by_admin: false,
            declines: 0,
            declined_between: BTreeMap::new(),
            changed_pages: BTreeSet::new(),
            payload: None,
            version: 0,
            attempts: BTreeMap::new(),
            declined_by: BTreeSet::new(),
            last_decline: None,
            cancelled: false,
            has_run: false,
            again: BTreeMap::new(),
            finished: RangeMap::new(),
            counts: BTreeMap::new(),
            nodes: Vec::new(),
            highest_attempt: 0,
            started: None,
            ended: None,
            outcome: None,
        }
    }

    pub fn waiting(&self) -> u32 {
        self.ungated().saturating_add(self.gated.count())
    }

    fn ungated(&self) -> u32 {
        self.fresh.count().saturating_add(self.again.len() as u32)
    }

    fn running(&self) -> u32 {
        let is_gang = self.info.request.class.is_gang();
        (if is_gang { self.gangs.len() } else { self.attempts.values().filter(|it| !it.overtaken).count() }) as u32
    }

    pub fn claimable(&self) -> u32 {
        let limit = self.info.request.array.as_ref().and_then(|array| array.max_running);
        let limit = if self.is_suspended || self.is_suspended_by_admin { Some(0) } else { limit };
        let unheld = match self.held {
            _ if !self.task_holds.is_empty() => self.open_places().count(),
            Some(_) => 0,
            None => self.ungated(),
        };
        limit.map_or(u32::MAX, |limit| limit.saturating_sub(self.running())).min(unheld)
    }

    pub fn is_final(&self) -> bool {
        self.ended.is_some()
    }

    /// Whether silence alone may end this attempt. Where nothing would rerun, ending it cannot make an overlap.
    pub fn can_expire(&self, attempt: &LiveAttempt) -> bool {
        let is_pinned = attempt.pinned && !Break::ExpirePinned.is_on();
        let is_retried = self.info.may_rerun() && self.info.on_lost != OnLost::Wait && !is_pinned;
        let is_over = self.is_cancelled(attempt.place) || self.has_completed(attempt.place);
        !attempt.overtaken && (is_retried || is_over || self.info.request.attached)
    }

    /// Whether a steward that has heard nothing of the attempt for this long should end it.
    pub fn is_overdue(&self, attempt: &LiveAttempt, silence: Duration) -> bool {
        self.can_expire(attempt) && silence >= self.info.lease.saturating_add(EXPIRY_MARGIN)
    }

    pub fn racing_attempts(&self) -> impl Iterator<Item = AttemptKey> {
        (self.info.on_lost == OnLost::Race).then(|| self.attempts.keys().copied()).into_iter().flatten()
    }

    pub fn grant(&mut self, key: AttemptKey, class: &Class, pinned: bool, at: WallTime) {
        if let Some(task) = self.next_task(class) {
            self.add_attempt(key, task, pinned, at);
        }
    }

    /// Takes a runner's word for a grant that was lost with the log. It replaces any earlier attempt of its task.
    pub fn adopt(&mut self, runner: NodeId, holding: &HeldAttempt, at: WallTime) {
        let place = match (&self.info.request.array, holding.task) {
            (Some(array), Some(task)) => array.places(task, task).next(),
            _ => Some(0),
        };
        let is_open = |place: &u32| *place < self.info.task_count() && !self.finished.contains_key(place);
        let Some(place) = place.filter(is_open) else { return };
        let _no_longer_waiting =
            (self.fresh.take(place..place + 1), self.gated.take(place..place + 1), self.again.remove(&place));
        let (key, is_gang) = ((runner, holding.claim), self.info.request.class.is_gang());
        if is_gang {
            // Which of its nodes is the first was lost too, so the attempt is stopped and tried again.
            let gang =
                self.gangs.entry(place).or_insert(Gang { number: holding.number, parts: Vec::new(), verdict: None });
            (gang.number, gang.verdict) =
                (gang.number.max(holding.number), Some((Severity::NodeLost, Cause::Lost.into())));
            gang.parts.push(key);
        } else {
            self.attempts.retain(|_, attempt| attempt.place != place);
        }
        self.add_attempt(key, (place, holding.number), !holding.freezes, at);
    }

    /// Takes gossip's word for an ending that was lost with the log, so that nobody has to take it back.
    pub fn end_as(&mut self, summary: &Summary, at: WallTime) {
        let ranges = summary.unsuccessful.iter().map(|&(first, last)| (first..last.saturating_add(1), summary.state()));
        *self = Self {
            fresh: TaskSet::default(),
            gated: TaskSet::default(),
            pages_are_lost: true,
            declined_by: summary.declined_by.clone(),
            last_decline: summary.last_decline.clone(),
            cancelled: summary.cancelled,
            has_run: summary.has_run,
            finished: ranges.filter(|(places, _)| !places.is_empty()).collect(),
            counts: summary.finished.clone(),
            nodes: summary.nodes.clone(),
            highest_attempt: summary.attempt,
            started: summary.started,
            ended: summary.ended.or(Some(at)),
            outcome: summary.outcome.clone(),
            given: summary.given,
            cancellers: summary.cancellers.clone(),
            payload: self.payload.take(),
            ..Self::without_payload(self.info.clone())
        };
    }

    /// Notes what the record of one of its attempts says of the whole job, and cuts that record to its limits.
    pub fn take_details(&mut self, details: &mut AttemptDetails) {
        self.given = (!details.is_placeholder).then_some((details.cpus, details.mem_mib)).or(self.given);
        // An ending can overtake the gossip of its cancel.
        if let Some(user) = details.cancelled_by.clone() {
            self.note_canceller(Canceller { user, tasks: details.task.map(|task| (task, task)) });
        }
        self.tails = self.tails.saturating_add((!details.tail.is_empty()).into());
        if self.tails > limits::TAILS {
            details.tail.clear();
        }
    }

    /// Records a runner's word on how an attempt ended.
    pub fn end(&mut self, key: AttemptKey, outcome: Outcome, at: WallTime) {
        let Some(attempt) = self.attempts.remove(&key) else { return };
        if let Cause::Declined(reason) | Cause::NodeFault(reason) = &outcome.cause {
            self.declined_by.insert(attempt.runner);
            self.last_decline = Some((attempt.runner, reason.clone()));
            self.declines = self.declines.wrapping_add(1);
            self.declined_between.entry(attempt.runner).or_insert((at, at)).1 = at;
        }
        let ran_script = self.peers(attempt.place).first().is_none_or(|first| *first == key);
        self.has_run |= ran_script && outcome.exit_code.is_some();
        let Some(outcome) = self.end_part(&attempt, outcome) else { return };
        if !outcome.cause.nothing_ran() {
            self.note_run(&attempt);
        }
        let number = self.gangs.remove(&attempt.place).map_or(attempt.number, |gang| gang.number);
        let attempt = LiveAttempt { number, ..attempt };
        match outcome.cause {
            _ if outcome.cause.nothing_ran() => self.put_back(&attempt, number, at),
            Cause::Lost => self.put_back(&attempt, number.saturating_add(1), at),
            Cause::Requeued(_) => self.requeue(&attempt, outcome, at),
            Cause::Exited | Cause::Signal(_) if outcome.state() == JobState::Failed => self.fail(&attempt, outcome, at),
            _ => self.finish(attempt.place, outcome, at),
        }
    }

    /// The attempt's runner has been silent for a whole lease.
    pub fn expire(&mut self, key: AttemptKey, at: WallTime) {
        let Some(attempt) = self.attempts.get(&key).filter(|attempt| self.can_expire(attempt)).cloned() else { return };
        if self.info.on_lost == OnLost::Race {
            self.attempts.insert(key, LiveAttempt { overtaken: true, ..attempt });
            self.note_run(&attempt);
            self.put_back(&attempt, attempt.number.saturating_add(1), at);
        } else {
            self.end(key, Cause::Lost.into(), at);
        }
    }

    pub fn cancel(&mut self, at: WallTime) {
        if !self.is_final() {
            self.cancelled = true;
            self.finish_waiting(Cause::Cancelled.into(), at);
        }
    }

    /// Ends every task that waits. Those that run go on.
    pub fn finish_waiting(&mut self, outcome: Outcome, at: WallTime) {
        self.finish_waiting_in(task_set::ALL, &outcome, at);
    }

    fn finish_waiting_in(&mut self, places: Range<u32>, outcome: &Outcome, at: WallTime) {
        for waiting in [self.fresh.take(places.clone()), self.gated.take(places.clone())].concat() {
            self.record(waiting, outcome.clone(), at);
        }
        for place in self.again.keys().copied().filter(|place| places.contains(place)).collect::<Vec<_>>() {
            self.finish(place, outcome.clone(), at);
        }
    }

    fn note_run(&mut self, attempt: &LiveAttempt) {
        let mut nodes = mem::take(&mut self.nodes);
        self.add_nodes(&mut nodes, attempt);
        self.nodes = nodes;
        self.declined_between.remove(&attempt.runner);
        self.highest_attempt = self.highest_attempt.max(attempt.number);
        // A single task is timed by its latest attempt, and an array from its first.
        let earlier = self.started.filter(|_| self.info.request.array.is_some());
        self.started = Some(earlier.map_or(attempt.since, |earlier| earlier.min(attempt.since)));
    }

    fn add_nodes(&self, nodes: &mut Vec<NodeId>, attempt: &LiveAttempt) {
        let peers = self.peers(attempt.place).iter().map(|(node, _)| *node);
        if self.info.request.array.is_none() {
            nodes.retain(|&node| node != attempt.runner && !self.info.request.class.is_gang());
        }
        for node in peers.chain([attempt.runner]) {
            if !nodes.contains(&node) {
                nodes.push(node);
            }
        }
    }

    fn is_cancelled(&self, place: u32) -> bool {
        self.cancelled || self.cancelled_tasks.contains(place)
    }

    fn next_task(&mut self, class: &Class) -> Option<(u32, u32)> {
        let (place, number) = if self.is_uniform() {
            self.again.pop_first().or_else(|| Some((self.fresh.pop_first()?, 1)))?
        } else {
            let place = self.grant_place_in(class)?;
            self.fresh.take(place..place + 1);
            (place, self.again.remove(&place).unwrap_or(1))
        };
        Some((place, number.max(self.skipped_attempts.saturating_add(1))))
    }

    fn add_attempt(&mut self, (runner, claim): AttemptKey, (place, number): (u32, u32), pinned: bool, since: WallTime) {
        let (pinned, version) = (pinned && self.info.freezes(), self.version);
        let attempt = LiveAttempt { runner, claim, place, number, pinned, overtaken: false, since, version };
        self.attempts.insert((runner, claim), attempt);
        self.changed_pages.insert(TaskPage::of(place));
    }

    fn requeue(&mut self, attempt: &LiveAttempt, outcome: Outcome, at: WallTime) {
        let requeues = self.requeues.entry(attempt.place).or_default();
        *requeues = requeues.saturating_add(1);
        if self.info.may_rerun() && *requeues <= limits::REQUEUES {
            self.put_back(attempt, attempt.number.saturating_add(1), at);
        } else {
            self.finish(attempt.place, outcome, at);
        }
    }

    fn fail(&mut self, attempt: &LiveAttempt, outcome: Outcome, at: WallTime) {
        let failures = self.failures.entry(attempt.place).or_default();
        *failures = failures.saturating_add(1).min(if Break::RetryForEver.is_on() { 1 } else { u32::MAX });
        if *failures <= self.info.request.retries && !self.is_cancelled(attempt.place) {
            self.requeue(attempt, outcome, at);
        } else {
            self.finish(attempt.place, outcome, at);
        }
    }

    fn put_back(&mut self, attempt: &LiveAttempt, next_number: u32, at: WallTime) {
        let is_rerun = next_number > attempt.number;
        let losses = next_number.saturating_sub(self.requeues.get(&attempt.place).copied().unwrap_or(0));
        let losses = losses.saturating_sub(self.skipped_attempts);
        self.changed_pages.insert(TaskPage::of(attempt.place));
        if attempt.overtaken {
            // Its task was put back when it was overtaken.
        } else if self.is_cancelled(attempt.place) {
            self.finish(attempt.place, Cause::Cancelled.into(), at);
        } else if self.payload.is_none() || (is_rerun && (!self.info.may_rerun() || losses > limits::ATTEMPTS)) {
            self.finish(attempt.place, Cause::Lost.into(), at);
        } else {
            self.again.insert(attempt.place, next_number);
        }
    }

    fn finish(&mut self, place: u32, outcome: Outcome, at: WallTime) {
        self.again.remove(&place);
        self.requeues.remove(&place);
        self.failures.remove(&place);
        self.granted.remove(&place);
        // Under `race` the first outcome stands, and the other attempts die at their next renewal.
        if self.info.on_lost == OnLost::Race {
            self.attempts.retain(|_, attempt| attempt.place != place);
        }
        self.record(place..place.saturating_add(1), outcome, at);
    }

    fn record(&mut self, places: Range<u32>, outcome: Outcome, at: WallTime) {
        if places.is_empty() {
            return;
        }
        let count = self.counts.entry(outcome.state()).or_default();
        *count = count.saturating_add(places.len() as u32);
        self.changed_pages.extend(TaskPage::of(places.start)..=TaskPage::of(places.end - 1));
        self.finished.insert(places, outcome.state());
        if self.outcome.as_ref().is_none_or(|held| held.state() == JobState::Completed) {
            self.outcome = Some(outcome);
        }
        if self.waiting() == 0 && self.attempts.is_empty() {
            self.amendments.clear();
            (self.task_holds, self.gated_again, self.granted) = Default::default();
            self.ended = Some(at);
        }
    }
}
