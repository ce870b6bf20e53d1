//! What can happen in a state, and what must hold in all of them.

use peerq_model::JobState;
use peerq_placement::{
    Epoch,
    inspect::{Mode, Pins, Renewal, is_current},
};
use stateright::{Model, Property};

use super::{
    Bounds,
    ledger::{Ledger, is_in_lease},
    state::{Age, Claim, End, History, Phase, Proposal, Slot, State},
};
use crate::breaks::Break;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Tick,
    Claim(Slot),
    HearGrant {
        slot: Slot,
        number: u32,
        pinned: bool,
    },
    Renew(Slot),
    HearAnswer(Slot, Age, Renewal, Epoch),
    /// The job exits, its machine reboots, or its claim is given up.
    End(Slot, End),
    AppendExpiry(Slot),
    AppendUnpin(Slot),
    /// The steward begins to lift pins, or to uphold them again.
    Turn,
    Commit(Proposal),
    HearRenewal(Slot, Age),
    /// A majority has confirmed the term since the renewal came.
    Answer(Slot, Age),
    AnswerWhenDeposed(Slot, Age),
    /// What a new steward does not commit before it serves is lost.
    Elect,
}

impl Model for Bounds {
    type State = State;
    type Action = Step;

    fn init_states(&self) -> Vec<State> {
        vec![State {
            committed: Ledger::with_one_task(),
            deposed: None,
            claims: vec![Claim::default(); self.claims.into()],
            pins: Pins::new(0),
            renewals: 0,
            turns: 0,
            elections: 0,
            history: History::default(),
        }]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        // A break holds for one thread, and the checker starts its own.
        Break::choose(self.broken);
        steps.push(Step::Tick);
        steps.extend((state.elections < self.elections).then_some(Step::Elect));
        steps
            .extend((state.turns < self.turns && state.claims.iter().all(|it| !it.is_unpinning)).then_some(Step::Turn));
        for slot in 0..self.claims {
            self.runner_steps(state, slot, steps);
            self.steward_steps(state, slot, steps);
        }
    }

    fn next_state(&self, state: &State, step: Step) -> Option<State> {
        let mut next = state.clone();
        self.take(&mut next, step);
        next.history.had_outcome |= next.committed.outcome().is_some();
        next.tidy();
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn has(state: &State, holds: impl Fn(&Claim) -> bool) -> bool {
            state.claims.iter().any(holds)
        }
        let unpinning = Property::sometimes("an unpinned attempt freezes", |model: &Self, state: &State| {
            let is_unpinned = state.committed.attempt(0).is_some_and(|attempt| !attempt.pinned);
            is_unpinned && !state.claims[0].repeated.is_empty() && model.is_frozen(&state.claims[0])
        });
        let inheriting = Property::sometimes("a lease runs out across elections", |model: &Self, state: &State| {
            state.elections > 1 && state.claims[0].unrenewed > Some(model.ticks) && state.claims[0].is_expiring
        });
        let properties = [
            Property::always("one attempt runs at a time", |model: &Self, state| model.executing(state).count() <= 1),
            Property::always("no attempt runs after a later one", |model: &Self, state| {
                model.executing(state).all(|number| number == state.history.latest_attempt)
            }),
            Property::always("the outcome is true, and stands", |model: &Self, state| {
                let has_exited = has(state, |claim| claim.phase == Phase::Ended(End::Exited));
                let is_over = has_exited && model.executing(state).next().is_none();
                !state.history.had_outcome || (state.committed.outcome() == Some(JobState::Completed) && is_over)
            }),
            Property::always("only a frozen attempt is killed", |_, state: &State| !state.history.killed_in_lease),
            Property::sometimes("the task completes", |_, state: &State| state.committed.outcome().is_some()),
            Property::sometimes("a retry runs beside a frozen attempt", |model: &Self, state| {
                model.executing(state).next().is_some() && has(state, |claim| model.is_frozen(claim))
            }),
            Property::sometimes("a renewal can thaw an attempt", |model: &Self, state| {
                let is_fresh = |&(age, it, _): &(Age, Renewal, Epoch)| {
                    it == Renewal::Live(Mode::Leased) && is_in_lease(age, model.ticks)
                };
                has(state, |claim| model.is_frozen(claim) && claim.answers.iter().any(is_fresh))
            }),
            Property::sometimes("a pin overtakes an expiry", |_, state: &State| {
                state.claims[0].is_expiring && state.committed.attempt(0).is_some_and(|attempt| attempt.pinned)
            }),
        ];
        let within_bounds = [(self.turns > 0).then_some(unpinning), (self.elections > 1).then_some(inheriting)];
        properties.into_iter().chain(within_bounds.into_iter().flatten()).collect()
    }
}

impl Bounds {
    fn runner_steps(&self, state: &State, slot: Slot, steps: &mut Vec<Step>) {
        let claim = &state.claims[usize::from(slot)];
        match claim.phase {
            Phase::Unmade if slot == 0 || state.claims[usize::from(slot - 1)].phase != Phase::Unmade => {
                steps.push(Step::Claim(slot));
            }
            Phase::Open(_) => {
                steps.push(Step::End(slot, End::Unstarted));
                steps.extend(claim.grants.iter().map(|&(number, pinned)| Step::HearGrant { slot, number, pinned }));
            }
            Phase::Started { .. } => {
                steps.push(Step::End(slot, End::Lost));
                steps.extend((!self.is_frozen(claim)).then_some(Step::End(slot, End::Exited)));
                steps.extend((state.renewals < self.renewals).then_some(Step::Renew(slot)));
                steps.extend(
                    claim.answers.iter().map(|&(age, answer, epoch)| Step::HearAnswer(slot, age, answer, epoch)),
                );
            }
            Phase::Unmade | Phase::Ended(_) => {}
        }
    }

    /// This steward may pin whenever it likes, which covers whatever the real one sees of its keepers.
    fn steward_steps(&self, state: &State, slot: Slot, steps: &mut Vec<Step>) {
        let claim = &state.claims[usize::from(slot)];
        steps.extend(claim.asked.iter().map(|&age| Step::HearRenewal(slot, age)));
        if claim.unrenewed.is_none() || Break::RenewUnlogged.is_on() {
            steps.extend(claim.unconfirmed.iter().map(|&age| Step::Answer(slot, age)));
        }
        if state.deposed.is_some() {
            steps.extend(claim.asked.iter().map(|&age| Step::AnswerWhenDeposed(slot, age)));
        }
        if claim.phase == Phase::Unmade {
            return;
        }
        steps.extend(state.committed.is_overdue(slot, claim.silence, self.ticks).then_some(Step::AppendExpiry(slot)));
        let is_pinned = state.committed.attempt(slot).is_some_and(|attempt| attempt.pinned);
        steps.extend(
            (is_pinned && state.pins.may_unpin(claim.repeated.last().copied())).then_some(Step::AppendUnpin(slot)),
        );
        let proposals = [
            claim.is_unpinning.then_some(Proposal::Unpin(slot)),
            claim.unrenewed.filter(|_| !claim.unconfirmed.is_empty()).map(|_| Proposal::Renewing(slot)),
            Some(Proposal::Claim { slot, pinned: false }),
            Some(Proposal::Claim { slot, pinned: true }),
            if let Phase::Ended(end) = claim.phase { Some(Proposal::Ending(slot, end)) } else { None },
            claim.is_expiring.then_some(Proposal::Expire(slot)),
            state.committed.attempt(slot).filter(|attempt| !attempt.pinned).map(|_| Proposal::Pin(slot)),
        ];
        steps.extend(proposals.into_iter().flatten().map(Step::Commit));
    }

    fn take(&self, state: &mut State, step: Step) {
        let claims = &mut state.claims;
        match step {
            Step::Tick => state.tick(self.ticks + 1),
            Step::Claim(slot) => claims[usize::from(slot)].phase = Phase::Open(0),
            Step::HearGrant { slot, number, pinned } => {
                let phase = &mut claims[usize::from(slot)].phase;
                match *phase {
                    Phase::Open(age) if pinned || is_in_lease(age, self.ticks) => {
                        *phase = Phase::Started { number, leased: (!pinned).then_some(age), epoch: Epoch::default() };
                        state.history.latest_attempt = state.history.latest_attempt.max(number);
                    }
                    _ => *phase = Phase::Ended(End::Unstarted),
                }
            }
            Step::Renew(slot) => {
                claims[usize::from(slot)].asked.insert(0);
                state.renewals += 1;
            }
            Step::HearAnswer(slot, age, answer, given) => {
                let claim = &mut claims[usize::from(slot)];
                match (answer, &mut claim.phase) {
                    (Renewal::Live(mode), Phase::Started { leased, epoch, .. }) if is_current(given, *epoch) => {
                        (*leased, *epoch) = ((mode != Mode::Pinned).then(|| leased.unwrap_or(age).min(age)), given);
                        claim.repeated.extend((mode == Mode::Unpinning).then_some(given));
                    }
                    (Renewal::Dead, _) => {
                        state.history.killed_in_lease |= !self.is_frozen(claim);
                        claim.phase = Phase::Ended(End::Lost);
                    }
                    _ => {}
                }
            }
            Step::End(slot, end) => claims[usize::from(slot)].phase = Phase::Ended(end),
            Step::AppendExpiry(slot) => claims[usize::from(slot)].is_expiring = true,
            Step::AppendUnpin(slot) => claims[usize::from(slot)].is_unpinning = true,
            Step::Turn => {
                state.pins.set_lifting(!state.pins.is_lifting());
                state.turns += 1;
            }
            Step::Commit(proposal) => match (state.committed.apply(proposal), proposal) {
                (Some(grant), Proposal::Claim { slot, .. }) => {
                    claims[usize::from(slot)].grants.insert((grant.attempt, grant.pinned));
                    claims[usize::from(slot)].silence = 0;
                }
                (_, Proposal::Expire(slot)) => claims[usize::from(slot)].is_expiring = false,
                (_, Proposal::Unpin(slot)) => claims[usize::from(slot)].is_unpinning = false,
                (_, Proposal::Renewing(slot)) => claims[usize::from(slot)].unrenewed = None,
                _ => {}
            },
            Step::HearRenewal(slot, age) => {
                claims[usize::from(slot)].unconfirmed.insert(age);
                claims[usize::from(slot)].silence = 0;
            }
            Step::Answer(slot, age) => {
                let answer = state.committed.renewal(slot, claims[usize::from(slot)].is_expiring, state.pins);
                claims[usize::from(slot)].unconfirmed.remove(&age);
                claims[usize::from(slot)].answers.insert((age, answer, state.pins.epoch()));
            }
            Step::AnswerWhenDeposed(slot, age) => {
                let answer = state
                    .deposed
                    .as_ref()
                    .filter(|it| it.attempt(slot).is_some())
                    .map(|it| it.renewal(slot, false, Pins::new(0)));
                claims[usize::from(slot)].answers.extend(answer.map(|answer| (age, answer, Epoch::default())));
            }
            Step::Elect => {
                // No majority confirms a deposed steward, so without the break it has nothing more to say.
                state.deposed = Break::RenewWithoutQuorum.is_on().then(|| state.committed.clone());
                for claim in claims {
                    (claim.silence, claim.is_expiring, claim.is_unpinning) =
                        (*claim.unrenewed.get_or_insert(0), false, false);
                    claim.unconfirmed.clear();
                }
                state.elections += 1;
                state.pins = Pins::new(state.elections.into());
            }
        }
    }

    fn is_frozen(&self, claim: &Claim) -> bool {
        matches!(claim.phase, Phase::Started { leased: Some(age), .. } if !is_in_lease(age, self.ticks))
    }

    /// The numbers of the attempts whose processes run.
    fn executing(&self, state: &State) -> impl Iterator<Item = u32> {
        let unfrozen = state.claims.iter().filter(|claim| !self.is_frozen(claim));
        unfrozen.filter_map(|claim| if let Phase::Started { number, .. } = claim.phase { Some(number) } else { None })
    }
}
