//! The problems that `status` lists: what is wrong, what that risks, and what to do.

use std::collections::BTreeSet;

use peerq_api::{GpuState, GpuView, NodeState, NodeView, Problem};
use peerq_gossip::{Gossip, Member, NodeId, Profile};
use peerq_model::{
    CAPABILITIES, Closed, Error, Held, JobNumber, Machine, Summary, limits,
    text::{counted, duration_text, listed},
};
use peerq_placement::{
    Peer, Shared,
    health::{self, Degradation, LedgerHealth},
    policy::{removed_rule, willing_nodes},
};

use super::nodes::{gpus, name_in_full};
use crate::{
    cluster::addresses::{self, IF_ALL_MOVED},
    core::clock,
};

pub fn problems(peer: &Peer, nodes: &[NodeView]) -> impl Iterator<Item = Problem> {
    let gossip = peer.gossip();
    let members = gossip.members().current().map(|member| &member.profile);
    let outdated: Vec<&Profile> = members.filter(|profile| profile.is_outdated()).collect();
    (outdated_nodes(&outdated).into_iter())
        .chain(peer.degradations().into_iter().map(|it| degradation(gossip, it)))
        .chain(down_nodes(nodes, &outdated, health::full_voters(gossip) > 1))
        .chain(records_out_of_reach(peer))
        .chain(nodes.iter().filter_map(|node| unhealthy_node(gossip, node)))
        .chain(jobs_of_removed_rules(gossip))
        .chain(declined_jobs(gossip))
        .chain(gpus(peer).into_iter().filter_map(faulty_gpu))
        .chain(machine_problems(gossip))
        .chain(local_problems(peer))
}

fn degradation(gossip: &Gossip<Shared>, degradation: Degradation) -> Problem {
    let members = gossip.members();
    let jobs_text = |jobs: &BTreeSet<JobNumber>| {
        format!("{}: {}", counted(jobs.len(), "job"), listed(jobs.iter().map(ToString::to_string)))
    };
    match degradation {
        Degradation::Ledgers { state, jobs, mut absent } => {
            if absent.is_empty() {
                // A node that was shut down cleanly gave up its votes, but it is still what the ledger lacks.
                absent.extend(members.current().map(|member| member.id()).filter(|&node| !gossip.is_up(node)));
            }
            let names: BTreeSet<String> = absent.iter().map(|&node| name_in_full(gossip, node)).collect();
            let remedy = absent.iter().find_map(|&node| remedy_for_revoked(gossip, node));
            ledger_problem(state, jobs, &listed(names), remedy)
        }
        Degradation::Stranded(node, jobs) => Problem::new(
            format!("Only {} knows what became of {}", name_in_full(gossip, node), jobs_text(&jobs)),
            "they may still be running there, so they are not started again",
            remedy_for_revoked(gossip, node).unwrap_or_else(|| {
                let name = members.name(node);
                format!("bring it back, or run `peerq forget {name}` once you are sure that it is off or wiped")
            }),
        ),
        Degradation::Pinned(jobs) => Problem::new(
            format!("Failover has not yet been restored for {}", jobs_text(&jobs)),
            "if their node fails now, they wait for it instead of being retried",
            "wait a few seconds; if this lasts, run `peerq doctor` on the nodes where they run",
        ),
        Degradation::Overdue(jobs) => Problem::new(
            format!("The cluster has had room for over 15 seconds, but has not started {}", jobs_text(&jobs)),
            "machines stay idle while jobs wait",
            "run `peerq why JOB`, then run `peerq doctor` on the nodes that the job could use",
        ),
        Degradation::CopyingRecords(holders) => {
            let names = listed(BTreeSet::from_iter(holders.into_iter().map(|node| members.name(node))));
            Problem::new(
                format!("The records of ended jobs are still being copied to {names}"),
                "until that is done, some of them have fewer copies than they should",
                "wait; if this lasts, run `peerq status` there, as its disk may be full",
            )
        }
        Degradation::Relayed { node, via } => {
            let [me, name, via] = [gossip.me().id(), node, via].map(|node| members.name(node));
            let addresses = addresses::text(members, node);
            Problem::new(
                format!("{me} cannot reach {name} directly, and goes through {via}"),
                "jobs still run, but the processes of a job that spans both nodes may not reach each other",
                format!("check the firewall and the route to {addresses}, or give {name} an --advertise that works"),
            )
        }
    }
}

fn records_out_of_reach(peer: &Peer) -> Option<Problem> {
    let gossip = peer.gossip();
    let has_all = |member: &&Member| gossip.state().has_all_records(member.id());
    let holders = Vec::from_iter(gossip.members().current().filter(has_all));
    let are_down = !holders.is_empty() && holders.iter().all(|member| !gossip.is_up(member.id()));
    (are_down && !peer.expected_records().is_empty()).then(|| {
        let names = listed(BTreeSet::from_iter(holders.iter().map(|member| &member.profile.name)));
        Problem::new(
            format!("The records of ended jobs are out of reach without {names}"),
            "older jobs cannot be shown, and `history`, `usage` and `audit` are incomplete",
            "bring one of those nodes back; if all are gone for good, only a backup has the records",
        )
    })
}

fn remedy_for_revoked(gossip: &Gossip<Shared>, node: NodeId) -> Option<String> {
    (!gossip.members().is_current(node)).then(|| {
        let (former, name) = (name_in_full(gossip, node), gossip.members().name(node));
        format!("{former} cannot come back; run `peerq forget {name}` once none of its jobs can still be running")
    })
}

fn ledger_problem(state: LedgerHealth, jobs: usize, absent: &str, remedy: Option<String>) -> Problem {
    const STOPPED: &str = "those jobs cannot start or end, and running ones may be frozen; new jobs still run";
    const BRING_BACK: &str = "bring those nodes back; if one is gone for good, run `peerq forget NODE`";
    let (without, remedy) = match absent {
        "" => (String::new(), "wait a few seconds; if this lasts, look for nodes that are not up in `peerq nodes`"),
        _ => (format!(" without {absent}"), remedy.as_deref().unwrap_or(BRING_BACK)),
    };
    let (what, risk) = match state {
        LedgerHealth::Rebuilding if absent.is_empty() => ("are being recovered after `peerq forget`".into(), STOPPED),
        LedgerHealth::Rebuilding => (
            format!("cannot be recovered{without}, since `peerq forget` needs every remaining node to answer"),
            STOPPED,
        ),
        LedgerHealth::NoQuorum => (format!("cannot be updated{without}"), STOPPED),
        LedgerHealth::NoSpare => (
            format!("are stored on too few nodes{without}"),
            "if one more node fails, those jobs may be unable to start or end, and any that ran on it wait for it",
        ),
        LedgerHealth::Short => (
            format!("have fewer copies than they should{without}"),
            "those jobs are safe if one more node fails, but may be unable to start or end if two do",
        ),
    };
    let jobs = if jobs == 0 { "new jobs".into() } else { counted(jobs, "job") };
    Problem::new(format!("The queue's entries for {jobs} {what}"), risk, remedy)
}

pub fn lack_of_failover(gossip: &Gossip<Shared>) -> Option<Problem> {
    let (what, remedy) = match gossip.members().current().count() {
        1 => return None,
        2 => ("with two members", "add a third member (it needs no GPU)"),
        _ => ("with only one full-time member", "add a member without `--part-time` (it needs no GPU)"),
    };
    (health::full_voters(gossip) == 1).then(|| {
        Problem::new(
            format!("There is no failover {what}"),
            "while a node is down, the jobs that ran on it wait for it, and queued jobs may have to wait too",
            format!("{remedy}: run `peerq invite` here, then `peerq up --join TICKET` there"),
        )
    })
}

/// Only a holder finds this out.
pub fn lost_records(peer: &Peer) -> Option<Problem> {
    let age = clock::wall().since(peer.archive().lost_before()?);
    (age < peer.gossip().state().settings.retention()).then(|| {
        Problem::new(
            format!("Some records from over {} ago were lost with all their copies", duration_text(age.as_secs())),
            "`history`, `usage` and `audit` are incomplete where they reach back that far",
            "give them a later `--since`; to read the lost records, restore a backup on a machine outside the cluster",
        )
    })
}

pub fn lack_of_capabilities(gossip: &Gossip<Shared>) -> Option<Problem> {
    let lacks_one = |machine: &Machine| CAPABILITIES.iter().any(|&name| !machine.capabilities.contains(name));
    let lacking = gossip.members().current().filter(|it| gossip.state().machine(it.id()).is_some_and(lacks_one));
    let names = listed(BTreeSet::from_iter(lacking.map(|member| &member.profile.name)));
    (!names.is_empty()).then(|| {
        Problem::new(
            format!("The daemon or the supervisor of {names} is from an earlier release"),
            "a job that uses one of this release's new options cannot run there",
            "upgrade such a node, and restart it while it runs no job, which replaces its supervisor",
        )
    })
}

fn outdated_nodes(outdated: &[&Profile]) -> Option<Problem> {
    let (release, names) =
        (&outdated.first()?.release, listed(BTreeSet::from_iter(outdated.iter().map(|it| &it.name))));
    Some(Problem::new(
        format!("{} had release {release} when last heard from: {names}", counted(outdated.len(), "node")),
        "that release cannot work with this one, so such a node counts as down, even if it is running",
        "stop each of them, and start this release there; if a machine is gone for good, run `peerq forget NODE`",
    ))
}

fn down_nodes(nodes: &[NodeView], outdated: &[&Profile], has_failover: bool) -> Option<Problem> {
    let down = nodes.iter().filter(|node| node.state == NodeState::Down).map(|node| &node.name);
    let down: Vec<_> = down.filter(|&name| outdated.iter().all(|it| it.name != *name)).collect();
    let what = match down[..] {
        [] => return None,
        [name] => format!("Node {name} is down"),
        _ => format!("{} nodes are down: {}", down.len(), listed(&down)),
    };
    let risk = match has_failover {
        true => "no job starts there, and the jobs that ran there are retried when their leases run out",
        false => "no job starts there, and the jobs that ran there wait until their node is back",
    };
    let if_all_moved = if nodes.len() - down.len() == 1 { format!("{IF_ALL_MOVED}; ") } else { String::new() };
    let remedy = format!(
        "run `systemctl start peerq` or `peerq up` there, and the node rejoins by itself; {if_all_moved}if a machine \
         is gone for good, run `peerq forget NODE`"
    );
    Some(Problem::new(what, risk, remedy))
}

fn unhealthy_node(gossip: &Gossip<Shared>, node: &NodeView) -> Option<Problem> {
    let (name, reason) = (&node.name, node.reason.as_ref()?);
    let what = format!("Node {name} is {}, because {reason}", node.state);
    Some(match node.state {
        NodeState::DiskFailing => Problem::new(
            what,
            "it cannot start, accept or store any more jobs, though its running jobs continue",
            "make room on the disk of its state folder, or repair it; the node then recovers by itself",
        ),
        NodeState::SetAside => {
            let member = gossip.members().current().find(|member| member.id().to_string() == node.id)?;
            let undrain = format!("fix the cause, then run `peerq undrain {name}`");
            match gossip.state().load(member.id())?.closed.as_ref()? {
                Closed::Unhealthy(_) => Problem::new(
                    what,
                    "it starts no job, though its running jobs continue",
                    "fix the cause, and the node returns by itself once the check passes",
                ),
                Closed::EpilogFailed(_) => Problem::new(
                    what,
                    "it starts no job, since the next one might find what the last left behind",
                    undrain,
                ),
                _ => Problem::new(what, "it starts no job for ten minutes", undrain),
            }
        }
        NodeState::Stalled => Problem::new(
            format!("The supervisor of {name} does not answer"),
            "the node starts no job and serves no logs, though its running jobs continue within their time limits",
            format!(
                "run `peerq doctor` on {name} to find the process; if it is stopped, send it CONT, and the node \
                 recovers by itself; killing it also kills its jobs, which are then retried"
            ),
        ),
        _ => return None,
    })
}

fn jobs_of_removed_rules(gossip: &Gossip<Shared>) -> Option<Problem> {
    let Shared { queue, settings, .. } = gossip.state();
    let lines = queue.claimable().filter(|(class, _)| removed_rule(settings, class).is_some());
    let keys: BTreeSet<_> = lines.flat_map(|(_, line)| line).map(|&(_, key, _)| key).collect();
    let is_stuck = |&key: &_| queue.in_each_class(key).iter().all(|job| removed_rule(settings, job.class()).is_some());
    let ids = Vec::from_iter(
        keys.into_iter().filter(is_stuck).filter_map(|key| Some(queue.get(key)?.info.number.to_string())),
    );
    Some(Problem::new(
        format!("The partition, QOS or account of {} was removed: {}", counted(ids.len(), "job"), listed(&ids)),
        "these jobs wait, since the limits that they were accepted under have gone",
        format!("set the rule again, or move them as `peerq why {}` says", ids.first()?),
    ))
}

/// A node's reason quotes a job's paths and command, and so is left to `why`.
fn declined_jobs(gossip: &Gossip<Shared>) -> impl Iterator<Item = Problem> {
    let hour = duration_text(limits::HOLD_DECLINED_AFTER.as_secs());
    let waiting = || gossip.state().queue.unfinished().filter(|job| job.waiting > 0).map(|job| &**job);
    let ids = |jobs: &[&Summary]| listed(jobs.iter().map(|job| job.info.number.to_string()));
    // An array that runs on the other nodes is not held up.
    let is_held_up =
        |job: &&Summary| job.running == 0 || willing_nodes(gossip, job.class(), &job.declined_by).next().is_none();
    let retried: Vec<&Summary> =
        waiting().filter(|job| job.claimable > 0 && !job.declined_by.is_empty()).filter(is_held_up).collect();
    let held: Vec<&Summary> = waiting().filter(|job| job.held == Some(Held::Declined)).collect();
    let nodes: BTreeSet<_> = retried.iter().flat_map(|job| &job.declined_by).collect();
    let retried = retried.first().map(|first| {
        let nodes = listed(nodes.into_iter().map(|&node| gossip.members().name(node)));
        let (count, first) = (counted(retried.len(), "job"), first.info.number);
        Problem::new(
            format!("{count} could not start on {nodes}, and will be tried again: {}", ids(&retried)),
            format!("a job is held once every node has declined it for {hour}"),
            format!("run `peerq why {first}` for the reason; a file server or the user directory may be down"),
        )
    });
    let held = held.first().map(|first| {
        Problem::new(
            format!("Every node declined {} for {hour}: {}", counted(held.len(), "job"), ids(&held)),
            "these jobs are held, and are not tried again until they are released",
            format!("fix the cause that `peerq why {}` gives, then run `peerq release` on them", first.info.number),
        )
    });
    retried.into_iter().chain(held)
}

fn faulty_gpu(GpuView { node, index, kind, uuid, state, reason, .. }: GpuView) -> Option<Problem> {
    matches!(state, GpuState::Faulty | GpuState::Missing).then(|| {
        Problem::new(
            format!("GPU {index} of {node} ({kind}, {uuid}) is {state}: {}", reason.unwrap_or_default()),
            "it gets no new job, though the node's other GPUs still do",
            format!(
                "run `peerq down` there (its jobs continue), reset or replace the GPU, then run `peerq up` and \
                 `peerq undrain {node} --gpu {uuid}`"
            ),
        )
    })
}

const MAKE_ROOM: &str = "make room on the disk of its state folder, or repair it; the node then recovers by itself";
const REFUSES_JOBS: &str = "it refuses new jobs, so as to keep room for those that it already stores";

fn machine_problems(gossip: &Gossip<Shared>) -> Vec<Problem> {
    let mut problems = Vec::new();
    for member in gossip.members().current().filter(|member| gossip.is_up(member.id())) {
        let (name, shared) = (&member.profile.name, gossip.state());
        for cause in shared.machine(member.id()).iter().flat_map(|machine| &machine.problems) {
            let risk = "jobs may be unable to use some of that node's hardware";
            problems.push(Problem::new(format!("On {name}: {cause}"), risk, format!("run `peerq doctor` on {name}")));
        }
        // This node says more of its own disk, in `disk_problems`.
        if member.id() != gossip.me().id() && shared.archive(member.id()).is_some_and(|it| it.is_disk_full) {
            problems.push(Problem::new(format!("The disk of {name} is nearly full"), REFUSES_JOBS, MAKE_ROOM));
        }
        for cause in shared.load(member.id()).iter().flat_map(|load| load.quarantines()) {
            let risk = "no other job can have its cores, memory and GPUs until its processes have ended";
            let remedy = "fix what it is stuck on, which is often a hung mount or driver, or reboot the node";
            problems.push(Problem::new(format!("On {name}: {cause}"), risk, remedy));
        }
    }
    problems
}

/// `lack_of_room` is why this node takes no new scripts, and `archive_failure` why it stores no records.
pub fn disk_problems(name: &str, lack_of_room: Option<Error>, archive_failure: Option<String>) -> Vec<Problem> {
    let lack_of_room = lack_of_room.map(|Error { cause, remedy, .. }| {
        Problem::new(
            format!("The disk of {name} is nearly full: {cause}"),
            REFUSES_JOBS,
            remedy.as_deref().unwrap_or(MAKE_ROOM),
        )
    });
    let archive_failure = archive_failure.map(|cause| {
        Problem::new(
            format!("Node {name} cannot store the records of ended jobs: {cause}"),
            "no record is lost, but new ones have one copy fewer than they should, or wait with their jobs",
            MAKE_ROOM,
        )
    });
    lack_of_room.into_iter().chain(archive_failure).collect()
}

fn local_problems(peer: &Peer) -> impl Iterator<Item = Problem> {
    let upgrade = "upgrade this node to the newest release that `peerq nodes` shows";
    let frozen = peer.runner().running().filter(|attempt| attempt.is_frozen).count();
    let frozen = (frozen > 0).then(|| {
        Problem::new(
            format!("This node has frozen {}, because it cannot renew leases", counted(frozen, "job")),
            "a frozen job continues once its lease is renewed, or is killed if it was retried on another node",
            "reconnect this node to the others",
        )
    });
    let unreadable = peer.gossip().set_aside();
    let unreadable = (unreadable > 0).then(|| {
        let what = format!("This node cannot read {} from the other nodes", counted(unreadable, "record"));
        Problem::new(what, "what it shows of the cluster may be incomplete", upgrade)
    });
    let halted = peer.ledgers().halted().map(move |cause| {
        let what = format!("This node has stopped storing the queue's entries for some jobs: {cause}");
        Problem::new(what, "those entries have one copy fewer than they should", upgrade)
    });
    frozen.into_iter().chain(unreadable).chain(halted)
}
