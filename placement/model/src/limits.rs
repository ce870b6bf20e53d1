//! The sizes past which a request is refused. `docs/administering/limits.md` lists them for users.

use std::{ops::RangeInclusive, time::Duration};

pub const SCRIPT_BYTES: usize = 4 << 20;
/// Arguments and environment together. The kernel's usual limit for both is 2 MiB.
pub const ARGUMENT_BYTES: usize = 1 << 20;
/// The kernel's limit for any one argument or variable.
pub const ONE_ARGUMENT_BYTES: usize = (128 << 10) - 1;
/// The files of `--send`.
pub const BUNDLE_BYTES: u64 = 10 << 30;
/// The same as they are stored, with room for their headers.
pub const BUNDLE_STORED_BYTES: u64 = BUNDLE_BYTES + (1 << 30);
/// A command line or script of up to this size travels with its job, and is no blob.
pub const INLINE_BYTES: usize = 512;
/// For how long a job that did not complete keeps its environment and files, for `rerun`.
pub const RERUN_WINDOW: Duration = Duration::from_secs(7 * 86_400);
pub const NAME_BYTES: usize = 1024;
pub const COMMENT_BYTES: usize = 1024;
pub const PATH_BYTES: usize = 4095;
pub const NODE_NAME_BYTES: usize = 64;
pub const ALLOWED_NODES: usize = 1024;
pub const CAPABILITIES: usize = 64;
pub const GPU_KINDS: usize = 16;
pub const CPUS: u32 = 1 << 16;
pub const GPUS: u32 = 1024;
pub const MEMORY_MIB: u64 = 1 << 30;
pub const ARRAY_TASKS: u64 = 1_000_000;
pub const ARRAY_SPANS: usize = 4096;
pub const PRIORITY: RangeInclusive<i16> = -1000..=1000;
pub const TIME_LIMIT: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(3650 * 86_400);
pub const LEASE: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(86_400);
pub const KEEP: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(86_400);

/// A task that is lost this many times ends as `lost`: it may be what kills its nodes.
pub const ATTEMPTS: u32 = 5;

/// A job fails if every node has declined it this soon after its submit. An older one is tried again.
pub const FAIL_DECLINED_WITHIN: Duration = Duration::from_secs(5);
/// A job is held once every node has been declining it for this long.
pub const HOLD_DECLINED_AFTER: Duration = Duration::from_secs(3600);

/// A job preempts nothing on a node that has declined it for this long, or for as long as that has been declining it.
pub const SPARE_AFTER_DECLINE: Duration = Duration::from_secs(600);
pub const HEALTH_INTERVAL: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(86_400);

/// A task that is requeued this many times ends: its checkpoints may be getting it nowhere.
pub const REQUEUES: u32 = 1000;
pub const RETRIES: u32 = 100;
pub const GANG_NODES: u32 = 1024;
pub const RANKS: u32 = 1 << 20;
pub const SIGNALS: RangeInclusive<i32> = 1..=64;
pub const DEPENDENCIES: usize = 1024;
pub const FEATURES: usize = 64;
/// The classes that one task may run in: its partitions and, if it is exclusive, the sizes of their nodes.
pub const ALTERNATIVES: usize = 32;
/// The different terms that updates may give the tasks of one array.
pub const TASK_TERMS: usize = 64;
/// The ranges of one array's tasks that may be held, released or updated.
pub const TASK_CHANGES: usize = 4096;
/// The names and comments that the tasks of one array have of their own. Its summary carries them all.
pub const TASK_LABEL_BYTES: usize = 256 << 10;
/// The jobs of one request for an update. A client sends more in several.
pub const UPDATED_JOBS: usize = 1000;
/// Between TERM and KILL.
pub const GRACE: Duration = Duration::from_secs(3600);
/// A preempted job has at most this long between its warning and TERM.
pub const PREEMPTION_NOTICE: Duration = Duration::from_secs(300);
/// Rules of each kind, and names in one rule.
pub const RULES: usize = 4096;
pub const RULE_NAMES: usize = 2048;
pub const BUDGET_HOURS: f64 = 1e9;
/// The groups that rules and admins name, and the members of one.
pub const GROUPS: usize = 1024;
pub const GROUP_MEMBERS: usize = 16_384;

/// The end of its output that the record of a failed attempt keeps.
pub const TAIL_BYTES: usize = 2048;
pub const TAIL_LINES: usize = 20;
/// The failed attempts of one job that keep a tail.
pub const TAILS: u32 = 1000;
/// The ranges of an array's tasks whose canceller is named. The audit log has them all.
pub const CANCELLERS: usize = 256;
/// The steps that the record of an attempt lists, on each node.
pub const RECORDED_STEPS: usize = 1000;
pub const STEP_NAME_BYTES: usize = 64;

pub const LEDGER_JOBS: usize = 1024;
/// A ledger closes at this much of requests and command lines, so that its snapshot fits in one frame.
pub const LEDGER_BYTES: usize = 16 << 20;
/// Submits that one node may have waiting for their ledger.
pub const OPEN_SUBMITS: usize = 1024;
/// Unfinished jobs in the whole cluster. An array is one job.
pub const QUEUED_JOBS: usize = 500_000;
/// Changes or signals in one command: two for each job of a full queue.
pub const JOB_CHANGES: usize = 2 * QUEUED_JOBS;
