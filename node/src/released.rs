//! What format 1 stored must be read whole, and what nodes pass on must keep the fields of later releases.

use std::{any::type_name, fs};

use data_encoding::HEXLOWER;
use peerq_gossip::{Location, Member, MemberFact, Profile, State, WallTime, codec};
use peerq_model as model;
use peerq_placement::{
    Attempt, Shared,
    stored::{Change, Entry, LedgerState},
};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{
    fuzzing::noise::Noise,
    migration::{self, HistoryRow, WholePayload},
    payloads::{BlobFiles, BlobKey},
};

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
    check_migrated::<Change<WholePayload>>("ledger-change");
    check_migrated::<LedgerState<WholePayload>>("ledger");
    check_migrated::<Attempt>("start-record");
    check_migrated::<model::EndedAttempt>("attempt");
    check_migrated::<HistoryRow>("history-entry");
    check_migrated::<WholePayload>("payload");
}

#[test]
fn a_migrated_submit_has_the_size_that_format_1_counted_and_the_same_bytes_on_every_keeper() {
    let submits = Vec::from_iter(samples("ledger-change").into_iter().filter(|change| change[1] == 0));
    assert!(!submits.is_empty());
    for change in submits {
        let old = [&[1], &plain(&WallTime(1 << 40))[..], &change[1..]].concat();
        let [new, on_another] =
            [(); 2].map(|()| migration::entry(&old, &BlobFiles::new(tempfile::tempdir().unwrap().path())).unwrap());
        assert_eq!(new, on_another);
        let Change::Submit(info, _, size) = codec::decode_whole::<Entry>(&new).unwrap().change else { panic!() };
        let Change::<WholePayload>::Submit(_, payload, _) = migration::read(&change).unwrap() else { panic!() };
        // The change is the format's number, a tag, the info and the payload. The info was counted with that number.
        assert_eq!(size, payload.size() + change.len() - 1 - plain(&payload).len(), "{info:?}");
    }
}

#[test]
fn a_migrated_payload_comes_back_from_its_blobs() {
    let dir = tempfile::tempdir().unwrap();
    let blobs = BlobFiles::new(dir.path());
    for sample in samples("payload") {
        let old: WholePayload = migration::read(&sample).unwrap();
        let (reference, _) = migration::import(&old, &blobs, 1000, WallTime(0)).unwrap();
        let read = |blob| blobs.read(BlobKey::named_by(1000, &reference).find(|key| key.blob == blob).unwrap());
        let model::Payload { command, inherited, bundle, .. } = reference.join(read).unwrap();
        assert!(command == old.command && inherited.environment == old.environment);
        assert_eq!((inherited.umask, inherited.open_files), (old.umask, old.open_files));
        assert_eq!(bundle.is_none(), old.bundle.is_empty());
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
    check!(JobInfo, Request, Class, Needs, GpuNeeds, PayloadRef, Inherited);
    check!(Summary, TaskPage, LedgerFact, Outcome, Usage);
    check!(AttemptRecord, JobLabel, AttemptDetails, StepRecord, JobRecord, AuditRecord);
    check!(
        Member,
        Profile,
        Location,
        Machine,
        Gpu,
        GpuReading,
        Load,
        Tenant,
        Rule,
        Guest,
        Maintenance,
        UserGroup,
        GpuTime
    );
}
