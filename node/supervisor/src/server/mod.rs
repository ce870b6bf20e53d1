//! The supervisor's process. `event_loop` and `connections` drive the runs, and a run acts on the `context`.

mod clock;
mod connections;
mod context;
mod control;
mod event_loop;
mod finish;
mod readers;
mod run;
mod step_records;
mod step_runners;
mod steps;

pub use clock::time_before_warning;
pub use control::MAX_WAITING_SIGNALS;
pub use event_loop::{IDLE_LIMIT, main};
