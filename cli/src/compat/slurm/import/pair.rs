//! The `Key=Value` settings that both kinds of file consist of.

use peerq_model::{Error, Result};

use super::source::Location;
use crate::compat::common::invalid;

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
