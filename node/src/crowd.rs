//! Counts the clients of the local socket, so that no user can take all of a node's connections or memory.
//!
//! A client is a process. One such as `peerq run` holds a few connections and opens more as it goes, and once it is
//! admitted it must not lose its job's output to those that come later.

use std::{cell::RefCell, collections::HashMap, rc::Rc};

use peerq_net::within_open_files;
use tokio::sync::Semaphore;

use crate::serve::is_operator;

const MAX_CLIENTS: usize = 4096;
const MAX_CLIENTS_PER_USER: usize = 1024;
const MAX_CLIENTS_OF_GUEST: usize = 128;
/// `srun` on one node needs this many. Each connection of a process that has more counts as a client.
const CONNECTIONS_PER_CLIENT: usize = 6;
const MAX_LARGE_REQUESTS_PER_USER: usize = 4;

pub struct Crowd {
    max_clients: usize,
    max_per_user: usize,
    users: Rc<RefCell<HashMap<u32, User>>>,
}

struct User {
    clients: usize,
    /// By process. Connections whose process is unknown are under `None`, and each of them is a client.
    connections: HashMap<Option<i32>, usize>,
    large_requests: Rc<Semaphore>,
}

/// One connection's place, which it holds until this is dropped.
pub struct Place {
    pub large_requests: Rc<Semaphore>,
    users: Rc<RefCell<HashMap<u32, User>>>,
    uid: u32,
    pid: Option<i32>,
}

fn clients(pid: Option<i32>, connections: usize) -> usize {
    if pid.is_some() && connections <= CONNECTIONS_PER_CLIENT { connections.min(1) } else { connections }
}

impl Crowd {
    pub fn of_member() -> Self {
        Self::new(within_open_files(MAX_CLIENTS), MAX_CLIENTS_PER_USER)
    }

    pub fn of_guest() -> Self {
        Self::new(MAX_CLIENTS_OF_GUEST, MAX_CLIENTS_OF_GUEST)
    }

    fn new(max_clients: usize, max_per_user: usize) -> Self {
        Self { max_clients, max_per_user: max_per_user.min(max_clients), users: Rc::default() }
    }

    pub fn enter(&self, uid: u32, pid: Option<i32>) -> Result<Place, String> {
        // The kernel gives 0 for a process of another PID namespace.
        let (pid, mut users) = (pid.filter(|&pid| pid > 0), self.users.borrow_mut());
        let in_all: usize = users.values().map(|user| user.clients).sum();
        let (own, held) = users.get(&uid).map_or((0, 0), |it| (it.clients, it.connections.get(&pid).map_or(0, |n| *n)));
        let added = clients(pid, held + 1) - clients(pid, held);
        // However many the others are, there is room for whoever can put a stop to it.
        let is_full = in_all + added > self.max_clients && !is_operator(uid);
        if added > 0 && (is_full || own + added > self.max_per_user) {
            let Self { max_clients, max_per_user, .. } = self;
            return Err(format!(
                "the node has too many clients (the limit is {max_per_user} a user, and {max_clients} in all)\n\
                 try: `peerq submit`, and one `peerq wait` for many jobs"
            ));
        }
        let user = users.entry(uid).or_insert_with(|| User {
            clients: 0,
            connections: HashMap::new(),
            large_requests: Semaphore::new(MAX_LARGE_REQUESTS_PER_USER).into(),
        });
        user.clients += added;
        user.connections.insert(pid, held + 1);
        Ok(Place { large_requests: user.large_requests.clone(), users: self.users.clone(), uid, pid })
    }
}

impl Drop for Place {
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
            let (crowd, mut places) = (Crowd::new(12, 8), Vec::<Place>::new());
            for (user, pid, leaver) in steps {
                let (uid, pid) = (4_000_000 + user, Some(pid).filter(|&pid| pid > 0));
                let held = places.iter().filter(|it| (it.uid, it.pid) == (uid, pid)).count();
                let place = crowd.enter(uid, pid);
                prop_assert!(place.is_ok() || pid.is_none() || !(1..CONNECTIONS_PER_CLIENT).contains(&held));
                places.extend(place);
                let counts: Vec<usize> = crowd.users.borrow().values().map(|user| user.clients).collect();
                prop_assert!(counts.iter().all(|&count| count <= 8) && counts.iter().sum::<usize>() <= 12);
                if let Some(leaver) = leaver.filter(|_| !places.is_empty()) {
                    places.swap_remove(leaver.index(places.len()));
                }
            }
            places.clear();
            prop_assert!(crowd.users.borrow().is_empty());
        }
    }
}
