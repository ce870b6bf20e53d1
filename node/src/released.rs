//! Every message and record that a release wrote must read the same in each later one.
//!
//! `PEERQ_RECORD=1` adds samples of the types and variants that have none. Those that are there stay for good.

use std::{collections::BTreeMap, env, fs, sync::Arc};

use data_encoding::HEXLOWER;
use peerq_api::history::Entry;
use peerq_gossip::{MemberFact, State, codec};
use peerq_placement::{Attempt, Setting, Shared, inspect, model, wire};
use peerq_supervisor::{protocol, step};
use rand::{Rng, SeedableRng, rngs::StdRng};
use serde::{Serialize, de::DeserializeOwned};

use crate::cluster::{calls, guests, join};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/released/format-1/messages.txt");
/// More than any of these types has. For a struct they are values of its first field.
const MAX_VARIANTS: u8 = 64;
const SAMPLES_EACH: usize = 2;
const MAX_SAMPLE_BYTES: usize = 800;

/// The encodings of each named type.
struct Samples(BTreeMap<String, Vec<Vec<u8>>>);

impl Samples {
    fn read() -> Self {
        let mut samples = Self(BTreeMap::new());
        for (name, hex) in fs::read_to_string(PATH).unwrap().lines().filter_map(|line| line.split_once(' ')) {
            samples.0.entry(name.into()).or_default().push(HEXLOWER.decode(hex.as_bytes()).unwrap());
        }
        samples
    }

    fn check_enum<T: Serialize + DeserializeOwned>(&mut self, name: &str) {
        self.check::<T>(name, MAX_VARIANTS);
    }

    fn check_struct<T: Serialize + DeserializeOwned>(&mut self, name: &str) {
        self.check::<T>(name, 3);
    }

    fn check<T: Serialize + DeserializeOwned>(&mut self, name: &str, variants: u8) {
        let mut samples = self.0.remove(name).unwrap_or_default();
        if env::var_os("PEERQ_RECORD").is_some() {
            let is_new = |variant: &u8| samples.iter().all(|bytes| bytes.get(1) != Some(variant));
            let new: Vec<Vec<u8>> = (0..variants).filter(is_new).flat_map(richest::<T>).collect();
            let lines: String = new.iter().map(|bytes| format!("{name} {}\n", HEXLOWER.encode(bytes))).collect();
            fs::write(PATH, fs::read_to_string(PATH).unwrap() + &lines).unwrap();
            samples.extend(new);
        }
        assert!(!samples.is_empty(), "there is no sample of {name}");
        for bytes in samples {
            let hex = HEXLOWER.encode(&bytes);
            let value: T = codec::decode(&bytes).unwrap_or_else(|error| panic!("{name} {hex}: {error}"));
            assert_eq!(HEXLOWER.encode(&codec::encode(&value)), hex, "{name} is no longer written as it was");
        }
    }
}

/// The longest of some random values, as those leave the fewest lists and options empty.
fn richest<T: Serialize + DeserializeOwned>(variant: u8) -> Vec<Vec<u8>> {
    let mut random = StdRng::seed_from_u64(variant.into());
    let mut grown: Vec<Vec<u8>> =
        (0..30).filter_map(|_| grow::<T>(variant, &mut random)).map(|it| codec::encode(&it)).collect();
    grown.sort_by_key(|bytes| (std::cmp::Reverse(bytes.len()), bytes.clone()));
    grown.dedup();
    grown.truncate(SAMPLES_EACH);
    grown
}

/// Adds a byte at a time, and takes it back if the decoder refuses it.
fn grow<T: DeserializeOwned>(variant: u8, random: &mut StdRng) -> Option<T> {
    let mut bytes = vec![codec::FORMAT, variant];
    for _ in 0..MAX_SAMPLE_BYTES {
        match codec::decode(&bytes) {
            Ok(value) => return Some(value),
            Err(error) if error.to_string().contains("UnexpectedEnd") => {}
            Err(_) if bytes.len() == 2 => return None,
            Err(_) => drop(bytes.pop()),
        }
        let is_small = random.random_bool(0.95);
        bytes.push(random.random_range(if is_small { 0..3 } else { 3..12 }));
    }
    None
}

#[test]
fn every_released_sample_is_read_and_written_back_the_same() {
    let mut samples = Samples::read();
    samples.check_enum::<wire::Message>("peer-message");
    samples.check_enum::<peerq_gossip::Message>("gossip");
    samples.check_enum::<wire::KeeperMessage>("keeper-message");
    samples.check_enum::<wire::Ask>("ask");
    samples.check_enum::<wire::Tell>("tell");
    samples.check_enum::<MemberFact>("member-fact");
    samples.check_enum::<<Shared as State>::Fact>("fact");
    samples.check_enum::<Setting>("setting");
    samples.check_enum::<model::Amendment>("amendment");
    samples.check_enum::<model::Cause>("cause");
    samples.check_enum::<inspect::Change>("ledger-change");
    samples.check_struct::<inspect::LedgerState>("ledger");
    samples.check_struct::<Attempt>("start-record");
    samples.check_struct::<model::AttemptRecord>("attempt");
    samples.check_struct::<Entry>("history-entry");

    samples.check_struct::<peerq_net::Ticket>("ticket");
    samples.check_enum::<join::JoinRequest>("application");
    samples.check_struct::<join::Welcome>("admission");
    samples.check_enum::<guests::Greeting>("greeting");
    samples.check_enum::<calls::Request>("call");
    samples.check_struct::<calls::FoundAttempt>("found");
    samples.check_struct::<calls::Checkup>("checkup");
    samples.check_struct::<Arc<model::Payload>>("payload");
    // A guest speaks this to a member, which may be of another release.
    samples.check_enum::<peerq_api::request::AnyRequest>("request");

    // A supervisor outlives the upgrade of its daemon.
    samples.check_enum::<protocol::Open>("supervisor-open");
    samples.check_enum::<protocol::Command>("supervisor-command");
    samples.check_enum::<protocol::Event>("supervisor-event");
    samples.check_enum::<protocol::ToJob>("to-job");
    samples.check_enum::<protocol::FromJob>("from-job");
    samples.check_enum::<protocol::FromFile>("from-file");
    samples.check_enum::<step::ToRanks>("to-ranks");
    samples.check_enum::<step::FromRanks>("from-ranks");
    assert_eq!(samples.0.into_keys().collect::<Vec<_>>(), [""; 0], "these samples were not checked");
}
