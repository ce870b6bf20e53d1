//! The supervisor's folder: its lock, its socket, and the records that it leaves for the next supervisor.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::fd::{AsRawFd, OwnedFd},
    os::unix::ffi::OsStrExt,
    os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt},
    os::unix::net::{UnixListener, UnixStream},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use nix::{
    fcntl::{FcntlArg, fcntl},
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify},
        socket::{self, AddressFamily, SockFlag, SockType, UnixAddr},
    },
    unistd::geteuid,
};
use peerq_gossip::codec;
use serde::{Serialize, de::DeserializeOwned};

use crate::{error::context, protocol::RunId, sys};

/// The prefixes of the files that are kept per run.
pub const RESULT: &str = "result";
pub const SCRATCH: &str = "scratch";

const LOCK: &str = "lock";
const SOCKET: &str = "socket";
/// How long a predecessor that no longer listens may take to exit.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

pub struct StateDir {
    /// Unique on this machine, even against a deleted or copied folder of the same path. It names the cgroups.
    pub name: String,
    pub dir: PathBuf,
    folder: File,
    lock: File,
}

/// Connects to the supervisor of `dir`, however long that path is. `NotFound` and `ConnectionRefused` mean that none is
/// listening. A supervisor that is exiting closes the connection before `Hello`. This never waits: `WouldBlock` means
/// that the supervisor has left too many connections unaccepted.
pub fn connect(dir: &Path) -> io::Result<UnixStream> {
    let folder = open_folder(dir)?;
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = UnixStream::from(socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
    socket::connect(stream.as_raw_fd(), &UnixAddr::new(&inside(&folder, SOCKET))?)?;
    stream.set_nonblocking(false)?;
    Ok(stream)
}

/// The process id of the supervisor of `dir`, if there is one. It need not answer.
pub fn pid(dir: &Path) -> Option<u32> {
    let mut lock = whole_file();
    fcntl(File::open(dir.join(LOCK)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    u32::try_from(lock.l_pid).ok().filter(|&pid| pid != 0 && i32::from(lock.l_type) != libc::F_UNLCK)
}

/// Unlike `flock`, this lock is not inherited by a child, which might hang for ever.
fn whole_file() -> libc::flock {
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 }
}

fn open_folder(dir: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_DIRECTORY).open(dir)
}

/// A path that fits a socket address, and that stays with this folder if another takes its name.
fn inside(folder: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()
}

impl StateDir {
    /// Returns `None` if another supervisor is serving `dir`.
    pub fn acquire(dir: &Path) -> io::Result<Option<Self>> {
        match DirBuilder::new().mode(0o700).create(dir) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
                return Err(context("cannot create its folder", error));
            }
            _ => {}
        }
        let folder = open_folder(dir).map_err(|error| context("cannot open its folder", error))?;
        let metadata = folder.metadata()?;
        if metadata.uid() != geteuid().as_raw() {
            return Err(io::Error::other(format!("its folder belongs to uid {}; run it as that user", metadata.uid())));
        }
        let lock = File::create(inside(&folder, LOCK)).map_err(|error| context("cannot create its lock", error))?;
        let give_up = sys::from_now(LOCK_TIMEOUT);
        while let Err(error) = fcntl(&lock, FcntlArg::F_SETLK(&whole_file())) {
            if connect(dir).err().is_none_or(|error| sys::would_block(&error)) {
                return Ok(None);
            } else if sys::now() > give_up {
                return Err(context("another supervisor holds its lock and does not listen; end that process", error));
            }
            thread::sleep(Duration::from_millis(20));
        }
        if geteuid().is_root() {
            // Jobs must get through to their scripts. The umask closes everything else inside.
            folder.set_permissions(Permissions::from_mode(0o711))?;
        }
        let dir = dir.canonicalize()?;
        let identity = [dir.as_os_str().as_bytes(), &metadata.ino().to_le_bytes()].concat();
        // FNV-1a, because the name must not change with the release.
        let hash = identity
            .iter()
            .fold(0xcbf2_9ce4_8422_2325, |hash: u64, &byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
        Ok(Some(Self { name: format!("peerq-{hash:016x}"), dir, folder, lock }))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        inside(&self.folder, name)
    }

    /// The umask keeps the socket private.
    pub fn listen(&self) -> io::Result<UnixListener> {
        self.stop_listening();
        let listener = UnixListener::bind(self.path(SOCKET)).map_err(|error| context("cannot listen", error))?;
        listener.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn stop_listening(&self) {
        let _ = fs::remove_file(self.path(SOCKET));
    }

    /// Becomes readable when a file in the folder is deleted. The folder's own deletion is not reported while it is open.
    pub fn deletions(&self) -> io::Result<OwnedFd> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        inotify.add_watch(&self.path("."), AddWatchFlags::IN_DELETE)?;
        Ok(inotify.into())
    }

    pub fn is_deleted(&self) -> bool {
        self.lock.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
    }

    /// Writes a record of a run. Only the next supervisor would miss it, so a failure is just logged.
    pub fn save(&self, kind: &str, run: RunId, value: &impl Serialize) {
        // A new file would make the folder's deletion fail.
        if !self.is_deleted()
            && let Err(error) = fs::write(self.path(&format!("{kind}-{run}")), codec::encode(value))
        {
            sys::log(format_args!("cannot save the {kind} of run {run}: {error}"));
        }
    }

    pub fn remove(&self, kind: &str, run: RunId) {
        let _ = fs::remove_file(self.path(&format!("{kind}-{run}")));
    }

    /// Reads the records of one kind, and deletes any that a crash cut short.
    pub fn load<T: DeserializeOwned>(&self, kind: &str) -> Vec<(RunId, T)> {
        let load = |entry: fs::DirEntry| {
            let run = entry.file_name().to_str()?.strip_prefix(kind)?.strip_prefix('-')?.parse().ok()?;
            let value = codec::decode(&fs::read(entry.path()).ok()?).inspect_err(|error| {
                sys::log(format_args!("dropping the {kind} of run {run}: {error}"));
                self.remove(kind, run);
            });
            Some((run, value.ok()?))
        };
        fs::read_dir(self.path(".")).into_iter().flatten().flatten().filter_map(load).collect()
    }
}
