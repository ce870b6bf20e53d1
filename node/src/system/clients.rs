//! Counts the clients of the local socket, so that no user can take all of a node's connections or memory.
//!
//! A client is a process. One such as `peerq run` holds a few connections and opens more as it goes, and once it is
//! admitted it must not lose its job's output to those that come later.

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use peerq_model::{Error, Result};
use peerq_net::within_open_files;
use tokio::{
    net::{UnixListener, UnixStream, unix::UCred},
    sync::Semaphore,
    time::sleep,
};

use super::users::is_operator;

const MAX_CLIENTS: usize = 4096;
const MAX_CLIENTS_PER_USER: usize = 1024;
const MAX_CLIENTS_OF_GUEST: usize = 128;
/// `srun` on one node needs this many. Each connection of a process that has more counts as a client.
const CONNECTIONS_PER_CLIENT: usize = 6;
const MAX_LARGE_REQUESTS_PER_USER: usize = 4;

/// How long a client may take to send its request.
pub const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// A failure to accept, as when descriptors have run out, must not become a busy loop.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// The next client, as the kernel identifies it.
pub async fn accept(listener: &UnixListener) -> (UnixStream, UCred) {
    loop {
        match listener.accept().await.and_then(|(stream, _)| Ok((stream.peer_cred()?, stream))) {
            Ok((credentials, stream)) => return (stream, credentials),
            Err(_) => sleep(ACCEPT_RETRY).await,
        }
    }
}

pub struct ClientLimits {
    max_clients: usize,
    max_per_user: usize,
    users: Rc<RefCell<HashMap<u32, UserClients>>>,
}

struct UserClients {
    clients: usize,
    /// By process. Connections whose process is unknown are under `None`, and each of them is a client.
    connections: HashMap<Option<i32>, usize>,
    large_requests: Rc<Semaphore>,
}

/// One connection's slot, which it holds until this is dropped.
pub struct ClientSlot {
    large_requests: Rc<Semaphore>,
    users: Rc<RefCell<HashMap<u32, UserClients>>>,
    uid: u32,
    pid: Option<i32>,
}

fn clients(pid: Option<i32>, connections: usize) -> usize {
    if pid.is_some() && connections <= CONNECTIONS_PER_CLIENT { connections.min(1) } else { connections }
}

impl ClientLimits {
    pub fn for_member() -> Self {
        Self::new(within_open_files(MAX_CLIENTS), MAX_CLIENTS_PER_USER)
    }

    pub fn for_guest() -> Self {
        Self::new(MAX_CLIENTS_OF_GUEST, MAX_CLIENTS_OF_GUEST)
    }

    fn new(max_clients: usize, max_per_user: usize) -> Self {
        Self { max_clients, max_per_user: max_per_user.min(max_clients), users: Rc::default() }
    }

    pub fn admit(&self, uid: u32, pid: Option<i32>) -> Result<ClientSlot> {
        // The kernel gives 0 for a process of another PID namespace.
        let (pid, mut users) = (pid.filter(|&pid| pid > 0), self.users.borrow_mut());
        let in_all: usize = users.values().map(|user| user.clients).sum();
        let (own, held) = users.get(&uid).map_or((0, 0), |it| (it.clients, it.connections.get(&pid).map_or(0, |n| *n)));
        let added = clients(pid, held + 1) - clients(pid, held);
        // However many the others are, there is room for the operator, who can stop them.
        let is_full = in_all + added > self.max_clients && !is_operator(uid);
        if added > 0 && (is_full || own + added > self.max_per_user) {
            let Self { max_clients, max_per_user, .. } = self;
            let cause =
                format!("the node has too many clients (the limit is {max_per_user} a user, and {max_clients} in all)");
            return Err(Error::failed(cause).remedy("`peerq submit`, and one `peerq wait` for many jobs"));
        }
        let user = users.entry(uid).or_insert_with(|| UserClients {
            clients: 0,
            connections: HashMap::new(),
            large_requests: Semaphore::new(MAX_LARGE_REQUESTS_PER_USER).into(),
        });
        user.clients += added;
        user.connections.insert(pid, held + 1);
        Ok(ClientSlot { large_requests: user.large_requests.clone(), users: self.users.clone(), uid, pid })
    }
}

impl ClientSlot {
    /// A permit from this is needed to read one of the user's large requests.
    pub fn large_requests(&self) -> &Semaphore {
        &self.large_requests
    }
}

impl Drop for ClientSlot {
    fn drop(&mut self) {
        let mut users = self.users.borrow_mut();
        let Some(user) = users.get_mut(&self.uid) else { return };
        let held = user.connections.remove(&self.pid).unwrap_or(1);
        user.clients -= clients(self.pid, held) - clients(self.pid, held - 1);
        user.connections.extend((held > 1).then_some((self.pid, held - 1)));
        if user.connections.is_empty() {
            users.remove(&self.uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_limits_hold_and_an_admitted_process_gets_its_few_connections(
            steps in prop::collection::vec((0..3u32, 0..5i32, any::<Option<prop::sample::Index>>()), 0..300),
        ) {
            let (limits, mut slots) = (ClientLimits::new(12, 8), Vec::<ClientSlot>::new());
            for (user, pid, leaver) in steps {
                let (uid, pid) = (4_000_000 + user, Some(pid).filter(|&pid| pid > 0));
                let held = slots.iter().filter(|it| (it.uid, it.pid) == (uid, pid)).count();
                let slot = limits.admit(uid, pid);
                prop_assert!(slot.is_ok() || pid.is_none() || !(1..CONNECTIONS_PER_CLIENT).contains(&held));
                slots.extend(slot);
                let counts: Vec<usize> = limits.users.borrow().values().map(|user| user.clients).collect();
                prop_assert!(counts.iter().all(|&count| count <= 8) && counts.iter().sum::<usize>() <= 12);
                if let Some(leaver) = leaver.filter(|_| !slots.is_empty()) {
                    slots.swap_remove(leaver.index(slots.len()));
                }
            }
            slots.clear();
            prop_assert!(limits.users.borrow().is_empty());
        }
    }
}
