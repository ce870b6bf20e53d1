//! Files as numbered lines, and the `Key=Value` settings that both kinds of file consist of.

use std::{fmt, fs::File, io::Read, path::Path, rc::Rc};

use peerq_api::text::normalize;
use peerq_model::{Error, Result};

use crate::compat::common::{invalid, reject};

/// These two are for all the files of one import.
const MAX_BYTES: u64 = 16 << 20;
const MAX_FILES: usize = 1024;

/// Locations sort in the order in which their files were opened.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Location {
    file_number: usize,
    line: usize,
    path: Rc<str>,
}

pub struct Line {
    pub location: Location,
    /// Without the white space at its ends.
    pub text: String,
    pub is_indented: bool,
}

#[derive(Default)]
pub struct Sources {
    files: usize,
    bytes: u64,
}

impl Sources {
    pub fn read(&mut self, path: &Path) -> Result<Vec<Line>> {
        let (name, mut bytes): (Rc<str>, _) = (path.display().to_string().into(), Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        self.bytes += read.map_err(|error| invalid!("cannot read {name}: {error}"))? as u64;
        self.files += 1;
        if self.bytes > MAX_BYTES || self.files > MAX_FILES {
            reject!("with {name}, the import exceeds its limit of {MAX_FILES} files and 16 MiB");
        }
        let line = |(line, text): (usize, &str)| Line {
            location: Location { file_number: self.files, line, path: name.clone() },
            text: text.trim().into(),
            is_indented: text.starts_with(char::is_whitespace),
        };
        Ok((1..).zip(String::from_utf8_lossy(&normalize(bytes)).lines()).map(line).collect())
    }
}

impl Line {
    pub fn is_blank(&self) -> bool {
        self.text.is_empty() || self.text.starts_with('#')
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, line {}", self.path, self.line)
    }
}

/// `Key=Value`, as it was written.
#[derive(Clone)]
pub struct Pair {
    pub key: String,
    pub value: String,
    pub location: Location,
}

/// The pairs of one record, from which each that is understood is taken.
#[derive(Clone, Default)]
pub struct Pairs(pub Vec<Pair>);

impl Pair {
    pub fn new(key: &str, value: &str, location: &Location) -> Self {
        Self { key: key.into(), value: value.into(), location: location.clone() }
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.key.eq_ignore_ascii_case(key)
    }

    pub fn has_value(&self, value: &str) -> bool {
        self.value.eq_ignore_ascii_case(value)
    }

    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.value.split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// One item of its list, for a message about that item alone.
    pub fn with_value(&self, item: &str) -> Self {
        Self { value: item.into(), ..self.clone() }
    }

    pub fn invalid(&self, reason: impl std::fmt::Display) -> Error {
        invalid!("{}: {} cannot be {:?}: {reason}", self.location, self.key, self.value)
    }

    pub fn number(&self) -> Result<u64> {
        self.value.parse().map_err(|_| self.invalid("give a whole number"))
    }
}

impl Pairs {
    /// If a key is repeated, the last value wins.
    pub fn take(&mut self, key: &str) -> Option<Pair> {
        self.0.extract_if(.., |pair| pair.has_key(key)).last()
    }

    pub fn get(&self, key: &str) -> Option<&Pair> {
        self.0.iter().rfind(|pair| pair.has_key(key))
    }
}
