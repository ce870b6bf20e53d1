//! What a step's client and its step runners say to each other.
//!
//! A step has one step runner on each of its nodes: a process inside the run's fence, which runs as the job's user and
//! parents that node's ranks. The frames here are its input and output. They travel as the bytes of an attached run do
//! (see [`crate::protocol::ToJob`]), so a step outlasts a restart of any daemon on the way.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

pub use crate::protocol::StepKey;
use crate::{
    protocol::{ByteBuf, MAX_CONTROL_FRAME_BYTES, Status, Stream},
    terminal::Size,
};

pub const MAX_FRAME_BYTES: usize = MAX_CONTROL_FRAME_BYTES;
pub const MAX_RANKS_PER_NODE: u32 = 1024;
/// The most steps at once on one node, of one run and of all.
pub const MAX_STEPS_PER_RUN: usize = 256;
pub const MAX_STEPS: usize = 1024;
/// A longer line is passed on in pieces.
pub const MAX_LINE_BYTES: usize = 64 << 10;
/// How long a client and a step runner go on without each other. A shorter time would end steps whose jobs keep their
/// leases. Time spent frozen or suspended does not count.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(300);
/// The value that comes with a signal that the supervisor sent to every process of a run. Each rank has had that one
/// already, so a client does not forward it.
pub const SENT_TO_ALL: usize = 0x7065_6572;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToRanks {
    /// Comes first, and is answered by `Ready` or `Refused`.
    Prepare(Box<Ranks>),
    Start {
        master_port: u16,
    },
    /// For each rank that reads the client. The next is sent only after `InputTaken`.
    Input(ByteBuf),
    InputEnd,
    /// USR1 and USR2 go to each rank's first process, and any other signal to its process group.
    Signal(i32),
    /// TERM to every process of the ranks, and KILL after [`crate::protocol::GRACE`].
    End,
    Resize(Size),
}

/// One node's ranks.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    pub argv: Vec<ByteBuf>,
    /// [`crate::protocol::Launch::node_env`] and the ranks' own variables override it.
    pub env: Vec<(ByteBuf, ByteBuf)>,
    pub workdir: ByteBuf,
    pub umask: u32,
    /// Whether each line starts with its rank.
    pub label: bool,
    /// Whether output waits for the end of its line.
    pub keeps_lines: bool,
    /// Whether the ranks' files keep what they hold.
    pub appends: bool,
    pub each: Vec<Rank>,
    pub world_size: u32,
    pub node_rank: u32,
    pub master: IpAddr,
    /// Whether `RANK` and the rest are also set without `PEERQ_` in front.
    pub sets_plain_names: bool,
    /// These override even the node's own.
    pub variables: Vec<(String, String)>,
    /// The name of a variable for each rank's process id.
    pub pid_variable: Option<String>,
    pub step: StepLabel,
}

/// What the step's record says of it, beside what is measured.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepLabel {
    pub number: u32,
    pub name: String,
    /// What it has on this node.
    pub cpus: u32,
    pub gpus: u32,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rank {
    pub number: u32,
    pub variables: Vec<(String, String)>,
    /// Its visible GPUs, by their places among the job's on this node. It can still open the others.
    pub gpus: Option<Vec<u32>>,
    /// Of stdin, stdout and stderr.
    pub routes: [Route; 3],
    /// Takes the place of the routes.
    pub terminal: Option<Size>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    #[default]
    Client,
    Nowhere,
    File(ByteBuf),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromRanks {
    /// The node of rank 0 has chosen a port.
    Ready { master_port: Option<u16> },
    /// No rank was started on this node, or not all.
    Refused(String),
    /// Output, already labelled.
    Lines(Stream, ByteBuf),
    /// Without `wants_more`, no rank here reads on.
    InputTaken { wants_more: bool },
    /// A rank's first process has ended.
    Exited { rank: u32, status: Status },
    /// The ranks are gone, and all their output was sent.
    Done,
}
