//! The terminal, taken over until this is dropped.

use std::{
    io::{self, BufWriter},
    os::fd::AsFd,
    panic,
    time::Duration,
};

use anyhow::{Result, bail};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal::*},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::read,
};
use peerq_model::Error;
use peerq_supervisor::terminal::{is_in_background, size_of};
use ratatui::{
    buffer::Cell,
    crossterm::{cursor, execute, terminal},
    prelude::{Backend, Buffer, CrosstermBackend, Rect, Widget},
};

#[derive(Clone, Copy)]
pub enum Key {
    Quit,
    Move(isize),
    Mine,
    Output,
}

/// Crossterm's reader of keys is not used, because it spins for ever on a terminal that has hung up.
const KEYS: [(&[&str], Key); 7] = [
    (&["q", "\x03"], Key::Quit),
    (&["k", "\x1b[A", "\x1bOA"], Key::Move(-1)),
    (&["j", "\x1b[B", "\x1bOB"], Key::Move(1)),
    (&["\x1b[5~"], Key::Move(-10)),
    (&["\x1b[6~"], Key::Move(10)),
    (&["m"], Key::Mine),
    (&["\r", "l"], Key::Output),
];
/// A terminal may report any size, and each cell costs memory.
const MAX_SIDE: u16 = 1000;

pub struct Screen {
    /// A signal that would end the process waits here, so that the terminal is restored first.
    signals: SignalFd,
    shown: Buffer,
}

impl Screen {
    pub fn open() -> Result<Self> {
        if is_in_background(io::stdin()) {
            bail!(Error::invalid("this process is in the background").remedy("`peerq top` in the foreground"));
        }
        let fatal = SigSet::from_iter([SIGTERM, SIGHUP, SIGINT, SIGQUIT, SIGUSR1, SIGUSR2, SIGALRM]);
        fatal.thread_block()?;
        let signals = SignalFd::with_flags(&fatal, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        let (screen, report_panic) = (Self { signals, shown: Buffer::default() }, panic::take_hook());
        panic::set_hook(Box::new(move |panic| {
            restore();
            report_panic(panic);
        }));
        terminal::enable_raw_mode()?;
        execute!(io::stdout(), terminal::EnterAlternateScreen, cursor::Hide, terminal::DisableLineWrap)?;
        Ok(screen)
    }

    /// Any change repaints every cell, which also erases what `wall` or a resize has left on the screen.
    pub fn draw(&mut self, widget: impl Widget) -> io::Result<()> {
        let (rows, columns) = Some(size_of(io::stdout())).filter(|(rows, _)| *rows > 0).unwrap_or((24, 80));
        let mut next = Buffer::empty(Rect::new(0, 0, columns.min(MAX_SIDE), rows.min(MAX_SIDE)));
        widget.render(next.area, &mut next);
        if next != self.shown {
            let mut backend = CrosstermBackend::new(BufWriter::with_capacity(64 << 10, io::stdout().lock()));
            // Every cell differs from this noncharacter, so the difference is the whole screen.
            backend.draw(Buffer::filled(next.area, Cell::new("\u{fdd0}")).diff(&next).into_iter())?;
            backend.flush()?;
            self.shown = next;
        }
        Ok(())
    }

    pub fn keys(&self, limit: Duration) -> Result<Vec<Key>> {
        let (input, mut bytes) = (io::stdin(), [0; 256]);
        let mut sources = [input.as_fd(), self.signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if !poll(&mut sources, PollTimeout::try_from(limit)?).is_ok_and(|ready| ready > 0) {
            return Ok(Vec::new());
        }
        let count = if self.signals.read_signal()?.is_some() { 0 } else { read(&input, &mut bytes).unwrap_or(0) };
        let is_at = |at, codes: &[&str]| codes.iter().any(|code| bytes[at..count].starts_with(code.as_bytes()));
        let key_at = |at| KEYS.iter().find(|(codes, _)| is_at(at, codes)).map(|(_, key)| *key);
        Ok(if count == 0 { vec![Key::Quit] } else { (0..count).filter_map(key_at).collect() })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    drop(execute!(io::stdout(), terminal::EnableLineWrap, cursor::Show, terminal::LeaveAlternateScreen));
    drop(terminal::disable_raw_mode());
}
