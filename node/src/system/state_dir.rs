//! A node's state folder: its lock, its socket, and its supervisor's place in it.

use std::{
    fs::{self, DirBuilder, File, Permissions, TryLockError},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use peerq_api::{SOCKET_NAME, with_socket_path};
use peerq_gossip::NodeId;
use peerq_model::Error;
use tokio::net::UnixListener;

pub const LOCK_NAME: &str = "lock";
const SUPERVISOR_PREFIX: &str = "supervisor-";
/// A daemon that was just killed may hold the lock a moment longer.
const LOCK_TRIES: u32 = 20;
const LOCK_RETRY: Duration = Duration::from_millis(25);

pub struct StateDir {
    pub path: PathBuf,
    _lock: File,
}

impl StateDir {
    pub fn lock(path: &Path, is_shared: bool) -> Result<Self> {
        let unusable =
            || format!("cannot use {} as the state folder; set PEERQ_DIR to one that you may write", path.display());
        let mode = if is_shared { 0o755 } else { 0o700 };
        DirBuilder::new().recursive(true).mode(mode).create(path).with_context(unusable)?;
        let path = path.canonicalize().with_context(unusable)?;
        let lock =
            File::options().create(true).append(true).mode(0o600).open(path.join(LOCK_NAME)).with_context(unusable)?;
        for tries in 1.. {
            match lock.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if tries < LOCK_TRIES => std::thread::sleep(LOCK_RETRY),
                Err(TryLockError::WouldBlock) => {
                    let error =
                        Error::invalid(format!("the state folder {} is in use by a running node", path.display()));
                    bail!(error.remedy("`peerq down` to stop that one, or another PEERQ_DIR for a second node"));
                }
                Err(TryLockError::Error(error)) => return Err(error).with_context(unusable),
            }
        }
        if is_shared {
            // Other users must get through to the socket. Everything else inside is closed to them.
            let mode = fs::metadata(&path)?.permissions().mode();
            fs::set_permissions(&path, Permissions::from_mode(mode | 0o011)).with_context(unusable)?;
        }
        Ok(Self { path, _lock: lock })
    }

    /// Anyone may connect. The kernel says who they are.
    pub fn listen(&self) -> Result<UnixListener> {
        let socket = self.path.join(SOCKET_NAME);
        drop(fs::remove_file(&socket));
        let listener = with_socket_path(&self.path, |path| UnixListener::bind(path));
        let listener = listener.and_then(|it| fs::set_permissions(&socket, Permissions::from_mode(0o666)).map(|()| it));
        listener.with_context(|| format!("cannot make the socket {}", socket.display()))
    }

    /// Removes the folders of former keys, which makes their supervisors kill their jobs and go: the cluster will run
    /// those jobs elsewhere.
    pub fn supervisor_dir(&self, node: NodeId) -> PathBuf {
        let own = self.path.join(format!("{SUPERVISOR_PREFIX}{node}"));
        supervisor_dirs(&self.path).filter(|other| *other != own).for_each(|other| drop(fs::remove_dir_all(other)));
        own
    }
}

/// Those of every key that the node in this state folder has had.
pub fn supervisor_dirs(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(SUPERVISOR_PREFIX)).map(|it| it.path())
}

impl Drop for StateDir {
    fn drop(&mut self) {
        drop(fs::remove_file(self.path.join(SOCKET_NAME)));
    }
}
