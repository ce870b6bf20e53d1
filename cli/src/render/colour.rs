//! Colour, which only a terminal gets.

use std::{
    borrow::Cow,
    env,
    io::{self, IsTerminal},
    sync::atomic::{AtomicBool, Ordering},
};

pub const BOLD: u8 = 1;
pub const DIM: u8 = 2;
pub const RED: u8 = 31;
pub const GREEN: u8 = 32;
pub const YELLOW: u8 = 33;
pub const CYAN: u8 = 36;

static IS_ON: AtomicBool = AtomicBool::new(false);

pub fn allow_on_terminal() {
    let is_declined =
        env::var_os("NO_COLOR").is_some_and(|it| !it.is_empty()) || env::var_os("TERM").is_none_or(|it| it == "dumb");
    IS_ON.store(io::stdout().is_terminal() && !is_declined, Ordering::Relaxed);
}

pub fn painted(text: &str, style: Option<u8>) -> Cow<'_, str> {
    match style {
        Some(style) if IS_ON.load(Ordering::Relaxed) => format!("\x1b[{style}m{text}\x1b[0m").into(),
        _ => text.into(),
    }
}

/// For the state of a job, a node or a GPU.
pub fn of_state(word: &str) -> Option<u8> {
    match word {
        "completed" | "up" | "free" => Some(GREEN),
        "running" | "busy" | "shared" => Some(CYAN),
        "pending" | "suspended" | "starting" | "draining" | "stopping" | "drained" | "blocked" | "foreign" => {
            Some(YELLOW)
        }
        "failed" | "timeout" | "out_of_memory" | "lost" | "down" | "set aside" | "read-only" | "stalled" => Some(RED),
        "faulty" | "missing" | "quarantined" => Some(RED),
        "cancelled" | "kept" => Some(DIM),
        _ => None,
    }
}
