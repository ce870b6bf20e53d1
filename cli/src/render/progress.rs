//! How far an array has come.

use std::time::Duration;

use peerq_api::{ArrayView, units::duration_text};
use peerq_placement::model::JobState;

/// So many columns, filled in proportion. It is empty only at none, and full only at all.
pub fn bar(part: u64, whole: u64, width: usize) -> String {
    let filled = (u128::from(part.min(whole)) * width as u128 / u128::from(whole.max(1))) as usize;
    let filled = filled.max((part > 0).into()).min(width);
    "█".repeat(filled) + &"░".repeat(width - filled)
}

pub fn ended_tasks(array: &ArrayView) -> u32 {
    array.states.iter().filter(|(state, _)| state.is_final()).map(|(_, count)| count).sum()
}

/// The estimate goes by the tasks that ended while it `watched`, which were not among the `ended_before`.
pub fn progress(array: &ArrayView, watched: Duration, ended_before: u32) -> String {
    let (ended, of) = (ended_tasks(array), |state| array.states.get(&state).copied().unwrap_or(0));
    let mut line = format!(
        "{} {ended}/{}, {} running",
        bar(ended.into(), array.count.into(), 24),
        array.count,
        of(JobState::Running)
    );
    if ended > of(JobState::Completed) {
        line += &format!(", {} not completed", ended - of(JobState::Completed));
    }
    if ended > ended_before && ended < array.count {
        let left = watched.as_secs_f64() * f64::from(array.count - ended) / f64::from(ended - ended_before);
        line += &format!(", about {} left", duration_text(left.ceil() as u64));
    }
    line
}
