//! Submitting: from a client's request to a committed job, exactly once however often it is repeated.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use peerq_gossip::{
    State, Time, WallTime,
    codec::DecodeError,
    journal::{self, Records},
};
use serde::{Deserialize, Serialize};

use crate::{
    Effect, Ledgers,
    context::Context,
    ledger::state::ledger_bytes,
    model::{
        Dependency, Error, JobInfo, JobNumber, Keepers, LedgerId, OnLost, PayloadRef, Request, Submission, Submitted,
        Summary, Terms, Token, User, limits,
    },
    policy,
    replicated::shared::{Fact, FactKey},
    wire::{Ask, Sent},
};

pub const COUNT: u8 = b'N';
const RECEIPTS: u8 = b'T';

const RESEND_INTERVAL: Duration = Duration::from_millis(250);
/// A ledger that shows no quorum for this long is left for a fresh one.
const PROBE_LIMIT: Duration = Duration::from_secs(2);
/// How long a new ledger waits for nodes that are thought up and have not answered yet, as just after a start.
const KEEPER_WAIT: Duration = Duration::from_secs(1);
/// After this long the client hears that its job is unconfirmed, or was not taken.
const SUBMIT_LIMIT: Duration = Duration::from_secs(8);
/// A client may repeat a submit for this long, or until this many others have followed it.
const RECEIPT_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_RECEIPTS: usize = 50_000;

/// Where a token's job was sent. It is on disk before the job leaves, so a repeat goes to the same ledger.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Receipt {
    token: Token,
    count: u64,
    number: JobNumber,
    ledger: LedgerId,
    at: WallTime,
}

struct OpenSubmit {
    token: Token,
    info: JobInfo,
    payload: Arc<PayloadRef>,
    since: Time,
    sent_to: Option<LedgerId>,
    resends: usize,
    client_waits: bool,
}

struct CurrentLedger {
    ledger: LedgerId,
    jobs: usize,
    bytes: usize,
    /// When the oldest unanswered probe was sent.
    probed: Option<Time>,
    resends: usize,
}

#[derive(Default)]
pub struct Origin {
    count: u64,
    receipts: BTreeMap<u64, Receipt>,
    counts: BTreeMap<Token, u64>,
    /// In order of arrival.
    open: Vec<OpenSubmit>,
    current: Option<CurrentLedger>,
    next_resend: Time,
}

impl Origin {
    pub fn recover(records: &Records) -> Result<Self, DecodeError> {
        let receipts: Vec<Receipt> = journal::read_all(records, &[RECEIPTS])?;
        Ok(Self {
            count: journal::read(records, &[COUNT])?.unwrap_or(0),
            counts: receipts.iter().map(|receipt| (receipt.token, receipt.count)).collect(),
            receipts: receipts.into_iter().map(|receipt| (receipt.count, receipt)).collect(),
            ..Self::default()
        })
    }

    pub fn submit(&mut self, user: User, submission: Submission<PayloadRef>, ctx: &mut Context) {
        let Submission { token, mut request, payload } = submission;
        if let Some(open) = self.open.iter_mut().find(|open| open.token == token) {
            (open.since, open.client_waits) = (ctx.now.time, true);
            return;
        }
        let receipt = self.receipt(token);
        Arc::make_mut(&mut request.class).payer.user = user.name.clone();
        // A repeat is never refused, since the client would take that to mean that there is no job.
        match self.admit(&request, ctx) {
            Ok(terms) => request.set_terms(terms),
            Err(_) if receipt.is_some() => request.alternatives.clear(),
            Err(error) => return ctx.effects.push(Effect::Submitted(token, Submitted::Refused(error))),
        }
        let settings = &ctx.shared().settings;
        let default_mode =
            Some(settings.default_on_lost()).filter(|mode| *mode != OnLost::Race || !request.class.is_gang());
        let mut info = JobInfo {
            number: receipt.map_or(JobNumber(0), |receipt| receipt.number),
            origin: ctx.me,
            user,
            submitted: ctx.now.wall,
            lease: request.lease.or(settings.default_lease()).unwrap_or_else(|| request.default_lease()),
            on_lost: request.on_lost.or(default_mode).unwrap_or_default(),
            request,
            unknown: Default::default(),
        };
        if self.open.is_empty() {
            self.next_resend = ctx.now.time + if receipt.is_some() { Duration::ZERO } else { RESEND_INTERVAL };
        }
        let sent_to = receipt.map(|receipt| receipt.ledger);
        if sent_to.is_some() {
            add_singleton_dependencies(&mut info, ctx);
        }
        self.open.push(OpenSubmit {
            token,
            info,
            payload,
            since: ctx.now.time,
            sent_to,
            resends: 0,
            client_waits: true,
        });
    }

    /// The ledger had a quorum after these submits arrived, so a submit just after a partition is not stranded in it.
    pub fn on_probed(&mut self, ledger: LedgerId, sent: Sent, is_open: bool, ctx: &mut Context) {
        let is_ours =
            |current: &mut CurrentLedger| current.ledger == ledger && sent.generation == ctx.gossip.me().generation;
        let Some(mut current) = self.current.take_if(is_ours).filter(|_| is_open) else { return };
        (current.probed, current.resends) = (None, 0);
        for place in 0..self.open.len() {
            if self.open[place].since > sent.at || !self.is_ready_to_send(place) {
                continue;
            }
            let number = self.write_receipt(self.open[place].token, ledger, ctx);
            let open = &mut self.open[place];
            (open.info.number, open.sent_to) = (number, Some(ledger));
            add_singleton_dependencies(&mut open.info, ctx);
            ctx.ask(ledger, 0, Ask::Submit(open.info.clone().into(), open.payload.clone()));
            current.jobs += 1;
            current.bytes += ledger_bytes(&open.info, &open.payload);
            if current.jobs >= limits::LEDGER_JOBS || current.bytes >= limits::LEDGER_BYTES {
                return;
            }
        }
        self.current = Some(current);
    }

    pub fn on_accepted(&mut self, summary: Arc<Summary>, copies: usize, ctx: &mut Context) {
        let (number, key) = (summary.info.number, summary.key);
        let Some(place) = self.sent(key.ledger, number) else { return };
        // A node shows its own submissions at once.
        if ctx.gossip.state_mut().merge(Fact::Job(summary)) {
            ctx.gossip.write_again(FactKey::Job(key));
        }
        self.open.remove(place).tell(Submitted::Accepted { number, key, copies: Some(copies) }, ctx);
    }

    /// Only this committed "no" lets a job go to another ledger.
    pub fn on_full(&mut self, ledger: LedgerId, number: JobNumber) {
        if let Some(place) = self.sent(ledger, number) {
            self.open[place].sent_to = None;
            self.current.take_if(|current| current.ledger == ledger);
        }
    }

    pub fn on_disk_failure(&mut self, ctx: &mut Context) {
        self.open.retain_mut(|open| open.give_up(disk_error(ctx), ctx));
    }

    /// A number that is not on disk is told to nobody, since the next start could give it to another job.
    pub fn withhold_unsynced_numbers(&self, ctx: &mut Context) {
        for effect in &mut ctx.effects {
            if let Effect::Submitted(token, result @ Submitted::Unconfirmed(_)) = effect
                && let Some(&count) = self.counts.get(token)
                && ctx.journal.writes().contains_key(&journal::key(RECEIPTS, &[count]))
            {
                *result = Submitted::Unnumbered;
            }
        }
    }

    pub fn advance(&mut self, ledgers: &mut Ledgers, ctx: &mut Context) {
        self.drop_old_receipts(ctx);
        let now = ctx.now.time;
        let is_resend_due = !self.open.is_empty() && now >= self.next_resend;
        if is_resend_due {
            self.next_resend = now + RESEND_INTERVAL;
            self.open.retain_mut(|open| open.follow_up(ctx));
        }
        let first = (0..self.open.len()).find(|&place| self.is_ready_to_send(place));
        let Some(waiting_since) = first.map(|place| self.open[place].since) else {
            self.current.iter_mut().for_each(|current| current.probed = None);
            return;
        };
        self.current.take_if(|current| !current.is_usable(ctx));
        let expects_answers =
            ctx.gossip.watched().any(|node| !ctx.gossip.answers(node) && !ctx.gossip.has_failed(node));
        if !ctx.can_keep()
            || is_removed(ctx)
            || (self.current.is_none() && expects_answers && now < waiting_since + KEEPER_WAIT)
        {
            return;
        }
        let fresh = || CurrentLedger { ledger: ledgers.open(ctx), jobs: 0, bytes: 0, probed: None, resends: 0 };
        let current = self.current.get_or_insert_with(fresh);
        if current.probed.is_none() || is_resend_due {
            current.resends += usize::from(current.probed.is_some());
            current.probed.get_or_insert(now);
            ctx.ask(current.ledger, current.resends, Ask::Probe(ctx.sent_now()));
        }
    }

    /// The keepers of the ledger that the next submit will probably go to.
    pub fn likely_keepers(&self, ledgers: &Ledgers, ctx: &Context) -> Keepers {
        let current = self.current.as_ref().filter(|current| current.is_usable(ctx));
        let fact = current.and_then(|current| ctx.shared().ledger(current.ledger));
        fact.map_or_else(|| ledgers.new_keepers(ctx), |fact| fact.keepers.clone())
    }

    pub fn open_payloads(&self) -> impl Iterator<Item = (u32, Arc<PayloadRef>)> {
        self.open.iter().map(|open| (open.info.user.uid, open.payload.clone()))
    }

    /// How many job numbers this node has given out.
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn skip_to(&mut self, count: u64, ctx: &mut Context) {
        self.count = self.count.max(count);
        ctx.journal.put(vec![COUNT], &self.count);
    }

    /// The ledger to which the job of this number was last sent.
    pub fn ledger_of(&self, number: JobNumber) -> Option<LedgerId> {
        self.receipts.values().rfind(|receipt| receipt.number == number).map(|receipt| receipt.ledger)
    }

    pub fn number_of(&self, token: Token) -> Option<JobNumber> {
        self.receipt(token).map(|receipt| receipt.number)
    }

    pub fn next_deadline(&self) -> Time {
        if self.open.is_empty() { Time::NEVER } else { self.next_resend }
    }

    fn admit(&self, request: &Request, ctx: &Context) -> Result<Terms, Error> {
        request.check()?;
        if ctx.disk_failure.is_some() {
            return Err(disk_error(ctx));
        }
        if is_removed(ctx) {
            return Err(Error::unavailable("this node is no longer in the cluster").remedy("another node"));
        }
        if self.open.len() >= limits::OPEN_SUBMITS {
            return Err(Error::unavailable("this node is busy with too many submissions").remedy("again in a moment"));
        }
        if ctx.shared().queue.unfinished_count() >= limits::QUEUED_JOBS {
            let cause = format!("the queue is full, at {} jobs", limits::QUEUED_JOBS);
            return Err(Error::unavailable(cause).remedy("an array, which counts as one"));
        }
        let (class, shared) = (&request.class, ctx.shared());
        policy::check_dependencies(request, &shared.queue)?;
        let is_namesake =
            |job: &&Arc<Summary>| job.info.request.name == request.name && job.class().payer.user == class.payer.user;
        if request.singleton
            && request.after.len() + shared.queue.unfinished().filter(is_namesake).count() >= limits::DEPENDENCIES
        {
            let cause = format!("a singleton can wait for at most {} jobs", limits::DEPENDENCIES);
            return Err(Error::invalid(cause).remedy("an array with %1"));
        }
        let terms = policy::admit_terms(request, &ctx.gossip)?;
        policy::check_backlog((&terms, request.task_count()), None, self.open.iter().map(|open| &open.info), shared)?;
        Ok(terms)
    }

    /// A singleton waits here while a namesake has no summary yet, which is what makes it exact within this origin.
    fn is_ready_to_send(&self, place: usize) -> bool {
        let open = &self.open[place];
        let is_ahead = |(at, other): (usize, &OpenSubmit)| {
            policy::are_namesakes(&open.info, &other.info) && (at < place || other.sent_to.is_some())
        };
        open.sent_to.is_none() && !(open.info.request.singleton && self.open.iter().enumerate().any(is_ahead))
    }

    fn receipt(&self, token: Token) -> Option<Receipt> {
        self.receipts.get(self.counts.get(&token)?).copied()
    }

    fn sent(&self, ledger: LedgerId, number: JobNumber) -> Option<usize> {
        self.open.iter().position(|open| open.sent_to == Some(ledger) && open.info.number == number)
    }

    fn write_receipt(&mut self, token: Token, ledger: LedgerId, ctx: &mut Context) -> JobNumber {
        let (count, number) = self.receipt(token).map(|earlier| (earlier.count, earlier.number)).unwrap_or_else(|| {
            self.count += 1;
            (self.count, JobNumber::new(self.count, ctx.gossip.me().number))
        });
        let receipt = Receipt { token, count, number, ledger, at: ctx.now.wall };
        ctx.journal.put(vec![COUNT], &self.count);
        ctx.journal.put(journal::key(RECEIPTS, &[count]), &receipt);
        ctx.journal.require_sync();
        self.counts.insert(token, count);
        self.receipts.insert(count, receipt);
        number
    }

    fn drop_old_receipts(&mut self, ctx: &mut Context) {
        while let Some((&count, oldest)) = self.receipts.first_key_value() {
            // The newest stay whatever their age, so that a jump of the clock cannot take one that is in use.
            let is_old = self.receipts.len() > limits::OPEN_SUBMITS && ctx.now.wall.since(oldest.at) > RECEIPT_LIFETIME;
            if !is_old && self.receipts.len() <= MAX_RECEIPTS {
                break;
            }
            self.counts.remove(&oldest.token);
            self.receipts.remove(&count);
            ctx.journal.delete(journal::key(RECEIPTS, &[count]));
        }
    }
}

impl CurrentLedger {
    fn is_usable(&self, ctx: &Context) -> bool {
        let fact = ctx.shared().ledger(self.ledger).filter(|fact| fact.retired_with.is_none());
        fact.is_some_and(|fact| fact.keepers.has_majority(|voter| !ctx.gossip.has_failed(voter)))
            && self.probed.is_none_or(|since| ctx.now.time.since(since) < PROBE_LIMIT)
    }
}

impl OpenSubmit {
    /// Returns whether the submit stays open.
    fn follow_up(&mut self, ctx: &mut Context) -> bool {
        let number = self.info.number;
        if let Some(ledger) = self.sent_to {
            let found = ctx.shared().queue.numbered(number).map(|summary| summary.key).find(|key| key.ledger == ledger);
            // The steward's own answer is better, since it counts the copies.
            if let Some(key) = found.filter(|_| self.resends > 2 || ctx.shared().is_retired(ledger)) {
                self.tell(Submitted::Accepted { number, key, copies: None }, ctx);
                return false;
            }
            // Nobody can tell any more whether the ledger took it, and it must not run twice.
            if ctx.shared().queue.is_pruned(ledger) {
                self.tell(Submitted::Unconfirmed(number), ctx);
                return false;
            }
            if ctx.shared().is_history(ledger) {
                self.sent_to = None;
            } else if ctx.disk_failure.is_none() && (self.client_waits || self.resends.is_multiple_of(9)) {
                ctx.ask(ledger, self.resends / 2, Ask::Submit(self.info.clone().into(), self.payload.clone()));
            }
            self.resends += 1;
        }
        let cause = "the job was not accepted, because too few nodes answered to store it safely";
        ctx.now.time.since(self.since) < SUBMIT_LIMIT
            || self.give_up(Error::unavailable(cause).remedy("`peerq status`"), ctx)
    }

    /// Lets the client go. Returns whether the submit stays open, as one with a number must.
    fn give_up(&mut self, refusal: Error, ctx: &mut Context) -> bool {
        let has_number = self.info.number != JobNumber(0);
        self.tell(if has_number { Submitted::Unconfirmed(self.info.number) } else { Submitted::Refused(refusal) }, ctx);
        has_number
    }

    fn tell(&mut self, result: Submitted, ctx: &mut Context) {
        // The next singleton must find this one in the queue, even just after a restart.
        if let Submitted::Accepted { key, .. } = result
            && self.info.request.singleton
        {
            ctx.gossip.write_again(FactKey::Job(key));
            ctx.gossip.hurry();
        }
        if std::mem::take(&mut self.client_waits) {
            ctx.effects.push(Effect::Submitted(self.token, result));
        }
    }
}

/// Makes a singleton depend on its user's other unfinished jobs of that name.
fn add_singleton_dependencies(info: &mut JobInfo, ctx: &Context) {
    if !info.request.singleton {
        return;
    }
    let all = policy::namesakes(info, &ctx.shared().queue).map(|(_, dependency)| dependency);
    let new: Vec<Dependency> = all.filter(|dependency| !info.request.after.contains(dependency)).collect();
    info.request.after.extend(new);
    info.request.after.truncate(limits::DEPENDENCIES);
}

/// A node that has left counts itself as failed, so no ledger that it opened would ever have a quorum.
fn is_removed(ctx: &Context) -> bool {
    ctx.gossip.members().removal(ctx.me).is_some()
}

pub fn disk_error(ctx: &Context) -> Error {
    let cause = ctx.disk_failure.as_deref().unwrap_or_default();
    Error::unavailable(format!("this node cannot write its store ({cause})"))
        .remedy("another node, or make room on its disk")
}
