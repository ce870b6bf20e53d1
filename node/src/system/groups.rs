//! This machine's groups. These calls can hang on a directory server, so they belong on another thread.
//!
//! The C library reports a directory that is down as it does a name that does not exist. So here both are failures, and
//! neither says that anybody has left a group.

use std::{collections::BTreeSet, ffi::CString};

use nix::unistd::{Gid, Group, User, getgrouplist};
use peerq_model::limits;

#[derive(Clone, Debug)]
pub struct Found {
    /// Those whom the group's entry lists.
    pub listed: BTreeSet<String>,
    /// Those of the users that were asked about who exist, and are not members.
    pub outsiders: BTreeSet<String>,
}

pub fn find(name: &str, users: BTreeSet<String>) -> Option<Found> {
    let group = Group::from_name(name).ok()?.filter(|group| group.mem.len() <= limits::GROUP_MEMBERS)?;
    let outsiders = users.into_iter().filter(|user| gids_of(user).is_some_and(|gids| !gids.contains(&group.gid)));
    Some(Found { outsiders: outsiders.collect(), listed: group.mem.into_iter().collect() })
}

/// The user's groups whose entries do not list the user: the primary one, and any of a directory that hides members.
pub fn unlisted_in(user: &str) -> Vec<String> {
    let groups = gids_of(user).into_iter().flatten().filter_map(|gid| Group::from_gid(gid).ok()?);
    groups.filter(|group| group.mem.iter().all(|member| member != user)).map(|group| group.name).collect()
}

fn gids_of(user: &str) -> Option<Vec<Gid>> {
    getgrouplist(&CString::new(user).ok()?, User::from_name(user).ok()??.gid).ok()
}
