//! What a client may ask of its local node, the views that it gets back, and a blocking client.
//!
//! The views are also the JSON that `--json` prints, so a field is never renamed or removed.

mod client;
mod details;
pub mod history;
mod mail;
mod protocol;
pub mod request;
pub mod rules;
pub mod sockets;
pub mod text;
pub mod units;
pub mod upload;
mod views;

pub use client::{Client, ClientError, SOCKET_NAME, STORE_NAME, with_socket_path};
pub use details::{AttemptView, CommandView, JobDetails, RunningView, StepView};
pub use mail::Mail;
pub use protocol::{Frame, HandsOver, MAX_REQUEST_BYTES, NoItems, Request, Response};
pub use request::{
    AttemptRef, DrainChange, DrainTarget, EndedJobs, FetchTarget, Forecast, Invitation, JobChange, JobOutput,
    JobResult, Listed, RerunTasks, RuleEdit, SlotReply, SlotRequest, StepContext, StepSlot, StreamSource, TaskRequest,
};
pub use views::*;

/// Under this name the binary runs a command on another node of its job, as `rsh` would.
pub const REMOTE_SHELL: &str = "peerq-rsh";
