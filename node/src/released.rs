//! What format 1 stored must be read whole, and what nodes pass on must keep the fields of later releases.

use std::{any::type_name, fs};

use data_encoding::HEXLOWER;
use peerq_api::history;
use peerq_gossip::{Location, Member, MemberFact, Profile, State, WallTime, codec};
use peerq_model as model;
use peerq_placement::{
    Attempt, Shared,
    stored::{Change, LedgerState},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{fuzzing::noise::Noise, migration};

/// Random values of each variant of a type, as format 1 wrote them.
fn samples(name: &str) -> Vec<Vec<u8>> {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released/format-1/records.txt");
    let text = fs::read_to_string(path).unwrap();
    let named = text.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    let samples: Vec<Vec<u8>> = named.map(|hex| HEXLOWER.decode(hex.as_bytes()).unwrap()).collect();
    assert!(!samples.is_empty(), "there is no sample of {name}");
    samples
}

fn plain(value: &impl Serialize) -> Vec<u8> {
    bincode::serde::encode_to_vec(value, bincode::config::standard()).unwrap()
}

fn check_migrated<T: Serialize + DeserializeOwned>(name: &str) {
    for old in samples(name) {
        let hex = HEXLOWER.encode(&old);
        let value: T = migration::read(&old).unwrap_or_else(|error| panic!("{name} {hex}: {error}"));
        let reread: T = codec::decode_whole(&codec::encode(&value)).unwrap();
        // Written as format 1 would write it, the value differs only by the zeros of its new fields.
        let without_zeros = |bytes: &[u8]| Vec::from_iter(bytes.iter().copied().filter(|&byte| byte != 0));
        assert_eq!(without_zeros(&plain(&reread)), without_zeros(&old[1..]), "{name} {hex}");
    }
}

#[test]
fn every_sample_of_format_1_is_migrated_whole() {
    check_migrated::<MemberFact>("member-fact");
    check_migrated::<<Shared as State>::Fact>("fact");
    check_migrated::<model::Setting>("setting");
    check_migrated::<model::Amendment>("amendment");
    check_migrated::<model::Cause>("cause");
    check_migrated::<Change>("ledger-change");
    check_migrated::<LedgerState>("ledger");
    check_migrated::<Attempt>("start-record");
    check_migrated::<model::AttemptRecord>("attempt");
    check_migrated::<history::Entry>("history-entry");
    check_migrated::<model::Payload>("payload");
}

#[test]
fn a_migrated_submit_has_the_size_that_format_1_counted() {
    let submits = Vec::from_iter(samples("ledger-change").into_iter().filter(|change| change[1] == 0));
    assert!(!submits.is_empty());
    for change in submits {
        let entry = migration::entry(&[&[1], &plain(&WallTime(1 << 40))[..], &change[1..]].concat()).unwrap();
        let Change::Submit(info, payload, size) = entry.change else { panic!("it is no submit") };
        // The change is the format's number, a tag, the info and the payload. The info was counted with that number.
        assert_eq!(size, payload.size() + change.len() - 1 - plain(&payload).len(), "{info:?}");
    }
}

fn check_passed_on<T: Serialize + DeserializeOwned>() {
    let mut noise = Noise::new();
    let values = Vec::from_iter((0..2000).filter_map(|_| noise.value::<T>()).take(10));
    assert!(!values.is_empty(), "no {} was made", type_name::<T>());
    for value in values {
        // A struct's body is framed as bytes are. Zeros stand for the fields that it left off, and one more follows.
        let body: ByteBuf = codec::decode(&codec::encode(&value)).unwrap();
        let later = codec::encode(&ByteBuf::from([&body[..], &[0; 100], &[7]].concat()));
        assert_eq!(codec::encode(&codec::decode_whole::<T>(&later).unwrap()), later, "{}", type_name::<T>());
    }
}

#[test]
fn what_nodes_pass_on_keeps_an_added_field() {
    use model::*;
    macro_rules! check {
        ($($type:ty),*) => { $(check_passed_on::<$type>();)* };
    }
    check!(JobInfo, Request, Class, Needs, GpuNeeds, Payload, Summary, TaskPage, LedgerFact, Outcome, Usage);
    check!(Member, Profile, Location, Machine, Gpu, GpuReading, Load, Tenant, Rule, Guest, Maintenance);
}
