//! How much more time an owner may give a running job. It may have been backfilled because its limit was short.

use std::time::Duration;

use peerq_gossip::{Gossip, NodeId, WallTime};

use super::{EndEstimate, Planner, TargetNode, duration_text, is_grantable, open_targets};
use crate::{
    Shared,
    model::{Error, JobKey, Result, Summary, Tenancy, Tenant},
};

/// What needs a job's resources back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Claimant {
    Booking(JobKey),
    Maintenance(NodeId),
}

/// Refuses a time limit under which one of these tasks could delay a booked job, or run into maintenance.
/// `extended` are other jobs that are getting more time too.
pub fn check_extension(
    gossip: &Gossip<Shared>,
    job: &Summary,
    tasks: &[(u32, u32)],
    limit: Option<Duration>,
    extended: &[JobKey],
    now: WallTime,
) -> Result<()> {
    let (shared, number) = (gossip.state(), job.info.number);
    let is_named = |task: Option<u32>| task.is_none_or(|task| tasks.iter().any(|it| (it.0..=it.1).contains(&task)));
    if !job.is_extended_by(limit) {
        return Ok(());
    } else if !is_accounted_for(shared, job) {
        let cause = format!("job {number} is just starting or ending on a node, so more time for it cannot be checked");
        return Err(Error::unavailable(cause).remedy("the same command again"));
    }
    // Like tasks on a crowded node are told as one, under the index of the first.
    let is_extended = |tenant: &Tenant| {
        is_attempt_of(job, tenant)
            && (tenant.count > 1 || (is_named(tenant.task) && job.class_of(tenant.task).is_extended_by(limit)))
    };
    let is_also_extended = |tenant: &Tenant| {
        let Some((other, ends)) = tenant.job.and_then(|key| shared.queue.get(key)).zip(tenant.ends) else {
            return false;
        };
        // A load shows a new limit a moment after the ledger does.
        extended.contains(&other.key)
            || other.class_of(tenant.task).time_limit.is_none_or(|it| tenant.since + it > ends)
    };
    // Its own waiting tasks must not take the booking of the job that is next in line.
    let mut planner = Planner::new(shared, now, open_targets(gossip).collect(), None);
    planner.run_while(|_, _| true, |other| other.key != job.key && is_grantable(gossip, other));

    let mut bounds = Vec::new();
    for &node in &job.nodes {
        let target = planner.targets.iter().find(|target| target.node == node);
        let mut claims = target.map_or_else(Vec::new, |target| {
            bookings_behind(target, |it| is_extended(it) || is_also_extended(it), shared, now)
        });
        claims.extend(shared.settings.window(node).map(|begins| (begins, Claimant::Maintenance(node))));
        for tenant in shared.load(node).iter().flat_map(|load| &load.tenants).filter(|it| is_extended(it)) {
            let present = job.class_of(tenant.task).time_limit.unwrap_or_default();
            bounds
                .extend(claims.iter().map(|&(at, claimant)| (at.since(tenant.since).max(present), present, claimant)));
        }
    }
    let Some((most, present, claimant)) =
        bounds.into_iter().min().filter(|(most, ..)| limit.is_none_or(|it| it > *most))
    else {
        return Ok(());
    };
    let harm = match claimant {
        Claimant::Booking(other) => {
            let other = shared.queue.get(other).map_or("a job".into(), |it| format!("job {}", it.info.number));
            format!("delay {other}, which has booked its resources")
        }
        Claimant::Maintenance(node) => format!("run into the maintenance of {}", gossip.members().name(node)),
    };
    let (gains, most) = (most.as_secs() > present.as_secs(), duration_text(most.as_secs()));
    Err(match gains {
        true => Error::denied(format!("job {number} can have a time limit of at most {most}, since more would {harm}"))
            .remedy(format!("--time {most}, or ask an admin")),
        false => Error::denied(format!("job {number} can have no more than its {most}, since more would {harm}"))
            .remedy("again once that is over, or ask an admin"),
    })
}

/// Whether the loads show every attempt that the job's ledger has granted. They lag behind it for a moment.
pub fn is_accounted_for(shared: &Shared, job: &Summary) -> bool {
    let tenants = job.nodes.iter().filter_map(|&node| shared.load(node)).flat_map(|load| &load.tenants);
    let attempts: u64 = tenants.filter(|it| is_attempt_of(job, it)).map(|it| u64::from(it.count)).sum();
    attempts >= u64::from(job.running) * u64::from(job.class().nodes)
}

fn is_attempt_of(job: &Summary, tenant: &Tenant) -> bool {
    tenant.job == Some(job.key) && matches!(tenant.tenancy, Tenancy::Running | Tenancy::Suspended(_))
}

/// The node's bookings that would not be met if these tenants stayed, with their times.
fn bookings_behind(
    target: &TargetNode,
    stays: impl Fn(&Tenant) -> bool,
    shared: &Shared,
    now: WallTime,
) -> Vec<(WallTime, Claimant)> {
    let mut later = target.clone();
    for tenant in later.tenants.iter_mut().filter(|tenant| stays(tenant)).map(|tenant| tenant.to_mut()) {
        // No estimate gives such a tenant an end.
        (tenant.tenancy, tenant.is_parked) = (Tenancy::Suspended(None), false);
    }
    let is_delayed = |booked: &Summary, at: WallTime| {
        let estimate = EndEstimate { now, waited: now.since(booked.info.submitted) };
        let [without, with] = [target, &later].map(|node| node.room_at(at, estimate));
        let kinds = || target.machine.gpus.iter().map(|gpu| Some(gpu.kind.as_str()));
        let class = booked.class();
        let needs_one_kind = class.is_gang() && !class.mixes_gpus;
        kinds().filter(|_| needs_one_kind).chain([None]).any(|kind| {
            without.of_kind(kind).fit(&class.needs).is_ok() && with.of_kind(kind).fit(&class.needs).is_err()
        })
    };
    let bookings = target.bookings.iter();
    let delayed =
        bookings.filter(|it| shared.queue.in_each_class(it.job).iter().any(|booked| is_delayed(booked, it.at)));
    delayed.map(|booking| (booking.at, Claimant::Booking(booking.job))).collect()
}
