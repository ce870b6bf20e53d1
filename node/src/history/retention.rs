//! Removes the history that is older than the cluster's retention.

use std::{rc::Rc, time::Duration};

use peerq_gossip::WallTime;
use tokio::time::sleep;

use crate::{
    core::{Core, clock},
    store::Store,
};

/// Samples are far larger than entries, so only the latest attempts keep theirs.
const MAX_TRACES: usize = 20_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Rows read or removed between yields, so that a long history delays no lease.
pub const SLICE_ROWS: usize = 500;
const PRUNE_PAUSE: Duration = Duration::from_millis(20);

pub fn time_before(age: Duration) -> WallTime {
    WallTime(clock::wall().0.saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX)))
}

pub fn kept_since(core: &Core) -> WallTime {
    time_before(core.read(|peer| peer.gossip().state().settings.retention()))
}

pub async fn keep_pruning(core: Core, store: Rc<Store>) {
    let mut pause = Duration::ZERO;
    loop {
        sleep(std::mem::replace(&mut pause, PRUNE_INTERVAL)).await;
        // A node that was off may not have heard yet that history is now kept for longer.
        if core.read(|peer| !peer.gossip().has_caught_up() && peer.gossip().members().current().count() > 1) {
            continue;
        }
        loop {
            let pruned = store.prune_history(kept_since(&core), MAX_TRACES, SLICE_ROWS);
            if !pruned.inspect_err(|error| tracing::debug!("cannot prune history: {error}")).unwrap_or(false) {
                break;
            }
            sleep(PRUNE_PAUSE).await;
        }
        release_free_memory();
    }
}

/// glibc would otherwise keep what pruned jobs took for as long as the daemon runs.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
