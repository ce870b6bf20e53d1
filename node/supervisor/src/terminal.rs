//! Pseudo-terminals: the one that a job gets, and the client's own.

use std::{
    fs::File,
    io::{self, IsTerminal},
    os::fd::{AsFd, AsRawFd},
    os::unix::fs::fchown,
};

use nix::{
    errno::Errno,
    pty::{Winsize, openpty},
    sys::termios::{InputFlags, SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr},
    unistd::{getpgrp, tcgetpgrp},
};

/// Rows and columns.
pub type Size = (u16, u16);

/// Whether a person could be typing at this process, and seeing all that it writes.
pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
        && io::stdout().is_terminal()
        && io::stderr().is_terminal()
        && !is_in_background(io::stdin())
}

/// Whether `file` is our terminal, and we are in its background.
pub fn is_in_background(file: impl AsFd) -> bool {
    tcgetpgrp(file).is_ok_and(|group| group != getpgrp())
}

/// What is no terminal has the customary size.
pub fn size_of(file: impl AsFd) -> Size {
    let mut size = window((24, 80));
    // SAFETY: this writes one `Winsize`, or nothing.
    unsafe { libc::ioctl(file.as_fd().as_raw_fd(), libc::TIOCGWINSZ, &raw mut size) };
    (size.ws_row, size.ws_col)
}

pub(crate) fn resize(terminal: impl AsFd, size: Size) {
    // SAFETY: this reads one `Winsize`.
    unsafe { libc::ioctl(terminal.as_fd().as_raw_fd(), libc::TIOCSWINSZ, &window(size)) };
}

/// Returns our side and the job's.
pub(crate) fn open(size: Size, uid: u32) -> io::Result<(File, File)> {
    let pair = openpty(&window(size), None)?;
    // If this fails, so will becoming the user.
    let _ = fchown(&pair.slave, Some(uid), None);
    let mut modes = tcgetattr(&pair.slave)?;
    modes.input_flags.insert(InputFlags::IUTF8);
    tcsetattr(&pair.slave, SetArg::TCSANOW, &modes)?;
    Ok((pair.master.into(), pair.slave.into()))
}

/// Makes stdin the controlling terminal of the session that this process leads.
pub(crate) fn adopt() -> nix::Result<()> {
    // SAFETY: this takes no pointer.
    Errno::result(unsafe { libc::ioctl(0, libc::TIOCSCTTY, 0) }).map(drop)
}

fn window((ws_row, ws_col): Size) -> Winsize {
    Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }
}

/// While it lives, every key that is typed at stdin is passed on as it is.
pub struct RawMode(Termios);

impl RawMode {
    /// `None` where stdin is no terminal of ours.
    pub fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok().filter(|_| !is_in_background(io::stdin()))?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSADRAIN, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), SetArg::TCSADRAIN, &self.0);
    }
}

/// Looks for `~.` at the start of a line, the way out of a raw terminal that ssh has taught people.
#[derive(Clone, Copy, Default)]
pub enum Escape {
    #[default]
    AtLineStart,
    AfterTilde,
    InLine,
}

impl Escape {
    /// Returns the keys to pass on, or `None` once the person has asked to leave.
    pub fn filter(&mut self, typed: &[u8]) -> Option<Vec<u8>> {
        let mut passed = Vec::with_capacity(typed.len() + 1);
        for &key in typed {
            match (*self, key) {
                (Self::AtLineStart, b'~') => {
                    *self = Self::AfterTilde;
                    continue;
                }
                (Self::AfterTilde, b'.') => return None,
                (Self::AfterTilde, b'~') | (Self::AtLineStart | Self::InLine, _) => passed.push(key),
                (Self::AfterTilde, _) => passed.extend([b'~', key]),
            }
            *self = if b"\r\n".contains(&key) { Self::AtLineStart } else { Self::InLine };
        }
        Some(passed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tilde_and_a_dot_at_the_start_of_a_line_leave() {
        let check = |pieces: &[&str], expected: Option<&str>| {
            let mut escape = Escape::default();
            let passed: Option<Vec<_>> = pieces.iter().map(|piece| escape.filter(piece.as_bytes())).collect();
            assert_eq!(passed.map(|it| it.concat()).as_deref(), expected.map(str::as_bytes), "{pieces:?}");
        };
        check(&["ls ~.\r", "~", "/bin/x\r"], Some("ls ~.\r~/bin/x\r"));
        check(&["~~."], Some("~."));
        check(&["ls\r~", "."], None);
    }
}
