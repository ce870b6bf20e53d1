//! That a job is changed only by those who have the right. The rules are stated here afresh, from the manual.

use peerq_model::{ALL_TASKS, Amendment, Held, RuleKind, Summary, TaskChange};
use peerq_placement::{JobEdit, Queue};

use crate::sim::{
    Check, Rare,
    owners::Role,
    world::{HostId, World, tell},
};

impl World {
    /// A host can go only by the holds and rules that it has heard of.
    pub fn check_access(&mut self, (host, role): (HostId, Role), job: &Summary, edit: &JobEdit, is_allowed: bool) {
        let Some(view) = self.peer(host).map(|peer| peer.gossip().state()) else { return };
        let (is_for_admins, is_marked_right) = match edit {
            JobEdit::Amend(Amendment::Hold(held)) => {
                let own_kind = if role == Role::Admin { Held::ByAdmin } else { Held::ByOwner };
                (has_admins_hold(&view.queue, job, ALL_TASKS), held.is_none_or(|it| it == own_kind))
            }
            JobEdit::Amend(Amendment::OfTasks(tasks, TaskChange::Hold(_))) => {
                (has_admins_hold(&view.queue, job, *tasks), true)
            }
            JobEdit::Amend(Amendment::TimeLimit(limit)) => {
                let partition = view.settings.rule(RuleKind::Partition, job.class().partition.as_deref());
                let max_time = partition.and_then(|rule| rule.max_time);
                (max_time.is_some_and(|max| limit.is_none_or(|limit| limit > max)), true)
            }
            JobEdit::Amend(Amendment::Priority { priority, is_raised }) => {
                (false, *is_raised == (role == Role::Admin && *priority > 0))
            }
            _ => (false, true),
        };
        let has_right = role == Role::Admin || (role == Role::Owner && !is_for_admins);
        let name = &job.info.request.name;
        self.require(is_allowed == has_right && (is_marked_right || !is_allowed), Check::Access, |_| {
            format!("{role:?} was {} {edit:?} of {name}", if is_allowed { "allowed" } else { "refused" })
        });
        if !is_allowed {
            tell!(self, host, "refuses {edit:?} of {name} to {role:?}");
            self.note(if role == Role::Owner { Rare::OwnerRefused } else { Rare::StrangerRefused });
        }
    }
}

/// Whether the last hold or release of any of these tasks was an admin's hold.
fn has_admins_hold(queue: &Queue, job: &Summary, tasks: (u32, u32)) -> bool {
    job.info.places(tasks).map(|place| job.info.task_at(place).unwrap_or(0)).any(|task| {
        let holds = queue.task_changes(job.key).filter_map(|it| match it.val.task_change()? {
            ((first, last), TaskChange::Hold(held)) if (first..=last).contains(&task) => Some((it.marker, held)),
            _ => None,
        });
        holds.max_by_key(|(stamp, _)| *stamp).is_some_and(|(_, held)| held == Some(Held::ByAdmin))
    })
}
