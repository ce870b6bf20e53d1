//! The tasks that keep a supervisor running, and pass what it says on to the peer, the devices and the suspensions.

mod connection;
mod events;
mod watchdog;

pub use connection::{SUPERVISE_VERB, keep_connected};
pub use events::SupervisorEvents;
pub use watchdog::watch_for_stalls;
