//! Aligned columns. Every cell is made safe for the terminal here, so no caller can forget to.

use std::{
    fmt::{self, Display, Write},
    ops::Range,
};

use peerq_api::text::printable;
use unicode_width::UnicodeWidthStr;

use super::colour::{BOLD, of_state, painted};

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
        table.row_of(header);
        table
    }

    pub fn plain() -> Self {
        Self::default()
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.row_of(cells);
    }

    pub fn row_of(&mut self, cells: impl IntoIterator<Item = impl AsRef<str>>) {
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

    fn style(&self, row: usize, column: usize, cell: &str) -> Option<u8> {
        let (title, _) = if self.has_header { self.cell(0, column) } else { self.cell(row, 0) };
        if self.has_header && row == 0 {
            Some(BOLD)
        } else {
            title.eq_ignore_ascii_case("state").then(|| of_state(cell))?
        }
    }

    pub fn field(&mut self, name: &str, value: impl Display) {
        self.row([name.to_string(), value.to_string()]);
    }

    pub fn optional_field(&mut self, name: &str, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.field(name, value));
    }
}

/// A column that is empty in every row is left out.
impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.rows.iter().map(Range::len).max().unwrap_or(0);
        let cells = |column: usize| self.rows.iter().filter_map(move |row| self.cells[row.clone()].get(column));
        let used =
            (0..count).filter(|&column| cells(column).skip(self.has_header.into()).any(|it| !it.bytes.is_empty()));
        let columns: Vec<(usize, usize)> =
            used.map(|column| (column, cells(column).map(|it| it.width).max().unwrap_or(0))).collect();
        let mut line = String::new();
        for row in 0..self.rows.len() {
            line.clear();
            for &(column, width) in &columns {
                let (cell, filled) = self.cell(row, column);
                line.push_str(&painted(cell, self.style(row, column, cell)));
                line.extend(std::iter::repeat_n(' ', width + GAP - filled));
            }
            f.write_str(line.trim_end())?;
            f.write_char('\n')?;
        }
        Ok(())
    }
}

/// Cuts text that would stretch its column.
pub fn shortened(text: &str, most: usize) -> String {
    let text = printable(text);
    if text.len() <= most || text.chars().count() <= most {
        text.into()
    } else {
        text.chars().take(most - 1).chain(['…']).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_whatever_the_cells_hold() {
        let mut table = Table::new(&["NAME", "UNUSED", "STATE"]);
        table.row(["訓練".into(), String::new(), "up".into()]);
        table.row(["a\n\x07".into(), String::new(), "down".into()]);
        assert_eq!(table.to_string(), "NAME      STATE\n訓練      up\na\\n\\u{7}  down\n");
    }
}
