//! The client's part in starting MPI programs: it names the world, and carries data between the step runners.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use peerq_model::{Error, Result};
use peerq_supervisor::{
    protocol::ByteBuf,
    step::{Fence, FromMpi, Ranks, ToMpi, World},
};

/// Each node of a fence is sent the data of all, and this process holds it until it arrives.
const MAX_FENCE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mpi {
    None,
    /// PMI-1, and PMIx on the nodes that have its library.
    Offered,
    /// The same, but the step does not start without PMIx.
    NeedsPmix,
}

/// Nodes are named by their places in the step.
#[derive(Default)]
pub struct Exchange {
    /// A node can enter a second fence of one kind before the first is over.
    entered: BTreeMap<Fence, BTreeMap<usize, VecDeque<ByteBuf>>>,
    is_in_use: bool,
    finalised: BTreeSet<u32>,
}

impl Mpi {
    /// `names` are those of all the job's nodes.
    pub fn world(self, shares: &[(u32, Ranks)], names: &[String]) -> Option<World> {
        let node = |(node, ranks): &(u32, Ranks)| {
            (names[*node as usize].clone(), ranks.each.iter().map(|it| it.number).collect())
        };
        (self != Self::None).then(|| World {
            name: format!("peerq.{:032x}", rand::random::<u128>()),
            nodes: shares.iter().map(node).collect(),
            needs_pmix: self == Self::NeedsPmix,
        })
    }
}

impl Exchange {
    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// Whether the other ranks would wait for ever, should this one fail.
    pub fn awaits(&self, rank: u32) -> bool {
        self.is_in_use && !self.finalised.contains(&rank)
    }

    pub fn route(&mut self, from: usize, message: FromMpi, send: impl Fn(usize, ToMpi)) -> Result<()> {
        match message {
            FromMpi::Joined | FromMpi::Aborted { .. } => self.is_in_use = true,
            FromMpi::Left(rank) => _ = self.finalised.insert(rank),
            FromMpi::Ask { id, node_rank, rank } => {
                send(node_rank as usize, ToMpi::Ask { id, node_rank: from as u32, rank })
            }
            FromMpi::Answer { id, node_rank, data } => send(node_rank as usize, ToMpi::Answer { id, data }),
            FromMpi::Entered { fence, nodes, data } => {
                let entered = self.entered.entry(fence.clone()).or_default();
                entered.entry(from).or_default().push_back(data);
                if entered.len() < nodes as usize {
                    return Ok(());
                }
                let all: Vec<(usize, ByteBuf)> =
                    entered.iter_mut().filter_map(|(at, it)| Some((*at, it.pop_front()?))).collect();
                entered.retain(|_, waiting| !waiting.is_empty());
                if all.iter().map(|(_, data)| data.len() * all.len()).sum::<usize>() > MAX_FENCE_BYTES {
                    return Err(
                        Error::invalid("its MPI ranks would exchange over 1 GiB as they start").remedy("mpirun")
                    );
                }
                let pieces = all.iter().map(|(_, data)| data.clone()).filter(|data| !data.is_empty());
                for (data, is_last) in pieces.map(|data| (data, false)).chain([(ByteBuf::new(), true)]) {
                    all.iter().for_each(|(to, _)| {
                        send(*to, ToMpi::Gathered { fence: fence.clone(), data: data.clone(), is_last })
                    });
                }
            }
        }
        Ok(())
    }
}
