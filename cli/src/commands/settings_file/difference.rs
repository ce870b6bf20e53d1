//! What must change for a cluster to have the settings of a file.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use itertools::Itertools;
use peerq_api::{RuleEdit, SettingsView, rules};
use peerq_model::{Error, IdlePolicy, Result, RuleKind, Setting};

use super::read::on_lost;
use crate::output::render;

#[derive(Default)]
pub struct Difference {
    pub settings: Vec<Setting>,
    pub edits: Vec<RuleEdit>,
    /// One for each setting or rule that differs.
    pub lines: Vec<String>,
}

impl Difference {
    pub fn between(old: &SettingsView, new: &SettingsView) -> Result<Self> {
        let mut found = Self { settings: changed_settings(old, new)?, ..Self::default() };
        for ((key, before), (_, after)) in render::cluster_fields(old).into_iter().zip(render::cluster_fields(new)) {
            found.lines.extend((before != after).then(|| format!("~ cluster {key}: {before} -> {after}")));
        }
        for kind in RuleKind::ALL {
            let [old, new] = [old, new].map(|settings| settings.rules.get(&kind));
            for name in BTreeSet::from_iter(old.into_iter().chain(new).flat_map(BTreeMap::keys)) {
                let [before, after] = [old, new].map(|named| named?.get(name));
                let pairs = |fields: Fields| fields.iter().map(|(key, value)| format!(" {key}={value}")).join("");
                let (sign, details) = match (before.map(rules::fields), after.map(rules::fields)) {
                    (Some(before), Some(after)) if before != after => ('~', changed_keys(&before, &after)),
                    (None, Some(after)) => ('+', pairs(after)),
                    (Some(before), None) => ('-', pairs(before)),
                    _ => continue,
                };
                found.lines.push(format!("{sign} {} {name}{details}", kind.word()));
                found.edits.push(RuleEdit::whole(kind, name, after));
            }
        }
        Ok(found)
    }
}

type Fields = BTreeMap<String, String>;

fn changed_keys(before: &Fields, after: &Fields) -> String {
    let keys = before.keys().merge(after.keys()).dedup().filter(|key| before.get(*key) != after.get(*key));
    let value = |fields: &Fields, key: &String| fields.get(key).cloned().unwrap_or("none".into());
    keys.map(|key| format!(" {key}: {} -> {}", value(before, key), value(after, key))).join(";")
}

fn changed_settings(old: &SettingsView, new: &SettingsView) -> Result<Vec<Setting>> {
    let pairs = single_settings(old)?.into_iter().zip(single_settings(new)?);
    let mut changed = Vec::from_iter(pairs.filter(|(before, after)| before != after).map(|(_, after)| after));
    let [before, after] = [old, new].map(|settings| BTreeSet::from_iter(&settings.admins));
    let appoint = |user: &&String| Setting::Admin { user: user.to_string(), is_admin: after.contains(user) };
    changed.extend(before.symmetric_difference(&after).map(appoint));
    Ok(changed)
}

fn single_settings(settings: &SettingsView) -> Result<[Setting; 6]> {
    let [warn, end_after] = [settings.idle_gpus_warn_s, settings.idle_gpus_end_s].map(|it| it.map(Duration::from_secs));
    if warn.is_none() && end_after.is_some() {
        return Err(
            Error::invalid("a job must be warned before it is ended").remedy("idle_gpus_warn beside idle_gpus_end")
        );
    }
    Ok([
        Setting::Grace(Duration::from_secs(settings.grace_s)),
        Setting::IdleGpus(warn.map(|warn_after| IdlePolicy { warn_after, end_after })),
        Setting::DefaultLease(settings.lease_s.map(Duration::from_secs)),
        Setting::DefaultOnLost(on_lost(&settings.on_lost)?),
        Setting::Retention(Duration::from_secs(settings.retention_s)),
        Setting::RootJobs(settings.root_jobs),
    ])
}
