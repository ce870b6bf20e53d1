//! The cluster's nodes, settings, shares and health.

use std::collections::BTreeMap;

use itertools::Itertools;
use peerq_api::{Check, NodeState, NodeView, SettingsView, ShareView, StatusView, Verdict, rules, text::printable};
use peerq_model::text::{counted, duration_text, listed, size_text};

use super::jobs::local_time;
use crate::output::table::{NONE, Table};

const NODE_COLUMNS: [&str; 10] =
    ["NODE", "STATE", "FREE CORES", "FREE MEMORY", "FREE GPUS", "JOBS", "PARTITIONS", "RELEASE", "ADDRESS", "NOTE"];

pub fn nodes(nodes: &[NodeView]) -> String {
    let mut table = Table::new(&NODE_COLUMNS);
    for node in nodes {
        let window = node.window_ms.filter(|_| node.state == NodeState::Up);
        let details = [
            node.reason.clone(),
            window.map(|ms| format!("maintenance from {}", local_time(ms))),
            (!node.features.is_empty()).then(|| node.features.join(",")),
            node.zone.as_ref().map(|zone| format!("zone {zone}")),
            node.part_time.then(|| "part-time".into()),
        ];
        table.row([
            node.name.clone(),
            node.state.to_string(),
            format!("{}/{}", node.free_cpus, node.cpus),
            format!("{}/{}", size_text(node.free_mem_mib), size_text(node.mem_mib)),
            if node.gpus == 0 { NONE.into() } else { format!("{}/{}", node.free_gpus, node.gpus) },
            if node.state == NodeState::Down { NONE.into() } else { node.jobs.to_string() },
            node.partitions.join(","),
            node.release.clone(),
            node.addresses.first().cloned().unwrap_or_default(),
            details.into_iter().flatten().join("; "),
        ]);
    }
    table.to_string()
}

pub fn settings(settings: &SettingsView) -> String {
    let mut table = Table::plain();
    table.field("lease", settings.lease_s.map_or("auto".into(), duration_text));
    table.field("on-lost", &settings.on_lost);
    table.field("admins", ["root".to_string()].iter().chain(&settings.admins).join(", "));
    table.field("grace", duration_text(settings.grace_s));
    table.field("retention", duration_text(settings.retention_s));
    let steps = [("warn", settings.idle_gpus_warn_s), ("end", settings.idle_gpus_end_s)];
    let steps = steps.iter().filter_map(|(action, after)| Some(format!("{action} after {}", duration_text((*after)?))));
    table.field("idle-gpus", steps.reduce(|warn, end| format!("{warn}, {end}")).unwrap_or("off".into()));
    table.field("root-jobs", if settings.root_jobs { "allow" } else { "deny" });
    for (name, user) in &settings.guests {
        table.field(&format!("guest {name}"), user);
    }
    for (name, group) in &settings.groups {
        let members = if group.members.is_empty() { "no known member".into() } else { listed(&group.members) };
        let text = match &group.source {
            None => "nobody, as no node has found this group".into(),
            Some(node) if group.stale => format!("{members} (as last found; {node} cannot look the group up now)"),
            Some(node) => format!("{members} (from {node})"),
        };
        table.field(&format!("group @{name}"), text);
    }
    for (kind, named) in &settings.rules {
        for (name, rule) in named {
            let pairs = rules::fields(rule).iter().map(|(key, value)| format!("{key}={value}")).join(" ");
            table.field(&format!("{} {name}", kind.word()), pairs);
        }
    }
    table.to_string()
}

pub fn shares(shares: &[ShareView]) -> String {
    let mut table = Table::new(&["USER", "ACCOUNT", "CORE-HOURS", "PART", "HEAD START", "LEFT"]);
    let total: f64 = shares.iter().map(|share| share.core_hours).sum();
    for share in shares {
        table.row([
            share.user.clone(),
            share.account.clone().unwrap_or_default(),
            format!("{:.2}", share.core_hours),
            if total > 0.0 { format!("{:.0}%", 100.0 * share.core_hours / total) } else { NONE.into() },
            duration_text(share.head_start_s),
            share.limits.iter().map(|limit| &limit.left).join(", "),
        ]);
    }
    table.to_string()
}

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
    let states = status.nodes.iter().map(|node| node.state).sorted().dedup_with_count();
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
    table.field("Nodes", listed(states.map(|(count, state)| format!("{count} {state}"))));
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
