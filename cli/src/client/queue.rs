//! Partitions, as the commands list them.

use peerq_api::NodeView;
use peerq_model::{ONLY_QUEUE, Result, Rule, RuleKind};

use super::daemon::Daemon;

/// A partition, or the whole of a cluster that has none.
pub struct Queue {
    pub name: String,
    pub is_default: bool,
    pub rule: Rule,
    is_partition: bool,
}

impl Daemon {
    pub fn queues(&self) -> Result<Vec<Queue>> {
        let rules = self.settings()?.rules.remove(&RuleKind::Partition).unwrap_or_default();
        if rules.is_empty() {
            return Ok(vec![Queue {
                name: ONLY_QUEUE.into(),
                is_default: true,
                rule: Rule::default(),
                is_partition: false,
            }]);
        }
        let is_alone = rules.len() == 1;
        let queue =
            |(name, rule): (_, Rule)| Queue { name, is_default: is_alone || rule.is_default, rule, is_partition: true };
        Ok(rules.into_iter().map(queue).collect())
    }
}

impl Queue {
    pub fn is_partition(&self) -> bool {
        self.is_partition
    }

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
