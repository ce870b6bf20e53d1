//! Writes partitions, limits and shares: from words or a file for `peerq set`, and from Slurm's files for `peerq import`.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::ExitCode,
};

use clap::Args;
use peerq_api::{RuleEdit, request, rules, text::normalize};
use peerq_model::{
    EVERY, Error, Result, Rule, RuleKind,
    text::{counted, listed},
};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::{
    client::Daemon,
    compat,
    output::{remark, say},
};

const MAX_FILE_BYTES: u64 = 1 << 20;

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
    /// Remove the rule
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
            let cause = || format!("{pair:?} is not KEY=VALUE; the keys are {}", listed(rules::keys(kind)));
            let (key, value) = pair.split_once('=').ok_or_else(|| Error::invalid(cause()))?;
            // A variable that is not set must not lift a limit, or open a partition to every user and node.
            if value.split(',').all(|item| item.trim().is_empty()) {
                return Err(Error::invalid(format!("{key} has no value")).remedy(format!("{key}=none to clear it")));
            }
            Ok((key.to_string(), value.to_string()))
        };
        let pairs: Vec<(String, String)> = self.pairs.iter().map(split).collect::<Result<_>>()?;
        let edit = |name| RuleEdit { kind, name, keeps_rest: true, pairs: (!self.remove).then(|| pairs.clone()) };
        Ok(rules::names(kind, name)?.into_iter().map(edit).collect())
    }
}

/// Each table of the file replaces the rule of its name.
pub fn read_file(path: &Path) -> Result<Vec<RuleEdit>> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::failed(format!("cannot read {name}: {error}")))? as u64 > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("{name} is over the limit of 1 MiB")).remedy("split it"));
    }
    let text = String::from_utf8_lossy(&normalize(bytes)).into_owned();
    parse(&text).map_err(|(offset, error)| {
        let line = text.as_bytes().iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
        nothing_changed(error.within(format!("{name}, line {line}")))
    })
}

fn nothing_changed(error: Error) -> Error {
    Error { cause: error.cause + "\nNothing was changed", ..error }
}

/// An error, with its byte offset in the text.
type ParseError = (usize, Error);

fn parse(text: &str) -> Result<Vec<RuleEdit>, ParseError> {
    let top = DeTable::parse(text)
        .map_err(|error| (error.span().map_or(0, |span| span.start), Error::invalid(error.message())))?;
    let mut edits: BTreeMap<(RuleKind, String), Vec<(String, String)>> = BTreeMap::new();
    for (word, value) in top.get_ref() {
        let wanted = word.get_ref().to_lowercase().replace('-', "_");
        let known = || format!("there is no {wanted:?}; use {}", listed(RuleKind::ALL.map(RuleKind::word)));
        let kind = RuleKind::ALL.into_iter().find(|kind| kind.word() == wanted);
        let kind = kind.ok_or_else(|| (word.span().start, Error::invalid(known())))?;
        let named: Vec<(&str, &Spanned<DeValue>)> = match kind {
            RuleKind::FairShare => vec![(EVERY, value)],
            _ => table(value, kind)?.iter().map(|(name, value)| (&**name.get_ref(), value)).collect(),
        };
        for (name, value) in named {
            let (mut rule, mut pairs, at) = (Rule::default(), Vec::new(), value.span().start);
            for (key, value) in table(value, kind)? {
                let pair = (key.get_ref().to_string(), as_typed(value)?);
                rules::set(&mut rule, kind, &pair.0, &pair.1).map_err(|error| (key.span().start, error))?;
                pairs.push(pair);
            }
            for name in rules::names(kind, name).map_err(|error| (at, error))? {
                rules::check(kind, &name, &rule).map_err(|error| (at, error))?;
                if edits.insert((kind, name.clone()), pairs.clone()).is_some() {
                    return Err((at, Error::invalid(format!("{} {name} is given twice", kind.word()))));
                }
            }
        }
    }
    let edit = |((kind, name), pairs)| RuleEdit { kind, name, keeps_rest: false, pairs: Some(pairs) };
    Ok(edits.into_iter().map(edit).collect())
}

fn table<'a>(value: &'a Spanned<DeValue<'a>>, kind: RuleKind) -> Result<&'a DeTable<'a>, ParseError> {
    let error = || Error::invalid(format!("keys belong in a table, such as [{}.NAME]", kind.word()));
    value.get_ref().as_table().ok_or_else(|| (value.span().start, error()))
}

/// A value as it would be typed after `KEY=`.
fn as_typed(value: &Spanned<DeValue>) -> Result<String, ParseError> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        DeValue::Array(items) => Ok(items.iter().map(as_typed).collect::<Result<Vec<_>, _>>()?.join(",")),
        _ => Err((value.span().start, Error::invalid("give text in quotes, a whole number, true, false or a list"))),
    }
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  peerq import --dry-run /etc/slurm/slurm.conf
  sacctmgr dump CLUSTER file=accounts.cfg && sudo peerq import /etc/slurm/slurm.conf accounts.cfg")]
pub struct Import {
    /// A slurm.conf, a dump, or both. Each rule replaces the one of its name, and a bad file changes nothing
    #[arg(required = true, value_name = "FILE")]
    paths: Vec<PathBuf>,
    /// Only print the rules, as `peerq set file` reads them, and what would be left out. It needs no node
    #[arg(long)]
    dry_run: bool,
}

impl Import {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let plan = compat::import::read(&self.paths).map_err(nothing_changed)?;
        let edits = plan.edits();
        let count = counted(edits.len() as u32, "rule");
        if !self.dry_run {
            Daemon::find()?.call(&request::EditRules { edits })?;
        }
        plan.remarks().for_each(remark);
        say(plan.to_toml().trim_end())?;
        remark(count + if self.dry_run { " would be set; nothing was changed" } else { " set" });
        Ok(ExitCode::SUCCESS)
    }
}
