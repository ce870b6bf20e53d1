//! `status` and `doctor`: how things stand, and what to do about it.

use std::collections::BTreeMap;

use peerq_api::{Check, NodeState, NodeView, StatusView, Verdict, text::printable};
use peerq_model::text::{counted, listed, size_text};

use crate::output::table::Table;

pub fn status(status: &StatusView) -> String {
    let mut text = overview(status);
    let mut add = |line: String| text.extend([&printable(&line), "\n"]);
    for problem in status.problems.iter().chain(&status.notes) {
        add(String::new());
        add(format!("{}.", problem.what));
        add(format!("  Risk: {}.", problem.risk));
        add(format!("  Do:   {}.", problem.remedy));
    }
    let mut unenforced: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for node in status.nodes.iter().filter(|node| node.state != NodeState::Down) {
        node.not_enforced.iter().for_each(|limit| unenforced.entry(limit).or_default().push(&node.name));
    }
    let mut by_nodes: BTreeMap<Vec<&str>, Vec<&str>> = BTreeMap::new();
    unenforced.into_iter().for_each(|(limit, nodes)| by_nodes.entry(nodes).or_default().push(limit));
    for (nodes, limits) in by_nodes {
        add(String::new());
        add(format!("Not enforced on {}:", listed(nodes)));
        limits.iter().for_each(|limit| add(format!("  {limit}")));
    }
    text
}

pub fn overview(status: &StatusView) -> String {
    let mut states: BTreeMap<NodeState, usize> = BTreeMap::new();
    status.nodes.iter().for_each(|node| *states.entry(node.state).or_default() += 1);
    let sum = |amount: fn(&NodeView) -> u64| status.nodes.iter().map(amount).fold(0, u64::saturating_add);
    let gpus = sum(|node| node.gpus.into());
    let free = [
        Some(format!("{} of {}", sum(|node| node.free_cpus.into()), counted(sum(|node| node.cpus.into()), "core"))),
        Some(format!("{} of {} memory", size_text(sum(|node| node.free_mem_mib)), size_text(sum(|node| node.mem_mib)))),
        (gpus > 0).then(|| format!("{} of {}", sum(|node| node.free_gpus.into()), counted(gpus, "GPU"))),
    ];
    let mut table = Table::plain();
    let private = if status.private { "private, " } else { "" };
    let place = if status.dir.is_empty() {
        "which this guest machine connects to".into()
    } else {
        format!("in {}", status.dir)
    };
    table.field("This node", format_args!("{} ({private}peerq {}, {place})", status.node, status.release));
    table.field("Nodes", listed(states.iter().map(|(state, count)| format!("{count} {state}"))));
    table.field("Free", listed(free.iter().flatten()));
    table.field("Tasks", format_args!("{} running, {} pending", status.running_tasks, status.pending_tasks));
    let problems = status.problems.len();
    table.field("Health", if problems == 0 { "nothing is degraded".into() } else { counted(problems, "problem") });
    table.to_string()
}

pub fn checks(checks: &[Check]) -> String {
    let mut table = Table::plain();
    for (index, check) in checks.iter().enumerate() {
        let verdict = match check.verdict {
            Verdict::Ok => "ok",
            Verdict::Warning => "warning",
            Verdict::Fault => "FAULT",
        };
        table.row([verdict.into(), check.subject.clone(), check.finding.clone()]);
        // A run of findings with one remedy has it once, at its end.
        let remedy =
            check.remedy.iter().filter(|_| checks.get(index + 1).is_none_or(|next| next.remedy != check.remedy));
        remedy.for_each(|remedy| table.row([String::new(), String::new(), format!("try: {remedy}")]));
    }
    table.to_string()
}
