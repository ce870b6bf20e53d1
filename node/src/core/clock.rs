//! The real clocks.

use std::time::{SystemTime, UNIX_EPOCH};

use peerq_gossip::{Now, Time, WallTime};

/// The monotonic reading is the supervisor's own, so that the two agree on every deadline.
pub fn now() -> Now {
    Now { time: Time(peerq_supervisor::now()), wall: wall() }
}

pub fn wall() -> WallTime {
    WallTime(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
