//! A command's options as a table, which its parser, its help and the manual's table all come from.

use std::ffi::OsString;

use anyhow::{Result, anyhow};

use crate::spec::Notes;

/// An option is spelt with its names, and then `=` if it takes a value or `?` if it may: `-t --time=`. Commas part
/// several options. The last name is the one that [`Given`] knows it by.
pub struct Syntax<W: 'static = &'static str> {
    pub style: Style,
    pub works: &'static [W],
    /// Accepted, with a remark that they change nothing.
    pub idle: &'static str,
    /// Each with its reason.
    pub refused: &'static [(&'static str, &'static str)],
}

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// Letters cluster and take glued values, and a long name may be cut short.
    Getopt,
    /// LSF's, where `-oo` is one option.
    Words,
}

/// An option that works, with what it does to a request that is being read.
pub type Setter<T> = (&'static str, fn(&mut T, &str) -> Result<(), String>);

pub trait Spelt {
    fn spelling(&self) -> &'static str;
}

/// A [`Syntax`] of any kind.
pub trait Listed {
    /// The names of the options that work, that are idle, and that are refused.
    fn listing(&self) -> [Vec<&'static str>; 3];
}

pub enum Support<W: 'static> {
    Works(&'static W),
    Idle,
    Refused(&'static str),
}

pub struct Found<W: 'static> {
    pub name: &'static str,
    pub typed: String,
    pub value: String,
    pub support: Support<W>,
}

pub struct Parsed<W: 'static> {
    pub options: Vec<Found<W>>,
    pub operands: Vec<OsString>,
    /// Whether `--` stood before the operands.
    pub has_dashes: bool,
}

/// The options of a command that only looks or steers.
pub struct Given {
    options: Vec<Found<&'static str>>,
    pub operands: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum Takes {
    Nothing,
    Value,
    GluedValue,
}

struct Entry<W: 'static> {
    names: &'static str,
    takes: Takes,
    support: Support<W>,
}

/// A name as it was typed, its option, and what is glued to it.
type Identified<'a, W> = (&'a str, Option<Entry<W>>, Option<&'a str>);

const MAX_TYPOS: usize = 2;
const UNKNOWN: &str = "there is no such option; `--help` lists them";

impl Spelt for &'static str {
    fn spelling(&self) -> &'static str {
        self
    }
}

impl<T> Spelt for Setter<T> {
    fn spelling(&self) -> &'static str {
        self.0
    }
}

impl<W: Spelt> Listed for Syntax<W> {
    fn listing(&self) -> [Vec<&'static str>; 3] {
        let mut lists: [Vec<_>; 3] = Default::default();
        for entry in self.entries() {
            let column = match entry.support {
                Support::Works(_) => 0,
                Support::Idle => 1,
                Support::Refused(_) => 2,
            };
            lists[column].push(entry.names);
        }
        lists
    }
}

impl<W> Entry<W> {
    fn has_name(&self, mut fits: impl FnMut(&str) -> bool) -> bool {
        self.names.split(' ').any(&mut fits)
    }

    fn name(&self) -> &'static str {
        self.names.rsplit(' ').next().unwrap_or_default()
    }
}

impl<W: Spelt> Syntax<W> {
    fn entries(&self) -> impl Iterator<Item = Entry<W>> {
        let each = |spelling: &'static str| {
            spelling.split(',').map(str::trim).filter(|it| !it.is_empty()).map(|it| match it.split_at(it.len() - 1) {
                (names, "=") => (names, Takes::Value),
                (names, "?") => (names, Takes::GluedValue),
                _ => (it, Takes::Nothing),
            })
        };
        let works = self.works.iter().flat_map(move |it| each(it.spelling()).map(move |one| (one, Support::Works(it))));
        let idle = each(self.idle).map(|one| (one, Support::Idle));
        let refused = self.refused.iter().flat_map(move |(all, why)| each(all).map(|one| (one, Support::Refused(why))));
        works.chain(idle).chain(refused).map(|((names, takes), support)| Entry { names, takes, support })
    }

    fn named(&self, name: &str) -> Option<Entry<W>> {
        self.entries().find(|entry| entry.has_name(|it| it == name))
    }

    pub fn working(&self, name: &str) -> Option<&'static W> {
        if let Support::Works(option) = self.named(name)?.support { Some(option) } else { None }
    }

    fn starting_with(&self, prefix: &str) -> Result<Option<Entry<W>>, String> {
        let mut entries: Vec<_> = self.entries().filter(|entry| entry.has_name(|it| it.starts_with(prefix))).collect();
        if entries.len() > 1 {
            let names: Vec<_> = entries.iter().map(Entry::name).collect();
            return Err(format!("{prefix} is ambiguous\ntry: one of {}", names.join(", ")));
        }
        Ok(entries.pop())
    }

    /// With `is_ordered` the options end at the first operand, and what follows belongs to the job.
    pub fn parse(&self, words: Vec<OsString>, is_ordered: bool) -> Result<Parsed<W>, String> {
        let text =
            |word: OsString| word.into_string().map_err(|word| format!("{word:?} is not UTF-8, as an option must be"));
        let is_option = |word: &OsString| word.len() > 1 && word.as_encoded_bytes().starts_with(b"-");
        let mut parsed = Parsed { options: Vec::new(), operands: Vec::new(), has_dashes: false };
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
                let (typed, entry, glued) = self.identify(&word)?;
                let Some(entry) = entry else {
                    // What looks like its value must not be mistaken for a second fault.
                    words.next_if(|next| glued.is_none() && !is_ordered && !is_option(next));
                    let support = Support::Refused(self.guess(typed).unwrap_or(UNKNOWN));
                    parsed.options.push(Found { name: "", typed: typed.into(), value: String::new(), support });
                    break;
                };
                let value = match (entry.takes, glued) {
                    (Takes::Nothing, Some(_)) if word.starts_with("--") => {
                        return Err(format!("{typed} takes no value"));
                    }
                    (Takes::Nothing, letters) => {
                        rest = letters.map(|letters| format!("-{letters}"));
                        String::new()
                    }
                    (Takes::Value, None) => text(words.next().ok_or(format!("{typed} needs a value"))?)?,
                    (_, glued) => glued.unwrap_or_default().into(),
                };
                parsed.options.push(Found { name: entry.name(), typed: typed.into(), value, support: entry.support });
            }
        }
        parsed.operands.extend(words);
        Ok(parsed)
    }

    /// A command ends soon after a refusal, so the text need never be freed.
    fn guess(&self, typed: &str) -> Option<&'static str> {
        let names = self.entries().flat_map(|entry| entry.names.split(' ')).filter(|name| name.len() > 4);
        let near = names.filter(|name| name.len().abs_diff(typed.len()) <= MAX_TYPOS);
        let (typos, name) = near.map(|name| (strsim::damerau_levenshtein(name, typed), name)).min()?;
        (typos <= MAX_TYPOS).then(|| &*format!("there is no such option; did you mean {name}?").leak())
    }

    fn identify<'a>(&self, word: &'a str) -> Result<Identified<'a, W>, String> {
        if word.starts_with("--") {
            let (name, value) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let entry = match self.named(name) {
                None if name.len() > 2 => self.starting_with(name)?,
                exact => exact,
            };
            return Ok((name, entry, value));
        }
        let (letter, glued) = word.split_at(word.ceil_char_boundary(2));
        let glued = Some(glued).filter(|glued| !glued.is_empty());
        if self.style == Style::Getopt {
            return Ok((letter, self.named(letter), glued));
        }
        // `-M4000` and `-qlong` are in use, but `-network` is not `-n etwork`.
        let is_value = |glued: &str| letter == "-q" || !glued.chars().all(|it| it.is_ascii_lowercase() || it == '_');
        Ok(match (self.named(word), self.named(letter)) {
            (None, Some(entry)) if entry.takes == Takes::Value && glued.is_some_and(is_value) => {
                (letter, Some(entry), glued)
            }
            (whole, _) => (word, whole, None),
        })
    }
}

impl Syntax {
    pub fn read(&self, words: Vec<OsString>) -> Result<Given> {
        Given::of(self.parse(words, false).map_err(|problem| anyhow!(problem))?)
    }

    /// Also returns the command that follows the options.
    pub fn read_before_command(&self, words: Vec<OsString>) -> Result<(Given, Vec<OsString>)> {
        let mut parsed = self.parse(words, true).map_err(|problem| anyhow!(problem))?;
        let command = std::mem::take(&mut parsed.operands);
        Ok((Given::of(parsed)?, command))
    }
}

impl Given {
    fn of(parsed: Parsed<&'static str>) -> Result<Self> {
        let mut notes = Notes::default();
        for found in &parsed.options {
            match found.support {
                Support::Works(_) => {}
                Support::Idle => notes.idle(&found.typed),
                Support::Refused(reason) => notes.refuse(&found.typed, reason),
            }
        }
        notes.require_no_refusal()?;
        notes.tell();
        let operands = parsed.operands.iter().map(|word| word.to_string_lossy().into()).collect();
        Ok(Self { options: parsed.options, operands })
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

    /// Its values, which commas part and repeats add to.
    pub fn list(&self, name: &str) -> Vec<&str> {
        self.values(name).flat_map(|value| value.split(',')).map(str::trim).filter(|it| !it.is_empty()).collect()
    }

    /// Whether a filter lists this value, or was not given.
    pub fn admits(&self, name: &str, value: &str) -> bool {
        !self.has(name) || self.values(name).any(|all| all == value || all.split(',').any(|one| one.trim() == value))
    }
}
