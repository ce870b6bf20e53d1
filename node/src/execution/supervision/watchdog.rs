//! Notices a supervisor that has stalled, and does its most urgent work until it answers again.

use std::{pin::pin, rc::Rc, time::Duration};

use peerq_supervisor::protocol::Open;
use tokio::{
    io::AsyncReadExt,
    time::{sleep, timeout},
};

use super::events::SupervisorEvents;
use crate::execution::supervisor::Supervisor;

const PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// Ticks are counted, not seconds, so a daemon that was itself stalled does not blame the supervisor.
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

pub async fn watch_for_stalls(supervisor: Rc<Supervisor>, events: Rc<SupervisorEvents>) {
    loop {
        let (mut answer, mut silence) = (pin!(probe(&supervisor)), Silence::default());
        while timeout(TICK, &mut answer).await.is_err() {
            if supervisor.set_heard(false) {
                silence = Silence::default();
                events.set_stalled(false);
            } else if let Some(pid) = peerq_supervisor::pid(supervisor.dir()) {
                events.on_silence(pid, silence.tick(peerq_supervisor::activity(pid)));
            }
        }
        events.set_stalled(false);
        sleep(PROBE_INTERVAL).await;
    }
}

/// Returns once the supervisor has answered, or there is none. It has a connection of its own, so that it never waits
/// behind a burst of launches.
async fn probe(supervisor: &Supervisor) {
    loop {
        match supervisor.connect(&Open::Ping).await {
            Ok(mut stream) => return drop(stream.read_u8().await),
            Err(_) if peerq_supervisor::pid(supervisor.dir()).is_none() => return,
            Err(_) => sleep(TICK).await,
        }
    }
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
