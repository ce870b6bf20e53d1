//! Warns the jobs whose GPUs sit idle, and later ends them, where an admin has asked for that.

use std::{
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use peerq_model::{
    ClaimId, IdlePolicy,
    text::{counted, duration_text},
};
use peerq_placement::{Attempt, Peer};
use peerq_sizing::IDLE_PERCENT;
use peerq_supervisor::protocol::Command;
use tokio::time::sleep;

use super::{
    devices::Devices,
    supervisor::{Supervisor, stop_for_policy},
};
use crate::core::Core;

/// Under the second at which GPUs are read, so that no reading is missed.
const INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Watch {
    /// For each of the job's GPUs.
    idle_since: Vec<Option<Instant>>,
    /// When it was told that some are idle, and when that it will be ended.
    warned: Option<Instant>,
    given_notice: Option<Instant>,
}

#[derive(Debug, PartialEq)]
enum Action {
    Warn(String),
    End(String),
}

pub async fn enforce(core: Core, supervisor: Rc<Supervisor>, devices: Rc<Devices>) {
    let (mut watches, mut last_policy) = (BTreeMap::<ClaimId, Watch>::new(), None);
    loop {
        sleep(INTERVAL).await;
        let policy = core.read(|peer| peer.gossip().state().settings.idle_policy());
        // A changed policy starts afresh, so that no job is ended sooner than it was told.
        let mut earlier = if std::mem::replace(&mut last_policy, policy) == policy { watches } else { BTreeMap::new() };
        watches = BTreeMap::new();
        let Some(policy) = policy else { continue };
        core.read(|peer| {
            // The first node judges a multi-node job, since only it has an output to warn in.
            let judged = peer
                .runner()
                .running()
                .filter(|it| (it.pause.is_none() || it.is_parked()) && !it.is_frozen && !it.is_placeholder());
            supervisor.send(judged.filter_map(|attempt| {
                let (claim, own) = (attempt.claim, devices.latest_of(attempt).into_iter().map(|gpu| gpu.peak_percent));
                let watch = watches.entry(claim).or_insert(earlier.remove(&claim).unwrap_or_default());
                Some(match watch.observe(own.chain(elsewhere(peer, attempt)), policy, Instant::now())? {
                    Action::Warn(text) => Command::Note { run: claim.0, text: format!("peerq: warning: {text}") },
                    Action::End(reason) => stop_for_policy(claim, reason),
                })
            }));
        });
    }
}

/// The gossiped use of the GPUs on a job's other nodes.
fn elsewhere(peer: &Peer, attempt: &Attempt) -> Vec<Option<u8>> {
    let (shared, each) = (peer.gossip().state(), attempt.allocation.gpus.len());
    let on_node = |other| {
        let tenants =
            shared.load(other).filter(|_| peer.gossip().is_up(other)).into_iter().flat_map(|load| &load.tenants);
        let gpus = tenants.filter(|it| (it.job, it.task) == (Some(attempt.job), attempt.task)).flat_map(|it| &it.gpus);
        let known = gpus.map(move |gpu| shared.readings(other).iter().find(|it| it.gpu == *gpu)?.use_percent);
        known.chain(std::iter::repeat(None)).take(each)
    };
    attempt.peers.iter().skip(1).flat_map(|(other, _)| on_node(*other)).collect()
}

impl Watch {
    /// A GPU whose use is not known counts as busy.
    fn observe(
        &mut self,
        percents: impl Iterator<Item = Option<u8>>,
        policy: IdlePolicy,
        now: Instant,
    ) -> Option<Action> {
        let since = |(place, percent): (usize, Option<u8>)| {
            let earlier = self.idle_since.get(place).copied().flatten();
            (percent? < IDLE_PERCENT).then(|| earlier.unwrap_or(now))
        };
        self.idle_since = percents.enumerate().map(since).collect();
        let held = self.idle_since.len();
        let idle = self.idle_since.iter().flatten().filter(|&&since| now - since >= policy.warn_after).count();
        let text = |span: Duration| duration_text(span.as_secs());
        let finding =
            || format!("{idle} of the job's {} did nothing for {}", counted(held, "GPU"), text(policy.warn_after));
        self.warned.take_if(|_| idle == 0);
        let Some(end_after) = policy.end_after.filter(|_| idle == held && held > 0) else {
            self.given_notice = None;
            return (idle > 0 && self.warned.replace(now).is_none()).then(|| Action::Warn(finding()));
        };
        let notice = end_after.saturating_sub(policy.warn_after);
        match self.given_notice {
            None => {
                (self.warned, self.given_notice) = (Some(now), Some(now));
                Some(Action::Warn(format!("{}; it is ended in {} unless it uses one", finding(), text(notice))))
            }
            Some(told) if now - told < notice => None,
            _ => Some(Action::End(format!(
                "its GPUs sat idle for {}; ask for none until it needs them",
                text(end_after)
            ))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One letter for each second: `W` for a warning, `E` for the end.
    fn check(seconds: &[[Option<u8>; 2]], ends: bool, expected: &str) {
        let policy = IdlePolicy { warn_after: Duration::from_secs(2), end_after: ends.then(|| Duration::from_secs(4)) };
        let (mut watch, start) = (Watch::default(), Instant::now());
        let steps = (0..).zip(seconds).map(|(second, gpus)| {
            match watch.observe(gpus.iter().copied(), policy, start + Duration::from_secs(second)) {
                None => '.',
                Some(Action::Warn(_)) => 'W',
                Some(Action::End(_)) => 'E',
            }
        });
        assert_eq!(steps.collect::<String>(), expected);
    }

    #[test]
    fn only_a_job_that_was_warned_and_still_uses_no_gpu_is_ended() {
        let (idle, half, unknown) = ([Some(0), Some(4)], [Some(0), Some(60)], [Some(0), None]);
        check(&[idle; 5], true, "..W.E");
        check(&[idle; 6], false, "..W...");
        check(&[half; 6], true, "..W...");
        check(&[unknown; 6], true, "..W...");
        check(&[idle, idle, idle, half, idle, idle, idle, idle, idle], true, "..W...W.E");
    }
}
