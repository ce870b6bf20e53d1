//! What the supervisor forks for: everything that may hang, or must be done as a user.

pub mod account;
mod bundle;
pub mod job;
pub mod limits;
mod lines;
mod login;
mod mpi;
pub mod output;
pub mod prefork;
mod program;
mod ranks;
pub mod reader;
mod routes;
pub mod scratch;
pub mod step_meter;
mod step_runner;
pub mod subprocess;
pub mod tail;
pub mod unpacker;

pub use program::STANDARD_PATH;
