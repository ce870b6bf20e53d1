//! The cluster's settings, and the fair share that follows from them.

use peerq_api::{SettingsView, ShareView};
use peerq_model::RuleKind;
use peerq_placement::{
    Peer,
    policy::{self, Meter},
};

use crate::core::clock;

pub fn settings(peer: &Peer) -> SettingsView {
    let settings = &peer.gossip().state().settings;
    SettingsView {
        rules: RuleKind::ALL.into_iter().map(|kind| (kind, settings.rules(kind).clone())).collect(),
        lease_s: settings.default_lease().map(|lease| lease.as_secs()),
        on_lost: settings.default_on_lost().to_string(),
        admins: settings.admins().map(Into::into).collect(),
        root_jobs: settings.allows_root_jobs(),
        guests: settings.guest_machines().map(|(user, guest)| (guest.name.clone(), user.name.clone())).collect(),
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
    let views = usage.iter().zip(head_starts.values()).map(|((payer, units), head_start)| ShareView {
        user: payer.user.clone(),
        account: payer.account.clone(),
        core_hours: units / 3600.0,
        head_start_s: head_start.as_secs(),
    });
    views.collect()
}
