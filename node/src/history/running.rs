//! What still runs has no record, so `usage` and reports ask its nodes.

use std::collections::BTreeSet;

use futures::{StreamExt, stream};
use peerq_api::history::{Entry, Filter, UsageTotals};
use peerq_gossip::NodeId;
use peerq_model::{JobKey, JobLabel, Result, Tenant};
use peerq_placement::{Attempt, Peer, Shared, estimate_tenant};

use super::{History, entries, hours};
use crate::{
    cluster::calls::history::{ListAttempts, Needs, SumUsage},
    core::clock,
};

const NODES_AT_ONCE: usize = 32;

impl History {
    /// The records are read first, so an attempt that ends meanwhile is left out for this once, and never counted twice.
    pub async fn usage(&self, filter: &Filter) -> Result<UsageTotals> {
        filter.check()?;
        let kept_since = self.kept_since();
        let (since, needs) = (filter.since.max(kept_since), Needs::of(&self.core.read(Peer::expected_job_records)));
        let call = SumUsage { filter: Filter { since, ..filter.clone() }, needs };
        let (mut totals, incomplete) = self.ask(call, since).await?;
        let mut count = |entry: &Entry| {
            if filter.admits_payer(&entry.user, entry.account.as_deref()) {
                hours::add(&mut totals, hours::of(entry, &(since..filter.until)));
            }
        };
        let mut runners = self.core.read(busy_nodes);
        runners.insert(self.core.id());
        let silent = self.ask_runners(runners, None, |entry, is_running| {
            // One that is frozen or has ended may have its record already, unless the ledger still counts on it.
            let is_listed = |claim| {
                self.core.job(entry.job).is_some_and(|it| it.live.iter().any(|it| (it.runner, it.claim) == claim))
            };
            if is_running || (entry.cause.is_none() && entry.ran_as.is_some_and(is_listed)) {
                count(&entry);
            }
        });
        let mut estimated = Vec::new();
        for runner in silent.await {
            let entries = self.core.read(|peer| estimates(peer.gossip().state(), runner));
            entries.iter().for_each(&mut count);
            estimated.extend((!entries.is_empty()).then(|| self.core.name_of(runner)));
        }
        estimated.sort();
        let totals = totals.into_iter().map(|(key, micros)| (key, micros.into())).collect();
        Ok(UsageTotals { totals, incomplete, estimated, kept_since })
    }

    /// Visits the attempts that these nodes have, each with whether it is running. Returns the nodes that did not answer.
    pub(super) async fn ask_runners(
        &self,
        runners: BTreeSet<NodeId>,
        job: Option<JobKey>,
        mut visit: impl FnMut(Entry, bool),
    ) -> Vec<NodeId> {
        let ask = async |runner| (runner, self.rpc.call_unless_down(runner, ListAttempts { job }).await);
        let (mut answers, mut silent) = (stream::iter(runners).map(ask).buffer_unordered(NODES_AT_ONCE), Vec::new());
        while let Some((runner, answer)) = answers.next().await {
            silent.extend(answer.is_err().then_some(runner));
            answer.into_iter().flatten().for_each(|(entry, is_running)| visit(entry, is_running));
        }
        silent
    }

    pub fn own_attempts(&self, job: Option<JobKey>) -> Vec<(Entry, bool)> {
        let (me, now) = (self.core.id(), clock::wall());
        let is_wanted = |it: &&Attempt| {
            let has_run = it.is_launched() && it.outcome.as_ref().is_none_or(|outcome| !outcome.cause.nothing_ran());
            has_run && job.is_none_or(|job| it.job == job)
        };
        self.core.read(|peer| {
            let entry = |it: &Attempt| {
                let (label, details) = (JobLabel::of(&it.info), it.details(peer.gossip().state().machine(me), now));
                let entry = entries::new(it.job, label, Some((me, it.claim)), it.outcome.as_ref(), details);
                (entry, it.outcome.is_none() && !it.is_frozen)
            };
            peer.runner().attempts().filter(is_wanted).map(entry).collect()
        })
    }
}

fn busy_nodes(peer: &Peer) -> BTreeSet<NodeId> {
    let (shared, members) = (peer.gossip().state(), peer.gossip().members());
    let is_busy = |node: &NodeId| shared.load(*node).is_some_and(|load| !load.tenants.is_empty());
    let listed = shared.queue.running().flat_map(|job| job.live.iter().map(|live| live.runner));
    let busy = members.current().map(|member| member.id()).filter(is_busy).chain(listed);
    busy.filter(|&node| members.is_current(node)).collect()
}

/// What a silent node was last known to run, without what has been recorded as lost since.
fn estimates(shared: &Shared, runner: NodeId) -> Vec<Entry> {
    let estimate = |tenant: &Tenant| {
        let job = shared.queue.get(tenant.job?).filter(|_| tenant.is_charged())?;
        let may_be_unlisted = job.running as usize > job.live.len() && !job.info.freezes();
        let live = job.live.iter().find(|live| live.runner == runner);
        (live.is_some() || may_be_unlisted).then(|| {
            let (details, ran_as) =
                (estimate_tenant(shared, runner, tenant, clock::wall()), (runner, peerq_model::ClaimId(0)));
            let entry = entries::new(job.key, JobLabel::of(&job.info), Some(ran_as), None, details);
            let entry = Entry { is_placeholder: job.class().is_gang() && job.nodes.first() != Some(&runner), ..entry };
            std::iter::repeat_n(entry, tenant.count.clamp(1, job.running.max(1)) as usize)
        })
    };
    shared.load(runner).iter().flat_map(|load| &load.tenants).filter_map(estimate).flatten().collect()
}
