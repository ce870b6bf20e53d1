//! Reads format 1's values as today's types.

use peerq_gossip::codec::{self, DecodeError};
use serde::{Serialize, de::DeserializeOwned};

/// How many fields these stored types had in format 1. Those that are not listed have gained none.
const FIELD_COUNTS: &[(&str, usize)] = &[
    ("Attempt", 16),
    ("Class", 10),
    ("Dependency", 3),
    ("Ending", 5),
    ("Eviction", 4),
    ("Identity", 9),
    ("Job", 25),
    ("Layout", 4),
    ("LedgerState", 11),
    ("LiveAttempt", 7),
    ("Machine", 7),
    ("Needs", 9),
    ("Opening", 3),
    ("Pause", 2),
    ("Profile", 6),
    ("Request", 26),
    ("Rule", 16),
    ("Submit", 2),
    ("Summary", 22),
    ("Tenant", 12),
    ("Update", 4),
];

pub type Converted<T = Vec<u8>> = Result<T, DecodeError>;

pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Converted<T> {
    let field_count = |name: &str, today: usize| {
        FIELD_COUNTS.iter().find(|(grown, _)| *grown == name).map_or(today, |&(_, count)| count.min(today))
    };
    codec::decode_format_1(bytes, field_count).map_err(|error| match error {
        // No later release wrote format 1.
        DecodeError::Newer => DecodeError::Damaged("it holds an unknown kind of value".into()),
        error => error,
    })
}

pub fn convert<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Converted {
    read::<T>(bytes).map(|value| codec::encode(&value))
}
