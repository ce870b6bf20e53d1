//! The `-o` and `-O` formats that `squeue`, `sinfo` and `sprio` share, and Slurm's ways of writing values.

use std::{
    cmp::Reverse,
    env,
    io::{self, Write},
    process::ExitCode,
    sync::{LazyLock, OnceLock},
    time::Duration,
};

use itertools::Itertools;
use jiff::{Timestamp, Zoned, fmt::strtime, tz::TimeZone};
use peerq_api::text::printable;
use peerq_model::Result;

use crate::compat::common::{Args, MAX_WIDTH, Stdout, clock_text, count_within, cut, invalid, padded, parse_width};

/// The width of an `-O` field that gives none.
const DEFAULT_WIDTH: usize = 20;
const MAX_ITERATE_S: u32 = 86_400;
const UNIT_LETTERS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

/// The options that say how a command writes sizes hold for all its fields.
static UNITS: OnceLock<Units> = OnceLock::new();
static TIME_FORMAT: LazyLock<Option<String>> = LazyLock::new(|| env::var("SLURM_TIME_FORMAT").ok());

#[derive(Clone, Copy)]
enum Units {
    /// An index into [`UNIT_LETTERS`].
    Fixed(usize),
    /// MiB for what a job has, and bytes for what it used.
    Unconverted,
}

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
        if text.eq_ignore_ascii_case("%all") {
            let letters = ('a'..='z').chain('A'..='Z').filter(|letter| fields.iter().any(|field| field.0 == *letter));
            return Self::of_letters(&letters.map(|letter| format!("%{letter}")).join("|"), fields);
        }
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

    /// `P,-t` or `Partition,-State`: the fields by which to sort, each with whether the largest comes first.
    pub fn of_sort_keys(keys: &[&str], fields: &'static [Field<T>]) -> Result<Vec<(&'static Field<T>, bool)>> {
        let field = |key: &&str| {
            let name = key.trim_start_matches(['+', '-', '#']);
            let format = match name.len() {
                ..=1 => Self::of_letters(&format!("%{name}"), fields)?,
                _ => Self::of_names(name, fields)?,
            };
            Ok(format.columns.first().map(|column| (column.field, key.starts_with('-'))))
        };
        keys.iter().map(field).flatten_ok().collect()
    }

    pub fn fields(&self) -> impl Iterator<Item = &'static Field<T>> {
        self.columns.iter().map(|column| column.field)
    }

    pub fn print(&self, out: &mut impl Write, rows: &[T], args: &Args) -> io::Result<()> {
        if !args.has("--noheader") && (args.has("--long") || args.has("--iterate")) {
            writeln!(out, "{}", Zoned::now().strftime("%a %b %d %H:%M:%S %Y"))?;
        }
        self.print_table(out, rows, args)
    }

    /// Without the date that may go before it.
    pub fn print_table(&self, out: &mut impl Write, rows: &[T], args: &Args) -> io::Result<()> {
        let has_heading = !args.has("--noheader");
        let widest = |Column { field, .. }: &Column<T>| {
            rows.iter().map(|row| field.3(row).len()).fold(field.2.len(), usize::max)
        };
        let widths: Vec<_> = self.columns.iter().map(|it| it.width.unwrap_or_else(|| widest(it))).collect();
        let mut lines = has_heading.then_some(None).into_iter().chain(rows.iter().map(Some));
        lines.try_for_each(|row| self.write_line(out, row, &widths))
    }

    /// The columns' widths, unless one depends on the rows.
    pub fn fixed_widths(&self) -> Option<Vec<usize>> {
        self.columns.iter().map(|column| column.width).collect()
    }

    /// Without a row, it writes the titles.
    pub fn write_line(&self, out: &mut impl Write, row: Option<&T>, widths: &[usize]) -> io::Result<()> {
        out.write_all(self.prefix.as_bytes())?;
        for (Column { field, is_right, suffix, .. }, &width) in self.columns.iter().zip(widths) {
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
        out.write_all(b"\n")
    }
}

/// `number` gives the value of a field, by its letter, whose text would not sort rightly.
pub fn sort<T>(rows: &mut [T], keys: &[(&'static Field<T>, bool)], number: fn(char, &T) -> Option<u64>) {
    for &(&(letter, _, _, text), is_falling) in keys.iter().rev() {
        let value = |row: &T| match number(letter, row) {
            Some(number) => (i128::from(number), Default::default()),
            None => {
                let text = text(row);
                text.trim_end_matches('+')
                    .parse()
                    .map_or_else(|_| (0, host_order(&text)), |it| (it, Default::default()))
            }
        };
        if is_falling { rows.sort_by_cached_key(|row| Reverse(value(row))) } else { rows.sort_by_cached_key(value) }
    }
}

/// Puts `n2` before `n10`.
pub fn host_order(name: &str) -> (String, usize, String) {
    (name.trim_end_matches(|letter: char| letter.is_ascii_digit()).into(), name.len(), name.into())
}

/// Prints once, or with `--iterate` until it is interrupted.
pub fn iterate(
    args: &Args,
    out: &mut Stdout,
    print: impl Fn(&mut Stdout) -> anyhow::Result<()>,
) -> anyhow::Result<ExitCode> {
    let pause = args.value("--iterate").map(|text| count_within(text, 1, MAX_ITERATE_S)).transpose();
    let pause = pause.map_err(|error| error.within("--iterate takes seconds"))?;
    loop {
        print(out)?;
        let Some(seconds) = pause else { return Ok(ExitCode::SUCCESS) };
        writeln!(out).and_then(|()| out.flush())?;
        std::thread::sleep(Duration::from_secs(seconds.into()));
    }
}

pub fn write_cell(out: &mut impl Write, text: &str, width: usize, is_right: bool) -> io::Result<()> {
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

/// `00:01.250`, or past an hour as [`long_time`].
pub fn cpu_time(ms: u64) -> String {
    match ms {
        1..3_600_000 => format!("{:02}:{:02}.{:03}", ms / 60_000, ms / 1000 % 60, ms % 1000),
        _ => long_time(ms / 1000),
    }
}

/// As `SLURM_TIME_FORMAT` says.
pub fn date(ms: Option<u64>, unknown: &str) -> String {
    const STANDARD: &str = "%Y-%m-%dT%H:%M:%S";
    let Some(ms) = ms else { return unknown.into() };
    let time = Timestamp::from_millisecond(ms.try_into().unwrap_or(0)).unwrap_or_default().to_zoned(TimeZone::system());
    let format = match TIME_FORMAT.as_deref() {
        Some("relative") => match (time.date() - Zoned::now().date()).get_days() {
            -1 => "Ystday %H:%M",
            0 => "%H:%M:%S",
            1 => "Tomorr %H:%M",
            2..=6 => "%a %H:%M",
            -365..=365 => "%-d %b %H:%M",
            _ => "%-d %b %Y",
        },
        Some(own) if own.contains('%') => own,
        _ => STANDARD,
    };
    strtime::format(format, &time).unwrap_or_else(|_| time.strftime(STANDARD).to_string())
}

/// Applies `--units` and `--noconvert`.
pub fn set_units(args: &Args) -> Result<()> {
    let place = |text: &str| UNIT_LETTERS.iter().position(|letter| text.to_uppercase().starts_with(*letter));
    let units = match args.value("--units") {
        Some(text) => {
            Units::Fixed(place(text).ok_or(invalid!("Invalid unit type: {text}", remedy = "K, M, G, T or P"))?)
        }
        None if args.has("--noconvert") => Units::Unconverted,
        None => return Ok(()),
    };
    UNITS.get_or_init(|| units);
    Ok(())
}

/// Of what a job asks for or has. By default it is in the largest unit that holds it in wholes or halves.
pub fn size(mib: u64) -> String {
    let exact = || (2..=3).rfind(|unit| mib >> (10 * (unit - 1)) > 0 && mib.is_multiple_of(1 << (10 * (unit - 1) - 1)));
    let unit = match UNITS.get() {
        Some(Units::Fixed(unit)) => *unit,
        Some(Units::Unconverted) => 1,
        None => exact().unwrap_or(1),
    };
    in_unit(mib as f64 * 1048576.0, unit)
}

/// Of memory that was used. Scripts expect `K`, as Slurm's readings are hardly ever whole MiB.
pub fn used_memory(bytes: u64) -> String {
    used_size(bytes, in_unit((bytes & !1023) as f64, 0))
}

/// Of what was read or written.
pub fn used_disk(bytes: u64) -> String {
    used_size(bytes, if bytes == 0 { "0".into() } else { format!("{:.2}M", bytes as f64 / 1048576.0) })
}

fn used_size(bytes: u64, default: String) -> String {
    match UNITS.get() {
        Some(Units::Fixed(unit)) => in_unit(bytes as f64, *unit),
        Some(Units::Unconverted) => bytes.to_string(),
        None => default,
    }
}

fn in_unit(bytes: f64, unit: usize) -> String {
    let (amount, letter) = (bytes / 1024f64.powi(unit as i32 + 1), UNIT_LETTERS[unit]);
    let decimals = if amount.fract() == 0.0 { 0 } else { 2 };
    if bytes == 0.0 { "0".into() } else { format!("{amount:.decimals$}{letter}") }
}

pub fn or_null(text: Option<impl ToString>) -> String {
    text.map(|text| text.to_string()).filter(|text| !text.is_empty()).unwrap_or("(null)".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_processor_times_are_written_as_slurm_writes_them() {
        let sizes = [0, 512, 1500, 1536, 2048, 3 << 19, 1 << 20].map(size);
        assert_eq!(sizes, ["0", "512M", "1500M", "1.50G", "2G", "1.50T", "1T"]);
        assert_eq!([used_memory(58 << 20), used_disk(25_480)], ["59392K", "0.02M"]);
        assert_eq!([0, 61_221, 3_600_500].map(cpu_time), ["00:00:00", "01:01.221", "01:00:00"]);
    }
}
