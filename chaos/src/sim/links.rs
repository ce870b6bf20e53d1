//! What is wrong with the links between hosts: they are cut, they flap, or they are slow.

use std::collections::{BTreeMap, BTreeSet};

use super::world::{HostId, Micros, SECOND};

/// A slow host's queue holds this much time's worth, and drops the rest.
const MAX_BACKLOG: Micros = 5 * SECOND;

#[derive(Default)]
pub struct Links {
    /// Nothing passes from the first to the second.
    pub cuts: BTreeSet<(HostId, HostId)>,
    pub flaps: Vec<Flap>,
    pub throttles: BTreeMap<HostId, Throttle>,
}

/// The links between two groups are down for the first part of each period.
#[derive(Clone, Debug)]
pub struct Flap {
    pub sides: [Vec<HostId>; 2],
    pub since: Micros,
    pub down: Micros,
    pub period: Micros,
}

pub struct Throttle {
    pub bytes_per_second: u64,
    /// When all that it has to send, and all that it has to receive, will have passed.
    pub busy_until: [Micros; 2],
}

impl Links {
    pub fn are_sound(&self) -> bool {
        self.cuts.is_empty() && self.flaps.is_empty() && self.throttles.is_empty()
    }

    pub fn is_down(&self, from: HostId, to: HostId, now: Micros) -> bool {
        let is_flapping = |Flap { sides: [one, other], since, down, period }: &Flap| {
            (now - since) % period < *down
                && [(from, to), (to, from)].iter().any(|(a, b)| one.contains(a) && other.contains(b))
        };
        self.cuts.contains(&(from, to)) || self.flaps.iter().any(is_flapping)
    }

    /// When the message's last byte has passed both ends, unless a queue is full.
    pub fn queue(&mut self, from: HostId, to: HostId, bytes: usize, now: Micros) -> Option<Micros> {
        [from, to].into_iter().enumerate().try_fold(now, |ready, (way, host)| {
            let Some(throttle) = self.throttles.get_mut(&host) else { return Some(ready) };
            let begins = Some(throttle.busy_until[way].max(ready)).filter(|begins| *begins <= ready + MAX_BACKLOG)?;
            throttle.busy_until[way] = begins + bytes as u64 * SECOND / throttle.bytes_per_second.max(1);
            Some(throttle.busy_until[way])
        })
    }
}
