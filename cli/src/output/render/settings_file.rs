//! Settings as the TOML that `peerq set file` reads.

use itertools::Itertools;
use peerq_api::{SettingsView, rules, units::fold_hosts};
use peerq_model::{Rule, RuleKind, limits};

/// The same settings always give the same text.
pub fn settings_file(settings: &SettingsView) -> String {
    let cluster = cluster_fields(settings).map(|(key, value)| format!("{key} = {value}\n")).concat();
    let rules = settings.rules.iter().flat_map(|(kind, named)| named.iter().map(|(name, rule)| (*kind, name, rule)));
    format!("[cluster]\n{cluster}\n{}", rule_tables(rules)).trim_end().to_string() + "\n"
}

/// The keys of `[cluster]`, with their values as TOML.
pub fn cluster_fields(settings: &SettingsView) -> [(&'static str, String); 8] {
    let time = |seconds: Option<u64>, unset: &str| quoted(&seconds.map_or(unset.into(), rules::exact_time));
    [
        ("admins", format!("[{}]", settings.admins.iter().map(|name| quoted(name)).join(", "))),
        ("grace", time(Some(settings.grace_s), "")),
        ("idle_gpus_warn", time(settings.idle_gpus_warn_s, "none")),
        ("idle_gpus_end", time(settings.idle_gpus_end_s, "none")),
        ("lease", time(settings.lease_s, "auto")),
        ("on_lost", quoted(&settings.on_lost)),
        ("retention", time(Some(settings.retention_s), "")),
        ("root_jobs", quoted(if settings.root_jobs { "allow" } else { "deny" })),
    ]
}

/// Nodes are folded into ranges.
pub fn rule_tables<'a>(rules: impl Iterator<Item = (RuleKind, &'a String, &'a Rule)>) -> String {
    let (rules, mut text) = (Vec::from_iter(rules), String::new());
    let alike = rules.chunk_by(|one, next| (one.0, next.0) == (RuleKind::Node, RuleKind::Node) && one.2 == next.2);
    for group in alike.flat_map(|group| group.chunks(limits::RULE_NAMES)) {
        let (kind, _, rule) = group[0];
        let names: Vec<_> = group.iter().map(|(_, name, _)| *name).collect();
        let name = if names.len() > 1 { fold_hosts(&names) } else { names[0].clone() };
        let is_bare = name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        text += &match kind {
            RuleKind::FairShare => format!("[{}]\n", kind.word()),
            _ => format!("[{}.{}]\n", kind.word(), if is_bare { name } else { quoted(&name) }),
        };
        for (key, value) in rules::fields(rule) {
            let value = match &*key {
                "nodes" if rule.nodes.len() > 1 => quoted(&fold_hosts(&rule.nodes)),
                "nodes" | "users" | "features" => quoted(&value),
                _ if value == "true" || value.parse::<f64>().is_ok() => value,
                _ => quoted(&value),
            };
            text += &format!("{key} = {value}\n");
        }
        text.push('\n');
    }
    text
}

/// Control characters are escaped, so that the text is safe for a terminal.
fn quoted(text: &str) -> String {
    let spell = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_ascii_graphic() || letter == ' ' || letter.is_alphanumeric() => letter.into(),
        _ => format!("\\U{:08X}", u32::from(letter)),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
