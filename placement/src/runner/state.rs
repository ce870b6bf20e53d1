//! What a runner holds, and its conversations with the ledgers.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use peerq_gossip::{
    Time, WallTime,
    codec::DecodeError,
    journal::{self, Records},
};

use super::{Attempt, Hold, claims, hangs, inventory::Inventory};
use crate::{
    context::Context,
    model::{Allocation, Cause, ClaimId, Class, EndedAttempt, LedgerId, Machine, Outcome},
    wire::{Ask, MAX_UPDATE_ITEMS, RunnerUpdate, Tell},
};

pub(super) const ATTEMPTS: u8 = b'R';

pub(super) const RESEND_INTERVAL: Duration = Duration::from_millis(400);
const GATHERING_LIMIT: Duration = Duration::from_millis(5);

pub(super) struct Claim {
    pub(super) ledger: LedgerId,
    pub(super) class: Arc<Class>,
    pub(super) allocation: Allocation,
    /// When it was first sent. The lease counts from here.
    pub(super) sent: Time,
    pub(super) since: WallTime,
    pub(super) is_reported: bool,
}

/// The conversation with one ledger.
#[derive(Default)]
pub(super) struct Link {
    pub(super) has_news: bool,
    pub(super) answers_nudge: bool,
    /// Grants for claims that this node does not know.
    pub(super) disowned: Vec<ClaimId>,
    pub(super) resend_at: Option<Time>,
    /// News waits for the last update's answer until then, so that a busy ledger takes it in fewer entries and syncs.
    pub(super) gathers_until: Time,
    pub(super) renew_at: Option<Time>,
    pub(super) awaits_renewal: bool,
    /// Requests in a row that went unanswered.
    pub(super) failures: usize,
}

pub struct Runner {
    pub(super) inventory: Inventory,
    pub(super) claims: BTreeMap<ClaimId, Claim>,
    pub(super) attempts: BTreeMap<ClaimId, Attempt>,
    pub(super) links: BTreeMap<LedgerId, Link>,
    pub(super) next_claim: ClaimId,
    pub(super) scan: claims::QueueScan,
    pub(super) hangs: hangs::Hangs,
    /// Endings that the next sync stores, after which the supervisor may forget them.
    pub(super) unsaved: Vec<EndedAttempt>,
    pub(super) next_gpu_count: Time,
    /// From [`crate::Input::LastSeen`], until a supervisor has connected.
    pub(crate) last_seen: Option<WallTime>,
}

impl Runner {
    pub(crate) fn recover(generation: u32, records: &Records) -> Result<Self, DecodeError> {
        let (claims, attempts, links, scan, hangs, unsaved, next_gpu_count, last_seen) = Default::default();
        let (inventory, next_claim) = (Inventory::recover(records)?, ClaimId::first_of(generation));
        let mut runner =
            Self { inventory, claims, attempts, links, next_claim, scan, hangs, unsaved, next_gpu_count, last_seen };
        for attempt in journal::read_all::<Attempt>(records, &[ATTEMPTS])? {
            let link = runner.links.entry(attempt.job.ledger).or_default();
            (link.has_news, link.renew_at) = (true, Some(Time::default()));
            // Its resources count as taken until the supervisor says otherwise.
            let hold = attempt.outcome.as_ref().map(|_| Hold::Cleaning);
            runner.attempts.insert(attempt.claim, Attempt { hold, ..attempt });
        }
        Ok(runner)
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts.values()
    }

    pub fn attempt(&self, claim: ClaimId) -> Option<&Attempt> {
        self.attempts.get(&claim)
    }

    pub fn running(&self) -> impl Iterator<Item = &Attempt> {
        self.attempts().filter(|attempt| attempt.outcome.is_none())
    }

    /// Attempts that have ended and are not in the store yet.
    pub fn unsaved(&self) -> &[EndedAttempt] {
        &self.unsaved
    }

    /// It rises by one with each claim.
    pub fn next_claim(&self) -> ClaimId {
        self.next_claim
    }

    pub fn machine(&self) -> &Machine {
        &self.inventory.machine
    }

    pub(crate) fn on_tell(&mut self, ledger: LedgerId, tell: Tell, ctx: &mut Context) {
        self.links.entry(ledger).or_default().failures = 0;
        match tell {
            Tell::Nudge(invitation) => self.on_nudge(ledger, &invitation, ctx),
            Tell::Answer(answer) => self.on_answer(ledger, answer, ctx),
            Tell::Renewed { sent, stamp, live, dead } => self.on_renewed(ledger, (sent, stamp), &live, &dead, ctx),
            Tell::Check(claims) => claims.into_iter().for_each(|claim| self.disown_if_unknown(ledger, claim)),
            Tell::Go(claim) => self.on_go(ledger, claim, ctx),
            Tell::Probed { .. } | Tell::Accepted { .. } | Tell::Full(_) => {}
        }
    }

    /// The ledger has a new steward or new keepers, or has retired.
    pub(crate) fn on_ledger_changed(&mut self, ledger: LedgerId, ctx: &mut Context) {
        self.scan.stop_skipping(ledger);
        let Some(link) = self.links.get_mut(&ledger) else { return };
        link.failures = 0;
        for due in [&mut link.resend_at, &mut link.renew_at] {
            *due = due.map(|_| ctx.now.time);
        }
    }

    pub(crate) fn advance(&mut self, ctx: &mut Context) {
        self.drop_stale_claims(ctx);
        self.inventory.advance(ctx);
        self.count_gpu_time_if_due(ctx);
        self.follow_waiting_orders(ctx);
        self.claim_if_due(ctx);
        self.publish_load(ctx);
        let ledgers: Vec<LedgerId> = self.links.keys().copied().collect();
        for ledger in ledgers {
            if ctx.shared().is_retired(ledger) {
                self.wind_up(ledger, ctx);
            } else {
                self.make_known(ledger, ctx);
                self.send_update(ledger, ctx);
                self.renew(ledger, ctx);
            }
        }
        self.links.retain(|_, link| link.resend_at.is_some() || link.renew_at.is_some() || link.has_news);
        self.freeze_overdue(ctx);
    }

    pub(crate) fn next_deadline(&self) -> Time {
        let links = self
            .links
            .values()
            .flat_map(|link| [link.resend_at, link.renew_at, link.has_news.then_some(link.gathers_until)]);
        let leases = self.running().filter(|attempt| !attempt.is_frozen).map(|attempt| attempt.deadline);
        let notices = self.running().filter(|attempt| attempt.pause.is_none()).map(|attempt| attempt.stop_at);
        links.chain(leases).chain(notices).chain([self.scan.due]).flatten().min().unwrap_or(Time::NEVER)
    }

    pub(super) fn disown_if_unknown(&mut self, ledger: LedgerId, claim: ClaimId) {
        let link = self.links.entry(ledger).or_default();
        let is_known = self.claims.contains_key(&claim) || self.attempts.contains_key(&claim);
        if !is_known && claim < self.next_claim && link.disowned.len() < MAX_UPDATE_ITEMS {
            link.disowned.push(claim);
            link.has_news = true;
        }
    }

    /// Sends what is new, and now and then all that is unanswered.
    fn send_update(&mut self, ledger: LedgerId, ctx: &mut Context) {
        let Some(link) = self.links.get_mut(&ledger) else { return };
        let now = ctx.now.time;
        let is_resend = link.resend_at.take_if(|due| now >= *due).is_some();
        if !is_resend && (!link.has_news || now < link.gathers_until) {
            return;
        }
        link.has_news = false;
        // A store that was rolled back may say "never launched" of a script that ran.
        if !ctx.gossip.is_vouched() {
            link.resend_at.get_or_insert(now + RESEND_INTERVAL);
            return;
        }
        let owed = self.attempts.values_mut().filter(|it| it.job.ledger == ledger && !it.is_acknowledged);
        let ended = owed.filter(|it| is_resend || !it.is_reported).filter_map(|attempt| {
            let outcome = attempt.outcome.clone()?;
            attempt.is_reported = true;
            Some((attempt.claim, outcome))
        });
        let disowned = link.disowned.drain(..).map(|claim| (claim, Cause::Unstarted.into()));
        let endings: Vec<(ClaimId, Outcome)> = ended.chain(disowned).take(MAX_UPDATE_ITEMS).collect();
        let details = endings.iter().filter_map(|(claim, _)| {
            let attempt = self.attempts.get(claim)?;
            Some((*claim, (attempt.job.index, attempt.observed.as_deref()?.clone())))
        });
        let details = details.collect();
        let open =
            self.claims.iter_mut().filter(|(_, claim)| claim.ledger == ledger && (is_resend || !claim.is_reported));
        let claims = open.take(MAX_UPDATE_ITEMS).map(|(&id, claim)| {
            claim.is_reported = true;
            (id, claim.class.clone())
        });
        let claims: Vec<(ClaimId, Arc<Class>)> = claims.collect();
        let answers_nudge = mem::take(&mut link.answers_nudge);
        if !endings.is_empty() || !claims.is_empty() {
            link.failures += usize::from(is_resend);
            link.resend_at.get_or_insert(now + RESEND_INTERVAL);
            link.gathers_until = now + GATHERING_LIMIT;
            link.has_news = endings.len().max(claims.len()) == MAX_UPDATE_ITEMS && !is_resend;
        } else if !answers_nudge {
            return;
        }
        // A load whose generation is not on disk could outrank those of the next start.
        let load = ctx.shared().own_load(ctx.me).filter(|_| ctx.disk_failure.is_none()).cloned();
        ctx.ask(ledger, link.failures, Ask::Update(RunnerUpdate { endings, claims, load, answers_nudge, details }));
    }
}
