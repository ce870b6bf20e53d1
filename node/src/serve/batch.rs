//! What the requests about many jobs share: finding the jobs at once, and a result for each.

use std::sync::Arc;

use peerq_api::{JobResult, Reply};
use peerq_placement::model::{JobNumber, Summary, limits};
use tokio::task::yield_now;

use super::{Answer, Client};

/// Items handled between yields, and results in one frame, so that a long list delays no lease.
pub const PAGE_ITEMS: usize = 1000;

impl Client {
    /// Each job that has not ended and that this client may act on, or else the result that says why not.
    pub(super) async fn find_unfinished(
        &self,
        numbers: Vec<JobNumber>,
        deed: &str,
    ) -> Answer<Vec<Result<Arc<Summary>, JobResult>>> {
        if numbers.len() > limits::JOB_CHANGES {
            return Err(format!(
                "one command makes at most {} changes\ntry: fewer jobs at a time",
                limits::JOB_CHANGES
            ));
        }
        self.await_jobs(&numbers).await;
        let find = |&number: &JobNumber| {
            let job = self.known_job(number).map_err(JobResult::Unknown)?;
            self.require_owner(&job.info, deed).map_err(JobResult::Refused)?;
            if job.state().is_final() { Err(JobResult::Ended(job.state())) } else { Ok(job) }
        };
        let mut jobs = Vec::new();
        for page in numbers.chunks(PAGE_ITEMS) {
            jobs.extend(page.iter().map(find));
            yield_now().await;
        }
        Ok(jobs)
    }

    pub(super) async fn send_results(&mut self, results: &[JobResult]) -> Answer {
        for page in results.chunks(PAGE_ITEMS) {
            self.send(&Reply::Results(page.into())).await?;
        }
        Ok(Reply::Done(String::new()))
    }
}
