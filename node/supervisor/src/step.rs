//! What a step's client and its step runners say to each other.
//!
//! A step has one step runner on each of its nodes: a process inside the run's fence, which runs as the job's user and
//! parents that node's ranks. The frames here are its input and output. They travel as the bytes of an attached run do
//! (see [`crate::protocol::ToJob`]), so a step outlasts a restart of any daemon on the way.

use std::{net::IpAddr, time::Duration};

use serde::{Deserialize, Serialize};

pub use crate::protocol::StepKey;
use crate::{
    protocol::{ByteBuf, MAX_CONTROL_FRAME_BYTES, ResourceLimit, Status, Stream},
    terminal::Size,
};

pub const MAX_FRAME_BYTES: usize = MAX_CONTROL_FRAME_BYTES;
pub const MAX_RANKS_PER_NODE: u32 = 1024;
/// The most steps at once on one node, of one run and of all.
pub const MAX_STEPS_PER_RUN: usize = 256;
pub const MAX_STEPS: usize = 1024;
/// What the ranks of one node may publish for one fence.
pub const MAX_PUBLISHED_BYTES: usize = 8 << 20;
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
    /// TERM to every process of the ranks, and KILL after [`crate::protocol::Launch::grace`].
    End,
    Resize(Size),
    Mpi(ToMpi),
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
    /// These override the job's.
    pub resource_limits: Vec<(ResourceLimit, u64)>,
    pub mpi: Option<World>,
}

/// All the ranks of a step, as an MPI library is told of them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct World {
    /// It is random, since a PMIx server on loopback takes whoever knows it.
    pub name: String,
    /// The name and the ranks of each node, by [`Ranks::node_rank`].
    pub nodes: Vec<(String, Vec<u32>)>,
    /// The step must not start without PMIx.
    pub needs_pmix: bool,
}

/// Which of the exchanges that may be under way at once some data belongs to.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Fence {
    Pmi,
    /// Among these ranks, or among all if there are none.
    Pmix(Vec<u32>),
}

/// Step runners exchange what their MPI ranks publish through the client, so they need no port of their own.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum FromMpi {
    /// A rank here is an MPI program, so the others would wait for ever for one that failed.
    Joined,
    /// This rank has finalised, and nobody waits for it any more.
    Left(u32),
    Aborted {
        rank: u32,
        code: i32,
    },
    /// The ranks here have entered a fence among so many nodes, with this data.
    Entered {
        fence: Fence,
        nodes: u32,
        data: ByteBuf,
    },
    /// For what one rank of another node has published.
    Ask {
        id: u64,
        node_rank: u32,
        rank: u32,
    },
    Answer {
        id: u64,
        node_rank: u32,
        data: Option<ByteBuf>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ToMpi {
    /// The data of one node in a fence that all have entered.
    Gathered {
        fence: Fence,
        data: ByteBuf,
        is_last: bool,
    },
    /// `node_rank` is the asker's.
    Ask {
        id: u64,
        node_rank: u32,
        rank: u32,
    },
    Answer {
        id: u64,
        data: Option<ByteBuf>,
    },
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
    /// Takes the place of [`Ranks::argv`].
    pub argv: Option<Vec<ByteBuf>>,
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
    Ready {
        master_port: Option<u16>,
    },
    /// No rank was started on this node, or not all.
    Refused(String),
    /// Output, already labelled.
    Lines(Stream, ByteBuf),
    /// Without `wants_more`, no rank here reads on.
    InputTaken {
        wants_more: bool,
    },
    /// A rank's first process has ended.
    Exited {
        rank: u32,
        status: Status,
    },
    /// The ranks are gone, and all their output was sent.
    Done,
    /// Something that the user should know.
    Remark(String),
    Mpi(FromMpi),
}
