//! The rules that an import would set, and what it has to say of the rest.

use std::collections::BTreeMap;

use peerq_api::{RuleEdit, rules, units::fold_hosts};
use peerq_placement::model::{Rule, RuleKind, limits};

use super::{Pair, Reading, source::Place};

#[derive(Default)]
pub struct Plan {
    rules: BTreeMap<(RuleKind, String), Rule>,
    counts: [usize; RuleKind::ALL.len()],
    /// The settings of a line that met one fate for one reason.
    remarks: BTreeMap<(Place, &'static str, String), Vec<String>>,
}

impl Plan {
    pub(super) fn add(&mut self, kind: RuleKind, name: &str, rule: Rule, place: &Place) -> Reading {
        let (word, count) = (kind.word(), &mut self.counts[kind as usize]);
        let name = if kind == RuleKind::User { name.into() } else { name.to_lowercase() };
        let flaw = |cause| format!("{place}: {word} {name}: {cause}");
        rules::check(kind, &name, &rule).map_err(flaw)?;
        for (key, value) in rules::fields(&rule) {
            rules::set(&mut Rule::default(), kind, &key, &value).map_err(flaw)?;
        }
        *count += 1;
        if *count > limits::RULES {
            return Err(flaw(format!("a cluster takes at most {} rules of this kind", limits::RULES)));
        }
        self.rules.insert((kind, name.clone()), rule).map_or(Ok(()), |_| Err(flaw("it is given twice".into())))
    }

    pub(super) fn leave_out(&mut self, pair: &Pair, reason: impl Into<String>) {
        self.remark(pair, "left out", reason.into());
    }

    /// For a setting that is taken over with another meaning.
    pub(super) fn adapt(&mut self, pair: &Pair, how: impl Into<String>) {
        self.remark(pair, "adapted", how.into());
    }

    fn remark(&mut self, pair: &Pair, fate: &'static str, reason: String) {
        // Some values are passwords.
        let is_secret = pair.key.to_lowercase().ends_with("pass");
        let setting = if is_secret { pair.key.clone() } else { format!("{}={}", pair.key, pair.value) };
        let settings = self.remarks.entry((pair.place.clone(), fate, reason)).or_default();
        // A line of defaults is read again for each line that follows it.
        if !settings.contains(&setting) {
            settings.push(setting);
        }
    }

    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.remarks.iter().map(|((place, fate, reason), all)| format!("{place}: {fate} {}: {reason}", all.join(" ")))
    }

    pub fn edits(&self) -> Vec<RuleEdit> {
        let edit = |((kind, name), rule): (&(RuleKind, String), &Rule)| RuleEdit {
            kind: *kind,
            name: name.clone(),
            pairs: Some(rules::fields(rule).into_iter().collect()),
            keeps_rest: false,
        };
        self.rules.iter().map(edit).collect()
    }

    /// As `peerq set file` reads it, with nodes folded into ranges.
    pub fn to_toml(&self) -> String {
        let (rules, mut text): (Vec<_>, _) = (self.rules.iter().collect(), String::new());
        let alike =
            rules.chunk_by(|one, next| (one.0.0, next.0.0) == (RuleKind::Node, RuleKind::Node) && one.1 == next.1);
        for group in alike.flat_map(|group| group.chunks(limits::RULE_NAMES)) {
            let (&(kind, _), rule) = group[0];
            let names: Vec<_> = group.iter().map(|((_, name), _)| name).collect();
            let name = if names.len() > 1 { fold_hosts(&names) } else { names[0].clone() };
            let is_bare = name.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
            text += &match kind {
                RuleKind::FairShare => format!("[{}]\n", kind.word()),
                _ => format!("[{}.{}]\n", kind.word(), if is_bare { name } else { quoted(&name) }),
            };
            for (key, value) in rules::fields(rule) {
                let value = match &*key {
                    "nodes" => quoted(&fold_hosts(&rule.nodes)),
                    "users" | "features" => quoted(&value),
                    _ if value == "true" || value.parse::<i64>().is_ok() => value,
                    _ => quoted(&value),
                };
                text += &format!("{key} = {value}\n");
            }
            text.push('\n');
        }
        text
    }
}

/// Control letters are spelt out, so that the text is safe for a terminal.
fn quoted(text: &str) -> String {
    let spell = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_ascii_graphic() || letter == ' ' || letter.is_alphanumeric() => letter.into(),
        _ => format!("\\U{:08X}", u32::from(letter)),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
