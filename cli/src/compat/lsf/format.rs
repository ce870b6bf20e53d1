//! `-o` and `-json`, with which LSF's commands print chosen fields.

use std::io::Write;

use anyhow::Result;
use itertools::Itertools;
use serde_json::{Map, Value, json};

use crate::compat::common::{Args, Stdout, cut, invalid, padded, parse_width, reject};

pub struct Format<'a> {
    columns: Vec<Column>,
    delimiter: &'a str,
    is_json: bool,
}

struct Column {
    /// Its place among the command's fields.
    field: usize,
    title: String,
    width: Option<usize>,
    is_right: bool,
}

impl<'a> Format<'a> {
    /// Reads `jobid stat:8 job_name:-20 delimiter=','`. Each of `fields` has its name, and then its other names.
    pub fn of(args: &'a Args, fields: &[&str]) -> Result<Option<Self>> {
        let (text, is_json) = match (args.value("-o"), args.has("-json")) {
            (None, false) => return Ok(None),
            (None, true) => reject!("-json needs a list of fields", remedy = "-o {}", first_name(fields[0])),
            (Some(text), is_json) => (text, is_json),
        };
        let (names, delimiter) = text.split_once("delimiter=").unwrap_or((text, "' '"));
        let column = |word: &str| {
            let (name, width) = word.split_once(':').unwrap_or((word, ""));
            let field = fields.iter().position(|names| names.split(' ').any(|it| it.eq_ignore_ascii_case(name)));
            let field = field.ok_or_else(|| {
                let names = fields.iter().map(|names| first_name(names)).join(", ");
                invalid!("<{name}> in the format string is not a valid field name", remedy = "{names}")
            })?;
            let digits = Some(width.trim_start_matches('-')).filter(|digits| !digits.is_empty());
            let (title, is_right) = (title(fields[field]), width.starts_with('-'));
            Ok(Column { field, title, width: digits.map(parse_width).transpose()?, is_right })
        };
        let columns = names.split_whitespace().map(column).collect::<Result<_>>()?;
        Ok(Some(Self { columns, delimiter: delimiter.trim().trim_matches(['\'', '"']), is_json }))
    }

    /// `names` are the command, and what JSON calls the count of its rows. `value` gives a row's field by its place.
    pub fn print<R>(
        &self,
        out: &mut Stdout,
        [command, counted]: [&str; 2],
        has_heading: bool,
        rows: impl Iterator<Item = R>,
        value: impl Fn(&R, usize) -> Option<String>,
    ) -> Result<()> {
        if self.is_json {
            let record = |row: R| -> Map<_, _> {
                let entry = |it: &Column| (it.title.clone(), Value::from(value(&row, it.field).unwrap_or_default()));
                self.columns.iter().map(entry).collect()
            };
            let records: Vec<_> = rows.map(record).collect();
            return Ok(writeln!(
                out,
                "{:#}",
                json!({ "COMMAND": command, counted: records.len(), "RECORDS": records })
            )?);
        }
        let line = |text: &dyn Fn(&Column) -> String| {
            let cell = |it: &Column| {
                padded(&cut(&text(it), it.width.unwrap_or(usize::MAX)), it.width.unwrap_or(0), it.is_right)
            };
            self.columns.iter().map(cell).join(self.delimiter)
        };
        if has_heading {
            writeln!(out, "{}", line(&|column| column.title.clone()))?;
        }
        for row in rows {
            writeln!(out, "{}", line(&|column| value(&row, column.field).unwrap_or("-".into())))?;
        }
        Ok(())
    }
}

fn first_name(names: &str) -> &str {
    names.split(' ').next().unwrap_or_default()
}

pub fn title(names: &str) -> String {
    first_name(names).to_uppercase()
}
