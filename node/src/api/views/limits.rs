//! What is left of caps and budgets.

use peerq_api::LimitView;
use peerq_model::Class;
use peerq_placement::{
    Shared,
    policy::{Cap, Caps, Resource, backlogs},
};

pub fn limits(class: &Class, caps: &Caps, shared: &Shared) -> Vec<LimitView> {
    caps.on(class).chain(backlogs(class, shared)).map(limit).collect()
}

fn limit(cap: Cap) -> LimitView {
    let (key, unit) = match cap.resource {
        Resource::Jobs => ("max_jobs", 1.0),
        Resource::Gpus => ("max_gpus", 1.0),
        Resource::Cpus => ("max_cpus", 1.0),
        Resource::Memory => ("max_mem", 1.0),
        Resource::Waiting => ("max_waiting", 1.0),
        Resource::GpuTime(_) => ("gpu_hours", 3_600_000.0),
    };
    // Hours are shown to a thousandth, and a budget must not read as 0 while jobs still start on it.
    let left = cap.left().checked_next_multiple_of((unit as u64).div_ceil(1000)).unwrap_or(u64::MAX);
    let (left, most) = (cap.resource.number(left), cap.resource.text(cap.most));
    LimitView {
        left: format!("{left} of {most} ({} {})", cap.kind.word(), cap.name),
        kind: cap.kind,
        key: key.into(),
        limit: cap.most as f64 / unit,
        used: cap.used as f64 / unit,
        name: cap.name,
    }
}
