//! Small slices of the measures of scale. Nothing here depends on how fast the test runs.

use peerq_chaos::scale::{finished::finish, measure};
use peerq_gossip::LARGE_CLUSTER;

#[test]
fn a_large_cluster_gossips_cheaply_and_starts_jobs_without_a_herd() {
    let figures = measure(LARGE_CLUSTER + 1, 60, 0).unwrap();
    assert_eq!(figures.misses(), [""; 0]);
    assert!(figures.idle.max_connections <= 32, "{}", figures.idle.max_connections);
    assert!(figures.steady.bytes_each < 15_000.0, "{}", figures.steady.bytes_each);
    assert!(figures.steady.waits_ms[1] < 200, "{:?}", figures.steady.waits_ms);
}

#[test]
fn of_many_finished_jobs_only_the_latest_are_kept() {
    let jobs = finish(12_000, false).unwrap().jobs();
    assert!((2_000 - 1024..=2_000).contains(&jobs), "{jobs}");
}
