//! What is said on the supervisor's socket. Every message is one frame of `peerq_gossip::codec`.
//!
//! A connection's first frame is an [`Open`], which settles what follows:
//!
//! | First frame | To the supervisor | From the supervisor |
//! |---|---|---|
//! | [`Open::Control`] | [`Command`] | [`Event`], starting with [`Event::Hello`] |
//! | [`Open::Attach`], [`Open::Step`] | [`ToJob`] | [`FromJob`] |
//! | [`Open::Read`], [`Open::Fetch`] | nothing | [`FromFile`] |
//! | [`Open::EndStep`], [`Open::Ping`] | nothing | nothing |
//! | [`Open::NumberStep`] | nothing | a `u32` |
//! | [`Open::ListSteps`] | nothing | [`StepsSoFar`] |
//! | [`Open::Unpack`] | [`ToUnpacker`] | [`FromUnpacker`] |
//!
//! The supervisor trusts whoever can connect, so the daemon checks that a client may see a run or act as a user. A
//! frame that is too large or cannot be read closes its connection, and nothing else.

use std::{fmt, path::PathBuf, time::Duration};

pub use peerq_model::{Reach, ResourceLimit, StepRecord, User, Warning};
use serde::{Deserialize, Serialize};
pub use serde_bytes::ByteBuf;

use crate::terminal::Size;

/// The largest [`Command`] or [`Event`].
pub const MAX_CONTROL_FRAME_BYTES: usize = 16 << 20;
/// The most bytes of a job's input, output or log that one frame carries.
pub const MAX_CHUNK_BYTES: usize = 64 << 10;
/// The largest [`Open`], [`ToJob`], [`FromJob`] or [`FromFile`].
pub const MAX_STREAM_FRAME_BYTES: usize = MAX_CHUNK_BYTES + 1024;
/// How much of an attached run's input or output may be unacknowledged. Past it, the writer waits.
pub const WINDOW_BYTES: usize = 256 << 10;
/// The most runs held at once, unforgotten results included. A launch past it is declined, and is not remembered.
pub const MAX_RUNS: usize = 4096;
/// The most [`Open::Read`] connections at once. One more is refused.
pub const MAX_READERS: usize = 64;
/// The most [`Open::Unpack`] connections at once. One more is refused.
pub const MAX_UNPACKERS: usize = 256;
/// A note, or the line of a [`Command::Stop`], is cut to this length.
pub const MAX_NOTE_BYTES: usize = 4096;
/// The reason for a decline, or of a [`Cause::Policy`], is cut to this length, so that a full `Hello` fits its frame.
pub const MAX_REASON_BYTES: usize = 1024;
/// How long a user lookup or a file system may hang before a launch is declined, or a read fails.
pub const HANG_LIMIT: Duration = Duration::from_secs(10);
/// How long an attached run, or its last output, waits for a client.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(30);

/// Names a run. The daemon never uses one twice.
pub type RunId = u64;

/// Microseconds of `CLOCK_BOOTTIME`, as [`crate::now`] gives them.
pub type Micros = u64;

/// Names a step's part on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StepKey {
    pub run: RunId,
    /// Chosen at random by the client.
    pub id: u64,
    /// Who is asking. Only the run's own user is served.
    pub uid: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Open {
    /// Replaces the earlier control connection, once the commands that it had already delivered are carried out.
    Control,
    /// Replaces the run's earlier connection. Each client picks `client` at random. A new client is taken only with
    /// [`Launch::keep`]: its offsets count from 0, and the one before it is refused from then on.
    Attach { run: RunId, client: u64 },
    /// Sends the regular file at `path`, as `user` may read it, from `offset`. With `follow` it waits for that run to
    /// start, and goes on until it has ended. Closing either direction of the connection ends the reading.
    Read { user: User, path: ByteBuf, offset: u64, follow: Option<RunId> },
    /// Connects to a step's step runner (see [`crate::step`]), which is first started if `is_new` and it is not there.
    /// While the run is unknown, starting, frozen or suspended, the connection for a new one is closed unanswered.
    Step { key: StepKey, is_new: bool },
    /// Ends the step's ranks, if any are left, and forgets it.
    EndStep(StepKey),
    /// Answered by how often this was asked of the run before.
    NumberStep { run: RunId },
    /// Sends files of `folder`, as `user` may read them, in a tar. It counts as one of [`MAX_READERS`].
    Fetch { user: User, folder: ByteBuf, wanted: FetchScope },
    /// Answered by closing the connection, which shows that the supervisor's loop is running.
    Ping,
    /// Makes `folder` from the files of `--send`, as `user`, unless it is there. It appears only once it is whole, and
    /// nothing is left if the connection closes before that. A file system that hangs closes the connection.
    Unpack { user: User, folder: ByteBuf },
    /// Answered by [`StepsSoFar`], unless the run is unknown.
    ListSteps { run: RunId },
}

/// The parts of a live run's steps on this node. One that runs is described as if it were cut short now.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepsSoFar {
    pub ended: Vec<StepRecord>,
    pub running: Vec<StepRecord>,
}

/// Sent only after [`FromUnpacker::Wanted`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToUnpacker {
    /// One of [`crate::pieces`], in order.
    Piece(ByteBuf),
    End,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromUnpacker {
    /// The folder is not there yet.
    Wanted,
    /// The folder is there, and is the user's own.
    Done,
    Failed {
        reason: String,
        fault: Fault,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FetchScope {
    /// What was made or changed since [`Open::Unpack`] made the folder.
    Results,
    Paths(Vec<ByteBuf>),
    /// Sends nothing, and removes the folder.
    Removal,
}

/// A command about a run that is unknown, or has ended, does nothing (except `Launch` and `Forget`).
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Command {
    /// Answered by `Started` and later `Ended`, or by `Ended` alone. Ignored if the run is known.
    Launch(Box<Launch>),
    /// Replaces the lease deadline. `None` never freezes. A deadline that is still ahead thaws the run, unless it is
    /// suspended.
    Extend { run: RunId, deadline: Option<Micros> },
    /// Replaces the time limit. A warning that was sent is sent again only if its new time is still ahead.
    Limit { run: RunId, time_limit: Option<Duration> },
    /// Freezes the run, whatever its lease, and stops its clock. A run that is starting is frozen as it starts. Each
    /// one is answered by `Suspended`, unless the run is being stopped.
    Suspend { run: RunId },
    /// Undoes `Suspend`. A run whose lease is over stays frozen. Each one is answered by `Resumed`.
    Resume { run: RunId },
    /// Answered by `MemoryMeasured`, if the run is live.
    MeasureMemory { run: RunId },
    /// Sends TERM to every process, and KILL after [`Launch::grace`] to those that are left. A run that is frozen, suspended or not yet started is
    /// killed at once. The first cause stands. `line` is appended to the output, as by `Note`.
    Stop { run: RunId, cause: Cause, line: Option<String> },
    /// Kills every process at once. A frozen one runs no further instruction.
    Kill { run: RunId, cause: Cause },
    /// It waits while the run is starting, frozen or suspended.
    Signal { run: RunId, signal: i32, reach: Reach },
    /// Appends `text` and a newline to the output file or, without one, to an attached run's stderr.
    Note { run: RunId, text: String },
    /// Adds to the run's [`Limits::denied_devices`]. What its processes already have open stays usable.
    Deny { run: RunId, devices: Vec<PathBuf> },
    /// The daemon has the result on disk. Send it promptly: only now is the run's cgroup used again.
    Forget { run: RunId },
    /// Exits as soon as no run or result is held. A later `Launch` or control connection takes it back.
    Shutdown,
    /// As `Extend`, and answered by `Unpinned` with the same token, if the run is held.
    Unpin { run: RunId, deadline: Micros, token: [u64; 2] },
    /// Says whether a suspended run's clock goes on, until it is resumed. One that is not suspended ignores it.
    Park { run: RunId, is_parked: bool },
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub run: RunId,
    pub user: User,
    /// An absolute path.
    pub workdir: ByteBuf,
    /// A script's body. Without one, `argv[0]` is a command, looked up on the `PATH` of `env`.
    ///
    /// Its `$0` is a copy in the supervisor's folder or, if the disk is full or the user cannot reach that, one in
    /// memory, at `/proc/<first process>/fd/<n>`. With no `#!` line it runs under bash, or sh where there is none.
    pub script: Option<ByteBuf>,
    /// The name of that copy. One that is no plain file name becomes `script`.
    pub script_name: String,
    /// The command and its arguments, or only the arguments of a script.
    pub argv: Vec<ByteBuf>,
    /// The whole environment, as names and values. Of two equal names the later wins. The supervisor adds only
    /// `PEERQ_CGROUP` (or, without cgroups, `PEERQ_SUPERVISOR`) and, with scratch, `TMPDIR`. A `TMPDIR` that the user
    /// can neither write nor make becomes `/tmp`.
    pub env: Vec<(ByteBuf, ByteBuf)>,
    /// What describes this node's part of the job. It overrides `env`, and the environment of each step.
    pub node_env: Vec<(ByteBuf, ByteBuf)>,
    /// Files for the job to read, each as the name of a variable and the text. The variable holds the file's path.
    pub files: Vec<(String, String)>,
    /// `None` is 022.
    pub umask: Option<u32>,
    /// Soft limits, each lowered to the most that this node allows. Those that are left out are the node's own.
    pub resource_limits: Vec<(ResourceLimit, u64)>,
    /// As in [`peerq_model::Inherited`]. A command that is missing then fails the run, instead of declining it.
    pub login_path: Option<ByteBuf>,
    /// The time between TERM and KILL, also for its steps.
    pub grace: Duration,
    /// Takes stdout and stderr. Without it they go to the client if `attached`, and are otherwise dropped.
    pub output: Option<Output>,
    /// Takes stderr instead, and the supervisor's notes.
    pub error: Option<Output>,
    /// The absolute path of a file for stdin.
    pub input: Option<ByteBuf>,
    /// Whether a client will come through [`Open::Attach`]. Otherwise stdin is `/dev/null`.
    pub attached: bool,
    /// An attached run's streams are a terminal.
    pub terminal: Option<Size>,
    /// Replaces [`CLIENT_TIMEOUT`]. A terminal that waits so keeps only its latest output, and never holds up the job.
    pub keep: Option<Duration>,
    /// Holds the fence and the scratch folder for ranks. It has no command or output, and no signal reaches it. Once
    /// stopped, it ends as soon as its ranks have. If attached, it also ends at its first byte of input, which is its
    /// exit status.
    pub is_placeholder: bool,
    /// Counted from `Started`. Time spent frozen counts, and time spent suspended does not, unless it is parked.
    pub time_limit: Option<Duration>,
    pub warning: Option<Warning>,
    /// When the lease runs out. Past it, the run does not start, or is frozen.
    pub deadline: Option<Micros>,
    pub limits: Limits,
    /// An absolute path, under which a private folder is made, exported as `TMPDIR`, and removed afterwards.
    pub scratch_parent: Option<PathBuf>,
    /// Runs first. If it fails or times out, the launch is declined as the node's fault.
    pub prolog: Option<Hook>,
    /// Runs once the job's processes are gone, and also after a prolog or a start that failed.
    pub epilog: Option<Hook>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// An absolute path. Its folder is made if it is missing.
    pub path: ByteBuf,
    /// Whether to keep what the file holds.
    pub append: bool,
    /// A line to write first, without its newline.
    pub marker: Option<String>,
    /// A file that is there already, and was last written before this many seconds of Unix time, is not this job's.
    /// It is renamed, and never emptied.
    pub rename_older_than: Option<u64>,
}

/// The fence. Runs with equal limits reuse cgroups, which makes their starts cheaper.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Caps CPU time at this many cores' worth, unless `binding` is given.
    pub cores: Option<u32>,
    pub binding: Option<Binding>,
    /// Memory and swap together.
    pub memory_bytes: Option<u64>,
    /// Processes and threads together.
    pub processes: Option<u32>,
    /// Device files that the job may not open, under any name. One that does not exist is skipped.
    pub denied_devices: Vec<PathBuf>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Binding {
    /// The kernel's numbers for the cores.
    pub cores: Vec<u32>,
    /// The NUMA nodes that memory comes from. Empty is all of them.
    pub memory_nodes: Vec<u32>,
}

/// A site's program, run in `/` as the supervisor's own user, outside the fence.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hook {
    pub path: PathBuf,
    pub timeout: Duration,
    /// Its whole environment, apart from a standard `PATH`.
    pub env: Vec<(String, String)>,
}

/// Why a run was stopped.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    Cancelled,
    TimeLimit,
    LeaseLost,
    ClientGone,
    Policy(String),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// The first event on each control connection.
    Hello(Hello),
    /// The first process has become the job.
    Started { run: RunId, handle: Handle },
    /// A step has come or gone in a run that has no cgroup.
    HandleChanged { run: RunId, handle: Handle },
    /// Its lease has run out, whether or not it is suspended.
    Frozen { run: RunId },
    /// Its lease was renewed. If it is suspended, it stays so.
    Thawed { run: RunId },
    /// Answers `Suspend`.
    Suspended { run: RunId },
    /// Answers `Resume`.
    Resumed { run: RunId },
    /// The run's memory now, without page cache. It is 0 if it cannot be read.
    MemoryMeasured { run: RunId, held_bytes: u64 },
    /// The result, which is kept until `Forget`.
    Ended { run: RunId, ending: Ending },
    /// Frees the resources of a run that ended with [`Ending::withheld`]. It comes even after `Forget`. `trouble` says
    /// why the scratch folder could not be removed.
    Released { run: RunId, trouble: Option<String>, epilog_failure: Option<String> },
    /// Answers `Unpin`.
    Unpinned { run: RunId, token: [u64; 2] },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    pub pid: u32,
    pub not_enforced: Vec<Limitation>,
    /// Whether [`Limits::denied_devices`] is enforced.
    pub fences_devices: bool,
    /// Every run held. One that is not listed has no process left, apart from `survivors`.
    pub runs: Vec<(RunId, State)>,
    /// Processes of a dead supervisor's jobs that were sent KILL and have not died yet.
    pub survivors: Vec<u32>,
    /// Its release's [`peerq_model::CAPABILITIES`].
    pub capabilities: Vec<String>,
}

/// Something that is not enforced on this node, in words for people.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limitation {
    /// A sentence.
    pub what: String,
    pub cause: String,
    pub remedy: String,
    /// Whether it is the cgroups' doing, and not that of the supervisor's own limits.
    pub in_cgroups: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// `Started` or `Ended` will follow.
    Starting,
    /// It has started and not ended. `frozen` means that its lease has run out.
    Live { handle: Handle, frozen: bool, suspended: bool },
    /// Listed until it is both forgotten and released.
    Ended(Ending),
}

/// Finds a run's processes without the supervisor's help: see [`crate::freeze`] and [`crate::run_of`]. It is good until
/// `Forget` is sent.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Handle {
    /// The first process, which leads the run's session.
    pub pid: u32,
    pub tracking: Tracking,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tracking {
    Cgroup(CgroupPaths),
    /// No cgroups: its step runners and its first process.
    Session(Vec<Leader>),
}

/// Where a cgroup is. On v1 each controller may have a folder of its own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CgroupPaths {
    pub v2: bool,
    /// A job's `PEERQ_CGROUP`. Where v1 hierarchies differ, it is the one that fences devices.
    pub name: String,
    pub freezer: PathBuf,
    pub memory: Option<PathBuf>,
    pub cpuacct: Option<PathBuf>,
}

/// The root of a tree of processes. Its start time tells it from a later process with the same pid.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Leader {
    pub pid: libc::pid_t,
    pub start_ticks: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub usage: Usage,
    /// Whether it was warned of the time limit that it had at its end.
    pub was_warned: bool,
    /// `None`: the resources are free. Otherwise they stay taken until [`Event::Released`].
    pub withheld: Option<Withheld>,
    /// What `Released` said, for a daemon that missed it and finds this in `Hello`.
    pub trouble: Option<String>,
    /// The last lines of its output file and then of its error file, unless it completed or was cancelled.
    pub tail: ByteBuf,
    /// Its steps on this node, by number, and how many more there were.
    pub steps: Vec<StepRecord>,
    pub more_steps: u32,
    /// As `trouble`.
    pub epilog_failure: Option<String>,
}

impl Ending {
    /// With nothing measured, and nothing withheld.
    pub fn of(outcome: Outcome) -> Self {
        let (usage, tail, steps) = Default::default();
        Self {
            outcome,
            usage,
            was_warned: false,
            withheld: None,
            trouble: None,
            tail,
            steps,
            more_steps: 0,
            epilog_failure: None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Withheld {
    /// The epilog is running, or the scratch folder is being removed. This is routine.
    Cleaning,
    /// These processes (the first few) outlived KILL.
    Unkillable { pids: Vec<u32> },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    /// How the first process ended, and why we stopped it if we did. A run that was stopped before it had a process
    /// counts as killed by signal 9.
    Exited { status: Status, cause: Option<Cause> },
    /// The kernel killed one of its processes for memory, whatever the first process then returned. The others are
    /// killed within seconds. This peak is the kernel's, so it counts page cache.
    OutOfMemory { limit_bytes: Option<u64>, peak_bytes: Option<u64> },
    /// Its lease ran out, or the daemon withdrew it, before it had started.
    Lost,
    /// Nothing of the job ran.
    Declined { reason: String, fault: Fault },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Status {
    Code(i32),
    Signal(i32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// Its user, working folder, command or output file is missing here, or hangs.
    Job,
    /// The prolog, a cgroup, the scratch folder or a fork failed.
    Node,
}

/// A reading that could not be taken is `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_time: Option<Duration>,
    /// Without page cache. The kernel keeps no such peak, so this is the larger of periodic samples of the whole job
    /// and the peak of its largest process.
    pub peak_memory_bytes: Option<u64>,
    /// From storage, so not what the page cache served.
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

/// From an attached client. On each connection both sides send again all that is unacknowledged, and drop what they
/// already have, so nothing is lost or repeated. [`crate::Session`] is the client.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToJob {
    /// Bytes for stdin. `offset` counts from the start of the input.
    Input { offset: u64, bytes: ByteBuf },
    /// The input ends at `offset`.
    InputEnd { offset: u64 },
    /// A signal for the first process's group. `index` counts the client's signals from 0.
    Signal { index: u64, signal: i32 },
    /// The output before `offset` is delivered.
    Ack { offset: u64 },
    /// `Finished` arrived, so the supervisor need not wait for another connection.
    Bye,
    /// The client's terminal has this size now.
    Resize(Size),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromJob {
    /// `offset` counts the bytes of both streams together.
    Output { offset: u64, stream: Stream, bytes: ByteBuf },
    /// The job has the input before `input`, and the first `signals` signals. `input_closed`: it takes no more.
    Ack { input: u64, input_closed: bool, signals: u64 },
    /// The run has ended, and all of its output was acknowledged.
    Finished,
    /// Why this client cannot attach. The connection then closes.
    Refused(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// Any number of `Data`, then `End` or `Failed`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromFile {
    Data(ByteBuf),
    End,
    Failed(String),
    /// Comes first in a fetch: the bytes of all its files.
    Size(u64),
}

impl Status {
    /// As a shell gives it.
    pub fn shell_code(self) -> i32 {
        match self {
            Status::Code(code) => code,
            Status::Signal(signal) => 128 + signal,
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Status::Code(code) => write!(f, "exit status {code}"),
            Status::Signal(signal) => write!(f, "signal {signal}"),
        }
    }
}
