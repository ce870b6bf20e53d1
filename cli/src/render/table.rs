//! Aligned columns. Every cell is made safe for the terminal here, so no caller can forget to.

use std::fmt::{self, Display, Write};

use peerq_api::text::printable;
use unicode_width::UnicodeWidthStr;

use super::colour::{BOLD, of_state, painted};

const GAP: usize = 2;

pub struct Table {
    has_header: bool,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new(header: &[&str]) -> Self {
        Self { has_header: true, rows: vec![header.iter().map(|title| title.to_string()).collect()] }
    }

    pub fn plain() -> Self {
        Self { has_header: false, rows: Vec::new() }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let safe =
            |cell: String| if printable(&cell).len() == cell.len() { cell } else { printable(&cell).into_owned() };
        self.rows.push(cells.into_iter().map(safe).collect());
    }

    fn style(&self, row: usize, column: usize, cell: &str) -> Option<u8> {
        let title = if self.has_header { self.rows[0].get(column) } else { self.rows[row].first() };
        match title {
            _ if self.has_header && row == 0 => Some(BOLD),
            Some(title) if title.eq_ignore_ascii_case("state") => of_state(cell),
            _ => None,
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
        let count = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let cells = |column: usize| self.rows.iter().filter_map(move |row| row.get(column));
        let used = (0..count).filter(|&column| cells(column).skip(self.has_header.into()).any(|cell| !cell.is_empty()));
        let columns: Vec<(usize, usize)> =
            used.map(|column| (column, cells(column).map(|it| it.width()).max().unwrap_or(0))).collect();
        let mut line = String::new();
        for (place, row) in self.rows.iter().enumerate() {
            line.clear();
            for &(column, width) in &columns {
                let cell = row.get(column).map_or("", String::as_str);
                line.push_str(&painted(cell, self.style(place, column, cell)));
                line.extend(std::iter::repeat_n(' ', width + GAP - cell.width()));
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
    if text.chars().count() <= most { text.into() } else { text.chars().take(most - 1).chain(['…']).collect() }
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
