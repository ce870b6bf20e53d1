//! Views as people read them.

pub mod colour;
pub mod csv;
mod gpus;
mod health;
pub mod history;
mod jobs;
mod progress;
mod report;
mod table;
mod why;

use peerq_api::{NodeState, NodeView, SettingsView, units::duration_text};
use peerq_placement::policy::size_text;

use self::table::Table;
pub use self::{
    gpus::gpus,
    health::{checks, overview, status},
    jobs::{JobList, job, jobs, understood},
    progress::{bar, ended_tasks, progress},
    report::report,
    why::{shares, why},
};

/// What stands for a value that is missing.
const NONE: &str = "-";

pub fn nodes(nodes: &[NodeView]) -> String {
    let mut table = Table::new(&[
        "NODE",
        "STATE",
        "FREE CORES",
        "FREE MEMORY",
        "FREE GPUS",
        "JOBS",
        "PARTITIONS",
        "RELEASE",
        "ADDRESS",
        "NOTE",
    ]);
    for node in nodes {
        let traits = [
            node.reason.clone(),
            node.window_ms
                .filter(|_| node.state == NodeState::Up)
                .map(|ms| format!("maintenance from {}", jobs::local_time(ms))),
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
            traits.into_iter().flatten().collect::<Vec<_>>().join("; "),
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
    let steps: Vec<String> =
        steps.iter().filter_map(|(deed, after)| Some(format!("{deed} after {}", duration_text((*after)?)))).collect();
    table.field("idle-gpus", if steps.is_empty() { "off".into() } else { steps.join(", ") });
    table.field("root-jobs", if settings.root_jobs { "allow" } else { "deny" });
    for (name, user) in &settings.guests {
        table.field(&format!("guest {name}"), user);
    }
    for (kind, rules) in &settings.rules {
        for (name, fields) in rules {
            let pairs: Vec<String> = fields.iter().map(|(key, value)| format!("{key}={value}")).collect();
            table.field(&format!("{} {name}", kind.word()), pairs.join(" "));
        }
    }
    table.to_string()
}
