//! A job whose tasks are not all alike: they may run in one of several classes, or some were updated or held.

use std::{ops::Range, sync::Arc, time::Duration};

use super::{Job, task_set::TaskSet};
use crate::model::{Class, ClassGroup, Held, JobInfo, Layout, TaskGroups, Terms, limits};

impl Job {
    /// Nearly every job is, and needs none of the work below.
    pub(super) fn is_uniform(&self) -> bool {
        self.info.request.alternatives.is_empty()
            && self.own_terms.is_empty()
            && self.granted.is_empty()
            && self.task_holds.is_empty()
    }

    /// Every class that a waiting task may ask for.
    pub fn classes(&self) -> impl Iterator<Item = &Arc<Class>> {
        self.info.request.classes().chain(self.own_terms.iter().flat_map(|(terms, _)| terms.classes()))
    }

    pub fn claimable_classes(&self) -> Vec<Arc<Class>> {
        match self.claimable() {
            0 => Vec::new(),
            _ if self.is_uniform() => vec![self.info.request.class.clone()],
            _ => self.open_groups().iter().flat_map(|(terms, _)| terms.classes()).cloned().collect(),
        }
    }

    /// The class and layout of a running task, unless they are the request's.
    pub fn granted(&self, place: u32) -> Option<&(Arc<Class>, Layout)> {
        self.granted.get(&place)
    }

    pub fn info_at(&self, place: u32) -> Arc<JobInfo> {
        let own = self.granted(place).map(|(class, layout)| self.info.with_class(class.clone(), *layout));
        let mut info = own.map_or_else(|| self.info.clone(), Arc::new);
        if self.own_name(self.info.task_at(place)).is_some() {
            self.task_labels.apply(self.info.task_at(place), &mut Arc::make_mut(&mut info).request);
        }
        info
    }

    pub fn own_name(&self, task: Option<u32>) -> Option<&String> {
        self.task_labels.names.get(&task?)
    }

    /// The waiting places that are neither gated nor held.
    pub(super) fn open_places(&self) -> TaskSet {
        let mut open = self.fresh.clone();
        self.again.keys().for_each(|&place| open.add(place..place.saturating_add(1)));
        self.holds().for_each(|(places, _)| drop(open.take(places)));
        open
    }

    /// Chooses the first task that may run in this class, and notes that it does.
    pub(super) fn grant_place_in(&mut self, class: &Class) -> Option<u32> {
        let first_of = |(terms, places): (Terms, TaskSet)| {
            let class = terms.classes().find(|it| ***it == *class)?.clone();
            Some((places.ranges().next()?.start, class, terms.layout))
        };
        let (place, class, layout) = self.open_groups().into_iter().filter_map(first_of).min_by_key(|(at, ..)| *at)?;
        let request = &self.info.request;
        if request.array.is_none() {
            let request = &mut Arc::make_mut(&mut self.info).request;
            if let Some(chosen) = request.alternatives.iter_mut().find(|it| **it == class) {
                std::mem::swap(chosen, &mut request.class);
            }
        } else if (&class, layout) == (&request.class, request.layout) {
            self.granted.remove(&place);
        } else {
            self.granted.insert(place, (class, layout));
        }
        Some(place)
    }

    /// For what changes under a running task too: its priority and its time limit.
    pub(super) fn edit_classes(&mut self, places: Range<u32>, edit: impl Fn(&mut Class)) {
        if self.edit_terms(places.clone(), |terms| terms.edited(&edit)) {
            self.granted.range_mut(places).for_each(|(_, (class, _))| edit(Arc::make_mut(class)));
        }
        self.drop_plain_grants();
    }

    /// An attempt that is newer than this version of the job gains no time.
    pub(super) fn set_checked_limit(&mut self, places: Range<u32>, limit: Option<Duration>, version: u64) {
        let common = (self.info.request.class.clone(), self.info.request.layout);
        let unchecked = self.attempts.values().filter(|it| it.version > version && places.contains(&it.place));
        let grants = unchecked.map(|it| (it.place, self.granted(it.place).unwrap_or(&common).clone()));
        let kept = Vec::from_iter(grants.filter(|(_, (class, _))| class.is_extended_by(limit)));
        if kept.is_empty() || self.info.request.array.is_some() {
            self.edit_classes(places, |class| class.time_limit = limit);
            self.granted.extend(kept);
            self.drop_plain_grants();
        }
    }

    /// Tasks that run keep what they have. All tasks have one count of nodes, which changes only while none runs.
    pub(super) fn replace_terms(&mut self, places: Range<u32>, terms: &Terms, keeps_time_limit: bool) {
        let (request, is_idle) = (&self.info.request, self.attempts.is_empty());
        let may_resize = is_idle && places == (0..self.info.task_count());
        if (is_idle || request.array.is_some()) && (may_resize || terms.class.nodes == request.class.nodes) {
            self.edit_terms(places, |old| {
                terms.edited(|class| {
                    class.copy_priority(&old.class);
                    let is_alike = |it: &&Arc<Class>| (&it.partition, &it.qos) == (&class.partition, &class.qos);
                    let kept = old.classes().find(is_alike).filter(|_| keeps_time_limit);
                    class.time_limit = kept.map_or(class.time_limit, |it| it.time_limit);
                })
            });
            self.drop_plain_grants();
        }
    }

    pub(super) fn groups(&self) -> Option<Box<TaskGroups>> {
        if self.is_uniform() && self.task_labels.tasks().next().is_none() {
            return None;
        }
        let (most, mut classes) = (self.claimable(), Vec::<(Arc<Class>, u32, TaskSet)>::new());
        let mut add = |class: &Arc<Class>, claimable: u32, running: Range<u32>| {
            let at = classes.iter().position(|(known, ..)| known == class).unwrap_or(classes.len());
            classes.extend((at == classes.len()).then(|| (class.clone(), 0, TaskSet::default())));
            classes[at].1 = classes[at].1.saturating_add(claimable).min(most);
            classes[at].2.add(running);
        };
        for (terms, places) in self.open_groups() {
            terms.classes().for_each(|class| add(class, places.count(), 0..0));
        }
        for place in self.attempts.values().filter(|attempt| !attempt.overtaken).map(|attempt| attempt.place) {
            let class = self.granted(place).map_or(&self.info.request.class, |(class, _)| class);
            add(class, 0, place..place.saturating_add(1));
        }
        let group =
            |(class, claimable, running): (_, _, TaskSet)| ClassGroup { class, claimable, running: running.into() };
        Some(Box::new(TaskGroups {
            classes: classes.into_iter().map(group).collect(),
            terms: self.own_terms.iter().map(|(terms, places)| (terms.clone(), places.ranges().collect())).collect(),
            holds: self.holds().collect(),
            labels: self.task_labels.clone(),
            unknown: Default::default(),
        }))
    }

    /// The hold that keeps the whole job waiting, if no task waits for anything else.
    pub(super) fn whole_hold(&self) -> Option<Held> {
        if self.task_holds.is_empty() {
            return self.held;
        }
        let mut waiting = self.fresh.clone();
        self.gated.ranges().chain(self.again.keys().map(|&at| at..at.saturating_add(1))).for_each(|it| waiting.add(it));
        let holds: Vec<Held> =
            self.holds().filter(|(at, _)| !waiting.take(at.clone()).is_empty()).map(|it| it.1).collect();
        holds.first().copied().filter(|_| waiting.count() == 0)
    }

    fn holds(&self) -> impl Iterator<Item = (Range<u32>, Held)> {
        let all = 0..self.info.task_count();
        let rest = Vec::from_iter(self.task_holds.gaps(&all).map(|places| (places, self.held)));
        let own = self.task_holds.iter().map(|(places, held)| (places.clone(), *held));
        own.chain(rest).filter_map(|(places, held)| Some((places, held?)))
    }

    fn open_groups(&self) -> Vec<(Terms, TaskSet)> {
        self.grouped(self.open_places())
    }

    /// These places by their terms, the request's first. No group is empty.
    fn grouped(&self, mut places: TaskSet) -> Vec<(Terms, TaskSet)> {
        let mut take = |own: &TaskSet| TaskSet::from(own.ranges().flat_map(|it| places.take(it)).collect::<Vec<_>>());
        let own = Vec::from_iter(self.own_terms.iter().map(|(terms, own)| (terms.clone(), take(own))));
        [(self.info.request.terms(), places)].into_iter().chain(own).filter(|(_, it)| it.count() > 0).collect()
    }

    /// Returns false, and changes nothing, if the tasks would have too many different terms.
    fn edit_terms(&mut self, places: Range<u32>, edit: impl Fn(&Terms) -> Terms) -> bool {
        let (all, before) = (0..self.info.task_count(), self.info.request.terms());
        let common = if places == all { edit(&before) } else { before.clone() };
        let mut own = Vec::<(Terms, TaskSet)>::new();
        for (terms, mut rest) in self.grouped(vec![all].into()) {
            let edited = (edit(&terms), rest.take(places.clone()));
            for (terms, places) in [edited, (terms, rest.into())] {
                match own.iter_mut().find(|(known, _)| *known == terms) {
                    _ if places.is_empty() || terms == common => {}
                    Some((_, known)) => places.into_iter().for_each(|it| known.add(it)),
                    None => own.push((terms, places.into())),
                }
            }
        }
        if own.len() > limits::TASK_TERMS {
            return false;
        }
        for attempt in self.attempts.values().filter(|_| self.info.request.array.is_some()) {
            self.granted.entry(attempt.place).or_insert_with(|| (before.class.clone(), before.layout));
        }
        self.own_terms = own;
        Arc::make_mut(&mut self.info).request.set_terms(common);
        true
    }

    fn drop_plain_grants(&mut self) {
        let request = &self.info.request;
        self.granted.retain(|_, (class, layout)| (&*class, *layout) != (&request.class, request.layout));
    }
}
