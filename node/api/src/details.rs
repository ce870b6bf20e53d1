//! What `show` adds to the view of a job: its command, and each attempt and step with its use.

use peerq_model::{Error, GpuUse, JobState, StepRecord, Used};
use serde::{Deserialize, Serialize};

use crate::{history::Entry, views::JobView};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobDetails {
    pub job: JobView,
    /// For the owner and admins, where it was recorded. For a script, these are the job's name and the arguments.
    pub command: Option<Vec<String>>,
    pub has_script: bool,
    /// The latest that have ended, oldest first. A multi-node attempt has one for each node.
    pub attempts: Vec<AttemptView>,
    pub has_earlier_attempts: bool,
    /// Why the command or some attempts may be left out.
    pub incomplete: Option<Error>,
}

/// One attempt on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AttemptView {
    pub task: Option<u32>,
    pub attempt: u32,
    pub node: String,
    pub state: JobState,
    /// It was stopped so as to go on later.
    pub requeued: bool,
    /// It only held one of the later nodes of a multi-node job.
    pub placeholder: bool,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub reason: Option<String>,
    pub started_ms: u64,
    pub ended_ms: u64,
    pub cpus: u32,
    pub mem_mib: u64,
    pub usage: Used,
    pub gpus: Vec<GpuUse>,
    pub gpu_type: Option<String>,
    pub steps: Vec<StepView>,
    /// How many more steps there were than are listed.
    pub more_steps: u32,
}

/// One step's part on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StepView {
    pub step: u32,
    pub name: String,
    pub started_ms: u64,
    pub ended_ms: u64,
    pub ranks: u32,
    pub cpus: u32,
    pub gpus: u32,
    /// `None` if it was cut short.
    pub exit_code: Option<i32>,
    pub usage: Used,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CommandView {
    pub job: u64,
    /// The program or the script's path, and the arguments. It is empty for a script that came from no file.
    pub words: Vec<String>,
}

/// An attempt on one node that has no record yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunningView {
    pub node: String,
    /// With the steps that have ended.
    pub entry: Entry,
    pub running_steps: Vec<StepRecord>,
}
