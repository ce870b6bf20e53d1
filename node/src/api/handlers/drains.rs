//! Admins' drains and maintenance windows, of named nodes or of all at once.

use std::collections::BTreeSet;

use peerq_api::{DrainChange, DrainTarget, request::Drain};
use peerq_gossip::{Member, NodeId, WallTime};
use peerq_model::{
    Error, GpuId, Maintenance, Result, Setting, limits,
    text::{counted, duration_text},
};
use peerq_placement::{Input, Peer};

use super::{admin::Admin, membership::member_named};
use crate::core::clock;

const DRAINED: &str = "takes no new job; what runs there goes on";
const UNDRAINED: &str = "is back in service";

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
    core.read(|peer| match target {
        DrainTarget::All => {
            let mut members: Vec<&Member> = peer.gossip().members().current().collect();
            members.sort_by_key(|member| &member.profile.name);
            members.into_iter().for_each(|member| plan_maintenance(peer, member.id(), &change, &mut plan));
            Ok(())
        }
        DrainTarget::Named { nodes, gpu } => {
            let named = nodes.iter().map(|name| member_named(peer, name, false));
            let nodes = named.chain(nodes.is_empty().then_some(Ok(core.id()))).collect::<Result<BTreeSet<NodeId>>>()?;
            nodes.into_iter().try_for_each(|node| plan_named(peer, node, gpu.as_deref(), &change, &mut plan))
        }
    })?;
    admin.write(plan.settings.into_iter().map(Input::Set)).await?;
    Ok(plan.lines)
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
            UNDRAINED.into()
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
            own_window
                .filter(|begins| *begins > now)
                .map_or(if was_open { "was already in service" } else { UNDRAINED }.into(), window_text)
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
