//! The file against a plain list of the same records.

use peerq_api::history::{Filter, Order};
use peerq_gossip::{NodeId, WallTime, codec::Unknown};
use peerq_model::{
    AttemptDetails, AttemptRecord, Cause, ClaimId, GpuUse, JobKey, JobLabel, JobNumber, LedgerId, Outcome, Position,
    Positions, Record, RecordBatch, Used,
};
use proptest::{collection::vec, prelude::*};

use super::{ArchiveFile, Reader, totals};
use crate::{
    cluster::calls::history::{List, Listing, Micros},
    history::{entries, hours},
};

const DAY_MS: u64 = 86_400_000;

/// Four cores, half used; an `a` at 50%; and a quarter of a `b`, whose use is not known.
pub fn attempt(claim: u64, started: u64, ended: u64) -> AttemptRecord {
    let whole = GpuUse { mem_mib: 400, mean_use_percent: Some(50.0), ..GpuUse::default() };
    let shared = GpuUse { mem_mib: 400, share_mib: Some(100), ..GpuUse::default() };
    let label = JobLabel {
        number: JobNumber(claim % 3),
        name: "train".into(),
        user: format!("user{}", claim % 2),
        account: None,
        partition: None,
        node_count: 1,
        workdir: Default::default(),
        submit_dir: None,
        unknown: Unknown::NONE,
    };
    let details = AttemptDetails {
        task: (!claim.is_multiple_of(3)).then_some(claim as u32),
        attempt: 1,
        started: WallTime(started),
        ended: WallTime(ended),
        span_ms: ended - started,
        cpus: 4,
        used: Used { cpu_ms: Some(2 * (ended - started)), ..Used::default() },
        gpus: vec![("a".into(), whole), ("b".into(), shared)],
        ..AttemptDetails::default()
    };
    let (job, outcome) =
        (JobKey { ledger: LedgerId(1), index: 1 }, Outcome { exit_code: Some(0), ..Cause::Exited.into() });
    AttemptRecord { job, label, runner: NodeId(9), claim: ClaimId(claim), outcome, details, unknown: Unknown::NONE }
}

fn at(number: u64) -> Position {
    Position { stream: 1, number }
}

fn add(file: &mut ArchiveFile, records: impl IntoIterator<Item = (u64, AttemptRecord)>) {
    let records = Vec::from_iter(records.into_iter().map(|(number, it)| (at(number), Record::Attempt(it.into()))));
    let positions = records.iter().map(|(position, _)| *position..position.next()).collect();
    file.add_records(&RecordBatch { positions, records }, &[]).unwrap();
}

fn reader(file: &ArchiveFile) -> Reader<'_> {
    Reader { connection: &file.connection, damaged: Positions::default() }
}

fn claims(file: &ArchiveFile, filter: &Filter, order: Order, count: usize) -> Vec<u64> {
    let (list, nodes, mut claims) = (List::Entries, Default::default(), Vec::new());
    let mut listing = Listing { list, filter: filter.clone(), nodes, viewer: None, from: None, order, count };
    loop {
        let (records, next) = reader(file).list(&listing).unwrap();
        claims.extend(records.into_iter().map(|record| entries::of_record(record).unwrap().ran_as.unwrap().1.0));
        if next.is_none() {
            return claims;
        }
        listing.from = next;
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(40))]

    #[test]
    fn usage_and_lists_agree_with_the_records_after_any_removal(
        spans in vec((0..4 * DAY_MS, prop_oneof![0..1000u64, 0..3 * DAY_MS]), 1..40),
        (removed, oldest, refreshes) in (0..40u64, 0..DAY_MS, 0..40),
        (since, until) in (0..3 * DAY_MS, prop_oneof![0..7 * DAY_MS, Just(u64::MAX)]),
        (user, job) in (prop::option::of(0..2), prop::option::of((0..3u64, prop::option::of(0..40u32)))),
    ) {
        let dir = tempfile::tempdir().unwrap();
        let mut file = ArchiveFile::open(dir.path()).unwrap();
        let mut all = Vec::from_iter((0..).zip(spans).map(|(claim, (from, span))| (claim, attempt(claim, from, from + span))));
        all.chunks(7).rev().for_each(|batch| add(&mut file, batch.to_vec()));
        file.remove(&Position::range(1, removed..removed + 3).into()).unwrap();
        while file.expire(WallTime(oldest)).unwrap() {}
        (0..refreshes).for_each(|_| drop(totals::refresh(&file.connection).unwrap()));
        all.retain(|(number, it)| !(removed..removed + 3).contains(number) && it.details.ended.0 >= oldest);
        all.sort_by_key(|(number, it)| (it.details.ended, *number));

        let (period, users) = (WallTime(since)..WallTime(until), Vec::from_iter(user.map(|user| format!("user{user}"))));
        let filter = Filter { since: period.start, until: period.end, users, ..Filter::default() };
        let kept = all.into_iter().map(|(_, record)| entries::of_attempt(record));
        let kept = Vec::from_iter(kept.filter(|entry| filter.admits_entry(entry) && since < until));
        let mut expected = hours::Totals::new();
        hours::add(&mut expected, kept.iter().flat_map(|entry| hours::of(entry, &period)));
        expected.retain(|_, sum| *sum != Micros::default());
        prop_assert_eq!(reader(&file).usage(&filter).unwrap(), expected);

        let filter = Filter { jobs: Vec::from_iter(job.map(|(number, task)| (JobNumber(number), task))), ..filter };
        let listed = kept.iter().filter(|entry| period.contains(&entry.ended) && filter.admits_entry(entry));
        let mut listed = Vec::from_iter(listed.map(|entry| entry.ran_as.unwrap().1.0));
        prop_assert_eq!(&claims(&file, &filter, Order::OldestFirst, 3), &listed);
        listed.reverse();
        prop_assert_eq!(claims(&file, &filter, Order::LatestFirst, 500), listed);
    }
}

#[test]
fn a_list_of_several_long_arrays_has_each_attempt_once_and_a_removal_takes_them_all() {
    let dir = tempfile::tempdir().unwrap();
    let mut file = ArchiveFile::open(dir.path()).unwrap();
    add(&mut file, (0..4500).map(|claim| (claim, attempt(claim, 0, claim / 10))));
    let filter = Filter { jobs: (0..3).map(|number| (JobNumber(number), None)).collect(), ..Filter::default() };
    assert_eq!(claims(&file, &filter, Order::LatestFirst, 500), Vec::from_iter((0..4500).rev()));
    file.remove(&Position::range(1, 1..Position::END).into()).unwrap();
    drop(file);
    let file = ArchiveFile::open(dir.path()).unwrap();
    assert_eq!((claims(&file, &filter, Order::LatestFirst, 9), file.coverage()), (vec![0], &(at(0)..at(1)).into()));
}

#[test]
fn of_two_records_of_one_attempt_the_lower_counts_in_either_order() {
    for order in [[(5, 1000), (9, 7000)], [(9, 7000), (5, 1000)]] {
        let dir = tempfile::tempdir().unwrap();
        let mut file = ArchiveFile::open(dir.path()).unwrap();
        order.into_iter().for_each(|(number, ended)| add(&mut file, [(number, attempt(1, 0, ended))]));
        let (_, Micros([attempts, .., core_held, _])) =
            reader(&file).usage(&Filter::default()).unwrap().pop_first().unwrap();
        assert_eq!((attempts, core_held, file.coverage().ranges().count()), (1, 4_000_000, 2));
    }
}

#[test]
fn a_damaged_record_is_named_and_never_passed_on_and_a_damaged_sum_is_worked_out_again() {
    let dir = tempfile::tempdir().unwrap();
    let mut file = ArchiveFile::open(dir.path()).unwrap();
    add(&mut file, (0..3).map(|claim| (claim, attempt(claim, 0, 1000))));
    let usage = reader(&file).usage(&Filter::default()).unwrap();
    file.connection.execute("UPDATE totals SET value = x'00'", []).unwrap();
    assert_eq!(reader(&file).usage(&Filter::default()).unwrap(), usage);

    file.connection
        .execute("UPDATE records SET value = CAST(replace(value, 'train', 'brain') AS BLOB) WHERE rowid = 2", [])
        .unwrap();
    let (batch, damaged) = file.read(&(at(0)..at(9)).into()).unwrap();
    assert_eq!((batch.records.len(), batch.positions.contains(at(1))), (2, false));
    let mut scrubber = reader(&file);
    assert_eq!((scrubber.check_after(0).unwrap(), &scrubber.damaged), (Some(3), &damaged));
    assert_eq!(damaged, (at(1)..at(2)).into());
}

#[test]
fn a_second_record_of_an_attempt_is_asked_for_again_when_the_first_is_damaged() {
    let dir = tempfile::tempdir().unwrap();
    let mut file = ArchiveFile::open(dir.path()).unwrap();
    add(&mut file, [(0, 5), (1, 6), (2, 7), (3, 6)].map(|(number, claim)| (number, attempt(claim, 0, 1000))));
    file.remove(&file.with_later_gaps(&(at(1)..at(2)).into()).unwrap()).unwrap();
    assert_eq!(*file.coverage(), Positions::from_iter([at(0)..at(1), at(2)..at(3)]));
    add(&mut file, [(3, attempt(6, 0, 1000))]);
    assert_eq!(file.read(&(at(0)..at(9)).into()).unwrap().0.records.len(), 3);
}
