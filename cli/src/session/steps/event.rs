//! What the threads of a step tell the main one.

use peerq_model::Error;
use peerq_supervisor::step::FromRanks;

/// A node is named by its index in the step.
pub enum Event {
    Message(usize, FromRanks),
    Lost(usize, Error),
    OutputFailed(std::io::Error),
    Signal {
        number: i32,
        has_reached_ranks: bool,
    },
    /// `None` is the end.
    Input(Option<Vec<u8>>),
    /// The person at the terminal has typed the escape.
    Detached,
}
