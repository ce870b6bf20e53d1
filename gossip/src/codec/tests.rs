use std::collections::BTreeMap;

use proptest::{collection::vec, prelude::*};
use serde::Deserialize;

use super::*;

/// Three releases of one struct, which nodes pass on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct First {
    name: String,
    unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Second {
    name: String,
    count: Option<u64>,
    unknown: Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Third {
    name: String,
    count: Option<u64>,
    key: [u8; 32],
    sizes: BTreeMap<u8, i32>,
    order: Later,
    unknown: Unknown,
}

/// Two releases of one message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Earlier {
    Ping,
    Stop { run: u64 },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
enum Later {
    #[default]
    Ping,
    Stop {
        run: u64,
        note: String,
    },
    Pause(u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Holder<T> {
    inner: T,
    unknown: Unknown,
}

/// Often zero, and sometimes too long for a length of one byte.
fn text() -> impl Strategy<Value = String> {
    prop_oneof![Just(String::new()), "[a\0é]{0,3}", "[a-z]{240,260}"]
}

fn third() -> impl Strategy<Value = Third> {
    let order = prop_oneof![
        Just(Later::Ping),
        (0..2u64, text()).prop_map(|(run, note)| Later::Stop { run, note }),
        (0..2u64).prop_map(Later::Pause),
    ];
    let sizes = proptest::collection::btree_map(0..2u8, -1..2, 0..2);
    (text(), proptest::option::of(0..2u64), 0..2u8, sizes, order).prop_map(|(name, count, byte, sizes, order)| Third {
        name,
        count,
        key: [byte; 32],
        sizes,
        order,
        unknown: Unknown::NONE,
    })
}

fn wins_tie<T: Serialize + PartialEq>(new: &T, held: &T) -> bool {
    supersedes((1, new), (1, held))
}

fn through<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Vec<u8> {
    encode(&decode_whole::<T>(bytes).unwrap())
}

proptest! {
    #[test]
    fn frames_round_trip(values in vec(third(), 0..4)) {
        prop_assert_eq!(read_frame::<Vec<Third>>(&mut &frame(&values)[..], 1 << 20).unwrap(), values);
    }

    #[test]
    fn earlier_releases_pass_a_value_on_unchanged(values in vec(third(), 0..4)) {
        let bytes = encode(&values);
        prop_assert_eq!(&through::<Vec<Second>>(&through::<Vec<First>>(&bytes)), &bytes);
    }

    #[test]
    fn an_earlier_release_edits_its_own_fields_and_keeps_the_rest(value in third(), name in text()) {
        let edited = First { name: name.clone(), ..decode(&encode(&value)).unwrap() };
        prop_assert_eq!(decode::<Third>(&encode(&edited)).unwrap(), Third { name, ..value });
    }

    #[test]
    fn a_missing_field_is_zero_and_takes_no_room(name in text()) {
        let bytes = encode(&First { name: name.clone(), ..First::default() });
        let later = Third { name, ..Third::default() };
        prop_assert_eq!(&encode(&later), &bytes);
        prop_assert_eq!(decode::<Third>(&bytes).unwrap(), later);
    }

    #[test]
    fn every_release_breaks_a_tie_the_same_way(one in third(), other in third()) {
        let seen = |value: &Third| decode::<First>(&encode(value)).unwrap();
        prop_assert_eq!(wins_tie(&one, &other), wins_tie(&seen(&one), &seen(&other)));
        prop_assert_eq!(wins_tie(&one, &other) != wins_tie(&other, &one), one != other);
    }

    #[test]
    fn a_cut_value_never_decodes(value in third(), cut: prop::sample::Index) {
        let bytes = encode(&value);
        prop_assert_eq!(decode::<Third>(&bytes[..cut.index(bytes.len())]), Err(DecodeError::CutShort));
    }

    #[test]
    fn whatever_damage_is_accepted_is_written_back_and_read_the_same(value in third(), at: prop::sample::Index, byte: u8) {
        let mut bytes = encode(&value);
        *at.get_mut(&mut bytes) = byte;
        if let Ok(damaged) = decode::<Third>(&bytes) {
            prop_assert_eq!(decode::<Third>(&encode(&damaged)).unwrap(), damaged);
        }
    }

    #[test]
    fn format_1_is_plain_bincode_without_the_later_fields(name in text(), count: Option<u64>, run: u64) {
        let old = (1u8, vec![(&name, count)], Earlier::Stop { run }, Earlier::Ping);
        let bytes = bincode::serde::encode_to_vec(old, bincode::config::standard()).unwrap();
        let read = decode_format_1(&bytes, |name, _| if name == "Third" { 2 } else { 1 });
        let stop = Later::Stop { run, note: String::new() };
        prop_assert_eq!(read, Ok((vec![Third { name, count, ..Third::default() }], stop, Later::Ping)));
    }
}

#[test]
fn a_new_field_is_skipped_in_a_message_and_never_in_what_is_passed_on() {
    let stop = |note: &str| Later::Stop { run: 7, note: note.into() };
    assert_eq!(decode(&encode(&(stop("why"), 9u8))), Ok((Earlier::Stop { run: 7 }, 9u8)));
    assert_eq!(decode_whole::<Earlier>(&encode(&stop("why"))), Err(DecodeError::Newer));
    assert_eq!(decode_whole(&encode(&stop(""))), Ok(Earlier::Stop { run: 7 }));
    let held = encode(&Holder { inner: stop("why"), unknown: Unknown::NONE });
    assert_eq!(decode::<Holder<Earlier>>(&held), Err(DecodeError::Newer));
}

#[test]
fn another_release_is_told_from_damage() {
    assert_eq!(decode::<Earlier>(&encode(&Later::Pause(1))), Err(DecodeError::Newer));
    assert_eq!(decode::<u8>(&[FORMAT + 1, 0]), Err(DecodeError::Newer));
    assert_eq!(decode::<u8>(&[FORMAT - 1, 0]), Err(DecodeError::Older));
    assert!(matches!(decode::<u8>(&[FORMAT, 0, 0]), Err(DecodeError::Damaged(_))));
}

#[test]
fn a_huge_claimed_length_is_refused() {
    let bytes = [FORMAT, 253, 255, 255, 255, 255, 255, 255, 255, 127];
    assert_eq!(decode::<String>(&bytes), Err(DecodeError::CutShort));
    assert_eq!(decode::<Vec<()>>(&bytes), Err(DecodeError::CutShort));
    assert!(read_frame::<u8>(&mut &[255u8, 255, 255, 255][..], 1024).is_err());
}

#[test]
fn a_small_message_cannot_fill_the_memory_with_zeros() {
    #[derive(Debug, Deserialize)]
    struct Large {
        _rows: Option<[[u64; 32]; 32]>,
    }
    assert!(decode::<Vec<Large>>(&encode(&vec![0u8; 100])).is_ok());
    let refusal = decode::<Vec<Large>>(&encode(&vec![0u8; 100_000])).unwrap_err();
    assert_eq!(refusal, DecodeError::Damaged("it is too large".into()));
}
