//! What ran on this node and what it used, and the gathering of that from every node.
//!
//! None of it is gossiped. An attempt's entry is stored in the same commit as its ending, so it costs no sync of its own.

mod answers;
mod entries;
mod gather;
mod hours;
mod idle;
mod report;
mod sampler;

use std::{rc::Rc, time::Duration};

use peerq_gossip::WallTime;
use tokio::{task::spawn_local, time::sleep};

pub use self::{
    answers::{Question, answer},
    entries::Additions,
    gather::{count_older, history, usage},
    report::report_data,
    sampler::{Sampler, save_traces},
};
use crate::{clock, node::Node};

/// Samples are far larger than entries, so only the latest attempts keep theirs.
const MAX_TRACES: usize = 20_000;
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
/// Rows read or removed between yields, so that a long history delays no lease.
const SLICE_ROWS: usize = 500;
const PRUNE_PAUSE: Duration = Duration::from_millis(20);

pub fn start(node: &Rc<Node>) {
    spawn_local(sampler::keep_sampling(node.clone()));
    spawn_local(idle::keep_watching(node.clone()));
    spawn_local(keep_pruning(node.clone()));
}

fn kept_since(node: &Node) -> WallTime {
    let retention = node.peer.borrow().gossip().state().settings.retention();
    WallTime(clock::wall().0.saturating_sub(retention.as_millis().try_into().unwrap_or(u64::MAX)))
}

async fn keep_pruning(node: Rc<Node>) {
    let mut pause = Duration::ZERO;
    loop {
        sleep(std::mem::replace(&mut pause, PRUNE_INTERVAL)).await;
        // A node that was off may not have heard yet that history is now kept for longer.
        if !node.peer.borrow().gossip().has_caught_up() && node.peer.borrow().gossip().members().current().count() > 1 {
            continue;
        }
        loop {
            let pruned = node.store.borrow().prune_history(kept_since(&node), MAX_TRACES, SLICE_ROWS);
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
