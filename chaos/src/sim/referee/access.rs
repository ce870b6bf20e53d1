//! That a job is changed only by those who have the right. The rules are stated here afresh, from the manual.

use peerq_model::{Amendment, Held, RuleKind, Summary, Topic};
use peerq_placement::JobEdit;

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
                let latest = view.queue.amendment(job.key, Topic::Hold).map(|it| &it.val);
                let own_kind = if role == Role::Admin { Held::ByAdmin } else { Held::ByOwner };
                (matches!(latest, Some(Amendment::Hold(Some(Held::ByAdmin)))), held.is_none_or(|it| it == own_kind))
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
