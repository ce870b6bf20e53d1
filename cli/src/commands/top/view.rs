//! Draws the totals, a grid of nodes and GPUs, the queue, and one job's output.

use std::fmt::Display;

use itertools::Itertools;
use peerq_api::{GpuState, GpuView, NodeState, NodeView, text::printable};
use peerq_model::{JobState, text::counted};
use peerq_sizing::IDLE_PERCENT;
use ratatui::prelude::{Buffer, Color, Constraint, Layout, Line, Modifier, Rect, Span, Style, Text, Widget};
use unicode_width::UnicodeWidthStr;

use super::state::State;
use crate::output::{
    colour::{self, BOLD, DIM, RED, YELLOW, of_state},
    render,
};

const KEYS: &str = "↑↓ choose   Enter output   m only mine   q quit";
const LEGEND: &str = "GPUs: % in use, · free, ## held, ! out of service";
const GAUGE_WIDTH: usize = 6;
const GPU_WIDTH: usize = 4;
const GAP: usize = 4;

/// For a pipe.
pub fn plain_text(state: &State) -> String {
    let grid: String = grid(state, 0).iter().map(|line| format!("{}\n", line.to_string().trim_end())).collect();
    let queue = if state.jobs.is_empty() { String::new() } else { render::jobs(&state.jobs).to_string() };
    format!("{}\n\n{grid}\n{queue}", totals(state))
}

impl Widget for &State {
    fn render(self, area: Rect, buffer: &mut Buffer) {
        let note = match &self.error {
            Some(error) => styled(printable(&error.cause), RED),
            None => styled(if self.gpus.is_empty() { "" } else { LEGEND }, DIM),
        };
        let (mut head, mut grid) = (Text::from_iter([totals(self), note]), grid(self, area.width.into()));
        let room = usize::from(area.height / if self.output.is_some() { 3 } else { 2 }).max(2);
        if grid.len() > room {
            grid.truncate(room - 1);
            grid.push(styled("… `peerq nodes` lists them all", DIM).into());
        }
        head.extend(grid.into_iter().chain([Line::default()]));
        let [main, keys] = Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(area);
        let [top, rest] = Layout::vertical([Constraint::Length(head.height() as u16), Constraint::Fill(1)]).areas(main);
        let rows = usize::from(rest.height);
        let mut body = queue(self, if self.output.is_some() { rows - rows * 3 / 5 } else { rows });
        if let Some(tail) = &self.output {
            body.extend([Span::default(), styled(format!("Output of job {}", tail.job), BOLD)]);
            body.extend(tail.last_lines(rows.saturating_sub(body.height())));
        }
        head.render(top, buffer);
        body.render(rest, buffer);
        styled(KEYS, DIM).render(keys, buffer);
    }
}

fn totals(state: &State) -> Span<'static> {
    let sum = |amount: fn(&NodeView) -> u32| state.nodes.iter().map(|node| u64::from(amount(node))).sum::<u64>();
    let waiting = state.jobs.iter().filter(|job| job.state == JobState::Pending).count();
    let parts = [
        Some(format!("{}/{} nodes up", sum(|node| (node.state == NodeState::Up).into()), state.nodes.len())),
        (sum(|node| node.gpus) > 0).then(|| format!("{}/{} GPUs free", sum(|it| it.free_gpus), sum(|it| it.gpus))),
        Some(format!("{}/{} cores free", sum(|node| node.free_cpus), sum(|node| node.cpus))),
        Some(format!("{} running, {waiting} waiting", counted(state.jobs.len() - waiting, "job"))),
        state.only_own.then(|| "(only yours)".into()),
    ];
    styled(parts.into_iter().flatten().join("   "), BOLD)
}

/// A cell for each node, in as many columns as fit.
fn grid(state: &State, columns: usize) -> Vec<Line<'static>> {
    let gpus = state.gpus.iter().into_group_map_by(|gpu| gpu.node.as_str());
    let max_gpus = gpus.values().map(Vec::len).max().unwrap_or(0);
    let names = state.nodes.iter().map(|node| printable(&node.name).width()).fold("NODE".len(), usize::max);
    let cell = |node: &NodeView| {
        let (name, own) = (printable(&node.name), gpus.get(&*node.name).map_or(&[][..], |all| all));
        let load = match node.state.to_string() {
            word if node.state != NodeState::Up => styled(format!("{word:0$}", 2 * GAUGE_WIDTH + 1), of_state(&word)),
            _ => {
                (gauge(node.used_cpus.into(), node.cpus.into()) + " " + &gauge(node.used_mem_mib, node.mem_mib)).into()
            }
        };
        let label = format!("{name}{} ", " ".repeat(names - name.width()));
        let padding = " ".repeat((max_gpus - own.len()) * GPU_WIDTH + GAP);
        [label.into(), load].into_iter().chain(own.iter().map(|gpu| gpu_mark(gpu))).chain([padding.into()])
    };
    let width = names + 2 * (GAUGE_WIDTH + 1) + max_gpus * GPU_WIDTH + GAP;
    let across = ((columns + GAP) / width).clamp(1, state.nodes.len().div_ceil(4).max(1));
    let down = state.nodes.len().div_ceil(across).max(1);
    let title = format!("{:names$} CORES  MEMORY{}", "NODE", if max_gpus > 0 { " GPU" } else { "" });
    let titles = styled(format!("{title:width$}").repeat(state.nodes.len().div_ceil(down)), BOLD);
    let row = |first| state.nodes.iter().skip(first).step_by(down).flat_map(cell).collect();
    [titles.into()].into_iter().chain((0..down).map(row)).collect()
}

/// It is empty only at none, and full only at all. Full blocks would run into those of the rows above and below.
fn gauge(part: u64, whole: u64) -> String {
    let filled = (u128::from(part.min(whole)) * GAUGE_WIDTH as u128 / u128::from(whole.max(1))) as usize;
    format!("{:·<GAUGE_WIDTH$}", "■".repeat(filled.max((part > 0).into())))
}

fn gpu_mark(gpu: &GpuView) -> Span<'static> {
    let style = of_state(&gpu.state.to_string());
    let (text, style) = match (gpu.state, gpu.use_percent) {
        (GpuState::Busy | GpuState::Shared, Some(used)) => {
            (used.to_string(), if used < IDLE_PERCENT { YELLOW } else { style })
        }
        (GpuState::Busy | GpuState::Shared, None) => ("##".into(), style),
        (GpuState::Free | GpuState::Blocked, _) => ("·".into(), style),
        _ => ("!".into(), style),
    };
    styled(format!("{text:>GPU_WIDTH$}"), style)
}

/// The page of the queue that has the selected job.
fn queue(state: &State, rows: usize) -> Text<'static> {
    let (cursor, per_page, mut text) = (state.cursor(), rows.saturating_sub(1).max(1), Text::default());
    let Some(page) = state.jobs.chunks(per_page).nth(cursor / per_page) else {
        return "No job is queued or running.".into();
    };
    _ = render::jobs(page).for_each_row(|cells| {
        let pointer = Span::raw(if text.height() == 1 + cursor % per_page { "▶ " } else { "  " });
        let cells = cells.iter().flat_map(|&(cell, style, padding)| [styled(cell, style), " ".repeat(padding).into()]);
        text.push_line(Line::from_iter([pointer].into_iter().chain(cells)));
        Ok(())
    });
    text
}

fn styled(text: impl Display, style: anstyle::Style) -> Span<'static> {
    let style = match style.get_fg_color() {
        _ if !colour::is_on() => Style::new(),
        Some(anstyle::Color::Ansi(colour)) => Style::new().fg(Color::Indexed(colour as u8)),
        _ if style == BOLD => Modifier::BOLD.into(),
        _ if style == DIM => Modifier::DIM.into(),
        _ => Style::new(),
    };
    Span::styled(text.to_string(), style)
}
