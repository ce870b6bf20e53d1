//! Sends the supervisor commands about one attempt, and waits for its answers.

use std::{cell::Cell, rc::Rc, time::Duration};

use peerq_model::{ClaimId, Result};
use peerq_placement::Attempt;
use peerq_supervisor::protocol::Command;

use crate::{core::Core, execution::supervisor::Supervisor};

/// A command is lost if the supervisor is away just then.
pub const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Suspended,
    Resumed,
    Weighed { held_bytes: u64 },
}

/// The attempt has ended, or is about to.
pub struct Ended;

/// An attempt that is being suspended or resumed.
pub struct Control {
    pub claim: ClaimId,
    pub core: Core,
    pub supervisor: Rc<Supervisor>,
    /// What the supervisor last said of it.
    pub answer: Rc<Cell<Option<Answer>>>,
}

impl Control {
    pub fn read<T>(&self, look: impl FnOnce(&Attempt) -> T) -> Result<T, Ended> {
        self.core
            .read(|peer| peer.runner().attempt(self.claim).filter(|it| it.outcome.is_none()).map(look).ok_or(Ended))
    }

    pub async fn freeze(&self) -> Result<(), Ended> {
        self.ask(&Command::Suspend { run: self.claim.0 }, |answer| (answer == Answer::Suspended).then_some(())).await
    }

    /// Repeats the command until `pick` accepts an answer.
    pub async fn ask<T>(&self, command: &Command, pick: impl Fn(Answer) -> Option<T>) -> Result<T, Ended> {
        self.answer.set(None);
        let heard = || self.answer.get().and_then(&pick);
        loop {
            self.read(|_| ())?;
            self.supervisor.queue(command);
            self.supervisor.flush();
            self.core.wait_until(REPEAT_INTERVAL, || heard().is_some()).await;
            if let Some(answer) = heard() {
                return Ok(answer);
            }
        }
    }
}
