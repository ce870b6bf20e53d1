//! The service itself, and the routing of other nodes' calls to it.

use std::{
    cell::{Cell, RefCell},
    io,
    path::Path,
    rc::Rc,
    time::Duration,
};

use peerq_gossip::{NodeId, Now, WallTime};
use peerq_model::Positions;
use tokio::{sync::Semaphore, time::Instant};

use super::{Recorder, archive::Archive};
use crate::{
    cluster::{
        calls::history::HistoryCall,
        rpc::{Pipe, Rpc, reply},
    },
    core::{Core, clock},
    payloads::Payloads,
};

/// Batches that are being fetched and stored at once. Each takes a few MiB.
const TRANSFERS: usize = 4;

pub struct History {
    pub(super) core: Core,
    pub(super) rpc: Rc<Rpc>,
    pub(super) archive: Archive,
    pub(super) recorder: Rc<Recorder>,
    pub(super) payloads: Rc<Payloads>,
    pub(super) transfers: Semaphore,
    /// What a reader last waited for in vain, and until when the next need not wait for it again.
    pub(super) unfound: RefCell<(Positions, Instant)>,
    /// The median of several nodes' clocks, with this node's monotonic reading at that moment.
    pub(super) agreed_time: Cell<Option<Now>>,
}

impl History {
    pub fn start(
        core: Core,
        rpc: Rc<Rpc>,
        dir: &Path,
        recorder: Rc<Recorder>,
        payloads: Rc<Payloads>,
    ) -> anyhow::Result<Rc<Self>> {
        let (archive, transfers) = (Archive::open(core.clone(), dir)?, Semaphore::new(TRANSFERS));
        let unfound = (Positions::default(), Instant::now()).into();
        Ok(Rc::new(Self { core, rpc, archive, recorder, payloads, transfers, unfound, agreed_time: Cell::default() }))
    }

    pub async fn answer(&self, from: NodeId, call: &HistoryCall, stream: &mut impl Pipe) -> io::Result<()> {
        match call {
            HistoryCall::OfferRecords(call) => reply(stream, call, self.take_offer(from, &call.positions).await).await,
            HistoryCall::ReadRecords(call) => reply(stream, call, self.batch(&call.wanted).await).await,
            HistoryCall::ReadCommands(call) => reply(stream, call, self.commands(&call.wanted).await).await,
            HistoryCall::ListRecords(call) => reply(stream, call, self.answer_list(call).await).await,
            HistoryCall::SumUsage(call) => reply(stream, call, self.answer_usage(call).await).await,
            HistoryCall::CountEntries(call) => reply(stream, call, self.answer_count(call).await).await,
            HistoryCall::ListAttempts(call) => reply(stream, call, Ok(self.own_attempts(call.job))).await,
            HistoryCall::ReadClock(call) => reply(stream, call, Ok(clock::own().wall)).await,
            HistoryCall::GetTrace(call) => reply(stream, call, Ok(self.recorder.trace(call.claim))).await,
        }
    }

    /// Why this node stores no records.
    pub fn failure(&self) -> Option<String> {
        self.archive.failure()
    }

    /// Nothing that ended before this is kept.
    pub fn kept_since(&self) -> WallTime {
        let now = self.now();
        self.core.read(|peer| {
            let settings = &peer.gossip().state().settings;
            time_before(now, settings.retention()).max(settings.expired_before().min(now))
        })
    }

    /// The same, but only once it is safe to delete by. A node that was off may have a wrong clock, or may not have
    /// heard yet that records are now kept for longer.
    pub async fn confirmed_kept_since(&self) -> Option<WallTime> {
        (self.core.read(|peer| peer.gossip().is_current()) && self.check_clock().await).then(|| self.kept_since())
    }
}

pub(super) fn time_before(time: WallTime, age: Duration) -> WallTime {
    WallTime(time.0.saturating_sub(age.as_millis().try_into().unwrap_or(u64::MAX)))
}
