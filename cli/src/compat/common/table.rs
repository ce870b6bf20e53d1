//! The cells and lines of the other schedulers' tables.

use itertools::Itertools;
use jiff::{Timestamp, tz::TimeZone};
use peerq_api::text::printable;
use peerq_model::Result;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::error::invalid;

pub const MAX_WIDTH: usize = 4096;

pub fn local_time(ms: u64, format: &str) -> String {
    let time = Timestamp::from_millisecond(ms.try_into().unwrap_or(0)).unwrap_or_default();
    time.to_zoned(TimeZone::system()).strftime(format).to_string()
}

/// `HH:MM:SS`, with as many hours as it takes.
pub fn clock_text(seconds: u64) -> String {
    format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// Text that is safe for a terminal, cut to `width` columns.
pub fn cut(text: &str, width: usize) -> String {
    let mut used = 0;
    let fits = |letter: &char| {
        used += letter.width().unwrap_or(0);
        used <= width
    };
    printable(text).chars().take_while(fits).collect()
}

/// Text that is safe for a terminal, padded to `width` columns.
pub fn padded(text: &str, width: usize, is_right: bool) -> String {
    let text = printable(text);
    let gap = " ".repeat(width.saturating_sub(text.width()));
    if is_right { gap + &text } else { text.into_owned() + &gap }
}

/// A row of a table with fixed columns. A negative width aligns its cell to the right, and nothing is cut.
pub fn columns(widths: &[i8], cells: &[&str]) -> String {
    let mut cells = widths.iter().zip(cells).map(|(width, cell)| padded(cell, width.unsigned_abs().into(), *width < 0));
    cells.join(" ").trim_end().into()
}

/// The dashes under the titles of [`columns`].
pub fn underline(widths: &[i8]) -> String {
    widths.iter().map(|width| "-".repeat(width.unsigned_abs().into())).join(" ")
}

pub fn parse_width(digits: &str) -> Result<usize> {
    let width = digits.parse().ok().filter(|width| *width <= MAX_WIDTH);
    width.ok_or_else(|| invalid!("{digits:?} is not a valid column width; give a number up to {MAX_WIDTH}"))
}
