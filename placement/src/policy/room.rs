//! What is free on one node, and what a task would take of it. Runners and stewards use the same sums.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use super::gpus;
use crate::model::{Allocation, Core, Gpu, GpuId, GpuNeeds, Load, Machine, Needs, Tenant};

#[derive(Clone, Debug)]
pub struct Room<'a> {
    name: &'a str,
    machine: &'a Machine,
    pub cpus: u32,
    pub mem_mib: u64,
    tmp_mib: u64,
    gpus: Vec<GpuRoom>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum GpuRoom {
    Free,
    /// Held by jobs that share it, which leave this much of its memory.
    Shared(u64),
    Taken,
}

/// The first thing that a node lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shortage {
    NotAllowed,
    Gpus,
    Cpus,
    Memory,
    Scratch,
}

/// What a task would leave free on a node. The least is the best fit, so big holes stay whole for big jobs, and a job
/// with no GPU keeps away from idle ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fit {
    opens_a_gpu_for_sharing: bool,
    gpus: usize,
    cpus: u32,
    mem_mib: u64,
}

impl<'a> Room<'a> {
    /// The node at its best: idle, and with every GPU in service.
    pub fn empty(name: &'a str, machine: &'a Machine) -> Self {
        let gpus =
            machine.gpus.iter().map(|gpu| if gpu.is_offered() { GpuRoom::Free } else { GpuRoom::Taken }).collect();
        Self { name, machine, cpus: machine.cpus, mem_mib: machine.mem_mib, tmp_mib: machine.tmp_mib, gpus }
    }

    pub fn under(name: &'a str, machine: &'a Machine, load: &Load) -> Self {
        Self::among(name, machine, load.tenants.iter())
    }

    pub fn among<'t>(name: &'a str, machine: &'a Machine, tenants: impl Iterator<Item = &'t Tenant>) -> Self {
        let mut room = Self::empty(name, machine);
        let mut held: Vec<(GpuId, Option<u64>)> = Vec::new();
        for tenant in tenants {
            room.cpus = room.cpus.saturating_sub(tenant.cpus);
            room.mem_mib = room.mem_mib.saturating_sub(tenant.mem_mib);
            room.tmp_mib = room.tmp_mib.saturating_sub(tenant.tmp_mib);
            held.extend(
                tenant.gpus.iter().map(|&gpu| (gpu, tenant.share_mib.filter(|_| tenant.quarantine().is_none()))),
            );
        }
        for (left, gpu) in room.gpus.iter_mut().zip(&machine.gpus) {
            let (id, start) = (gpu.id(), if gpu.trouble.is_some() { GpuRoom::Taken } else { GpuRoom::Free });
            *left = held.iter().filter(|(held, _)| *held == id).fold(start, |left, (_, share)| left.less(gpu, *share));
        }
        room
    }

    /// The room with only its GPUs of exactly this type.
    pub fn of_kind(&self, kind: Option<&str>) -> Cow<'_, Self> {
        let mut room = Cow::Borrowed(self);
        for place in (0..self.gpus.len()).filter(|&place| kind.is_some_and(|it| it != self.machine.gpus[place].kind)) {
            room.to_mut().gpus[place] = GpuRoom::Taken;
        }
        room
    }

    pub fn fit(&self, needs: &Needs) -> Result<Fit, Shortage> {
        if !needs.allows(self.name) || self.machine.lacks(needs).is_some() || self.has_gpus_left_over(needs) {
            return Err(Shortage::NotAllowed);
        }
        let mut opened = 0;
        if let Some(wanted) = self.wanted_gpus(needs) {
            let usable = self.usable_gpus(&wanted);
            if usable.len() < wanted.count as usize {
                return Err(Shortage::Gpus);
            }
            let shared = usable.iter().filter(|&&place| self.gpus[place] != GpuRoom::Free).count();
            opened = (wanted.count as usize).saturating_sub(shared);
        }
        let (cpus, mem_mib) = self.size(needs);
        if needs.most_size.is_some_and(|(most_cpus, most_mib)| cpus > most_cpus || mem_mib > most_mib) {
            return Err(Shortage::NotAllowed);
        }
        let cpus = self.cpus.checked_sub(cpus).ok_or(Shortage::Cpus)?;
        let mem_mib = self.mem_mib.checked_sub(mem_mib).ok_or(Shortage::Memory)?;
        self.tmp_mib.checked_sub(needs.tmp_mib).ok_or(Shortage::Scratch)?;
        let shares = needs.gpus.as_ref().is_some_and(|wanted| wanted.share_mib.is_some());
        let gpus = self.gpus.iter().filter(|&&room| room == GpuRoom::Free).count() - opened;
        Ok(Fit { opens_a_gpu_for_sharing: shares && opened > 0, gpus, cpus, mem_mib })
    }

    /// Whether a task that is to take all of a node's GPUs would leave some of this one's idle.
    fn has_gpus_left_over(&self, needs: &Needs) -> bool {
        needs.all_gpus.is_some() && needs.most_gpus.is_none() && self.gpus_in_service(needs) > needs.gpus_on_each()
    }

    pub fn gpus_in_service(&self, needs: &Needs) -> u32 {
        let wanted = needs.gpus.clone().unwrap_or_default();
        self.machine.gpus.iter().filter(|gpu| gpu.trouble.is_none() && gpus::suits(&wanted, gpu)).count() as u32
    }

    fn wanted_gpus<'n>(&self, needs: &'n Needs) -> Option<Cow<'n, GpuNeeds>> {
        match needs.most_gpus.map(|_| self.gpus_in_service(needs)).filter(|all| *all > needs.gpus_on_each()) {
            Some(count) => Some(Cow::Owned(GpuNeeds { count, ..needs.gpus.clone().unwrap_or_default() })),
            None => needs.gpus.as_ref().map(Cow::Borrowed),
        }
    }

    /// Takes what a task needs, but for the choice of cores.
    pub fn take(&mut self, needs: &Needs) -> Option<Allocation> {
        self.take_of_kind(needs, None)
    }

    pub fn take_of_kind(&mut self, needs: &Needs, kind: Option<&str>) -> Option<Allocation> {
        let narrowed = self.of_kind(kind);
        narrowed.fit(needs).ok()?;
        let (cpus, mem_mib) = self.size(needs);
        let places = self.wanted_gpus(needs).map_or_else(Vec::new, |wanted| narrowed.choose_gpus(&wanted));
        let share_mib = needs.gpus.as_ref().and_then(|wanted| wanted.share_mib);
        for &place in &places {
            self.gpus[place] = self.gpus[place].less(&self.machine.gpus[place], share_mib);
        }
        self.cpus -= cpus;
        self.mem_mib -= mem_mib;
        self.tmp_mib -= needs.tmp_mib;
        let gpus = places.iter().map(|&place| self.machine.gpus[place].id()).collect();
        Some(Allocation { cpus, cores: Vec::new(), mem_mib, tmp_mib: needs.tmp_mib, gpus, share_mib })
    }

    /// The places of the GPUs that the request could have now.
    pub fn usable_gpus(&self, wanted: &GpuNeeds) -> Vec<usize> {
        let has_room = |place: usize| match self.gpus[place] {
            GpuRoom::Free => true,
            GpuRoom::Shared(left) => wanted.share_mib.is_some_and(|share| share <= left),
            GpuRoom::Taken => false,
        };
        (0..self.gpus.len())
            .filter(|&place| has_room(place) && gpus::suits(wanted, &self.machine.gpus[place]))
            .collect()
    }

    /// Cores and memory. Unstated cores are the GPUs' share of the node's, and at least one. Unstated memory is the
    /// larger of the cores' share and the GPUs' share.
    pub fn size(&self, needs: &Needs) -> (u32, u64) {
        let machine = self.machine;
        let part = |whole: u64, (taken, of): (u128, u128)| {
            (u128::from(whole).saturating_mul(taken) / of.max(1)).try_into().unwrap_or(u64::MAX)
        };
        let gpu_share = needs.gpus.as_ref().map_or((0, 1), |wanted| {
            let offered = machine.gpus.iter().filter(|gpu| gpu.is_offered()).count() as u128;
            let largest = || machine.gpus.iter().filter(|gpu| gpus::suits(wanted, gpu)).map(|gpu| gpu.mem_mib).max();
            let (of_each, each) = wanted.share_mib.and_then(|share| Some((share, largest()?))).unwrap_or((1, 1));
            (u128::from(wanted.count) * u128::from(of_each), offered * u128::from(each))
        });
        let cpus = needs.cpus.unwrap_or_else(|| part(machine.cpus.into(), gpu_share).clamp(1, u32::MAX.into()) as u32);
        let cpus = if needs.exclusive { cpus.max(machine.cpus) } else { cpus };
        let by_cores = part(machine.mem_mib, (cpus.into(), machine.cpus.into()));
        let stated = needs.stated_mem_mib(cpus, machine.mem_mib);
        (cpus, stated.unwrap_or_else(|| by_cores.max(part(machine.mem_mib, gpu_share)).max(1)))
    }

    fn choose_gpus(&self, wanted: &GpuNeeds) -> Vec<usize> {
        let mut usable = self.usable_gpus(wanted);
        if wanted.share_mib.is_none() {
            return gpus::closest(&self.machine.gpus, &usable, wanted.count as usize);
        }
        // Sharers fill one GPU before they open another.
        usable.sort_by_key(|&place| if let GpuRoom::Shared(left) = self.gpus[place] { left } else { u64::MAX });
        usable.truncate(wanted.count as usize);
        usable.sort_unstable();
        usable
    }
}

impl GpuRoom {
    fn less(self, gpu: &Gpu, share_mib: Option<u64>) -> Self {
        match (self, share_mib) {
            (Self::Free, Some(share)) => Self::Shared(gpu.mem_mib.saturating_sub(share)),
            (Self::Shared(left), Some(share)) => Self::Shared(left.saturating_sub(share)),
            _ => Self::Taken,
        }
    }
}

/// Picks `count` of the free cores: from the NUMA nodes of the job's GPUs, else from the fullest node that has enough.
pub fn choose_cores(free: &[Core], count: usize, near: &BTreeSet<u32>) -> Vec<u32> {
    let mut left: BTreeMap<u32, usize> = BTreeMap::new();
    free.iter().for_each(|core| *left.entry(core.numa).or_default() += 1);
    let mut cores = free.to_vec();
    cores.sort_by_key(|core| {
        let left = left[&core.numa];
        (!near.contains(&core.numa), left < count, left.abs_diff(count), core.numa)
    });
    cores.iter().take(count).map(|core| core.id).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{gpus, machine};

    fn sharing(share_mib: u64) -> Needs {
        Needs {
            gpus: Some(GpuNeeds { count: 1, share_mib: Some(share_mib), ..GpuNeeds::default() }),
            ..Needs::default()
        }
    }

    #[test]
    fn unstated_cores_and_memory_are_shares_of_the_node() {
        let machine = machine(10, &["a100"; 4]);
        let size = |needs: Needs| Room::empty("a", &machine).size(&needs);
        assert_eq!(size(Needs::default()), (1, 1024));
        assert_eq!(size(gpus(1, &[])), (2, 2560));
        assert_eq!(size(Needs { cpus: Some(5), ..gpus(1, &[]) }), (5, 5120));
        assert_eq!(size(Needs { mem_mib: Some(7), ..gpus(4, &[]) }), (10, 7));
    }

    #[test]
    fn five_fifths_fill_a_gpu_which_nobody_else_gets() {
        let machine = machine(8, &["a100"]);
        let mut room = Room::empty("a", &machine);
        assert!(room.take(&sharing(8 << 10)).is_some());
        assert_eq!(room.fit(&gpus(1, &[])), Err(Shortage::Gpus));
        assert_eq!(std::iter::from_fn(|| room.take(&sharing(8 << 10))).count(), 4);
    }

    #[test]
    fn the_best_fit_is_the_smallest_hole_away_from_idle_gpus() {
        let (small, large, with_gpu) = (machine(4, &[]), machine(16, &[]), machine(2, &["a100"]));
        let fits = [&small, &large, &with_gpu].map(|machine| Room::empty("a", machine).fit(&Needs::default()).unwrap());
        assert!(fits.is_sorted());
    }

    #[test]
    fn cores_come_from_beside_the_gpu_or_from_one_numa_node() {
        let free: Vec<Core> = (0..6).map(|id| Core { id, numa: u32::from(id >= 2) }).collect();
        assert_eq!(choose_cores(&free, 2, &[1].into()), [2, 3]);
        assert_eq!(choose_cores(&free, 2, &[].into()), [0, 1]);
        assert_eq!(choose_cores(&free, 3, &[].into()), [2, 3, 4]);
    }

    proptest! {
        #[test]
        fn nothing_is_handed_out_twice(
            requests in prop::collection::vec((prop::option::of(1..6u32), 0..3u32, prop::option::of(1..41u64)), 0..30),
        ) {
            let machine = machine(16, &["a100", "a100", "h100", "3g.20gb"]);
            let mut room = Room::empty("a", &machine);
            let taken: Vec<Allocation> = requests.into_iter().filter_map(|(cpus, count, share)| {
                let wanted = GpuNeeds { count, share_mib: share.map(|gib| gib << 10), ..GpuNeeds::default() };
                room.take(&Needs { cpus, gpus: (count > 0).then_some(wanted), ..Needs::default() })
            }).collect();
            prop_assert!(taken.iter().map(|it| it.cpus).sum::<u32>() <= machine.cpus);
            prop_assert!(taken.iter().map(|it| it.mem_mib).sum::<u64>() <= machine.mem_mib);
            for gpu in &machine.gpus {
                let holders = taken.iter().filter(|it| it.gpus.contains(&gpu.id()));
                prop_assert!(holders.map(|it| it.share_mib.unwrap_or(gpu.mem_mib)).sum::<u64>() <= gpu.mem_mib);
            }
        }
    }
}
