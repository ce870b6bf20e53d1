//! The checks of `peerq doctor` that need a running node: its GPUs and fence, its port, its peers, their clocks and user ids.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::{Duration, Instant},
};

use futures::future::join_all;
use peerq_api::Check;
use peerq_gossip::NodeId;
use peerq_model::{
    Closed, Trouble, User,
    text::{counted, duration_text, listed},
};
use peerq_placement::Peer;
use peerq_supervisor::protocol::Limitation;

use crate::{
    cluster::{
        addresses::{self, IF_ALL_MOVED},
        calls::{CheckHealth, Checkup},
        rpc::Rpc,
    },
    core::{Core, clock},
    execution::{Devices, Supervisor, check_driver, check_fault},
};

/// A sample of this many peers is asked, about this many users.
const MAX_PEERS: usize = 64;
const MAX_USERS: usize = 32;
/// No promise rests on wall clocks. Past this, the queue's order and the times shown are visibly off.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(2);

struct PeerHealth {
    name: String,
    checkup: Checkup,
    /// How far its clock is from ours, at the least.
    skew: Duration,
}

pub async fn check(
    core: &Core,
    rpc: &Rpc,
    supervisor: &Supervisor,
    devices: &Devices,
    listen: SocketAddr,
    user: &User,
) -> Vec<Check> {
    let (users, asked, mut absent) = core.read(|peer| sample(peer, core.id(), user));
    let call = CheckHealth { users: users.keys().cloned().collect() };
    let ask = async |other: NodeId| {
        let (wall, began) = (clock::wall(), Instant::now());
        let name = core.name_of(other);
        let Ok(checkup) = rpc.call(other, call.clone()).await else { return Err(name) };
        let latest = wall + began.elapsed().saturating_sub(checkup.took);
        Ok(PeerHealth { name, skew: wall.since(checkup.wall).max(checkup.wall.since(latest)), checkup })
    };
    let mut reports = Vec::new();
    for answer in join_all(asked.into_iter().map(ask)).await {
        answer.map_or_else(|name| absent.push(name), |report| reports.push(report));
    }
    reports.sort_by(|one, other| one.name.cmp(&other.name));
    absent.sort();
    let peers = match (&absent[..], reports.len()) {
        ([], 0) => Check::ok("peers", "this node is the only member"),
        ([], count) => Check::ok("peers", format!("{} asked, and all answer", counted(count, "other node"))),
        (_, answers) => {
            let moved = if answers == 0 { format!("{IF_ALL_MOVED}; ") } else { String::new() };
            let remedy = format!(
                "start its node, or open its port; {moved}for a machine that is gone for good, `peerq forget NODE`"
            );
            Check::fault("peers", format!("no answer from {}", listed(&absent)), remedy)
        }
    };
    let network = vec![port(core, listen, &reports), peers, clocks(&reports)];
    [
        core.read(|peer| gpus(peer, devices)),
        fence(supervisor),
        Vec::from_iter(hooks(core)),
        network,
        user_ids(&users, &reports),
    ]
    .concat()
}

/// The user who asks and the owners of unfinished jobs, the peers to ask, and the names of the others that are down.
fn sample(peer: &Peer, own: NodeId, user: &User) -> (BTreeMap<String, u32>, Vec<NodeId>, Vec<String>) {
    let gossip = peer.gossip();
    let owners: BTreeSet<_> =
        gossip.state().queue.unfinished().map(|job| (&job.info.user.name, job.info.user.uid)).collect();
    let users = owners.into_iter().take(MAX_USERS).chain([(&user.name, user.uid)]);
    let others = gossip.members().current().map(|member| member.id()).filter(|&other| other != own);
    let (mut asked, mut down): (Vec<NodeId>, Vec<NodeId>) = others.partition(|&other| gossip.is_up(other));
    asked.truncate(MAX_PEERS);
    // One that seems down may answer through another member.
    asked.extend(down.drain(..down.len().min(MAX_PEERS - asked.len())));
    let down = down.iter().map(|&it| gossip.members().name(it)).collect();
    (users.map(|(name, uid)| (name.clone(), uid)).collect(), asked, down)
}

/// The node knows more than a fresh look would: the XIDs that it has heard, and the GPUs that it once had.
fn gpus(peer: &Peer, devices: &Devices) -> Vec<Check> {
    let Some(snapshot) = devices.snapshot() else {
        return vec![Check::warning("driver", "the node is still looking for GPUs", "again in a moment")];
    };
    let faults = peer.runner().machine().gpus.iter().filter_map(|gpu| match gpu.trouble.as_ref()? {
        Trouble::Fault(cause) => Some(check_fault(&gpu.uuid, cause)),
        Trouble::Missing => Some(Check::fault(
            "gpus",
            format!("{} ({}) was here, and is no longer found", gpu.uuid, gpu.kind),
            format!("check its slot and power; if it is gone for good, `peerq undrain --gpu {}`", gpu.uuid),
        )),
        _ => None,
    });
    let config = devices.config_problems().into_iter();
    let config = config.map(|problem| Check::warning("config", problem, "take that entry out, and restart the node"));
    check_driver(&snapshot).into_iter().chain(faults).chain(config).collect()
}

fn fence(supervisor: &Supervisor) -> Vec<Check> {
    let supervisor = supervisor.status();
    if let Some(pid) = supervisor.pid.filter(|_| supervisor.is_stalled) {
        let remedy = format!("`kill -CONT {pid}` if it is stopped; `kill -KILL {pid}` also kills its jobs");
        return vec![Check::fault("supervisor", format!("process {pid} does not answer"), remedy)];
    } else if supervisor.pid.is_none() {
        let finding = supervisor.trouble.clone().unwrap_or("the supervisor does not answer".into());
        return vec![Check::fault("cgroups", finding, "read the log of `peerq up`, which starts it")];
    }
    let mut checks = Vec::new();
    if supervisor.not_enforced.iter().all(|gap| !gap.in_cgroups) {
        checks.push(Check::ok("cgroups", "devices, cores, memory and processes are all fenced"));
    }
    checks.extend(supervisor.not_enforced.iter().map(|Limitation { what, cause, remedy, in_cgroups }| {
        let finding = format!("{}: {cause}", what.trim_end_matches('.'));
        Check::warning(if *in_cgroups { "cgroups" } else { "limits" }, finding, remedy)
    }));
    let remedy = "fix what it names; this warning clears once a later job has been cleaned up";
    checks.extend(supervisor.trouble.iter().map(|trouble| Check::warning("jobs", trouble, remedy)));
    checks
}

fn hooks(core: &Core) -> Option<Check> {
    core.read(|peer| match peer.gossip().state().load(core.id())?.closed.as_ref()? {
        Closed::Unhealthy(cause) => {
            Some(Check::fault("jobs", cause, "fix what it names, and the node returns by itself"))
        }
        Closed::EpilogFailed(cause) => Some(Check::fault("jobs", cause, "fix what it names, then `peerq undrain`")),
        _ => None,
    })
}

fn port(core: &Core, listen: SocketAddr, reports: &[PeerHealth]) -> Check {
    let blocked = listed(reports.iter().filter(|report| !report.checkup.can_dial).map(|report| &report.name));
    if !blocked.is_empty() {
        let announced = core.read(|peer| addresses::text(peer.gossip().members(), core.id()));
        let remedy = format!(
            "open TCP port {} in this machine's firewall, or give --advertise an address that they reach",
            listen.port()
        );
        return Check::fault("port", format!("{blocked} cannot connect to {announced}"), remedy);
    }
    let reached = if reports.is_empty() { "no peer has tried it" } else { "its peers can connect" };
    Check::ok("port", format!("listening on {listen}, and {reached}"))
}

fn clocks(reports: &[PeerHealth]) -> Check {
    let off = reports.iter().filter(|report| report.skew > CLOCK_TOLERANCE);
    let off = listed(off.map(|report| format!("{} by {}", report.name, duration_text(report.skew.as_secs()))));
    if off.is_empty() {
        return Check::ok("clocks", format!("no peer differs by over {} s", CLOCK_TOLERANCE.as_secs()));
    }
    let finding = format!("clocks differ from this one: {off}; jobs are safe, but their order and times will be off");
    Check::warning("clocks", finding, "turn on NTP everywhere: `timedatectl set-ntp true`")
}

fn user_ids(users: &BTreeMap<String, u32>, reports: &[PeerHealth]) -> Vec<Check> {
    let check = |(place, (user, &uid)): (usize, (&String, &u32))| {
        let odd = reports.iter().filter_map(|report| match report.checkup.uids.get(place)? {
            Ok(Some(there)) => (*there != uid).then(|| format!("has id {there} on {}", report.name)),
            Ok(None) => Some(format!("is unknown on {}", report.name)),
            Err(_) => Some(format!("cannot be looked up on {}", report.name)),
        });
        let (odd, remedy) =
            (listed(odd), "give the user the same name and id on every node; until then those decline the jobs");
        (!odd.is_empty()).then(|| Check::fault("user ids", format!("{user} (id {uid}) {odd}"), remedy))
    };
    let faults: Vec<Check> = users.iter().enumerate().filter_map(check).collect();
    if faults.is_empty() {
        vec![Check::ok("user ids", format!("no peer disagrees about {}", listed(users.keys())))]
    } else {
        faults
    }
}
