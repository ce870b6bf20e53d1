//! Drains and maintenance windows, of named nodes or of all at once.

use std::collections::BTreeSet;

use peerq_api::{DrainChange, DrainTarget, Reply};
use peerq_gossip::{Member, NodeId, WallTime};
use peerq_placement::{
    Input, Maintenance, Setting,
    model::{GpuId, limits},
    policy::{counted, duration_text},
};

use super::{Answer, Client};
use crate::clock;

const DRAINED: &str = "takes no new job; what runs there goes on";
const UNDRAINED: &str = "is back in service";

/// The settings to write in one commit, and what to tell the admin.
#[derive(Default)]
struct Plan {
    settings: Vec<Setting>,
    lines: Vec<String>,
}

impl Client {
    pub(super) async fn drain(&self, target: DrainTarget, change: DrainChange) -> Answer {
        self.require_admin("drain or undrain")?;
        if matches!(&change, DrainChange::Drain { reason, .. } if reason.len() > limits::NAME_BYTES) {
            return Err(format!("a reason takes at most {} bytes; shorten it", limits::NAME_BYTES));
        }
        let mut plan = Plan::default();
        match target {
            DrainTarget::All => {
                let peer = self.node.peer.borrow();
                let mut members: Vec<&Member> = peer.gossip().members().current().collect();
                members.sort_by_key(|member| &member.profile.name);
                members.into_iter().for_each(|member| self.plan_maintenance(member.id(), &change, &mut plan));
            }
            DrainTarget::Named { nodes, gpu } => {
                let named = nodes.iter().map(|name| self.member_named(name, false));
                let own = nodes.is_empty().then_some(Ok(self.node.id));
                for node in named.chain(own).collect::<Answer<BTreeSet<NodeId>>>()? {
                    self.plan_named(node, gpu.as_deref(), &change, &mut plan)?;
                }
            }
        }
        self.node.write_all(plan.settings.into_iter().map(Input::Set)).await?;
        Ok(Reply::Lines(plan.lines))
    }

    fn plan_named(&self, node: NodeId, gpu: Option<&str>, change: &DrainChange, plan: &mut Plan) -> Answer<()> {
        let (peer, name) = (self.node.peer.borrow(), self.node.name_of(node));
        let subject = gpu.map_or(name.clone(), |gpu| format!("GPU {gpu} of {name}"));
        let gpu = gpu.map(|gpu| self.gpu_named(node, gpu)).transpose()?;
        let done = match change {
            DrainChange::Drain { reason, is_default } => {
                let earlier = peer.gossip().state().settings.own_drain_reason(node, gpu).filter(|_| *is_default);
                plan.settings.push(Setting::Drain { node, gpu, reason: Some(earlier.unwrap_or(reason).into()) });
                DRAINED.into()
            }
            DrainChange::Window(_) if gpu.is_some() => return Err("a window is for a whole node".into()),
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

    /// Leaves alone what was asked of the node or its GPUs by name, but for a window that has begun.
    fn plan_maintenance(&self, node: NodeId, change: &DrainChange, plan: &mut Plan) {
        let (peer, name, now) = (self.node.peer.borrow(), self.node.name_of(node), clock::wall());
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
            plan.lines
                .extend(reason.map(|it| stays(&format!("GPU {index} of {name}"), it, &format!(" --gpu {index}"))));
        }
    }

    fn gpu_named(&self, node: NodeId, name: &str) -> Answer<GpuId> {
        let peer = self.node.peer.borrow();
        let gpus = peer.gossip().state().machine(node).map_or(&[][..], |machine| &machine.gpus);
        let by_index = name.parse().ok().and_then(|index: usize| gpus.get(index));
        let found = by_index.or_else(|| gpus.iter().find(|gpu| gpu.uuid.eq_ignore_ascii_case(name)));
        let has = counted(gpus.len(), "GPU");
        found
            .map(|gpu| gpu.id())
            .ok_or(format!("there is no GPU {name:?}: that node has {has}\ntry: an index or UUID from `peerq gpus`"))
    }
}

fn window_text(begins: WallTime) -> String {
    let left = duration_text(begins.since(clock::wall()).as_secs());
    format!("starts only jobs that end within {left}, until `peerq undrain`; what runs there goes on")
}
