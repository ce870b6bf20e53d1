//! The transport between nodes: libp2p, with Noise and Yamux, on one TCP port.
//!
//! It carries bytes and knows nothing of what they mean. Every connection is authenticated by node key. A stranger
//! can ask to join or to visit, and nothing else: it gets no link, no call and no broadcast. Nor does a guest.

mod calls;
mod frames;
mod identity;
mod keepalive;
mod links;
mod members_only;
mod muxer;
mod net;
mod outsiders;
mod resolver;
mod resumable;
mod routes;
mod service;
mod streams;
mod ticket;
mod transport;

pub use self::{
    calls::within_open_files,
    frames::{read_frame, write_frame},
    identity::{Contact, MAX_ADDRESSES, Secret},
    net::{Caller, Directory, Event, Net},
    outsiders::MAX_STRANGER_STREAMS,
    resolver::resolve,
    resumable::ResumableStream,
    routes::Search,
    streams::Stream,
    ticket::{MAX_TICKET_BYTES, Ticket},
};
