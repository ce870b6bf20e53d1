//! An attempt on several nodes. Each node's part has its own claim and lease, and the attempt is over only when every
//! part is, so promise 2 holds for it as for any other.

use peerq_gossip::WallTime;

use super::{AttemptKey, Gang, Job, Severity};
use crate::model::{Cause, Class, JobState, LiveAttempt, Outcome};

impl Job {
    pub fn grant_gang(&mut self, parts: &[AttemptKey], class: &Class, pinned: bool, at: WallTime) {
        let Some((place, number)) = self.next_task(class) else { return };
        parts.iter().for_each(|&key| self.add_attempt(key, (place, number), pinned, at));
        self.gangs.insert(place, Gang { number, parts: parts.into(), verdict: None });
    }

    pub fn peers(&self, place: u32) -> &[AttemptKey] {
        self.gangs.get(&place).map_or(&[], |gang| &gang.parts)
    }

    pub fn is_halting(&self, place: u32) -> bool {
        self.gangs.get(&place).is_some_and(|gang| gang.verdict.is_some())
    }

    /// Why an attempt's script was stopped, if that was for the ending of another of its parts.
    pub fn halted_for(&self, key: AttemptKey) -> Option<&Cause> {
        let place = self.attempts.get(&key)?.place;
        let gang =
            self.gangs.get(&place).filter(|gang| gang.parts.first() == Some(&key) && !self.is_cancelled(place))?;
        gang.verdict.as_ref().map(|(_, outcome)| &outcome.cause)
    }

    /// Its script has completed, so a silent part holds up nothing that could overlap with it.
    pub(super) fn has_completed(&self, place: u32) -> bool {
        self.gangs.get(&place).is_some_and(|gang| matches!(gang.verdict, Some((Severity::Completed, _))))
    }

    /// Takes a part's ending, and returns the whole attempt's once this was its last part.
    pub(super) fn end_part(&mut self, part: &LiveAttempt, outcome: Outcome) -> Option<Outcome> {
        let is_cancelled = self.is_cancelled(part.place);
        let Some(gang) = self.gangs.get_mut(&part.place) else { return Some(outcome) };
        let is_first = gang.parts.first() == Some(&(part.runner, part.claim));
        let (severity, outcome) = match outcome.cause {
            _ if is_first && outcome.cause.nothing_ran() => (Severity::ScriptNeverRan, outcome),
            _ if is_first && outcome.state() == JobState::Completed => (Severity::Completed, outcome),
            Cause::Lost => (Severity::NodeLost, outcome),
            Cause::Requeued(_) => (Severity::Requeued, outcome),
            Cause::OutOfMemory { .. } | Cause::TimeLimit | Cause::Policy(_) => (Severity::LimitBroken, outcome),
            Cause::Exited | Cause::Signal(_) if is_first => (Severity::ScriptFailed, outcome),
            // A runner can hear of a cancel before the ledger does. Nothing else stops the first part to end.
            Cause::Cancelled if gang.verdict.is_none() || (is_first && is_cancelled) => {
                (Severity::ScriptFailed, outcome)
            }
            _ => (Severity::Halted, Cause::Lost.into()),
        };
        if gang.verdict.as_ref().is_none_or(|(held, _)| *held < severity || (*held == severity && is_first)) {
            gang.verdict = Some((severity, outcome));
        }
        if gang.parts.iter().any(|key| self.attempts.contains_key(key)) {
            return None;
        }
        gang.verdict.as_ref().map(|(_, outcome)| outcome.clone())
    }
}
