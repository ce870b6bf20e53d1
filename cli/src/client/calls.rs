//! The questions that many commands ask of the node.

use std::{collections::BTreeMap, sync::LazyLock};

use anyhow::Result;
use nix::unistd::{User, geteuid};
use peerq_api::{GpuView, JobView, NodeView, Reply, Request, units::parse_time_limit};
use peerq_gossip::WallTime;
use peerq_placement::model::{ONLY_QUEUE, RuleKind};

use crate::{
    console::remark,
    home::{ANSWER_LIMIT, Daemon, unexpected},
    render,
};

/// As the node names this user.
pub static USER_NAME: LazyLock<String> =
    LazyLock::new(|| User::from_uid(geteuid()).ok().flatten().map_or_else(|| geteuid().to_string(), |user| user.name));

/// A partition, or the whole of a cluster that has none.
pub struct Queue {
    pub name: String,
    pub is_default: bool,
    /// `None` for the whole cluster.
    rule: Option<BTreeMap<String, String>>,
}

impl Daemon {
    /// Oldest first.
    pub fn jobs(&self, all: bool) -> Result<Vec<JobView>> {
        self.map_jobs(all, Ok)
    }

    /// Digests each page while the node makes the next.
    pub fn map_jobs<T>(&self, all: bool, mut digest: impl FnMut(Vec<JobView>) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let (mut client, mut gathered) = (self.send(&Request::Jobs { all })?, Vec::new());
        while let Reply::Jobs(page) = client.receive_within(ANSWER_LIMIT)? {
            gathered.extend(digest(page)?);
        }
        Ok(gathered)
    }

    /// Warns if the queue has dropped jobs that ended at `since` or later. `what` names those that the caller misses.
    pub fn warn_of_pruned(&self, since: WallTime, what: &str) -> Result<()> {
        let Reply::Pruned(through) = self.ask(&Request::Pruned)? else { return unexpected() };
        if let Some(through) = through.filter(|&through| through >= since).and_then(render::history::utc) {
            remark(format_args!("warning: {what} by {through} may be missing, as old jobs leave the queue"));
        }
        Ok(())
    }

    pub fn nodes(&self) -> Result<Vec<NodeView>> {
        if let Reply::Nodes(nodes) = self.ask(&Request::Nodes)? { Ok(nodes) } else { unexpected() }
    }

    pub fn gpus(&self) -> Result<Vec<GpuView>> {
        if let Reply::Gpus(gpus) = self.ask(&Request::Gpus)? { Ok(gpus) } else { unexpected() }
    }

    pub fn queues(&self) -> Result<Vec<Queue>> {
        let Reply::Settings(mut settings) = self.ask(&Request::Settings)? else { return unexpected() };
        let rules = settings.rules.remove(&RuleKind::Partition).unwrap_or_default();
        if rules.is_empty() {
            return Ok(vec![Queue { name: ONLY_QUEUE.into(), is_default: true, rule: None }]);
        }
        let is_alone = rules.len() == 1;
        let queue = |(name, rule): (_, BTreeMap<_, _>)| Queue {
            name,
            is_default: is_alone || rule.contains_key("default"),
            rule: Some(rule),
        };
        Ok(rules.into_iter().map(queue).collect())
    }
}

impl Queue {
    pub fn is_partition(&self) -> bool {
        self.rule.is_some()
    }

    /// Where there are no partitions, a job may name any.
    pub fn has_name(&self, name: &str) -> bool {
        self.rule.is_none() || self.name.eq_ignore_ascii_case(name)
    }

    pub fn has(&self, node: &NodeView) -> bool {
        self.rule.is_none() || node.partitions.contains(&self.name)
    }

    pub fn max_time_s(&self) -> Option<u64> {
        self.seconds("max_time")
    }

    pub fn seconds(&self, key: &str) -> Option<u64> {
        Some(parse_time_limit(self.setting(key)?).ok()?.as_secs())
    }

    /// A key of `peerq set partition`, as it is typed.
    pub fn setting(&self, key: &str) -> Option<&str> {
        self.rule.as_ref()?.get(key).map(String::as_str)
    }
}

pub fn is_own(job: &JobView) -> bool {
    job.user == *USER_NAME
}

