//! Data goes to stdout and remarks to stderr. Neither may panic when its reader has gone, as `println!` does.

use std::{
    fmt::Display,
    io::{self, BufWriter, Write},
    process::ExitCode,
    sync::OnceLock,
};

use anyhow::Result;
use clap::Args;
use peerq_api::text::printable;
use serde::Serialize;

static SPEAKER: OnceLock<&str> = OnceLock::new();

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON, for scripts
    #[arg(long)]
    pub json: bool,
}

impl Format {
    /// Prints `data` as JSON, or as `render` puts it for people.
    pub fn print<T: Serialize + ?Sized, D: Display>(self, data: &T, render: impl FnOnce(&T) -> D) -> Result<ExitCode> {
        let mut out = BufWriter::with_capacity(64 << 10, io::stdout().lock());
        if self.json {
            serde_json::to_writer(&mut out, data).map_err(io::Error::from)?;
            out.write_all(b"\n")?;
        } else {
            write!(out, "{}", render(data))?;
        }
        out.flush()?;
        Ok(ExitCode::SUCCESS)
    }
}

pub fn say(line: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{line}")
}

/// Remarks begin with this name from now on, and not with `peerq`.
pub fn speak_as(name: &'static str) {
    SPEAKER.get_or_init(|| name);
}

/// A remark may quote other people's text, so it is made safe for the terminal.
pub fn remark(text: impl Display) {
    let text = text.to_string();
    let lines: Vec<_> = text.lines().map(printable).collect();
    let speaker = SPEAKER.get().unwrap_or(&"peerq");
    drop(io::stderr().write_all(format!("{speaker}: {}\n", lines.join("\n")).as_bytes()));
}
