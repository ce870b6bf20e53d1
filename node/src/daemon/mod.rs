//! The top layer: it builds the services, connects them, and carries out the peer's effects.

mod boot;
mod dispatch;
mod event_loop;
mod guest;

pub use boot::{Enrolment, enrol, run};
