//! What every dialect makes its variables from, and what it makes.

use peerq_model::{ONLY_QUEUE, Request};
use peerq_placement::Launch;

use crate::{core::Core, execution::devices::DeviceGrant};

/// One without a value is only taken out of the job's environment, where it would describe the job that submitted it.
pub type Variable = (&'static str, Option<Vec<u8>>);

#[derive(Default)]
pub struct Variables {
    /// A step may change these.
    pub of_job: Vec<Variable>,
    /// Each rank gets those of its own node.
    pub of_node: Vec<Variable>,
    pub files: Vec<(String, String)>,
}

pub struct Context<'a> {
    pub launch: &'a Launch,
    pub request: &'a Request,
    pub core: &'a Core,
    pub hosts: &'a [String],
    pub devices: &'a DeviceGrant,
}

impl Variables {
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        self.of_job.iter().chain(&self.of_node).map(|(name, _)| *name)
    }
}

impl Context<'_> {
    pub fn node_count(&self) -> u32 {
        self.hosts.len() as u32
    }

    pub fn states_ranks(&self) -> bool {
        self.request.layout.ranks.or(self.request.layout.ranks_per_node).is_some()
    }

    /// A line for each slot, given the slots of each node in turn.
    pub fn host_file(&self, slots: &[u32]) -> String {
        self.hosts.iter().zip(slots).map(|(host, count)| format!("{host}\n").repeat(*count as usize)).collect()
    }

    pub fn queue(&self) -> &str {
        self.request.class.partition.as_deref().unwrap_or(ONLY_QUEUE)
    }

    pub fn origin(&self) -> String {
        self.core.name_of(self.launch.info.origin)
    }

    pub fn last_index(&self) -> Option<u32> {
        self.launch.info.task_at(self.launch.info.task_count().saturating_sub(1))
    }

    pub fn index_step(&self) -> Option<u32> {
        self.request.array.as_ref().map(|array| if let [only] = array.spans[..] { only.step } else { 1 })
    }
}

pub fn set(name: &'static str, value: impl ToString) -> Variable {
    set_if(name, Some(value))
}

pub fn set_if(name: &'static str, value: Option<impl ToString>) -> Variable {
    (name, value.map(|value| value.to_string().into_bytes()))
}
