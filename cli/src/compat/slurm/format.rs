//! The `-o` and `-O` formats that `squeue` and `sinfo` share, and Slurm's ways of writing values.

use std::io::{self, Write};

use jiff::Zoned;
use peerq_api::text::printable;
use peerq_model::Result;

use crate::compat::common::{Args, MAX_WIDTH, clock_text, cut, invalid, local_time, padded, parse_width};

/// The width of an `-O` field that gives none.
const DEFAULT_WIDTH: usize = 20;

/// Its letter for `-o` (a space if it has none), its names for `-O`, its title, and its value.
pub type Field<T> = (char, &'static str, &'static str, fn(&T) -> String);

pub struct Format<T: 'static> {
    prefix: String,
    pub columns: Vec<Column<T>>,
}

pub struct Column<T: 'static> {
    pub field: &'static Field<T>,
    /// Zero is as wide as the value. `None` is as wide as the widest.
    pub width: Option<usize>,
    is_right: bool,
    suffix: String,
}

impl<T> Format<T> {
    /// The one that `-o` or `-O` gives, if any.
    pub fn given(args: &Args, fields: &'static [Field<T>]) -> Option<Result<Self>> {
        let letters = args.value("--format").map(|letters| Self::of_letters(letters, fields));
        letters.or_else(|| args.value("--Format").map(|names| Self::of_names(names, fields)))
    }

    /// `%.18i %9P|%j`
    pub fn of_letters(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().into();
        let column = |part: &str| {
            let (is_right, width, rest) = split_width(part)?;
            let (width, rest) = rest.strip_prefix('#').map_or((Some(width.unwrap_or(0)), rest), |rest| (None, rest));
            let field = fields.iter().find(|field| field.0 != ' ' && rest.starts_with(field.0)).ok_or_else(|| {
                let letters: Vec<_> = fields.iter().filter(|it| it.0 != ' ').map(|it| format!("%{}", it.0)).collect();
                invalid!("Invalid format specification: %{part}", remedy = "{}", letters.join(" "))
            })?;
            Ok(Column { field, width, is_right, suffix: rest[1..].into() })
        };
        Ok(Self { prefix, columns: parts.map(column).collect::<Result<_>>()? })
    }

    /// `JobID:.10,Name:|,State`
    pub fn of_names(text: &str, fields: &'static [Field<T>]) -> Result<Self> {
        let column = |item: &str| {
            let (name, rest) = item.split_once(':').map_or((item, None), |(name, rest)| (name, Some(rest)));
            let is_named = |field: &&Field<T>| field.1.split(' ').any(|it| it.eq_ignore_ascii_case(name.trim()));
            let field = fields.iter().find(is_named).ok_or_else(|| {
                let names: Vec<_> = fields.iter().filter_map(|field| field.1.split(' ').next()).collect();
                invalid!("Invalid format specification: {name}", remedy = "{}", names.join(", "))
            })?;
            let (is_right, width, suffix) = rest.map_or(Ok((false, Some(DEFAULT_WIDTH), "")), split_width)?;
            Ok(Column { field, width: Some(width.unwrap_or(0)), is_right, suffix: suffix.into() })
        };
        let columns = text.split(',').filter(|item| !item.is_empty()).map(column).collect::<Result<_>>()?;
        Ok(Self { prefix: String::new(), columns })
    }

    pub fn print(&self, out: &mut impl Write, rows: &[T], args: &Args) -> io::Result<()> {
        let has_heading = !args.has("--noheader");
        if has_heading && args.has("--long") {
            writeln!(out, "{}", Zoned::now().strftime("%a %b %d %H:%M:%S %Y"))?;
        }
        let widest = |Column { field, .. }: &Column<T>| {
            rows.iter().map(|row| field.3(row).len()).fold(field.2.len(), usize::max)
        };
        let widths: Vec<_> = self.columns.iter().map(|it| it.width.unwrap_or_else(|| widest(it))).collect();
        for row in has_heading.then_some(None).into_iter().chain(rows.iter().map(Some)) {
            out.write_all(self.prefix.as_bytes())?;
            for (Column { field, is_right, suffix, .. }, &width) in self.columns.iter().zip(&widths) {
                let text = row.map_or_else(|| field.2.into(), field.3);
                // Slurm lets a span of time overflow a column that is aligned to the right.
                let is_whole = || field.1.starts_with("Time") && text.contains(':') && *is_right;
                match width {
                    0 => out.write_all(printable(&text).as_bytes())?,
                    _ if text.len() > width && is_whole() => out.write_all(text.as_bytes())?,
                    _ => write_cell(out, &text, width, *is_right)?,
                }
                out.write_all(suffix.as_bytes())?;
            }
            writeln!(out)?;
        }
        Ok(())
    }
}

fn write_cell(out: &mut impl Write, text: &str, width: usize, is_right: bool) -> io::Result<()> {
    // In nearly every cell each byte is one column, and nothing need be copied.
    if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return out.write_all(padded(&cut(text, width), width, is_right).as_bytes());
    }
    let text = &text.as_bytes()[..text.len().min(width)];
    let gap = &[b' '; MAX_WIDTH][..(width - text.len()).min(MAX_WIDTH)];
    (if is_right { [gap, text] } else { [text, gap] }).into_iter().try_for_each(|part| out.write_all(part))
}

fn split_width(text: &str) -> Result<(bool, Option<usize>, &str)> {
    let rest = text.trim_start_matches(['.', '-']);
    let (digits, rest) = rest.split_at(rest.find(|it: char| !it.is_ascii_digit()).unwrap_or(rest.len()));
    let width = Some(digits).filter(|digits| !digits.is_empty()).map(parse_width).transpose()?;
    Ok((text.starts_with('.'), width, rest))
}

/// `0:07`, `4:00:00` or `1-00:00:00`.
pub fn short_time(seconds: u64) -> String {
    match seconds {
        ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => long_time(seconds),
    }
}

/// `00:00:07` or `1-00:00:00`.
pub fn long_time(seconds: u64) -> String {
    let days = if seconds >= 86_400 { format!("{}-", seconds / 86_400) } else { String::new() };
    days + &clock_text(seconds % 86_400)
}

pub fn date(ms: Option<u64>, unknown: &str) -> String {
    ms.map_or(unknown.into(), |ms| local_time(ms, "%Y-%m-%dT%H:%M:%S"))
}

/// In the largest unit that holds it in wholes or halves.
pub fn size(mib: u64) -> String {
    let units = [(1 << 20, 'T'), (1 << 10, 'G')];
    match units.into_iter().find(|(scale, _)| mib >= *scale && mib.is_multiple_of(scale / 2)) {
        Some((scale, unit)) => format!("{}{}{unit}", mib / scale, if mib.is_multiple_of(scale) { "" } else { ".50" }),
        None if mib == 0 => "0".into(),
        None => format!("{mib}M"),
    }
}

pub fn or_null(text: Option<impl ToString>) -> String {
    text.map(|text| text.to_string()).filter(|text| !text.is_empty()).unwrap_or("(null)".into())
}
