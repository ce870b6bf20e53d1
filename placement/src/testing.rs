//! Values that the unit tests share.

use std::{sync::Arc, time::Duration};

use peerq_gossip::{NodeId, WallTime};

use crate::{Setting, Settings, model::*};

pub fn job_info(number: u64, tasks: Option<u32>) -> JobInfo {
    let array = tasks.map(|last| Array { spans: vec![Span { first: 1, last, step: 1 }], max_running: None });
    JobInfo {
        number: JobNumber(number),
        origin: NodeId(1),
        user: User { name: "ada".into(), uid: 1000 },
        submitted: WallTime(number),
        lease: Duration::from_secs(5),
        on_lost: OnLost::Retry,
        request: Request { array, workdir: b"/home/ada".to_vec().into(), ..Request::default() },
        unknown: Default::default(),
    }
}

pub fn payload() -> Arc<PayloadRef> {
    Arc::default()
}

/// A machine with a GiB of memory for each core, and 40 GiB on each GPU.
pub fn machine(cpus: u32, kinds: &[&str]) -> Machine {
    let gpu = |(place, kind): (usize, &&str)| Gpu {
        uuid: format!("GPU-{place}"),
        kind: kind.to_string(),
        mem_mib: 40 << 10,
        is_mig: kind.contains("g."),
        ..Gpu::default()
    };
    Machine {
        cpus,
        mem_mib: u64::from(cpus) << 10,
        gpus: kinds.iter().enumerate().map(gpu).collect(),
        ..Machine::default()
    }
}

pub fn settings<'a>(rules: impl IntoIterator<Item = (RuleKind, &'a str, Rule)>) -> Settings {
    let mut settings = Settings::default();
    for (kind, name, rule) in rules {
        settings.merge(settings.stamped(Setting::Rule(kind, name.into(), Some(rule.into())), NodeId(1), WallTime(0)));
    }
    settings
}

pub fn gpus(count: u32, kinds: &[&str]) -> Needs {
    let kinds = kinds.iter().map(|kind| kind.to_string()).collect();
    Needs { gpus: Some(GpuNeeds { count, kinds, ..GpuNeeds::default() }), ..Needs::default() }
}
