//! Notices a supervisor that has stalled, and does its most urgent work until it answers again.

use std::{pin::pin, rc::Rc, time::Duration};

use peerq_placement::{Attempt, Input, model::ClaimId};
use peerq_supervisor::{
    Launched,
    protocol::{Event, Open},
};
use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

use super::{on_event, open};
use crate::node::Node;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Ticks are counted, not seconds, so a daemon that was itself stalled accuses nobody.
const TICK: Duration = Duration::from_millis(250);
/// 5 s without an answer, for a supervisor that neither uses a core nor waits for one. Any shorter, and a slow disk
/// would move jobs; any longer, and time limits would be overrun by more.
const MAX_IDLE_TICKS: u32 = 20;
/// 60 s for one that is busy all that time, since it may be in an endless loop.
const MAX_BUSY_TICKS: u32 = 240;

/// How long a probe has gone unanswered, with no other word from the supervisor.
#[derive(Default)]
struct Silence {
    ticks: u32,
    idle_ticks: u32,
    cpu_time: u64,
}

impl Silence {
    /// Counts a tick, and returns whether the supervisor has stalled.
    fn tick(&mut self, (is_runnable, cpu_time): (bool, u64)) -> bool {
        let is_busy = std::mem::replace(&mut self.cpu_time, cpu_time) != cpu_time || is_runnable;
        self.ticks = self.ticks.saturating_add(1);
        self.idle_ticks = if is_busy { 0 } else { self.idle_ticks.saturating_add(1) };
        self.idle_ticks >= MAX_IDLE_TICKS || self.ticks >= MAX_BUSY_TICKS
    }
}

pub async fn watch(node: Rc<Node>) {
    loop {
        let (mut answer, mut silence) = (pin!(probe(&node)), Silence::default());
        while timeout(TICK, &mut answer).await.is_err() {
            if std::mem::take(&mut node.supervisor.borrow_mut().has_spoken) {
                silence = Silence::default();
                set_stalled(&node, false);
            } else if let Some(pid) = peerq_supervisor::pid(&node.home.supervisor_dir) {
                on_silence(&node, pid, silence.tick(peerq_supervisor::activity(pid)));
            }
        }
        set_stalled(&node, false);
        sleep(PROBE_INTERVAL).await;
    }
}

/// Returns once the supervisor has answered, or there is none. It has a connection of its own, so that it never waits
/// behind a burst of launches.
async fn probe(node: &Node) {
    loop {
        match open(node, &Open::Ping).await {
            Ok(mut stream) => return drop(stream.read_u8().await),
            Err(_) if peerq_supervisor::pid(&node.home.supervisor_dir).is_none() => return,
            Err(_) => sleep(TICK).await,
        }
    }
}

fn on_silence(node: &Node, pid: u32, has_stalled: bool) {
    if has_stalled {
        set_stalled(node, true);
    }
    let events = {
        let (peer, supervisor) = (node.peer.borrow(), &mut *node.supervisor.borrow_mut());
        if supervisor.connection.is_some() {
            return;
        }
        if let Err(error) = supervisor.fallback.open(pid).and_then(|()| supervisor.fallback.enforce_leases()) {
            tracing::debug!("cannot enforce leases without the supervisor: {error}");
        }
        if !supervisor.is_stalled {
            return;
        }
        supervisor.pid = Some(pid);
        let runs: Vec<Launched> = peer.runner().running().filter(|it| it.is_launched()).map(launched).collect();
        let mut events = supervisor.fallback.supervise(peer.runner().next_claim().0, &runs);
        events
            .retain(|it| !matches!(it, Event::Started { run, .. } if supervisor.handles.contains_key(&ClaimId(*run))));
        events
    };
    events.into_iter().for_each(|event| on_event(node, event));
}

fn launched(attempt: &Attempt) -> Launched {
    let request = &attempt.info.request;
    Launched {
        run: attempt.claim.0,
        time_limit: request.class.time_limit,
        warning: request.warning,
        is_placeholder: attempt.is_placeholder(),
    }
}

pub(super) fn set_stalled(node: &Node, is_stalled: bool) {
    let mut supervisor = node.supervisor.borrow_mut();
    if std::mem::replace(&mut supervisor.is_stalled, is_stalled) == is_stalled {
        return;
    }
    if is_stalled {
        tracing::error!("the supervisor does not answer; taking no jobs until it does");
        // Orders no longer pile up, and the greeting on the next connection shows what became of each run.
        supervisor.connection = None;
    } else {
        tracing::info!("the supervisor is no longer stalled");
    }
    node.give(Input::Stalled(is_stalled));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ticks_until_stalled(activity: impl Fn(u64) -> (bool, u64)) -> u32 {
        let mut silence = Silence::default();
        (1..).find(|&tick| silence.tick(activity(tick.into()))).unwrap()
    }

    #[test]
    fn a_busy_or_starved_supervisor_gets_far_longer_than_one_that_does_nothing() {
        assert_eq!(ticks_until_stalled(|_| (false, 0)), MAX_IDLE_TICKS);
        assert_eq!(ticks_until_stalled(|_| (true, 0)), MAX_BUSY_TICKS);
        assert_eq!(ticks_until_stalled(|tick| (false, tick / 10)), MAX_BUSY_TICKS);
    }
}
