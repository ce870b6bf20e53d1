//! This node's place in its cluster: its identity and addresses, joining, guests, users' groups, and calls to other nodes.

pub mod addresses;
mod admission;
pub mod calls;
mod data_loss;
mod groups;
pub mod guests;
mod identity;
pub mod join;
mod local_node;
pub mod rpc;

pub use admission::Admission;
pub use data_loss::DataLoss;
pub use groups::Groups;
pub use identity::{HINTS_NOTE, Identity, StoreLocation, check_name};
pub use join::{Start, enrol};
pub use local_node::{LocalNode, MemberWatcher};
