//! A run's slot in the run table: what the daemon needs to know of it, and what the daemon did during a stall.

use std::sync::atomic::Ordering::SeqCst;

use super::{context::Context, run::Run};
use crate::{protocol::Cause, table::Slot};

impl Run {
    pub fn update_slot(&self, write: impl FnOnce(&Slot)) {
        if let Some(slot) = &self.slot {
            write(slot);
        }
    }

    /// Whether it has lost its lease, or the daemon has given it to another node.
    pub fn may_not_start(&self) -> bool {
        self.lease_is_over() || self.is_withdrawn()
    }

    pub fn is_withdrawn(&self) -> bool {
        self.slot.is_some_and(|slot| slot.is_withdrawn())
    }

    /// Comes before anything else is done to the run, since the supervisor cannot tell that it has been stalled.
    pub fn sync_from_slot(&mut self, ctx: &mut Context) {
        let Some(slot) = self.slot.filter(|_| self.is_live()) else { return };
        if let Some(deadline) = slot.renewal().filter(|deadline| *deadline != self.launch.deadline) {
            self.extend(ctx, deadline);
        }
        self.clock.has_warned |= slot.has_warned.load(SeqCst);
        if let Some((cause, kill_at)) = slot.stopping().filter(|_| self.cause.is_none()) {
            if cause == Cause::TimeLimit {
                self.note(ctx, &self.time_limit_line());
            }
            (self.cause, self.kill_at) = (Some(cause), Some(kill_at));
        }
    }
}
