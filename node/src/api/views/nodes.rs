//! The views of nodes and of their GPUs.

use peerq_api::{GpuState, GpuView, HolderView, NodeState, NodeView};
use peerq_gossip::{Gossip, Member, NodeId};
use peerq_model::{Closed, Gpu, GpuNeeds, Load, Machine, Needs, RuleKind, Tenant, Trouble, text::size_text};
use peerq_placement::{Peer, Shared, policy::Room};

use crate::{cluster::addresses, core::clock};

/// Shares are rounded down, so a full node can have a few MiB left over.
const MIN_USEFUL_MIB: u64 = 16;

/// A revoked node is in no list of nodes, and its machine may have joined again under the same name.
pub fn name_in_full(gossip: &Gossip<Shared>, node: NodeId) -> String {
    let members = gossip.members();
    match members.name(node) {
        name if members.is_current(node) => name,
        name if members.current().any(|member| member.profile.name == name) => format!("the former {name}"),
        name => format!("{name} (revoked)"),
    }
}

pub fn node_state(gossip: &Gossip<Shared>, node: NodeId) -> (NodeState, Option<String>) {
    let shared = gossip.state();
    let closed =
        shared.machine(node).and(shared.load(node)).map_or(Some(&Closed::Starting), |load| load.closed.as_ref());
    let drained = shared.settings.drain_reason(node, None);
    match closed {
        Some(Closed::Stopping) if !gossip.is_up(node) || gossip.has_failed(node) => {
            (NodeState::Down, Some("it was shut down".into()))
        }
        _ if !gossip.is_up(node) => (NodeState::Down, None),
        Some(Closed::Stopping) => (NodeState::Stopping, None),
        Some(Closed::DiskFailing(cause)) => {
            (NodeState::DiskFailing, Some(format!("it cannot write to its state folder ({cause})")))
        }
        _ if gossip.cannot_write(node) => (NodeState::DiskFailing, Some("it cannot write to its state folder".into())),
        Some(Closed::Stalled) => (NodeState::Stalled, Some("its supervisor does not answer".into())),
        _ if drained.is_some() => (NodeState::Draining, drained.map(Into::into)),
        _ if shared.settings.window(node).is_some_and(|begins| begins <= clock::wall()) => {
            (NodeState::Draining, Some("its maintenance has begun".into()))
        }
        Some(Closed::SetAside(cause)) => (NodeState::SetAside, Some(format!("jobs keep failing there: {cause}"))),
        Some(Closed::Unhealthy(cause) | Closed::EpilogFailed(cause)) => (NodeState::SetAside, Some(cause.clone())),
        Some(Closed::Starting) => (NodeState::Starting, None),
        Some(Closed::Drained(_)) | None => (NodeState::Up, None),
    }
}

pub fn nodes(peer: &Peer) -> Vec<NodeView> {
    let gossip = peer.gossip();
    let view = |member: &Member| {
        let (node, profile) = (member.id(), member.profile.clone());
        let (machine, load) = inventory(gossip, node);
        let (state, reason) = node_state(gossip, node);
        let room = Room::under("", machine, load);
        let (free_cpus, free_mem_mib) = if state == NodeState::Up { (room.cpus, room.mem_mib) } else { (0, 0) };
        let free_gpus = machine.gpus.iter().filter(|gpu| gpu_state(gpu, load, &room, state).0 == GpuState::Free);
        let settings = &gossip.state().settings;
        let partitions = settings.rules(RuleKind::Partition).iter().filter(|(_, rule)| rule.has_node(&profile.name));
        let rule = settings.rule(RuleKind::Node, Some(&profile.name.to_lowercase()));
        NodeView {
            partitions: partitions.map(|(name, _)| name.clone()).collect(),
            features: rule.map(|rule| rule.features.clone()).unwrap_or_default(),
            window_ms: settings.window(node).map(|begins| begins.0),
            name: profile.name,
            state,
            reason,
            id: node.to_string(),
            addresses: addresses::contact(gossip.members(), member).texts().collect(),
            release: profile.release,
            zone: profile.zone,
            part_time: profile.part_time,
            cpus: machine.cpus,
            free_cpus,
            mem_mib: machine.mem_mib,
            free_mem_mib,
            gpus: machine.gpus.iter().filter(|gpu| gpu.is_offered()).count() as u32,
            free_gpus: free_gpus.count() as u32,
            jobs: load.attempts(),
            tmp_mib: machine.tmp_mib,
            not_enforced: machine.unenforced.clone(),
            used_cpus: if state == NodeState::Down { 0 } else { machine.cpus.saturating_sub(room.cpus) },
            used_mem_mib: if state == NodeState::Down { 0 } else { machine.mem_mib.saturating_sub(room.mem_mib) },
        }
    };
    by_name(gossip).into_iter().map(view).collect()
}

pub fn gpus(peer: &Peer) -> Vec<GpuView> {
    let gossip = peer.gossip();
    let mut views = Vec::new();
    for member in by_name(gossip) {
        let (machine, load) = inventory(gossip, member.id());
        let (node_state, room) = (node_state(gossip, member.id()).0, Room::under("", machine, load));
        // The last readings of a node that is down say nothing of now.
        let readings = if node_state == NodeState::Down { &[] } else { gossip.state().readings(member.id()) };
        for (index, gpu) in machine.gpus.iter().enumerate() {
            let (state, reason) = gpu_state(gpu, load, &room, node_state);
            let reading = readings.iter().find(|reading| reading.gpu == gpu.id());
            views.push(GpuView {
                node: member.profile.name.clone(),
                kind: gpu.kind.clone(),
                state,
                reason,
                index,
                uuid: gpu.uuid.clone(),
                model: gpu.model.clone(),
                mig: gpu.is_mig,
                mem_mib: gpu.mem_mib,
                numa_node: gpu.numa,
                nvlink: gpu.links.clone(),
                use_percent: reading.and_then(|reading| reading.use_percent),
                used_mem_mib: reading.and_then(|reading| reading.used_mib),
                holders: load.holders(gpu.id()).filter_map(|holder| holder_view(gossip, holder)).collect(),
            });
        }
    }
    views
}

/// `gpu2` comes before `gpu10`.
fn by_name(gossip: &Gossip<Shared>) -> Vec<&Member> {
    let mut members: Vec<&Member> = gossip.members().current().collect();
    members.sort_by_key(|member| {
        let name = &member.profile.name;
        (name.trim_end_matches(|letter: char| letter.is_ascii_digit()), name.len(), name)
    });
    members
}

fn inventory(gossip: &Gossip<Shared>, node: NodeId) -> (&Machine, &Load) {
    static UNKNOWN: std::sync::LazyLock<(Machine, Load)> = std::sync::LazyLock::new(Default::default);
    (gossip.state().machine(node).unwrap_or(&UNKNOWN.0), gossip.state().load(node).unwrap_or(&UNKNOWN.1))
}

fn gpu_state(gpu: &Gpu, load: &Load, room: &Room, node: NodeState) -> (GpuState, Option<String>) {
    let quarantine = load.holders(gpu.id()).find_map(|holder| holder.quarantine().map(Into::into));
    let held =
        load.holders(gpu.id()).next().map(|it| if it.share_mib.is_some() { GpuState::Shared } else { GpuState::Busy });
    let foreign = |holder: &str| Some(format!("it is held by {holder}, outside any job"));
    match (&gpu.trouble, held) {
        _ if node == NodeState::Down => (GpuState::Down, Some("its node is down".into())),
        (Some(Trouble::Missing), _) => (GpuState::Missing, Some("it can no longer be found".into())),
        (Some(Trouble::Fault(cause)), _) => (GpuState::Faulty, Some(cause.clone())),
        _ if quarantine.is_some() => (GpuState::Quarantined, quarantine),
        (Some(Trouble::KeptForOwner), _) => (GpuState::Kept, Some("it is kept back for the machine's owner".into())),
        (Some(Trouble::Drained(reason)), _) => (GpuState::Drained, Some(reason.clone())),
        (Some(Trouble::Foreign(holder)), held) => (held.unwrap_or(GpuState::Foreign), foreign(holder)),
        (None, Some(GpuState::Shared)) => (GpuState::Shared, why_blocked(room, node)),
        (None, Some(held)) => (held, None),
        (None, None) => {
            why_blocked(room, node).map_or((GpuState::Free, size_hint(room)), |it| (GpuState::Blocked, Some(it)))
        }
    }
}

fn why_blocked(room: &Room, node: NodeState) -> Option<String> {
    match node {
        NodeState::Up if room.cpus == 0 => Some("its node has no core to spare".into()),
        NodeState::Up if room.mem_mib < MIN_USEFUL_MIB => Some("its node has no memory to spare".into()),
        NodeState::Up => None,
        _ => Some(format!("its node is {node}")),
    }
}

/// A plain `--gpus 1` takes a GPU's share of the node's cores and memory, and waits where less than that is left.
fn size_hint(room: &Room) -> Option<String> {
    let one = Needs { gpus: Some(GpuNeeds { count: 1, ..GpuNeeds::default() }), ..Needs::default() };
    let (cpus, mem_mib) = room.size(&one);
    (room.cpus < cpus || room.mem_mib < mem_mib)
        .then(|| format!("it is free for a job with at most --cpus {} --mem {}", room.cpus, size_text(room.mem_mib)))
}

fn holder_view(gossip: &Gossip<Shared>, holder: &Tenant) -> Option<HolderView> {
    let info = &gossip.state().queue.get(holder.job?)?.info;
    let time_left = holder.ends.map(|ends| ends.since(clock::wall()));
    Some(HolderView {
        job: info.number.0,
        task: holder.task,
        user: info.user.name.clone(),
        share_mib: holder.share_mib,
        time_left_s: time_left.map(|left| left.as_secs()),
    })
}
