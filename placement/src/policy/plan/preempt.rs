//! The fewest tenants of one node that must go for a job to start there.

use std::cmp::Reverse;

use peerq_gossip::WallTime;

use super::TargetNode;
use crate::{
    Shared,
    model::{Class, Tenancy, Tenant},
    policy::{Precedence, Room},
};

#[derive(Clone, Copy)]
pub struct Victim {
    /// Its place among the site's tenants.
    pub place: usize,
    pub suspends: bool,
    /// It is under an eviction already, and so costs nothing more.
    pub is_leaving: bool,
}

/// How many are newly evicted, and how many seconds they have run.
pub type Cost = (usize, u64);

pub fn victims(
    target: &TargetNode,
    class: &Class,
    kind: Option<&str>,
    shared: &Shared,
    now: WallTime,
) -> Option<(Cost, Vec<Victim>)> {
    let precedence = Precedence::of(class, &shared.settings);
    let candidate = |(place, tenant): (usize, &std::borrow::Cow<Tenant>)| {
        let (job, is_suspended) = (shared.queue.get(tenant.job?)?, matches!(tenant.tenancy, Tenancy::Suspended(_)));
        // An owner must not be able to shield a job by suspending it, even if it holds only memory.
        if !(tenant.is_charged() || (is_suspended && shared.queue.is_suspended_by_owner(job.key))) {
            return None;
        }
        if let Some(eviction) = shared.queue.eviction(job.key, tenant.task, tenant.attempt) {
            return Some(Victim { place, suspends: eviction.suspends, is_leaving: true });
        }
        let frees_its_gpus = tenant.gpus.is_empty() || (target.machine.can_lend_gpus && tenant.share_mib.is_none());
        let suspends = !is_suspended && frees_its_gpus && job.info.may_rerun() && !job.class().is_gang();
        let own = job.class_of(tenant.task);
        let is_lower = own.preemptible && Precedence::of(own, &shared.settings) < precedence;
        is_lower.then_some(Victim { place, suspends, is_leaving: false })
    };
    let mut candidates: Vec<Victim> = target.tenants.iter().enumerate().filter_map(candidate).collect();
    let fits_without = |victims: &[Victim]| {
        Room::among(target.name, target.machine, remaining(target, victims).iter())
            .of_kind(kind)
            .fit(&class.needs)
            .is_ok()
    };
    // Dropping the small and the old first leaves few victims, and young ones.
    candidates.sort_by_key(|victim| {
        let tenant = &target.tenants[victim.place];
        (victim.is_leaving, tenant.gpus.len(), tenant.cpus, tenant.mem_mib, Reverse(now.since(tenant.since)))
    });
    let mut chosen: Vec<Victim> =
        candidates.iter().map(|it| Victim { suspends: it.suspends && it.is_leaving, ..*it }).collect();
    if chosen.is_empty() || !fits_without(&chosen) {
        return None;
    }
    for victim in &candidates {
        let others: Vec<Victim> = chosen.iter().copied().filter(|other| other.place != victim.place).collect();
        if fits_without(&others) {
            chosen = others;
        }
    }
    // A suspended job loses no work, but keeps its memory.
    for at in 0..chosen.len() {
        let was = chosen[at].suspends;
        chosen[at].suspends = candidates.iter().any(|it| it.place == chosen[at].place && it.suspends);
        if !fits_without(&chosen) {
            chosen[at].suspends = was;
        }
    }
    let new = || chosen.iter().filter(|victim| !victim.is_leaving);
    let lost = new().map(|victim| now.since(target.tenants[victim.place].since).as_secs()).fold(0, u64::saturating_add);
    Some(((new().count(), lost), chosen))
}

/// The site's tenants once these are gone, and those that are being cleaned up after. A booking that counted the
/// latter would keep nothing back, and so let in a job that the next plan evicts.
pub fn remaining(target: &TargetNode, victims: &[Victim]) -> Vec<Tenant> {
    let left = |(place, tenant): (usize, &std::borrow::Cow<Tenant>)| match victims.iter().find(|it| it.place == place) {
        None => (tenant.tenancy != Tenancy::Cleaning).then(|| Tenant::clone(tenant)),
        Some(victim) => victim.suspends.then(|| Tenant {
            cpus: 0,
            gpus: Vec::new(),
            tenancy: Tenancy::Suspended(None),
            is_parked: false,
            ..Tenant::clone(tenant)
        }),
    };
    target.tenants.iter().enumerate().filter_map(left).collect()
}
