//! Reads a TOML file of settings.

use std::{collections::BTreeSet, fs::File, io::Read, path::Path};

use clap::ValueEnum;
use peerq_api::{SettingsView, rules, text::normalize, units::parse_duration};
use peerq_model::{EVERY, Error, OnLost, Result, Rule, RuleKind, text::listed};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use crate::{commands::job_options::LostMode, output::render, spec::parse_grace};

const MAX_FILE_BYTES: u64 = 8 << 20;
const CLUSTER: &str = "cluster";

/// An error, with its byte offset in the text.
type ParseError = (usize, Error);

/// Lays the file over `settings`: each table replaces the rule of its name, and each key of `[cluster]` its setting.
/// Returns whether the file has any table.
pub fn read(path: &Path, settings: &mut SettingsView) -> Result<bool> {
    let (name, mut bytes) = (path.display(), Vec::new());
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| Error::failed(format!("cannot read {name}: {error}")))? as u64 > MAX_FILE_BYTES {
        return Err(Error::invalid(format!("{name} is over the limit of 8 MiB")).remedy("split it, or name groups"));
    }
    // Text that was pasted from a web page has no-break spaces, which nobody can see.
    let text = String::from_utf8_lossy(&normalize(bytes)).replace('\u{a0}', " ");
    parse(&text, settings).map_err(|(offset, error)| {
        let line = text.as_bytes().iter().take(offset).filter(|byte| **byte == b'\n').count() + 1;
        error.within(format!("{name}, line {line}"))
    })
}

pub(super) fn parse(text: &str, settings: &mut SettingsView) -> Result<bool, ParseError> {
    let top = DeTable::parse(text)
        .map_err(|error| (error.span().map_or(0, |span| span.start), Error::invalid(error.message())))?;
    let mut seen = BTreeSet::new();
    for (word, value) in top.get_ref() {
        let wanted = plain(word.get_ref());
        if wanted == CLUSTER {
            for (key, value) in table(value, CLUSTER)? {
                set(settings, &plain(key.get_ref()), value).map_err(|error| (key.span().start, error))?;
            }
            continue;
        }
        let known = || format!("there is no {wanted:?}; use {CLUSTER}, {}", listed(RuleKind::ALL.map(RuleKind::word)));
        let kind = RuleKind::ALL.into_iter().find(|kind| kind.word() == wanted);
        let kind = kind.ok_or_else(|| (word.span().start, Error::invalid(known())))?;
        let title = format!("{wanted}{}", if kind == RuleKind::FairShare { "" } else { ".NAME" });
        let named: Vec<(&str, &Spanned<DeValue>)> = match kind {
            RuleKind::FairShare => vec![(EVERY, value)],
            _ => table(value, &title)?.iter().map(|(name, value)| (&**name.get_ref(), value)).collect(),
        };
        for (name, value) in named {
            let (mut rule, at) = (Rule::default(), value.span().start);
            for (key, value) in table(value, &title)? {
                let assigned = as_typed(value).and_then(|value| rules::set(&mut rule, kind, key.get_ref(), &value));
                assigned.map_err(|error| (key.span().start, error))?;
            }
            for name in rules::names(kind, name).map_err(|error| (at, error))? {
                rules::check(kind, &name, &rule).map_err(|error| (at, error))?;
                if !seen.insert((kind, name.clone())) {
                    return Err((at, Error::invalid(format!("{wanted} {name} is given twice"))));
                }
                settings.rules.entry(kind).or_default().insert(name, rule.clone());
            }
        }
    }
    Ok(!top.get_ref().is_empty())
}

/// The node checks the values' ranges, as it does for `peerq set KEY VALUE`.
fn set(settings: &mut SettingsView, key: &str, value: &Spanned<DeValue>) -> Result<()> {
    let keys = render::cluster_fields(settings).map(|(key, _)| key);
    if !keys.contains(&key) {
        return Err(Error::invalid(format!("{CLUSTER} has no key {key:?}; its keys are {}", listed(keys))));
    }
    let text = as_typed(value)?;
    let (text, is) = (text.trim(), |word: &str| text.trim().eq_ignore_ascii_case(word));
    let time_or = |unset| (!is(unset)).then(|| parse_duration(text).map(|span| span.as_secs())).transpose();
    let mut assign = || -> Result<()> {
        match key {
            "admins" => {
                let names: BTreeSet<String> = match value.get_ref().as_array() {
                    Some(items) => items.iter().map(as_typed).collect::<Result<_>>()?,
                    None if is("none") => BTreeSet::new(),
                    None => text.split(',').map(|name| name.trim().into()).collect(),
                };
                settings.admins = names.into_iter().collect();
            }
            "grace" => settings.grace_s = parse_grace(text)?.as_secs(),
            "idle_gpus_warn" => settings.idle_gpus_warn_s = time_or("none")?,
            "idle_gpus_end" => settings.idle_gpus_end_s = time_or("none")?,
            "lease" => settings.lease_s = time_or("auto")?,
            "on_lost" => settings.on_lost = on_lost(text)?.to_string(),
            "retention" => settings.retention_s = parse_duration(text)?.as_secs(),
            _ if is("allow") || is("deny") => settings.root_jobs = is("allow"),
            _ => return Err(Error::invalid("give allow or deny")),
        }
        Ok(())
    };
    assign().map_err(|error| error.within(format_args!("{key} cannot be {text:?}")))
}

pub fn on_lost(text: &str) -> Result<OnLost> {
    LostMode::from_str(text, true).map(Into::into).map_err(|_| Error::invalid("give retry, wait or race"))
}

fn plain(key: &str) -> String {
    key.to_lowercase().replace('-', "_")
}

fn table<'a>(value: &'a Spanned<DeValue<'a>>, title: &str) -> Result<&'a DeTable<'a>, ParseError> {
    let error = || Error::invalid(format!("keys belong in a table, such as [{title}]"));
    value.get_ref().as_table().ok_or_else(|| (value.span().start, error()))
}

/// A value as it would be typed after `KEY=`.
fn as_typed(value: &Spanned<DeValue>) -> Result<String> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Integer(number) => Ok(number.to_string()),
        DeValue::Float(number) => Ok(number.to_string()),
        DeValue::Boolean(flag) => Ok(flag.to_string()),
        DeValue::Array(items) => Ok(rules::list_text(&items.iter().map(as_typed).collect::<Result<Vec<_>>>()?)),
        _ => Err(Error::invalid("give text in quotes, a number, true, false or a list")),
    }
}
