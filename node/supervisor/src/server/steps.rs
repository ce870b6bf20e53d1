//! The relays between step runners and their clients.

use std::collections::HashMap;

use crate::{
    protocol::{Micros, RunId, StepKey},
    relay::Relay,
    step::RECONNECT_TIMEOUT,
    sys::Pid,
};

/// Each step runner and its relay. Dropping the relay closes the step runner's input, upon which it ends its ranks.
#[derive(Default)]
pub struct Steps(pub HashMap<StepKey, (Pid, Relay)>);

impl Steps {
    pub fn pump(&mut self, key: StepKey) {
        if let Some((_, relay)) = self.0.get_mut(&key) {
            relay.pump();
        }
    }

    pub fn next_wake(&self) -> Option<Micros> {
        self.0.values().filter_map(|(_, relay)| relay.gives_up_at(RECONNECT_TIMEOUT)).min()
    }

    /// A client cannot connect again while it is frozen.
    pub fn restart_wait(&mut self, run: RunId) {
        self.0.iter_mut().filter(|(key, _)| key.run == run).for_each(|(_, (_, relay))| relay.restart_wait());
    }

    /// Ends the steps whose clients have been gone too long, except in a run that is frozen.
    pub fn end_abandoned(&mut self, now: Micros, is_frozen: impl Fn(RunId) -> bool) {
        self.0.retain(|key, (_, relay)| {
            if relay.gives_up_at(RECONNECT_TIMEOUT).is_none_or(|time| now < time) {
                return true;
            }
            relay.restart_wait();
            is_frozen(key.run)
        });
    }
}
