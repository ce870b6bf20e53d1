//! A line on the terminal that is drawn again and again, and the bar of a transfer.

use std::{
    env,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use crate::render::bar;

/// A shorter transfer shows nothing.
const REDRAW: Duration = Duration::from_millis(200);

pub struct Bar {
    doing: &'static str,
    done: u64,
    total: u64,
    began: Instant,
    /// `None` where stderr is no terminal.
    due: Option<Instant>,
    is_shown: bool,
}

impl Bar {
    pub fn new(doing: &'static str, total: u64) -> Self {
        let began = Instant::now();
        Self { doing, done: 0, total, began, due: can_redraw().then(|| began + REDRAW), is_shown: false }
    }

    pub fn advance(&mut self, bytes: u64) {
        self.done = self.total.min(self.done + bytes);
        if self.due.is_some_and(|due| Instant::now() >= due) {
            let [done, total] = [self.done, self.total].map(|bytes| bytes as f64 / 1e6);
            let (filled, rate) = (bar(self.done, self.total, 24), done / self.began.elapsed().as_secs_f64());
            redraw(&format!("{} {filled} {done:.1}/{total:.1} MB, {rate:.0} MB/s", self.doing));
            (self.due, self.is_shown) = (Some(Instant::now() + REDRAW), true);
        }
    }
}

impl Drop for Bar {
    fn drop(&mut self) {
        if self.is_shown {
            redraw("");
        }
    }
}

pub fn can_redraw() -> bool {
    io::stderr().is_terminal() && env::var_os("TERM").is_some_and(|it| it != "dumb")
}

/// A line that is too long is cut, since a wrapped one could not be drawn over.
pub fn redraw(line: &str) {
    drop(write!(io::stderr(), "\r\x1b[?7l{line}\x1b[?7h\x1b[K"));
}
