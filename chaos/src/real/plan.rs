//! Which faults a seed brings, to whom and when.

use std::time::Duration;

use peerq_gossip::Random;
use rand::{
    Rng, SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};

use crate::check::FaultKind::{self, *};

/// Faults begin closer together than they last, so that most overlap another.
const GAP_MS: std::ops::Range<u64> = 1000..4000;
/// Time for jobs to be running before the first fault.
const WARM_UP: Duration = Duration::from_secs(3);
/// Between two faults of one machine's processes.
const REST: Duration = Duration::from_millis(500);
const CLOCK_OFFSETS_S: [i64; 5] = [20, 600, 2 * 3600, 3 * 86_400, 400 * 86_400];
const FLAP_OUTAGE: Duration = Duration::from_secs(2);
const FLAP_PERIOD_MS: std::ops::Range<u64> = 3000..7000;
const KILOBITS_PER_SECOND: [u32; 3] = [64, 256, 1024];
/// Two decks, and the two faults of a calm spell.
const ROUND_FAULTS: usize = 2 * FaultKind::ALL.len() + 2;
/// The faults that `status` must name. Each calm spell has the next.
const LASTING: [FaultKind; 4] = [KillMachine, HungSupervisor, FullDisk, DroppedLink];
const IDLE_RESTART: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq)]
pub struct Planned {
    pub kind: FaultKind,
    pub at: Duration,
    pub until: Duration,
    pub victims: Vec<usize>,
    /// Whom a partition cuts the victims off from.
    pub others: Vec<usize>,
    /// For a one-way partition: whether it is the victims' packets that are dropped, or those sent to them.
    pub is_outward: bool,
    pub clock_offset_s: i64,
    pub flap_period: Duration,
    pub kilobits_per_second: u32,
}

/// Faults that overlap while users submit, and then a calm spell, in which others strike one at a time.
#[derive(Debug, PartialEq)]
pub struct Round {
    pub overlapping: Vec<Planned>,
    pub alone: Vec<Planned>,
}

impl Planned {
    /// When a flapping link comes back or drops again, between the fault's beginning and its end.
    pub fn flaps(&self) -> impl Iterator<Item = Duration> {
        let drops = (0..).map(|count| self.at + self.flap_period * count);
        let flaps = drops.flat_map(|dropped| [dropped + FLAP_OUTAGE, dropped + self.flap_period]);
        flaps.take_while(|&at| self.kind == FlappingLink && at < self.until)
    }
}

pub fn plan(seed: u64, count: usize, size: usize) -> Vec<Round> {
    let mut random = Random::seed_from_u64(seed);
    let mut lasting = LASTING;
    lasting.shuffle(&mut random);
    let round = |(first, lasting): (usize, FaultKind)| {
        let count = (count - first).min(ROUND_FAULTS);
        // The restart comes last, when the jobs that users have just submitted are over and the ledgers are idle.
        let alone = if count > 2 { &[lasting, RestartDaemon][..] } else { &[] };
        Round {
            overlapping: overlapping(count - alone.len(), size, &mut random),
            alone: alone.iter().map(|&kind| solitary(kind, size, &mut random)).collect(),
        }
    };
    (0..count).step_by(ROUND_FAULTS).zip(lasting.into_iter().cycle()).map(round).collect()
}

/// The first machine is spared, since its name would be found in any sentence that has the word "a".
fn solitary(kind: FaultKind, size: usize, random: &mut Random) -> Planned {
    let mut victims = Vec::from_iter(1..size);
    victims.shuffle(random);
    victims.truncate(if kind == DroppedLink { 2 } else { 1 });
    let lasts = if kind == RestartDaemon { IDLE_RESTART } else { Duration::ZERO };
    planned(kind, (Duration::ZERO, lasts), (&victims, &[]), random)
}

/// Kinds are dealt from a shuffled deck, so that even a short run has one of each.
///
/// A machine's daemon and supervisor are never out at the same time while its jobs live: no promise covers that. Nor
/// is a daemon started on a failing disk, where it could only refuse.
fn overlapping(count: usize, size: usize, random: &mut Random) -> Vec<Planned> {
    let (mut deck, mut plan, mut at) = (Vec::new(), Vec::new(), WARM_UP);
    let (mut processes_free, mut disk_free) = (vec![Duration::ZERO; size], vec![Duration::ZERO; size]);
    while plan.len() < count {
        let Some(kind) = deck.pop() else {
            deck = FaultKind::ALL.to_vec();
            deck.shuffle(random);
            continue;
        };
        let mut order = Vec::from_iter(0..size);
        order.shuffle(random);
        let free_at = match kind {
            _ if kind.is_partition() || kind == ClockJump => &mut vec![Duration::ZERO; size],
            FullDisk => &mut disk_free,
            // A limit on bandwidth is among these, since a reboot would lift it.
            _ => &mut processes_free,
        };
        order.sort_by_key(|&machine| free_at[machine].max(at));
        let (victims, others) = match kind {
            Partition | OneWayPartition => order.split_at(random.random_range(1..=size / 2)),
            // The first machine reaches both sides.
            BridgedPartition => order[1..].split_at(random.random_range(1..=(size - 1) / 2)),
            DroppedLink => (&order[..2], &[][..]),
            FlappingLink => order.split_at(1),
            Blackout => (&order[..], &[][..]),
            _ => (&order[..1], &[][..]),
        };
        at = victims.iter().fold(at, |at, &machine| at.max(free_at[machine]));
        // The longest outlast a lease and its margin, so that a task is retried while its first runner is away.
        let lasts_ms = match kind {
            ClockJump | KillSupervisor => 0,
            // The store reuses its own blocks for a while.
            FullDisk => random.random_range(8000..24_000),
            Blackout => random.random_range(0..2000),
            RestartDaemon => random.random_range(500..4000),
            FlappingLink | HungSupervisor => random.random_range(12_000..22_000),
            _ if kind.is_partition() => random.random_range(2000..14_000),
            _ => random.random_range(500..11_000),
        };
        let until = at + Duration::from_millis(lasts_ms);
        victims.iter().for_each(|&machine| free_at[machine] = until + REST);
        plan.push(planned(kind, (at, until), (victims, others), random));
        at += Duration::from_millis(random.random_range(GAP_MS));
    }
    plan
}

fn planned(
    kind: FaultKind,
    (at, until): (Duration, Duration),
    (victims, others): (&[usize], &[usize]),
    random: &mut Random,
) -> Planned {
    let sign = if random.random() { 1 } else { -1 };
    Planned {
        kind,
        at,
        until,
        victims: victims.into(),
        others: others.into(),
        is_outward: random.random(),
        clock_offset_s: sign * CLOCK_OFFSETS_S.choose(random).unwrap_or(&0),
        flap_period: Duration::from_millis(random.random_range(FLAP_PERIOD_MS)),
        kilobits_per_second: KILOBITS_PER_SECOND[random.random_range(0..KILOBITS_PER_SECOND.len())],
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn a_seed_fixes_the_plan_and_each_deal_has_every_kind() {
        assert_eq!(plan(7, 36, 5), plan(7, 36, 5));
        assert_ne!(plan(7, 36, 5), plan(8, 36, 5));
        for deal in plan(7, 76, 5).iter().flat_map(|round| round.overlapping.chunks_exact(FaultKind::ALL.len())) {
            assert_eq!(BTreeSet::from_iter(deal.iter().map(|fault| fault.kind)), FaultKind::ALL.into());
        }
    }

    #[test]
    fn a_plan_has_as_many_faults_as_were_asked_for_and_a_long_one_has_every_lasting_fault_alone() {
        for count in 1..100 {
            let rounds = plan(1, count, 3);
            assert_eq!(rounds.iter().map(|it| it.overlapping.len() + it.alone.len()).sum::<usize>(), count);
        }
        let alone = Vec::from_iter(plan(1, 300, 66).into_iter().flat_map(|round| round.alone).map(|fault| fault.kind));
        assert!(LASTING.iter().all(|kind| alone.contains(kind)) && alone.contains(&RestartDaemon));
    }

    #[test]
    fn faults_overlap_but_never_on_one_machines_processes() {
        for size in 3..=7 {
            let mut plan = overlapping(600, size, &mut Random::seed_from_u64(1));
            assert!(plan.windows(2).any(|pair| pair[1].at < pair[0].until));
            plan.retain(|fault| !fault.kind.is_partition() && ![ClockJump, FullDisk].contains(&fault.kind));
            for machine in 0..size {
                let own = Vec::from_iter(plan.iter().filter(|fault| fault.victims.contains(&machine)));
                assert!(own.windows(2).all(|pair| pair[0].until < pair[1].at));
            }
        }
    }
}
