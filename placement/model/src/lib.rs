//! The plain data that the scheduler, the daemon, the supervisor and the commands all speak of.

mod amendment;
mod array;
mod budget;
mod checks;
mod dialect;
mod environment;
mod error;
mod ids;
mod job;
pub mod limits;
mod load;
mod machine;
mod outcome;
mod output;
mod payload;
mod position;
mod record;
mod rule;
mod setting;
mod submission;
mod summary;
mod tasks;
mod terms;
pub mod text;

pub use amendment::{Amendment, Canceller, Dependencies, Eviction, Held, Paths, Retry, TaskChange, TaskTopic, Topic};
pub use array::{Array, Span};
pub use budget::{Budget, GpuTime};
pub use dialect::{CLUSTER_NAME, Dialect, Layout, ONLY_QUEUE, Threads};
pub use environment::{Environment, is_inherited};
pub use error::{Error, ErrorKind, Result};
pub use ids::{ClaimId, GpuId, JobKey, JobNumber, LedgerId, Token};
pub use job::{
    After, Class, Dependency, GpuNeeds, JobInfo, MemRate, Needs, NodeSet, OnLost, Payer, Reach, Request, Unmet, User,
    Warning,
};
pub use load::{Closed, Load, Spent, Tenancy, Tenant};
pub use machine::{Allocation, Core, Gpu, GpuReading, Hardware, Machine, Trouble, kind_matches};
pub use outcome::{Cause, EndedAttempt, GpuUsage, JobState, Outcome, Usage};
pub use payload::{BlobId, BlobRef, Bundle, Command, Content, Inherited, Manifest, Payload, PayloadRef, ResourceLimit};
pub use position::{Position, Positions};
pub use record::{
    AttemptDetails, AttemptRecord, AuditRecord, GpuUse, IDLE_PERCENT, JobLabel, JobRecord, Record, RecordBatch,
    StepRecord, Used,
};
pub use rule::{DEFAULT_GPU_WEIGHT, DEFAULT_HALF_LIFE, DEFAULT_HEAD_START, EVERY, Rule, RuleKind, node_matches};
pub use setting::{
    DEFAULT_GRACE, DEFAULT_RETENTION, Guest, GuestMachine, IdlePolicy, Maintenance, Setting, SettingKey, UserGroup,
    group_name,
};
pub use submission::{Submission, Submitted};
pub use summary::{Keepers, LedgerFact, LiveAttempt, Summary};
pub use tasks::{PAGE_TASKS, TaskPage};
pub use terms::{ALL_TASKS, ClassGroup, TaskGroups, TaskLabels, Terms};

pub const RELEASE: &str = env!("CARGO_PKG_VERSION");

/// The job options that this release has, and that some earlier release of the same format lacks. A job that uses one
/// names it in [`Needs::capabilities`], so that no node runs the job without it.
pub const CAPABILITIES: &[&str] = &[];
