//! Keeps the members of the groups that rules name in the gossiped settings, so that no decision waits for a lookup.
//!
//! One node, the group's source, looks it up again and again. Another takes over if that node is down or its lookup
//! fails. Members whom the group's entry does not list are added by whichever node gets a request from them.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::NodeId;
use peerq_model::{Setting, UserGroup, limits};
use peerq_placement::Input;
use tokio::{
    sync::{Mutex, Semaphore},
    task::spawn_blocking,
    time::{Instant, sleep, timeout},
};

use crate::{
    core::Core,
    system::{
        groups::{self, Found},
        users::CHECK_LIMIT,
    },
};

/// Shorter would load the directory, and longer would let those who have left a group keep its rights.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
const REFRESH_LIMIT: Duration = Duration::from_secs(30);
/// How long a user's own groups are remembered. A directory that hangs delays one request in this time.
const USER_LIFETIME: Duration = Duration::from_secs(60);
const MAX_USERS: usize = 4096;
/// Lookups that hang keep their threads, and must leave some for the daemon's other work.
const MAX_LOOKUPS: usize = 3;

pub struct Groups {
    core: Core,
    lookups: Arc<Semaphore>,
    /// Held from reading a group until it is written back, so that no member is lost in between.
    writing: Mutex<()>,
    unlisted_in: RefCell<HashMap<String, (Instant, Vec<String>)>>,
}

impl Groups {
    pub fn new(core: Core) -> Self {
        let (writing, unlisted_in) = Default::default();
        Self { core, lookups: Semaphore::new(MAX_LOOKUPS).into(), writing, unlisted_in }
    }

    pub async fn keep_fresh(self: Rc<Self>) {
        loop {
            sleep(REFRESH_INTERVAL).await;
            // An old copy of a group, written again, would bring back those who have left it.
            if self.core.has_heard_peers() {
                self.refresh().await;
            }
        }
    }

    /// The settings that make this node the source of those of the groups that it finds.
    pub async fn adopt(&self, names: Vec<String>) -> Vec<Setting> {
        let found = self.find(names, CHECK_LIMIT).await.into_iter().filter(|(_, found)| found.is_some());
        found.filter_map(|(name, found)| self.change(name, found)).collect()
    }

    /// Adds a user who makes a request to the groups that do not list all their members.
    pub async fn note_user(&self, user: &str) {
        if self.core.read(|peer| peer.gossip().state().settings.groups().is_empty()) {
            return;
        }
        let names = self.groups_that_omit(user).await;
        let added = |name: &String| {
            let lacks_user = |group: &UserGroup| !group.contains(user) && group.unlisted.len() < limits::GROUP_MEMBERS;
            let mut group = self
                .core
                .read(|peer| peer.gossip().state().settings.groups().get(name).filter(|it| lacks_user(it)).cloned())?;
            group.unlisted.insert(user.into());
            Some(Setting::Group(name.clone(), Some(group.into())))
        };
        if names.iter().any(|name| added(name).is_some()) {
            self.write(names.iter().filter_map(added)).await;
        }
    }

    async fn refresh(&self) {
        let found = self.find(self.due(true), REFRESH_LIMIT).await;
        // Another node may have taken over during the lookup.
        let due = self.due(true);
        let changes = found.into_iter().filter(|(name, _)| due.contains(name));
        self.write(changes.filter_map(|(name, found)| self.change(name, found))).await;
        self.write(self.due(false).into_iter().map(|name| Setting::Group(name, None))).await;
    }

    /// The groups that are this node's to look after: those that are named, or else those that no longer are.
    fn due(&self, are_named: bool) -> Vec<String> {
        self.core.read(|peer| {
            let (gossip, settings) = (peer.gossip(), &peer.gossip().state().settings);
            let (named, held) =
                (settings.named_groups(), BTreeSet::from_iter(settings.groups().keys().map(String::as_str)));
            let is_ours = |it: &UserGroup| {
                it.source == self.core.id() || it.is_stale || !gossip.is_up(it.source) || gossip.cannot_write(it.source)
            };
            let names = if are_named { named } else { &held - &named };
            names.into_iter().filter(|name| settings.groups().get(*name).is_none_or(is_ours)).map(Into::into).collect()
        })
    }

    async fn find(&self, names: Vec<String>, limit: Duration) -> Vec<(String, Option<Found>)> {
        if names.is_empty() {
            return Vec::new();
        }
        let with_unlisted = |name: &String| (name.clone(), self.held(name).map(|it| it.unlisted).unwrap_or_default());
        let asked = Vec::from_iter(names.iter().map(with_unlisted));
        let query = move || Vec::from_iter(asked.into_iter().map(|(name, users)| groups::find(&name, users)));
        let mut found = self.look_up(limit, query).await.into_iter().flatten();
        names.into_iter().map(|name| (name, found.next().flatten())).collect()
    }

    fn held(&self, name: &str) -> Option<UserGroup> {
        self.core.read(|peer| peer.gossip().state().settings.groups().get(name).cloned())
    }

    fn change(&self, name: String, found: Option<Found>) -> Option<Setting> {
        let held = self.held(&name);
        let group = updated(held.clone(), found, self.core.id()).filter(|group| Some(group) != held.as_ref())?;
        if group.is_stale {
            tracing::warn!("cannot look up the group {name}, so it keeps the members that it had");
        }
        Some(Setting::Group(name, Some(group.into())))
    }

    async fn groups_that_omit(&self, user: &str) -> Vec<String> {
        let known = self.unlisted_in.borrow().get(user).filter(|(since, _)| since.elapsed() < USER_LIFETIME).cloned();
        if let Some((_, names)) = known {
            return names;
        }
        let name = user.to_string();
        let names = self.look_up(CHECK_LIMIT, move || groups::unlisted_in(&name)).await.unwrap_or_default();
        let mut known = self.unlisted_in.borrow_mut();
        if known.len() >= MAX_USERS {
            known.clear();
        }
        known.insert(user.into(), (Instant::now(), names.clone()));
        names
    }

    async fn look_up<T: Send + 'static>(
        &self,
        limit: Duration,
        query: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let answer = async {
            let thread = self.lookups.clone().acquire_owned().await.ok()?;
            spawn_blocking(move || (query(), thread).0).await.ok()
        };
        timeout(limit, answer).await.ok()?
    }

    /// The settings are worked out only once it is their turn.
    async fn write(&self, settings: impl Iterator<Item = Setting>) {
        let _turn = self.writing.lock().await;
        let inputs = Vec::from_iter(settings.map(Input::Set));
        if !inputs.is_empty() {
            // A disk that fails is reported elsewhere, and the next lookup tries again.
            drop(self.core.write_all(inputs).await);
        }
    }
}

/// A lookup that failed changes no member.
fn updated(held: Option<UserGroup>, found: Option<Found>, me: NodeId) -> Option<UserGroup> {
    let Some(Found { listed, outsiders }) = found else {
        return held.map(|held| UserGroup { is_stale: held.is_stale || held.source == me, ..held });
    };
    let (unlisted, unknown) = held.map(|held| (&held.unlisted - &outsiders, held.unknown)).unwrap_or_default();
    Some(UserGroup { unlisted: &unlisted - &listed, listed, source: me, is_stale: false, unknown })
}

#[cfg(test)]
mod tests {
    use proptest::{collection, option, prelude::*};

    use super::*;

    fn users() -> impl Strategy<Value = BTreeSet<String>> {
        collection::btree_set("[a-d]", 0..4)
    }

    proptest! {
        #[test]
        fn members_change_only_by_a_lookup_that_succeeds(
            unlisted in users(),
            lookups in collection::vec((0..3u64, option::of((users(), users()))), 1..8),
        ) {
            let (listed, is_stale, unknown) = Default::default();
            let mut group = UserGroup { listed, unlisted, source: NodeId(0), is_stale, unknown };
            for (node, found) in lookups {
                let found = found.map(|(listed, outsiders)| Found { listed, outsiders });
                let next = updated(Some(group.clone()), found.clone(), NodeId(node)).unwrap();
                for user in ["a", "b", "c", "d"] {
                    let is_member = found.as_ref().map_or(group.contains(user), |found| {
                        found.listed.contains(user) || (group.unlisted.contains(user) && !found.outsiders.contains(user))
                    });
                    prop_assert_eq!(next.contains(user), is_member);
                }
                // Otherwise a node would write the group again at every lookup.
                prop_assert_eq!(updated(Some(next.clone()), found, NodeId(node)), Some(next.clone()));
                group = next;
            }
            prop_assert_eq!(updated(None, None, NodeId(0)), None);
        }
    }
}
