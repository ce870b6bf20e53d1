//! The tables that `sacct` and the other commands of Slurm's accounting share.

use std::io::{self, Write};

use peerq_api::text::printable;
use peerq_model::Result;

use super::format::write_cell;
use crate::compat::common::{Args, cut, invalid, parse_width};

/// Its title and aliases, separated by commas; its width (negative if it is aligned to the left); its value.
pub type Field<T> = (&'static str, i16, fn(&T) -> String);

pub struct AccountingTable<'a, T> {
    pub columns: Vec<Field<T>>,
    has_header: bool,
    is_parsable: bool,
    /// What stands between two cells, and after the last.
    separators: [&'a str; 2],
}

impl<'a, T> AccountingTable<'a, T> {
    /// Each name is like `State%20`, or `%-20` to align it to the left, and may be abbreviated.
    pub fn new(names: &[&str], fields: &[Field<T>], args: &'a Args) -> Result<Self> {
        let columns = names.iter().flat_map(|it| it.split_whitespace()).map(|name| column(name, fields));
        let is_parsable = args.has("--parsable") || args.has("--parsable2");
        let separator = if is_parsable { args.value("--delimiter").unwrap_or("|") } else { " " };
        let separators = [separator, if args.has("--parsable2") { "" } else { separator }];
        Ok(Self {
            columns: columns.collect::<Result<_>>()?,
            has_header: !args.has("--noheader"),
            is_parsable,
            separators,
        })
    }

    /// Whether it has a column with one of these titles, which spaces separate.
    pub fn shows(&self, titles: &str) -> bool {
        self.columns.iter().any(|field| titles.split(' ').any(|it| it == title(field)))
    }

    pub fn print(&self, out: &mut impl Write, rows: &[T]) -> io::Result<()> {
        self.print_header(out)?;
        rows.iter().try_for_each(|row| self.print_row(out, row))
    }

    pub fn print_row(&self, out: &mut impl Write, row: &T) -> io::Result<()> {
        self.print_line(out, |field| field.2(row))
    }

    pub fn print_header(&self, out: &mut impl Write) -> io::Result<()> {
        if self.has_header && self.is_parsable {
            self.print_line(out, |field| title(field).into())?;
        } else if self.has_header {
            self.print_line(out, |field| cut(title(field), width(field)))?;
            self.print_line(out, |field| "-".repeat(width(field)))?;
        }
        Ok(())
    }

    fn print_line(&self, out: &mut impl Write, text: impl Fn(&Field<T>) -> String) -> io::Result<()> {
        for (place, field) in self.columns.iter().enumerate() {
            let (text, width) = (text(field), width(field));
            let is_long = text.len() > width && text.chars().count() > width;
            match is_long {
                // An id that is cut would name another job.
                _ if self.is_parsable || (is_long && field.0.starts_with("JobID")) => {
                    out.write_all(printable(&text).as_bytes())?;
                }
                true => write!(out, "{}+", cut(&text, width.saturating_sub(1)))?,
                false => write_cell(out, &text, width, field.1 > 0)?,
            }
            out.write_all(self.separators[usize::from(place + 1 == self.columns.len())].as_bytes())?;
        }
        out.write_all(b"\n")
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
    let &(names, default, value) = field.ok_or_else(|| {
        let titles: Vec<_> = fields.iter().map(|field| title(field).replace(' ', "")).collect();
        invalid!("Invalid field requested: {name:?}", remedy = "{}", titles.join(", "))
    })?;
    let Some(width) = width else { return Ok((names, default, value)) };
    let sign = if width.starts_with('-') { -1 } else { 1 };
    Ok((names, sign * parse_width(width.trim_start_matches('-'))? as i16, value))
}
