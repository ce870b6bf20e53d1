//! Putting a question to a node that has every record, and answering one. Both sides know exactly what an answer lacks.

use std::{collections::BTreeSet, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use peerq_api::history::{Cursor, Incomplete};
use peerq_gossip::{NodeId, WallTime};
use peerq_model::{
    Error, ErrorKind, Positions, Record, Result,
    text::{duration_text, listed},
};
use peerq_placement::{ArchiveEvent, COPIES, Input, Peer};
use tokio::time::{Instant, sleep};

use super::{History, copying::MAX_RANGES, hours::Totals};
use crate::cluster::{
    calls::history::{Answer, CountEntries, Gap, List, ListRecords, Needs, SumUsage},
    rpc::Call,
};
use crate::core::clock;

/// A holder has this long to answer before the next is asked too.
const HEAD_START: Duration = Duration::from_millis(700);
/// A holder waits for the records that it lacks until none has come for this long, and never past the second.
const QUIET_LIMIT: Duration = Duration::from_secs(3);
const WAIT_LIMIT: Duration = Duration::from_secs(8);
/// The pages of one list, and the next command, do not wait again for records that were out of reach.
const UNFOUND_LIFETIME: Duration = Duration::from_secs(10);

impl Needs {
    /// The streams that are still growing come first. The rest are old enough for every holder to know of them.
    pub fn of(positions: &Positions) -> Self {
        let mut ranges = Vec::from_iter(positions.ranges());
        ranges.sort_by_key(|range| range.end.number == 0);
        Self { has_more: ranges.len() > MAX_RANGES, positions: ranges.into_iter().take(MAX_RANGES).collect() }
    }
}

impl History {
    /// The first whole answer, or else the best. Records from before `since` are not missed.
    pub(super) async fn ask<T, C: Call<Reply = Answer<T>> + Clone>(
        &self,
        call: C,
        since: WallTime,
    ) -> Result<(T, Option<Incomplete>)> {
        let [mut waiting, mut others] = self.core.read(|peer| sources(peer, self.core.id())).map(Vec::into_iter);
        let (mut asked, mut best, mut failures) = (FuturesUnordered::new(), None::<Answer<T>>, Vec::new());
        let ask = async |node| (node, self.rpc.call_unless_down(node, call.clone()).await);
        loop {
            asked.extend(waiting.next().map(&ask));
            let answer = tokio::select! {
                answer = asked.next() => answer,
                () = sleep(HEAD_START), if waiting.len() > 0 => continue,
            };
            match answer {
                Some((_, Ok(Answer { found, gap }))) if gap.is_none_or(|it| it <= Gap::Lost(since)) => {
                    return Ok((found, None));
                }
                Some((_, Ok(answer))) => {
                    best = best.filter(|best| best.gap <= answer.gap).or(Some(answer));
                }
                Some((node, Err(error))) => failures.push((node, error)),
                None if best.is_none() && others.len() > 0 => waiting = std::mem::take(&mut others),
                None => break,
            }
        }
        match best {
            Some(Answer { found, gap: Some(Gap::Lost(before)) }) => {
                let age = duration_text(clock::wall().since(before).as_secs());
                let cause = format!("some records from over {age} ago were lost with all their copies");
                let reason = Error::new(ErrorKind::UnknownJob, cause)
                    .remedy(format!("`--since {age}` for a list that is whole; only a backup still has the rest"));
                Ok((found, Some(Incomplete { reason, nodes: Vec::new() })))
            }
            Some(Answer { found, .. }) => Ok((found, Some(self.out_of_reach(&failures)))),
            None => Err(match failures.pop() {
                Some((node, error)) => Error::unavailable(&error.cause)
                    .within(format_args!("cannot read the records on {}", self.core.name_of(node)))
                    .remedy("`peerq status`"),
                None => self.out_of_reach(&failures).reason,
            }),
        }
    }

    pub(super) async fn answer_list(&self, call: &ListRecords) -> Result<Answer<(Vec<Record>, Option<Cursor>)>> {
        let read = async || {
            let listing = call.listing.clone();
            self.archive.read(move |reader| reader.list(&listing)).await
        };
        // A job has one record, so whatever else is missing cannot change this answer.
        if let (List::Jobs, ids @ [_, ..]) = (call.listing.list, &call.listing.filter.jobs[..]) {
            let found = read().await?;
            let number = |it: &Record| if let Record::Job(job) = it { Some(job.summary.info.number) } else { None };
            let numbers: BTreeSet<_> = found.0.iter().filter_map(number).collect();
            if ids.iter().all(|(number, _)| numbers.contains(number)) {
                return Ok(Answer { found, gap: None });
            }
        }
        self.when_covered(&call.needs, read).await
    }

    pub(super) async fn answer_usage(&self, call: &SumUsage) -> Result<Answer<Totals>> {
        let read = async || {
            let filter = call.filter.clone();
            self.archive.read(move |reader| reader.usage(&filter)).await
        };
        self.when_covered(&call.needs, read).await
    }

    pub(super) async fn answer_count(&self, call: &CountEntries) -> Result<Answer<usize>> {
        let (since, until) = (call.since, call.until);
        let read = async || self.archive.read(move |reader| reader.count_entries(since, until)).await;
        self.when_covered(&call.needs, read).await
    }

    /// It reads again if a record that was here has gone meanwhile, as a damaged one does.
    async fn when_covered<T>(&self, needs: &Needs, read: impl AsyncFn() -> Result<T>) -> Result<Answer<T>> {
        let (mut needed, deadline) = (needs.positions.clone(), Instant::now() + WAIT_LIMIT);
        if needs.has_more {
            needed.add(&self.core.read(Peer::expected_job_records));
        }
        let uncovered = || needed.without(&self.archive.coverage());
        loop {
            self.fetch_for_reader(&uncovered, deadline).await;
            let (mut missing, found) = (uncovered(), read().await?);
            let gone = uncovered().without(&missing);
            if !gone.is_empty() && Instant::now() < deadline {
                continue;
            }
            missing.add(&gone);
            let lost_before =
                self.core.read(|peer| peer.archive().is_lost(&missing).then(|| peer.archive().lost_before()));
            let gap = (!missing.is_empty()).then(|| lost_before.flatten().map_or(Gap::OutOfReach, Gap::Lost));
            return Ok(Answer { found, gap });
        }
    }

    async fn fetch_for_reader(&self, uncovered: &impl Fn() -> Positions, deadline: Instant) {
        let lacking = || Some(uncovered()).filter(|it| !self.core.read(|peer| peer.archive().is_lost(it)));
        while let Some(missing) = lacking().filter(|it| !it.is_empty()) {
            self.core.send(Input::Archive(ArchiveEvent::Needed(missing.clone())));
            let (unfound, until) = self.unfound.borrow().clone();
            if Instant::now() < until && missing.without(&unfound).is_empty() {
                return;
            }
            let limit = QUIET_LIMIT.min(deadline.saturating_duration_since(Instant::now()));
            if !self.core.wait_until(limit, || uncovered() != missing).await || Instant::now() >= deadline {
                return drop(self.unfound.replace((uncovered(), Instant::now() + UNFOUND_LIFETIME)));
            }
        }
    }

    fn out_of_reach(&self, failures: &[(NodeId, Error)]) -> Incomplete {
        let nodes = self.core.read(|peer| {
            let gossip = peer.gossip();
            let down = gossip.members().current().map(|member| member.id()).filter(|&node| !gossip.is_up(node));
            let silent = BTreeSet::from_iter(down.chain(failures.iter().map(|(node, _)| *node)));
            let has_holder = silent.iter().any(|&node| peer.gossip().state().has_all_records(node));
            let likely = silent.into_iter().filter(|&node| !has_holder || peer.gossip().state().has_all_records(node));
            Vec::from_iter(BTreeSet::from_iter(likely.map(|node| gossip.members().name(node))))
        });
        let reason = if nodes.is_empty() {
            Error::unavailable("some records have yet to reach the nodes that store them")
                .remedy("again in a moment; if this lasts, `peerq status`")
        } else {
            Error::unavailable(format!("some records may be only on {}, which did not answer", listed(&nodes)))
                .remedy("again once `peerq status` shows every node up")
        };
        Incomplete { reason, nodes }
    }
}

/// Those to ask first, and those to ask if none of these answers. A node that lacks most records would begin to fetch
/// them all, so it is among the second.
fn sources(peer: &Peer, me: NodeId) -> [Vec<NodeId>; 2] {
    let (mut complete, mut others): (Vec<_>, Vec<_>) =
        peer.record_sources().into_iter().partition(|&node| peer.gossip().state().has_all_records(node));
    complete.truncate(COPIES);
    complete.sort_by_key(|&node| node != me);
    others.truncate(COPIES);
    others.extend((!complete.contains(&me) && !others.contains(&me)).then_some(me));
    [complete, others]
}
