//! Admins' drains and maintenance windows, of named nodes or of all at once.

use std::{collections::BTreeSet, time::Duration};

use peerq_api::{
    DrainChange, DrainTarget,
    request::{AwaitDrained, Drain},
};
use peerq_gossip::{Member, NodeId, WallTime};
use peerq_model::{
    Closed, Error, GpuId, Maintenance, Result, Setting, Trouble, limits,
    text::{counted, duration_text, listed},
};
use peerq_placement::{Input, Peer};

use super::{admin::Admin, client::Client, membership::member_named};
use crate::core::{Core, clock};

const DRAINED: &str = "takes no new job; what runs there goes on";
const UNDRAINED: &str = "is back in service";

/// Nothing announces that a window has begun, so a wait looks again after this long.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The settings to write in one commit, and what to tell the admin.
#[derive(Default)]
struct Plan {
    settings: Vec<Setting>,
    lines: Vec<String>,
}

pub async fn drain(admin: &Admin<'_>, Drain { target, change }: Drain) -> Result<Vec<String>> {
    if matches!(&change, DrainChange::Drain { reason, .. } if reason.len() > limits::NAME_BYTES) {
        return Err(Error::invalid(format!("a reason takes at most {} bytes; shorten it", limits::NAME_BYTES)));
    }
    let (core, mut plan) = (admin.core, Plan::default());
    core.read(|peer| {
        nodes_of(peer, &target)?.into_iter().try_for_each(|node| match &target {
            DrainTarget::All => {
                plan_maintenance(peer, node, &change, &mut plan);
                Ok(())
            }
            DrainTarget::Named { gpu, .. } => plan_named(peer, node, gpu.as_deref(), &change, &mut plan),
        })
    })?;
    admin.write(plan.settings.into_iter().map(Input::Set)).await?;
    Ok(plan.lines)
}

/// Goes on for as long as any of them may still become empty, and then fails if one of them cannot.
pub async fn await_drained(
    core: &Core,
    AwaitDrained { target }: AwaitDrained,
    client: &mut Client<AwaitDrained>,
) -> Result<()> {
    let gpu = if let DrainTarget::Named { gpu, .. } = &target { gpu.as_deref() } else { None };
    let awaited = core.read(|peer| {
        let with_gpu = |node| Ok((node, gpu.map(|gpu| gpu_named(peer, node, gpu)).transpose()?));
        nodes_of(peer, &target)?.into_iter().map(with_gpu).collect::<Result<Vec<_>>>()
    })?;
    let states = || core.read(|peer| Vec::from_iter(awaited.iter().map(|&(node, gpu)| is_drained(peer, node, gpu))));
    let (mut told, is_over) = (String::new(), || !states().contains(&Ok(false)));
    while !client.while_connected(core.wait_until(LOOK_INTERVAL, is_over)).await? {
        let busy = awaited.iter().zip(states()).filter(|(_, state)| *state == Ok(false));
        let names = listed(busy.map(|(&(node, _), _)| core.name_of(node)));
        if !names.is_empty() && std::mem::replace(&mut told, names) != told {
            client.send(format!("waiting for {told}")).await?;
        }
    }
    states().into_iter().try_for_each(|state| state.map(drop))
}

/// Whether nothing is left there, and the node itself has said that nothing more will start.
fn is_drained(peer: &Peer, node: NodeId, gpu: Option<GpuId>) -> Result<bool> {
    let (gossip, shared) = (peer.gossip(), peer.gossip().state());
    let (name, window) = (|| gossip.members().name(node), shared.settings.window(node).filter(|_| gpu.is_none()));
    let Some(load) = shared.load(node).filter(|_| gossip.members().is_current(node)) else { return Ok(true) };
    let is_ordered = shared.settings.drain_reason(node, gpu).is_some();
    let is_done = match gpu {
        None if is_ordered => load.closed.is_some() && load.tenants.is_empty(),
        None => window.is_some_and(|begins| begins <= clock::wall()) && load.tenants.is_empty(),
        Some(gpu) => {
            let found = shared.machine(node).and_then(|machine| machine.gpus.iter().find(|it| it.id() == gpu));
            let is_closed = found.is_none_or(|it| !matches!(it.trouble, None | Some(Trouble::Foreign(_))));
            (is_closed || load.closed.is_some()) && load.holders(gpu).next().is_none()
        }
    };
    if !is_ordered && window.is_none() {
        Err(Error::failed(format!("{} was put back in service meanwhile", name())).remedy("`peerq audit`"))
    } else if !is_done && !gossip.is_up(node) {
        let cause = format!("{} is down, so it is not known whether jobs still run there", name());
        Err(Error::unavailable(cause).remedy("the same command once it is back"))
    } else {
        Ok(is_done)
    }
}

/// In the order of their names.
fn nodes_of(peer: &Peer, target: &DrainTarget) -> Result<Vec<NodeId>> {
    let members = peer.gossip().members();
    let nodes: BTreeSet<NodeId> = match target {
        DrainTarget::All => members.current().map(Member::id).collect(),
        DrainTarget::Named { nodes, .. } if nodes.is_empty() => [peer.gossip().me().id()].into(),
        DrainTarget::Named { nodes, .. } => {
            nodes.iter().map(|name| member_named(peer, name, false)).collect::<Result<_>>()?
        }
    };
    let mut nodes = Vec::from_iter(nodes);
    nodes.sort_by_cached_key(|&node| members.name(node));
    Ok(nodes)
}

/// What an undrain leaves the node as.
fn undrained(peer: &Peer, node: NodeId, is_by_name: bool) -> String {
    match peer.gossip().state().load(node).and_then(|load| load.closed.as_ref()) {
        Some(Closed::Unhealthy(cause)) => format!("stays set aside for as long as its health check fails ({cause})"),
        Some(Closed::EpilogFailed(cause)) if !is_by_name => {
            format!("stays set aside ({cause}), until `peerq undrain {}`", peer.gossip().members().name(node))
        }
        _ => UNDRAINED.into(),
    }
}

fn plan_named(peer: &Peer, node: NodeId, gpu: Option<&str>, change: &DrainChange, plan: &mut Plan) -> Result<()> {
    let name = peer.gossip().members().name(node);
    let subject = gpu.map_or(name.clone(), |gpu| format!("GPU {gpu} of {name}"));
    let gpu = gpu.map(|gpu| gpu_named(peer, node, gpu)).transpose()?;
    let done = match change {
        DrainChange::Drain { reason, is_default } => {
            let earlier = peer.gossip().state().settings.own_drain_reason(node, gpu).filter(|_| *is_default);
            plan.settings.push(Setting::Drain { node, gpu, reason: Some(earlier.unwrap_or(reason).into()) });
            DRAINED.into()
        }
        DrainChange::Window(_) if gpu.is_some() => {
            return Err(Error::invalid("a maintenance window is for a whole node"));
        }
        DrainChange::Window(begins) => {
            plan.settings.push(Setting::Window(node, Some(*begins)));
            let of_all = peer.gossip().state().settings.maintenance(node).and_then(|it| it.begins);
            window_text(of_all.map_or(*begins, |of_all| of_all.min(*begins)))
        }
        DrainChange::Undrain => {
            plan.settings.push(Setting::Drain { node, gpu, reason: None });
            if gpu.is_none() {
                plan.settings.extend([Setting::Window(node, None), Setting::Maintenance(node, Box::default())]);
            }
            if gpu.is_none() { undrained(peer, node, true) } else { UNDRAINED.into() }
        }
    };
    plan.lines.push(format!("{subject} {done}"));
    Ok(())
}

/// Leaves alone what was asked of the node or its GPUs by name, except a window that has begun.
fn plan_maintenance(peer: &Peer, node: NodeId, change: &DrainChange, plan: &mut Plan) {
    let (name, now) = (peer.gossip().members().name(node), clock::wall());
    let (shared, settings) = (peer.gossip().state(), &peer.gossip().state().settings);
    let (own_reason, own_window) = (settings.own_drain_reason(node, None), settings.own_window(node));
    let mut maintenance = settings.maintenance(node).cloned().unwrap_or_default();
    let done = match change {
        DrainChange::Drain { reason, is_default } => {
            maintenance.reason = maintenance.reason.filter(|_| *is_default).or(Some(reason.clone()));
            DRAINED.into()
        }
        DrainChange::Window(begins) => {
            maintenance.begins = Some(*begins);
            window_text(own_window.map_or(*begins, |own| own.min(*begins)))
        }
        DrainChange::Undrain => {
            let was_open = std::mem::take(&mut maintenance) == Maintenance::default()
                && own_window.is_none()
                && shared.load(node).is_some_and(|load| load.closed.is_none());
            plan.settings.extend(own_window.filter(|begins| *begins <= now).map(|_| Setting::Window(node, None)));
            own_window.filter(|begins| *begins > now).map_or(
                if was_open { "was already in service".into() } else { undrained(peer, node, false) },
                window_text,
            )
        }
    };
    plan.settings.push(Setting::Maintenance(node, maintenance.into()));
    let stays = |subject: &str, reason: &str, option: &str| {
        format!("{subject} stays drained for its own reason ({reason}), until `peerq undrain {name}{option}`")
    };
    plan.lines.push(own_reason.map_or(format!("{name} {done}"), |reason| stays(&name, reason, "")));
    let gpus = shared.machine(node).filter(|_| matches!(change, DrainChange::Undrain));
    for (index, gpu) in gpus.iter().flat_map(|machine| &machine.gpus).enumerate() {
        let reason = settings.own_drain_reason(node, Some(gpu.id()));
        plan.lines.extend(reason.map(|it| stays(&format!("GPU {index} of {name}"), it, &format!(" --gpu {index}"))));
    }
}

fn gpu_named(peer: &Peer, node: NodeId, name: &str) -> Result<GpuId> {
    let gpus = peer.gossip().state().machine(node).map_or(&[][..], |machine| &machine.gpus);
    let by_index = name.parse().ok().and_then(|index: usize| gpus.get(index));
    let found = by_index.or_else(|| gpus.iter().find(|gpu| gpu.uuid.eq_ignore_ascii_case(name)));
    let has = counted(gpus.len(), "GPU");
    found.map(|gpu| gpu.id()).ok_or_else(|| {
        Error::not_found(format!("there is no GPU {name:?}: that node has {has}"))
            .remedy("an index or UUID from `peerq gpus`")
    })
}

fn window_text(begins: WallTime) -> String {
    let left = duration_text(begins.since(clock::wall()).as_secs());
    format!("starts only jobs that end within {left}, until `peerq undrain`; what runs there goes on")
}
