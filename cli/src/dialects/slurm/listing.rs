//! The tables that `sacct`, `sacctmgr` and `sshare` share.

use std::io::{self, Write};

use anyhow::{Result, anyhow};
use peerq_api::text::printable;

use super::format::parse_width;
use crate::dialects::{
    rows::{cut, padded},
    syntax::Given,
};

/// Its title and then other names, which commas part; its width (negative if it is aligned to the left); its value.
pub type Field<T> = (&'static str, i16, fn(&T) -> String);

pub struct Listing<'a, T> {
    pub columns: Vec<Field<T>>,
    given: &'a Given,
}

impl<'a, T> Listing<'a, T> {
    /// Each name is like `State%20`, or `%-20` to align it to the left, and may be cut short.
    pub fn new(names: &[&str], fields: &[Field<T>], given: &'a Given) -> Result<Self> {
        let columns = names.iter().flat_map(|it| it.split_whitespace()).map(|name| column(name, fields));
        Ok(Self { columns: columns.collect::<Result<_>>()?, given })
    }

    pub fn print_heading(&self, out: &mut impl Write) -> io::Result<()> {
        if !self.given.has("--noheader") {
            let fitted =
                |field: &Field<T>| cut(title(field), if self.is_parsable() { usize::MAX } else { width(field) });
            self.print_line(out, fitted)?;
            if !self.is_parsable() {
                self.print_line(out, |field| "-".repeat(width(field)))?;
            }
        }
        Ok(())
    }

    pub fn print_row(&self, out: &mut impl Write, row: &T) -> io::Result<()> {
        self.print_line(out, |field| field.2(row))
    }

    pub fn print(&self, out: &mut impl Write, rows: &[T]) -> io::Result<()> {
        self.print_heading(out)?;
        rows.iter().try_for_each(|row| self.print_row(out, row))?;
        out.flush()
    }

    fn is_parsable(&self) -> bool {
        self.given.has("--parsable") || self.given.has("--parsable2")
    }

    fn print_line(&self, out: &mut impl Write, text: impl Fn(&Field<T>) -> String) -> io::Result<()> {
        let cell = |field: &Field<T>| {
            let (text, width) = (text(field), width(field));
            match text.chars().count() > width {
                _ if self.is_parsable() => printable(&text).into(),
                // An id that is cut would name another job.
                true if !field.0.starts_with("JobID") => cut(&text, width.saturating_sub(1)) + "+",
                _ => padded(&text, width, field.1 > 0),
            }
        };
        let cells: Vec<String> = self.columns.iter().map(cell).collect();
        let joint = if self.is_parsable() { self.given.value("--delimiter").unwrap_or("|") } else { " " };
        writeln!(out, "{}{}", cells.join(joint), if self.given.has("--parsable2") { "" } else { joint })
    }
}

pub fn title<T>(field: &Field<T>) -> &'static str {
    field.0.split(',').next().unwrap_or_default()
}

fn width<T>(field: &Field<T>) -> usize {
    field.1.unsigned_abs().into()
}

fn column<T>(text: &str, fields: &[Field<T>]) -> Result<Field<T>> {
    let (name, width) = text.split_once('%').map_or((text, None), |(name, width)| (name, Some(width)));
    let wanted = name.to_lowercase();
    let find = |fits: &dyn Fn(&str) -> bool| fields.iter().find(|field| field.0.to_lowercase().split(',').any(fits));
    let field = find(&|it| it == wanted).or_else(|| find(&|it| !wanted.is_empty() && it.starts_with(&wanted)));
    let &(names, usual, value) = field.ok_or_else(|| {
        let titles: Vec<_> = fields.iter().map(|field| title(field).replace(' ', "")).collect();
        anyhow!("Invalid field requested: {name:?}\ntry: {}", titles.join(", "))
    })?;
    let signed = |width: &str| {
        Ok(parse_width(width.trim_start_matches('-'))? as i16 * if width.starts_with('-') { -1 } else { 1 })
    };
    Ok((names, width.map_or(anyhow::Ok(usual), signed)?, value))
}
