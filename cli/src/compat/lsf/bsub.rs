//! `bsub`

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    process::ExitCode,
};

use anyhow::Result;
use peerq_model::{Dialect, ONLY_QUEUE};

use super::options::{Bsub, SYNTAX};
use crate::{
    compat::common::{Command, Header, OptionReader},
    output::say,
    session::{SubmittedJob, read_stdin_script, run_attached, submit},
    spec::{JobSpec, Program},
};

pub const COMMAND: Command = Command::raw("bsub", "[COMMAND... | SCRIPT | < SCRIPT]", || SYNTAX.names(), main);

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true)?;
    Bsub::precheck(&line)?;
    let program = match std::mem::take(&mut line.operands) {
        words if words.is_empty() => read_stdin_script("bsub")?,
        words if has_directives(&words[0]) => Program::script(words)?,
        words => command(&words),
    };
    let (header, mut spec) = (Header::of(Dialect::Lsf, program.text(), &program.source), JobSpec::of(Dialect::Lsf));
    header.warn_of_other_dialects(program.text(), &mut spec.diagnostics);
    let spec = Bsub::read_all(spec, &header, Some(&line))?;
    let named = spec.partitions.first().cloned();
    let announce = |sent: &SubmittedJob| {
        // The job is queued, so its id must be printed even if this lookup fails.
        let chosen = sent.daemon.job(sent.number).ok().and_then(|job| job.partition);
        let default = if named.is_some() { "" } else { "default " };
        let queue = chosen.or(named).unwrap_or(ONLY_QUEUE.into());
        Ok(say(format_args!("Job <{}> is submitted to {default}queue <{queue}>.", sent.number))?)
    };
    if !spec.request.attached {
        return submit(spec, program, announce);
    }
    let note = |text: &str| drop(writeln!(io::stderr(), "<<{text}>>"));
    let announce = |sent: &SubmittedJob| announce(sent).map(|()| note("Waiting for dispatch ..."));
    run_attached(spec, program, announce, |_, node| note(&format!("Starting on {node}")))
}

/// Such a file is a job script, which is copied. Any other is a command, which the job finds when it runs.
fn has_directives(path: &OsString) -> bool {
    let mut start = Vec::new();
    let is_file = std::fs::metadata(path).is_ok_and(|metadata| metadata.is_file());
    is_file
        && File::open(path).and_then(|file| file.take(64 << 10).read_to_end(&mut start)).is_ok()
        && !start.starts_with(b"\x7fELF")
        && Header::of(Dialect::Lsf, &peerq_api::text::normalize(start), "").is_present()
}

/// One word is a line of shell. Among several, each stays the word that it was, except a pipe or a redirection.
fn command(words: &[OsString]) -> Program {
    const OPERATORS: [&str; 11] = ["|", "||", "&&", ";", "<", ">", ">>", "2>", "2>>", "&>", "2>&1"];
    let quoted = |word: &OsString| {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./=:,+@%".contains(byte);
        let bytes = word.as_bytes();
        let is_safe = !bytes.is_empty() && bytes.iter().all(is_plain);
        if is_safe || words.len() == 1 || OPERATORS.iter().any(|it| word == it) {
            return bytes.to_vec();
        }
        [b"'", &bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
    };
    let line = words.iter().map(quoted).collect::<Vec<_>>().join(&b' ');
    Program::line(&String::from_utf8_lossy(&line), &line)
}
