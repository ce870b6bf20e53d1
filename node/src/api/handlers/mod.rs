//! The requests on the Unix socket. `server` routes each to its handler, which is given only the services that it needs.

mod changes;
mod client;
mod doctor;
mod drains;
mod jobs;
mod logins;
mod lookup;
mod membership;
mod rules;
mod server;
mod settings;
mod signals;
mod steps;
mod streams;
mod submit;

pub use server::{Server, Services};
