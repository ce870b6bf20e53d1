//! Finds the directives of a script, and splits them into words as each dialect does.

use std::{collections::HashMap, ffi::OsString};

use peerq_model::{Dialect, Error, Result};

use super::{
    error::{invalid, reject},
    syntax::{CommandLine, ParsedOption, Setter, Support, Syntax},
};
use crate::spec::{Diagnostics, JobSpec};

pub const PREFIXES: [(Dialect, &str); 3] =
    [(Dialect::Slurm, "#SBATCH"), (Dialect::Pbs, "#PBS"), (Dialect::Lsf, "#BSUB")];

/// The lines of one script that start with one prefix.
pub struct Header<'a> {
    pub dialect: Dialect,
    prefix: &'a str,
    script_name: &'a str,
    /// Each with its line number, and without its prefix.
    directives: Vec<(usize, Vec<u8>)>,
    first_command: Option<usize>,
    late: Vec<usize>,
    indented: Vec<usize>,
    /// Such as `# BSUB -n 4`.
    spaced: Vec<usize>,
}

/// Options are read in layers, and each overrides those before: a header, the environment, the command line.
pub trait OptionReader: Default + 'static {
    fn spec(&mut self) -> &mut JobSpec;

    fn read_header(&mut self, syntax: &Syntax<Setter<Self>>, header: &Header) -> Result<()> {
        header.warn(&mut self.spec().diagnostics);
        self.spec().diagnostics.next_layer();
        for (line, text) in &header.directives {
            let location = format!("line {line} of {}", header.script_name);
            self.spec().diagnostics.location = format!("{location}: ");
            let parsed = header.words(text).and_then(|words| syntax.parse(words, false));
            let parsed = parsed.map_err(|error| error.within(&location))?;
            if let Some(stray) = parsed.operands.first() {
                return Err(stray_word(&stray.to_string_lossy(), header).within(location));
            }
            self.read(&parsed)?;
        }
        self.spec().diagnostics.next_layer();
        Ok(())
    }

    /// Checks the command line alone, so that a bad option is reported before the command waits for a script on stdin.
    fn precheck(line: &CommandLine<Setter<Self>>) -> Result<Self> {
        let mut reader = Self::default();
        reader.read(line)?;
        reader.spec().diagnostics.require_no_refusal().map(|()| reader)
    }

    /// Reads options into the spec of a job that exists. Cores, GPUs and memory that they state replace the job's own.
    fn restate<'a>(
        &mut self,
        syntax: &Syntax<Setter<Self>>,
        options: impl Iterator<Item = (&'a str, &'a str)>,
        finish: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let shape = &mut self.spec().shape;
        let earlier = [&mut shape.cpus, &mut shape.gpus, &mut shape.mem_mib].map(std::mem::take);
        for (name, value) in options {
            let set = syntax.find_supported(name).map(|(_, set)| set(self, value));
            set.transpose().map_err(|error| error.within(format!("{name} cannot be {value:?}")))?;
        }
        finish(self)?;
        let shape = &mut self.spec().shape;
        let unstated = [&mut shape.cpus, &mut shape.gpus, &mut shape.mem_mib].into_iter().zip(earlier);
        unstated.filter(|(amounts, _)| amounts.is_empty()).for_each(|(amounts, earlier)| *amounts = earlier);
        Ok(())
    }

    fn read(&mut self, parsed: &CommandLine<Setter<Self>>) -> Result<()> {
        for ParsedOption { typed, value, support, .. } in &parsed.options {
            match support {
                Support::Supported((_, set)) => set(self, value).map_err(|error| {
                    error.within(format!("{}{typed} cannot be {value:?}", self.spec().diagnostics.location))
                })?,
                Support::Ignored => self.spec().diagnostics.ignore(typed),
                Support::Refused(reason) => self.spec().diagnostics.refuse(typed, reason),
            }
        }
        Ok(())
    }
}

impl<'a> Header<'a> {
    pub fn of(dialect: Dialect, script: &[u8], script_name: &'a str) -> Self {
        let prefix = PREFIXES.iter().find(|(owner, _)| *owner == dialect).map_or("", |(_, prefix)| prefix);
        Self::with_prefix(dialect, prefix, script, script_name)
    }

    pub fn with_prefix(dialect: Dialect, prefix: &'a str, script: &[u8], script_name: &'a str) -> Self {
        let (directives, first_command, late, indented, spaced) = Default::default();
        let mut header = Self { dialect, prefix, script_name, directives, first_command, late, indented, spaced };
        let word = prefix.trim_start_matches('#');
        if word.is_empty() || !script.windows(word.len()).any(|window| window == word.as_bytes()) {
            return header;
        }
        let mut lines = own_lines(script).into_iter();
        while let Some((number, line)) = lines.next() {
            let text = line.trim_ascii();
            let Some(rest) = after_prefix(text, prefix) else {
                let is_comment = text.is_empty() || text.starts_with(b"#") || (dialect == Dialect::Pbs && text == b":");
                header.first_command = header.first_command.or((!is_comment).then_some(number));
                let rest = text.strip_prefix(b"#").and_then(|text| after_prefix(text.trim_ascii_start(), word));
                header.spaced.extend(rest.filter(|rest| rest.trim_ascii_start().starts_with(b"-")).map(|_| number));
                continue;
            };
            if header.first_command.is_some() && dialect != Dialect::Lsf {
                header.late.push(number);
            } else if !line.starts_with(prefix.as_bytes()) && dialect != Dialect::Pbs {
                header.indented.push(number);
            } else {
                let mut directive = rest.to_vec();
                while dialect == Dialect::Pbs && directive.pop_if(|last| *last == b'\\').is_some() {
                    let next = lines.next().map_or(&[][..], |(_, line)| line.trim_ascii_end());
                    directive.extend(after_prefix(next, prefix).unwrap_or(next));
                }
                header.directives.push((number, directive));
            }
        }
        header
    }

    /// Leaves out what only `bsub` would read.
    pub fn before_commands(mut self) -> Self {
        let late = self.directives.extract_if(.., |(line, _)| self.first_command.is_some_and(|first| first < *line));
        self.late.extend(late.map(|(line, _)| line));
        self
    }

    pub fn has_directives(&self) -> bool {
        !self.directives.is_empty()
    }

    /// Whether the script was written for this dialect, even if none of its directives is read.
    pub fn is_present(&self) -> bool {
        self.has_directives() || !self.late.is_empty() || !self.indented.is_empty()
    }

    /// Warns of the lines that look like directives and are not.
    pub fn warn(&self, diagnostics: &mut Diagnostics) {
        // Beside real directives, a space is how people switch one off.
        let spaced = if self.is_present() { &[] } else { &self.spaced[..] };
        for (lines, cause) in [
            (&self.late[..], "after the first command; move it above"),
            (&self.indented, "when it is indented; start the line with it"),
            (spaced, "with a space after the #; take the space out"),
        ] {
            let Some(first) = lines.first() else { continue };
            let more = if lines.len() > 1 { format!(" and {} more", lines.len() - 1) } else { String::new() };
            diagnostics.warn(format!("line {first} of {}{more}: {} is ignored {cause}", self.script_name, self.prefix));
        }
    }

    pub fn warn_unread(&self, diagnostics: &mut Diagnostics) {
        if self.has_directives() {
            let (prefix, name) = (self.prefix, self.script_name);
            diagnostics.warn(format!("the {prefix} lines of {name} belong to another command, and are not read"));
        }
    }

    /// `qsub` and `bsub` read only their own lines, so a script without any may have gone to the wrong command.
    pub fn warn_of_other_dialects(&self, script: &[u8], diagnostics: &mut Diagnostics) {
        for (dialect, _) in PREFIXES.into_iter().filter(|it| it.0 != self.dialect && !self.has_directives()) {
            Self::of(dialect, script, self.script_name).warn_unread(diagnostics);
        }
    }

    /// Quotes group, and nothing is expanded. Word processors' dashes, quotes and spaces count as plain ones.
    fn words(&self, directive: &[u8]) -> Result<Vec<OsString>> {
        let text = String::from_utf8_lossy(directive);
        let (mut words, mut word, mut letters) = (Vec::new(), None::<String>, text.chars().peekable());
        while let Some(letter) = letters.next() {
            match letter {
                '#' if word.is_none() || self.dialect == Dialect::Slurm => break,
                // PBS's lists are often written with a space after each comma.
                _ if letter.is_whitespace() => {
                    let is_open = |word: &String| self.dialect == Dialect::Pbs && word.ends_with(',');
                    words.extend(
                        word.take_if(|word| !is_open(word) || letters.peek().is_some_and(|it| "-#".contains(*it))),
                    );
                }
                '\\' => word.get_or_insert_default().extend(letters.next()),
                '"' | '\'' | '“' | '‘' => {
                    let closing = match letter {
                        '“' => '”',
                        '‘' => '’',
                        plain => plain,
                    };
                    let unclosed = || invalid!("a {letter} is never closed", remedy = "add the closing {closing}");
                    let word = word.get_or_insert_default();
                    loop {
                        match letters.next().ok_or_else(unclosed)? {
                            inner if inner == closing => break,
                            '\\' if letters.peek().is_some_and(|next| [closing, '\\'].contains(next)) => {
                                word.extend(letters.next())
                            }
                            inner => word.push(inner),
                        }
                    }
                }
                '–' | '—' if word.is_none() => {
                    let is_long = letters.clone().take_while(|it| it.is_alphabetic()).nth(1).is_some();
                    word = Some(if is_long && self.dialect == Dialect::Slurm { "--" } else { "-" }.into());
                }
                _ => word.get_or_insert_default().push(letter),
            }
        }
        words.extend(word);
        if words.iter().any(|word| word.contains([char::REPLACEMENT_CHARACTER, '\0'])) {
            reject!("this directive is not UTF-8 text", remedy = "save the script as UTF-8");
        }
        Ok(words.into_iter().map(Into::into).collect())
    }
}

fn stray_word(word: &str, Header { dialect, prefix, .. }: &Header) -> Error {
    if *dialect == Dialect::Slurm && matches!(word, "hetjob" | "packjob") {
        return invalid!("heterogeneous jobs are not supported", remedy = "a separate job for each part");
    }
    invalid!("{word:?} is not a {prefix} option", remedy = "quotes around a value with spaces, or # before a comment")
}

/// `#PBS_O_WORKDIR is set` is a comment.
fn after_prefix<'a>(line: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    line.strip_prefix(prefix.as_bytes())
        .filter(|rest| rest.first().is_none_or(|next| next.is_ascii_whitespace() || *next == b'-' || !next.is_ascii()))
}

/// The numbered lines outside here-documents, in which a directive belongs to some other job.
fn own_lines(script: &[u8]) -> Vec<(usize, &[u8])> {
    let lines = || (1..).zip(script.split(|&byte| byte == b'\n'));
    let last_seen: HashMap<&[u8], usize> = lines().map(|(number, line)| (line.trim_ascii(), number)).collect();
    let mut awaited = None;
    let is_own = |&(number, line): &(usize, &[u8])| {
        let is_inside = awaited.is_some();
        if is_inside {
            awaited.take_if(|end: &mut Vec<u8>| *end == line.trim_ascii());
        } else {
            awaited = here_document(line).filter(|end| last_seen.get(end) > Some(&number)).map(<[u8]>::to_vec);
        }
        !is_inside
    };
    lines().filter(is_own).collect()
}

/// The word that would end a here-document which this line opens.
fn here_document(line: &[u8]) -> Option<&[u8]> {
    let start =
        line.windows(2).position(|pair| pair == b"<<").filter(|_| !line.trim_ascii_start().starts_with(b"#"))?;
    let rest = &line[start + 2..];
    let rest = &rest[rest.iter().position(|byte| !b"- \t'\"\\".contains(byte))?..];
    rest.split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_').next().filter(|word| !word.is_empty())
}
