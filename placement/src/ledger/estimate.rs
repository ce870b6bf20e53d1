//! What gossip can tell of an attempt whose runner is silent: what it was given, though not what it used.

use peerq_gossip::{NodeId, WallTime};

use crate::{
    Shared,
    model::{Allocation, AttemptDetails, Gpu, JobInfo, JobKey, LiveAttempt, Load, Tenancy, Tenant, kind_matches},
    policy::Room,
};

/// One of the tenant's attempts, as if it had ended at `until`.
pub fn estimate_tenant(shared: &Shared, runner: NodeId, tenant: &Tenant, until: WallTime) -> AttemptDetails {
    let count = tenant.count.max(1);
    let allocation = Allocation {
        cpus: tenant.cpus / count,
        mem_mib: tenant.mem_mib / u64::from(count),
        gpus: tenant.gpus.clone(),
        share_mib: tenant.share_mib,
        ..Allocation::default()
    };
    AttemptDetails {
        task: tenant.task,
        attempt: tenant.attempt,
        ..held(shared, runner, &allocation, tenant.since, until)
    }
}

/// The attempt, as if it had ended at `until`.
pub fn estimate(
    shared: &Shared,
    (key, info): (JobKey, &JobInfo),
    live: &LiveAttempt,
    until: WallTime,
) -> AttemptDetails {
    let (task, runner) = (info.task_at(live.place), live.runner);
    let is_it = |it: &&Tenant| it.job == Some(key) && (it.count > 1 || (it.task, it.attempt) == (task, live.number));
    let details = match shared.load(runner).and_then(|load| load.tenants.iter().find(is_it)) {
        // Such a tenant lists only what it has not lent out.
        Some(tenant) if tenant.tenancy != Tenancy::Running => {
            held(shared, runner, &likely_allocation(shared, runner, info), tenant.since, until)
        }
        Some(tenant) if tenant.count > 1 => {
            estimate_tenant(shared, runner, &Tenant { since: live.since, ..tenant.clone() }, until)
        }
        Some(tenant) => estimate_tenant(shared, runner, tenant, until),
        None => held(shared, runner, &likely_allocation(shared, runner, info), live.since, until),
    };
    AttemptDetails { task, attempt: live.number, started: live.since.min(details.started), ..details }
}

fn held(shared: &Shared, runner: NodeId, allocation: &Allocation, since: WallTime, until: WallTime) -> AttemptDetails {
    let given = AttemptDetails::given(allocation, shared.machine(runner).map_or(&[], |machine| &machine.gpus));
    AttemptDetails { started: since, ended: until.max(since), span_ms: until.since(since).as_millis() as u64, ..given }
}

/// For a runner that died before its load had spread.
fn likely_allocation(shared: &Shared, runner: NodeId, info: &JobInfo) -> Allocation {
    let (Some(machine), needs) = (shared.machine(runner), info.needs()) else { return Allocation::default() };
    let (cpus, mem_mib) = Room::under("", machine, &Load::default()).size(needs);
    let gpus = needs.gpus.iter().flat_map(|wanted| {
        let suits = |gpu: &&Gpu| wanted.kinds.is_empty() || wanted.kinds.iter().any(|kind| kind_matches(kind, gpu));
        machine.gpus.iter().filter(suits).take(wanted.count as usize).map(Gpu::id)
    });
    let share_mib = needs.gpus.as_ref().and_then(|gpus| gpus.share_mib);
    Allocation { cpus, mem_mib, gpus: gpus.collect(), share_mib, ..Allocation::default() }
}
