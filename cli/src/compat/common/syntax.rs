//! A command's options as a table, which its parser, its help and the manual's table all come from.

use std::ffi::OsString;

use itertools::Itertools;
use peerq_model::Result;

use super::error::{invalid, reject};
use crate::{session::print_warnings, spec::Diagnostics};

/// An option is written as its names, and then `=` if it takes a value or `?` if it may: `-t --time=`. Commas separate
/// several options. The last name is the one that [`Args`] knows it by.
pub struct Syntax<W: 'static = &'static str> {
    pub style: Style,
    pub supported: &'static [W],
    /// Accepted, with a message that they have no effect.
    pub ignored: &'static str,
    /// Each with its reason.
    pub refused: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Short options can be combined and take attached values, and a long name may be abbreviated.
    Getopt,
    /// LSF's, where `-oo` is one option.
    SingleDash,
}

/// A supported option, with what it does to a request that is being read.
pub type Setter<T> = (&'static str, fn(&mut T, &str) -> Result<()>);

pub trait OptionSpec {
    fn spelling(&self) -> &'static str;
}

/// The names of the options that are supported, ignored and refused.
pub type OptionNames = [Vec<&'static str>; 3];

pub enum Support<W: 'static> {
    Supported(&'static W),
    Ignored,
    Refused(&'static str),
}

pub struct ParsedOption<W: 'static> {
    pub name: &'static str,
    pub typed: String,
    pub value: String,
    pub support: Support<W>,
}

pub struct CommandLine<W: 'static> {
    pub options: Vec<ParsedOption<W>>,
    pub operands: Vec<OsString>,
    /// Whether `--` stood before the operands.
    pub has_dashes: bool,
}

/// The options of a command that submits no job.
pub struct Args {
    options: Vec<ParsedOption<&'static str>>,
    pub operands: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    OptionalValue,
}

struct TableEntry<W: 'static> {
    names: &'static str,
    takes: Takes,
    support: Support<W>,
}

/// A name as it was typed, its option, and what is attached to it.
type Identified<'a, W> = (&'a str, Option<TableEntry<W>>, Option<&'a str>);

pub const NO_DISPLAY: &str = "X11 is not forwarded; `peerq forward` brings a job's port to this machine";
const MAX_TYPOS: usize = 2;
const UNKNOWN: &str = "there is no such option; `--help` lists them";

impl OptionSpec for &'static str {
    fn spelling(&self) -> &'static str {
        self
    }
}

impl<T> OptionSpec for Setter<T> {
    fn spelling(&self) -> &'static str {
        self.0
    }
}

impl<W> TableEntry<W> {
    fn has_name(&self, fits: impl FnMut(&str) -> bool) -> bool {
        self.names.split(' ').any(fits)
    }

    fn name(&self) -> &'static str {
        self.names.rsplit(' ').next().unwrap_or_default()
    }
}

impl<W: OptionSpec> Syntax<W> {
    fn entries(&self) -> impl Iterator<Item = TableEntry<W>> {
        let each = |spelling: &'static str| {
            spelling.split(',').map(str::trim).filter(|it| !it.is_empty()).map(|it| match it.split_at(it.len() - 1) {
                (names, "=") => (names, Takes::Value),
                (names, "?") => (names, Takes::OptionalValue),
                _ => (it, Takes::Nothing),
            })
        };
        let supported =
            self.supported.iter().flat_map(move |it| each(it.spelling()).map(move |one| (one, Support::Supported(it))));
        let ignored = each(self.ignored).map(|one| (one, Support::Ignored));
        let refused = self.refused.iter().flat_map(move |(all, why)| each(all).map(|one| (one, Support::Refused(why))));
        supported.chain(ignored).chain(refused).map(|((names, takes), support)| TableEntry { names, takes, support })
    }

    pub fn names(&self) -> OptionNames {
        let mut lists = OptionNames::default();
        for entry in self.entries() {
            match entry.support {
                Support::Supported(_) => lists[0].push(entry.names),
                Support::Ignored => lists[1].push(entry.names),
                Support::Refused(_) => lists[2].push(entry.names),
            }
        }
        lists
    }

    fn named(&self, name: &str) -> Option<TableEntry<W>> {
        self.entries().find(|entry| entry.has_name(|it| it == name))
    }

    pub fn find_supported(&self, name: &str) -> Option<&'static W> {
        if let Support::Supported(option) = self.named(name)?.support { Some(option) } else { None }
    }

    fn starting_with(&self, prefix: &str) -> Result<Option<TableEntry<W>>> {
        let mut entries: Vec<_> = self.entries().filter(|entry| entry.has_name(|it| it.starts_with(prefix))).collect();
        if entries.len() > 1 {
            reject!("{prefix} is ambiguous", remedy = "one of {}", entries.iter().map(TableEntry::name).join(", "));
        }
        Ok(entries.pop())
    }

    /// With `is_ordered` the options end at the first operand, and what follows belongs to the job.
    pub fn parse(&self, words: Vec<OsString>, is_ordered: bool) -> Result<CommandLine<W>> {
        let text = |word: OsString| word.into_string().map_err(|word| invalid!("the option {word:?} is not UTF-8"));
        let is_option = |word: &OsString| word.len() > 1 && word.as_encoded_bytes().starts_with(b"-");
        let mut parsed = CommandLine { options: Vec::new(), operands: Vec::new(), has_dashes: false };
        let mut words = words.into_iter().peekable();
        while let Some(word) = words.next() {
            if word == "--" {
                parsed.has_dashes = parsed.operands.is_empty();
                break;
            } else if !is_option(&word) {
                parsed.operands.push(word);
                if is_ordered {
                    break;
                }
                continue;
            }
            let mut rest = Some(text(word)?);
            while let Some(word) = rest.take() {
                let (typed, entry, attached) = self.identify(&word)?;
                let Some(entry) = entry else {
                    // What looks like its value must not be mistaken for a second error.
                    words.next_if(|next| attached.is_none() && !is_ordered && !is_option(next));
                    let support = Support::Refused(self.guess(typed).unwrap_or(UNKNOWN));
                    parsed.options.push(ParsedOption { name: "", typed: typed.into(), value: String::new(), support });
                    break;
                };
                let value = match (entry.takes, attached) {
                    (Takes::Nothing, Some(_)) if word.starts_with("--") => reject!("{typed} takes no value"),
                    (Takes::Nothing, letters) => {
                        rest = letters.map(|letters| format!("-{letters}"));
                        String::new()
                    }
                    (Takes::Value, None) => text(words.next().ok_or(invalid!("{typed} needs a value"))?)?,
                    (_, attached) => attached.unwrap_or_default().into(),
                };
                let (name, typed) = (entry.name(), typed.into());
                parsed.options.push(ParsedOption { name, typed, value, support: entry.support });
            }
        }
        parsed.operands.extend(words);
        Ok(parsed)
    }

    /// Suggests a similar name. A command ends soon after a refusal, so the text need never be freed.
    fn guess(&self, typed: &str) -> Option<&'static str> {
        let names = self.entries().flat_map(|entry| entry.names.split(' ')).filter(|name| name.len() > 4);
        let near = names.filter(|name| name.len().abs_diff(typed.len()) <= MAX_TYPOS);
        let (typos, name) = near.map(|name| (strsim::damerau_levenshtein(name, typed), name)).min()?;
        (typos <= MAX_TYPOS).then(|| &*format!("there is no such option; did you mean {name}?").leak())
    }

    fn identify<'a>(&self, word: &'a str) -> Result<Identified<'a, W>> {
        if word.starts_with("--") {
            let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let entry = match self.named(name) {
                None if name.len() > 2 => self.starting_with(name)?,
                exact => exact,
            };
            return Ok((name, entry, value));
        }
        let (letter, attached) = word.split_at(word.ceil_char_boundary(2));
        let attached = Some(attached).filter(|attached| !attached.is_empty());
        if self.style == Style::Getopt {
            return Ok((letter, self.named(letter), attached));
        }
        // `-M4000` and `-qlong` are in use, but `-network` is not `-n etwork`.
        let is_value = |text: &str| letter == "-q" || !text.chars().all(|it| it.is_ascii_lowercase() || it == '_');
        Ok(match (self.named(word), self.named(letter)) {
            (None, Some(entry)) if entry.takes == Takes::Value && attached.is_some_and(is_value) => {
                (letter, Some(entry), attached)
            }
            (whole, _) => (word, whole, None),
        })
    }
}

impl Syntax {
    pub fn read(&self, words: Vec<OsString>) -> Result<Args> {
        Args::of(self.parse(words, false)?)
    }

    /// Also returns the command that follows the options.
    pub fn read_before_command(&self, words: Vec<OsString>) -> Result<(Args, Vec<OsString>)> {
        let mut parsed = self.parse(words, true)?;
        let command = std::mem::take(&mut parsed.operands);
        Ok((Args::of(parsed)?, command))
    }
}

impl Args {
    fn of(parsed: CommandLine<&'static str>) -> Result<Self> {
        let mut diagnostics = Diagnostics::default();
        for found in &parsed.options {
            match found.support {
                Support::Supported(_) => {}
                Support::Ignored => diagnostics.ignore(&found.typed),
                Support::Refused(reason) => diagnostics.refuse(&found.typed, reason),
            }
        }
        diagnostics.require_no_refusal()?;
        print_warnings(&diagnostics);
        let operands = parsed.operands.iter().map(|word| word.to_string_lossy().into()).collect();
        Ok(Self { options: parsed.options, operands })
    }

    /// These options, and the value of each variable that is set and whose option was not given.
    pub fn or_variables(&self, variables: &[(&str, &'static str)]) -> Self {
        let option =
            |name, typed: &str, value| ParsedOption { name, typed: typed.into(), value, support: Support::Ignored };
        let unset = variables.iter().filter(|(_, name)| !self.has(name));
        let added = unset.filter_map(|&(variable, name)| Some(option(name, variable, std::env::var(variable).ok()?)));
        let given = self.each().map(|(name, typed, value)| option(name, typed, value.into()));
        Self { options: added.chain(given).collect(), operands: self.operands.clone() }
    }

    /// Each option in order: its name, as it was typed, and its value.
    pub fn each(&self) -> impl Iterator<Item = (&'static str, &str, &str)> {
        self.options.iter().map(|found| (found.name, found.typed.as_str(), found.value.as_str()))
    }

    fn values(&self, name: &str) -> impl DoubleEndedIterator<Item = &str> {
        self.options.iter().filter(move |found| found.name == name).map(|found| found.value.as_str())
    }

    pub fn has(&self, name: &str) -> bool {
        self.value(name).is_some()
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.values(name).next_back()
    }

    /// Its values, from every time that it was given, split at commas.
    pub fn list(&self, name: &str) -> Vec<&str> {
        self.values(name).flat_map(|value| value.split(',')).map(str::trim).filter(|it| !it.is_empty()).collect()
    }

    /// Whether a filter lists this value, or was not given.
    pub fn admits(&self, name: &str, value: &str) -> bool {
        !self.has(name) || self.values(name).any(|all| all == value || all.split(',').any(|one| one.trim() == value))
    }
}
