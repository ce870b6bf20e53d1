//! `peerq backup` and `peerq restore`

use std::{
    fs::{self, File},
    io::{self, BufReader, ErrorKind, IsTerminal, Read, Write},
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use clap::Args;
use peerq_api::request;
use peerq_model::{Error, text::counted};
use peerq_node::{BackupContents, Restored};

use crate::{
    client::{ANSWER_LIMIT, Daemon},
    output::{remark, success_if},
};

/// The node sends nothing while it copies its store, or waits for another node.
const SILENCE_LIMIT: Duration = Duration::from_secs(600);

#[derive(Args)]
#[command(after_help = "\
Examples:
  sudo peerq backup /srv/backups/peerq.backup
  sudo peerq backup - | zstd > peerq.backup.zst

The file holds the node's key and users' environments, so only you can read it.")]
pub struct Backup {
    /// The file to write, or - for stdout
    file: PathBuf,
}

#[derive(Args)]
#[command(after_help = "\
Examples:
  sudo peerq restore /srv/backups/peerq.backup
  zstd -dc peerq.backup.zst | sudo peerq restore -

If any node of the cluster is left, do not restore: join it with `peerq up --join TICKET`.")]
pub struct Restore {
    /// A file that `peerq backup` wrote, or - for stdin
    file: PathBuf,
}

impl Backup {
    pub fn run(self) -> Result<ExitCode> {
        let contents = if self.file != Path::new("-") {
            self.write_file()?
        } else if io::stdout().is_terminal() {
            bail!(Error::invalid("a backup is not text, so it is not written to a terminal").remedy("a file's name"));
        } else {
            receive(&mut io::stdout().lock())?
        };
        describe("backed up", &contents);
        contents.gaps.iter().for_each(remark);
        Ok(success_if(contents.gaps.is_empty()))
    }

    fn write_file(&self) -> Result<BackupContents> {
        let unwritable = |error: io::Error| {
            Error::failed(format!("cannot write {}: {error}", self.file.display()))
                .remedy("a file in a folder that you may write")
        };
        if !is_replaceable(&self.file).map_err(unwritable)? {
            let cause = format!("{} is there already, and is not a backup", self.file.display());
            bail!(Error::invalid(cause).remedy("another name, or - for stdout"));
        }
        let folder = self.file.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        fs::metadata(folder).map_err(unwritable)?;
        // It is made with mode 0600, and removed unless it is kept.
        let mut draft = tempfile::Builder::new().prefix(".peerq-backup-").tempfile_in(folder).map_err(unwritable)?;
        let contents = receive(draft.as_file_mut())?;
        draft.as_file().sync_all().map_err(unwritable)?;
        // The earlier backup may be the only copy of what this one lacks.
        let is_diverted = !contents.gaps.is_empty() && self.file.exists();
        let file = if is_diverted { self.file.with_added_extension("incomplete") } else { self.file.clone() };
        draft.persist(&file).map_err(|failure| unwritable(failure.error))?;
        if is_diverted {
            remark(format_args!("{} is left as it was, and this backup is in {}", self.file.display(), file.display()));
        }
        // A folder that may be written and not read cannot be synced.
        File::open(folder).iter().try_for_each(File::sync_all).map_err(unwritable)?;
        Ok(contents)
    }
}

impl Restore {
    pub fn run(self) -> Result<ExitCode> {
        let (name, source): (_, Box<dyn Read>) = if self.file == Path::new("-") {
            ("stdin".into(), Box::new(io::stdin()))
        } else {
            let name = self.file.display().to_string();
            let file = File::open(&self.file).with_context(|| format!("cannot read {name}"))?;
            (name, Box::new(BufReader::new(file)))
        };
        let restored = peerq_node::restore(source, &Daemon::dir_for_up()?);
        let Restored { contents, former_peers } = restored.with_context(|| format!("cannot restore from {name}"))?;
        describe("restored", &contents);
        contents.gaps.iter().for_each(|gap| remark(&gap.cause));
        let forgets = Vec::from_iter(former_peers.iter().map(|name| format!("`peerq forget {name}`")));
        if forgets.is_empty() {
            remark("start it with `peerq up` or `peerq install`");
        } else {
            remark(format_args!("start it with `peerq up` or `peerq install`, and then run {}", forgets.join(", ")));
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A slip of the hand must not replace a device, a link or somebody's data.
fn is_replaceable(path: &Path) -> io::Result<bool> {
    match fs::symlink_metadata(path) {
        Ok(found) => Ok(found.is_file() && (found.len() == 0 || peerq_node::is_backup(File::open(path)?))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        Err(error) => Err(error),
    }
}

fn receive(sink: &mut impl Write) -> Result<BackupContents> {
    let mut client = Daemon::find()?.send(&request::Backup)?;
    client.receive_within(ANSWER_LIMIT)?;
    client.stream().set_read_timeout(Some(SILENCE_LIMIT))?;
    peerq_node::copy_backup(BufReader::new(client.into_stream()), sink).map_err(|error| match error.kind {
        // Between two local processes, only the node's end can have cut it short.
        peerq_model::ErrorKind::Invalid => Error::unavailable("the node stopped before the backup was whole")
            .remedy("again once `peerq status` answers")
            .into(),
        _ => error.into(),
    })
}

fn describe(verb: &str, contents: &BackupContents) {
    remark(format_args!(
        "{verb} {}: its key and the settings, {}, and the records of {}, {} and {}",
        contents.node,
        counted(contents.unfinished_jobs, "unfinished job"),
        counted(contents.job_records, "ended job"),
        counted(contents.attempt_records, "attempt"),
        counted(contents.audit_records, "audited action"),
    ));
    contents.remarks.iter().for_each(remark);
}
