//! The choices that placement makes, as pure functions.

mod access;
mod admission;
mod backlog;
mod budgets;
mod caps;
mod exclusive;
mod extension;
mod fair_share;
mod gates;
mod gpus;
pub mod keepers;
mod nodes;
mod order;
mod plan;
mod room;
mod sizes;
mod terms;
mod waiting;

pub use access::{Action, Actor, authorize, authorize_submit};
pub use admission::{able_nodes, admit_terms};
pub use backlog::{backlogs, check_backlog};
pub use budgets::budget_renewal;
pub use caps::{Cap, Caps, Resource, is_capped};
pub use extension::{check_extension, is_accounted_for};
pub use fair_share::Meter;
pub use gates::{Gate, are_namesakes, check_dependencies, gate, gate_of, namesakes, settle_dependencies, task_gates};
pub use nodes::{allows, removed_rule};
pub use order::{Order, Precedence, SortKey, usage};
pub use plan::{EndEstimate, Planner, Start, TargetNode, is_grantable, open_targets};
pub use room::{Fit, Room, Shortage, choose_cores};
pub use terms::check_time_limit;
pub use waiting::{Obstacle, Remedy, WaitAnalysis, own_obstacle, willing_nodes};

pub(crate) use peerq_model::{kind_matches, text::*};
