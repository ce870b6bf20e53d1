//! What keeps a job waiting, who is in its way, and what would let it start.

use std::collections::BTreeSet;

use peerq_api::{Forecast, WhyView};
use peerq_gossip::{Gossip, WallTime};
use peerq_model::{
    JobInfo, JobKey, LedgerId, Summary, Tenancy, Tenant,
    text::{duration_text, listed},
};
use peerq_placement::{
    Peer, Shared,
    policy::{Caps, Gate, Obstacle, Remedy, Room, WaitAnalysis},
};

use super::{
    jobs,
    limits::limits,
    reasons::{self, Audience, job_and_owner},
};
use crate::core::clock;

const MAX_LISTED: usize = 5;

pub fn why(peer: &Peer, job: &Summary, task: Option<u32>) -> WhyView {
    let (gossip, now) = (peer.gossip(), clock::wall());
    let task = task.filter(|_| job.own_terms(task).is_some() || job.hold_of(task) != job.held);
    let (id, job) = (
        format!("{}{}", job.info.number, task.map(|it| format!("_{it}")).unwrap_or_default()),
        &*jobs::as_task(job, task),
    );
    let mut why = WhyView { job: jobs::job(peer, job), ..WhyView::default() };
    if job.waiting == 0 {
        return why;
    }
    let analysis = WaitAnalysis::new(gossip, now, Some(job));
    let (obstacle, job) = analysis.obstacle(job);
    let trouble = reasons::trouble(peer, job);
    let is_in_trouble = trouble.is_some();
    why.obstacle = trouble.or_else(|| Some(reasons::pending(gossip, job, &obstacle, now, Audience::User)));
    if let (Some(text), Some(declining), true) = (&mut why.obstacle, declining_nodes(gossip, job), job.claimable > 0) {
        *text += &declining;
    }
    why.limits = limits(job.class(), &Caps::of(gossip.state(), now), gossip.state());
    why.ahead_count = analysis.ahead.len();
    why.ahead = analysis.ahead.iter().take(MAX_LISTED).map(|other| job_and_owner(gossip, other.key)).collect();
    if let Obstacle::Short(_, _, holders) = &obstacle {
        why.holders = holders.iter().take(MAX_LISTED).map(|tenant| holder(gossip, tenant, now)).collect();
    }
    why.start_ms = match obstacle {
        Obstacle::None => Some(now),
        Obstacle::Gate(Gate::Begins(at)) => Some(at),
        Obstacle::Short(..) | Obstacle::Booked(..) | Obstacle::MixedGpus => analysis.start(job).map(|(at, _)| at),
        _ => None,
    }
    .map(|at| at.0);
    why.remedy = match obstacle {
        _ if is_in_trouble => None,
        Obstacle::None | Obstacle::Declined | Obstacle::Removed(..) => None,
        Obstacle::Held(_) => Some(format!("`peerq release {id}`")),
        Obstacle::Gate(Gate::Never(_)) => Some("--no-dependencies".into()),
        _ => analysis.remedy(job).map(|remedy| options_for(job, remedy)),
    };
    why
}

/// For a job that has passed admission, and is not in the queue.
pub fn forecast(peer: &Peer, info: JobInfo) -> Forecast {
    let gossip = peer.gossip();
    let whole = Summary::of_new_job(JobKey { ledger: LedgerId(0), index: u16::MAX }, info.into());
    let analysis = WaitAnalysis::new(gossip, clock::wall(), Some(&whole));
    let each = whole.info.request.classes().map(|class| (class, analysis.start(&whole.in_class(class.clone(), 1))));
    let soonest = each.min_by_key(|(_, start)| start.as_ref().map_or(WallTime(u64::MAX), |(at, _)| *at));
    let (class, start) = soonest.unwrap_or((whole.class(), None));
    let nodes = start.as_ref().map_or(&[][..], |(_, nodes)| nodes);
    let sizes =
        nodes.iter().filter_map(|&node| Some(Room::empty("", gossip.state().machine(node)?).size(&class.needs).0));
    Forecast {
        partition: class.partition.clone(),
        cpus: sizes.sum::<u32>().max(class.needs.cpus.unwrap_or(1).saturating_mul(class.nodes)),
        start: start.map(|(at, nodes)| {
            let names = nodes.into_iter().map(|node| gossip.members().name(node));
            (whole.info.request.begin.map_or(at, |begin| begin.max(at)), names.collect())
        }),
    }
}

/// Names the nodes that the job could use, but for their release.
fn declining_nodes(gossip: &Gossip<Shared>, job: &Summary) -> Option<String> {
    let needs = &job.class().needs;
    let allowed = gossip.members().current().filter(|member| needs.allows(&member.profile.name));
    let lacking = allowed.filter_map(|it| Some((&it.profile.name, gossip.state().machine(it.id())?.lacks(needs)?)));
    let (names, capabilities): (BTreeSet<_>, BTreeSet<_>) = lacking.unzip();
    let (names, capabilities) = (listed(names), listed(capabilities));
    (!names.is_empty()).then(|| format!("; it needs {capabilities}, which the release on {names} does not support"))
}

fn holder(gossip: &Gossip<Shared>, tenant: &Tenant, now: WallTime) -> String {
    let who = tenant.job.map_or("a job that is starting".into(), |job| job_and_owner(gossip, job));
    let task = tenant.task.filter(|_| tenant.count == 1).map(|task| format!(", task {task}")).unwrap_or_default();
    let until = match (&tenant.tenancy, tenant.ends) {
        (Tenancy::Quarantined(reason), _) => reason.clone(),
        (Tenancy::Suspended(_), Some(ends)) => {
            format!("suspended, with at most {} left", duration_text(ends.since(now).as_secs()))
        }
        (Tenancy::Suspended(_), None) => "suspended".into(),
        (Tenancy::Cleaning, _) => "ending".into(),
        (_, Some(ends)) => format!("at most {} left", duration_text(ends.since(now).as_secs())),
        (_, None) => {
            format!("it has no time limit, and has run for {}", duration_text(now.since(tenant.since).as_secs()))
        }
    };
    format!("{who}{task} ({until})")
}

fn options_for(job: &Summary, remedy: Remedy) -> String {
    let gpus = job.class().needs.gpus.as_ref();
    let types = gpus.filter(|gpus| !gpus.kinds.is_empty()).map(|gpus| gpus.kinds.join("|") + ":").unwrap_or_default();
    match remedy {
        Remedy::TimeLimit(limit) => format!("--time {}", duration_text(limit.as_secs())),
        Remedy::AnyNode => "--anywhere".into(),
        Remedy::MixGpus => "--mixed-gpus".into(),
        Remedy::GpuKind(kind) => format!("--gpus {kind}:{}", gpus.map_or(1, |gpus| gpus.count)),
        Remedy::Gpus(count) if types.contains('|') => format!("--gpus '{types}{count}'"),
        Remedy::Gpus(count) => format!("--gpus {types}{count}"),
        // A rounded size could be more than is free.
        Remedy::Memory(mib) if mib >= 1024 && mib % 1024 == 0 => format!("--mem {}G", mib / 1024),
        Remedy::Memory(mib) => format!("--mem {mib}M"),
        Remedy::Cpus(cpus) if job.class().needs.exclusive => format!("--cpus {cpus} --no-exclusive"),
        Remedy::Cpus(cpus) => format!("--cpus {cpus}"),
        Remedy::Nodes(nodes) => format!("--nodes {nodes}"),
    }
}
