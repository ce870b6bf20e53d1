//! What keeps a job waiting, in plain words.

use peerq_api::{NodeState, WhyView, units::duration_text};
use peerq_gossip::{Gossip, WallTime};
use peerq_placement::{
    Peer, Shared,
    model::{After, Held, JobKey, Needs, Summary, Tenancy, Tenant, limits},
    policy::{Gate, Inquiry, Obstacle, Remedy, Shortage, counted, listed, size_text},
};

use super::{JobViewer, nodes::node_state};
use crate::clock;

const SHOWN: usize = 5;

pub fn why(peer: &Peer, job: &Summary) -> WhyView {
    let (gossip, now) = (peer.gossip(), clock::wall());
    let mut viewer = JobViewer::new(peer);
    let mut why = WhyView { job: viewer.view(job), ..WhyView::default() };
    if job.waiting == 0 {
        return why;
    }
    let inquiry = Inquiry::new(gossip, now, Some(job));
    let obstacle = inquiry.obstacle(job);
    why.obstacle = Some(viewer.what_is_amiss(job).unwrap_or_else(|| words(gossip, job, &obstacle, now)));
    why.ahead_count = inquiry.ahead.len();
    why.ahead = inquiry.ahead.iter().take(SHOWN).map(|other| named(gossip, other.key)).collect();
    if let Obstacle::Short(_, _, holders) = &obstacle {
        why.holders = holders.iter().take(SHOWN).map(|tenant| holder(gossip, tenant, now)).collect();
    }
    why.start_ms = match obstacle {
        Obstacle::None => Some(now),
        Obstacle::Gate(Gate::Begins(at)) => Some(at),
        Obstacle::Short(..) | Obstacle::Booked(..) | Obstacle::MixedGpus => inquiry.start(job),
        _ => None,
    }
    .map(|at| at.0);
    why.remedy = match obstacle {
        Obstacle::None | Obstacle::Declined => None,
        Obstacle::Held(_) => Some(format!("`peerq release {}`", job.info.number)),
        _ => inquiry.remedy(job).map(|remedy| remedy_words(job, remedy)),
    };
    why
}

pub fn words(gossip: &Gossip<Shared>, job: &Summary, obstacle: &Obstacle, now: WallTime) -> String {
    let words = obstacle_words(gossip, job, obstacle, now);
    match &job.last_decline {
        Some((node, reason)) => format!("{words}; {} declined it: {reason}", gossip.members().name(*node)),
        None => words,
    }
}

fn obstacle_words(gossip: &Gossip<Shared>, job: &Summary, obstacle: &Obstacle, now: WallTime) -> String {
    let (class, name) = (job.class(), |node| gossip.members().name(node));
    let within = |at: WallTime| duration_text(at.since(now).as_secs());
    let hour = duration_text(limits::HOLD_DECLINED_AFTER.as_secs());
    match obstacle {
        Obstacle::Held(Held::ByOwner) => "held by its owner".into(),
        Obstacle::Held(Held::ByAdmin) => "held by an admin".into(),
        Obstacle::Held(Held::Declined) => format!("held, as no node could start it for {hour}"),
        Obstacle::Declined => format!(
            "{} can start it now, so it is tried again, ever less often, and held after {hour}",
            if class.is_gang() { "too few nodes" } else { "no node" }
        ),
        Obstacle::Gate(Gate::Begins(at)) => format!("waiting to begin, in {}", within(*at)),
        Obstacle::Gate(Gate::Awaits(dependency) | Gate::TaskByTask(_, dependency)) => {
            let deed = match dependency.after {
                After::Start => "start",
                After::Ok => "complete",
                After::NotOk => "fail",
                After::Any => "end",
                After::EachOk => "complete, task by task",
            };
            format!("waiting for job {} to {deed}", dependency.number)
        }
        Obstacle::Gate(Gate::Never(reason)) => reason.clone(),
        Obstacle::Gate(Gate::Open) | Obstacle::None => "waiting for its turn; a node has room".into(),
        Obstacle::OwnTasks => match job.info.request.array.as_ref().and_then(|array| array.max_running) {
            Some(most) if job.running >= most => format!("at its own limit of {} at a time", counted(most, "task")),
            _ => format!("suspended, until `peerq resume {}`", job.info.number),
        },
        Obstacle::Cap(cap) => format!("{cap}, with {} in use", cap.used),
        Obstacle::NoAbleNode if class.is_gang() => {
            format!("fewer than {} that could run it are left", counted(class.nodes, "node"))
        }
        Obstacle::NoAbleNode => "no node that could run it is left".into(),
        Obstacle::Unavailable(nodes) => {
            let described = |&node| match node_state(gossip, node) {
                (NodeState::Stalled, Some(cause)) => format!("{} ({cause})", name(node)),
                (state, _) => format!("{} ({state})", name(node)),
            };
            format!("waiting for {}", listed(nodes.iter().map(described)))
        }
        Obstacle::Booked(other, at) => {
            format!(
                "the free room is kept for {}, which is ahead and starts within {}",
                named(gossip, *other),
                within(*at)
            )
        }
        Obstacle::Window(node, at) if *at <= now => format!("waiting for the maintenance of {} to end", name(*node)),
        Obstacle::Window(node, at) => {
            format!("it might not end before the maintenance of {}, in {}", name(*node), within(*at))
        }
        Obstacle::MixedGpus => format!("waiting for {} with the same type of GPU free", counted(class.nodes, "node")),
        Obstacle::Short(shortage, ..) => {
            let each =
                if class.is_gang() { format!(" on each of {}", counted(class.nodes, "node")) } else { String::new() };
            let on = if class.needs.on.is_empty() { String::new() } else { format!(" on {}", listed(&class.needs.on)) };
            let within = class.partition.as_ref().map(|it| format!(" in partition {it}")).unwrap_or_default();
            format!("waiting for {}{each}{on}{within}", wanted(&class.needs, *shortage))
        }
    }
}

fn wanted(needs: &Needs, shortage: Shortage) -> String {
    match shortage {
        Shortage::Gpus => needs.gpus.as_ref().map_or_else(String::new, |gpus| {
            let noun = format!("free {} GPU", gpus.kinds.join("|")).replace("  ", " ");
            gpus.share_mib
                .map_or_else(|| counted(gpus.count, &noun), |mib| format!("{} of a GPU to share", size_text(mib)))
        }),
        Shortage::Cpus if needs.exclusive => "a whole node".into(),
        Shortage::Cpus => needs.cpus.map_or("free cores".into(), |cpus| counted(cpus, "free core")),
        Shortage::Memory => needs.mem_mib.map_or("free memory".into(), |mib| size_text(mib) + " of free memory"),
        Shortage::Scratch => size_text(needs.tmp_mib) + " of free scratch",
        Shortage::NotAllowed => "an allowed node".into(),
    }
}

fn named(gossip: &Gossip<Shared>, job: JobKey) -> String {
    let info = gossip.state().queue.get(job).map(|job| &job.info);
    info.map_or("another job".into(), |info| format!("job {} of {}", info.number, info.user.name))
}

fn holder(gossip: &Gossip<Shared>, tenant: &Tenant, now: WallTime) -> String {
    let who = tenant.job.map_or("a job that is starting".into(), |job| named(gossip, job));
    let task = tenant.task.filter(|_| tenant.count == 1).map(|task| format!(", task {task}")).unwrap_or_default();
    let until = match (&tenant.tenancy, tenant.ends) {
        (Tenancy::Quarantined(reason), _) => reason.clone(),
        (Tenancy::Suspended(_), _) => "suspended".into(),
        (Tenancy::Cleaning, _) => "ending".into(),
        (_, Some(ends)) => format!("at most {} left", duration_text(ends.since(now).as_secs())),
        (_, None) => format!("no time limit, and running for {}", duration_text(now.since(tenant.since).as_secs())),
    };
    format!("{who}{task} ({until})")
}

fn remedy_words(job: &Summary, remedy: Remedy) -> String {
    let gpus = job.class().needs.gpus.as_ref();
    let typed = gpus
        .map(|gpus| gpus.kinds.join("|"))
        .filter(|kinds| !kinds.is_empty())
        .map(|kinds| kinds + ":")
        .unwrap_or_default();
    match remedy {
        Remedy::TimeLimit(limit) => {
            format!("`peerq update {} --time {}`", job.info.number, duration_text(limit.as_secs()))
        }
        Remedy::AnyNode => "no --on or --constraint".into(),
        Remedy::MixGpus => "--mixed-gpus".into(),
        Remedy::GpuKind(kind) => format!("--gpus {kind}:{}", gpus.map_or(1, |gpus| gpus.count)),
        Remedy::Gpus(count) => format!("--gpus {typed}{count}"),
        Remedy::Memory(mib) => format!("--mem {}", size_text(mib)),
        Remedy::Cpus(cpus) => format!("--cpus {cpus}"),
        Remedy::Nodes(nodes) => format!("--nodes {nodes}"),
    }
}
