//! `peerq pam`, which `pam_exec` runs as a login opens.

use std::{
    env,
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::PathBuf,
    process::ExitCode,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result};
use clap::Args;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use peerq_api::{Client, request, with_socket_path};
use peerq_model::Error;
use peerq_supervisor::LoginFence;

use crate::client::SYSTEM_DIR;

/// A node that hangs delays a login by this much.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
/// How long a GPU stays open to a login after its job has ended.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Args)]
#[command(
    after_help = "As the last session line of /etc/pam.d/sshd:\n  session optional pam_exec.so /usr/local/bin/peerq pam"
)]
pub struct Pam {
    /// The node's state folder. PEERQ_DIR is not read, since a user may control a login's environment
    #[arg(long, default_value = SYSTEM_DIR)]
    dir: PathBuf,
}

impl Pam {
    pub fn run(self) -> Result<ExitCode> {
        let misused = |_| Error::invalid("this is for pam_exec to run").remedy("`peerq pam --help`");
        let (event, user) = (env::var("PAM_TYPE").map_err(misused)?, env::var("PAM_USER").map_err(misused)?);
        let Some(denied) = (event == "open_session").then(|| self.denied_to(&user)).flatten() else {
            return Ok(ExitCode::SUCCESS);
        };
        let mut fence = LoginFence::around_parent(&denied).context("cannot keep this login off the GPUs")?;
        // The login goes on now. A background process denies it each GPU as the user's job there ends.
        nix::unistd::daemon(false, false)?;
        while !fence.remove_if_empty() {
            sleep(POLL_INTERVAL);
            drop(fence.deny_more(&self.denied_to(&user).unwrap_or_default()));
        }
        Ok(ExitCode::SUCCESS)
    }

    /// `None` for an admin, and whenever the node does not say.
    fn denied_to(&self, user: &str) -> Option<Vec<PathBuf>> {
        // A stopped daemon's backlog fills, and a connection that waited for room in it would hang the login.
        let connected = with_socket_path(&self.dir, |path| {
            let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
            let socket = socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
            connect(socket.as_raw_fd(), &UnixAddr::new(path)?)?;
            Ok(UnixStream::from(socket))
        });
        let stream = connected.ok()?;
        stream.set_nonblocking(false).and_then(|()| stream.set_read_timeout(Some(ANSWER_LIMIT))).ok()?;
        Client::send_on(stream, &request::CheckLogin { user: user.into() }).receive().ok()?
    }
}
