//! The child that sends files as a user may read them. It writes to the client's socket itself, so a slow client or a
//! hung mount holds up nothing else.

use std::{fs::File, io, os::unix::prelude::*, path::Path};

use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        prctl,
        signal::Signal,
        statfs::{PROC_SUPER_MAGIC, fstatfs},
    },
};
use peerq_gossip::codec;
use peerq_model::Error;

use super::{account::Account, bundle};
use crate::{
    error::{cannot, one_line},
    process::{self, ChildDefaults, with_timeout},
    protocol::{ByteBuf, FetchScope, FromFile, MAX_CHUNK_BYTES, User},
    sys::{self, Pid, absolute},
};

/// A followed file is looked at this often, since network file systems do not announce writes.
const FOLLOW_MILLIS: u16 = 100;

/// What the supervisor writes to a reader about the run that it follows.
pub const STARTED: u8 = 0;
pub const ENDED: u8 = 1;

#[derive(Default)]
pub struct Reader {
    pub user: User,
    pub account: Option<Account>,
    pub path: ByteBuf,
    /// With this, `path` is a folder.
    pub wanted: Option<FetchScope>,
    pub offset: u64,
    /// When following, the pipe that brings [`STARTED`] and [`ENDED`].
    pub progress: Option<File>,
}

impl Reader {
    pub fn spawn(self, defaults: ChildDefaults, socket: &File) -> io::Result<Pid> {
        sys::fork(None, |_| {
            let detached = process::detach_child(defaults, &[self.progress.as_ref(), Some(socket)]);
            let socket = detached.and_then(|()| io::stdout().as_fd().try_clone_to_owned());
            let Ok(mut socket) = socket.map(File::from) else { return 1 };
            let sent = self.send(&mut socket);
            let last = sent.map_or_else(|error| FromFile::Failed(one_line(error)), |()| FromFile::End);
            codec::write_frame(&mut socket, &last).map_or(1, |()| 0)
        })
    }

    fn send(&self, socket: &mut File) -> Result<(), Error> {
        let path = sys::path(&self.path);
        let failed = |error| cannot(format_args!("read {}", path.display()))(error);
        sys::set_blocking(&*socket, true).map_err(failed)?;
        let account = self.account.clone().map_or_else(|| with_timeout(|| Account::look_up(&self.user)), Ok)?;
        account.assume().map_err(failed)?;
        // A successor would not count this reader against its limit.
        prctl::set_pdeathsig(Signal::SIGKILL).map_err(io::Error::from).map_err(failed)?;
        if let Some(wanted) = &self.wanted {
            return absolute(path).and_then(|folder| bundle::send(folder, wanted, socket)).map_err(failed);
        }
        // Before the start, the file may be missing or hold an earlier attempt's output.
        let mut live = self.progress.is_some() && !run_ends_within(PollTimeout::NONE)?;
        let file = with_timeout(|| open(path)).map_err(failed)?;
        let (mut offset, mut buffer) = (self.offset, vec![0; MAX_CHUNK_BYTES]);
        loop {
            let count = with_timeout(|| file.read_at(&mut buffer, offset)).map_err(failed)?;
            if count > 0 {
                codec::write_frame(socket, &FromFile::Data(ByteBuf::from(&buffer[..count]))).map_err(failed)?;
                offset += count as u64;
            } else if !live {
                return Ok(());
            } else {
                live = !run_ends_within(FOLLOW_MILLIS.into())?;
                // A file that was cut short is read again from its start, as `tail -f` does.
                if offset > self.offset && with_timeout(|| file.metadata()).map_err(failed)?.len() < offset {
                    offset = 0;
                }
            }
        }
    }
}

/// Waits for the run to start or end, and returns whether it has ended.
fn run_ends_within(timeout: PollTimeout) -> Result<bool, Error> {
    let (progress, mut news) = (io::stdin(), [STARTED; 2]);
    let has_news = poll(&mut [PollFd::new(progress.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1);
    if has_news && nix::unistd::read(&progress, &mut news) == Ok(0) {
        return Err(Error::unavailable("the job's supervisor has exited"));
    }
    Ok(news.contains(&ENDED))
}

/// Opens only a regular file, and never waits as for a FIFO.
pub(super) fn open(path: &Path) -> io::Result<File> {
    let irregular = || io::Error::other("it is not a regular file");
    // Merely opening a device can have an effect.
    if !absolute(path)?.metadata()?.is_file() {
        return Err(irregular());
    }
    let file = File::options().read(true).custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK).open(path)?;
    // `/proc/self` would describe this copy of the supervisor.
    if !file.metadata()?.is_file() || fstatfs(&file)?.filesystem_type() == PROC_SUPER_MAGIC {
        return Err(irregular());
    }
    Ok(file)
}
