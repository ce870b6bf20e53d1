//! That a job is changed only by those who have the right. The rules are stated here afresh, from the manual.

use peerq_model::{ALL_TASKS, Amendment, Held, RuleKind, Summary, TaskChange, Topic};
use peerq_placement::{JobEdit, Queue};

use crate::sim::{
    Check, Rare,
    owners::Role,
    world::{HostId, World, tell},
};

impl World {
    /// A host can go only by the holds and rules that it has heard of.
    pub fn check_access(
        &mut self,
        (host, role): (HostId, Role),
        job: &Summary,
        (edit, written): (&JobEdit, &[JobEdit]),
        is_allowed: bool,
    ) {
        let Some(view) = self.peer(host).map(|peer| peer.gossip().state()) else { return };
        let uses_rank = role != Role::Admin && written.iter().any(is_only_for_admins);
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
                let is_removed = job.class().partition.is_some() && partition.is_none();
                let classes = job.groups.iter().flat_map(|groups| &groups.classes).map(|group| &group.class);
                let own = job.groups.iter().flat_map(|groups| &groups.terms).map(|(terms, _)| &terms.class);
                let present = classes.chain(own).chain([job.class()]).filter_map(|class| class.time_limit).min();
                let max_time = if is_removed { present } else { max_time };
                (max_time.is_some_and(|max| limit.is_none_or(|limit| limit > max)), true)
            }
            JobEdit::Amend(Amendment::Priority { .. }) => (has_admins_priority(job, ALL_TASKS), !uses_rank),
            JobEdit::Amend(Amendment::OfTasks(tasks, TaskChange::Priority { .. })) => {
                (has_admins_priority(job, *tasks), !uses_rank)
            }
            JobEdit::Amend(Amendment::Suspend(_) | Amendment::Evict(_)) => {
                let last = view.queue.amendment(job.key, Topic::AdminSuspend);
                (last.is_some_and(|it| it.val == Amendment::AdminSuspend(true)), !uses_rank)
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

fn is_only_for_admins(edit: &JobEdit) -> bool {
    let JobEdit::Amend(amendment) = edit else { return false };
    matches!(amendment, Amendment::AdminSuspend(_))
        || matches!(
            amendment.task_change(),
            Some((_, TaskChange::AdminPriority(_) | TaskChange::Priority { is_raised: true, .. }))
        )
}

fn has_admins_priority(job: &Summary, tasks: (u32, u32)) -> bool {
    let class_at = |place| job.own_terms(job.info.task_at(place)).map_or(job.class(), |terms| &terms.class);
    job.info.places(tasks).any(|place| class_at(place).has_fixed_priority)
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
