//! Admins' edits of partitions, limits and shares.

use std::collections::BTreeMap;

use peerq_api::{RuleEdit, request::EditRules, rules};
use peerq_model::{Error, Result, Rule, RuleKind, Setting, limits};
use peerq_placement::{Input, Settings, policy::Actor};

use super::client::require_admin;
use crate::core::Core;

/// All are checked before any is written, and all are written in one commit.
pub async fn edit(core: &Core, actor: &Actor, EditRules { edits }: EditRules) -> Result<()> {
    require_admin(core, actor, "change a setting")?;
    let edited = core.read(|peer| apply_all(&peer.gossip().state().settings, edits))?;
    let settings = edited.into_iter().map(|((kind, name), rule)| Setting::Rule(kind, name, rule.map(Into::into)));
    core.write_all(settings.map(Input::Set)).await
}

fn apply_all(settings: &Settings, edits: Vec<RuleEdit>) -> Result<BTreeMap<(RuleKind, String), Option<Rule>>> {
    let mut edited = BTreeMap::new();
    for edit in edits {
        let rule = apply(settings, &edit).map_err(|error| Error {
            cause: format!("{} {}: {}. Nothing was changed", edit.kind.word(), edit.name, error.cause),
            ..error
        })?;
        edited.insert((edit.kind, edit.name), rule);
    }
    for kind in RuleKind::ALL {
        let held = settings.rules(kind);
        let new = edited.keys().filter(|(of, name)| *of == kind && !held.contains_key(name)).count();
        if new > 0 && held.len() + new > limits::RULES {
            return Err(Error::invalid(format!("a cluster takes at most {} {} rules", limits::RULES, kind.word())));
        }
    }
    Ok(edited)
}

fn apply(settings: &Settings, edit: &RuleEdit) -> Result<Option<Rule>> {
    let held = settings.rule(edit.kind, Some(&edit.name));
    let Some(pairs) = &edit.pairs else {
        return held.map(|_| None).ok_or(Error::not_found("there is none").remedy("`peerq set`, which lists them"));
    };
    let mut rule = held.filter(|_| edit.keeps_rest).cloned().unwrap_or_default();
    pairs.iter().try_for_each(|(key, value)| rules::set(&mut rule, edit.kind, key, value))?;
    rules::check(edit.kind, &edit.name, &rule).map(|()| Some(rule))
}
