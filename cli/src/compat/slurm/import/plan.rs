//! The rules that an import would set, and what it has to say of the rest.

use std::collections::BTreeMap;

use peerq_api::{RuleEdit, rules};
use peerq_model::{Error, Result, Rule, RuleKind, limits};

use super::source::{Location, Pair};
use crate::{compat::common::invalid, output::render};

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
        self.rules.iter().map(|((kind, name), rule)| RuleEdit::whole(*kind, name, Some(rule))).collect()
    }

    pub fn to_toml(&self) -> String {
        render::rule_tables(self.rules.iter().map(|((kind, name), rule)| (*kind, name, rule)))
    }
}
