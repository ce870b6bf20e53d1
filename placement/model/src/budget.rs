//! GPU time in a rolling period.

use std::{collections::BTreeMap, time::Duration};

use peerq_gossip::{WallTime, codec::Unknown};
use serde::{Deserialize, Serialize};

/// A period is cut into so many slices. Use counts until the end of its slice is a period old.
const SLICES: u64 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub gpu_time: Duration,
    pub period: Duration,
}

/// What the jobs of one user or account have used on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuTime {
    /// GPU-milliseconds, by the last moment of use in each slice.
    pub slices: BTreeMap<WallTime, u64>,
    /// Running jobs have been counted up to here.
    pub as_of: WallTime,
    pub unknown: Unknown,
}

impl GpuTime {
    /// Counts so many GPUs from `since` until `now`.
    pub fn add(&mut self, gpus: f64, since: WallTime, now: WallTime, period: Duration) {
        let (period, now) = (u64::try_from(period.as_millis()).unwrap_or(u64::MAX), now.0);
        let (width, oldest) = ((period / SLICES).max(1), now.saturating_sub(period));
        let mut from = since.0.max(oldest);
        while from < now {
            let start = from - from % width;
            let until = start.saturating_add(width).min(now);
            let slice = WallTime(start + 1)..=WallTime(start.saturating_add(width));
            let added = (WallTime(until), (gpus * (until - from) as f64).round() as u64);
            let all = self.slices.extract_if(slice, |_, _| true);
            let (last, sum) = all.fold(added, |(last, sum), (at, ms)| (last.max(at), sum.saturating_add(ms)));
            self.slices.insert(last, sum);
            from = until;
        }
        // Slices far ahead are left by a clock that was wrong, and would count until it had caught up.
        self.slices.retain(|at, _| at.0 > oldest && at.0 <= now.saturating_add(period));
    }

    /// The slices that count now.
    pub fn within(&self, period: Duration, now: WallTime) -> impl Iterator<Item = (WallTime, u64)> {
        self.slices.iter().map(|(at, ms)| (*at, *ms)).skip_while(move |(at, _)| now.since(*at) >= period)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_sum_is_that_of_the_last_period_and_at_most_one_slice_more(
            period in 1..30u64,
            steps in prop::collection::vec((1..9000u64, 0..9000u64, 1..9u64), 1..200),
        ) {
            let (mut used, mut runs, mut now) = (GpuTime::default(), Vec::new(), 1_000_000);
            let (period_ms, period) = (period * 1000, Duration::from_secs(period));
            for (gap, length, gpus) in steps {
                now += gap;
                used.add(gpus as f64, WallTime(now - length), WallTime(now), period);
                runs.push((now - length, now, gpus));
                let since = |from: u64| runs.iter().map(|&(start, end, gpus)| gpus * end.saturating_sub(start.max(from))).sum();
                let counted: u64 = used.within(period, WallTime(now)).map(|(_, ms)| ms).sum();
                prop_assert!((since(now - period_ms)..=since(now - period_ms - period_ms / SLICES)).contains(&counted));
                prop_assert!(used.slices.len() as u64 <= SLICES + 1);
            }
            prop_assert_eq!(used.within(period, WallTime(now + period_ms)).count(), 0);
        }
    }
}
