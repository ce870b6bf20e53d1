//! A command of another scheduler, and the `--help` and `--version` that all of them answer.

use std::{
    ffi::OsString,
    io::{self, BufWriter, StdoutLock, Write},
    process::ExitCode,
};

use anyhow::Result;
use peerq_model::RELEASE;

use super::syntax::{Args, OptionNames, Syntax};
use crate::output::say;

/// The Slurm whose commands these follow. Clients choose their options by it.
pub const SLURM_RELEASE: &str = "26.05.5";

pub struct Command {
    pub name: &'static str,
    /// What follows the options.
    operands: &'static str,
    main: Main,
}

enum Main {
    Parsed(&'static Syntax, ParsedMain),
    Raw(fn() -> OptionNames, RawMain),
}

pub type Stdout = BufWriter<StdoutLock<'static>>;
type ParsedMain = fn(&Args, &mut Stdout) -> Result<ExitCode>;
/// Takes the words after the command's name.
type RawMain = fn(Vec<OsString>) -> Result<ExitCode>;

impl Command {
    pub const fn new(name: &'static str, operands: &'static str, syntax: &'static Syntax, main: ParsedMain) -> Self {
        Self { name, operands, main: Main::Parsed(syntax, main) }
    }

    /// A command that submits a job parses its own words, since some of them belong to the job.
    pub const fn raw(name: &'static str, operands: &'static str, options: fn() -> OptionNames, main: RawMain) -> Self {
        Self { name, operands, main: Main::Raw(options, main) }
    }

    /// The names of PBS's commands begin with `q` or `p`, and LSF's with `b`.
    pub fn is_slurm(&self) -> bool {
        self.name.starts_with('s')
    }

    pub fn option_names(&self) -> OptionNames {
        match self.main {
            Main::Parsed(syntax, _) => syntax.names(),
            Main::Raw(options, _) => options(),
        }
    }

    pub fn run(&self, words: Vec<OsString>) -> Result<ExitCode> {
        let Self { name, operands, main } = self;
        let is_free = |option| !self.option_names().concat().iter().any(|all| all.split(' ').any(|it| it == option));
        match (words.first().and_then(|word| word.to_str()), main) {
            (Some(option @ ("--help" | "--usage" | "-h")), _) if is_free(option) => {
                say(format_args!("Usage: {name} [OPTIONS] {operands}\n\nThis command is provided by Peerq."))?;
                let sections = ["Options", "Accepted, with no effect", "Refused"].into_iter().zip(self.option_names());
                for (title, names) in sections.filter(|(_, names)| !names.is_empty()) {
                    say(format_args!("\n{title}:\n  {}", names.join("\n  ")))?;
                }
            }
            (Some(option @ ("--version" | "-V")), _) if is_free(option) => match self.is_slurm() {
                true => say(format_args!("slurm {SLURM_RELEASE} (Peerq {RELEASE})"))?,
                false => say(format_args!("Peerq {RELEASE}"))?,
            },
            (_, Main::Parsed(syntax, main)) => {
                let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
                let status = main(&syntax.read(words)?, &mut out)?;
                return Ok(out.flush().map(|()| status)?);
            }
            (_, Main::Raw(_, main)) => return main(words),
        }
        Ok(ExitCode::SUCCESS)
    }
}
