//! The plain data that everything else speaks of.

mod amendment;
mod array;
mod checks;
mod dialect;
mod environment;
mod ids;
mod job;
pub mod limits;
mod load;
mod machine;
mod outcome;
mod output;
mod rule;
mod summary;
mod tasks;

pub use amendment::{Amendment, Eviction, Held, Retry, Topic};
pub use array::{Array, Span};
pub use dialect::{CLUSTER_NAME, Dialect, Layout, ONLY_QUEUE};
pub use environment::Environment;
pub use ids::{ClaimId, GpuId, JobKey, JobNumber, LedgerId, Token};
pub use job::{
    About, After, Class, Command, Dependency, GpuNeeds, MemRate, Needs, OnLost, Payer, Payload, Reach, Request,
    RequestError, User, Warning,
};
pub use load::{Closed, Load, Spent, Tenancy, Tenant};
pub use machine::{Allocation, Core, Gpu, GpuReading, Hardware, Machine, Trouble};
pub use outcome::{AttemptRecord, Cause, GpuUsage, JobState, Outcome, Tenure, Usage};
pub use rule::{EVERY, Rule, RuleKind};
pub use summary::{Keepers, LedgerFact, LiveAttempt, Summary};
pub use tasks::{PAGE_TASKS, TaskPage};
