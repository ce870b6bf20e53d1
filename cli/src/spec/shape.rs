//! A job's size as people state it: by rank, by chunk or in all. Peerq gives every node of a job the same.

use std::{collections::BTreeMap, ops::RangeInclusive};

use peerq_model::{Class, Error, GpuNeeds, Layout, MemRate, Result, Threads, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Per {
    Job,
    Node,
    /// PBS's share of a job that stays on one node.
    Chunk,
    Rank,
    Gpu,
    Cpu,
}

/// Several ways of stating one resource describe the same hardware, so the largest counts and they never add up.
pub type Amounts = BTreeMap<Per, u64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Shape {
    pub nodes: Option<RangeInclusive<u32>>,
    pub chunks: Option<u32>,
    pub ranks: Option<u32>,
    pub ranks_per_node: Option<u32>,
    pub ranks_per_gpu: Option<u32>,
    pub cpus: Amounts,
    /// Otherwise each rank has a core at least.
    pub ranks_share_cores: bool,
    pub gpus: Amounts,
    /// All but the count.
    pub gpu_needs: GpuNeeds,
    pub mem_mib: Amounts,
    pub takes_all_memory: bool,
    pub threads: Option<Threads>,
    /// `nodes` was worked out at an earlier submit, and not stated.
    pub is_spread: bool,
}

impl Shape {
    /// The reverse of [`Self::distribute`], apart from what each rank has.
    pub fn of(class: &Class, layout: Layout) -> Self {
        let (needs, on_node) = (&class.needs, |amount: u32| (Per::Node, u64::from(amount)));
        let by_rate = match needs.mem_rate {
            Some(MemRate::PerCpu(mib)) => Some((Per::Cpu, mib)),
            Some(MemRate::PerGpu(mib)) => Some((Per::Gpu, mib)),
            Some(MemRate::WholeNode) | None => None,
        };
        let total_gpus = layout.total_gpus.map(|total| (Per::Job, total.into()));
        Self {
            nodes: Some(class.nodes..=class.nodes),
            ranks: layout.ranks,
            ranks_per_node: layout.ranks_per_node,
            cpus: needs.cpus.map(on_node).into_iter().collect(),
            ranks_share_cores: true,
            gpus: total_gpus.or(needs.gpus.as_ref().map(|gpus| on_node(gpus.count))).into_iter().collect(),
            threads: layout.threads,
            is_spread: layout.is_spread,
            gpu_needs: needs.gpus.clone().unwrap_or_default(),
            mem_mib: needs.mem_mib.map(|mib| (Per::Node, mib)).or(by_rate).into_iter().collect(),
            takes_all_memory: needs.mem_mib.is_none() && needs.mem_rate == Some(MemRate::WholeNode),
            ..Self::default()
        }
    }

    pub fn set_nodes(&mut self, count: u32) {
        (self.nodes, self.is_spread) = (Some(count..=count), false);
    }

    /// Replaces whatever was said of memory.
    pub fn set_memory(&mut self, per: Per, mib: u64) {
        (self.mem_mib, self.takes_all_memory) = (Amounts::from_iter((mib > 0).then_some((per, mib))), mib == 0);
    }

    fn gpus_per(&self, per: Per) -> Option<u32> {
        self.gpus.get(&per).copied().filter(|count| *count > 0).map(saturate)
    }

    /// The ranks in all, where that does not depend on the nodes.
    fn stated_ranks(&self) -> Option<u32> {
        let total = self.gpus_per(Per::Job).filter(|_| self.ranks_per_node.is_none());
        let by_gpus = || total.zip(self.gpus_per(Per::Rank)).map(|(total, each)| total.div_ceil(each));
        self.ranks.or_else(by_gpus).or_else(|| Some(total?.saturating_mul(self.ranks_per_gpu?)))
    }

    /// The counts of nodes that would do. It is never empty.
    pub fn node_counts(&self) -> Result<RangeInclusive<u32>> {
        let ranks = self.stated_ranks();
        let by_ranks = ranks.zip(self.ranks_per_node).map(|(all, each)| all.div_ceil(each));
        let gpus_on_each =
            self.gpus_per(Per::Rank).zip(self.ranks_per_node).map(|(it, ranks)| it.saturating_mul(ranks));
        let gpus_on_each = self.gpus_per(Per::Node).or(gpus_on_each);
        let by_gpus = self.gpus_per(Per::Job).zip(gpus_on_each).map(|(all, each)| all.div_ceil(each));
        let (least, pieces) = (by_ranks.max(by_gpus), self.chunks.or(ranks));
        if let Some((least, ranks)) = least.zip(ranks).filter(|(least, ranks)| least > ranks) {
            let cause = format!("the GPUs need {least} nodes, and only {ranks} would have a task");
            return Err(Error::invalid(cause).remedy("ask for more tasks"));
        }
        let Some(stated) = &self.nodes else {
            let most = pieces.into_iter().chain(self.gpus_per(Per::Job)).min().unwrap_or(1).min(limits::GANG_NODES);
            return Ok(least.map_or(1..=most, |least| least..=least));
        };
        match least {
            Some(least) if least > *stated.end() => Err(Error::invalid(format!(
                "the tasks or GPUs, at the stated number for each node, need {least} nodes and not {}",
                stated.end()
            ))
            .remedy("ask for more nodes")),
            // As in Slurm, a node that would have no rank is left out.
            _ => {
                let most = ranks.unwrap_or(u32::MAX).min(*stated.end());
                Ok(least.unwrap_or(1).max(*stated.start()).min(most)..=most)
            }
        }
    }

    /// Whether the cluster's machines decide how many nodes it takes.
    pub fn is_open(&self) -> bool {
        self.node_counts().is_ok_and(|counts| counts.start() < counts.end())
    }

    /// Fills in what the job needs on each node, if it has this many.
    pub fn distribute(&self, nodes: u32, class: &mut Class) -> Layout {
        let mut ranks = self.stated_ranks();
        let mut ranks_on_node = ranks.map(|all| all.div_ceil(nodes)).or(self.ranks_per_node);
        let on_node = |amounts: &Amounts, ranks: Option<u32>, gpus: u32, cpus: u32| {
            let scaled = amounts.iter().map(|(per, &amount)| match per {
                Per::Job => amount.div_ceil(nodes.into()),
                Per::Node => amount,
                Per::Chunk => amount.saturating_mul(self.chunks.unwrap_or(1).div_ceil(nodes).into()),
                Per::Rank => amount.saturating_mul(ranks.unwrap_or(1).into()),
                Per::Gpu => amount.saturating_mul(gpus.into()),
                Per::Cpu => amount.saturating_mul(cpus.into()),
            });
            scaled.max()
        };
        let for_ranks = ranks_on_node.zip(self.ranks_per_gpu).map(|(ranks, each)| ranks.div_ceil(each));
        let gpus = on_node(&self.gpus, ranks_on_node, 0, 0).map(saturate).or(for_ranks).unwrap_or(0);
        if let (None, Some(each), 1..) = (ranks_on_node, self.ranks_per_gpu, gpus) {
            ranks_on_node = Some(each.saturating_mul(gpus));
            ranks = ranks_on_node.map(|each| each.saturating_mul(nodes));
        }
        let stated_cpus = on_node(&self.cpus, ranks_on_node, gpus, 0).map(saturate).filter(|cpus| *cpus > 0);
        let cpus = stated_cpus.max(ranks_on_node.filter(|_| !self.ranks_share_cores));

        let needs = &mut class.needs;
        (needs.mem_rate, needs.mem_mib) = match (self.mem_mib.first_key_value(), self.mem_mib.len()) {
            _ if self.takes_all_memory => (Some(MemRate::WholeNode), None),
            (Some((Per::Cpu, &mib)), 1) => (Some(MemRate::PerCpu(mib)), None),
            (Some((Per::Gpu, &mib)), 1) => (Some(MemRate::PerGpu(mib)), None),
            _ => (None, on_node(&self.mem_mib, ranks_on_node, gpus, cpus.unwrap_or(1))),
        };
        needs.gpus = (gpus > 0).then(|| GpuNeeds { count: gpus, ..self.gpu_needs.clone() });
        (needs.cpus, class.nodes) = (cpus, nodes);
        let each = ranks_on_node.or(self.chunks.map(|chunks| chunks.div_ceil(nodes))).unwrap_or(1);
        let share = stated_cpus.filter(|cpus| self.ranks_share_cores && cpus.is_multiple_of(each)).map(|it| it / each);
        Layout {
            ranks,
            ranks_per_node: self.ranks_per_node,
            cpus_per_rank: self.cpus.get(&Per::Rank).copied().map(saturate).or(share),
            gpus_per_rank: self.gpus_per(Per::Rank),
            total_gpus: self.gpus_per(Per::Job).filter(|_| self.gpus.len() == 1),
            threads: self.threads,
            is_spread: self.is_spread || (self.nodes.is_none() && ranks.is_some()),
        }
    }
}

/// What is too large is refused later, with the limit.
fn saturate(amount: u64) -> u32 {
    amount.try_into().unwrap_or(u32::MAX)
}
