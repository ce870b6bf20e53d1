//! What every forked child does first, and its guard against hanging.

use std::{fs::File, io, io::Write};

use nix::{
    sys::signal::SigSet,
    unistd::{alarm, setsid},
};

use crate::{
    process::{ChildDefaults, OOM_SCORE},
    protocol::HANG_LIMIT,
    sys,
};

/// Gives up the supervisor's session, descriptors, blocked signals and exemption from the OOM killer. `streams` become
/// descriptors 0, 1, 2 and so on. A missing one is `/dev/null`.
///
/// It comes before anything that can hang, so that a stuck child holds nobody else's pipe open.
pub fn detach(defaults: ChildDefaults, streams: &[Option<&File>]) -> io::Result<()> {
    setsid()?;
    sys::copy_fd(io::stdout(), 2)?;
    for (fd, stream) in (0..).zip(streams) {
        stream.map_or(Ok(()), |stream| sys::copy_fd(stream, fd))?;
    }
    // SAFETY: this is a forked child, which never returns to the values that own them.
    unsafe { sys::close_from(streams.len().max(3) as i32) };
    if defaults.oom_exempt {
        File::options().write(true).open(OOM_SCORE)?.write_all(b"0")?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Dies of ALRM if `work` hangs. Only a fatal signal ends a wait on a dead file server.
pub fn with_timeout<T>(work: impl FnOnce() -> T) -> T {
    alarm::set(HANG_LIMIT.as_secs() as u32);
    let result = work();
    alarm::cancel();
    result
}
