//! Finds the node on this machine, and makes typed calls to it.

mod calls;
mod daemon;

pub use self::{
    calls::{Queue, USER_NAME, is_own},
    daemon::{ANSWER_LIMIT, Daemon, SYSTEM_DIR},
};
