//! The part of `peerq set` that writes partitions, limits and shares, from words or from a file.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use peerq_api::{RuleEdit, rules, text::normalize};
use peerq_placement::{
    model::{EVERY, Rule, RuleKind},
    policy::listed,
};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

const FILE_BYTES: u64 = 1 << 20;

#[derive(Args)]
pub struct Named {
    name: String,
    #[command(flatten)]
    edit: Edit,
}

#[derive(Args)]
pub struct Edit {
    /// Keys that are left out stay as they are, and KEY=none clears one
    #[arg(value_name = "KEY=VALUE")]
    pairs: Vec<String>,
    /// Remove it
    #[arg(long, conflicts_with = "pairs")]
    remove: bool,
}

impl Named {
    pub fn edits(self, kind: RuleKind) -> Result<Vec<RuleEdit>> {
        self.edit.of(kind, &self.name)
    }
}

impl Edit {
    pub fn of(self, kind: RuleKind, name: &str) -> Result<Vec<RuleEdit>> {
        let split = |pair: &String| {
            let (key, value) = pair
                .split_once('=')
                .with_context(|| format!("{pair:?} is not KEY=VALUE; the keys are {}", listed(rules::keys(kind))))?;
            // A variable that is not set must not lift a limit, or open a partition to every user and node.
            if value.split(',').all(|item| item.trim().is_empty()) {
                bail!("{key} has no value\ntry: {key}=none to clear it");
            }
            Ok((key.to_string(), value.to_string()))
        };
        let pairs: Vec<(String, String)> = self.pairs.iter().map(split).collect::<Result<_>>()?;
        let edit = |name| RuleEdit { kind, name, keeps_rest: true, pairs: (!self.remove).then(|| pairs.clone()) };
        Ok(rules::names(kind, name).map_err(anyhow::Error::msg)?.into_iter().map(edit).collect())
    }
}

/// Each table of the file replaces the rule of its name.
pub fn read_file(path: &Path) -> Result<Vec<RuleEdit>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.with_context(|| format!("cannot read {name}"))? as u64 > FILE_BYTES {
        bail!("{name} is over the limit of 1 MiB\ntry: split it");
    }
    let text = String::from_utf8_lossy(&normalize(bytes)).into_owned();
    parse(&text).map_err(|(offset, cause)| {
        let line = text.as_bytes().iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
        anyhow!("{name}, line {line}: {cause}\nNothing was changed")
    })
}

/// Where in the text, and what.
type Flaw = (usize, String);

fn parse(text: &str) -> Result<Vec<RuleEdit>, Flaw> {
    let top = DeTable::parse(text)
        .map_err(|error| (error.span().map_or(0, |span| span.start), error.message().to_string()))?;
    let mut edits: BTreeMap<(RuleKind, String), Vec<(String, String)>> = BTreeMap::new();
    for (word, value) in top.get_ref() {
        let wanted = word.get_ref().to_lowercase().replace('-', "_");
        let known = || format!("there is no {wanted:?}; use {}", listed(RuleKind::ALL.map(RuleKind::word)));
        let kind =
            RuleKind::ALL.into_iter().find(|kind| kind.word() == wanted).ok_or_else(|| (word.span().start, known()))?;
        let named: Vec<(&str, &Spanned<DeValue>)> = match kind {
            RuleKind::FairShare => vec![(EVERY, value)],
            _ => table(value, kind)?.iter().map(|(name, value)| (&**name.get_ref(), value)).collect(),
        };
        for (name, value) in named {
            let (mut rule, mut pairs, at) = (Rule::default(), Vec::new(), value.span().start);
            for (key, value) in table(value, kind)? {
                let pair = (key.get_ref().to_string(), plain(value)?);
                rules::set(&mut rule, kind, &pair.0, &pair.1).map_err(|cause| (key.span().start, cause))?;
                pairs.push(pair);
            }
            for name in rules::names(kind, name).map_err(|cause| (at, cause))? {
                rules::check(kind, &name, &rule).map_err(|cause| (at, cause))?;
                if edits.insert((kind, name.clone()), pairs.clone()).is_some() {
                    return Err((at, format!("{} {name} is given twice", kind.word())));
                }
            }
        }
    }
    Ok(edits
        .into_iter()
        .map(|((kind, name), pairs)| RuleEdit { kind, name, keeps_rest: false, pairs: Some(pairs) })
        .collect())
}

fn table<'a>(value: &'a Spanned<DeValue<'a>>, kind: RuleKind) -> Result<&'a DeTable<'a>, Flaw> {
    value
        .get_ref()
        .as_table()
        .ok_or_else(|| (value.span().start, format!("keys belong in a table, such as [{}.NAME]", kind.word())))
}

/// A value as it would be typed after `KEY=`.
fn plain(value: &Spanned<DeValue>) -> Result<String, Flaw> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        DeValue::Array(items) => Ok(items.iter().map(plain).collect::<Result<Vec<_>, _>>()?.join(",")),
        _ => Err((value.span().start, "give text in quotes, a whole number, true, false or a list".into())),
    }
}
