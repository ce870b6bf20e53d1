//! The variables and host files that a job of Slurm, PBS or LSF expects.

mod lsf;
mod pbs;
mod slurm;

use peerq_placement::{
    Launch,
    model::{Dialect, ONLY_QUEUE, Request},
};
use peerq_supervisor::protocol::ByteBuf;

use crate::node::Node;

/// One without a value is only taken out of the job's environment, where it would describe the job that submitted it.
type Variable = (&'static str, Option<Vec<u8>>);

#[derive(Default)]
pub struct Variables {
    /// A step may change these.
    pub of_job: Vec<Variable>,
    /// Each rank gets those of its own node.
    pub of_node: Vec<Variable>,
    pub files: Vec<(String, String)>,
}

struct Facts<'a> {
    launch: &'a Launch,
    request: &'a Request,
    node: &'a Node,
    hosts: &'a [String],
    /// What `CUDA_VISIBLE_DEVICES` holds.
    visible: &'a str,
}

pub fn variables(
    dialect: Dialect,
    node: &Node,
    launch: &Launch,
    hosts: &[String],
    visible: &[(String, String)],
) -> Variables {
    let visible = visible.iter().find(|(name, _)| name == "CUDA_VISIBLE_DEVICES").map_or("", |(_, value)| value);
    let facts = Facts { launch, request: &launch.info.request, node, hosts, visible };
    match dialect {
        Dialect::Native => Variables::default(),
        Dialect::Slurm => slurm::variables(&facts),
        Dialect::Pbs => pbs::variables(&facts),
        Dialect::Lsf => lsf::variables(&facts),
    }
}

pub fn stated(variables: &[Variable]) -> impl Iterator<Item = (ByteBuf, ByteBuf)> {
    variables.iter().filter_map(|(name, value)| Some((ByteBuf::from(name.as_bytes()), value.clone()?.into())))
}

impl Variables {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.of_job.iter().chain(&self.of_node).map(|(name, _)| *name)
    }
}

impl Facts<'_> {
    fn node_count(&self) -> u32 {
        self.hosts.len() as u32
    }

    fn states_ranks(&self) -> bool {
        self.request.layout.ranks.or(self.request.layout.ranks_per_node).is_some()
    }

    /// Each node's ranks where the job states them, and else its cores.
    fn slots(&self) -> Vec<(&str, u32)> {
        let slots = |ranks| if self.states_ranks() { ranks } else { self.launch.allocation.cpus };
        self.hosts.iter().map(String::as_str).zip(self.request.layout.spread(self.node_count()).map(slots)).collect()
    }

    fn slot_count(&self) -> u64 {
        self.slots().iter().map(|(_, count)| u64::from(*count)).sum()
    }

    fn host_file(&self) -> String {
        self.slots().iter().map(|(host, count)| format!("{host}\n").repeat(*count as usize)).collect()
    }

    fn queue(&self) -> &str {
        self.request.class.partition.as_deref().unwrap_or(ONLY_QUEUE)
    }

    fn origin(&self) -> String {
        self.node.name_of(self.launch.info.origin)
    }

    fn last_index(&self) -> Option<u32> {
        self.launch.info.task_at(self.launch.info.task_count().saturating_sub(1))
    }

    fn index_step(&self) -> Option<u32> {
        self.request.array.as_ref().map(|array| if let [only] = array.spans[..] { only.step } else { 1 })
    }
}

fn set(name: &'static str, value: impl ToString) -> Variable {
    set_if(name, Some(value))
}

fn set_if(name: &'static str, value: Option<impl ToString>) -> Variable {
    (name, value.map(|value| value.to_string().into_bytes()))
}
