//! `peerq set file`. Only what differs from the file is written, so the audit log has only real changes.

mod difference;
mod read;

use std::{path::PathBuf, process::ExitCode};

use clap::Args;
use peerq_api::{SettingsView, request::EditRules, text::printable};
use peerq_model::{DEFAULT_GRACE, DEFAULT_RETENTION, Error, OnLost, text::counted};
use serde::Serialize;

use self::difference::Difference;
use super::rules::nothing_changed;
use crate::{
    client::Daemon,
    output::{Format, remark},
};

#[derive(Args)]
pub struct SettingsFile {
    path: PathBuf,
    /// Only show what would change
    #[arg(long)]
    dry_run: bool,
    /// Also remove the rules that the file lacks, and give the settings that it lacks their defaults
    #[arg(long)]
    prune: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    settings: SettingsView,
    /// In a dry run, whether anything would be.
    changed: bool,
    changes: Vec<String>,
}

impl SettingsFile {
    pub fn run(self, daemon: &Daemon, is_confirmed: bool, format: Format) -> anyhow::Result<ExitCode> {
        let old = daemon.settings()?;
        let mut new = if self.prune { defaults() } else { old.clone() };
        let has_tables = read::read(&self.path, &mut new).map_err(nothing_changed)?;
        // The command that was to write the file may have failed.
        if self.prune && !has_tables && !self.dry_run && !is_confirmed {
            let cause = format!("{} is empty, so --prune would remove every setting", self.path.display());
            return Err(nothing_changed(Error::invalid(cause).remedy("again with --yes, if you mean that")).into());
        }
        let Difference { settings, edits, lines } = Difference::between(&old, &new).map_err(nothing_changed)?;
        let request = EditRules { edits, settings, is_confirmed, is_dry_run: self.dry_run };
        daemon.call_cluster(&request)?.into_iter().for_each(remark);
        let verdict = match (lines.len(), self.dry_run) {
            (0, false) => "Nothing changed.".into(),
            (0, true) => "Nothing would change.".into(),
            (count, false) => format!("Made {}.", counted(count, "change")),
            (count, true) => format!("Would make {}.", counted(count, "change")),
        };
        let report = Report { settings: daemon.settings()?, changed: !lines.is_empty(), changes: lines };
        format.print(&report, |report| {
            String::from_iter(report.changes.iter().chain([&verdict]).map(|line| format!("{}\n", printable(line))))
        })
    }
}

fn defaults() -> SettingsView {
    SettingsView {
        on_lost: OnLost::default().to_string(),
        grace_s: DEFAULT_GRACE.as_secs(),
        retention_s: DEFAULT_RETENTION.as_secs(),
        root_jobs: true,
        ..SettingsView::default()
    }
}

#[cfg(test)]
mod tests {
    use peerq_api::rules;
    use peerq_model::{EVERY, Rule, RuleKind};
    use proptest::{collection, option, prelude::*, sample};

    use super::*;
    use crate::output::render;

    fn any_settings() -> impl Strategy<Value = SettingsView> {
        let value = "[0-9]{1,4}[hG]?|0\\.[0-9]{1,3}|true|none,|a\\[1-3\\],b|@g,n7|[ -~é\u{a0}]{0,5}";
        let pairs = collection::vec((any::<sample::Index>(), value), 0..5);
        let rules = collection::vec((sample::select(&RuleKind::ALL[..]), "n[0-9]{1,2}|[a-c.@]{1,3}|\\*", pairs), 0..12);
        let times = (0..3600u64, option::of(2..86_400u64), option::of(1..99_999u64));
        (rules, collection::btree_set("none|[ -~é]{1,4}", 0..3), times, any::<bool>()).prop_map(
            |(rules, admins, (grace_s, lease_s, idle_gpus_warn_s), root_jobs)| {
                let admins = admins.into_iter().collect();
                let mut settings = SettingsView { admins, grace_s, lease_s, idle_gpus_warn_s, root_jobs, ..defaults() };
                for (kind, name, pairs) in rules {
                    let (mut rule, keys) = (Rule::default(), rules::keys(kind));
                    pairs
                        .iter()
                        .for_each(|(key, value)| drop(rules::set(&mut rule, kind, key.get::<&str>(keys), value)));
                    let name = if kind == RuleKind::FairShare { EVERY.into() } else { name };
                    if rules::check(kind, &name, &rule).is_ok() {
                        settings.rules.entry(kind).or_default().insert(name, rule);
                    }
                }
                settings
            },
        )
    }

    proptest! {
        #[test]
        fn an_export_reads_back_as_it_was(settings in any_settings()) {
            let mut again = defaults();
            read::parse(&render::settings_file(&settings), &mut again).unwrap();
            prop_assert_eq!(Difference::between(&settings, &again).unwrap().lines, [""; 0]);
            prop_assert_eq!((again.rules, again.admins), (settings.rules, settings.admins));
        }

        #[test]
        fn the_edits_of_a_difference_give_the_files_rules(mut old in any_settings(), new in any_settings()) {
            for edit in Difference::between(&old, &new).unwrap().edits {
                let (named, mut rule) = (old.rules.entry(edit.kind).or_default(), Rule::default());
                edit.pairs.iter().flatten().for_each(|(key, value)| rules::set(&mut rule, edit.kind, key, value).unwrap());
                if edit.pairs.is_some() { named.insert(edit.name, rule) } else { named.remove(&edit.name) };
            }
            old.rules.retain(|_, named| !named.is_empty());
            prop_assert_eq!(old.rules, new.rules);
        }

        #[test]
        fn a_damaged_file_is_read_or_refused_at_a_place_in_it(
            settings in any_settings(),
            damage in collection::vec((any::<sample::Index>(), "[ -~\n]?"), 1..4),
        ) {
            let mut letters = Vec::from_iter(render::settings_file(&settings).chars());
            for (index, text) in damage {
                let index = index.index(letters.len());
                letters.splice(index..=index, text.chars());
            }
            let text = String::from_iter(letters);
            prop_assert!(read::parse(&text, &mut defaults()).err().is_none_or(|(offset, _)| offset <= text.len()));
        }
    }
}
