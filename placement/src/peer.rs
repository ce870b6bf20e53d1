//! The whole pure node. The daemon drives it with real clocks, disks and processes, and the simulator with false ones.
//!
//! Give it any number of inputs with [`Peer::handle`], then call [`Peer::commit`]. That is the only way to get its
//! effects, and it syncs first, so a peer never hears a promise that this node could forget.

mod high_water;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use peerq_gossip::{
    Gossip, Member, MemberFact, NodeId, Now, Output, Profile, Random, Route, Time, WallTime,
    codec::{self, DecodeError},
    journal::{Journal, Records, Writes},
};
use rand::{Rng, SeedableRng};

pub use self::high_water::HighWater;
use crate::{
    Effect, Epoch, Fitness, Hold, Launch, Ledgers, Observation, Runner, Setting, Shared, Submission, Submitted,
    absence::Absence,
    archive::Archive,
    archive_tasks::ArchiveEvent,
    breaks::Break,
    context::Context,
    edits::{JobEdit, MissingCancels},
    health::{self, Degradation, Watchdog},
    model::{
        AuditRecord, Cause, ClaimId, EndedAttempt, Error, GpuReading, Hardware, JobKey, JobNumber, Keepers, Outcome,
        PayloadRef, Positions, RecordBatch, Summary, Token, User,
    },
    origin::{self, Origin},
    replicated::{shared::Fact, unsynced::Unsynced},
    wire::{KeeperMessage, Message, Tell},
};

/// Writes that no promise rests on are stored this long after the first, unless a sync takes them along. It is also
/// how often a failing disk is tried again.
const SAVE_DELAY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Input {
    Received(NodeId, Message),
    /// The last connection to this node has closed.
    Disconnected(NodeId),
    Submit(User, Box<Submission<PayloadRef>>),
    /// Other nodes hear of the edits in this order: see [`crate::sort_edits`]. They are on disk when the next commit
    /// succeeds, as are settings and changes of membership.
    Edit(Vec<(JobKey, JobEdit)>),
    Set(Setting),
    Membership(MemberFact),
    Audit(Box<AuditRecord>),
    Archive(ArchiveEvent),
    /// Asks a node at once for what gossip has not brought yet.
    CatchUp(NodeId),
    Hardware(Hardware),
    Readings(Vec<GpuReading>),
    Fitness(Fitness),
    /// The node takes no job until an admin undrains it. It comes before the news that frees the job's resources.
    EpilogFailed(String),
    /// A supervisor has connected, and holds these runs. It must be sent no effect of an earlier commit: a launch that
    /// is not listed here counts as lost, and its task may start again.
    Supervised(BTreeSet<ClaimId>),
    Unsupervised,
    /// Whether the supervisor is there and does not answer. Meanwhile the daemon itself tells of starts and endings.
    Stalled(bool),
    /// When the last daemon last wrote to the store. An attempt that has vanished since counts as having run until then.
    LastSeen(WallTime),
    /// The answer to [`Effect::Stage`]. With a cause, the attempt ends unlaunched.
    Staged(ClaimId, Result<(), Cause>),
    /// The attempt has its process. After a restart it is told again.
    Started(ClaimId),
    /// The supervisor has carried out this [`Effect::Unpin`].
    Unpinned(ClaimId, Epoch),
    /// The attempt, whose ending follows, had the warning of its time limit.
    Warned(ClaimId),
    /// The attempt is frozen, and its GPUs are free, or else stay held for this reason.
    Suspended(ClaimId, Option<String>),
    Resumed(ClaimId),
    Observed(ClaimId, Observation),
    Ended(ClaimId, Outcome, Option<Hold>),
    /// What now keeps an ended attempt's resources, if anything.
    Held(ClaimId, Option<Hold>),
    /// Takes no more jobs, and gives up its votes. See [`Peer::is_ready_to_stop`].
    Stop,
}

/// One transaction.
pub struct Batch<'a> {
    pub writes: &'a Writes,
    pub attempts: &'a [EndedAttempt],
}

pub struct Peer {
    ctx: Context,
    origin: Origin,
    ledgers: Ledgers,
    runner: Runner,
    archive: Archive,
    watchdog: Watchdog,
    next_save: Option<Time>,
}

impl Peer {
    /// Starts from a node's records, which are empty for a new node.
    pub fn recover(
        now: Now,
        seed: u64,
        profile: Profile,
        introduction: Vec<Member>,
        records: &Records,
    ) -> Result<Self, DecodeError> {
        let (me, mut random) = (profile.key.id(), Random::seed_from_u64(seed));
        let mut gossip: Gossip<Shared> = Gossip::recover(now, random.random(), profile, introduction, records)?;
        mem::take(&mut gossip.state_mut().changes);
        let runner = Runner::recover(gossip.me().generation, records)?;
        let (journal, effects, loopback, relays) = (Journal::default(), Vec::new(), VecDeque::new(), BTreeMap::new());
        let ctx = Context {
            me,
            now,
            random,
            gossip,
            journal,
            effects,
            loopback,
            disk_failure: None,
            unsynced: Unsynced::default(),
            missing_cancels: MissingCancels::default(),
            relays,
            is_staged: Rc::new(|_| true),
            has_new_records: false,
            max_finished: None,
            absence: Absence::default(),
        };
        Ok(Self {
            ctx,
            origin: Origin::recover(records)?,
            ledgers: Ledgers::recover(me, records)?,
            runner,
            archive: Archive::recover(records)?,
            watchdog: Watchdog::default(),
            next_save: None,
        })
    }

    /// `is_staged` is asked at each grant whether the attempt can launch at once. It is called within a commit.
    pub fn check_payloads_with(&mut self, is_staged: Rc<dyn Fn(&Launch) -> bool>) {
        self.ctx.is_staged = is_staged;
    }

    /// Makes the queue keep only so many finished jobs, and drop the others without delay.
    pub fn keep_finished(&mut self, count: usize) {
        self.ctx.max_finished = Some(count);
    }

    pub fn gossip(&self) -> &Gossip<Shared> {
        &self.ctx.gossip
    }

    pub fn runner(&self) -> &Runner {
        &self.runner
    }

    pub fn ledgers(&self) -> &Ledgers {
        &self.ledgers
    }

    pub fn archive(&self) -> &Archive {
        &self.archive
    }

    pub fn expected_records(&self) -> Positions {
        self.ctx.shared().expected_records()
    }

    /// Without the audit records, so that one which is out of reach leaves `history` and `usage` complete.
    pub fn expected_job_records(&self) -> Positions {
        self.expected_records().without(&self.ctx.shared().audit_positions())
    }

    /// The nodes that should have every record.
    pub fn record_holders(&self) -> Vec<NodeId> {
        self.archive.holders().into()
    }

    /// The nodes that are up, in the order in which they are likely to have every record.
    pub fn record_sources(&self) -> Vec<NodeId> {
        self.archive.sources(&self.ctx.gossip)
    }

    /// One batch of the records at these positions that are still in this node's outboxes.
    pub fn unarchived(&self, wanted: &Positions) -> RecordBatch {
        self.archive.unarchived(wanted, &self.ledgers, &self.ctx)
    }

    /// After [`ArchiveEvent::Leaving`]: whether the other nodes have all of this one's records.
    pub fn is_archive_handed_over(&self) -> bool {
        self.archive.is_handed_over(&self.ctx)
    }

    /// The payloads, each with its owner's uid, of the submits that this node has sent or logged and not yet applied.
    pub fn pending_payloads(&self) -> impl Iterator<Item = (u32, Arc<PayloadRef>)> {
        self.origin.open_payloads().chain(self.ledgers.logged_payloads())
    }

    /// The keepers of the ledger that the next submit will probably go to.
    pub fn likely_keepers(&self) -> Keepers {
        self.origin.likely_keepers(&self.ledgers, &self.ctx)
    }

    /// What is amiss with jobs and links, as far as this node can tell.
    pub fn degradations(&self) -> Vec<Degradation> {
        let (mut all, copying) =
            (health::degradations(&self.ctx.gossip, &self.watchdog), self.archive.copying(&self.ctx.gossip));
        all.extend((!copying.is_empty()).then_some(Degradation::CopyingRecords(copying)));
        all
    }

    /// Whether this node lately gave out the number, for a job of which its ledger may yet have word.
    pub fn expects_job(&self, number: JobNumber) -> bool {
        self.origin.ledger_of(number).is_some_and(|ledger| !self.ctx.shared().is_retired(ledger))
    }

    /// The number that this node lately gave to the submit with this token.
    pub fn number_of(&self, token: Token) -> Option<JobNumber> {
        self.origin.number_of(token)
    }

    pub fn disk_failure(&self) -> Option<&str> {
        self.ctx.disk_failure.as_deref()
    }

    /// What a submit is told while the store cannot be written.
    pub fn disk_refusal(&self) -> Option<Error> {
        self.ctx.disk_failure.is_some().then(|| origin::disk_error(&self.ctx))
    }

    /// After [`Input::Stop`]: whether this node can go without costing a ledger a vote that another could have.
    pub fn is_ready_to_stop(&self) -> bool {
        !self.ledgers.has_vote_to_give_up(&self.ctx) && !self.archive.has_audit_to_pass_on(&self.ctx)
    }

    /// After [`Input::Stop`]: whether this node can go for good. It runs nothing, and no ledger counts on its vote.
    pub fn is_ready_to_leave(&self) -> bool {
        !self.ledgers.has_vote(&self.ctx) && self.runner.attempts().next().is_none() && self.ctx.disk_failure.is_none()
    }

    fn set_time(&mut self, now: Now) {
        let before = std::mem::replace(&mut self.ctx.now, now);
        self.runner.follow_clock(before.wall + now.time.since(before.time), &mut self.ctx);
    }

    pub fn handle(&mut self, now: Now, input: Input) {
        self.set_time(now);
        let (ctx, runner) = (&mut self.ctx, &mut self.runner);
        match input {
            Input::Received(from, message) if ctx.gossip.members().removal(from).is_none() => {
                self.receive(Route::direct(from), message)
            }
            Input::Received(..) => {}
            Input::Disconnected(node) => ctx.gossip.lost_connection(node),
            Input::Submit(user, submission) => self.origin.submit(user, *submission, ctx),
            Input::Audit(record) => self.archive.audit(*record, ctx),
            Input::Archive(event) => self.archive.on_event(event, ctx),
            Input::Staged(claim, result) => runner.on_staged(claim, result, ctx),
            Input::Observed(claim, observation) => runner.on_observed(claim, observation),
            Input::Edit(edits) => ctx.write_edits(edits),
            Input::Started(claim) => runner.on_started(claim, ctx),
            Input::Unpinned(claim, epoch) => runner.on_unpinned(claim, epoch, ctx),
            Input::Warned(claim) => runner.on_warned(claim),
            Input::Suspended(claim, held) => runner.on_suspended(claim, held, ctx),
            Input::Resumed(claim) => runner.on_resumed(claim, ctx),
            Input::Set(setting) => {
                ctx.gossip.write(Fact::Setting(ctx.shared().settings.stamped(setting, ctx.me, now.wall)));
                ctx.gossip.hurry();
            }
            Input::Membership(fact) => {
                ctx.gossip.write_member_fact(fact);
                ctx.gossip.hurry();
            }
            Input::CatchUp(node) => ctx.gossip.catch_up_from(node, now.time),
            Input::Hardware(hardware) => runner.on_hardware(hardware, ctx),
            Input::Readings(readings) => runner.on_readings(readings, ctx),
            Input::Fitness(fitness) => runner.on_fitness(fitness),
            Input::EpilogFailed(reason) => runner.on_epilog_failed(reason, ctx),
            Input::Supervised(held) => runner.on_supervised(&held, ctx),
            Input::LastSeen(when) => {
                (runner.last_seen, ctx.absence) = (Some(when), Absence::new(when, &ctx.gossip, now.time));
            }
            Input::Unsupervised => runner.set_supervised(false),
            Input::Stalled(is_stalled) => runner.set_stalled(is_stalled),
            Input::Ended(claim, outcome, hold) => runner.on_ended(claim, outcome, hold, ctx),
            Input::Held(claim, hold) => runner.on_hold(claim, hold, ctx),
            Input::Stop => {
                runner.stop_taking_jobs();
                ctx.gossip.hurry();
                self.next_save = Some(now.time);
            }
        }
    }

    /// Does what is due, has `sync` store whatever must be stored, and returns what the node must now do.
    ///
    /// If `sync` fails, nothing that rests on it is returned. The node then promises nothing, keeps its running jobs'
    /// leases, and offers the same writes again until they are taken.
    pub fn commit(&mut self, now: Now, sync: impl FnOnce(Batch) -> Result<(), Error>) -> Vec<Effect> {
        self.set_time(now);
        self.settle();
        self.watchdog.advance(&self.ctx);
        let ctx = &mut self.ctx;
        let is_save_due = self.next_save.take_if(|due| now.time >= *due).is_some();
        if is_save_due {
            ctx.gossip.save(&mut ctx.journal);
        }
        let must_sync = ctx.journal.must_sync() && ctx.disk_failure.is_none() && !Break::AcknowledgeBeforeSync.is_on();
        if must_sync || (is_save_due && !ctx.journal.writes().is_empty()) {
            match sync(Batch { writes: ctx.journal.writes(), attempts: self.runner.unsaved() }) {
                Ok(()) => self.on_synced(),
                Err(error) => self.on_disk_failure(error.cause),
            }
        }
        if self.ctx.disk_failure.is_none() {
            self.ctx.unsynced.release(&mut self.ctx.gossip);
        } else {
            self.origin.withhold_unsynced_numbers(&mut self.ctx);
        }
        if !self.ctx.journal.writes().is_empty() || self.ctx.gossip.has_unsaved() {
            self.next_save.get_or_insert(now.time + SAVE_DELAY);
        }
        mem::take(&mut self.ctx.effects)
    }

    /// Makes the next commit store everything, as before an exit.
    pub fn save_soon(&mut self) {
        self.ctx.gossip.hurry();
        self.next_save = Some(Time::default());
    }

    /// When to call [`Self::commit`] if no input comes first.
    pub fn next_deadline(&self) -> Time {
        let ledgers = self.ctx.can_keep().then(|| self.ledgers.next_deadline());
        let always = [
            self.ctx.gossip.next_deadline(),
            self.origin.next_deadline(),
            self.runner.next_deadline(),
            self.archive.next_deadline(),
        ];
        always.into_iter().chain(ledgers).chain(self.next_save).min().unwrap_or(Time::NEVER)
    }

    /// `back` is the way by which the message came.
    fn receive(&mut self, back: Route, message: Message) {
        let (ctx, from) = (&mut self.ctx, back.to);
        match message {
            Message::Gossip(message) => ctx.gossip.receive(ctx.now.time, back, message, &mut ctx.journal),
            // A message is passed on once at most, so that it cannot loop.
            Message::Relay { .. } if back.via.is_some() => {}
            Message::Relay { from: sender, to, .. } if to != ctx.me => {
                if sender == from && ctx.gossip.members().is_current(to) {
                    ctx.send_by(Route::direct(to), message);
                }
            }
            Message::Relay { from: sender, message, .. } => {
                let is_known = sender != ctx.me && sender != from && ctx.gossip.members().is_current(sender);
                if let Some(message) = codec::decode(&message).ok().filter(|_| is_known) {
                    self.receive(Route { to: sender, via: Some(from) }, message);
                }
            }
            // A store that was rolled back would deny what it has forgotten.
            _ if !ctx.gossip.is_vouched() => {}
            Message::Keeper(..) | Message::Ask { .. } | Message::Tally(..) | Message::Permits(..)
                if ctx.disk_failure.is_some() => {}
            Message::Keeper(ledger, KeeperMessage::Survey { sent, gone }) => {
                // Until this node has stopped hearing them too, its answer could go stale.
                if gone.iter().all(|&node| ctx.gossip.members().removal(node).is_some()) {
                    let survey_reply = self.ledgers.survey_reply(ledger, self.runner.declare(ledger), ctx);
                    ctx.send(from, Message::Keeper(ledger, KeeperMessage::Surveyed(sent, survey_reply)));
                }
            }
            Message::Keeper(ledger, message) => self.ledgers.on_message(from, ledger, message, ctx),
            Message::Ask { ledger, asker, ask } => self.ledgers.on_ask(from, ledger, asker, ask, ctx),
            Message::Tally(ledger, tally) => self.ledgers.on_tally(from, ledger, tally, ctx),
            Message::Permits(ledger, stamp, granted) => self.ledgers.on_permits(ledger, stamp, &granted, ctx),
            Message::Tell { asker, .. } if asker != ctx.me => ctx.send(asker, message),
            Message::Tell { ledger, tell, .. } => {
                ctx.note_relay(ledger, from);
                match tell {
                    Tell::Probed { .. } | Tell::Accepted { .. } if ctx.disk_failure.is_some() => {}
                    Tell::Probed { sent, is_open } => self.origin.on_probed(ledger, sent, is_open, ctx),
                    Tell::Accepted { summary, copies } => self.origin.on_accepted(summary, copies, ctx),
                    Tell::Full(number) => self.origin.on_full(ledger, number),
                    tell => self.runner.on_tell(ledger, tell, ctx),
                }
            }
        }
    }

    /// Lets the roles talk until none has more to say. Gossip comes last, to publish all that they wrote.
    fn settle(&mut self) {
        for round in 0u32.. {
            debug_assert!(round < 10_000, "a peer's roles talk for ever");
            self.follow_changes();
            let ctx = &mut self.ctx;
            self.origin.advance(&mut self.ledgers, ctx);
            self.runner.advance(ctx);
            // A steward must hear its own node's claims before it decides whom else to nudge.
            if ctx.loopback.is_empty() && ctx.can_keep() {
                self.ledgers.advance(ctx);
            }
            self.archive.advance(&mut self.ledgers, ctx);
            if ctx.loopback.is_empty() && ctx.shared().changes.is_empty() {
                if !ctx.gossip.advance(ctx.now.time, &mut ctx.random, &mut ctx.journal) {
                    break;
                }
                self.ledgers.look_now();
            }
            for message in mem::take(&mut self.ctx.loopback) {
                self.receive(Route::direct(self.ctx.me), message);
            }
        }
        let ctx = &mut self.ctx;
        for output in ctx.gossip.take_outputs() {
            match output {
                Output::Send(route, message) => ctx.send_by(route, Message::Gossip(message)),
                Output::Broadcast(message) => ctx.effects.push(Effect::Broadcast(Message::Gossip(message))),
                Output::RolledBack(witness) => ctx.effects.push(Effect::RolledBack(witness)),
            }
        }
    }

    fn follow_changes(&mut self) {
        let ctx = &mut self.ctx;
        let changes = mem::take(&mut ctx.gossip.state_mut().changes);
        if changes.inventories || changes.settings || !changes.jobs.is_empty() {
            self.ledgers.plan_again();
        }
        if changes.settings {
            self.runner.on_settings_changed(ctx);
        }
        ctx.missing_cancels.update(&changes.jobs, &ctx.gossip.state().queue, ctx.now.time);
        let queue = &ctx.shared().queue;
        let may_open_a_gate =
            |job: &Summary| queue.has_gated() && (job.gated > 0 || job.waiting < job.info.task_count());
        let calls_for_a_look =
            |&key: &JobKey| queue.get(key).is_some_and(|it| it.is_declined_and_idle() || may_open_a_gate(it));
        if !changes.amended.is_empty() || changes.jobs.iter().any(calls_for_a_look) {
            self.ledgers.look_now();
        }
        changes.amended.iter().chain(&changes.jobs).for_each(|&job| self.runner.follow_orders(job, ctx));
        for ledger in changes.ledgers {
            ctx.relays.remove(&ledger);
            self.runner.on_ledger_changed(ledger, ctx);
        }
        ctx.effects.extend(changes.jobs.into_iter().map(Effect::JobChanged));
    }

    fn on_synced(&mut self) {
        self.ctx.journal.mark_synced();
        self.runner.on_synced(&mut self.ctx.effects);
        if self.ctx.disk_failure.take().is_some() {
            self.ctx.gossip.set_can_write(true);
            self.runner.refresh();
            self.runner.repeat_orders(&mut self.ctx);
            self.ledgers.look_now();
        }
    }

    fn on_disk_failure(&mut self, cause: String) {
        let ctx = &mut self.ctx;
        if ctx.disk_failure.replace(cause).is_some() {
            return;
        }
        ctx.gossip.set_can_write(false);
        ctx.unsynced.withhold(&mut ctx.gossip);
        let mut unlaunched = Vec::new();
        for effect in mem::take(&mut ctx.effects) {
            match effect {
                Effect::Send(..) | Effect::Broadcast(_) | Effect::Extend(..) | Effect::Unpin(..) => {}
                Effect::JobChanged(job) if ctx.shared().queue.get(job).is_none() => {}
                Effect::Launch(launch) => unlaunched.push(launch.claim),
                Effect::Submitted(token, Submitted::Accepted { number, .. }) => {
                    ctx.effects.push(Effect::Submitted(token, Submitted::Unconfirmed(number)));
                }
                harmless => ctx.effects.push(harmless),
            }
        }
        self.ledgers.on_disk_failure();
        self.origin.on_disk_failure(ctx);
        self.runner.on_disk_failure(&unlaunched, ctx);
    }
}
