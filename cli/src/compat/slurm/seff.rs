//! `seff`: how much of its cores and memory a job used.

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use peerq_api::text::printable;
use peerq_model::{CLUSTER_NAME, JobState};

use super::{
    format::long_time,
    job_fields as fields,
    job_lookups::running_attempts,
    steps::{CPU_MS, Line, MEMORY_BYTES},
};
use crate::{
    client::Daemon,
    compat::common::{Args, Stdout, Style, Syntax, last_attempts, parse_ids, reject, rows_of, split_by_attempt},
    output::Gaps,
};

pub const SYNTAX: Syntax = Syntax { style: Style::Getopt, supported: &[], ignored: "-d", refused: &[] };

pub fn main(args: &Args, out: &mut Stdout) -> Result<ExitCode> {
    let [id] = parse_ids(&args.operands)?[..] else { reject!("give the id of one job", remedy = "`seff 11`") };
    let (daemon, mut gaps) = (Daemon::find()?, Gaps::default());
    // In Slurm an array's own id is that of its last task.
    let last = rows_of(&daemon, id)?.pop().and_then(|row| row.each().last());
    let Some(row) = last else { reject!("Job not found.", remedy = "`sacct`") };
    let mut attempts = last_attempts(&daemon, [&row], &mut gaps)?;
    let rows = split_by_attempt(vec![row], &attempts);
    attempts.extend(running_attempts(&daemon, &rows)?);
    for text in rows.into_iter().flat_map(|row| report(&Line::of(row, &attempts))) {
        writeln!(out, "{}", printable(&text))?;
    }
    out.flush()?;
    Ok(gaps.report())
}

fn report(line: &Line) -> Vec<String> {
    let (row, state) = (&line.row, fields::state(&line.row));
    let tres = line.tres().unwrap_or_else(|| fields::asked_tres(row));
    let mut lines = vec![format!("Job ID: {}", fields::raw_id(row))];
    lines.extend(row.task().map(|_| format!("Array Job ID: {}", fields::id(row))));
    lines.push(format!("Cluster: {CLUSTER_NAME}"));
    lines.push(format!("User/Group: {}/{}", row.job.user, fields::group(row).unwrap_or_default().0));
    lines.push(match row.state.is_final() {
        true => format!("State: {state} (exit code {})", line.ending().0),
        false => format!("State: {state}"),
    });
    match tres.cpus {
        1 => lines.push("Cores: 1".into()),
        cpus => {
            lines.extend([format!("Nodes: {}", tres.nodes), format!("Cores per node: {}", cpus / tres.nodes.max(1))])
        }
    }
    if row.state == JobState::Pending {
        lines.push(format!("Efficiency not available for jobs in the {state} state."));
        return lines;
    }
    let (cpu_ms, core_s) = (line.total(CPU_MS).unwrap_or(0), line.elapsed_s().saturating_mul(tres.cpus));
    let (used, given) = (line.total(MEMORY_BYTES).unwrap_or(0) as f64, tres.mem_mib.unwrap_or(0) as f64 * 1048576.0);
    let percent = |part: f64, whole: f64| if whole > 0.0 { 100.0 * part / whole } else { 0.0 };
    let each = match fields::mem_per_cpu_mib(row) {
        Some(_) => format!("{}/core", size(given / tres.cpus.max(1) as f64)),
        None => format!("{}/node", size(given / tres.nodes.max(1) as f64)),
    };
    let cpu_percent = percent(cpu_ms as f64 / 1000.0, core_s as f64);
    lines.extend([
        format!("CPU Utilized: {}", long_time(cpu_ms.saturating_add(500) / 1000)),
        format!("CPU Efficiency: {cpu_percent:.2}% of {} core-walltime", long_time(core_s)),
        format!("Job Wall-clock time: {}", long_time(line.elapsed_s())),
        format!("Memory Utilized: {}", size(used)),
        format!("Memory Efficiency: {:.2}% of {} ({each})", percent(used, given), size(given)),
    ]);
    lines
}

fn size(bytes: f64) -> String {
    let units = [(4, "TB"), (3, "GB")].into_iter().find(|(power, _)| bytes >= 1024f64.powi(*power));
    let (power, unit) = units.unwrap_or((2, "MB"));
    format!("{:.2} {unit}", bytes / 1024f64.powi(power))
}
