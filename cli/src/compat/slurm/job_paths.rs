//! The true paths of the files of a job, or of one task of an array.

use peerq_gossip::{NodeId, WallTime};
use peerq_model::{JobInfo, Request, User};

use crate::compat::common::JobRow;

pub fn output(row: &JobRow) -> Option<String> {
    path(row, row.job.output.as_deref(), row.job.array.is_none())
}

/// That of the output, where stderr has no file of its own.
pub fn error(row: &JobRow) -> Option<String> {
    path(row, row.job.error.as_deref(), row.job.array.is_none()).or_else(|| output(row))
}

pub fn input(row: &JobRow) -> String {
    path(row, row.job.input.as_deref(), false).unwrap_or("/dev/null".into())
}

/// A view has patterns for an array's files and for any input. A row of several tasks keeps them.
fn path(row: &JobRow, pattern: Option<&str>, is_expanded: bool) -> Option<String> {
    let (job, pattern) = (&row.job, pattern?);
    if is_expanded || (job.array.is_some() && row.task().is_none()) {
        return Some(std::path::Path::new(&job.workdir).join(pattern).to_string_lossy().into());
    }
    let (workdir, output) = (job.workdir.as_bytes().to_vec().into(), Some(pattern.as_bytes().to_vec().into()));
    let info = JobInfo {
        number: row.number(),
        user: User { name: job.user.clone(), uid: job.uid },
        request: Request {
            name: job.name_in_files.as_ref().unwrap_or(&job.name).clone(),
            dialect: job.dialect,
            workdir,
            output,
            ..Request::default()
        },
        // No pattern names any of these.
        origin: NodeId(0),
        submitted: WallTime(job.submitted_ms),
        lease: Default::default(),
        on_lost: Default::default(),
        unknown: Default::default(),
    };
    let path = info.output_path(row.task(), row.nodes.first().map_or("%N", |node| node))?;
    Some(String::from_utf8_lossy(&path).into())
}
