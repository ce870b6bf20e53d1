//! Aligned columns. Every cell is made safe for the terminal here, so no caller can forget to.

use std::{
    fmt::{self, Display, Write},
    ops::Range,
};

use anstyle::Style;
use peerq_api::text::printable;
use unicode_width::UnicodeWidthStr;

use super::colour::{self, BOLD, PLAIN, of_state};

/// What stands for a value that is missing.
pub const NONE: &str = "-";
const GAP: usize = 2;

/// The cells share one string, as a list may have a million of them.
#[derive(Default)]
pub struct Table {
    has_header: bool,
    text: String,
    cells: Vec<Cell>,
    /// Each is a range of `cells`.
    rows: Vec<Range<usize>>,
}

#[derive(Clone, Default)]
struct Cell {
    bytes: Range<usize>,
    width: usize,
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        let mut table = Self { has_header: true, ..Self::default() };
        table.row(header);
        table
    }

    pub fn plain() -> Self {
        Self::default()
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
        let first = self.cells.len();
        for cell in cells {
            let (start, safe) = (self.text.len(), printable(cell.as_ref()));
            self.text.push_str(&safe);
            let width = if safe.is_ascii() { safe.len() } else { safe.width() };
            self.cells.push(Cell { bytes: start..self.text.len(), width });
        }
        self.rows.push(first..self.cells.len());
    }

    /// With its width.
    fn cell(&self, row: usize, column: usize) -> (&str, usize) {
        let cell = self.cells[self.rows[row].clone()].get(column).cloned().unwrap_or_default();
        (&self.text[cell.bytes], cell.width)
    }

    fn style(&self, row: usize, column: usize, cell: &str) -> Style {
        let (title, _) = if self.has_header { self.cell(0, column) } else { self.cell(row, 0) };
        match self.has_header && row == 0 {
            true => BOLD,
            false if title.eq_ignore_ascii_case("state") => of_state(cell),
            false => PLAIN,
        }
    }

    /// Each row's cells, with their styles and the spaces that follow. A column that is empty in every row is left out.
    pub fn for_each_row(&self, mut print: impl FnMut(&[(&str, Style, usize)]) -> fmt::Result) -> fmt::Result {
        let count = self.rows.iter().map(Range::len).max().unwrap_or(0);
        let cells = |column: usize| self.rows.iter().filter_map(move |row| self.cells[row.clone()].get(column));
        let used =
            (0..count).filter(|&column| cells(column).skip(self.has_header.into()).any(|it| !it.bytes.is_empty()));
        let columns: Vec<(usize, usize)> =
            used.map(|column| (column, cells(column).map(|it| it.width).max().unwrap_or(0))).collect();
        let mut line = Vec::new();
        (0..self.rows.len()).try_for_each(|row| {
            line.clear();
            for &(column, width) in &columns {
                let (cell, filled) = self.cell(row, column);
                let style = if colour::is_on() { self.style(row, column, cell) } else { PLAIN };
                line.push((cell, style, width + GAP - filled));
            }
            print(&line)
        })
    }

    pub fn field(&mut self, name: &str, value: impl Display) {
        self.row([name, &value.to_string()]);
    }

    pub fn optional_field(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.field(name, value));
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = String::new();
        self.for_each_row(|cells| {
            line.clear();
            for &(cell, style, padding) in cells {
                if style.is_plain() { line.write_str(cell) } else { write!(line, "{style}{cell}{style:#}") }?;
                line.extend(std::iter::repeat_n(' ', padding));
            }
            writeln!(f, "{}", line.trim_end())
        })
    }
}

/// Cuts text that would stretch its column.
pub fn shortened(text: &str, max_chars: usize) -> String {
    let text = printable(text);
    if text.len() <= max_chars || text.chars().count() <= max_chars {
        text.into()
    } else {
        text.chars().take(max_chars - 1).chain(['…']).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let mut table = Table::new(&["NAME", "UNUSED", "STATE"]);
        table.row(["訓練", "", "up"]);
        table.row(["a\n\x07", "", "down"]);
        assert_eq!(table.to_string(), "NAME      STATE\n訓練      up\na\\n\\u{7}  down\n");
    }
}
