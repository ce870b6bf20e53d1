//! A scene as lines: the totals, a map of nodes and GPUs, the queue, and one job's output.

use std::collections::BTreeMap;

use peerq_api::{GpuState, GpuView, NodeState, NodeView, text::printable};
use peerq_placement::{model::JobState, policy::counted};
use peerq_sizing::IDLE_PERCENT;
use unicode_width::UnicodeWidthStr;

use super::Scene;
use crate::render::{
    self, bar,
    colour::{BOLD, DIM, RED, YELLOW, of_state, painted},
};

const KEYS: &str = "↑↓ choose   Enter output   m only mine   q quit";
const LEGEND: &str = "GPUs: % in use, · free, ## held, ! out of service";
const BAR_WIDTH: usize = 6;
const GPU_WIDTH: usize = 4;
const GAP: usize = 4;

/// For a pipe.
pub fn whole(scene: &Scene) -> Vec<String> {
    let queue = render::jobs(&scene.jobs).lines().filter(|_| !scene.jobs.is_empty()).map(Into::into).collect();
    [vec![totals(scene), String::new()], map(scene, 0), vec![String::new()], queue].concat()
}

/// Exactly `rows` lines.
pub fn fitted(scene: &Scene, rows: usize, columns: usize) -> Vec<String> {
    let note = match scene.trouble.as_ref().and_then(|text| text.lines().next()) {
        Some(trouble) => painted(&printable(trouble), Some(RED)).into(),
        None => painted(if scene.gpus.is_empty() { "" } else { LEGEND }, Some(DIM)).into(),
    };
    let (mut lines, mut map) = (vec![totals(scene), note], map(scene, columns));
    let room = (rows / if scene.output.is_some() { 3 } else { 2 }).max(2);
    if map.len() > room {
        map.truncate(room - 1);
        map.push(painted("… `peerq nodes` lists them all", Some(DIM)).into());
    }
    lines.extend(map.into_iter().chain([String::new()]));
    let left = rows.saturating_sub(lines.len() + 1);
    let for_output = if scene.output.is_some() { left * 3 / 5 } else { 0 };
    lines.extend(queue(scene, left - for_output));
    if let Some(tail) = &scene.output {
        lines.extend([String::new(), painted(&format!("Output of job {}", tail.job), Some(BOLD)).into()]);
        lines.extend(tail.last_lines(rows.saturating_sub(lines.len() + 1)));
    }
    lines.resize(rows.saturating_sub(1), String::new());
    lines.push(painted(KEYS, Some(DIM)).into());
    lines
}

fn totals(scene: &Scene) -> String {
    let sum = |amount: fn(&NodeView) -> u32| scene.nodes.iter().map(|node| u64::from(amount(node))).sum::<u64>();
    let waiting = scene.jobs.iter().filter(|job| job.state == JobState::Pending).count();
    let parts = [
        Some(format!("{}/{} nodes up", sum(|node| (node.state == NodeState::Up).into()), scene.nodes.len())),
        (sum(|node| node.gpus) > 0).then(|| format!("{}/{} GPUs free", sum(|it| it.free_gpus), sum(|it| it.gpus))),
        Some(format!("{}/{} cores free", sum(|node| node.free_cpus), sum(|node| node.cpus))),
        Some(format!("{} running, {waiting} waiting", counted(scene.jobs.len() - waiting, "job"))),
        scene.only_own.then(|| "(only yours)".into()),
    ];
    painted(&parts.into_iter().flatten().collect::<Vec<_>>().join("   "), Some(BOLD)).into()
}

/// A cell for each node, in as many columns as fit.
fn map(scene: &Scene, columns: usize) -> Vec<String> {
    let mut gpus: BTreeMap<&str, Vec<&GpuView>> = BTreeMap::new();
    scene.gpus.iter().for_each(|gpu| gpus.entry(&gpu.node).or_default().push(gpu));
    let max_gpus = gpus.values().map(Vec::len).max().unwrap_or(0);
    let names = scene.nodes.iter().map(|node| printable(&node.name).width()).fold("NODE".len(), usize::max);
    let cell = |node: &NodeView| {
        let (name, own) = (printable(&node.name), gpus.get(&*node.name).map_or(&[][..], |all| all));
        let (state, gap) = (node.state.to_string(), " ".repeat(names - name.width()));
        let load = match node.state {
            NodeState::Up => {
                gauge(node.used_cpus.into(), node.cpus.into()) + " " + &gauge(node.used_mem_mib, node.mem_mib)
            }
            _ => painted(&format!("{state:0$}", 2 * BAR_WIDTH + 1), of_state(&state)).into(),
        };
        let marks: String = own.iter().map(|gpu| mark(gpu)).collect();
        format!("{name}{gap} {load}{marks}{}", " ".repeat((max_gpus - own.len()) * GPU_WIDTH))
    };
    let width = names + 2 * (BAR_WIDTH + 1) + max_gpus * GPU_WIDTH;
    let across = ((columns + GAP) / (width + GAP)).clamp(1, scene.nodes.len().div_ceil(4).max(1));
    let down = scene.nodes.len().div_ceil(across).max(1);
    let title = format!(
        "{:names$} {:BAR_WIDTH$} {:BAR_WIDTH$}{}",
        "NODE",
        "CORES",
        "MEMORY",
        if max_gpus > 0 { " GPU" } else { "" }
    );
    let titles = vec![format!("{title:width$}"); scene.nodes.len().div_ceil(down)].join(&" ".repeat(GAP));
    let row = |first| scene.nodes.iter().skip(first).step_by(down).map(cell).collect::<Vec<_>>().join(&" ".repeat(GAP));
    [painted(titles.trim_end(), Some(BOLD)).into()]
        .into_iter()
        .chain((0..down).map(|first| row(first).trim_end().into()))
        .collect()
}

/// Full blocks would run into those of the rows above and below.
fn gauge(part: u64, whole: u64) -> String {
    bar(part, whole, BAR_WIDTH).replace('█', "■").replace('░', "·")
}

fn mark(gpu: &GpuView) -> String {
    let style = of_state(&gpu.state.to_string());
    let (text, style) = match (gpu.state, gpu.use_percent) {
        (GpuState::Busy | GpuState::Shared, Some(used)) => {
            (used.to_string(), if used < IDLE_PERCENT { Some(YELLOW) } else { style })
        }
        (GpuState::Busy | GpuState::Shared, None) => ("##".into(), style),
        (GpuState::Free | GpuState::Blocked, _) => ("·".into(), style),
        _ => ("!".into(), style),
    };
    painted(&format!("{text:>GPU_WIDTH$}"), style).into()
}

/// The page of the queue that has the chosen job.
fn queue(scene: &Scene, rows: usize) -> Vec<String> {
    let (place, each) = (scene.place(), rows.saturating_sub(1).max(1));
    let Some(page) = scene.jobs.chunks(each).nth(place / each) else {
        return vec!["No job is queued or running.".into()];
    };
    let pointed = |(row, line)| format!("{} {line}", if row == 1 + place % each { "▶" } else { " " });
    render::jobs(page).lines().enumerate().map(pointed).collect()
}
