//! What the parts of a lab share: waiting, the time, and running the host's tools.

use std::{
    path::Path,
    process::Command,
    thread::sleep,
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, bail, ensure};

use crate::check::Micros;

/// Only ends a wait that would hang.
pub const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(40);

pub fn now() -> Micros {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as Micros
}

/// Looks until `look` gives a value. An error counts as "not yet", and the last is reported.
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        match look() {
            Ok(Some(found)) => return Ok(found),
            _ if began.elapsed() < PATIENCE => sleep(POLL),
            Ok(None) => bail!("gave up waiting for {what}"),
            Err(error) => return Err(error.context(format!("gave up waiting for {what}"))),
        }
    }
}

pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually(what, || Ok(holds()?.then_some(())))
}

pub fn system(program: &str, arguments: &[&str]) -> Result<()> {
    let output = Command::new(program).args(arguments).output().with_context(|| format!("cannot run {program}"))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program} {}` failed: {}", arguments.join(" "), complaint.trim());
    Ok(())
}

pub fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("the path {} must be UTF-8", path.display()))
}
