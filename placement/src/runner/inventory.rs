//! What a runner tells the cluster that it has, and whether it takes jobs.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use peerq_gossip::{
    Time,
    codec::DecodeError,
    journal::{self, Records},
};

use super::{Attempt, Runner};
use crate::{
    context::Context,
    model::{Allocation, Cause, Closed, Core, GpuReading, Hardware, JobKey, Machine, SettingKey, Spent, Trouble},
    policy::Meter,
    replicated::{
        settings::Stamp,
        shared::{Fact, SingleWriter},
    },
};

/// A node whose launches fail looks idle, and would otherwise be offered every job.
const FAULTS_TO_SET_ASIDE: usize = 3;
/// After this long it gets one more try, since the cause may have passed.
const SET_ASIDE_FOR: Duration = Duration::from_secs(600);

const FAILED_EPILOG: u8 = b'E';

/// What the site's health check says of this node. One that has no check passes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Fitness {
    #[default]
    Passing,
    /// Its first check has yet to end.
    Unknown,
    Failing(String),
}

#[derive(Default)]
pub struct Inventory {
    /// As found, less the GPUs that an admin has drained.
    pub machine: Arc<Machine>,
    pub cores: Vec<Core>,
    /// Whether the load may differ from the one last published.
    pub is_stale: bool,
    found: Option<Machine>,
    pub(super) is_supervised: bool,
    is_stalled: bool,
    is_stopping: bool,
    /// The tasks whose launches have failed in a row. Each counts once, since a prolog may refuse just one job.
    faults: BTreeSet<(JobKey, Option<u32>)>,
    set_aside: Option<(String, Time)>,
    drain_stamp: Option<Stamp>,
    fitness: Fitness,
    /// With the stamp that the node's own drain had then. It is stored, since a restart cleans up after no job.
    failed_epilog: Option<(String, Option<Stamp>)>,
    writes: u64,
}

impl Inventory {
    pub fn recover(records: &Records) -> Result<Self, DecodeError> {
        let failed_epilog = journal::read_all(records, &[FAILED_EPILOG])?.into_iter().next();
        Ok(Self { failed_epilog, ..Self::default() })
    }

    pub fn advance(&mut self, ctx: &Context) {
        self.is_stale |= self.set_aside.take_if(|(_, until)| ctx.now.time >= *until).is_some();
    }

    pub fn note_launch(&mut self, attempt: &Attempt, cause: &Cause, now: Time) {
        match cause {
            Cause::NodeFault(reason) => {
                if self.faults.len() < FAULTS_TO_SET_ASIDE {
                    self.faults.insert((attempt.job, attempt.task));
                }
                self.set_aside =
                    (self.faults.len() >= FAULTS_TO_SET_ASIDE).then(|| (reason.clone(), now + SET_ASIDE_FOR));
            }
            Cause::Exited | Cause::Signal(_) => self.faults.clear(),
            _ => {}
        }
    }

    /// A GPU can fail, or the node close, between a claim and its grant.
    pub fn can_start(&self, allocation: &Allocation, ctx: &Context) -> bool {
        let is_sound = |id| self.machine.gpus.iter().any(|gpu| gpu.id() == id && gpu.trouble.is_none());
        self.closed(ctx).is_none() && allocation.gpus.iter().copied().all(is_sound)
    }

    /// Adds an ended attempt to its payer's usage.
    pub fn charge(&mut self, attempt: &Attempt, ctx: &mut Context) {
        let (meter, payer) = (Meter::new(&ctx.shared().settings, ctx.now.wall), &attempt.info.request.class.payer);
        let Allocation { cpus, ref gpus, share_mib, .. } = attempt.allocation;
        let earlier = ctx.shared().spent(ctx.me, payer).map_or(0.0, |own| meter.left_of(*own.val));
        let added =
            meter.accrued(meter.rate(&self.machine, cpus, gpus, share_mib), attempt.running_since(ctx.now.wall));
        let spent = self.own(Spent { units: earlier + added, as_of: ctx.now.wall }.into(), ctx);
        ctx.gossip.write(Fact::Spent(ctx.me, payer.clone(), spent));
    }

    pub fn closed(&self, ctx: &Context) -> Option<Closed> {
        if self.is_stopping {
            return Some(Closed::Stopping);
        }
        let drained = || ctx.shared().settings.drain_reason(ctx.me, None).map(|reason| Closed::Drained(reason.into()));
        let set_aside = || self.set_aside.as_ref().map(|(reason, _)| Closed::SetAside(reason.clone()));
        let is_starting = !self.is_supervised || self.found.is_none() || self.fitness == Fitness::Unknown;
        let unfit = || match &self.fitness {
            Fitness::Failing(reason) => Some(Closed::Unhealthy(reason.clone())),
            _ => self.failed_epilog.as_ref().map(|(reason, _)| Closed::EpilogFailed(reason.clone())),
        };
        let failing = ctx.disk_failure.clone().map(Closed::DiskFailing);
        let broken = failing.or(self.is_stalled.then_some(Closed::Stalled)).or_else(unfit);
        broken.or_else(drained).or_else(set_aside).or(is_starting.then_some(Closed::Starting))
    }

    pub(super) fn own<T>(&mut self, value: Arc<T>, ctx: &Context) -> SingleWriter<T> {
        self.writes += 1;
        SingleWriter { val: value, marker: (ctx.gossip.me().generation, self.writes) }
    }
}

impl Runner {
    pub(crate) fn on_hardware(&mut self, hardware: Hardware, ctx: &mut Context) {
        (self.inventory.found, self.inventory.cores) = (Some(hardware.machine), hardware.cores);
        self.on_settings_changed(ctx);
    }

    pub(crate) fn on_readings(&mut self, readings: Vec<GpuReading>, ctx: &mut Context) {
        if ctx.shared().readings(ctx.me) != readings {
            ctx.gossip.write(Fact::Readings(ctx.me, self.inventory.own(readings.into(), ctx)));
        }
    }

    pub(crate) fn on_settings_changed(&mut self, ctx: &mut Context) {
        let (inventory, settings) = (&mut self.inventory, &ctx.gossip.state().settings);
        // Only an undrain by name says that somebody has looked at this node.
        let own_stamp = settings.stamp(&SettingKey::Drain(ctx.me, None));
        let is_undrained = |stamp| own_stamp != stamp && settings.own_drain_reason(ctx.me, None).is_none();
        if inventory.failed_epilog.take_if(|(_, stamp)| is_undrained(*stamp)).is_some() {
            ctx.journal.delete(journal::key(FAILED_EPILOG, &[]));
        }
        let stamp = settings.drain_stamp(ctx.me);
        // An admin's `undrain` also says that a node that was set aside is mended.
        if mem::replace(&mut inventory.drain_stamp, stamp) != stamp {
            (inventory.faults, inventory.set_aside) = Default::default();
        }
        let Some(mut machine) = inventory.found.clone() else { return };
        for gpu in machine.gpus.iter_mut().filter(|gpu| matches!(gpu.trouble, None | Some(Trouble::Foreign(_)))) {
            let drained = settings.drain_reason(ctx.me, Some(gpu.id())).map(|reason| Trouble::Drained(reason.into()));
            gpu.trouble = drained.or(gpu.trouble.take());
        }
        inventory.machine = machine.into();
        if ctx.shared().machine(ctx.me) != Some(&inventory.machine) {
            ctx.gossip.write(Fact::Machine(ctx.me, inventory.own(inventory.machine.clone(), ctx)));
        }
        self.refresh();
    }

    pub(crate) fn on_fitness(&mut self, fitness: Fitness) {
        if mem::replace(&mut self.inventory.fitness, fitness) != self.inventory.fitness {
            self.refresh();
        }
    }

    pub(crate) fn on_epilog_failed(&mut self, reason: String, ctx: &mut Context) {
        let failure = (reason, ctx.shared().settings.stamp(&SettingKey::Drain(ctx.me, None)));
        ctx.journal.put(journal::key(FAILED_EPILOG, &[]), &failure);
        ctx.journal.require_sync();
        self.inventory.failed_epilog = Some(failure);
        self.refresh();
    }

    pub(crate) fn set_supervised(&mut self, is_supervised: bool) {
        self.inventory.is_supervised = is_supervised;
        self.refresh();
    }

    pub(crate) fn set_stalled(&mut self, is_stalled: bool) {
        self.inventory.is_stalled = is_stalled;
        self.refresh();
    }

    pub(crate) fn stop_taking_jobs(&mut self) {
        self.inventory.is_stopping = true;
        self.refresh();
    }

    /// Publishes the load afresh, and looks for work.
    pub(crate) fn refresh(&mut self) {
        self.inventory.is_stale = true;
        self.scan.look_now();
    }

    pub(super) fn publish_load(&mut self, ctx: &mut Context) {
        if !mem::take(&mut self.inventory.is_stale) {
            return;
        }
        let load = self.load(ctx);
        // A load from an earlier generation may have reached a steward, in an update, and never the disk.
        let generation = ctx.gossip.me().generation;
        if ctx.shared().own_load(ctx.me).is_none_or(|told| *told.val != load || told.marker.0 != generation) {
            ctx.gossip.write(Fact::Load(ctx.me, self.inventory.own(load.into(), ctx)));
        }
    }
}
