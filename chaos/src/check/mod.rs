//! Judges a run of real processes by what clients were told and what the jobs wrote. It reads no store and no log.

mod history;
mod progress;
mod records;
mod rules;
#[cfg(test)]
mod tests;
mod timeline;

pub use history::{
    Account, Answer, Fault, FaultKind, History, Job, Ledger, Micros, Mode, Reply, Row, Run, SECOND, Status, Submit,
    Survey,
};
pub use progress::is_conclusive;
pub use rules::{Rule, Violation, check};
pub use timeline::draw;
