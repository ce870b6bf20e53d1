//! Whatever happens to the files, the store is whole, or it says that it is not.

use std::{fs, path::Path};

use peerq_gossip::journal::Records;
use proptest::prelude::*;

use super::{LARGE_RECORD_BYTES, Store, tests::commit};

const FILES: [&str; 3] = ["store.db", "store.db-wal", "store.db-mark"];
const COMMITS: usize = 6;

type Files = [Vec<u8>; 3];

#[derive(Debug, PartialEq)]
enum Found {
    Whole(Records),
    Lossy,
    Corrupt,
}

/// The files after each commit, as a crash would leave them, and at last as an orderly stop does.
fn history() -> Vec<Files> {
    let dir = tempfile::tempdir().unwrap();
    let read = |dir: &Path| FILES.map(|file| fs::read(dir.join(file)).unwrap_or_default());
    let mut store = Store::create(dir.path(), "note", |_| 7u8).unwrap();
    store.count_commits([9; 16]).unwrap();
    let mut history = Vec::new();
    for count in 0..COMMITS {
        let value = "x".repeat(if count % 2 == 0 { 10 } else { LARGE_RECORD_BYTES + 1 });
        commit(&store, &[(&count.to_string(), Some(&value))]);
        history.push(read(dir.path()));
    }
    drop(store);
    history.push(read(dir.path()));
    history
}

fn open(files: &Files) -> Found {
    let dir = tempfile::tempdir().unwrap();
    FILES.iter().zip(files).for_each(|(file, bytes)| fs::write(dir.path().join(file), bytes).unwrap());
    let found = Store::open(dir.path()).and_then(|store| {
        let mut store = store.unwrap();
        assert_eq!(store.note::<u8>("note")?, Some(7));
        Ok(if store.count_commits([9; 16])?.is_some() { Found::Lossy } else { Found::Whole(store.records()?) })
    });
    found.unwrap_or(Found::Corrupt)
}

fn flip(bytes: &mut [u8], bit: usize) {
    bytes[bit / 8] ^= 1 << (bit % 8);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(64))]

    #[test]
    fn a_flipped_bit_or_a_cut_in_the_log_is_noticed(place: prop::sample::Index, is_cut: bool) {
        let mut files = history().swap_remove(COMMITS - 1);
        let bit = place.index(files[1].len() * 8);
        if is_cut { files[1].truncate(bit / 8) } else { flip(&mut files[1], bit) }
        prop_assert!(!matches!(open(&files), Found::Whole(_)));
    }

    #[test]
    fn after_a_power_cut_the_log_alone_shows_damage_before_its_last_commit(place: prop::sample::Index) {
        let history = history();
        let mut files = history[COMMITS - 1].clone();
        files[2].clone_from(&history[0][2]);
        flip(&mut files[1], place.index(history[COMMITS - 2][1].len() * 8));
        prop_assert!(!matches!(open(&files), Found::Whole(_)));
    }

    #[test]
    fn a_torn_last_commit_raises_no_alarm(place: prop::sample::Index, is_cut: bool, lag in 0..COMMITS - 1) {
        let history = history();
        let (before, mut files) = (&history[COMMITS - 2], history[COMMITS - 1].clone());
        files[2].clone_from(&history[lag][2]);
        let byte = before[1].len() + place.index(files[1].len() - before[1].len());
        if is_cut { files[1].truncate(byte) } else { flip(&mut files[1], byte * 8) }
        prop_assert_eq!(open(&files), open(before));
    }

    /// The cells are at the end of a page, and what points to them is at its start.
    #[test]
    fn a_flipped_bit_in_the_main_file_or_the_mark_is_noticed_or_harmless(
        flips in prop::collection::vec((any::<prop::sample::Index>(), -800..160isize), 8),
    ) {
        let whole = history().swap_remove(COMMITS);
        let expected = open(&whole);
        for (place, offset) in flips {
            let (mut files, bits) = (whole.clone(), whole[0].len() * 8);
            flip(&mut files[0], (place.index(bits >> 15) << 15).wrapping_add_signed(offset) % bits);
            let found = open(&files);
            prop_assert!(found == expected || !matches!(found, Found::Whole(_)));
            let mut files = whole.clone();
            flip(&mut files[2], place.index(whole[2].len() * 8));
            prop_assert_eq!(&open(&files), &expected);
        }
    }
}
