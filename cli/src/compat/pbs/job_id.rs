//! Job ids as PBS writes them.

use peerq_model::{CLUSTER_NAME, Result};

use crate::{
    compat::common::invalid,
    spec::{Selection, parse_selection},
};

/// PBS exits with this status for an unknown job, and scripts test for it.
pub const UNKNOWN_JOB: u8 = 153;

/// `11.peerq`, or with `tasks` in brackets. A whole array has empty ones.
pub fn job_id(job: u64, tasks: Option<&str>) -> String {
    format!("{job}{}.{CLUSTER_NAME}", tasks.map(|tasks| format!("[{tasks}]")).unwrap_or_default())
}

/// `11`, `11[]` or `11[5]`, with any server's name after it.
pub fn parse_job(text: &str) -> Result<Selection> {
    let id = text.split(['.', '@']).next().unwrap_or_default();
    parse_selection(&id.trim_end_matches("[]").replacen('[', "_[", 1))
        .map_err(|_| invalid!("{text:?} is not a job id; give one that qsub printed, such as 11.{CLUSTER_NAME}"))
}
