//! Horizontal bars as an SVG, with a panel for each measure.

use std::{fs, path::Path};

use anyhow::{Context, Result};

use super::samples::rounded;

const PANEL_WIDTH: usize = 440;
const LABEL_WIDTH: usize = 150;
const LONGEST_BAR: f64 = 220.0;
const ROW_HEIGHT: usize = 22;
const COLUMNS: usize = 2;

pub struct Panel {
    pub title: String,
    /// Each with whether it stands out.
    pub bars: Vec<(String, f64, bool)>,
}

pub fn save(path: &Path, panels: &[Panel]) -> Result<()> {
    let panel_height = (panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0) + 2) * ROW_HEIGHT;
    let (width, height) = (PANEL_WIDTH * COLUMNS, panel_height * panels.len().div_ceil(COLUMNS));
    let mut svg = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">"#),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for (place, Panel { title, bars }) in panels.iter().enumerate() {
        let (left, top) = (16 + place % COLUMNS * PANEL_WIDTH, ROW_HEIGHT + place / COLUMNS * panel_height);
        svg.push(format!(r#"<text x="{left}" y="{top}" font-size="14" font-weight="bold">{title}</text>"#));
        let largest = bars.iter().map(|(_, value, _)| *value).fold(f64::MIN_POSITIVE, f64::max);
        for (y, (name, value, stands_out)) in (top + ROW_HEIGHT..).step_by(ROW_HEIGHT).zip(bars) {
            let (x, length) = (left + LABEL_WIDTH, (LONGEST_BAR * value / largest).ceil() as usize);
            let colour = if *stands_out { "#1f6feb" } else { "#9aa4af" };
            svg.push(format!(r#"<text x="{left}" y="{y}" font-size="12">{name}</text>"#));
            svg.push(format!(r#"<rect x="{x}" y="{}" width="{length}" height="16" fill="{colour}"/>"#, y - 12));
            svg.push(format!(r#"<text x="{}" y="{y}" font-size="12">{}</text>"#, x + length + 6, rounded(*value)));
        }
    }
    fs::write(path, svg.join("\n") + "\n</svg>\n").with_context(|| format!("cannot write {}", path.display()))
}
