//! The calls that several commands make.

use std::sync::LazyLock;

use nix::unistd::{User, geteuid};
use peerq_api::{
    ClientError, GpuView, JobChange, JobResult, JobView, NodeView, Request, SettingsView, TaskRequest, request,
};
use peerq_model::{ErrorKind, JobNumber, ONLY_QUEUE, Reach, Result, Rule, RuleKind};

use super::daemon::{ANSWER_LIMIT, CLUSTER_ANSWER_LIMIT, Daemon};
use crate::spec::{JobRef, Selection};

/// As the node names this user.
pub static USER_NAME: LazyLock<String> =
    LazyLock::new(|| User::from_uid(geteuid()).ok().flatten().map_or_else(|| geteuid().to_string(), |user| user.name));

impl Daemon {
    pub fn nodes(&self) -> Result<Vec<NodeView>> {
        Ok(self.call(&request::ListNodes)?)
    }

    pub fn gpus(&self) -> Result<Vec<GpuView>> {
        Ok(self.call(&request::ListGpus)?)
    }

    pub fn settings(&self) -> Result<SettingsView> {
        Ok(self.call(&request::GetSettings)?)
    }

    pub fn queues(&self) -> Result<Vec<Queue>> {
        let rules = self.settings()?.with_members().rules.remove(&RuleKind::Partition).unwrap_or_default();
        if rules.is_empty() {
            let (name, rule) = (ONLY_QUEUE.into(), Rule::default());
            return Ok(vec![Queue { name, is_default: true, rule, is_partition: false }]);
        }
        let is_alone = rules.len() == 1;
        let queue =
            |(name, rule): (_, Rule)| Queue { name, is_default: is_alone || rule.is_default, rule, is_partition: true };
        Ok(rules.into_iter().map(queue).collect())
    }

    pub fn show(&self, JobRef(job, task): JobRef) -> Result<JobView> {
        Ok(self.call(&request::Show { job, task })?)
    }

    pub fn job(&self, job: JobNumber) -> Result<JobView> {
        self.show(JobRef(job, None))
    }

    pub fn find_job(&self, job: JobNumber) -> Result<Option<JobView>> {
        self.job(job).map(Some).or_else(|error| if error.kind == ErrorKind::UnknownJob { Ok(None) } else { Err(error) })
    }

    /// Returns when the job or task has ended, even across a restart of the node.
    pub fn wait(&self, JobRef(job, task): JobRef) -> Result<JobView> {
        Ok(self.retry(|| self.send(&request::Wait { job, task, cancels_on_disconnect: false })?.receive())?)
    }

    pub fn change_jobs(&self, changes: &[(JobNumber, JobChange)]) -> Result<Vec<JobResult>> {
        let request = request::ChangeJobs { changes: changes.into() };
        Ok(self.retry(|| self.results(&request, changes.len()))?)
    }

    /// What each asks for now, for an update to change.
    pub fn requests_of(&self, ids: &[Selection]) -> Result<Vec<Result<Vec<TaskRequest>>>> {
        let (jobs, mut requests) = (ids.iter().map(|id| (id.0, id.1)).collect(), Vec::new());
        self.send(&request::GetUpdates { jobs })?.receive_each(Some(CLUSTER_ANSWER_LIMIT), |it| requests.push(it))?;
        Ok(requests)
    }

    /// For a client that gives up on its job. It does not wait for a node that is away.
    pub fn try_cancel(&self, job: JobNumber) {
        drop(self.call(&request::ChangeJobs { changes: vec![(job, JobChange::Cancel)] }));
    }

    /// It is never sent again after a lost reply, since a job may count its signals.
    pub fn signal_jobs(&self, jobs: &[(JobNumber, Option<u32>)], signal: i32, reach: Reach) -> Result<Vec<JobResult>> {
        Ok(self.results(&request::SignalJobs { targets: jobs.into(), signal, reach }, jobs.len())?)
    }

    fn results<R: Request<Item = Vec<JobResult>>>(&self, request: &R, count: usize) -> Result<R::Item, ClientError> {
        let mut results = Vec::new();
        self.send(request)?.receive_each(Some(ANSWER_LIMIT), |page| results.extend(page))?;
        let mismatch = || ClientError::Garbled(std::io::Error::other("it did not give one result for each job"));
        if results.len() == count { Ok(results) } else { Err(mismatch()) }
    }
}

pub fn is_own(job: &JobView) -> bool {
    job.user == *USER_NAME
}

/// A partition, or the whole of a cluster that has none.
pub struct Queue {
    pub name: String,
    pub is_default: bool,
    pub rule: Rule,
    pub is_partition: bool,
}

impl Queue {
    /// Where there are no partitions, a job may name any.
    pub fn has_name(&self, name: &str) -> bool {
        !self.is_partition || self.name.eq_ignore_ascii_case(name)
    }

    pub fn has(&self, node: &NodeView) -> bool {
        !self.is_partition || node.partitions.contains(&self.name)
    }

    pub fn max_time_s(&self) -> Option<u64> {
        self.rule.max_time.map(|limit| limit.as_secs())
    }
}
