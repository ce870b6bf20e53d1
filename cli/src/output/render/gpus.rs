//! "What can I use right now?": the free GPUs by type, and then each GPU.

use std::collections::BTreeMap;

use itertools::Itertools;
use peerq_api::{GpuState, GpuView, HolderView};
use peerq_model::text::{duration_text, listed, size_text};

use crate::output::table::{NONE, Table, shortened};

pub fn gpus(gpus: &[GpuView]) -> String {
    let by_type = by_type(gpus).to_string();
    // Where every GPU is kept back, that table has no column.
    format!("{by_type}\n{}", each(gpus)).trim_start().into()
}

fn by_type(gpus: &[GpuView]) -> Table {
    let mut types: BTreeMap<(bool, &str), Vec<&GpuView>> = BTreeMap::new();
    for gpu in gpus.iter().filter(|gpu| gpu.state != GpuState::Kept) {
        types.entry((gpu.mig, &gpu.kind)).or_default().push(gpu);
    }
    let mut table = Table::new(&["TYPE", "MEMORY", "FREE", "TOTAL", "FREE ON", "TO SHARE", "NEXT FREE"]);
    for ((_, kind), gpus) in types {
        let free: Vec<&str> =
            gpus.iter().filter(|gpu| gpu.state == GpuState::Free).map(|gpu| gpu.node.as_str()).collect();
        let places = listed(free.chunk_by(|a, b| a == b).map(|run| format!("{} ({})", run[0], run.len())));
        let memory = gpus.iter().map(|gpu| gpu.mem_mib).filter(|mib| *mib > 0).min().map_or(NONE.into(), size_text);
        let to_share = gpus.iter().filter_map(|gpu| Some((left_to_share(gpu)?, &gpu.node))).max();
        let in_use = gpus.iter().filter(|gpu| matches!(gpu.state, GpuState::Busy | GpuState::Shared));
        let next_free = in_use.filter_map(|gpu| time_left(gpu)?).min().filter(|_| free.is_empty());
        table.row([
            kind.into(),
            memory,
            free.len().to_string(),
            gpus.len().to_string(),
            places,
            to_share.map(|(mib, node)| format!("{} on {node}", size_text(mib))).unwrap_or_default(),
            next_free.map(|left| format!("within {}", duration_text(left))).unwrap_or_default(),
        ]);
    }
    table
}

/// Neighbours that read the same share a line.
fn each(gpus: &[GpuView]) -> Table {
    let mut table = Table::new(&["NODE", "GPU", "TYPE", "STATE", "USE", "MEMORY", "JOB", "USER", "TIME LEFT", "NOTE"]);
    let rows: Vec<(&GpuView, [String; 8])> = gpus.iter().map(|gpu| (gpu, cells(gpu))).collect();
    for run in rows.chunk_by(|(a, of_a), (b, of_b)| a.node == b.node && of_a == of_b) {
        let ((first, cells), last) = (&run[0], run[run.len() - 1].0);
        let indices = if run.len() == 1 { first.index.to_string() } else { format!("{}-{}", first.index, last.index) };
        table.row([first.node.clone(), indices].into_iter().chain(cells.clone()));
    }
    table
}

fn cells(gpu: &GpuView) -> [String; 8] {
    let of_holders = |text: fn(&HolderView) -> String| shortened(&gpu.holders.iter().map(text).unique().join(","), 24);
    let total = if gpu.mem_mib > 0 { size_text(gpu.mem_mib) } else { NONE.into() };
    let to_share = left_to_share(gpu).map(|mib| format!("{} left to share", size_text(mib)));
    [
        gpu.kind.clone(),
        gpu.state.to_string(),
        gpu.use_percent.map_or(NONE.into(), |percent| format!("{percent}%")),
        format!("{}/{total}", gpu.used_mem_mib.map_or(NONE.into(), size_text)),
        of_holders(|holder| holder.task.map_or(holder.job.to_string(), |task| format!("{}_{task}", holder.job))),
        of_holders(|holder| holder.user.clone()),
        time_left(gpu).map(|left| left.map_or("no limit".into(), duration_text)).unwrap_or_default(),
        gpu.reason.clone().or(to_share).unwrap_or_default(),
    ]
}

/// Until its last holder ends. `None` if it has no holder, and `Some(None)` if one has no time limit.
fn time_left(gpu: &GpuView) -> Option<Option<u64>> {
    gpu.holders.iter().map(|holder| holder.time_left_s).max_by_key(|left| left.unwrap_or(u64::MAX))
}

/// A shared GPU has a reason only where something keeps new jobs off it.
fn left_to_share(gpu: &GpuView) -> Option<u64> {
    let taken = gpu.holders.iter().filter_map(|holder| holder.share_mib).fold(0, u64::saturating_add);
    gpu.mem_mib.checked_sub(taken).filter(|left| *left > 0 && gpu.state == GpuState::Shared && gpu.reason.is_none())
}
