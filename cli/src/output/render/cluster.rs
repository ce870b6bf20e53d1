//! The cluster's nodes, settings and shares.

use peerq_api::{NodeState, NodeView, SettingsView, ShareView, rules};
use peerq_model::text::{duration_text, size_text};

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
            details.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]);
    }
    table.to_string()
}

pub fn settings(settings: &SettingsView) -> String {
    let mut table = Table::plain();
    table.field("lease", settings.lease_s.map_or("auto".into(), duration_text));
    table.field("on-lost", &settings.on_lost);
    table.field("admins", ["root".to_string()].iter().chain(&settings.admins).cloned().collect::<Vec<_>>().join(", "));
    table.field("retention", duration_text(settings.retention_s));
    let steps = [("warn", settings.idle_gpus_warn_s), ("end", settings.idle_gpus_end_s)];
    let steps: Vec<String> = steps
        .iter()
        .filter_map(|(action, after)| Some(format!("{action} after {}", duration_text((*after)?))))
        .collect();
    table.field("idle-gpus", if steps.is_empty() { "off".into() } else { steps.join(", ") });
    table.field("root-jobs", if settings.root_jobs { "allow" } else { "deny" });
    for (name, user) in &settings.guests {
        table.field(&format!("guest {name}"), user);
    }
    for (kind, named) in &settings.rules {
        for (name, rule) in named {
            let pairs: Vec<String> = rules::fields(rule).iter().map(|(key, value)| format!("{key}={value}")).collect();
            table.field(&format!("{} {name}", kind.word()), pairs.join(" "));
        }
    }
    table.to_string()
}

pub fn shares(shares: &[ShareView]) -> String {
    let mut table = Table::new(&["USER", "ACCOUNT", "CORE-HOURS", "PART", "HEAD START"]);
    let total: f64 = shares.iter().map(|share| share.core_hours).sum();
    for share in shares {
        table.row([
            share.user.clone(),
            share.account.clone().unwrap_or_default(),
            format!("{:.2}", share.core_hours),
            if total > 0.0 { format!("{:.0}%", 100.0 * share.core_hours / total) } else { NONE.into() },
            duration_text(share.head_start_s),
        ]);
    }
    table.to_string()
}
