//! The real clocks.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use peerq_gossip::{Now, Time, WallTime};

/// A clock that is further behind the cluster's is not used, since its records could expire as they are made.
const MAX_LAG: Duration = Duration::from_secs(86_400);

/// The cluster's time when the monotonic clock read zero, in milliseconds.
static CLUSTER_EPOCH: AtomicU64 = AtomicU64::new(0);

/// The monotonic reading is the supervisor's own, so that the two agree on every deadline.
pub fn now() -> Now {
    let own = own();
    Now { wall: cluster_time_if_lagging(own).unwrap_or(own.wall), ..own }
}

pub fn wall() -> WallTime {
    now().wall
}

/// This machine's clocks, however wrong.
pub fn own() -> Now {
    let wall = WallTime(0) + SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    Now { time: Time(peerq_supervisor::now()), wall }
}

pub fn set_cluster_time(Now { time, wall }: Now) {
    CLUSTER_EPOCH.store(wall.0.saturating_sub(time.0 / 1000), Relaxed);
}

/// Whether the cluster's time is known, and this reading is not far behind it.
pub fn is_vouched_for(own: Now) -> bool {
    CLUSTER_EPOCH.load(Relaxed) > 0 && cluster_time_if_lagging(own).is_none()
}

fn cluster_time_if_lagging(own: Now) -> Option<WallTime> {
    let agreed = WallTime(CLUSTER_EPOCH.load(Relaxed).saturating_add(own.time.0 / 1000));
    (CLUSTER_EPOCH.load(Relaxed) > 0 && agreed.since(own.wall) > MAX_LAG).then_some(agreed)
}
