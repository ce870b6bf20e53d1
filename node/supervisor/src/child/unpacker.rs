//! The child that makes a job's folder from the files of `--send`, as the user. It reads the daemon's socket itself, so
//! a large bundle or a hung mount holds up nothing else.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read},
    os::unix::{fs::DirBuilderExt, prelude::*},
    path::{Path, PathBuf},
    time::Duration,
};

use nix::{
    sys::{
        prctl,
        signal::Signal,
        stat::{Mode, umask},
    },
    unistd::{alarm, gethostname},
};
use peerq_gossip::codec;
use peerq_model::{BlobRef, Error};

use super::{
    account::Account,
    bundle::{require_own, stamp},
    job::reason_of,
    scratch,
};
use crate::{
    bundle::{self, MAX_FILES, MAX_TAR_BYTES},
    error::cannot,
    pieces::{MAX_PIECE_BYTES, PieceReader},
    process::{self, ChildDefaults, with_timeout},
    protocol::{ByteBuf, Fault, FromUnpacker, ToUnpacker, User},
    sys::{self, Pid, absolute},
};

/// The time to write the files of one piece, or to remove a half-made folder. Past it the file system counts as hung.
/// A piece may hold 2,000 files, and a busy disk holds a writer back for many seconds.
const WRITE_LIMIT: Duration = Duration::from_secs(120);
const MAX_FRAME_BYTES: usize = MAX_PIECE_BYTES + 64;

pub struct Unpacker<'a> {
    pub user: User,
    pub account: Option<Account>,
    pub folder: ByteBuf,
    /// Tells this supervisor from the others on its machine.
    pub supervisor: &'a str,
}

const SYNC_LIMIT: Duration = Duration::from_secs(600);

impl Unpacker<'_> {
    pub fn spawn(self, defaults: ChildDefaults, socket: &File) -> io::Result<Pid> {
        sys::fork(None, |_| {
            let detached = process::detach_child(defaults, &[None, Some(socket)]);
            let socket = detached.and_then(|()| io::stdout().as_fd().try_clone_to_owned());
            let Ok(mut socket) = socket.map(File::from) else { return 1 };
            let failed = |error| FromUnpacker::Failed { reason: reason_of(error), fault: Fault::Job };
            let last = self.run(&mut socket).map_or_else(failed, |()| FromUnpacker::Done);
            codec::write_frame(&mut socket, &last).map_or(1, |()| 0)
        })
    }

    fn run(&self, socket: &mut File) -> Result<(), Error> {
        let account = self.account.clone().map_or_else(|| with_timeout(|| Account::look_up(&self.user)), Ok)?;
        let folder = sys::path(&self.folder);
        let mut unpack = || {
            let _ = prctl::set_name(c"peerq:unpack");
            sys::set_blocking(&*socket, true)?;
            account.assume()?;
            umask(Mode::from_bits_truncate(0o022));
            // A daemon that has gone, or a limit on the size of files, must leave it able to clear up.
            (Signal::SIGPIPE | Signal::SIGXFSZ).thread_block()?;
            if !is_there(absolute(folder)?) {
                self.make(folder, socket)?;
            }
            with_timeout(|| require_own(folder))
        };
        unpack().map_err(cannot(format_args!("unpack its files in {}", folder.display())))
    }

    /// Nodes may share the file system, so each fills a folder of its own, and the first rename wins.
    fn make(&self, folder: &Path, socket: &mut File) -> io::Result<()> {
        let partial = self.partial_path(folder)?;
        allow_time();
        let _lock = lock_empty_folder(&partial)?;
        let made =
            if is_there(folder) { Ok(()) } else { fill(&partial, socket).and_then(|()| fs::rename(&partial, folder)) };
        allow_time();
        drop(scratch::remove(&partial));
        made.or_else(|error| if is_there(folder) { Ok(()) } else { Err(error) })
    }

    /// It is the same at each try, so that what a power cut leaves is found again.
    fn partial_path(&self, folder: &Path) -> io::Result<PathBuf> {
        let node = BlobRef::of(&[gethostname()?.as_bytes(), self.supervisor.as_bytes()].concat()).id;
        Ok(folder.with_added_extension(format!("partial-{:.12}", node.to_string())))
    }
}

fn is_there(folder: &Path) -> bool {
    with_timeout(|| folder.symlink_metadata().is_ok())
}

/// This process dies of ALRM unless it gets further in time.
fn allow_time() {
    alarm::set(WRITE_LIMIT.as_secs() as u32);
}

/// Waits for an earlier try that is still clearing up, and removes what a dead one left.
fn lock_empty_folder(path: &Path) -> io::Result<File> {
    loop {
        match DirBuilder::new().mode(0o700).create(path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        let open = || File::options().read(true).custom_flags(libc::O_DIRECTORY | libc::O_NOFOLLOW).open(path);
        let folder = match require_own(path).and_then(|()| open()) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            opened => opened?,
        };
        // Some file systems have no locks, and tries seldom overlap.
        drop(folder.lock());
        let inode = folder.metadata()?.ino();
        if path.symlink_metadata().is_ok_and(|now| now.ino() == inode) {
            fs::read_dir(path)?.try_for_each(|entry| scratch::remove(&entry?.path()))?;
            return Ok(folder);
        }
    }
}

fn fill(folder: &Path, socket: &mut File) -> io::Result<()> {
    codec::write_frame(socket, &FromUnpacker::Wanted)?;
    let pieces = PieceReader::new(|| {
        // The daemon may be fetching the next piece over a slow link.
        alarm::cancel();
        let frame = codec::read_frame(socket, MAX_FRAME_BYTES);
        allow_time();
        Ok(if let ToUnpacker::Piece(piece) = frame? { Some(piece.into_vec()) } else { None })
    });
    let mut tar = pieces.take(MAX_TAR_BYTES + 1);
    let unpacked = bundle::unpack(&mut tar, folder, false, MAX_FILES, |_, _| {});
    // Only `End` shows that nothing is missing.
    let ended = unpacked.and_then(|_| io::copy(&mut tar, &mut io::sink()));
    if tar.limit() == 0 {
        return Err(io::Error::other("they are over the limit on the size of --send"));
    }
    ended.and_then(|_| stamp(folder))?;
    // After a power cut, a folder that has its final name is trusted. A busy disk may take long over this.
    alarm::set(SYNC_LIMIT.as_secs() as u32);
    Ok(nix::unistd::syncfs(File::open(folder)?)?)
}
