//! `bsub`

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Read, Write},
    os::unix::ffi::OsStrExt,
    process::ExitCode,
};

use anyhow::{Error, Result};
use peerq_api::{Reply, Request};
use peerq_placement::model::{Dialect, ONLY_QUEUE};

use super::options::{Bsub, SYNTAX};
use crate::{
    console::say,
    dialects::{
        Command,
        header::{Header, Reading},
        warn_of_other_headers,
    },
    spec::{JobSpec, Work},
    verbs::submit::Sent,
};

pub const COMMAND: Command =
    Command { name: "bsub", operands: "[COMMAND... | SCRIPT | < SCRIPT]", syntax: &SYNTAX, main };

fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let mut line = SYNTAX.parse(words, true).map_err(Error::msg)?;
    let mut early = Bsub::default();
    early.read(&line).map_err(Error::msg)?;
    early.spec().notes.require_no_refusal()?;
    let work = match std::mem::take(&mut line.operands) {
        words if words.is_empty() => Work::stdin("bsub")?,
        words if has_directives(&words[0]) => Work::script(words)?,
        words => command(&words),
    };
    let (header, mut spec) = (Header::of(Dialect::Lsf, work.text(), &work.source), JobSpec::of(Dialect::Lsf));
    warn_of_other_headers(&header, &work, &mut spec);
    let spec = Bsub::read_all(spec, &header, Some(&line)).map_err(Error::msg)?;
    let named = spec.partitions.first().cloned();
    let announce = |sent: &Sent| {
        let chosen = match sent.home.ask(&Request::Show(sent.number)) {
            Ok(Reply::Job(job)) => job.partition,
            _ => None,
        };
        let default = if named.is_some() { "" } else { "default " };
        let queue = chosen.or(named).unwrap_or(ONLY_QUEUE.into());
        Ok(say(format_args!("Job <{}> is submitted to {default}queue <{queue}>.", sent.number))?)
    };
    if !spec.request.attached {
        return spec.submit(work, announce);
    }
    let note = |text: &str| drop(writeln!(io::stderr(), "<<{text}>>"));
    let announce = |sent: &Sent| announce(sent).map(|()| note("Waiting for dispatch ..."));
    spec.attach(work, announce, |_, node| note(&format!("Starting on {node}")))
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
fn command(words: &[OsString]) -> Work {
    const OPERATORS: [&str; 11] = ["|", "||", "&&", ";", "<", ">", ">>", "2>", "2>>", "&>", "2>&1"];
    let quoted = |word: &OsString| {
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./=:,+@%".contains(byte);
        let bytes = word.as_bytes();
        if words.len() == 1
            || OPERATORS.iter().any(|it| word == it)
            || (!bytes.is_empty() && bytes.iter().all(is_plain))
        {
            return bytes.to_vec();
        }
        [b"'", &bytes.split(|&byte| byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..])[..], b"'"].concat()
    };
    let line = words.iter().map(quoted).collect::<Vec<_>>().join(&b' ');
    Work::line(&String::from_utf8_lossy(&line), &line)
}
