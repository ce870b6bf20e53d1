//! A semaphore for each key, which exists only while somebody holds it or waits for it.

use std::{cell::RefCell, collections::HashMap, hash::Hash, rc::Rc, sync::Arc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

type Semaphores<K> = Rc<RefCell<HashMap<K, (Arc<Semaphore>, usize)>>>;

pub struct Turns<K> {
    at_once: usize,
    /// Each with the number of its [`Turn`]s.
    semaphores: Semaphores<K>,
}

pub struct Turn<K: Hash + Eq> {
    key: K,
    semaphores: Semaphores<K>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl<K: Hash + Eq + Copy> Turns<K> {
    pub fn new(at_once: usize) -> Self {
        Self { at_once, semaphores: Rc::default() }
    }

    pub async fn take(&self, key: K) -> Turn<K> {
        let semaphore = {
            let mut semaphores = self.semaphores.borrow_mut();
            let (semaphore, turns) = semaphores.entry(key).or_insert_with(|| (Semaphore::new(self.at_once).into(), 0));
            *turns += 1;
            semaphore.clone()
        };
        // Made before the wait, so that a waiter who gives up is counted out too.
        let mut turn = Turn { key, semaphores: self.semaphores.clone(), _permit: None };
        turn._permit = semaphore.acquire_owned().await.ok();
        turn
    }

    /// How many hold a turn or wait for one.
    pub fn count(&self, key: K) -> usize {
        self.semaphores.borrow().get(&key).map_or(0, |(_, turns)| *turns)
    }
}

impl<K: Hash + Eq> Drop for Turn<K> {
    fn drop(&mut self) {
        let mut semaphores = self.semaphores.borrow_mut();
        let Some((_, turns)) = semaphores.get_mut(&self.key) else { return };
        *turns -= 1;
        if *turns == 0 {
            semaphores.remove(&self.key);
        }
    }
}
