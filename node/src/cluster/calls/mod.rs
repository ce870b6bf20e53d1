//! What one daemon may ask of another outside the peer's protocol, each with the type of its reply.
//!
//! The asking node has already checked who its client is. Members trust each other.

/// Defines the calls of one service, and the enum of them that is a variant of [`Request`].
macro_rules! calls {
    ($service:ident($group:ident); $($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* } -> $reply:ty;)*) => {
        #[derive(serde::Serialize, serde::Deserialize)]
        pub enum $group {
            $($name($name)),*
        }
        $(
            $(#[$doc])*
            #[derive(Clone, serde::Serialize, serde::Deserialize)]
            pub struct $name {
                $(pub $field: $type),*
            }

            impl $crate::cluster::calls::Call for $name {
                type Reply = $reply;

                fn into_request(self) -> $crate::cluster::calls::Request {
                    $crate::cluster::calls::Request::$service($group::$name(self))
                }
            }
        )*
    };
}

pub mod history;
pub mod payloads;

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use peerq_api::{RunningView, SlotRequest, StepContext};
use peerq_gossip::{NodeId, WallTime};
use peerq_model::{ClaimId, Dialect, JobInfo, JobKey, Outcome, Result, User};
use peerq_supervisor::{
    protocol::{FetchScope, Reach},
    step::StepKey,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub trait Call {
    /// On the wire it is inside a [`Result`].
    type Reply: Serialize + DeserializeOwned;

    fn into_request(self) -> Request;
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Runner(RunnerCall),
    History(history::HistoryCall),
    Payloads(payloads::PayloadCall),
}

calls! {
    Runner(RunnerCall);

    /// The task's last attempt on that node.
    FindAttempt { job: JobKey, task: Option<u32>, is_expected: bool } -> Option<FoundAttempt>;
    DescribeAttempt { claim: ClaimId, dialect: Option<Dialect> } -> Option<StepTarget>;
    EndStep { key: StepKey } -> ();
    /// Whether anything of each job or task runs there.
    SignalJobs { targets: Vec<(JobKey, Option<u32>)>, signal: i32, reach: Reach } -> Vec<bool>;
    /// The addresses of `node` to which a connection could be made from there.
    ProbeAddresses { node: NodeId } -> Vec<IpAddr>;
    CheckHealth { users: Vec<String> } -> Checkup;

    // These go on as a stream after their reply.
    ReadOutput { info: Arc<JobInfo>, task: Option<u32>, runner: String, offset: u64, follow: Option<ClaimId> } -> ();
    Attach { claim: ClaimId, client: u64 } -> ();
    OpenStep { key: StepKey, is_new: bool } -> ();
    TakeStepSlots { claim: ClaimId, request: SlotRequest } -> ();
    ForwardPort { user: User, port: u16 } -> ();
    FetchFiles { info: Arc<JobInfo>, wanted: FetchScope } -> ();

    /// The attempts of these jobs that have no record yet, with their steps. It does not go on as a stream.
    ListSteps { jobs: BTreeSet<JobKey> } -> Vec<RunningView>;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct FoundAttempt {
    pub claim: ClaimId,
    pub attempt: u32,
    pub started: WallTime,
    /// `None` while it runs.
    pub ending: Option<(WallTime, Outcome)>,
}

#[derive(Serialize, Deserialize)]
pub struct Checkup {
    pub wall: WallTime,
    /// How long after reading its clock the node answered.
    pub took: Duration,
    pub uids: Vec<Result<Option<u32>>>,
    /// Whether it could make a connection of its own to the caller's port.
    pub can_dial: bool,
}

/// What a runner tells a step about the attempt that it joins.
#[derive(Serialize, Deserialize)]
pub struct StepTarget {
    pub attempt: u32,
    /// Never empty.
    pub peers: Vec<(NodeId, ClaimId)>,
    pub context: StepContext,
}
