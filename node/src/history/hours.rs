//! Turns entries into hours held and used.

use std::collections::BTreeMap;

use peerq_api::history::{Entry, Filter, Hours, UsageKey};

pub type Totals = BTreeMap<UsageKey, Hours>;

/// An attempt that crosses an end of the range counts by the part of it that is inside.
pub fn count(totals: &mut Totals, entry: &Entry, filter: &Filter) {
    let is_inside = entry.ended >= filter.since && entry.started < filter.until;
    if !is_inside || !filter.admits(&entry.user, entry.account.as_deref()) {
        return;
    }
    let (inside, whole) =
        (entry.ended.min(filter.until).since(entry.started.max(filter.since)), entry.ended.since(entry.started));
    let part = if whole.is_zero() { 1.0 } else { inside.div_duration_f64(whole) };
    let in_hours = |ms: u64| ms as f64 / 3.6e6 * part;
    let (hours, mut add) = (in_hours(entry.span_ms), |gpu_type: Option<&String>, hours| {
        let key = UsageKey { user: entry.user.clone(), account: entry.account.clone(), gpu_type: gpu_type.cloned() };
        *totals.entry(key).or_default() += hours;
    });
    let (core_held, core_used) = (hours * f64::from(entry.cpus), in_hours(entry.cpu_ms.unwrap_or(0)));
    let attempts = (!entry.is_placeholder).into();
    add(entry.gpus.first().map(|(kind, _)| kind), Hours { attempts, core_held, core_used, ..Hours::default() });
    for (kind, gpu) in &entry.gpus {
        let gpu_held = hours * gpu.share_mib.map_or(1.0, |share| (share as f64 / gpu.mem_mib as f64).min(1.0));
        let (gpu_measured, gpu_used) =
            gpu.mean_use_percent.map_or((0.0, 0.0), |it| (gpu_held, gpu_held * f64::from(it) / 100.0));
        add(Some(kind), Hours { gpu_held, gpu_measured, gpu_used, ..Hours::default() });
    }
}

#[cfg(test)]
mod tests {
    use peerq_gossip::WallTime;
    use peerq_model::{JobKey, JobState, LedgerId};
    use peerq_sizing::GpuUse;
    use proptest::prelude::*;

    use super::*;

    const HOUR_MS: u64 = 3_600_000;

    /// Four cores, half used; an `a` at 50%; and a quarter of a `b`, whose use is not known.
    fn entry(started: u64, ended: u64) -> Entry {
        let whole = GpuUse { mem_mib: 400, mean_use_percent: Some(50.0), ..GpuUse::default() };
        let shared = GpuUse { mem_mib: 400, share_mib: Some(100), ..GpuUse::default() };
        Entry {
            job: JobKey { ledger: LedgerId(u64::MAX), index: 1 },
            serial: started,
            id: 11,
            task: None,
            attempt: 1,
            name: "train".into(),
            user: "user".into(),
            account: None,
            partition: None,
            node_count: 1,
            is_placeholder: false,
            state: JobState::Completed,
            is_requeued: false,
            exit_code: Some(0),
            started: WallTime(started),
            ended: WallTime(ended),
            span_ms: ended - started,
            cpus: 4,
            mem_mib: 1,
            cpu_ms: Some(2 * (ended - started)),
            peak_mem_mib: None,
            read_bytes: None,
            written_bytes: None,
            gpus: vec![("a".into(), whole), ("b".into(), shared)],
        }
    }

    fn between(entry: &Entry, since: u64, until: u64) -> Vec<Hours> {
        let mut totals = Totals::new();
        count(&mut totals, entry, &Filter { since: WallTime(since), until: WallTime(until), ..Filter::default() });
        totals.into_values().collect()
    }

    #[test]
    fn a_share_counts_as_its_part_and_unknown_use_is_not_zero_use() {
        let a = Hours { attempts: 1, gpu_held: 2.0, gpu_measured: 2.0, gpu_used: 1.0, core_held: 8.0, core_used: 4.0 };
        let b = Hours { gpu_held: 0.5, ..Hours::default() };
        assert_eq!(between(&entry(0, 4 * HOUR_MS), HOUR_MS, 3 * HOUR_MS), [a, b]);
    }

    proptest! {
        #[test]
        fn two_ranges_that_meet_add_up_to_the_whole(started in 0..HOUR_MS, span in 0..HOUR_MS, cut in 0..2 * HOUR_MS) {
            let held = |since, until| -> f64 {
                between(&entry(started, started + span), since, until).iter().map(|hours| hours.gpu_held).sum()
            };
            prop_assert!((held(0, cut) + held(cut, u64::MAX) - held(0, u64::MAX)).abs() < 1e-9);
        }
    }
}
