//! What a job runs: a command, or a script however it was saved.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStringExt,
    path::{self, Path, PathBuf},
};

use peerq_api::text::normalize;
use peerq_model::{Command, Error, Result, limits};

const MAX_DEFAULT_NAME_CHARS: usize = 200;

pub struct Program {
    /// The job's name, unless an option gives one.
    pub name: String,
    /// What messages call the script.
    pub source: String,
    /// Without one, `words` begin with a command.
    pub script: Option<Vec<u8>>,
    pub words: Vec<OsString>,
    /// The absolute path of the script's file.
    pub path: Option<PathBuf>,
}

impl Program {
    pub fn command(words: Vec<OsString>) -> Result<Self> {
        let Some(program) = words.first() else {
            return Err(Error::invalid("there is nothing to run").remedy("a script, or `-- COMMAND` after the options"));
        };
        Ok(Self { name: file_name(program), source: String::new(), script: None, path: None, words })
    }

    pub fn shell() -> Self {
        let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into());
        Self { name: file_name(&shell), source: String::new(), script: None, path: None, words: vec![shell] }
    }

    /// For a job that only holds its resources.
    pub fn nothing(name: String) -> Self {
        Self { name, source: String::new(), script: None, path: None, words: Vec::new() }
    }

    /// `words` are the script's path and its arguments.
    pub fn script(words: Vec<OsString>) -> Result<Self> {
        let mut program = Self::command(words)?;
        let path = program.words.remove(0);
        program.source = path.to_string_lossy().into();
        program.script = Some(read_script(File::open(&path), &program.source)?);
        program.path = path::absolute(path).ok().filter(|path| path.as_os_str().len() <= limits::PATH_BYTES);
        Ok(program)
    }

    pub fn stdin(name: &str) -> Result<Self> {
        let script = read_script(Ok(io::stdin()), "stdin")?;
        Ok(Self { name: name.into(), source: "stdin".into(), script: Some(script), path: None, words: Vec::new() })
    }

    /// A line of shell, which has no directives.
    pub fn line(name: &str, line: &[u8]) -> Self {
        let script = [b"#!/bin/sh\n", line, b"\n"].concat();
        let name = name.chars().take(MAX_DEFAULT_NAME_CHARS).collect();
        Self { name, source: String::new(), script: Some(script), path: None, words: Vec::new() }
    }

    /// The text in which to look for directives.
    pub fn text(&self) -> &[u8] {
        self.script.as_deref().filter(|_| !self.source.is_empty()).unwrap_or_default()
    }

    /// `shell` runs a script that names no interpreter.
    pub fn into_command(self, shell: Option<&str>) -> Command {
        let words: Vec<_> = self.words.into_iter().map(|word| word.into_vec().into()).collect();
        let Some(script) = self.script else {
            return if words.is_empty() { Command::Nothing } else { Command::Program(words) };
        };
        let body = match shell {
            _ if script.trim_ascii_start().starts_with(b"#!") => script.trim_ascii_start().into(),
            Some(shell) => [b"#!", shell.as_bytes(), b"\n", &script].concat(),
            None => script,
        };
        Command::Script { body: body.into(), arguments: words }
    }
}

fn file_name(path: &OsStr) -> String {
    Path::new(path).file_name().unwrap_or(path).to_string_lossy().chars().take(MAX_DEFAULT_NAME_CHARS).collect()
}

fn read_script(source: io::Result<impl Read>, name: &str) -> Result<Vec<u8>> {
    let (mut bytes, invalid) = (Vec::new(), |cause: String, remedy: &str| Err(Error::invalid(cause).remedy(remedy)));
    match source.and_then(|file| file.take(limits::SCRIPT_BYTES as u64 + 1).read_to_end(&mut bytes)) {
        Err(error) => {
            let remedy = format!("check the path; for a command, `peerq submit -- {name}`");
            return invalid(format!("cannot read the script {name}: {error}"), &remedy);
        }
        Ok(_) if bytes.starts_with(b"\x7fELF") => {
            return invalid(format!("{name} is a program, not a script"), &format!("`peerq submit -- {name}`"));
        }
        Ok(size) if size > limits::SCRIPT_BYTES => {
            return invalid(format!("the script {name} is too large: the limit is 4 MiB"), "keep its data in a file");
        }
        Ok(_) => {}
    }
    let script = normalize(bytes);
    match script.trim_ascii().split(|&byte| byte == b'\n').next() {
        None | Some([]) => invalid(format!("the script {name} is empty"), "check that it was saved"),
        Some(first) if first.contains(&0) => {
            invalid(format!("{name} is not text, so it cannot be a script"), "check the path")
        }
        Some(_) => Ok(script),
    }
}
