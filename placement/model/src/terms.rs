//! What a task needs. An array's tasks all need the same, until some of them are updated.

use std::{collections::BTreeMap, ops::Range, sync::Arc, time::Duration};

use peerq_gossip::codec::Unknown;
use serde::{Deserialize, Serialize};

use crate::{Class, Held, Layout, Request, Summary};

/// The indices of every task, and of a job that is no array.
pub const ALL_TASKS: (u32, u32) = (0, u32::MAX);

/// These fields of a [`Request`], which change together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub class: Arc<Class>,
    pub alternatives: Vec<Arc<Class>>,
    pub layout: Layout,
}

/// What a summary adds for a job that has several classes, or tasks that were changed apart from the others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskGroups {
    /// In the order of preference. A task with alternatives can be claimed in each of them.
    pub classes: Vec<ClassGroup>,
    /// The places that have other terms than the request's.
    pub terms: Vec<(Terms, Vec<Range<u32>>)>,
    pub holds: Vec<(Range<u32>, Held)>,
    pub labels: TaskLabels,
    pub unknown: Unknown,
}

/// The names and comments that single tasks have of their own, by index.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskLabels {
    pub names: BTreeMap<u32, String>,
    pub comments: BTreeMap<u32, Option<String>>,
}

impl TaskLabels {
    pub fn tasks(&self) -> impl Iterator<Item = u32> {
        self.names.keys().chain(self.comments.keys()).copied()
    }

    pub fn bytes(&self) -> usize {
        self.names.values().chain(self.comments.values().flatten()).map(String::len).sum()
    }

    pub fn apply(&self, task: Option<u32>, request: &mut Request) {
        if let Some(name) = task.and_then(|task| self.names.get(&task)) {
            let earlier = std::mem::replace(&mut request.name, name.clone());
            request.name_in_files.get_or_insert(earlier);
        }
        task.and_then(|task| self.comments.get(&task)).into_iter().for_each(|it| request.comment = it.clone());
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClassGroup {
    pub class: Arc<Class>,
    pub claimable: u32,
    /// The places of the tasks that run in this class.
    pub running: Vec<Range<u32>>,
}

impl Terms {
    pub fn classes(&self) -> impl Iterator<Item = &Arc<Class>> {
        std::iter::once(&self.class).chain(&self.alternatives)
    }

    pub fn edited(&self, edit: impl Fn(&mut Class)) -> Self {
        let mut terms = self.clone();
        std::iter::once(&mut terms.class).chain(&mut terms.alternatives).for_each(|class| edit(Arc::make_mut(class)));
        terms
    }
}

impl Request {
    pub fn terms(&self) -> Terms {
        Terms { class: self.class.clone(), alternatives: self.alternatives.clone(), layout: self.layout }
    }

    pub fn set_terms(&mut self, terms: Terms) {
        Terms { class: self.class, alternatives: self.alternatives, layout: self.layout } = terms;
    }

    pub fn classes(&self) -> impl Iterator<Item = &Arc<Class>> {
        std::iter::once(&self.class).chain(&self.alternatives)
    }

    /// Each once, in the order of preference.
    pub fn partitions(&self) -> Vec<&str> {
        self.classes().filter_map(|class| class.partition.as_deref()).fold(Vec::new(), |mut names, name| {
            names.extend((!names.contains(&name)).then_some(name));
            names
        })
    }

    /// The first is the class's own.
    pub fn set_partitions(&mut self, names: impl IntoIterator<Item = String>) {
        let (class, mut names) = (Class::clone(&self.class), names.into_iter());
        self.class = Arc::new(Class { partition: names.next(), ..class.clone() });
        self.alternatives = names.map(|name| Class { partition: Some(name), ..class.clone() }.into()).collect();
    }

    /// The request as a client would send it, without what its origin has made of it.
    pub fn as_asked(&self) -> Self {
        let mut request = Self { class: self.class.as_asked().into(), ..self.clone() };
        request.set_partitions(self.partitions().into_iter().map(Into::into));
        request
    }
}

impl Summary {
    /// Each class in which tasks run, and how many do.
    pub fn running_classes(&self) -> impl Iterator<Item = (&Arc<Class>, u32)> {
        let counted =
            |group: &ClassGroup| group.running.iter().map(|places| places.len() as u32).fold(0, u32::saturating_add);
        let groups = self.groups.iter().flat_map(|groups| &groups.classes).map(move |it| (&it.class, counted(it)));
        groups.chain(self.groups.is_none().then_some((self.class(), self.running))).filter(|(_, count)| *count > 0)
    }

    /// The class in which this task runs or, if it does not, the first that it asks for.
    pub fn class_of(&self, task: Option<u32>) -> &Arc<Class> {
        let Some((groups, place)) = self.groups_with(task) else { return self.class() };
        let running = groups.classes.iter().find(|group| has_place(&group.running, place)).map(|group| &group.class);
        running.or(self.own_terms(task).map(|terms| &terms.class)).unwrap_or(self.class())
    }

    /// The terms of this task, if they are not the request's.
    pub fn own_terms(&self, task: Option<u32>) -> Option<&Terms> {
        let (groups, place) = self.groups_with(task)?;
        groups.terms.iter().find(|(_, places)| has_place(places, place)).map(|(terms, _)| terms)
    }

    /// Whether this time limit is longer than that of any task that runs.
    pub fn is_extended_by(&self, limit: Option<Duration>) -> bool {
        self.running_classes().any(|(class, _)| class.is_extended_by(limit))
    }

    /// Whether an admin has set the priority of any of these tasks.
    pub fn has_fixed_priority(&self, tasks: (u32, u32)) -> bool {
        let named = self.info.places(tasks);
        let mut rest = named.len();
        for (terms, places) in self.groups.iter().flat_map(|groups| &groups.terms) {
            let count: usize = places.iter().map(|it| (it.start.max(named.start)..it.end.min(named.end)).len()).sum();
            if count > 0 && terms.class.has_fixed_priority {
                return true;
            }
            rest = rest.saturating_sub(count);
        }
        rest > 0 && self.class().has_fixed_priority
    }

    pub fn hold_of(&self, task: Option<u32>) -> Option<Held> {
        let Some((groups, place)) = self.groups_with(task) else { return self.held };
        groups.holds.iter().find(|(places, _)| places.contains(&place)).map(|(_, held)| *held)
    }

    fn groups_with(&self, task: Option<u32>) -> Option<(&TaskGroups, u32)> {
        Some((self.groups.as_deref()?, self.info.places((task?, task?)).start))
    }
}

fn has_place(ranges: &[Range<u32>], place: u32) -> bool {
    ranges.iter().any(|places| places.contains(&place))
}
