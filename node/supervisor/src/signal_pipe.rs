//! Turns a client's signals into bytes on a pipe, for as long as its [`SignalPipe`] lives.

use std::{
    fs::File,
    io, mem,
    os::fd::AsRawFd,
    ptr,
    sync::atomic::{AtomicI32, Ordering},
};

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH};
use nix::errno::Errno;

use crate::sys;

const CAUGHT: [i32; 7] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGWINCH];

/// The pipe into which the signal handler writes, or -1.
static SIGNAL_PIPE: AtomicI32 = AtomicI32::new(-1);

pub struct SignalPipe {
    pub reader: File,
    _writer: File,
    earlier: Vec<(i32, libc::sigaction)>,
}

extern "C" fn on_signal(signal: i32) {
    let errno = Errno::last_raw();
    // SAFETY: `write` is safe in a handler, and reads one byte of a local.
    unsafe { libc::write(SIGNAL_PIPE.load(Ordering::SeqCst), [signal as u8].as_ptr().cast(), 1) };
    Errno::set_raw(errno);
}

impl SignalPipe {
    pub fn install() -> io::Result<Self> {
        let (reader, writer) = sys::pipe()?;
        sys::set_blocking(&reader, false)?;
        sys::set_blocking(&writer, false)?;
        if SIGNAL_PIPE.compare_exchange(-1, writer.as_raw_fd(), Ordering::SeqCst, Ordering::SeqCst).is_err() {
            return Err(io::Error::other("this process is already attached to a job"));
        }
        let caught = CAUGHT.map(|signal| (signal, on_signal as extern "C" fn(i32) as libc::sighandler_t));
        // Ignoring these turns a closed pipe, and a read from the background, into errors.
        let ignored = [libc::SIGPIPE, libc::SIGTTIN].map(|signal| (signal, libc::SIG_IGN));
        let replace = |(signal, handler)| {
            // SAFETY: zeroes are a valid `sigaction`, and the handler does only what is safe in one.
            unsafe {
                let (mut earlier, mut action): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
                libc::sigaction(signal, ptr::null(), &mut earlier);
                // What `nohup` ignores stays ignored.
                action.sa_sigaction = if earlier.sa_sigaction == libc::SIG_IGN { libc::SIG_IGN } else { handler };
                libc::sigaction(signal, &action, ptr::null_mut());
                (signal, earlier)
            }
        };
        Ok(Self { reader, _writer: writer, earlier: caught.into_iter().chain(ignored).map(replace).collect() })
    }
}

impl Drop for SignalPipe {
    fn drop(&mut self) {
        for (signal, action) in &self.earlier {
            // SAFETY: this puts back what the process had.
            unsafe { libc::sigaction(*signal, action, ptr::null_mut()) };
        }
        SIGNAL_PIPE.store(-1, Ordering::SeqCst);
    }
}
