//! The CRDT queue: a summary of every job, on every node. The newer version of a summary wins.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use crdts::LWWReg;
use peerq_gossip::{WallTime, codec::supersedes};
use rangemap::RangeInclusiveMap;

use crate::{
    model::{
        After, Amendment, Class, Eviction, Held, JobKey, JobNumber, JobState, LedgerId, Position, Summary, TaskChange,
        TaskPage, TaskTopic, Topic,
    },
    replicated::{pruned::Pruned, settings::Stamp, shared::FactKey},
};

pub type Amended = LWWReg<Amendment, Stamp>;

/// Jobs of one class, oldest first, each with the place of this class among its own.
pub type ClassQueue = BTreeSet<(WallTime, JobKey, usize)>;

/// What the latest hold or release says of each range of task indices.
pub fn holds_by_task<'a>(amendments: impl Iterator<Item = &'a Amended>) -> RangeInclusiveMap<u32, Option<Held>> {
    let mut amendments = Vec::from_iter(amendments);
    amendments.sort_by_key(|amended| amended.marker);
    let hold = |amended: &Amended| match amended.val.task_change()? {
        ((first, last), TaskChange::Hold(held)) if first <= last => Some((first..=last, held)),
        _ => None,
    };
    amendments.into_iter().filter_map(hold).collect()
}

#[derive(Default)]
pub struct Queue {
    jobs: BTreeMap<JobKey, Arc<Summary>>,
    cancels: BTreeSet<JobKey>,
    amendments: BTreeMap<(JobKey, Topic), Amended>,
    pages: BTreeMap<(JobKey, u16), Arc<TaskPage>>,
    numbers: BTreeSet<(JobNumber, JobKey)>,
    unfinished: BTreeSet<JobKey>,
    running: BTreeSet<JobKey>,
    preemptible: BTreeSet<JobKey>,
    gated: BTreeSet<JobKey>,
    /// The jobs for whose start some other has waited.
    awaited: BTreeSet<JobKey>,
    claimable: BTreeMap<Arc<Class>, ClassQueue>,
    /// A job with several classes stands in the line of each, as if it had that one alone.
    by_class: BTreeMap<JobKey, Vec<Arc<Summary>>>,
    /// By block. Nothing of their jobs enters the queue again.
    pruned: BTreeMap<u64, Pruned>,
    /// The highest [`Summary::records`] in each ledger.
    records: BTreeMap<LedgerId, u64>,
}

impl Queue {
    pub fn get(&self, key: JobKey) -> Option<&Arc<Summary>> {
        self.jobs.get(&key)
    }

    /// More than one only if two nodes drew the same number in a partition.
    pub fn numbered(&self, number: JobNumber) -> impl Iterator<Item = &Arc<Summary>> {
        let first = (number, JobKey { ledger: LedgerId(0), index: 0 });
        self.numbers.range(first..).take_while(move |(found, _)| *found == number).filter_map(|(_, key)| self.get(*key))
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Summary>> {
        self.jobs.values()
    }

    pub fn all_in(&self, ledger: LedgerId) -> impl Iterator<Item = &Arc<Summary>> {
        self.jobs.range(JobKey { ledger, index: 0 }..=JobKey { ledger, index: u16::MAX }).map(|(_, summary)| summary)
    }

    pub fn unfinished(&self) -> impl Iterator<Item = &Arc<Summary>> {
        self.unfinished.iter().filter_map(|key| self.get(*key))
    }

    pub fn running(&self) -> impl Iterator<Item = &Arc<Summary>> {
        self.running.iter().filter_map(|key| self.get(*key))
    }

    pub fn running_in(&self, ledger: LedgerId) -> impl Iterator<Item = &Arc<Summary>> {
        let keys = self.running.range(JobKey { ledger, index: 0 }..=JobKey { ledger, index: u16::MAX });
        keys.filter_map(|key| self.get(*key))
    }

    pub fn has_preemptible_running(&self) -> bool {
        !self.preemptible.is_empty()
    }

    pub fn has_gated(&self) -> bool {
        !self.gated.is_empty()
    }

    /// Whether another job waits to hear that this one has started.
    pub fn is_start_awaited(&self, key: JobKey) -> bool {
        self.awaited.contains(&key) && self.get(key).is_none_or(|job| !job.has_run)
    }

    pub fn unfinished_count(&self) -> usize {
        self.unfinished.len()
    }

    pub fn unfinished_in(&self, ledger: LedgerId) -> impl Iterator<Item = JobKey> {
        self.unfinished.range(JobKey { ledger, index: 0 }..=JobKey { ledger, index: u16::MAX }).copied()
    }

    /// Whether this node has the outcome of each of a ledger's first `count` jobs.
    pub fn has_all_outcomes(&self, ledger: LedgerId, count: u16) -> bool {
        let known = self.jobs.range(JobKey { ledger, index: 0 }..JobKey { ledger, index: count }).count();
        known == usize::from(count) && self.unfinished_in(ledger).next().is_none()
    }

    /// Whether the ledger has retired, and its jobs have since been dropped.
    pub fn is_pruned(&self, ledger: LedgerId) -> bool {
        self.pruned(Pruned::block_of(ledger)).is_some_and(|pruned| pruned.contains(ledger))
    }

    /// The ledger's records that the jobs here show to exist have lower numbers than this.
    pub fn records_of(&self, ledger: LedgerId) -> u64 {
        self.records.get(&ledger).copied().unwrap_or(0)
    }

    /// The positions of those records in every ledger, and the whole streams of the pruned ones.
    pub fn record_positions(&self) -> impl Iterator<Item = Range<Position>> {
        self.pruned_positions().chain(self.records.iter().map(|(ledger, &count)| Position::range(ledger.0, 0..count)))
    }

    /// Where the records are of the jobs that have been dropped.
    pub fn pruned_positions(&self) -> impl Iterator<Item = Range<Position>> {
        let pruned = self.pruned.values().flat_map(Pruned::ledgers);
        pruned.map(|ledgers| Position::of_ledgers(*ledgers.start(), *ledgers.end()))
    }

    /// Who first asked to cancel the job or this task of it, if that was not its owner.
    pub fn cancelled_by(&self, job: JobKey, task: Option<u32>) -> Option<String> {
        let covering = self.task_cancels(job).filter_map(|topic| match (topic, task) {
            (Topic::CancelTasks(first, last), Some(task)) if (first..=last).contains(&task) => {
                Some((self.amendment(job, topic)?.marker, (first, last)))
            }
            _ => None,
        });
        let topic = Topic::CancelledBy(covering.min().map(|(_, tasks)| tasks));
        let Amendment::CancelledBy(canceller) = &self.amendment(job, topic)?.val else { return None };
        Some(canceller.user.clone())
    }

    /// Every job that ended after this is still here. `None` if no job has been dropped.
    pub fn pruned_through(&self) -> Option<WallTime> {
        self.pruned.values().filter_map(|pruned| pruned.last_ending).max()
    }

    /// The ledgers of the jobs that others still wait for.
    pub fn awaited_ledgers(&self) -> BTreeSet<LedgerId> {
        let gated = self.gated.iter().filter_map(|key| self.get(*key));
        gated.flat_map(|job| &job.info.request.after).filter_map(|it| Some(it.job?.ledger)).collect()
    }

    pub fn page_count_in(&self, ledger: LedgerId) -> usize {
        self.pages.range((JobKey { ledger, index: 0 }, 0)..=(JobKey { ledger, index: u16::MAX }, u16::MAX)).count()
    }

    pub fn has_claimable_in(&self, ledger: LedgerId) -> bool {
        self.unfinished_in(ledger).any(|key| self.get(key).is_some_and(|job| job.claimable > 0))
    }

    /// The classes that have a task to start.
    pub fn claimable(&self) -> impl Iterator<Item = (&Arc<Class>, &ClassQueue)> {
        self.claimable.iter()
    }

    /// The job as each of its classes sees it, in the order of preference.
    pub fn in_each_class(&self, key: JobKey) -> &[Arc<Summary>] {
        self.by_class.get(&key).map(Vec::as_slice).or_else(|| self.get(key).map(std::slice::from_ref)).unwrap_or(&[])
    }

    pub fn is_cancel_requested(&self, key: JobKey) -> bool {
        self.cancels.contains(&key)
    }

    pub fn cancels_in(&self, ledger: LedgerId) -> impl Iterator<Item = u16> {
        self.cancels.range(JobKey { ledger, index: 0 }..=JobKey { ledger, index: u16::MAX }).map(|job| job.index)
    }

    /// Whether the whole job is to be cancelled, or this task of it.
    pub fn is_task_cancelled(&self, job: JobKey, task: Option<u32>) -> bool {
        let covers = |topic| matches!((topic, task), (Topic::CancelTasks(first, last), Some(task)) if (first..=last).contains(&task));
        self.is_cancel_requested(job) || self.task_cancels(job).any(covers)
    }

    /// Whether the whole job is to be cancelled, or any task of it.
    pub fn has_cancel(&self, job: JobKey) -> bool {
        self.is_cancel_requested(job) || self.task_cancels(job).next().is_some()
    }

    fn task_cancels(&self, job: JobKey) -> impl Iterator<Item = Topic> {
        self.amendments.range((job, Topic::CancelTasks(0, 0))..(job, Topic::Evict(None))).map(|(&(_, topic), _)| topic)
    }

    /// Whether every task is to be held.
    pub fn is_hold_requested(&self, job: JobKey) -> bool {
        self.amendment(job, Topic::Hold).is_some_and(|it| it.val != Amendment::Hold(None))
            && self.requested_holds(job).iter().all(|(_, held)| held.is_some())
    }

    pub fn is_task_held(&self, job: JobKey, task: Option<u32>) -> bool {
        self.requested_holds(job).get(&task.unwrap_or(0)).is_some_and(Option::is_some)
    }

    pub fn requested_holds(&self, job: JobKey) -> RangeInclusiveMap<u32, Option<Held>> {
        let of_tasks = (job, Topic::FIRST_OF_TASKS)..(job, Topic::OfTasks(TaskTopic::Priority, (0, 0)));
        holds_by_task(
            self.amendment(job, Topic::Hold).into_iter().chain(self.amendments.range(of_tasks).map(|it| it.1)),
        )
    }

    /// The holds, priorities, time limits and terms of a job and of its tasks, which may override each other.
    pub fn task_changes(&self, job: JobKey) -> impl Iterator<Item = &Amended> {
        let of_tasks = self.amendments.range((job, Topic::FIRST_OF_TASKS)..=(job, Topic::LAST));
        self.amendments.range((job, Topic::Hold)..=(job, Topic::TimeLimit)).chain(of_tasks).map(|(_, it)| it)
    }

    pub fn amendment(&self, job: JobKey, topic: Topic) -> Option<&Amended> {
        self.amendments.get(&(job, topic))
    }

    pub fn amendments_in(&self, ledger: LedgerId) -> impl Iterator<Item = (u16, &Amended)> {
        let (first, last) = (JobKey { ledger, index: 0 }, JobKey { ledger, index: u16::MAX });
        self.amendments.range((first, Topic::FIRST)..=(last, Topic::LAST)).map(|((job, _), it)| (job.index, it))
    }

    pub fn is_suspend_requested(&self, job: JobKey) -> bool {
        self.is_suspended_by_admin(job) || self.is_suspended_by_owner(job)
    }

    pub fn is_suspended_by_admin(&self, job: JobKey) -> bool {
        self.amendment(job, Topic::AdminSuspend).is_some_and(|it| it.val == Amendment::AdminSuspend(true))
    }

    /// An admin's suspension takes the place of the owner's.
    pub fn is_suspended_by_owner(&self, job: JobKey) -> bool {
        self.amendment(job, Topic::Suspend).is_some_and(|it| it.val == Amendment::Suspend(true))
            && !self.is_suspended_by_admin(job)
    }

    /// The eviction that this attempt is under. One that only suspends it lapses when its preemptor stops waiting, or
    /// has had its chance and was declined.
    pub fn eviction(&self, job: JobKey, task: Option<u32>, attempt: u32) -> Option<Eviction> {
        let Amendment::Evict(eviction) = self.amendment(job, Topic::Evict(task))?.val else { return None };
        let preemptor_waits = || {
            eviction
                .preemptor
                .and_then(|preemptor| self.get(preemptor))
                .is_some_and(|preemptor| preemptor.claimable > 0 && preemptor.declines == eviction.declines)
        };
        (eviction.attempt == attempt && (!eviction.suspends || preemptor_waits())).then_some(eviction)
    }

    pub fn page(&self, job: JobKey, page: u16) -> Option<&Arc<TaskPage>> {
        self.pages.get(&(job, page))
    }

    /// The states of an array's tasks in these places. Those left out are pending.
    pub fn task_states(&self, job: JobKey, places: Range<u32>) -> impl Iterator<Item = (Range<u32>, JobState)> {
        let pages = (job, TaskPage::of(places.start))..=(job, TaskPage::of(places.end.max(places.start)));
        let states = self.pages.range(pages).flat_map(|(_, page)| page.states());
        states
            .map(move |(run, state)| (run.start.max(places.start)..run.end.min(places.end), state))
            .filter(|(run, _)| !run.is_empty())
    }

    pub fn has_pending_task(&self, job: JobKey, places: Range<u32>) -> bool {
        let started = self.task_states(job, places.clone()).filter(|(_, state)| *state != JobState::Pending);
        started.map(|(run, _)| run.len()).sum::<usize>() < places.len()
    }

    pub(crate) fn merge_amendment(&mut self, job: JobKey, amended: Amended) -> bool {
        let topic = amended.val.topic();
        let is_newer =
            self.amendment(job, topic).is_none_or(|held| held.marker < amended.marker) && !self.is_pruned(job.ledger);
        if is_newer {
            self.amendments.insert((job, topic), amended);
        }
        is_newer
    }

    pub(crate) fn merge_page(&mut self, page: Arc<TaskPage>) -> bool {
        let is_newer =
            self.page(page.job, page.page).is_none_or(|held| supersedes((page.version, &page), (held.version, held)))
                && !self.is_pruned(page.job.ledger);
        if is_newer {
            self.pages.insert((page.job, page.page), page);
        }
        is_newer
    }

    pub(crate) fn request_cancel(&mut self, key: JobKey) -> bool {
        !self.is_pruned(key.ledger) && self.cancels.insert(key)
    }

    pub(crate) fn pruned(&self, block: u64) -> Option<&Pruned> {
        self.pruned.get(&block)
    }

    /// Returns whether it is news. The caller then drops what it names.
    pub(crate) fn merge_pruned(&mut self, pruned: &Pruned) -> bool {
        let held = self.pruned(pruned.block);
        let merged = pruned.union(held);
        let is_news = held != Some(&merged);
        self.pruned.insert(pruned.block, merged);
        is_news
    }

    /// Lists what it drops in `dropped`. Returns the jobs that this node had not seen end.
    pub(crate) fn drop_jobs(&mut self, ledgers: RangeInclusive<LedgerId>, dropped: &mut Vec<FactKey>) -> Vec<JobKey> {
        let (first, last) =
            (JobKey { ledger: *ledgers.start(), index: 0 }, JobKey { ledger: *ledgers.end(), index: u16::MAX });
        let unfinished = self.unfinished.range(first..=last).copied().collect();
        let jobs: Vec<JobKey> = self.jobs.range(first..=last).map(|(key, _)| *key).collect();
        dropped.extend(jobs.into_iter().filter_map(|key| self.take(key)).map(|job| FactKey::Job(job.key)));
        dropped.extend(self.cancels.extract_if(first..=last, |_| true).map(FactKey::Cancel));
        let pages = self.pages.extract_if((first, 0)..=(last, u16::MAX), |_, _| true);
        dropped.extend(pages.map(|((job, page), _)| FactKey::Tasks(job, page)));
        let amendments = self.amendments.extract_if((first, Topic::FIRST)..=(last, Topic::LAST), |_, _| true);
        dropped.extend(amendments.map(|((job, topic), _)| FactKey::Amendment(job, topic)));
        self.records.extract_if(ledgers, |_, _| true).for_each(drop);
        self.awaited.extract_if(first..=last, |_| true).for_each(drop);
        unfinished
    }

    pub(crate) fn merge(&mut self, summary: Arc<Summary>) -> bool {
        let key = summary.key;
        if self.get(key).is_some_and(|held| !supersedes((summary.version, &summary), (held.version, held)))
            || self.is_pruned(key.ledger)
        {
            return false;
        }
        self.take(key);
        self.jobs.insert(key, summary.clone());
        self.numbers.insert((summary.info.number, key));
        if summary.records > self.records_of(key.ledger) {
            self.records.insert(key.ledger, summary.records);
        }
        if !summary.state().is_final() {
            self.unfinished.insert(key);
        }
        if summary.running > 0 {
            self.running.insert(key);
            self.preemptible.extend(summary.running_classes().any(|(class, _)| class.preemptible).then_some(key));
        }
        if summary.gated > 0 {
            self.gated.insert(key);
            let starts =
                summary.info.request.after.iter().filter(|it| matches!(it.after, After::Start | After::StartOrEnd));
            self.awaited.extend(starts.filter_map(|dependency| dependency.job));
        }
        if summary.claimable > 0 {
            if let Some(groups) = &summary.groups {
                let open = groups.classes.iter().filter(|group| group.claimable > 0);
                let each = open.map(|group| summary.in_class(group.class.clone(), group.claimable).into());
                self.by_class.insert(key, each.collect());
            }
            let each = self.by_class.get(&key).map_or(std::slice::from_ref(&summary), Vec::as_slice);
            for (index, job) in each.iter().enumerate() {
                self.claimable.entry(job.class().clone()).or_default().insert((job.info.submitted, key, index));
            }
        }
        true
    }

    pub(crate) fn take(&mut self, key: JobKey) -> Option<Arc<Summary>> {
        let summary = self.jobs.remove(&key)?;
        self.numbers.remove(&(summary.info.number, key));
        for index in [&mut self.unfinished, &mut self.running, &mut self.preemptible, &mut self.gated] {
            index.remove(&key);
        }
        let each = self.by_class.remove(&key);
        for (index, job) in each.as_deref().unwrap_or(std::slice::from_ref(&summary)).iter().enumerate() {
            self.leave_line(job, index);
        }
        Some(summary)
    }

    fn leave_line(&mut self, summary: &Summary, index: usize) {
        let class = &summary.info.request.class;
        let Some(line) = self.claimable.get_mut(class) else { return };
        line.remove(&(summary.info.submitted, summary.key, index));
        if line.is_empty() {
            self.claimable.remove(class);
        }
    }
}
