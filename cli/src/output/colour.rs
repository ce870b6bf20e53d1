//! Colour, which only a terminal gets.

use std::{
    env,
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering},
};

use anstyle::{AnsiColor, Style};

pub const PLAIN: Style = Style::new();
pub const BOLD: Style = PLAIN.bold();
pub const DIM: Style = PLAIN.dimmed();
pub const RED: Style = AnsiColor::Red.on_default();
pub const YELLOW: Style = AnsiColor::Yellow.on_default();

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn allow_on_terminal() {
    let is_declined =
        env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty()) || env::var_os("TERM").is_none_or(|it| it == "dumb");
    IS_ON.store(io::stdout().is_terminal() && !is_declined, Ordering::Relaxed);
}

pub fn is_on() -> bool {
    IS_ON.load(Ordering::Relaxed)
}

/// For the state of a job, a node or a GPU.
pub fn of_state(word: &str) -> Style {
    match word {
        "completed" | "up" | "free" => AnsiColor::Green.on_default(),
        "running" | "busy" | "shared" => AnsiColor::Cyan.on_default(),
        "pending" | "suspended" | "starting" | "draining" | "stopping" | "drained" | "blocked" | "foreign" => YELLOW,
        "failed" | "timeout" | "out_of_memory" | "lost" | "down" | "set aside" | "read-only" | "stalled" => RED,
        "faulty" | "missing" | "quarantined" => RED,
        "cancelled" | "kept" => DIM,
        _ => PLAIN,
    }
}
