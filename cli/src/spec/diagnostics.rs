//! The warnings and refusals that are collected while a job's options are read.

use std::collections::BTreeMap;

use peerq_model::{Error, Result};

/// A script that is full of mistakes should not fill the screen.
const MAX_MESSAGES: usize = 20;

#[derive(Default)]
pub struct Diagnostics {
    /// Where the option that is being read stands, as the start of a sentence.
    pub location: String,
    /// The options that were accepted and have no effect.
    pub ignored: Vec<String>,
    pub warnings: Vec<String>,
    pub refusals: Vec<String>,
    /// Of each set of options that exclude each other, the one that this layer gave.
    exclusive: BTreeMap<&'static str, &'static str>,
}

impl Diagnostics {
    pub fn ignore(&mut self, option: &str) {
        add(&mut self.ignored, option.into());
    }

    pub fn warn(&mut self, warning: String) {
        add(&mut self.warnings, warning);
    }

    /// Reading goes on, so that one message names every refusal and a dry run can show the rest.
    pub fn refuse(&mut self, what: &str, reason: &str) {
        add(&mut self.refusals, format!("{}{what} is refused: {reason}", self.location));
    }

    /// For an option's setter to end with.
    pub fn refused(&mut self, what: &str, reason: &str) -> Result<()> {
        self.refuse(what, reason);
        Ok(())
    }

    pub fn next_layer(&mut self) {
        self.location.clear();
        self.exclusive.clear();
    }

    /// Options for one subject conflict within a layer. Across layers the later one wins.
    pub fn require_exclusive(&mut self, subject: &'static str, option: &'static str) -> Result<()> {
        let first = *self.exclusive.entry(subject).or_insert(option);
        if first != option {
            return Err(Error::invalid(format!("{first} states the {subject} too; keep one of them")));
        }
        Ok(())
    }

    pub fn require_no_refusal(&self) -> Result<()> {
        if self.refusals.is_empty() { Ok(()) } else { Err(Error::invalid(self.refusals.join("\n"))) }
    }
}

fn add(list: &mut Vec<String>, message: String) {
    if list.len() < MAX_MESSAGES && !list.contains(&message) {
        list.push(message);
    }
}
