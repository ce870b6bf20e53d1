//! What there is to say about the options that were read.

use anyhow::{Result, bail};

use crate::console::remark;

/// A script of nothing but faults should not fill the screen.
const MAX_TOLD: usize = 20;

#[derive(Default)]
pub struct Notes {
    /// Where the option that is being read stands, as the start of a sentence.
    pub place: String,
    pub idle: Vec<String>,
    pub warnings: Vec<String>,
    pub refusals: Vec<String>,
    /// Of each set of options that exclude each other, the one that this layer gave.
    rivals: Vec<(&'static str, &'static str)>,
}

impl Notes {
    pub fn idle(&mut self, option: &str) {
        add(&mut self.idle, option.into());
    }

    pub fn warn(&mut self, warning: String) {
        add(&mut self.warnings, warning);
    }

    /// Reading goes on, so that one message names every refusal and a dry run can show the rest.
    pub fn refuse(&mut self, what: &str, reason: &str) {
        add(&mut self.refusals, format!("{}{what} is refused: {reason}", self.place));
    }

    /// These two are for an option's setter to end with.
    pub fn idled(&mut self, option: &str) -> Result<(), String> {
        self.idle(option);
        Ok(())
    }

    pub fn refused(&mut self, what: &str, reason: &str) -> Result<(), String> {
        self.refuse(what, reason);
        Ok(())
    }

    pub fn next_layer(&mut self) {
        self.place.clear();
        self.rivals.clear();
    }

    /// Rivals conflict within a layer. Across layers the later one wins.
    pub fn require_no_rival(&mut self, subject: &'static str, option: &'static str) -> Result<(), String> {
        match self.rivals.iter().find(|(other, _)| *other == subject) {
            Some((_, rival)) if *rival != option => {
                return Err(format!("{rival} states the {subject} too; keep one of them"));
            }
            Some(_) => {}
            None => self.rivals.push((subject, option)),
        }
        Ok(())
    }

    pub fn require_no_refusal(&self) -> Result<()> {
        if !self.refusals.is_empty() {
            bail!("{}", self.refusals.join("\n"));
        }
        Ok(())
    }

    pub fn tell(&self) {
        self.warnings.iter().for_each(|warning| remark(format_args!("warning: {warning}")));
        if !self.idle.is_empty() {
            remark(format_args!("accepted, with no effect here: {}", self.idle.join(", ")));
        }
    }
}

fn add(list: &mut Vec<String>, note: String) {
    if list.len() < MAX_TOLD && !list.contains(&note) {
        list.push(note);
    }
}
