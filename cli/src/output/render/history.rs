//! History and usage: as tables for people, and as named fields for JSON and CSV.

use itertools::Itertools;
use jiff::Timestamp;
use peerq_api::history::{Entry, Hours};
use peerq_gossip::WallTime;
use peerq_model::text::size_text;
use peerq_sizing::time_text;
use serde_json::{Value, json};

use super::jobs::local_time;
use crate::output::table::{NONE, Table, shortened};

/// A field's name, and its value for an entry and its node. A job that never ran has no node.
type Field = (&'static str, fn(&Entry, Option<&str>) -> Value);

pub const ENTRY_FIELDS: [Field; 24] = [
    ("id", |entry, _| json!(entry.id)),
    ("task", |entry, _| json!(entry.task)),
    ("attempt", |entry, _| json!(entry.attempt)),
    ("name", |entry, _| json!(entry.name)),
    ("user", |entry, _| json!(entry.user)),
    ("account", |entry, _| json!(entry.account)),
    ("partition", |entry, _| json!(entry.partition)),
    ("state", |entry, _| json!(state(entry))),
    ("exit_code", |entry, _| json!(entry.exit_code)),
    ("node", |_, node| json!(node)),
    ("node_count", |entry, _| json!(entry.node_count)),
    ("started", |entry, node| json!(node.and(utc(entry.started)))),
    ("ended", |entry, _| json!(utc(entry.ended))),
    ("seconds", |entry, node| json!(node.map(|_| entry.span_ms as f64 / 1e3))),
    ("cpus", |entry, node| json!(node.map(|_| entry.cpus))),
    ("cpu_seconds", |entry, _| json!(entry.cpu_ms.map(|ms| ms as f64 / 1e3))),
    ("mem_mib", |entry, node| json!(node.map(|_| entry.mem_mib))),
    ("peak_mem_mib", |entry, _| json!(entry.peak_mem_mib)),
    ("gpus", |entry, node| json!(node.map(|_| entry.gpus.len()))),
    ("gpu_type", |entry, _| json!(gpu_type(entry))),
    ("gpu_use_percent", |entry, _| json!(gpu_percent(entry))),
    ("gpu_peak_mem_mib", |entry, _| json!(entry.gpus.iter().filter_map(|(_, gpu)| gpu.peak_mem_mib).max())),
    ("cancelled_by", |entry, _| json!(entry.cancelled_by)),
    ("workdir", |entry, _| json!(String::from_utf8_lossy(&entry.workdir))),
];
pub const HOURS_FIELDS: [&str; 6] =
    ["attempts", "gpu_hours_held", "gpu_hours_measured", "gpu_hours_used", "core_hours_held", "core_hours_used"];

pub fn entry_values((node, entry): &(Option<String>, Entry)) -> Vec<Value> {
    ENTRY_FIELDS.iter().map(|(_, value)| value(entry, node.as_deref())).collect()
}

/// In the order of [`HOURS_FIELDS`].
pub fn hours_values(hours: &Hours) -> Vec<Value> {
    let sums = [hours.gpu_held, hours.gpu_measured, hours.gpu_used, hours.core_held, hours.core_used];
    [json!(hours.attempts)].into_iter().chain(sums.map(|sum| json!((sum * 1e6).round() / 1e6))).collect()
}

pub fn utc(time: WallTime) -> Option<String> {
    Some(format!("{:.3}", Timestamp::from_millisecond(time.0.try_into().ok()?).ok()?))
}

pub fn history(entries: &[(Option<String>, Entry)]) -> String {
    let mut table =
        Table::new(&["ID", "NAME", "USER", "STATE", "ENDED", "TIME", "NODE", "CORES", "MEMORY", "GPUS", "GPU USE"]);
    for (node, entry) in entries {
        let task = entry.task.map(|task| format!("_{task}")).unwrap_or_default();
        let attempt = if entry.attempt > 1 { format!(" #{}", entry.attempt) } else { String::new() };
        let known =
            [format!("{}{task}{attempt}", entry.id), shortened(&entry.name, 24), entry.user.clone(), state(entry)];
        let measured = node.iter().flat_map(|node| {
            let cores =
                entry.cpu_ms.map_or(NONE.into(), |ms| format!("{:.1}", ms as f64 / entry.span_ms.max(1) as f64));
            [
                time_text(entry.span_ms as f64 / 1e3),
                if entry.node_count > 1 { format!("{node}+{}", entry.node_count - 1) } else { node.clone() },
                format!("{cores}/{}", entry.cpus),
                format!("{}/{}", entry.peak_mem_mib.map_or(NONE.into(), size_text), size_text(entry.mem_mib)),
                gpu_type(entry).map(|kind| format!("{kind}:{}", entry.gpus.len())).unwrap_or_default(),
                gpu_percent(entry).map(|percent| format!("{percent}%")).unwrap_or_default(),
            ]
        });
        table.row(known.into_iter().chain([local_time(entry.ended.0)]).chain(measured));
    }
    table.to_string()
}

/// `groups` are the titles of the columns that name each row.
pub fn usage(groups: &[&str], rows: &[(Vec<Option<String>>, Hours)]) -> String {
    let titles: Vec<String> = groups.iter().map(|group| group.to_uppercase()).collect();
    let sums = ["ATTEMPTS", "GPU-HOURS", "USED", "GPU USE", "CORE-HOURS", "USED", "CORE USE"];
    let mut table = Table::new(&titles.iter().map(String::as_str).chain(sums).collect::<Vec<_>>());
    let mut total = Hours::default();
    for (names, hours) in rows {
        table.row(names.iter().map(|name| name.clone().unwrap_or(NONE.into())).chain(hours_cells(hours)));
        total += *hours;
    }
    if rows.len() > 1 {
        let blanks = std::iter::repeat_n(String::new(), groups.len() - 1);
        table.row(["total".into()].into_iter().chain(blanks).chain(hours_cells(&total)));
    }
    table.to_string()
}

fn hours_cells(hours: &Hours) -> [String; 7] {
    let number = |hours: f64| if hours > 0.0 && hours < 0.1 { format!("{hours:.4}") } else { format!("{hours:.2}") };
    let part = |used: f64, of: f64| if of > 0.0 { format!("{:.0}%", used / of * 100.0) } else { NONE.into() };
    [
        hours.attempts.to_string(),
        number(hours.gpu_held),
        if hours.gpu_measured > 0.0 { number(hours.gpu_used) } else { NONE.into() },
        part(hours.gpu_used, hours.gpu_measured),
        number(hours.core_held),
        number(hours.core_used),
        part(hours.core_used, hours.core_held),
    ]
}

fn state(entry: &Entry) -> String {
    if entry.is_requeued { "requeued".into() } else { entry.state.to_string() }
}

fn gpu_type(entry: &Entry) -> Option<String> {
    (!entry.gpus.is_empty()).then(|| entry.gpus.iter().map(|(kind, _)| kind).sorted().dedup().join("|"))
}

fn gpu_percent(entry: &Entry) -> Option<u8> {
    let percents: Vec<f32> = entry.gpus.iter().filter_map(|(_, gpu)| gpu.mean_use_percent).collect();
    (!percents.is_empty()).then(|| (percents.iter().sum::<f32>() / percents.len() as f32).round() as u8)
}
