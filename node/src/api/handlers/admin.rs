//! The one gate for admins' requests. To pass it, a request must say how it reads in the audit log.

use std::cell::Cell;

use peerq_api::{
    DrainChange, DrainTarget, RuleEdit,
    request::{Backup, CheckLogin, Down, Drain, EditRules, Invite, Leave, RemoveNode, Set},
};
use peerq_gossip::Removal;
use peerq_model::{
    Result, Setting,
    text::{counted, duration_text},
};
use peerq_placement::{Input, policy::Actor};

use super::audit;
use crate::core::{Core, clock};

/// An import may have thousands of rules, and their details would be cut short anyway.
const MAX_RULES_LISTED: usize = 200;

/// The action and the details of an audit record.
type Entry = (String, String);

pub trait AdminRequest {
    /// Completes "only an admin may".
    const DEED: &str;

    /// It must hold no secret. `None` is only for a request that changes nothing, and shows nothing private.
    /// `node` is the name of the node that is asked.
    fn audit_entry(&self, node: &str) -> Option<Entry>;
}

/// An admin whose request is being handled.
pub struct Admin<'a> {
    pub core: &'a Core,
    pub actor: &'a Actor,
    unwritten: Cell<Option<Entry>>,
}

/// A request that succeeds is audited before its reply, even if its handler does nothing about that.
pub async fn as_admin<R: AdminRequest, T>(
    core: &Core,
    actor: &Actor,
    request: R,
    handle: impl AsyncFnOnce(&Admin, R) -> Result<T>,
) -> Result<T> {
    core.read(|peer| actor.require_admin(R::DEED, &peer.gossip().state().settings))?;
    let admin = Admin { core, actor, unwritten: request.audit_entry(core.name()).into() };
    let reply = handle(&admin, request).await?;
    audit::write(core, admin.take_record()).await;
    Ok(reply)
}

impl Admin<'_> {
    /// Writes a change and the request's audit record in one commit, so that no crash leaves one without the other.
    pub async fn write(&self, inputs: impl IntoIterator<Item = Input>) -> Result<()> {
        self.core.write_all(inputs.into_iter().chain(self.take_record())).await
    }

    /// The request's audit record, unless it has been taken.
    pub fn take_record(&self) -> Option<Input> {
        self.unwritten.take().map(|(action, details)| self.record(&action, details))
    }

    pub fn record(&self, action: &str, details: String) -> Input {
        Input::Audit(audit::record(self.core, self.actor, action.into(), details).into())
    }
}

impl AdminRequest for Invite {
    const DEED: &str = "invite a node";

    fn audit_entry(&self, _: &str) -> Option<Entry> {
        let whom = self.user.as_ref().map_or("members".into(), |user| format!("a guest that acts as {user}"));
        Some(("invite".into(), format!("a ticket for {whom}, valid for {}", duration_text(self.lifetime.as_secs()))))
    }
}

impl AdminRequest for Down {
    const DEED: &str = "stop the node";

    fn audit_entry(&self, node: &str) -> Option<Entry> {
        Some(("down".into(), format!("{node}{}", if self.cancel_jobs { " --cancel-jobs" } else { "" })))
    }
}

impl AdminRequest for Leave {
    const DEED: &str = "take a node out of the cluster";

    fn audit_entry(&self, node: &str) -> Option<Entry> {
        Some(("leave".into(), node.into()))
    }
}

impl AdminRequest for RemoveNode {
    const DEED: &str = "revoke or forget a node";

    fn audit_entry(&self, _: &str) -> Option<Entry> {
        Some((if self.removal == Removal::Forgotten { "forget" } else { "revoke" }.into(), self.node.clone()))
    }
}

impl AdminRequest for Drain {
    const DEED: &str = "drain or undrain";

    fn audit_entry(&self, node: &str) -> Option<Entry> {
        let target = match &self.target {
            DrainTarget::All => "all nodes".into(),
            DrainTarget::Named { nodes, gpu } => {
                let nodes = if nodes.is_empty() { node.into() } else { nodes.join(", ") };
                gpu.as_ref().map_or(nodes.clone(), |gpu| format!("GPU {gpu} of {nodes}"))
            }
        };
        Some(match &self.change {
            DrainChange::Drain { is_default: true, .. } => ("drain".into(), target),
            DrainChange::Drain { reason, .. } => ("drain".into(), format!("{target}: {reason}")),
            DrainChange::Window(begins) => {
                let left = duration_text(begins.since(clock::wall()).as_secs());
                ("drain".into(), format!("{target}, for maintenance in {left}"))
            }
            DrainChange::Undrain => ("undrain".into(), target),
        })
    }
}

impl AdminRequest for Set {
    const DEED: &str = "change a setting";

    fn audit_entry(&self, _: &str) -> Option<Entry> {
        setting_entry(&self.setting)
    }
}

fn setting_entry(setting: &Setting) -> Option<Entry> {
    let span = |span: &std::time::Duration| duration_text(span.as_secs());
    let (name, value) = match setting {
        Setting::DefaultLease(lease) => ("lease", lease.as_ref().map_or("the default".into(), span)),
        Setting::DefaultOnLost(mode) => ("on-lost", mode.to_string()),
        Setting::Admin { user, is_admin: true } => ("admin", user.clone()),
        Setting::Admin { user, is_admin: false } => ("admin", format!("{user} is no longer one")),
        Setting::Retention(retention) => ("retention", span(retention)),
        Setting::Grace(grace) => ("grace", span(grace)),
        Setting::IdleGpus(None) => ("idle-gpus", "off".into()),
        Setting::IdleGpus(Some(policy)) => {
            let end = policy.end_after.as_ref().map(|end| format!(", end after {}", span(end)));
            ("idle-gpus", format!("warn after {}{}", span(&policy.warn_after), end.unwrap_or_default()))
        }
        Setting::RootJobs(are_allowed) => ("root-jobs", if *are_allowed { "allow" } else { "deny" }.into()),
        // The handler refuses these. Each is named, so that a new setting cannot be left out unnoticed.
        Setting::Drain { .. }
        | Setting::Window(..)
        | Setting::Maintenance(..)
        | Setting::Rule(..)
        | Setting::ExpiredBefore(_)
        | Setting::Group(..)
        | Setting::Guest(..) => return None,
    };
    Some((format!("set {name}"), value))
}

impl AdminRequest for EditRules {
    const DEED: &str = "change a setting";

    fn audit_entry(&self, _: &str) -> Option<Entry> {
        let settings = self.settings.iter().filter_map(setting_entry).take(MAX_RULES_LISTED);
        let mut entries = Vec::from_iter(settings.chain(rules_entry(&self.edits)).filter(|_| !self.is_dry_run));
        if entries.len() < 2 {
            return entries.pop();
        }
        let details = entries.iter().map(|(action, details)| format!("{action}: {details}"));
        Some(("set file".into(), Vec::from_iter(details).join("; ")))
    }
}

fn rules_entry(edits: &[RuleEdit]) -> Option<Entry> {
    let kind = edits.first()?.kind;
    let is_one_kind = edits.iter().all(|edit| edit.kind == kind);
    let describe = |RuleEdit { kind, name, pairs, keeps_rest }: &RuleEdit| {
        let kind = if is_one_kind { String::new() } else { format!("{} ", kind.word()) };
        let Some(pairs) = pairs else { return format!("{kind}{name} is removed") };
        let pairs: String = pairs.iter().map(|(key, value)| format!(" {key}={value}")).collect();
        format!("{kind}{name}{pairs}{}", if *keeps_rest { "" } else { " (and nothing else)" })
    };
    let mut details = edits.iter().take(MAX_RULES_LISTED).map(describe).collect::<Vec<_>>().join("; ");
    if edits.len() > 1 {
        details = format!("{}: {details}", counted(edits.len(), "rule"));
    }
    Some((format!("set {}", if is_one_kind { kind.word() } else { "rules" }), details))
}

impl AdminRequest for Backup {
    const DEED: &str = "back up the node";

    fn audit_entry(&self, node: &str) -> Option<Entry> {
        Some(("backup".into(), node.into()))
    }
}

/// PAM asks this at every login.
impl AdminRequest for CheckLogin {
    const DEED: &str = "ask about a login";

    fn audit_entry(&self, _: &str) -> Option<Entry> {
        None
    }
}
