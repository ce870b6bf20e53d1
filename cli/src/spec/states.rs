//! The names of job states: Peerq's own, and Slurm's.

use peerq_model::{Error, JobState, Result};

/// Each with Slurm's long and short names.
pub const STATES: [(JobState, &str, &str); 9] = [
    (JobState::Pending, "PENDING", "PD"),
    (JobState::Running, "RUNNING", "R"),
    (JobState::Suspended, "SUSPENDED", "S"),
    (JobState::Completed, "COMPLETED", "CD"),
    (JobState::Failed, "FAILED", "F"),
    (JobState::Cancelled, "CANCELLED", "CA"),
    (JobState::Timeout, "TIMEOUT", "TO"),
    (JobState::OutOfMemory, "OUT_OF_MEMORY", "OOM"),
    (JobState::Lost, "NODE_FAIL", "NF"),
];

/// What `--state` asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WantedState {
    Is(JobState),
    /// An attempt that was stopped so as to go on later. No job is in this state.
    Requeued,
}

pub fn parse_state(text: &str) -> Result<WantedState> {
    let word = text.trim().to_uppercase().replace(['-', ' '], "_").replace("CANCELED", "CANCELLED");
    let is_named = |(state, long, short): &&(JobState, &str, &str)| {
        word == *long || word == *short || word.eq_ignore_ascii_case(&state.to_string())
    };
    match STATES.iter().find(is_named) {
        Some((state, ..)) => Ok(WantedState::Is(*state)),
        None if word == "REQUEUED" || word == "RQ" => Ok(WantedState::Requeued),
        None => {
            let names = STATES.map(|(state, ..)| state.to_string()).join(", ");
            Err(Error::invalid(format!("a state is one of {names} and requeued")))
        }
    }
}

/// The states that a job can be in while it, or one of its tasks, is in one of these. Empty means any.
pub fn states_of_jobs(of_tasks: &[JobState]) -> Vec<JobState> {
    if of_tasks.is_empty() || of_tasks.contains(&JobState::Completed) {
        return Vec::new();
    }
    let may_have_ended = of_tasks.iter().any(|state| state.is_final());
    let all = STATES.iter().map(|(state, ..)| *state);
    all.filter(|state| !state.is_final() || (may_have_ended && *state != JobState::Completed)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_state_has_several_spellings() {
        let read = |text| parse_state(text).ok();
        assert_eq!(
            ["out-of-memory", "oom", "Out_Of_Memory"].map(read),
            [Some(WantedState::Is(JobState::OutOfMemory)); 3]
        );
        assert_eq!(["LOST", "node_fail", " nf"].map(read), [Some(WantedState::Is(JobState::Lost)); 3]);
        assert_eq!(["canceled", "Cancelled", "CA"].map(read), [Some(WantedState::Is(JobState::Cancelled)); 3]);
        assert_eq!(["rq", "", "fail"].map(read), [Some(WantedState::Requeued), None, None]);
    }
}
