//! Draws a history as SVG: a lane for each machine, with its faults above its attempts.

use std::collections::BTreeMap;

use super::{Fault, FaultKind, History, Micros, Run, SECOND, Violation};

const PIXELS_PER_SECOND: f64 = 18.0;
const LEFT: f64 = 36.0;
const TOP: f64 = 76.0;
const LEAST_WIDTH: f64 = 900.0;
const FAULT_ROW: f64 = 16.0;
const RUN_ROW: f64 = 9.0;
const BAR: f64 = 6.0;
const PADDING: f64 = 6.0;
/// A generous width for one letter of the labels.
const LETTER: f64 = 6.2;

const DONE: &str = "#a9b4c0";
const CUT_SHORT: &str = "#e08a00";
const RETRIED: &str = "#1668c1";
const BROKEN: &str = "#d1242f";
const INK: &str = "#24292f";

pub fn draw(history: &History, violations: &[Violation], title: &str) -> String {
    let submits = history.submits.iter().map(|submit| submit.sent);
    let faults = history.faults.iter().flat_map(|fault| [fault.from, fault.until]);
    let times: Vec<Micros> = submits.chain(faults).chain(history.runs.iter().map(Run::last)).collect();
    let (start, end) = (times.iter().copied().min().unwrap_or(0), times.iter().copied().max().unwrap_or(0));
    let mut canvas = Canvas { start, parts: Vec::new(), heights: BTreeMap::new() };
    let width = (canvas.x(end) + 2.0 * LEFT).max(LEAST_WIDTH);

    let mut bottom = TOP;
    for machine in &history.machines {
        canvas.line((0.0, bottom), (width, bottom), "#d0d7de", "");
        bottom = canvas.lane(history, machine, bottom);
    }
    canvas.retries(&history.runs);
    for violation in violations {
        let (x, style) = (canvas.x(violation.at), r#"stroke-width="2""#);
        canvas.titled(&violation.to_string(), |canvas| canvas.line((x, TOP), (x, bottom), BROKEN, style));
    }
    for second in (0..=(end - start) / SECOND).step_by(5) {
        let x = canvas.x(start + second * SECOND);
        canvas.line((x, TOP - 4.0), (x, TOP), INK, "");
        canvas.text((x, TOP - 8.0), &format!("{second} s"), r#"text-anchor="middle""#);
    }
    canvas.text((12.0, 20.0), title, r#"font-size="14" font-weight="bold""#);
    canvas.legend();
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width:.0}\" height=\"{bottom:.0}\" \
         viewBox=\"0 0 {width:.0} {bottom:.0}\" font-family=\"sans-serif\" font-size=\"11\" fill=\"{INK}\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n{}\n</svg>\n",
        canvas.parts.join("\n")
    )
}

struct Canvas {
    start: Micros,
    parts: Vec<String>,
    /// Where each run was drawn, by its place in the history.
    heights: BTreeMap<usize, f64>,
}

/// Puts each item in the first row that has room. Items must come from left to right.
#[derive(Default)]
struct Rows(Vec<f64>);

impl Rows {
    fn place(&mut self, left: f64, right: f64) -> f64 {
        let row = self.0.iter().position(|&taken| taken < left).unwrap_or_else(|| {
            self.0.push(0.0);
            self.0.len() - 1
        });
        self.0[row] = right;
        row as f64
    }
}

impl Canvas {
    fn x(&self, time: Micros) -> f64 {
        LEFT + time.saturating_sub(self.start) as f64 / SECOND as f64 * PIXELS_PER_SECOND
    }

    /// Returns where the next lane begins.
    fn lane(&mut self, history: &History, machine: &str, top: f64) -> f64 {
        let mut faults = Vec::from_iter(history.faults.iter().filter(|it| it.machines.iter().any(|it| it == machine)));
        faults.sort_by_key(|fault| fault.from);
        let mut rows = Rows::default();
        for fault in &faults {
            let (left, right, label) = (self.x(fault.from), self.x(fault.until), fault.kind.name());
            let row = rows.place(left, right.max(left + 4.0 + LETTER * label.len() as f64));
            let y = top + PADDING + row * FAULT_ROW;
            self.titled(&format!("{label} {}", fault.detail), |canvas| {
                canvas.bar((left, y), (right - left, FAULT_ROW - 2.0), &fill(shade(fault.kind)));
                canvas.text((left + 3.0, y + 11.0), label, "");
            });
        }
        let runs_top = top + PADDING + rows.0.len() as f64 * FAULT_ROW + 2.0;
        let mut runs = Vec::from_iter(history.runs.iter().enumerate().filter(|(_, run)| run.machine == machine));
        runs.sort_by_key(|(_, run)| run.first());
        let mut rows = Rows::default();
        let mut place = |run: &Run| rows.place(self.x(run.first()), self.x(run.last()).max(self.x(run.first()) + 2.0));
        let placed: Vec<f64> = runs.iter().map(|(_, run)| runs_top + place(run) * RUN_ROW).collect();
        let bottom = runs_top + rows.0.len().max(2) as f64 * RUN_ROW + PADDING;
        for Fault { kind, from, until, .. } in faults {
            let style = format!(r#"{} opacity="0.3""#, fill(shade(*kind)));
            self.bar((self.x(*from), runs_top), (self.x(*until) - self.x(*from), bottom - runs_top), &style);
        }
        for ((index, run), y) in runs.into_iter().zip(placed) {
            self.heights.insert(index, y + BAR / 2.0);
            self.titled(&format!("{run}, GPUs {:?}", run.gpus), |canvas| canvas.run(run, y));
        }
        self.text((12.0, (top + bottom) / 2.0 + 5.0), machine, r#"font-size="14" font-weight="bold""#);
        bottom
    }

    fn run(&mut self, run: &Run, y: f64) {
        let colour = match (run.is_done, run.attempt) {
            (false, _) => CUT_SHORT,
            (true, 1) => DONE,
            (true, _) => RETRIED,
        };
        if run.spans.len() > 1 {
            self.bar((self.x(run.first()), y), (self.x(run.last()) - self.x(run.first()), BAR), &hollow(colour));
        }
        for &(first, last) in &run.spans {
            self.bar((self.x(first), y), (self.x(last) - self.x(first), BAR), &fill(colour));
        }
    }

    /// Joins each attempt's last beat to the first beat of the next.
    fn retries(&mut self, runs: &[Run]) {
        let mut order = Vec::from_iter(self.heights.iter().map(|(&index, &y)| (&runs[index], y)));
        order.sort_by_key(|(run, _)| (&run.label, run.task, run.attempt));
        for (&(earlier, from), &(later, to)) in order.iter().zip(order.iter().skip(1)) {
            if (&earlier.label, earlier.task) == (&later.label, later.task) {
                self.link((self.x(earlier.last()), from), (self.x(later.first()), to));
            }
        }
    }

    fn legend(&mut self) {
        let keys = [
            ("first attempt, ran to its end", Some(fill(DONE))),
            ("killed, or frozen for good", Some(fill(CUT_SHORT))),
            ("later attempt, ran to its end", Some(fill(RETRIED))),
            ("frozen, then thawed", Some(hollow(INK))),
            ("the same task", None),
        ];
        let mut x = 12.0;
        for (meaning, style) in keys {
            match style {
                Some(style) => self.bar((x, 35.0), (20.0, BAR), &style),
                None => self.link((x, 38.0), (x + 20.0, 38.0)),
            }
            self.text((x + 25.0, 42.0), meaning, "");
            x += 30.0 + LETTER * meaning.len() as f64;
        }
    }

    fn titled(&mut self, title: &str, draw: impl FnOnce(&mut Self)) {
        self.parts.push(format!("<g><title>{}</title>", escaped(title)));
        draw(self);
        self.parts.push("</g>".into());
    }

    fn bar(&mut self, (x, y): (f64, f64), (width, height): (f64, f64), style: &str) {
        let width = width.max(2.0);
        self.parts.push(format!(r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="{height}" {style}/>"#));
    }

    fn link(&mut self, from: (f64, f64), to: (f64, f64)) {
        self.line(from, to, RETRIED, r#"stroke-width="0.7" stroke-dasharray="2 2" opacity="0.7""#);
    }

    fn line(&mut self, (x1, y1): (f64, f64), (x2, y2): (f64, f64), colour: &str, style: &str) {
        self.parts.push(format!(r#"<path d="M{x1:.1} {y1}L{x2:.1} {y2}" stroke="{colour}" {style}/>"#));
    }

    fn text(&mut self, (x, y): (f64, f64), text: &str, style: &str) {
        self.parts.push(format!(r#"<text x="{x:.1}" y="{y}" {style}>{}</text>"#, escaped(text)));
    }
}

fn shade(kind: FaultKind) -> &'static str {
    match kind {
        _ if kind.is_partition() || kind == FaultKind::LimitedBandwidth => "#d5c4f5",
        _ if kind.kills_jobs() => "#f7b9b9",
        _ => "#bfe5d0",
    }
}

fn fill(colour: &str) -> String {
    format!(r#"fill="{colour}""#)
}

fn hollow(colour: &str) -> String {
    format!(r##"fill="#fff" stroke="{colour}" stroke-width="0.8""##)
}

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
