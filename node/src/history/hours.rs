//! Turns attempts into time held and used.

use std::{collections::BTreeMap, ops::Range};

use peerq_api::history::{Entry, Hours, UsageKey};
use peerq_gossip::WallTime;

use crate::cluster::calls::history::Micros;

pub type Totals = BTreeMap<UsageKey, Micros>;

pub const ALL_TIME: Range<WallTime> = WallTime(0)..WallTime(u64::MAX);

/// An attempt that crosses an end of the period counts by the part of it that is inside.
pub fn of(entry: &Entry, period: &Range<WallTime>) -> Vec<(UsageKey, Micros)> {
    if entry.ran_as.is_none() || entry.ended < period.start || entry.started.min(entry.ended) >= period.end {
        return Vec::new();
    }
    let (inside, whole) =
        (entry.ended.min(period.end).since(entry.started.max(period.start)), entry.ended.since(entry.started));
    let part = if whole.is_zero() { 1.0 } else { inside.div_duration_f64(whole) };
    let micros = |ms: u64| ms as f64 * 1e3 * part;
    let row = |gpu_type: Option<&String>, amounts: [f64; 6]| {
        let key = UsageKey { user: entry.user.clone(), account: entry.account.clone(), gpu_type: gpu_type.cloned() };
        (key, Micros(amounts.map(|amount| amount.round() as u64)))
    };
    let (span, attempts) = (micros(entry.span_ms), f64::from(!entry.is_placeholder));
    let cores = [attempts, 0.0, 0.0, 0.0, span * f64::from(entry.cpus), micros(entry.cpu_ms.unwrap_or(0))];
    let gpus = entry.gpus.iter().map(|(kind, gpu)| {
        let held = span * gpu.share_mib.map_or(1.0, |share| (share as f64 / gpu.mem_mib as f64).min(1.0));
        let (measured, used) = gpu.mean_use_percent.map_or((0.0, 0.0), |it| (held, held * f64::from(it) / 100.0));
        row(Some(kind), [0.0, held, measured, used, 0.0, 0.0])
    });
    [row(entry.gpus.first().map(|(kind, _)| kind), cores)].into_iter().chain(gpus).collect()
}

pub fn add(totals: &mut Totals, amounts: impl IntoIterator<Item = (UsageKey, Micros)>) {
    combine(totals, amounts, u64::saturating_add);
}

pub fn subtract(totals: &mut Totals, amounts: impl IntoIterator<Item = (UsageKey, Micros)>) {
    combine(totals, amounts, u64::saturating_sub);
}

fn combine(totals: &mut Totals, amounts: impl IntoIterator<Item = (UsageKey, Micros)>, with: fn(u64, u64) -> u64) {
    for (key, Micros(amounts)) in amounts {
        let Micros(sums) = totals.entry(key).or_default();
        sums.iter_mut().zip(amounts).for_each(|(sum, amount)| *sum = with(*sum, amount));
    }
}

impl From<Micros> for Hours {
    fn from(Micros([attempts, times @ ..]): Micros) -> Self {
        let [gpu_held, gpu_measured, gpu_used, core_held, core_used] = times.map(|micros| micros as f64 / 3.6e9);
        Self { attempts, gpu_held, gpu_measured, gpu_used, core_held, core_used }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::history::{archive::tests::attempt, entries};

    const HOUR_MS: u64 = 3_600_000;

    fn between(started: u64, ended: u64, period: Range<u64>) -> Vec<Hours> {
        let (entry, mut totals) = (entries::of_attempt(attempt(1, started, ended)), Totals::new());
        add(&mut totals, of(&entry, &(WallTime(period.start)..WallTime(period.end))));
        totals.into_values().map(Into::into).collect()
    }

    #[test]
    fn a_share_counts_as_its_part_and_unknown_use_is_not_zero_use() {
        let a = Hours { attempts: 1, gpu_held: 2.0, gpu_measured: 2.0, gpu_used: 1.0, core_held: 8.0, core_used: 4.0 };
        let b = Hours { gpu_held: 0.5, ..Hours::default() };
        assert_eq!(between(0, 4 * HOUR_MS, HOUR_MS..3 * HOUR_MS), [a, b]);
    }

    proptest! {
        #[test]
        fn two_ranges_that_meet_add_up_to_the_whole(started in 0..HOUR_MS, span in 0..HOUR_MS, cut in 0..2 * HOUR_MS) {
            let held = |period| -> f64 { between(started, started + span, period).iter().map(|it| it.gpu_held).sum() };
            prop_assert!((held(0..cut) + held(cut..u64::MAX) - held(0..u64::MAX)).abs() < 1e-9);
        }
    }
}
