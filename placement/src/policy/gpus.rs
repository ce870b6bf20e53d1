//! Which GPUs suit a request, and which of them a job should get.

use std::cmp::Reverse;

use crate::model::{Gpu, GpuNeeds, kind_matches};

/// Drivers report a little less than a card is sold with, so `80G` must mean an H100 of 81,559 MiB too. A share has
/// to fit in what is really there.
pub fn is_large_enough(needs: &GpuNeeds, gpu: &Gpu) -> bool {
    let short_mib = gpu.mem_mib.wrapping_neg() % 1024;
    let sold_mib = gpu.mem_mib.saturating_add(if short_mib * 19 <= gpu.mem_mib { short_mib } else { 0 });
    sold_mib >= needs.min_mem_mib && gpu.mem_mib >= needs.share_mib.unwrap_or(0)
}

pub fn suits(needs: &GpuNeeds, gpu: &Gpu) -> bool {
    gpu.is_offered()
        && is_large_enough(needs, gpu)
        && !(needs.whole_only && gpu.is_mig)
        && (needs.kinds.is_empty() || needs.kinds.iter().any(|kind| kind_matches(kind, gpu)))
}

/// Picks `count` of the `free` places: NVLink neighbours first, then one type, then one NUMA node. Among equals it
/// takes the smallest GPUs, and those whose loss breaks up the fewest linked groups.
pub fn closest(gpus: &[Gpu], free: &[usize], count: usize) -> Vec<usize> {
    let linked = |a: usize, b: usize| usize::from(gpus[a].links.contains(&(b as u16)));
    let closeness = |group: &[usize], other: usize| {
        group.iter().fold((0, 0, 0), |(links, kinds, numas), &member| {
            let (a, b) = (&gpus[member], &gpus[other]);
            (
                links + linked(member, other),
                kinds + usize::from(a.kind == b.kind),
                numas + usize::from(a.numa == b.numa),
            )
        })
    };
    let grow = |seed: usize| {
        let (mut group, mut score) = (vec![seed], (0, 0, 0));
        while group.len() < count {
            let outside = free.iter().copied().filter(|place| !group.contains(place));
            let Some((gain, Reverse(next))) = outside.map(|it| (closeness(&group, it), Reverse(it))).max() else {
                break;
            };
            score = (score.0 + gain.0, score.1 + gain.1, score.2 + gain.2);
            group.push(next);
        }
        let outside = || free.iter().filter(|place| !group.contains(place));
        let memory = group.iter().fold(0u64, |sum, &place| sum.saturating_add(gpus[place].mem_mib));
        let cut_links: usize = group.iter().flat_map(|&a| outside().map(move |&b| linked(a, b))).sum();
        let numa_left = outside().filter(|&&place| gpus[place].numa == gpus[seed].numa).count();
        group.sort_unstable();
        (Reverse(score), memory, cut_links, numa_left, group)
    };
    free.iter().map(|&seed| grow(seed)).min().map(|(.., group)| group).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::machine;

    #[test]
    fn types_match_as_people_type_them() {
        let whole = Gpu { kind: "a100-80gb".into(), model: "NVIDIA A100-SXM4-80GB".into(), ..Gpu::default() };
        for typed in ["a100", "A100", "a100-80gb", "A100_80GB", "a100-sxm4", "nvidia_a100"] {
            assert!(kind_matches(typed, &whole), "{typed}");
        }
        for typed in ["a10", "h100", "a100-40gb", "100", "", "-"] {
            assert!(!kind_matches(typed, &whole), "{typed}");
        }
        let slice = Gpu { kind: "3g.20gb".into(), is_mig: true, ..whole };
        assert!(kind_matches("3G.20GB", &slice) && !kind_matches("a100", &slice));
    }

    #[test]
    fn a_gpu_is_as_large_as_it_is_sold() {
        let has = |mem_mib, gib: u64| {
            is_large_enough(
                &GpuNeeds { min_mem_mib: gib << 10, ..GpuNeeds::default() },
                &Gpu { mem_mib, ..Gpu::default() },
            )
        };
        assert!(has(81559, 80) && has(24564, 24) && has(4864, 5) && has(40960, 40));
        assert!(!has(81559, 81) && !has(40960, 41) && !has(1500, 2) && !has(0, 1));
    }

    #[test]
    fn a_pair_is_linked_and_a_single_job_leaves_pairs_whole() {
        let mut gpus = machine(8, &["a100"; 5]).gpus;
        for (a, b) in [(0, 3), (3, 0), (1, 4), (4, 1)] {
            gpus[a].links = vec![b];
        }
        assert_eq!(closest(&gpus, &[0, 1, 2, 4], 2), [1, 4]);
        assert_eq!(closest(&gpus, &[0, 1, 2, 3, 4], 1), [2]);
    }

    #[test]
    fn without_links_a_job_stays_on_one_numa_node() {
        let mut gpus = machine(8, &["a100"; 4]).gpus;
        gpus.iter_mut().zip([0, 1, 0, 1]).for_each(|(gpu, numa)| gpu.numa = Some(numa));
        assert_eq!(closest(&gpus, &[0, 1, 3], 2), [1, 3]);
    }
}
