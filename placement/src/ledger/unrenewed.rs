//! The attempts whose leases no steward has renewed since an election, so that their count outlasts the next one.
//!
//! A steward renews a lease only after an entry of its own term has named the attempt. So when a keeper applies the first
//! entry of a term, every renewal so far was asked for in the past, and there is no other until such an entry follows.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::Time;

use super::job::AttemptKey;
use crate::breaks::Break;

/// It is not stored. A keeper that restarts, or takes a snapshot, counts from the next election.
#[derive(Default)]
pub struct Unrenewed {
    /// Each with what [`Self::clock`] read then.
    since: BTreeMap<AttemptKey, Duration>,
    led_earlier: Duration,
    led_since: Option<Time>,
}

impl Unrenewed {
    /// Time without a steward does not count, since no runner could have renewed in it.
    pub fn set_led(&mut self, is_led: bool, now: Time) {
        (self.led_earlier, self.led_since) = (self.clock(now), is_led.then_some(now));
    }

    pub fn begin_term(&mut self, live: impl Iterator<Item = AttemptKey>, now: Time) {
        let earlier = |key| self.since.get(&key).copied().filter(|_| !Break::RestartLeaseCount.is_on());
        self.since = live.map(|key| (key, earlier(key).unwrap_or(self.clock(now)))).collect();
    }

    pub fn remove(&mut self, keys: &[AttemptKey]) {
        keys.iter().for_each(|key| _ = self.since.remove(key));
    }

    /// Whether a renewal of the attempt needs an entry first.
    pub fn contains(&self, key: AttemptKey) -> bool {
        self.since.contains_key(&key) && !Break::RenewUnlogged.is_on()
    }

    pub fn span(&self, key: AttemptKey, now: Time) -> Option<Duration> {
        Some(self.clock(now).saturating_sub(*self.since.get(&key)?))
    }

    /// For how long this keeper has known of a steward, in all.
    fn clock(&self, now: Time) -> Duration {
        self.led_earlier + self.led_since.map_or(Duration::ZERO, |since| now.since(since))
    }
}
