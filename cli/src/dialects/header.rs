//! Finds the directives of a script, and splits them into words as each dialect does.

use std::{collections::HashMap, ffi::OsString};

use peerq_placement::model::Dialect;

use super::syntax::{Parsed, Setter, Support, Syntax};
use crate::spec::{JobSpec, Notes};

pub const MARKS: [(Dialect, &str); 3] = [(Dialect::Slurm, "#SBATCH"), (Dialect::Pbs, "#PBS"), (Dialect::Lsf, "#BSUB")];

/// The lines of one script that bear one mark.
pub struct Header<'a> {
    pub dialect: Dialect,
    mark: &'a str,
    script_name: &'a str,
    /// Each with its line number, and without its mark.
    directives: Vec<(usize, Vec<u8>)>,
    first_command: Option<usize>,
    late: Vec<usize>,
    indented: Vec<usize>,
    /// Such as `# BSUB -n 4`.
    spaced: Vec<usize>,
}

/// Options are read in layers, and each overrides those before: a header, the environment, the command line.
pub trait Reading: Sized + 'static {
    const SYNTAX: &'static Syntax<Setter<Self>>;

    fn spec(&mut self) -> &mut JobSpec;

    fn read_header(&mut self, header: &Header) -> Result<(), String> {
        self.spec().notes.next_layer();
        for (line, text) in &header.directives {
            self.spec().notes.place = format!("line {line} of {}: ", header.script_name);
            let parsed = header.words(text).and_then(|words| Self::SYNTAX.parse(words, false));
            let parsed = parsed.and_then(|parsed| match parsed.operands.first() {
                Some(stray) => Err(stray_word(&stray.to_string_lossy(), header)),
                None => Ok(parsed),
            });
            let parsed = parsed.map_err(|problem| format!("{}{problem}", self.spec().notes.place))?;
            self.read(&parsed)?;
        }
        self.spec().notes.next_layer();
        Ok(())
    }

    fn read(&mut self, parsed: &Parsed<Setter<Self>>) -> Result<(), String> {
        for found in &parsed.options {
            match found.support {
                Support::Works((_, set)) => set(self, &found.value).map_err(|problem| {
                    format!("{}{} cannot be {:?}: {problem}", self.spec().notes.place, found.typed, found.value)
                })?,
                Support::Idle => self.spec().notes.idle(&found.typed),
                Support::Refused(reason) => self.spec().notes.refuse(&found.typed, reason),
            }
        }
        Ok(())
    }
}

impl<'a> Header<'a> {
    pub fn of(dialect: Dialect, script: &[u8], script_name: &'a str) -> Self {
        let mark = MARKS.iter().find(|(owner, _)| *owner == dialect).map_or("", |(_, mark)| mark);
        Self::marked(dialect, mark, script, script_name)
    }

    pub fn marked(dialect: Dialect, mark: &'a str, script: &[u8], script_name: &'a str) -> Self {
        let (directives, first_command, late, indented, spaced) = Default::default();
        let mut header = Self { dialect, mark, script_name, directives, first_command, late, indented, spaced };
        let word = mark.trim_start_matches('#');
        if word.is_empty() || !script.windows(word.len()).any(|window| window == word.as_bytes()) {
            return header;
        }
        let mut lines = own_lines(script).into_iter();
        while let Some((number, line)) = lines.next() {
            let text = line.trim_ascii();
            let Some(rest) = after_mark(text, mark) else {
                let is_comment = text.is_empty() || text.starts_with(b"#") || (dialect == Dialect::Pbs && text == b":");
                header.first_command = header.first_command.or((!is_comment).then_some(number));
                let rest = text.strip_prefix(b"#").and_then(|text| after_mark(text.trim_ascii_start(), word));
                header.spaced.extend(rest.filter(|rest| rest.trim_ascii_start().starts_with(b"-")).map(|_| number));
                continue;
            };
            if header.first_command.is_some() && dialect != Dialect::Lsf {
                header.late.push(number);
            } else if !line.starts_with(mark.as_bytes()) && dialect != Dialect::Pbs {
                header.indented.push(number);
            } else {
                let mut directive = rest.to_vec();
                while dialect == Dialect::Pbs && directive.pop_if(|last| *last == b'\\').is_some() {
                    let next = lines.next().map_or(&[][..], |(_, line)| line.trim_ascii_end());
                    directive.extend(after_mark(next, mark).unwrap_or(next));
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

    /// Whether the script was written for this dialect, even if in vain.
    pub fn is_present(&self) -> bool {
        self.has_directives() || !self.late.is_empty() || !self.indented.is_empty()
    }

    /// Warns of the lines that look like directives and are not.
    pub fn warn(&self, notes: &mut Notes) {
        // Beside real directives, a space is how people switch one off.
        let spaced = if self.is_present() { &[] } else { &self.spaced[..] };
        for (lines, cause) in [
            (&self.late[..], "after the first command; move it above"),
            (&self.indented, "when it is indented; start the line with it"),
            (spaced, "with a space after the #; take the space out"),
        ] {
            let Some(first) = lines.first() else { continue };
            let more = if lines.len() > 1 { format!(" and {} more", lines.len() - 1) } else { String::new() };
            notes.warn(format!("line {first} of {}{more}: {} is ignored {cause}", self.script_name, self.mark));
        }
    }

    pub fn warn_unread(&self, notes: &mut Notes) {
        if self.has_directives() {
            notes.warn(format!(
                "the {} lines of {} belong to another command, and are not read",
                self.mark, self.script_name
            ));
        }
    }

    /// Quotes group, and nothing is expanded. Word processors' dashes, quotes and spaces count as plain ones.
    fn words(&self, directive: &[u8]) -> Result<Vec<OsString>, String> {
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
                    let word = word.get_or_insert_default();
                    loop {
                        match letters
                            .next()
                            .ok_or(format!("a {letter} is never closed\ntry: add the closing {closing}"))?
                        {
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
            return Err("this directive is not UTF-8 text\ntry: save the script as UTF-8".into());
        }
        Ok(words.into_iter().map(Into::into).collect())
    }
}

fn stray_word(word: &str, header: &Header) -> String {
    if header.dialect == Dialect::Slurm && matches!(word, "hetjob" | "packjob") {
        return "a heterogeneous job is refused, as every node of a job gets the same\ntry: one job for each part"
            .into();
    }
    format!(
        "{word:?} is no option of {}\ntry: quotes around a value that has spaces, or # before a comment",
        header.mark
    )
}

/// `#PBS_O_WORKDIR is set` is a comment.
fn after_mark<'a>(line: &'a [u8], mark: &str) -> Option<&'a [u8]> {
    line.strip_prefix(mark.as_bytes())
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
