//! The rules that an import would set, and what it has to say of the rest.

use std::collections::BTreeMap;

use peerq_api::{RuleEdit, rules, units::fold_hosts};
use peerq_model::{Error, Result, Rule, RuleKind, limits};

use super::source::{Location, Pair};
use crate::compat::common::invalid;

pub const NO_SUCH_SETTING: &str = "Peerq has no such setting";

#[derive(Default)]
pub struct ImportPlan {
    rules: BTreeMap<(RuleKind, String), Rule>,
    counts: [usize; RuleKind::ALL.len()],
    /// The settings of a line that were left out, or adapted, for the same reason.
    remarks: BTreeMap<(Location, &'static str, String), Vec<String>>,
}

impl ImportPlan {
    pub fn add(&mut self, kind: RuleKind, name: &str, rule: Rule, location: &Location) -> Result<()> {
        let (word, count) = (kind.word(), &mut self.counts[kind as usize]);
        let name = if kind == RuleKind::User { name.into() } else { name.to_lowercase() };
        let locate = |error: Error| error.within(format!("{location}: {word} {name}"));
        rules::check(kind, &name, &rule).map_err(locate)?;
        for (key, value) in rules::fields(&rule) {
            rules::set(&mut Rule::default(), kind, &key, &value).map_err(locate)?;
        }
        *count += 1;
        if *count > limits::RULES {
            return Err(locate(invalid!("a cluster takes at most {} rules of this kind", limits::RULES)));
        }
        self.rules.insert((kind, name.clone()), rule).map_or(Ok(()), |_| Err(locate(invalid!("it is given twice"))))
    }

    pub fn leave_out(&mut self, pair: &Pair, reason: impl Into<String>) {
        self.remark(pair, "left out", reason.into());
    }

    /// For a setting that is taken over with another meaning.
    pub fn adapt(&mut self, pair: &Pair, how: impl Into<String>) {
        self.remark(pair, "adapted", how.into());
    }

    fn remark(&mut self, pair: &Pair, verdict: &'static str, reason: String) {
        // Some values are passwords.
        let is_secret = pair.key.to_lowercase().ends_with("pass");
        let setting = if is_secret { pair.key.clone() } else { format!("{}={}", pair.key, pair.value) };
        let settings = self.remarks.entry((pair.location.clone(), verdict, reason)).or_default();
        // A line of defaults is read again for each line that follows it.
        if !settings.contains(&setting) {
            settings.push(setting);
        }
    }

    pub fn remarks(&self) -> impl Iterator<Item = String> {
        self.remarks
            .iter()
            .map(|((location, verdict, reason), all)| format!("{location}: {verdict} {}: {reason}", all.join(" ")))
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

/// Control characters are escaped, so that the text is safe for a terminal.
fn quoted(text: &str) -> String {
    let spell = |letter: char| match letter {
        '"' | '\\' => format!("\\{letter}"),
        _ if letter.is_ascii_graphic() || letter == ' ' || letter.is_alphanumeric() => letter.into(),
        _ => format!("\\U{:08X}", u32::from(letter)),
    };
    format!("\"{}\"", text.chars().map(spell).collect::<String>())
}
