//! The requests on the Unix socket. `server` routes each to a handler, which gets only the services that it needs.

mod changes;
mod client;
mod doctor;
mod drains;
mod jobs;
mod logins;
mod lookup;
mod membership;
mod server;
mod settings;
mod steps;
mod streams;
mod submit;

pub use server::{Server, Services};
