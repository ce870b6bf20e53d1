//! The terminal, taken over until this is dropped.

use std::{
    io::{self, Write},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::{Context, Result};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::read,
};
use peerq_supervisor::terminal::{self, RawMode};

/// The other screen, with no cursor, and with long lines cut rather than wrapped.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

#[derive(Clone, Copy)]
pub enum Key {
    Quit,
    Up,
    Down,
    PageUp,
    PageDown,
    Mine,
    Output,
}

const KEYS: [(&[u8], Key); 13] = [
    (b"q", Key::Quit),
    (b"\x03", Key::Quit),
    (b"k", Key::Up),
    (b"\x1b[A", Key::Up),
    (b"\x1bOA", Key::Up),
    (b"j", Key::Down),
    (b"\x1b[B", Key::Down),
    (b"\x1bOB", Key::Down),
    (b"\x1b[5~", Key::PageUp),
    (b"\x1b[6~", Key::PageDown),
    (b"m", Key::Mine),
    (b"\r", Key::Output),
    (b"l", Key::Output),
];

pub struct Screen {
    _raw: RawMode,
    /// A signal that would end the process waits here, so that the terminal is put back first.
    endings: SignalFd,
    shown: String,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT]);
        signals.thread_block()?;
        let endings = SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let _raw = RawMode::enter()
            .context("this process cannot take over the terminal\ntry: `peerq top` in the foreground")?;
        put(ENTER)?;
        Ok(Self { _raw, endings, shown: String::new() })
    }

    /// Rows and columns.
    pub fn size(&self) -> (usize, usize) {
        let (rows, columns) = terminal::size_of(io::stdout());
        if rows == 0 { (24, 80) } else { (rows.into(), columns.into()) }
    }

    pub fn draw(&mut self, lines: &[String]) -> io::Result<()> {
        let text = format!("\x1b[H\x1b[2K{}", lines.join("\r\n\x1b[2K"));
        if text != self.shown {
            put(&text)?;
            self.shown = text;
        }
        Ok(())
    }

    pub fn keys(&self, limit: Duration) -> Result<Vec<Key>> {
        let (input, mut bytes) = (io::stdin(), [0; 256]);
        let mut sources = [input.as_fd(), self.endings.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if !poll(&mut sources, PollTimeout::try_from(limit)?).is_ok_and(|ready| ready > 0) {
            return Ok(Vec::new());
        }
        let count = if self.endings.read_signal()?.is_some() { 0 } else { read(&input, &mut bytes).unwrap_or(0) };
        let key_at = |at| KEYS.iter().find(|(code, _)| bytes[at..count].starts_with(code)).map(|(_, key)| *key);
        Ok(if count == 0 { vec![Key::Quit] } else { (0..count).filter_map(key_at).collect() })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        drop(put(LEAVE));
    }
}

fn put(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes()).and_then(|()| out.flush())
}
