//! Finds and lists the records of jobs, of attempts and of audited actions, for this node's clients.

use std::{sync::Arc, time::Duration};

use peerq_api::history::{Cursor, Filter, HistoryPage, Incomplete, Order, PAGE_ENTRIES, Page};
use peerq_gossip::{NodeId, WallTime};
use peerq_model::{
    AttemptRecord, AuditRecord, Error, JobNumber, JobRecord, Position, Positions, Record, Result, Summary, User,
    text::listed,
};
use peerq_placement::Peer;

use super::{History, entries, migrated::UNKNOWN_UID, service::time_before};
use crate::{
    cluster::calls::history::{CountEntries, List, ListRecords, Listing, Needs},
    system::users,
};

impl History {
    /// It is an error if the records cannot rule the job out.
    pub async fn job(&self, number: JobNumber) -> Result<Option<JobRecord>> {
        let Page { mut entries, incomplete, .. } = self.find_jobs(&[number]).await?;
        if entries.len() <= 1 {
            return incomplete.filter(|_| entries.is_empty()).map_or_else(|| Ok(entries.pop()), |it| Err(it.reason));
        }
        let own = entries.iter().position(|job| job.summary.info.origin == self.core.id());
        let origins = || entries.iter().map(|job| job.summary.info.origin);
        let own = own.ok_or_else(|| self.ambiguity(number, origins()))?;
        Ok(Some(entries.swap_remove(own)))
    }

    pub fn ambiguity(&self, number: JobNumber, origins: impl Iterator<Item = NodeId>) -> Error {
        let origins = listed(origins.map(|origin| self.core.name_of(origin)));
        Error::invalid(format!(
            "the id {number} is ambiguous: {origins} each gave it to a job while they were cut off from each other"
        ))
        .remedy("the same command on the node where the job was submitted")
    }

    /// All of them, in one page.
    pub async fn find_jobs(&self, numbers: &[JobNumber]) -> Result<Page<JobRecord>> {
        let filter = Filter { jobs: numbers.iter().map(|&number| (number, None)).collect(), ..Filter::default() };
        let mut all = Page::default();
        loop {
            let page = self.jobs(&filter, all.next, Order::LatestFirst, PAGE_ENTRIES).await?;
            all.entries.extend(page.entries);
            (all.next, all.incomplete) = (page.next, all.incomplete.or(page.incomplete));
            if all.next.is_none() {
                return Ok(all);
            }
        }
    }

    pub async fn jobs(
        &self,
        filter: &Filter,
        from: Option<Cursor>,
        order: Order,
        count: usize,
    ) -> Result<Page<JobRecord>> {
        let needed = self.core.read(|peer| positions_of_jobs(peer, filter, false));
        let page = self.list(Listing { from, order, count, ..self.listing(List::Jobs, filter)? }, &needed).await?;
        let mut page = page.filter_map(|record| if let Record::Job(job) = record { Some(*job) } else { None });
        let is_stand_in = |job: &JobRecord| job.summary.info.user.uid == UNKNOWN_UID;
        // A job that is still in the queue may have migrated attempts too.
        let is_pruned =
            |job: &JobRecord| self.core.read(|it| it.gossip().state().queue.is_pruned(job.summary.key.ledger));
        page.entries.retain(|job| !is_stand_in(job) || is_pruned(job));
        for job in page.entries.iter_mut().filter(|job| is_stand_in(job)) {
            let user = &mut Arc::make_mut(&mut job.summary.info).user;
            user.uid = users::uid_named(user.name.clone()).await?.unwrap_or(UNKNOWN_UID);
        }
        Ok(page)
    }

    /// The latest that have ended, on all their nodes, oldest first.
    pub async fn attempts(&self, job: &Summary, task: Option<u32>) -> Result<Page<AttemptRecord>> {
        let mut page = self.attempts_before(job, task, None).await?;
        page.entries.reverse();
        Ok(page)
    }

    pub async fn attempts_before(
        &self,
        job: &Summary,
        task: Option<u32>,
        from: Option<Cursor>,
    ) -> Result<Page<AttemptRecord>> {
        let filter = Filter { jobs: vec![(job.info.number, task)], has_placeholders: true, ..Filter::default() };
        let needed = self.core.read(|peer| positions_of(peer, job));
        let page = self.list(Listing { from, ..self.listing(List::Entries, &filter)? }, &needed).await?;
        Ok(page.filter_map(|record| match record {
            Record::Attempt(attempt) if attempt.job == job.key => Some(*attempt),
            _ => None,
        }))
    }

    pub async fn entries(&self, filter: &Filter, from: Option<Cursor>, count: usize) -> Result<HistoryPage> {
        let needed = self.core.read(|peer| positions_of_jobs(peer, filter, true));
        let page = self.list(Listing { from, count, ..self.listing(List::Entries, filter)? }, &needed).await?;
        Ok(page.filter_map(|record| {
            entries::of_record(record).map(|entry| (entry.ran_as.map(|(runner, _)| self.core.name_of(runner)), entry))
        }))
    }

    /// With a `viewer`, only what concerns that user.
    pub async fn audit(
        &self,
        filter: &Filter,
        viewer: Option<&User>,
        from: Option<Cursor>,
        count: usize,
    ) -> Result<Page<AuditRecord>> {
        let needed = self.core.read(|peer| peer.gossip().state().audit_positions());
        let listing = Listing { viewer: viewer.cloned(), from, count, ..self.listing(List::Audit, filter)? };
        let page = self.list(listing, &needed).await?;
        Ok(page.filter_map(|record| if let Record::Audit(audit) = record { Some(*audit) } else { None }))
    }

    /// How many entries are older than `age`, and why there may be more.
    pub async fn count_older(&self, age: Duration) -> (usize, Option<Incomplete>) {
        let (since, until) = (self.kept_since(), time_before(self.now(), age) + Duration::from_millis(1));
        let is_younger = |peer: &Peer| peer.gossip().members().ever().all(|member| member.joined >= until);
        if since >= until || self.core.read(is_younger) {
            return (0, None);
        }
        let needs = Needs::of(&self.core.read(Peer::expected_job_records));
        // Records that are lost cannot be deleted.
        let counted = self.ask(CountEntries { since, until, needs }, WallTime(u64::MAX)).await;
        counted.unwrap_or_else(|reason| (0, Some(Incomplete { reason, nodes: Vec::new() })))
    }

    fn listing(&self, list: List, filter: &Filter) -> Result<Listing> {
        filter.check()?;
        let nodes = self.core.read(|peer| {
            let members = peer.gossip().members().ever().filter(|_| !filter.nodes.is_empty());
            let named = members.map(|member| (member.id(), member.profile.name.clone()));
            named.filter(|(_, name)| filter.admits_node(name)).collect()
        });
        let filter = Filter { since: filter.since.max(self.kept_since()), ..filter.clone() };
        Ok(Listing { list, filter, nodes, viewer: None, from: None, order: Order::LatestFirst, count: PAGE_ENTRIES })
    }

    async fn list(&self, listing: Listing, needed: &Positions) -> Result<Page<Record>> {
        let since = listing.filter.since;
        let ((entries, next), incomplete) = self.ask(ListRecords { listing, needs: Needs::of(needed) }, since).await?;
        Ok(Page { entries, next, incomplete })
    }
}

/// Where the records of the filter's jobs may be. Those that are still to come of a job that has not ended matter only
/// to a list of attempts.
fn positions_of_jobs(peer: &Peer, filter: &Filter, has_attempts: bool) -> Positions {
    if filter.jobs.is_empty() {
        return peer.expected_job_records();
    }
    let (queue, mut positions, mut has_dropped) = (&peer.gossip().state().queue, Positions::default(), false);
    for &(number, _) in &filter.jobs {
        has_dropped |= queue.numbered(number).next().is_none();
        for job in queue.numbered(number).filter(|job| has_attempts || job.state().is_final()) {
            positions.add(&positions_of(peer, job));
        }
    }
    if has_dropped {
        positions.extend(queue.pruned_positions());
        positions.add(&migrated_positions(peer, peer.gossip().members().ever().map(|member| member.id())));
    }
    positions
}

/// The attempts of a job that ended under format 1 are in its runners' own streams.
fn positions_of(peer: &Peer, job: &Summary) -> Positions {
    match job.records {
        0 => migrated_positions(peer, job.nodes.iter().copied().filter(|_| job.state().is_final())),
        count => Position::range(job.key.ledger.0, 0..count).into(),
    }
}

fn migrated_positions(peer: &Peer, nodes: impl Iterator<Item = NodeId>) -> Positions {
    let count = |node| peer.gossip().state().archive(node).map_or(0, |fact| fact.migrated_records);
    nodes.map(|node| Position::range(Position::stream_of(node), 0..count(node))).collect()
}
