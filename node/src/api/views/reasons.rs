//! Why a job waits, is in trouble, is suspended or has ended, in plain words.

use nix::sys::signal::Signal;
use peerq_api::NodeState;
use peerq_gossip::{Gossip, WallTime};
use peerq_model::{
    After, Cause, Closed, Held, JobKey, JobState, Needs, OnLost, Outcome, Summary, Tenancy, Tenant, limits,
    text::{counted, duration_text, listed, size_text},
};
use peerq_placement::{
    Peer, Shared,
    health::{self, LedgerHealth},
    policy::{Cap, Gate, Obstacle, Resource, Room, Shortage, budget_renewal},
};

use super::nodes::{name_in_full, node_state};

#[derive(Clone, Copy)]
pub enum Audience {
    User,
    /// Anyone who can reach the page.
    Public,
}

impl Audience {
    /// A node's reason for not starting a job quotes its command, its paths or a hook's output, so it is not public.
    fn quote(self, job: &Summary, reason: &str) -> String {
        match self {
            Self::User => reason.into(),
            Self::Public => format!("it could not start; `peerq why {}` says why", job.info.number),
        }
    }
}

pub fn pending(
    gossip: &Gossip<Shared>,
    job: &Summary,
    obstacle: &Obstacle,
    now: WallTime,
    audience: Audience,
) -> String {
    let text = obstacle_text(gossip, job, obstacle, now);
    let Some((node, reason)) = &job.last_decline else { return text };
    let may_preempt = matches!(obstacle, Obstacle::Short(..)) && gossip.state().queue.has_preemptible_running();
    let spared = job.spared.get(node).filter(|until| may_preempt && now < **until);
    let spared =
        spared.map(|until| format!(", so it preempts nothing there for {}", duration_text(until.since(now).as_secs())));
    let (node, spared) = (gossip.members().name(*node), spared.unwrap_or_default());
    format!("{text}; {node} declined it{spared}: {}", audience.quote(job, reason))
}

fn obstacle_text(gossip: &Gossip<Shared>, job: &Summary, obstacle: &Obstacle, now: WallTime) -> String {
    let (class, name) = (job.class(), |node| gossip.members().name(node));
    let until = |at: WallTime| duration_text(at.since(now).as_secs());
    let hour = duration_text(limits::HOLD_DECLINED_AFTER.as_secs());
    match obstacle {
        Obstacle::Held(Held::ByOwner) => "it is held by its owner".into(),
        Obstacle::Held(Held::ByAdmin) => "it is held by an admin".into(),
        Obstacle::Held(Held::Declined) => format!("it is held, because no node could start it for {hour}"),
        Obstacle::Declined => format!(
            "{} can start it now, so it is tried again at growing intervals, and will be held after {hour}",
            if class.is_gang() { "too few nodes" } else { "no node" }
        ),
        Obstacle::Gate(Gate::Begins(at)) => format!("it is waiting for its begin time, which is in {}", until(*at)),
        Obstacle::Gate(Gate::Awaits(dependency) | Gate::TaskByTask(dependency)) => {
            let event = match dependency.after {
                After::Start | After::StartOrEnd => "start",
                After::Ok => "complete",
                After::NotOk => "fail",
                After::Any => "end",
                After::EachOk => "complete, task by task",
            };
            let others =
                if job.info.request.needs_one_dependency { ", or for another of its dependencies" } else { "" };
            format!("it is waiting for {} to {event}{others}", dependency.subject())
        }
        Obstacle::Gate(Gate::Never(reason)) => reason.clone(),
        Obstacle::Gate(Gate::Open) | Obstacle::None => "a node has room for it, so it should start soon".into(),
        Obstacle::OwnTasks => match job.info.request.array.as_ref().and_then(|array| array.max_running) {
            Some(max) if job.running >= max => format!("it is at its own limit of {} at a time", counted(max, "task")),
            _ if job.groups.as_ref().is_some_and(|groups| !groups.holds.is_empty()) => {
                "its waiting tasks are held".into()
            }
            _ if gossip.state().queue.is_suspended_by_admin(job.key) => {
                "it is suspended until an admin resumes it".into()
            }
            _ => format!("it is suspended until you run `peerq resume {}`", job.info.number),
        },
        Obstacle::Cap(Cap { kind, name, resource: resource @ Resource::GpuTime(_), most, .. }) => {
            let renewal = budget_renewal(gossip.state(), *kind, name, now);
            let renewal = renewal.map(|at| format!(", and has some again in {} at the earliest", until(at)));
            format!(
                "{} {name} has spent its budget of {}{}",
                kind.word(),
                resource.text(*most),
                renewal.unwrap_or_default()
            )
        }
        Obstacle::Cap(cap) => format!("{cap}, with {} in use", cap.resource.number(cap.used)),
        Obstacle::Removed(kind, name) => format!(
            "its {0} {name} was removed, so it waits until that is back, or until `peerq update` gives it \
             `--{0} NAME` or `--{0} none`",
            kind.word()
        ),
        Obstacle::NoAbleNode if class.is_gang() => {
            format!("the cluster no longer has {} that could run it", counted(class.nodes, "node"))
        }
        Obstacle::NoAbleNode => "the cluster no longer has a node that could run it".into(),
        Obstacle::Unavailable(nodes) => {
            let described = |&node| match node_state(gossip, node) {
                (NodeState::Stalled, Some(cause)) => format!("{} ({cause})", name(node)),
                (state, _) => format!("{} ({state})", name(node)),
            };
            format!("it is waiting for {}", listed(nodes.iter().map(described)))
        }
        Obstacle::Booked(other, at) => {
            let (other, wait) = (job_and_owner(gossip, *other), until(*at));
            format!("the free resources are kept for {other}, which is ahead of it and starts within {wait}")
        }
        Obstacle::Window(node, at) if *at <= now => {
            format!("it is waiting for the maintenance of {} to end", name(*node))
        }
        Obstacle::Window(node, at) => {
            format!("it might not end before the maintenance of {}, which begins in {}", name(*node), until(*at))
        }
        Obstacle::MixedGpus => format!("it is waiting for {} with free GPUs of one type", counted(class.nodes, "node")),
        Obstacle::Short(Shortage::Cpus, node, _)
            if class.needs.gpus.is_some() && class.needs.cpus.is_none() && !class.needs.exclusive =>
        {
            let cores = gossip.state().machine(*node).map_or(1, |it| Room::empty("", it).size(&class.needs).0);
            let (cores, node) = (counted(cores, "core"), name(*node));
            format!(
                "GPUs are free for it on {node}, and it is waiting only for their default share of that node, {cores}, since it states no number of cores"
            )
        }
        Obstacle::Short(shortage, ..) => {
            let each =
                if class.is_gang() { format!(" on each of {}", counted(class.nodes, "node")) } else { String::new() };
            let on = if class.needs.on.is_empty() { String::new() } else { format!(" on {}", listed(&class.needs.on)) };
            let within = class.partition.as_ref().map(|it| format!(" in partition {it}")).unwrap_or_default();
            format!("it is waiting for {}{each}{on}{within}", wanted(&class.needs, *shortage))
        }
    }
}

fn wanted(needs: &Needs, shortage: Shortage) -> String {
    match shortage {
        Shortage::Gpus | Shortage::Cpus if needs.exclusive => "a whole node".into(),
        Shortage::Gpus => needs.gpus.as_ref().map_or_else(String::new, |gpus| {
            let noun = format!("free {} GPU", gpus.kinds.join("|")).replace("  ", " ");
            gpus.share_mib
                .map_or_else(|| counted(gpus.count, &noun), |mib| format!("{} of a GPU to share", size_text(mib)))
        }),
        Shortage::Cpus => needs.cpus.map_or("free cores".into(), |cpus| counted(cpus, "free core")),
        Shortage::Memory => needs.mem_mib.map_or("free memory".into(), |mib| size_text(mib) + " of free memory"),
        Shortage::Scratch => size_text(needs.tmp_mib) + " of free scratch",
        Shortage::NotAllowed => "a node that it may use".into(),
    }
}

pub fn job_and_owner(gossip: &Gossip<Shared>, job: JobKey) -> String {
    let info = gossip.state().queue.get(job).map(|job| &job.info);
    info.map_or("another job".into(), |info| format!("job {} of {}", info.number, info.user.name))
}

/// What is wrong with an unfinished job, apart from having to wait its turn.
pub fn trouble(peer: &Peer, job: &Summary) -> Option<String> {
    let gossip = peer.gossip();
    let (is_up, name) = (|node| gossip.is_up(node), |node| gossip.members().name(node));
    let is_frozen = peer.runner().running().any(|attempt| attempt.job == job.key && attempt.is_frozen);
    let frozen = if is_frozen { "it is frozen, because its lease has run out and " } else { "" };
    let ledger = gossip.state().ledger(job.key.ledger).filter(|it| !it.keepers.has_majority(is_up));
    if let Some((state, absent)) = ledger.and_then(|ledger| health::ledger_health(gossip, ledger, 1)) {
        let absent = listed(absent.into_iter().map(|node| name_in_full(gossip, node)));
        return Some(match state {
            LedgerHealth::Rebuilding if absent.is_empty() => {
                format!("{frozen}its record is being recovered after `peerq forget`")
            }
            LedgerHealth::Rebuilding => format!("{frozen}`peerq forget` cannot recover its record without {absent}"),
            _ => format!("{frozen}its record cannot be updated without {absent}"),
        });
    }
    if let Some(attempt) = job.live.iter().find(|attempt| !is_up(attempt.runner)) {
        let (node, lease) = (name(attempt.runner), duration_text(job.info.lease.as_secs()));
        let next = match job.info.on_lost {
            _ if job.cancelled || job.info.request.attached => format!("ends when its lease of {lease} runs out"),
            OnLost::Retry | OnLost::Race if job.info.may_rerun() && !attempt.pinned => {
                format!("is retried when its lease of {lease} runs out")
            }
            _ => format!("waits until that node is back, or until an admin runs `peerq forget {node}`"),
        };
        return Some(format!("{node} is down, so the job {next}"));
    }
    if gossip.state().queue.is_cancel_requested(job.key) {
        return Some("it is being cancelled".into());
    } else if is_frozen {
        return Some(format!("{frozen}the node that renews it does not answer"));
    }
    let is_stalled = |node| gossip.state().load(node).is_some_and(|it| it.closed == Some(Closed::Stalled));
    let stalled = job.live.iter().find(|attempt| is_stalled(attempt.runner))?;
    Some(format!("the supervisor of {} does not answer", name(stalled.runner)))
}

/// The job's attempts, as the nodes that run them report them.
pub fn tenants<'a>(gossip: &'a Gossip<Shared>, job: &'a Summary) -> impl Iterator<Item = &'a Tenant> {
    let nodes = if job.running > 0 { &job.nodes[..] } else { &[] };
    let loads = nodes.iter().filter(|&&node| gossip.is_up(node)).filter_map(|&node| gossip.state().load(node));
    loads.flat_map(|load| &load.tenants).filter(|tenant| tenant.job == Some(job.key))
}

pub fn suspended(gossip: &Gossip<Shared>, job: &Summary) -> Option<String> {
    let (queue, tenant) = (&gossip.state().queue, tenants(gossip, job).next()?);
    let cause = match queue.eviction(job.key, tenant.task, tenant.attempt).and_then(|it| queue.get(it.preemptor?)) {
        _ if queue.is_suspended_by_admin(job.key) => "it continues when an admin resumes it".into(),
        _ if queue.is_suspend_requested(job.key) => {
            format!("it continues when you run `peerq resume {}`", job.info.number)
        }
        Some(preemptor) => format!("it was suspended to make way for job {}", preemptor.info.number),
        None => "it continues once the resources that it gave up are free again".into(),
    };
    let cause = if tenant.is_parked { format!("it is still charged, and its clock runs; {cause}") } else { cause };
    Some(match &tenant.tenancy {
        Tenancy::Suspended(Some(reason)) => format!("its GPUs stay held, as {reason}; {cause}"),
        _ => cause,
    })
}

/// `None` if it completed.
pub fn ended(job: &Summary, outcome: &Outcome, audience: Audience) -> Option<String> {
    let first = job.unsuccessful.first().and_then(|&(place, _)| job.info.task_at(place));
    let (cause, count) = (task_ended(job, first, outcome, audience)?, job.info.task_count());
    if job.info.request.array.is_none() {
        return Some(cause);
    }
    let unsuccessful = count.saturating_sub(job.finished.get(&JobState::Completed).copied().unwrap_or(0));
    Some(format!("{unsuccessful} of {} did not complete; the first ended because {cause}", counted(count, "task")))
}

pub fn task_ended(job: &Summary, task: Option<u32>, outcome: &Outcome, audience: Audience) -> Option<String> {
    let limit = job.class().time_limit.map_or(0, |limit| limit.as_secs());
    Some(match &outcome.cause {
        Cause::Exited if outcome.exit_code == Some(0) => return None,
        Cause::Exited => format!("it exited with status {}", outcome.exit_code.unwrap_or_default()),
        Cause::Signal(number) => match Signal::try_from(*number) {
            Ok(signal) => format!("it was killed by {signal}"),
            Err(_) => format!("it was killed by signal {number}"),
        },
        Cause::Cancelled => {
            job.cancelled_by(task).map_or("it was cancelled".into(), |by| format!("it was cancelled by {by}"))
        }
        Cause::TimeLimit => format!("it reached its time limit of {}", duration_text(limit)),
        Cause::OutOfMemory { limit_mib, peak_mib } => {
            let peak = peak_mib.map(|mib| format!(", with a peak of {}", size_text(mib))).unwrap_or_default();
            format!("it ran out of memory at its limit of {}{peak}; ask for more with --mem", size_text(*limit_mib))
        }
        Cause::Lost | Cause::Unstarted if job.info.may_rerun() => {
            format!("its node was lost on each of {}", counted(job.attempt, "attempt"))
        }
        Cause::Lost | Cause::Unstarted => "its node was lost, and it may not be retried".into(),
        Cause::Policy(reason) | Cause::Unmet(reason) => reason.clone(),
        Cause::Declined(reason) | Cause::NodeFault(reason) => audience.quote(job, reason),
        Cause::Requeued(reason) if job.info.may_rerun() => {
            format!("{reason}, and it had already been requeued {} times", limits::REQUEUES)
        }
        Cause::Requeued(reason) => format!("{reason}, and it may not be rerun"),
    })
}
