//! What is probably a slip in an admin's edit. None of it is refused, since a user or a node may be added later.

use std::collections::{BTreeMap, BTreeSet};

use peerq_model::{Rule, RuleKind, group_name, node_matches, text::listed};
use peerq_placement::{Peer, Settings};

use crate::{core::Core, system::users};

/// `None` removes the rule.
pub type EditedRules = BTreeMap<(RuleKind, String), Option<Rule>>;

pub async fn find(core: &Core, edited: &EditedRules, people: BTreeSet<String>) -> Vec<String> {
    let mut nodes = BTreeSet::new();
    for ((kind, name), rule) in edited.iter().filter_map(|(key, rule)| Some((key, rule.as_ref()?))) {
        nodes.extend(rule.nodes.iter().chain((*kind == RuleKind::Node).then_some(name)));
    }
    let mut warnings = core.read(|peer| {
        Vec::from_iter(
            unknown_nodes(peer, nodes).into_iter().chain(rival_defaults(&peer.gossip().state().settings, edited)),
        )
    });
    match users::unknown_among(people).await {
        Ok(unknown) => {
            let (groups, users): (Vec<_>, _) = unknown.into_iter().partition(|name| group_name(name).is_some());
            for (noun, names) in [("user", users), ("group", groups)].into_iter().filter(|(_, names)| !names.is_empty())
            {
                warnings.push(format!("{} knows no {noun} named {}", core.name(), listed(names)));
            }
        }
        Err(error) => warnings.push(format!("the names of users and groups were not checked, as {}", error.cause)),
    }
    warnings.into_iter().map(|warning| format!("warning: {warning}")).collect()
}

fn unknown_nodes(peer: &Peer, mut patterns: BTreeSet<&String>) -> Option<String> {
    let names = BTreeSet::from_iter(peer.gossip().members().current().map(|it| it.profile.name.to_lowercase()));
    patterns.retain(|pattern| {
        // If any name matches, the first one from the pattern's stem on does.
        let first = names.range(pattern.trim_end_matches('*').to_lowercase()..).next();
        !first.is_some_and(|name| node_matches(pattern, name))
    });
    (!patterns.is_empty()).then(|| format!("the cluster has no node named {}", listed(patterns)))
}

/// Which of them counts depends on the order of the edits, and a file cannot say that.
fn rival_defaults(settings: &Settings, edited: &EditedRules) -> impl Iterator<Item = String> {
    RuleKind::ALL.into_iter().filter_map(|kind| {
        let is_default = |rule: &Rule| rule.is_default && rule.users.is_empty();
        let new = edited.iter().filter(|((of, _), rule)| *of == kind && rule.as_ref().is_some_and(is_default));
        let mut names = BTreeSet::from_iter(new.map(|((_, name), _)| name));
        names.first()?;
        let kept = settings.rules(kind).iter().filter(|(name, _)| !edited.contains_key(&(kind, name.to_string())));
        names.extend(kept.filter(|(_, rule)| is_default(rule)).map(|(name, _)| name));
        let word = kind.word();
        (names.len() > 1)
            .then(|| format!("more than one {word} is the default ({}), so the last one written counts", listed(names)))
    })
}
