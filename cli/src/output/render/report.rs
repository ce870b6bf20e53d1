//! A job's report: asked beside used, with plots over time, and then the verdict and the advice.

use peerq_api::{history::ReportView, text::printable};
use peerq_model::text::{counted, duration_text, listed, size_text};
use peerq_sizing::{GpuReport, Report, Sample, exact_size, time_text};

use crate::output::table::{NONE, Table};

const PLOT_COLUMNS: usize = 30;
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The width at which sentences are wrapped.
const LINE: usize = 110;
const MAX_GPU_ROWS: usize = 32;

pub fn report(view: &ReportView) -> String {
    let report = &view.report;
    let mut parts = vec![heading(view)];
    parts.extend(report.used.seconds.map(|_| asked_and_used(report).to_string()));
    let mut verdict = wrapped("", &format!("Bottleneck: {} ({})", report.bottleneck.title(), report.evidence));
    report.findings.iter().for_each(|finding| verdict += &wrapped("- ", finding));
    parts.push(verdict);
    parts.extend(report.has_advice().then(|| advice(view)));
    parts.join("\n")
}

fn heading(view: &ReportView) -> String {
    let Some(subject) = &view.subject else { return String::new() };
    let task = subject.task.map(|task| format!("_{task}")).unwrap_or_default();
    let nodes = if subject.nodes.is_empty() { String::new() } else { format!(" on {}", listed(&subject.nodes)) };
    let basis = match (view.report.task_count, view.report.node_count) {
        (tasks @ 2.., _) => {
            format!("; from {} of its {tasks} tasks, with plots of the longest", view.report.runs_measured)
        }
        (_, 2..) => "; sizes are for each node, and plots are of the first".into(),
        _ => String::new(),
    };
    let line = format!("Job {}{task} ({}), {}{nodes}{basis}", subject.id, subject.name, view.state);
    format!("{}\n", printable(&line))
}

fn asked_and_used(report: &Report) -> Table {
    let (asked, used, samples) = (report.asked, report.used, &report.samples[..]);
    let or_none = |text: Option<String>| text.unwrap_or(NONE.into());
    let mut table = Table::new(&["", "ASKED", "USED", "OVER TIME"]);
    let cores = used.mean_cpus.map(|mean| format!("mean {mean:.1}")).into_iter();
    let mut row = |name: &str, asked: String, used: String, plot: String| table.row([name, &asked, &used, &plot]);
    let cores = listed(cores.chain(used.peak_cpus.map(|peak| format!("peak {peak:.1}"))));
    let over_time = plot(samples, asked.cpus.unwrap_or(1).into(), |sample| Some(sample.cpus.into()));
    row("Cores", or_none(asked.cpus.map(|cpus| cpus.to_string())), cores, over_time);
    let peak = or_none(report.peak_mem_mib.map(|mib| format!("peak {}", size_text(mib))));
    let over_time = plot(samples, asked.mem_mib.unwrap_or(1) as f64, |sample| Some(sample.mem_mib as f64));
    row("Memory", or_none(asked.mem_mib.map(size_text)), peak, over_time);
    for gpu in report.gpus.iter().take(MAX_GPU_ROWS) {
        let of_node = if report.node_count > 1 { format!(" of node {}", gpu.node_rank + 1) } else { String::new() };
        let percent =
            |sample: &Sample| sample.gpus.get(gpu.index).filter(|_| gpu.node_rank == 0)?.use_percent.map(f64::from);
        let size = size_text(gpu.usage.share_mib.unwrap_or(gpu.usage.mem_mib));
        row(&format!("GPU {}{of_node}", gpu.index), size, gpu_use(gpu), plot(samples, 100.0, percent));
    }
    let disk = used.read_bytes.zip(used.written_bytes).filter(|(read, written)| *read.max(written) >= 1 << 20);
    if let Some((read, written)) = disk {
        let fastest = samples.iter().map(|sample| sample.io_mib_per_s).fold(1.0, f32::max);
        let moved = format!("{} read, {} written", size_text(read >> 20), size_text(written >> 20));
        row("Disk", NONE.into(), moved, plot(samples, fastest.into(), |it| Some(it.io_mib_per_s.into())));
    }
    let limit = asked.time_limit_s.map_or("no limit".into(), duration_text);
    row("Time", limit, or_none(used.seconds.map(time_text)), String::new());
    table
}

fn gpu_use(gpu: &GpuReport) -> String {
    let busy = gpu.usage.mean_use_percent.map_or("use not measured".into(), |mean| format!("{mean:.0}% busy"));
    let peak = gpu.usage.peak_mem_mib.map(|mib| format!("peak {}", size_text(mib)));
    listed([if gpu.idle { "IDLE".into() } else { busy }].into_iter().chain(peak))
}

/// Each column is an equal part of the time, and a full one is `full`. Where nothing was read, it is blank.
fn plot(samples: &[Sample], full: f64, value: impl Fn(&Sample) -> Option<f64>) -> String {
    let columns = PLOT_COLUMNS.min(samples.len());
    let width = samples.iter().map(Sample::seconds).sum::<f64>() / columns as f64;
    let (mut sums, mut start) = (vec![(0.0, 0.0); columns], 0f64);
    for sample in samples {
        let end = start + sample.seconds();
        for (column, (sum, span)) in sums.iter_mut().enumerate() {
            let overlap = (end.min((column + 1) as f64 * width) - start.max(column as f64 * width)).max(0.0);
            value(sample).into_iter().for_each(|value| (*sum, *span) = (*sum + value * overlap, *span + overlap));
        }
        start = end;
    }
    let bar = |(sum, span): (f64, f64)| BARS[((sum / span / full * 7.0).round() as usize).min(7)];
    let bars: String = sums.into_iter().map(|column| if column.1 > 0.0 { bar(column) } else { ' ' }).collect();
    bars.trim_end().into()
}

fn advice(view: &ReportView) -> String {
    let Report { suggest, reasons, estimate, .. } = &view.report;
    let mut table = Table::plain();
    let rows = [
        (suggest.cpus.map(|cpus| counted(cpus, "core")), &reasons.cpus),
        (suggest.mem_mib.map(exact_size), &reasons.mem_mib),
        (suggest.gpus.map(|gpus| counted(gpus, "GPU")), &reasons.gpus),
        (Some(suggest.time_limit_s.map_or("no limit".into(), duration_text)), &reasons.time_limit_s),
    ];
    for (value, reason) in rows.into_iter().filter_map(|(value, reason)| value.zip(reason.as_ref())) {
        table.field(&format!("  {value}"), reason);
    }
    let caveat = estimate.filter(|it| it.scale > 1.0 && it.startup_s >= 1.0).map(|it| {
        let seconds = (it.startup_s + it.steady_s) * it.scale;
        format!("If start-up grows with the work too, the run takes {}.\n", time_text(seconds))
    });
    format!("Next time: {}\n{table}{}", view.options, caveat.unwrap_or_default())
}

fn wrapped(bullet: &str, text: &str) -> String {
    let (mut all, mut line) = (String::new(), bullet.to_string());
    for word in text.split(' ') {
        if line.chars().count() + word.chars().count() > LINE {
            all += &format!("{}\n", line.trim_end());
            line = "  ".into();
        }
        line += &format!("{word} ");
    }
    format!("{all}{}\n", line.trim_end())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plot_goes_by_time_and_not_by_samples() {
        let sample = |span_ms, cpus| Sample { span_ms, cpus, ..Sample::default() };
        let samples = [sample(2000, 0.0), sample(1000, 9.0), sample(500, 4.0), sample(500, 0.0)];
        assert_eq!(plot(&samples, 4.0, |sample| Some(sample.cpus.into())), "▁▁█▅");
        assert_eq!(plot(&samples, 4.0, |_| None), "");
    }
}
