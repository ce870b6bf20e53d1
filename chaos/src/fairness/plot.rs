//! Mean wait by job size, as an SVG with a panel for each workload.

use std::path::Path;

use anyhow::Result;
use plotters::{
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

use super::Comparison;
use crate::bench::plot::{HIGHLIGHT, PLAIN};

const PANEL_WIDTH: u32 = 440;
/// Each size has one unit of the x axis, and two bars.
const BAR_WIDTH: f64 = 0.4;

pub fn save(path: &Path, panels: &[(&str, Comparison)]) -> Result<()> {
    let waits = panels.iter().flat_map(|(_, it)| it.peerq.waits_by_size().chain(it.ideal.waits_by_size()));
    let longest = waits.map(|(_, minutes)| minutes).fold(1.0, f64::max);
    let canvas = SVGBackend::new(path, (PANEL_WIDTH * panels.len() as u32, 320)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let label = TextStyle::from(("sans-serif", 14)).pos(Pos::new(HPos::Center, VPos::Bottom));
    for (area, (title, Comparison { peerq, ideal, .. })) in canvas.split_evenly((1, panels.len())).iter().zip(panels) {
        let sizes: Vec<String> = peerq.waits_by_size().map(|(gpus, _)| gpus.to_string()).collect();
        let mut chart = ChartBuilder::on(area)
            .caption(title, ("sans-serif", 17, FontStyle::Bold))
            .margin(10)
            .x_label_area_size(45)
            .y_label_area_size(65)
            .build_cartesian_2d(-0.5..sizes.len() as f64 - 0.5, 0.0..longest * 1.1)?;
        let size_at = |x: &f64| sizes.get(*x as usize).filter(|_| x.fract() == 0.0).cloned().unwrap_or_default();
        let mut axes = chart.configure_mesh();
        axes.disable_mesh().label_style(("sans-serif", 14)).x_label_formatter(&size_at);
        axes.x_desc("GPUs of the job").y_desc("Mean wait in minutes").draw()?;
        let series = [("Peerq", peerq, HIGHLIGHT, -BAR_WIDTH), ("ideal central scheduler", ideal, PLAIN, 0.0)];
        for (name, score, colour, shift) in series {
            let bars = || score.waits_by_size().enumerate().map(|(x, (_, minutes))| (x as f64 + shift, minutes));
            chart
                .draw_series(bars().map(|(x, y)| Rectangle::new([(x, 0.0), (x + BAR_WIDTH, y)], colour.filled())))?
                .label(name)
                .legend(move |(x, y)| Rectangle::new([(x, y - 6), (x + 12, y + 6)], colour.filled()));
            let figure = |minutes: f64| format!("{minutes:.*}", usize::from(minutes < 10.0));
            chart.draw_series(bars().map(|(x, y)| Text::new(figure(y), (x + BAR_WIDTH / 2.0, y), label.clone())))?;
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .draw()?;
    }
    Ok(canvas.present()?)
}
