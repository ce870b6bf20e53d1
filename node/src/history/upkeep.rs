//! Deletes what is older than the retention, and watches for damage and for a full disk.

use std::{rc::Rc, time::Duration};

use peerq_gossip::WallTime;
use peerq_model::Result;
use peerq_placement::{ArchiveEvent, Input};
use tokio::time::sleep;

use super::{History, archive::commands};
use crate::{core::clock, store::Store};

/// Samples are far larger than records, so only the latest attempts keep theirs.
const MAX_TRACES: usize = 20_000;
const TRACES_AT_ONCE: usize = 500;
const PRUNE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// Between the slices of a long piece of work.
const PAUSE: Duration = Duration::from_millis(20);
const FIRST_CHECK: Duration = Duration::from_secs(600);
const CHECK_INTERVAL: Duration = Duration::from_secs(86_400);

pub async fn keep_tidy(history: Rc<History>, store: Rc<Store>) {
    let report =
        |result: Result<()>| result.unwrap_or_else(|it| tracing::debug!("cannot tidy the records: {}", it.cause));
    let pruning = async {
        loop {
            let oldest = history.confirmed_kept_since().await;
            report(prune(&history, &store, oldest).await);
            release_free_memory();
            // Asking is also what notices a clock that has jumped.
            let confirmed = async {
                while history.confirmed_kept_since().await.is_none() || oldest.is_some() {
                    sleep(RETRY_INTERVAL).await;
                }
            };
            tokio::select! {
                () = sleep(PRUNE_INTERVAL) => {}
                () = history.archive.damage.notified() => {}
                () = confirmed => {}
            }
        }
    };
    let checking = async {
        sleep(FIRST_CHECK).await;
        loop {
            report(check(&history).await);
            sleep(CHECK_INTERVAL).await;
        }
    };
    tokio::join!(pruning, checking, watch_disk(&history));
}

async fn watch_disk(history: &History) {
    let mut was_full = false;
    loop {
        let is_full = history.payloads.disk_problem().is_some();
        if is_full != was_full {
            history.core.send(Input::Archive(ArchiveEvent::DiskFull(is_full)));
        }
        was_full = is_full;
        history.archive.retry().await;
        sleep(RETRY_INTERVAL).await;
    }
}

async fn prune(history: &History, store: &Store, oldest: Option<WallTime>) -> Result<()> {
    while oldest.is_some_and(|oldest| store.prune_traces(oldest, MAX_TRACES, TRACES_AT_ONCE).unwrap_or(false)) {
        sleep(PAUSE).await;
    }
    if let Err(error) = store.prune_attempts(clock::wall()) {
        tracing::debug!("cannot prune the notes of attempts: {error}");
    }
    while history.archive.tidy(oldest).await? || history.repair_commands().await? {
        sleep(PAUSE).await;
    }
    Ok(())
}

/// Reading is enough, since whatever fails its checksum is fetched again.
async fn check(History { archive, .. }: &History) -> Result<()> {
    let mut row = 0;
    while let Some(last) = archive.read(move |reader| reader.check_after(row)).await? {
        row = last;
        sleep(PAUSE).await;
    }
    row = 0;
    while let Some((key, next)) = archive.read(move |reader| commands::after(reader.connection, row)).await? {
        row = next;
        archive.command(key).await?;
        sleep(PAUSE / 10).await;
    }
    archive.read(|reader| reader.check_indexes()).await
}

/// glibc would otherwise keep what pruned jobs took for as long as the daemon runs.
fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is already free.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
