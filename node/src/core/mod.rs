//! The driver, which owns the peer, and the handle through which every service reads it and sends it inputs.

pub mod clock;
mod driver;
mod handle;

pub use driver::{Driver, Journal};
pub use handle::{Core, STOP_LIMIT};
