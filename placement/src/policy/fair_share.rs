//! What people have used, and how far ahead of others that puts their jobs.

use std::{collections::BTreeMap, f64::consts::LN_2, time::Duration};

use peerq_gossip::WallTime;

use super::kind_matches;
use crate::{
    Settings,
    model::{
        DEFAULT_GPU_WEIGHT, DEFAULT_HALF_LIFE, DEFAULT_HEAD_START, EVERY, Gpu, GpuId, Machine, Payer, RuleKind, Spent,
    },
};

/// How much of a user's standing comes from the account. The rest orders the users within it.
const ACCOUNT_PART: f64 = 0.75;
const MIG_SLICES: f64 = 7.0;

/// Usage, and its decay.
#[derive(Clone, Copy)]
pub struct Meter<'a> {
    settings: &'a Settings,
    half_life: Duration,
    now: WallTime,
}

/// The weight and the memory of each of a machine's GPUs, worked out once for all its tenants.
pub struct Tariff(Vec<(GpuId, f64, u64)>);

impl Tariff {
    pub fn rate(&self, cpus: u32, gpus: &[GpuId], share_mib: Option<u64>) -> f64 {
        let part = |mem_mib: u64| share_mib.map_or(1.0, |share| share as f64 / mem_mib.max(share).max(1) as f64);
        let held = self.0.iter().filter(|(gpu, ..)| gpus.contains(gpu));
        f64::from(cpus) + held.map(|&(_, weight, mem_mib)| weight * part(mem_mib)).sum::<f64>()
    }
}

impl<'a> Meter<'a> {
    pub fn new(settings: &'a Settings, now: WallTime) -> Self {
        let half_life = settings.field(RuleKind::FairShare, EVERY, |rule| rule.half_life).unwrap_or(DEFAULT_HALF_LIFE);
        Self { settings, half_life: half_life.max(Duration::from_secs(1)), now }
    }

    /// How many cores these resources count as.
    pub fn rate(&self, machine: &Machine, cpus: u32, gpus: &[GpuId], share_mib: Option<u64>) -> f64 {
        if gpus.is_empty() { cpus.into() } else { self.tariff(machine).rate(cpus, gpus, share_mib) }
    }

    pub fn tariff(&self, machine: &Machine) -> Tariff {
        Tariff(machine.gpus.iter().map(|gpu| (gpu.id(), self.weight(gpu), gpu.mem_mib)).collect())
    }

    /// What a steady rate has come to by now, each second of it decayed by its own age.
    pub fn accrued(&self, rate: f64, since: WallTime) -> f64 {
        rate * (1.0 - self.decay(since)) * self.half_life.as_secs_f64() / LN_2
    }

    pub fn left_of(&self, spent: Spent) -> f64 {
        if spent.units.is_finite() { spent.units.max(0.0) * self.decay(spent.as_of) } else { 0.0 }
    }

    /// How much longer each of these payers' jobs count as having waited. They are compared only with each other.
    pub fn head_starts<'p>(
        &self,
        waiting: &[&'p Payer],
        usage: &BTreeMap<&Payer, f64>,
    ) -> BTreeMap<&'p Payer, Duration> {
        let mut users: BTreeMap<&str, f64> = waiting.iter().map(|payer| (payer.user.as_str(), 0.0)).collect();
        let mut accounts: BTreeMap<(bool, &str), f64> = waiting.iter().map(|payer| (account_of(payer), 0.0)).collect();
        for (payer, units) in usage {
            users.get_mut(payer.user.as_str()).into_iter().for_each(|sum| *sum += units);
            accounts.get_mut(&account_of(payer)).into_iter().for_each(|sum| *sum += units);
        }
        let account_shares = |&(is_named, name): &(bool, &str)| {
            self.shares(if is_named { RuleKind::Account } else { RuleKind::User }, name)
        };
        over_entitlement(&mut accounts, account_shares);
        over_entitlement(&mut users, |user| self.shares(RuleKind::User, user));
        let most =
            self.settings.field(RuleKind::FairShare, EVERY, |rule| rule.head_start).unwrap_or(DEFAULT_HEAD_START);
        let head_start = |payer: &Payer| {
            let ratio = ACCOUNT_PART * accounts[&account_of(payer)] + (1.0 - ACCOUNT_PART) * users[payer.user.as_str()];
            Duration::try_from_secs_f64(most.as_secs_f64() * (-ratio).exp2()).unwrap_or_default()
        };
        waiting.iter().map(|&payer| (payer, head_start(payer))).collect()
    }

    fn shares(&self, kind: RuleKind, name: &str) -> f64 {
        self.settings.field(kind, name, |rule| rule.shares).unwrap_or(1).max(1).into()
    }

    /// The longest name that matches wins, so `a100-80gb` can differ from `a100`.
    fn weight(&self, gpu: &Gpu) -> f64 {
        let rules = self.settings.rules(RuleKind::Gpu);
        let named = rules.iter().filter(|(kind, _)| *kind != EVERY && kind_matches(kind, gpu));
        named.max_by_key(|(kind, _)| kind.len()).and_then(|(_, rule)| rule.weight).map(f64::from).unwrap_or_else(|| {
            let whole = rules.get(EVERY).and_then(|rule| rule.weight).unwrap_or(DEFAULT_GPU_WEIGHT);
            let slices =
                gpu.kind.split_once("g.").filter(|_| gpu.is_mig).and_then(|(count, _)| count.parse::<u8>().ok());
            f64::from(whole) * slices.map_or(1.0, |slices| f64::from(slices) / MIG_SLICES)
        })
    }

    fn decay(&self, since: WallTime) -> f64 {
        (-self.now.since(since).div_duration_f64(self.half_life)).exp2()
    }
}

/// A user with no account is an account of one.
fn account_of(payer: &Payer) -> (bool, &str) {
    (payer.account.is_some(), payer.account.as_ref().unwrap_or(&payer.user))
}

/// Turns each usage into its part of all usage, over its part of all shares. One is exactly fair.
fn over_entitlement<K>(usage: &mut BTreeMap<K, f64>, shares: impl Fn(&K) -> f64) {
    let (all_usage, all_shares): (f64, f64) = (usage.values().sum(), usage.keys().map(&shares).sum());
    usage
        .iter_mut()
        .for_each(|(key, used)| *used = *used / all_usage.max(f64::MIN_POSITIVE) * all_shares / shares(key));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::Rule,
        testing::{machine, settings},
    };

    fn payer(user: &str, account: Option<&str>) -> Payer {
        Payer { user: user.into(), account: account.map(Into::into) }
    }

    #[test]
    fn gpus_are_weighted_by_type_slice_and_share() {
        let settings = settings([(RuleKind::Gpu, "h100", Rule { weight: Some(50), ..Rule::default() })]);
        let (meter, machine) = (Meter::new(&settings, WallTime(0)), machine(8, &["a100", "h100-80gb", "7g.40gb"]));
        let rate = |place: usize, share| meter.rate(&machine, 2, &[machine.gpus[place].id()], share);
        assert_eq!([rate(0, None), rate(1, None), rate(2, None), rate(0, Some(10 << 10))], [18.0, 52.0, 18.0, 6.0]);
    }

    #[test]
    fn usage_halves_in_a_half_life_however_it_is_cut_up() {
        let (settings, week) = (Settings::default(), DEFAULT_HALF_LIFE.as_millis() as u64);
        let [first, second] = [week, 2 * week].map(|now| Meter::new(&settings, WallTime(now)));
        let earlier = Spent { units: first.accrued(1.0, WallTime(0)), as_of: WallTime(week) };
        assert_eq!(second.left_of(earlier), earlier.units / 2.0);
        let in_parts = second.left_of(earlier) + second.accrued(1.0, WallTime(week));
        assert!((in_parts / second.accrued(1.0, WallTime(0)) - 1.0).abs() < 1e-9);
    }

    #[test]
    fn an_account_answers_for_its_users_in_proportion_to_its_shares() {
        let [heavy, mate, other] = [payer("a", Some("lab")), payer("b", Some("lab")), payer("c", None)];
        let usage = BTreeMap::from([(&heavy, 900.0), (&other, 300.0)]);
        let order = |shares| {
            let settings = settings([(RuleKind::Account, "lab", Rule { shares: Some(shares), ..Rule::default() })]);
            let starts = Meter::new(&settings, WallTime(0)).head_starts(&[&heavy, &mate, &other], &usage);
            let mut users = [&heavy, &mate, &other];
            users.sort_by_key(|payer| std::cmp::Reverse(starts[payer]));
            users.map(|payer| payer.user.as_str())
        };
        assert_eq!((order(1), order(10)), (["c", "b", "a"], ["b", "a", "c"]));
    }
}
