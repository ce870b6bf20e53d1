//! The requests on the Unix socket. `server` routes each to a handler, which gets only the services that it needs.

mod admin;
mod attempts;
mod audit;
mod backup;
mod changes;
mod client;
mod details;
mod doctor;
mod drains;
mod jobs;
mod leave;
mod list;
mod logins;
mod lookup;
mod membership;
mod rerun;
mod rule_warnings;
mod running;
mod server;
mod settings;
mod signals;
mod steps;
mod streams;
mod submit;
mod update;

pub use server::{Server, Services};
