//! The views of the whole cluster: its health at a glance, its settings, and the fair share that follows from them.

use peerq_api::{GroupView, LedgerView, SettingsView, ShareView, StatusView};
use peerq_gossip::NodeId;
use peerq_model::{Class, LedgerFact, Payer, RELEASE, RuleKind};
use peerq_placement::{
    Peer,
    policy::{self, Caps, Meter},
};

use super::{
    limits::limits,
    nodes::nodes,
    problems::{lack_of_capabilities, lack_of_failover, lost_records, problems},
};
use crate::{cluster::DataLoss, core::clock};

/// Leaves empty what is not in the replicated state: this node's folder, its privacy and its supervisor.
pub fn status(peer: &Peer, data_loss: Option<&DataLoss>) -> StatusView {
    let (gossip, nodes) = (peer.gossip(), nodes(peer));
    let queue = &gossip.state().queue;
    StatusView {
        node: gossip.me().profile.name.clone(),
        release: RELEASE.into(),
        dir: String::new(),
        private: false,
        pid: std::process::id(),
        supervisor_pid: None,
        running_tasks: queue.unfinished().map(|job| u64::from(job.running)).sum(),
        pending_tasks: queue.unfinished().map(|job| u64::from(job.waiting)).sum(),
        ledgers: gossip.state().open_ledgers().map(|ledger| ledger_view(peer, ledger)).collect(),
        problems: problems(peer, &nodes).chain(data_loss.and_then(|loss| loss.problem(peer))).collect(),
        nodes,
        notes: lack_of_failover(gossip)
            .into_iter()
            .chain(lack_of_capabilities(gossip))
            .chain(lost_records(peer))
            .collect(),
        not_enforced: peer.runner().machine().unenforced.clone(),
    }
}

fn ledger_view(peer: &Peer, ledger: &LedgerFact) -> LedgerView {
    let gossip = peer.gossip();
    let name = |node: &NodeId| gossip.members().name(*node);
    LedgerView {
        id: format!("{:016x}", ledger.id.0),
        origin: name(&ledger.origin),
        steward: name(&ledger.steward),
        voters: ledger.keepers.voters.iter().map(name).collect(),
        learners: ledger.keepers.learners.iter().map(name).collect(),
        has_quorum: ledger.keepers.has_majority(|voter| gossip.is_up(voter)),
        unfinished_jobs: gossip.state().queue.unfinished_in(ledger.id).count(),
    }
}

pub fn settings(peer: &Peer) -> SettingsView {
    let settings = &peer.gossip().state().settings;
    let group = |name: &str| {
        settings.groups().get(name).map_or_else(GroupView::default, |group| GroupView {
            members: group.listed.union(&group.unlisted).cloned().collect(),
            source: Some(peer.gossip().members().name(group.source)),
            stale: group.is_stale,
        })
    };
    SettingsView {
        groups: settings.named_groups().into_iter().map(|name| (name.into(), group(name))).collect(),
        rules: RuleKind::ALL.into_iter().map(|kind| (kind, settings.rules(kind).clone())).collect(),
        lease_s: settings.default_lease().map(|lease| lease.as_secs()),
        on_lost: settings.default_on_lost().to_string(),
        admins: settings.admins().map(Into::into).collect(),
        root_jobs: settings.allows_root_jobs(),
        guests: settings.guest_machines().map(|(user, guest)| (guest.name.clone(), user.name.clone())).collect(),
        grace_s: settings.grace().as_secs(),
        retention_s: settings.retention().as_secs(),
        idle_gpus_warn_s: settings.idle_policy().map(|policy| policy.warn_after.as_secs()),
        idle_gpus_end_s: settings.idle_policy().and_then(|policy| policy.end_after).map(|span| span.as_secs()),
    }
}

pub fn shares(peer: &Peer) -> Vec<ShareView> {
    let (shared, now) = (peer.gossip().state(), clock::wall());
    let mut usage = policy::usage(shared, now);
    shared.queue.claimable().for_each(|(class, _)| _ = usage.entry(&class.payer).or_default());
    let head_starts = Meter::new(&shared.settings, now).head_starts(&usage.keys().copied().collect::<Vec<_>>(), &usage);
    let caps = Caps::of(shared, now);
    let views = usage.iter().zip(head_starts.values()).map(|((payer, units), head_start)| ShareView {
        user: payer.user.clone(),
        account: payer.account.clone(),
        core_hours: units / 3600.0,
        head_start_s: head_start.as_secs(),
        limits: limits(&Class { payer: Payer::clone(payer), ..Class::default() }, &caps, shared),
    });
    views.collect()
}
