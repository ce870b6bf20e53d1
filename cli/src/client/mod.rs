//! Finds the node on this machine, and makes typed calls to it.

mod calls;
mod daemon;
mod records;

pub use self::{
    calls::{Queue, USER_NAME, is_own},
    daemon::{ANSWER_LIMIT, Daemon, SYSTEM_DIR},
    records::{LISTED_JOBS, LastAttempt, LastAttempts, MAX_LISTED, latest_entries},
};
