//! Looks up host names with the system's resolver, which may hang for minutes.
//!
//! Each look-up has a thread of its own, so that it never takes one that a user look-up needs. Callers get the last
//! answer at once while a new one is fetched, and wait only for a name's first.

use std::{
    collections::BTreeMap,
    net::{SocketAddr, ToSocketAddrs},
    sync::{Mutex, PoisonError},
    thread,
    time::Duration,
};

use peerq_gossip::Host;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, timeout_at},
};

use crate::MAX_ADDRESSES;

/// A member that is down is dialled many times a second, and its name is looked up no more often than this.
const ANSWER_LIFETIME: Duration = Duration::from_secs(3);
/// A failed dial is reported only when its name has failed too, so this must stay below the limit of a handshake.
const FIRST_ANSWER_LIMIT: Duration = Duration::from_secs(2);
const MAX_LOOKUPS: usize = 16;

static NAMES: Mutex<BTreeMap<Host, watch::Sender<Entry>>> = Mutex::new(BTreeMap::new());
static LOOKUPS: Semaphore = Semaphore::const_new(MAX_LOOKUPS);

struct Entry {
    first_asked: Instant,
    is_pending: bool,
    answered: Option<Instant>,
    addresses: Vec<SocketAddr>,
}

/// Empty if the name is unknown, or has had no answer in time.
pub async fn resolve(host: &Host) -> Vec<SocketAddr> {
    let new = || Entry { first_asked: Instant::now(), is_pending: false, answered: None, addresses: Vec::new() };
    let entry = {
        let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
        names.entry(host.clone()).or_insert_with(|| watch::Sender::new(new())).clone()
    };
    let mut answers = entry.subscribe();
    let is_due = entry.send_if_modified(|entry| {
        let is_due = !entry.is_pending && entry.answered.is_none_or(|at| at.elapsed() >= ANSWER_LIFETIME);
        entry.is_pending |= is_due;
        is_due
    });
    if is_due {
        tokio::spawn(look_up(host.clone(), entry));
    }
    let deadline = answers.borrow().first_asked + FIRST_ANSWER_LIMIT;
    drop(timeout_at(deadline, answers.wait_for(|entry| entry.answered.is_some())).await);
    answers.borrow().addresses.clone()
}

async fn look_up(host: Host, entry: watch::Sender<Entry>) {
    let (permit, shared) = (LOOKUPS.acquire().await, entry.clone());
    let spawned = thread::Builder::new().name("resolver".into()).spawn(move || {
        let found = (host.name.as_str(), host.port).to_socket_addrs();
        shared.send_modify(|entry| {
            (entry.is_pending, entry.answered) = (false, Some(Instant::now()));
            // The last answer outlives an outage of the name server.
            if let Ok(found) = found {
                entry.addresses = found.take(MAX_ADDRESSES).collect();
            }
        });
        drop(permit);
    });
    if spawned.is_err() {
        entry.send_modify(|entry| entry.is_pending = false);
    }
}
