//! Feeds noise to the decoder of everything that a node reads from its port, its sockets or a ticket.

#[path = "../../tests/support/noise.rs"]
pub mod noise;

use std::any::type_name;

use peerq_api::{Frame, request};
use peerq_gossip::codec;
use peerq_supervisor::protocol::{Command, Event, Open, ToJob};
use serde::{Serialize, de::DeserializeOwned};

use self::noise::Noise;
use crate::cluster::{calls, guests::Greeting, join};

const TRIES: usize = 500;

/// Nothing panics or aborts, and whatever is accepted is written back in a form that reads the same.
fn check<T: Serialize + DeserializeOwned>() {
    let mut noise = Noise::new();
    let accepted: Vec<T> = (0..TRIES).filter_map(|_| codec::decode(&noise.damaged::<T>()?).ok()).collect();
    assert!((5..TRIES).contains(&accepted.len()), "{} took {} of {TRIES}", type_name::<T>(), accepted.len());
    for bytes in accepted.iter().map(codec::encode) {
        assert_eq!(codec::encode(&codec::decode::<T>(&bytes).unwrap()), bytes);
    }
}

#[test]
fn what_comes_over_the_wire_is_read_or_refused() {
    check::<peerq_placement::wire::Message>();
    check::<calls::Request>();
    check::<join::JoinRequest>();
    check::<join::Welcome>();
    check::<Greeting>();
    check::<peerq_net::Ticket>();
}

#[test]
fn what_comes_over_a_socket_is_read_or_refused() {
    check::<request::AnyRequest>();
    check::<Frame<request::ChangeJobs>>();
    check::<Frame<request::Submit>>();
    check::<Frame<request::Logs>>();
    check::<Frame<request::GetAudit>>();
    check::<Open>();
    check::<Command>();
    check::<Event>();
    check::<ToJob>();
}
