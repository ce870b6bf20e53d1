//! A run's own time: its limit, the warning before it, and the suspension that stops it.

use std::{mem, sync::atomic::Ordering::SeqCst, time::Duration};

use super::{
    context::Context,
    run::{Phase, Run},
};
use crate::{
    protocol::{Event, Micros, Warning},
    sys,
};

/// A job that is warned any sooner dies of the signal before it has set its handler.
const EARLIEST_WARNING: Duration = Duration::from_secs(1);

pub fn time_before_warning(time_limit: Option<Duration>, warning: Option<Warning>) -> Option<Duration> {
    Some(time_limit?.saturating_sub(warning?.before).max(EARLIEST_WARNING))
}

impl Run {
    /// When a run that started at `since` will have run for `time`. A paused or stopping run never will.
    fn when_it_has_run(&self, since: Micros, time: Duration) -> Option<Micros> {
        (self.cause.is_none() && self.paused_since.is_none()).then(|| sys::after(sys::after(since, self.paused), time))
    }

    pub fn time_is_up_at(&self, since: Micros) -> Option<Micros> {
        self.when_it_has_run(since, self.launch.time_limit?)
    }

    fn time_before_warning(&self) -> Option<Duration> {
        time_before_warning(self.launch.time_limit, self.launch.warning)
    }

    pub fn warn_at(&self, since: Micros) -> Option<Micros> {
        self.when_it_has_run(since, self.time_before_warning().filter(|_| !self.has_warned)?)
    }

    pub fn warn(&mut self) {
        self.has_warned = true;
        self.update_slot(|slot| slot.has_warned.store(true, SeqCst));
        if let Some(warning) = self.launch.warning {
            self.signal(warning.signal, warning.reach);
        }
    }

    pub fn set_limit(&mut self, time_limit: Option<Duration>) {
        self.launch.time_limit = time_limit;
        if let Phase::Running { since, .. } = self.phase {
            let until = self.paused_since.unwrap_or_else(sys::now);
            let has_run = Duration::from_micros(until.saturating_sub(since)).saturating_sub(self.paused);
            self.has_warned &= self.time_before_warning().is_some_and(|time| time <= has_run);
            self.update_slot(|slot| slot.has_warned.store(self.has_warned, SeqCst));
        }
    }

    pub fn suspend(&mut self, ctx: &mut Context) {
        if !self.is_live() || self.cause.is_some() {
            return;
        }
        if !mem::replace(&mut self.is_suspended, true) && self.started {
            self.paused_since = Some(sys::now());
        }
        if self.started && self.apply_freeze(ctx) {
            ctx.emit(&Event::Suspended { run: self.id });
        }
    }

    pub fn resume(&mut self, ctx: &mut Context) {
        if !self.is_live() {
            return;
        }
        if mem::take(&mut self.is_suspended) && self.started {
            self.restart_clock();
            if !self.apply_freeze(ctx) {
                return;
            }
            self.deliver_signals();
        }
        ctx.emit(&Event::Resumed { run: self.id });
    }

    pub fn park(&mut self, is_parked: bool) {
        if !self.is_suspended || !self.started {
            return;
        }
        self.restart_clock();
        self.paused_since = (!is_parked).then(sys::now);
        self.share_clock();
    }

    fn restart_clock(&mut self) {
        self.paused +=
            self.paused_since.take().map_or(Duration::ZERO, |since| Duration::from_micros(sys::now() - since));
    }

    /// So that the daemon can enforce the time limit if this supervisor stalls.
    pub fn share_clock(&self) {
        self.update_slot(|slot| slot.set_paused(self.paused_since.is_none().then_some(self.paused)));
    }
}
