//! What occupies a node. It changes with every job.

use peerq_gossip::{WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};

use crate::{Allocation, Class, GpuId, JobKey};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub tenants: Vec<Tenant>,
    pub closed: Option<Closed>,
    pub unknown: Unknown,
}

/// The resources that one attempt holds, or that one claim has reserved.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    pub job: Option<JobKey>,
    pub task: Option<u32>,
    pub attempt: u32,
    /// On a crowded node, the like tasks of one job are told as one.
    pub count: u32,
    pub cpus: u32,
    pub mem_mib: u64,
    pub tmp_mib: u64,
    pub gpus: Vec<GpuId>,
    pub share_mib: Option<u64>,
    /// Its start, moved on by the time that it spent suspended.
    pub since: WallTime,
    /// When its time limit is up.
    pub ends: Option<WallTime>,
    pub tenancy: Tenancy,
    /// Its owner has suspended it, and it keeps what others wait for. So it is charged, and its clock runs.
    pub is_parked: bool,
    pub unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tenancy {
    #[default]
    Reserved,
    Running,
    /// With why its GPUs stay held, if they do. It lists only what it has not lent out.
    Suspended(Option<String>),
    /// It has ended, and is being cleared away.
    Cleaning,
    /// It has ended, but something of it is still there.
    Quarantined(String),
}

/// Why a node takes no new job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Closed {
    Starting,
    Stopping,
    Drained(String),
    /// Its launches kept failing, last for this reason.
    SetAside(String),
    DiskFailing(String),
    /// Its supervisor does not answer.
    Stalled,
    /// The site's health check fails.
    Unhealthy(String),
    /// An epilog has failed since the node was last undrained.
    EpilogFailed(String),
}

/// What one user, under one account, has used on one node: weighted core-seconds, decayed up to `as_of`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Spent {
    pub units: f64,
    pub as_of: WallTime,
}

impl Load {
    pub fn attempts(&self) -> u32 {
        self.tenants.iter().fold(0, |sum, tenant| sum.saturating_add(tenant.count))
    }

    pub fn holders(&self, gpu: GpuId) -> impl Iterator<Item = &Tenant> {
        self.tenants.iter().filter(move |tenant| tenant.gpus.contains(&gpu))
    }

    pub fn quarantines(&self) -> impl Iterator<Item = &str> {
        self.tenants.iter().filter_map(Tenant::quarantine)
    }
}

impl Tenant {
    pub fn reserving(allocation: &Allocation, class: &Class, since: WallTime) -> Self {
        let Allocation { cpus, mem_mib, tmp_mib, share_mib, .. } = *allocation;
        let (gpus, ends) = (allocation.gpus.clone(), class.time_limit.map(|limit| since + limit));
        Self { count: 1, cpus, mem_mib, tmp_mib, gpus, share_mib, since, ends, ..Self::default() }
    }

    pub fn is_charged(&self) -> bool {
        self.tenancy == Tenancy::Running || self.is_parked
    }

    pub fn quarantine(&self) -> Option<&str> {
        if let Tenancy::Quarantined(reason) = &self.tenancy { Some(reason) } else { None }
    }
}
