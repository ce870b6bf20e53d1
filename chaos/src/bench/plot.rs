//! Horizontal bars as an SVG, with a panel for each measure.

use std::path::Path;

use anyhow::{Context, Result};
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::samples::rounded;

const PANEL_WIDTH: usize = 440;
const LABEL_WIDTH: i32 = 160;
const ROW_HEIGHT: usize = 22;
const COLUMNS: usize = 2;
/// The longest bar leaves room for its figure.
const HEADROOM: f64 = 1.25;

pub const HIGHLIGHT: RGBColor = RGBColor(0x1f, 0x6f, 0xeb);
pub const PLAIN: RGBColor = RGBColor(0x9a, 0xa4, 0xaf);

pub struct Panel {
    pub title: String,
    /// Each with whether it stands out.
    pub bars: Vec<(String, f64, bool)>,
}

pub fn save(path: &Path, panels: &[Panel]) -> Result<()> {
    let rows = panels.iter().map(|panel| panel.bars.len()).max().unwrap_or(0);
    let grid = (panels.len().div_ceil(COLUMNS).max(1), COLUMNS);
    let size = ((PANEL_WIDTH * COLUMNS) as u32, ((rows + 2) * ROW_HEIGHT * grid.0) as u32);
    let canvas = SVGBackend::new(path, size).into_drawing_area();
    canvas.fill(&WHITE)?;
    let label = TextStyle::from(("sans-serif", 15)).pos(Pos::new(HPos::Left, VPos::Center));
    for (area, Panel { title, bars }) in canvas.split_evenly(grid).iter().zip(panels) {
        let largest = bars.iter().map(|(_, value, _)| *value).fold(f64::MIN_POSITIVE, f64::max);
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 17, FontStyle::Bold))
            .margin(10)
            .y_label_area_size(LABEL_WIDTH)
            .build_cartesian_2d(0.0..largest * HEADROOM, rows as f64..0.0)?;
        for (row, (name, value, stands_out)) in bars.iter().enumerate() {
            let (middle, colour) = (row as f64 + 0.5, if *stands_out { HIGHLIGHT } else { PLAIN });
            chart.draw_series([Rectangle::new([(0.0, middle - 0.35), (*value, middle + 0.35)], colour.filled())])?;
            let texts = [(0.0, -LABEL_WIDTH, name.clone()), (*value, 6, rounded(*value))];
            chart
                .draw_series(texts.map(|(x, shift, text)| {
                    EmptyElement::at((x, middle)) + Text::new(text, (shift, 0), label.clone())
                }))?;
        }
    }
    canvas.present().with_context(|| format!("cannot write {}", path.display()))
}
