//! What admins decide for the whole cluster, one setting at a time.

use std::{collections::BTreeSet, time::Duration};

use peerq_gossip::{NodeId, NodeKey, TicketHash, WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};

use crate::{GpuId, OnLost, Rule, RuleKind, User};

/// Long enough to report on a whole year after it has ended.
pub const DEFAULT_RETENTION: Duration = Duration::from_secs(400 * 86_400);
/// As in Slurm.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    DefaultLease(Option<Duration>),
    DefaultOnLost(OnLost),
    Admin {
        user: String,
        is_admin: bool,
    },
    /// With a reason, the node or that one GPU takes no new job.
    Drain {
        node: NodeId,
        gpu: Option<GpuId>,
        reason: Option<String>,
    },
    /// The node starts only jobs that end before this.
    Window(NodeId, Option<WallTime>),
    /// `None` removes it.
    Rule(RuleKind, String, Option<Box<Rule>>),
    /// How long records are kept, and in the queue a finished job at most.
    Retention(Duration),
    IdleGpus(Option<IdlePolicy>),
    /// Whether root may submit.
    RootJobs(bool),
    Guest(TicketHash, Box<Guest>),
    Maintenance(NodeId, Box<Maintenance>),
    /// What an earlier and shorter retention had expired. A node that was off may still have it, and must not show it.
    ExpiredBefore(WallTime),
    /// The time between TERM and KILL.
    Grace(Duration),
    /// By its name without the `@`. It is `None` once nothing names the group.
    Group(String, Option<Box<UserGroup>>),
}

/// The members of a Unix or LDAP group, as they were last looked up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct UserGroup {
    /// Those whom the group's own entry lists.
    pub listed: BTreeSet<String>,
    /// Those who were found by their own entries, as when it is their primary group.
    pub unlisted: BTreeSet<String>,
    /// The node that keeps this up to date. With several, nodes whose databases differ would overwrite each other.
    pub source: NodeId,
    /// The source's last lookup failed.
    pub is_stale: bool,
    pub unknown: Unknown,
}

impl UserGroup {
    pub fn contains(&self, user: &str) -> bool {
        self.listed.contains(user) || self.unlisted.contains(user)
    }
}

/// The group that a name such as `@vision` stands for.
pub fn group_name(name: &str) -> Option<&str> {
    name.strip_prefix('@')
}

/// What `drain --all` asks of one node. It is kept apart from the node's own drain and window, so that neither
/// command can undo the other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Maintenance {
    /// With a reason, the node takes no new job.
    pub reason: Option<String>,
    /// The node starts only jobs that end before this.
    pub begins: Option<WallTime>,
    pub unknown: Unknown,
}

/// An invitation for one machine to act as one user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    pub user: User,
    pub expires: WallTime,
    /// The machine that has taken it up.
    pub machine: Option<GuestMachine>,
    pub unknown: Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestMachine {
    pub key: NodeKey,
    pub name: String,
    pub is_revoked: bool,
}

/// What happens to a job whose GPUs have been idle for so long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IdlePolicy {
    pub warn_after: Duration,
    pub end_after: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SettingKey {
    DefaultLease,
    DefaultOnLost,
    Admin(String),
    Drain(NodeId, Option<GpuId>),
    Window(NodeId),
    Rule(RuleKind, String),
    Retention,
    IdleGpus,
    RootJobs,
    Guest(Box<TicketHash>),
    Maintenance(NodeId),
    ExpiredBefore,
    Grace,
    Group(String),
}

impl Setting {
    pub fn key(&self) -> SettingKey {
        match self {
            Self::DefaultLease(_) => SettingKey::DefaultLease,
            Self::DefaultOnLost(_) => SettingKey::DefaultOnLost,
            Self::Admin { user, .. } => SettingKey::Admin(user.clone()),
            Self::Drain { node, gpu, .. } => SettingKey::Drain(*node, *gpu),
            Self::Window(node, _) => SettingKey::Window(*node),
            Self::Rule(kind, name, _) => SettingKey::Rule(*kind, name.clone()),
            Self::Retention(_) => SettingKey::Retention,
            Self::IdleGpus(_) => SettingKey::IdleGpus,
            Self::RootJobs(_) => SettingKey::RootJobs,
            Self::Guest(ticket, _) => SettingKey::Guest(Box::new(*ticket)),
            Self::Maintenance(node, _) => SettingKey::Maintenance(*node),
            Self::ExpiredBefore(_) => SettingKey::ExpiredBefore,
            Self::Grace(_) => SettingKey::Grace,
            Self::Group(name, _) => SettingKey::Group(name.clone()),
        }
    }
}
