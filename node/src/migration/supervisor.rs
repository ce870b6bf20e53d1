//! A supervisor of format 1, and what it left in its folder.

use std::{
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use peerq_gossip::codec::{self, DecodeError};
use peerq_model::{Error, ErrorKind};
use peerq_supervisor::protocol::{Ending, Leader};
use serde::{Deserialize, Serialize};

use super::decode::{Converted, convert, read};

/// An idle supervisor that is told to go does so at once.
const EXIT_LIMIT: Duration = Duration::from_secs(2);

/// TERM makes a supervisor go once it holds no job. One that stays could never be understood.
pub fn dismiss(dir: &Path) -> Result<()> {
    let Some(pid) = peerq_supervisor::pid(dir) else { return Ok(()) };
    let (_gone_already, deadline) =
        (kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM), Instant::now() + EXIT_LIMIT);
    while peerq_supervisor::pid(dir).is_some() {
        if Instant::now() > deadline {
            let cause = "the previous release still has jobs on this node, and this release cannot take them over; nothing was changed";
            let remedy = "start the previous release again, run `peerq drain --all`, let the running jobs end, and stop every node; then start this release";
            bail!(Error::new(ErrorKind::Unsupported, cause).remedy(remedy));
        }
        sleep(EXIT_LIMIT / 100);
    }
    Ok(())
}

/// What a supervisor left for its successor: endings that no daemon has stored, processes to kill, and scratch folders.
pub fn convert_notes(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let convert = match entry.file_name().to_string_lossy().split('-').next() {
            Some("result") => convert::<Ending>,
            Some("fences") => fences,
            Some("scratch") => convert::<(String, OsString)>,
            _ => continue,
        };
        let (path, draft) = (entry.path(), dir.join("converted"));
        if let Some(bytes) = fs::read(&path).ok().and_then(|bytes| convert(&bytes).ok()) {
            let written = fs::write(&draft, bytes).and_then(|()| File::open(&draft)?.sync_all());
            written
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("cannot convert {}", path.display()))?;
        }
    }
    Ok(())
}

/// The file holds one frame, and perhaps the end of a longer one.
fn fences(bytes: &[u8]) -> Converted {
    #[derive(Serialize, Deserialize)]
    struct Fences {
        owner: String,
        cgroups: Vec<PathBuf>,
        leaders: Vec<Leader>,
    }
    let (length, rest) = bytes.split_first_chunk().ok_or(DecodeError::CutShort)?;
    let body = rest.get(..u32::from_le_bytes(*length) as usize).ok_or(DecodeError::CutShort)?;
    Ok(codec::frame(&read::<Fences>(body)?))
}
