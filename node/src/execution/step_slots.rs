//! Shares a job's cores and GPUs among its steps, so that many can be started at once and take turns.
//!
//! The job's first node keeps the list, and only in memory: after a restart the steps say again what they hold.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    io,
    rc::Rc,
    time::Duration,
};

use peerq_api::{SlotReply, SlotRequest, StepSlot};
use peerq_gossip::WallTime;
use peerq_model::{ClaimId, Error};
use peerq_net::{read_frame, write_frame};
use peerq_supervisor::protocol::Open;
use tokio::{
    io::AsyncReadExt,
    sync::Notify,
    time::{Instant, sleep_until},
};

use super::{node_gpus::node_gpus, supervisor::Supervisor};
use crate::{
    cluster::rpc::Pipe,
    core::{Core, clock},
};

/// After a restart, steps have this long to come back before their step slots go to others. They try every second at least.
const RETURN_TIME: Duration = Duration::from_secs(2);

pub struct StepSlots {
    core: Core,
    supervisor: Rc<Supervisor>,
    taken: RefCell<BTreeMap<(ClaimId, u64), Vec<StepSlot>>>,
    next_id: Cell<u64>,
    freed: Notify,
    since: (Instant, WallTime),
}

/// Gives its step slots up when it is dropped.
struct Reservation<'a>(&'a StepSlots, (ClaimId, u64));

impl StepSlots {
    pub fn new(core: Core, supervisor: Rc<Supervisor>) -> Self {
        let since = (Instant::now(), clock::wall());
        Self { core, supervisor, taken: RefCell::default(), next_id: Cell::new(0), freed: Notify::new(), since }
    }

    /// Returns once the step has gone.
    pub async fn serve(&self, claim: ClaimId, request: SlotRequest, stream: &mut impl Pipe) -> io::Result<()> {
        let refusal = |cause: &str| SlotReply::Refused(Error::invalid(cause));
        let _reservation = match request {
            SlotRequest::Again(slots) => self.take(claim, slots),
            SlotRequest::New { among, needs, overlaps } => {
                let mut has_told = false;
                let slots = loop {
                    let Some((cpus, gpus, started)) = self.size_of(claim) else {
                        return write_frame(stream, &refusal("the job has ended")).await;
                    };
                    if started < self.since.1 && !overlaps {
                        sleep_until(self.since.0 + RETURN_TIME).await;
                    }
                    let taken = if overlaps { Vec::new() } else { self.taken_of(claim) };
                    if let Some(slots) = choose((cpus, &gpus), &taken, &among, &needs) {
                        break slots;
                    } else if taken.is_empty() {
                        return write_frame(stream, &refusal("the job is too small for it")).await;
                    }
                    let freed = self.freed.notified();
                    if !std::mem::replace(&mut has_told, true) {
                        write_frame(stream, &SlotReply::Waiting).await?;
                    }
                    tokio::select! {
                        () = freed => {}
                        _ = stream.read_u8() => return Ok(()),
                    }
                };
                let reservation = self.take(claim, if overlaps { Vec::new() } else { slots.clone() });
                let mut numbering = self.supervisor.connect(&Open::NumberStep { run: claim.0 }).await?;
                let step = read_frame(&mut numbering, 16).await?;
                write_frame(stream, &SlotReply::Granted { step, slots }).await?;
                reservation
            }
        };
        drop(stream.read_u8().await);
        Ok(())
    }

    /// The cores that an attempt has here, its GPUs on each node, and when it started.
    fn size_of(&self, claim: ClaimId) -> Option<(u32, Vec<u32>, WallTime)> {
        self.core.read(|peer| {
            let attempt = peer.runner().running().find(|attempt| attempt.claim == claim)?;
            Some((attempt.allocation.cpus, node_gpus(peer, attempt), attempt.started))
        })
    }

    fn take(&self, claim: ClaimId, slots: Vec<StepSlot>) -> Reservation<'_> {
        let key = (claim, self.next_id.replace(self.next_id.get() + 1));
        self.taken.borrow_mut().insert(key, slots);
        Reservation(self, key)
    }

    fn taken_of(&self, claim: ClaimId) -> Vec<StepSlot> {
        self.taken.borrow().range((claim, 0)..=(claim, u64::MAX)).flat_map(|(_, slots)| slots).cloned().collect()
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.taken.borrow_mut().remove(&self.1);
        self.0.freed.notify_waiters();
    }
}

/// Meets each need on the next node that has room for it.
fn choose(
    (cpus, gpus): (u32, &[u32]),
    taken: &[StepSlot],
    among: &[u32],
    needs: &[(u32, u32)],
) -> Option<Vec<StepSlot>> {
    let mut nodes = among.iter();
    let slot = |&(wanted_cpus, wanted_gpus): &(u32, u32)| {
        nodes.find_map(|&node| {
            let there = || taken.iter().filter(move |slot| slot.node == node);
            let busy = there().fold(wanted_cpus, |sum, slot| sum.saturating_add(slot.cpus));
            let free = (0..*gpus.get(node as usize)?).filter(|gpu| there().all(|slot| !slot.gpus.contains(gpu)));
            let gpus: Vec<u32> = free.take(wanted_gpus as usize).collect();
            (busy <= cpus && gpus.len() == wanted_gpus as usize).then_some(StepSlot { node, cpus: wanted_cpus, gpus })
        })
    };
    needs.iter().map(slot).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn steps_never_share_a_gpu_or_outnumber_the_cores(
            steps in prop::collection::vec(prop::collection::vec((1..5u32, 0..3u32), 1..4), 1..20),
        ) {
            let mut taken = Vec::new();
            for needs in &steps {
                taken.extend(choose((4, &[2; 3]), &taken, &[0, 1, 2], needs).unwrap_or_default());
            }
            prop_assert!(taken.len() >= steps[0].len());
            for node in 0..3 {
                let there: Vec<_> = taken.iter().filter(|slot| slot.node == node).collect();
                let mut gpus: Vec<u32> = there.iter().flat_map(|slot| slot.gpus.clone()).collect();
                gpus.sort_unstable();
                prop_assert!([&[][..], &[0], &[0, 1]].contains(&&gpus[..]), "{gpus:?}");
                prop_assert!(there.iter().map(|slot| slot.cpus).sum::<u32>() <= 4);
            }
        }
    }
}
