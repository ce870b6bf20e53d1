//! A TOML table whose keys match in any letter case, and whose errors know where they are.

use std::collections::BTreeMap;

use peerq_model::{Error, Result};
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

#[derive(Debug)]
pub struct ParseError {
    /// A byte offset in the file.
    pub at: usize,
    pub cause: String,
}

pub struct Table<'a> {
    at: usize,
    values: BTreeMap<String, Value<'a>>,
}

/// Several only where `[[gpu]]` and `[[GPU]]` both occur, which TOML takes for two keys.
pub struct Value<'a>(Vec<&'a Spanned<DeValue<'a>>>);

impl<'a> Table<'a> {
    pub fn new(table: &'a DeTable<'a>, at: usize, known: &[&str]) -> Result<Self, ParseError> {
        let mut values: BTreeMap<String, Value> = BTreeMap::new();
        for (key, value) in table {
            let (name, at) = (key.get_ref().to_lowercase().replace('-', "_"), key.span().start);
            if !known.contains(&name.as_str()) {
                let cause = format!("unknown key {:?}; use one of {}", key.get_ref(), known.join(", "));
                return Err(ParseError { at, cause });
            }
            if values.contains_key(&name) && !value.get_ref().is_array() {
                return Err(ParseError { at, cause: format!("{name:?} is given twice; keep one") });
            }
            values.entry(name).or_insert(Value(Vec::new())).0.push(value);
        }
        Ok(Self { at, values })
    }

    pub fn get(&self, key: &str) -> Option<&Value<'a>> {
        self.values.get(key)
    }

    pub fn items(&self, key: &str) -> Vec<Value<'a>> {
        self.get(key).map(Value::items).unwrap_or_default()
    }

    pub fn read<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>, ParseError> {
        self.get(key).map(|value| value.parsed(parse)).transpose()
    }

    pub fn require<T>(&self, key: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<T, ParseError> {
        self.read(key, parse)?.ok_or_else(|| ParseError { at: self.at, cause: format!("this table needs {key:?}") })
    }
}

impl<'a> Value<'a> {
    pub fn error(&self, cause: String) -> ParseError {
        ParseError { at: self.0[0].span().start, cause }
    }

    /// A list's items in the file's order. A lone value counts as a list of one.
    pub fn items(&self) -> Vec<Self> {
        let items = |value: &'a Spanned<DeValue<'a>>| {
            value.get_ref().as_array().map_or(vec![value], |list| list.iter().collect())
        };
        let mut items: Vec<_> = self.0.iter().copied().flat_map(items).collect();
        items.sort_by_key(|item| item.span().start);
        items.into_iter().map(|item| Self(vec![item])).collect()
    }

    pub fn table(&self, known: &[&str]) -> Result<Table<'a>, ParseError> {
        let wrong = || self.error(format!("give a table of {}", known.join(", ")));
        Table::new(self.0[0].get_ref().as_table().ok_or_else(wrong)?, self.0[0].span().start, known)
    }

    /// Reads text, or a whole number as its digits.
    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T>) -> Result<T, ParseError> {
        match self.0[0].get_ref() {
            DeValue::String(text) => parse(text.trim()),
            DeValue::Integer(number) if number.radix() == 10 => parse(number.as_str()),
            other => Err(Error::invalid(format!(
                "give text in quotes or a whole number here, not this {}",
                other.type_str()
            ))),
        }
        .map_err(|error| self.error([error.cause].into_iter().chain(error.remedy).collect::<Vec<_>>().join("; ")))
    }
}
