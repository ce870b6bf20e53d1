//! Moving a job off its GPUs so that they can be lent, and back. Only NVML's word counts for "off".

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use peerq_gpu::{Gpu, Process, Vendor};
use peerq_placement::{
    model::ClaimId,
    policy::{listed, size_text},
};
use peerq_supervisor::protocol::Command;
use tokio::time::sleep;

use super::{
    Answer, Over, REPEAT_INTERVAL, ask, freeze, read,
    tool::{self, State, Tool},
};
use crate::{devices, node::Node};

const MAX_PROCESSES: usize = 256;
/// Host memory left over for what the job allocates during the copy.
const MEMORY_MARGIN_MIB: u64 = 64;
/// The job is charged for the kernel's page tables too, which take 8 bytes for each 4 KiB. This allows five times that.
const BYTES_PER_KERNEL_BYTE: u64 = 100;
const CLEARING_LIMIT: Duration = Duration::from_secs(5);
const CLEARING_POLL: Duration = Duration::from_millis(100);
const NOTE_PREFIX: &str = "checkpoint-";

/// Each process's GPU memory in MiB, by its pid. It is stored before the first lock, for the daemon may restart.
type Moved = BTreeMap<u32, u64>;

/// Leaves the job frozen and off its GPUs. On an inner error it may be half way, and needs [`restore`].
pub(super) async fn vacate(node: &Node, claim: ClaimId) -> Result<Result<(), String>, Over> {
    let (allocation, is_frozen) = read(node, claim, |attempt| (attempt.allocation.clone(), attempt.is_frozen))?;
    let tool = node.suspensions.borrow().tool.clone();
    let tool = match tool {
        None => return Ok(Err(format!("{} has no {}", node.name(), tool::NAME))),
        Some(_) if allocation.share_mib.is_some() => return Ok(Err("it shares its GPU".into())),
        Some(_) if is_frozen => return Ok(Err("it was frozen for want of a lease".into())),
        Some(tool) => tool,
    };
    let look = async || processes_on(&devices::look_afresh(node, &allocation.gpus).await?);
    let measure = async || {
        let moved = to_move(node, claim, &look().await?)?;
        check_fit(node, claim, &moved, allocation.mem_mib).await.map(|()| moved)
    };
    let checkpointed = async {
        let locked = measure().await?;
        lock(node, claim, &tool, &locked).await?;
        // It could allocate until it was locked, and a copy that does not fit would kill it.
        let mut moved = measure().await?;
        moved.retain(|pid, _| locked.contains_key(pid));
        for (pid, mib) in moved {
            tool.checkpoint(pid, mib).await?;
        }
        let latest = Instant::now() + CLEARING_LIMIT;
        while !look().await?.is_empty() && Instant::now() < latest {
            sleep(CLEARING_POLL).await;
        }
        Ok(())
    };
    if let Err(cause) = checkpointed.await {
        return Ok(Err(cause));
    }
    // Until it is frozen, another of its processes could still open a GPU.
    freeze(node, claim).await?;
    Ok(look().await.and_then(|left| match listed(left.iter().map(|process| process.pid.to_string())) {
        pids if pids.is_empty() => Ok(()),
        pids => Err(format!("the driver still shows process {pids} after the checkpoint")),
    }))
}

/// Undoes whatever part of [`vacate`] was done to a job, which must be thawed.
pub(super) async fn restore(node: &Node, claim: ClaimId) -> Result<Result<(), String>, Over> {
    let noted = node.store.borrow().note::<Moved>(&note_name(claim));
    let moved = match noted {
        Ok(Some(moved)) => moved,
        Ok(None) => return Ok(Ok(())),
        Err(error) => return Ok(Err(error.to_string())),
    };
    let tool = node.suspensions.borrow().tool.clone();
    let Some(tool) = tool else { return Ok(Err(format!("{} no longer has {}", node.name(), tool::NAME))) };
    let lacks_lease = || read(node, claim, |attempt| attempt.is_frozen);
    loop {
        // The tool needs the process to run.
        while lacks_lease()? {
            sleep(REPEAT_INTERVAL).await;
        }
        let restored = move_back(node, claim, &tool, &moved).await;
        if restored.is_ok() {
            // A note that stays only costs the next resume a look at each state.
            drop(node.store.borrow().remove_notes(|name| name == note_name(claim)));
        }
        if restored.is_ok() || !lacks_lease()? {
            return Ok(restored);
        }
    }
}

fn processes_on(gpus: &[Gpu]) -> Result<Vec<Process>, String> {
    let processes = |gpu: &Gpu| match (&gpu.reading.processes, gpu.vendor) {
        (_, Vendor::Amd | Vendor::Declared) => Err("only a GPU that NVML finds can be lent".to_string()),
        _ if gpu.mig_parent.is_some() => Err("a MIG instance cannot be lent".into()),
        (None, _) => Err(format!("the driver does not say what runs on {}", gpu.uuid)),
        (Some(processes), _) => Ok(processes.clone()),
    };
    let all = gpus.iter().map(processes).collect::<Result<Vec<_>, _>>()?;
    Ok(all.into_iter().flatten().filter(|process| !process.graphics_only).collect())
}

fn to_move(node: &Node, claim: ClaimId, processes: &[Process]) -> Result<Moved, String> {
    let mut moved = Moved::new();
    for process in processes {
        if !is_in_job(node, claim, process.pid) {
            return Err(format!("process {}, which is not the job's, is on its GPU", process.pid));
        }
        let mib = process.memory_mib.ok_or("the driver does not say how much GPU memory the job has")?;
        let sum = moved.entry(process.pid).or_default();
        *sum = sum.saturating_add(mib);
    }
    if moved.len() > MAX_PROCESSES {
        return Err(format!("it has over {MAX_PROCESSES} processes on its GPUs"));
    }
    Ok(moved)
}

async fn check_fit(node: &Node, claim: ClaimId, moved: &Moved, limit_mib: u64) -> Result<(), String> {
    let weigh = Command::Weigh { run: claim.0 };
    let held_mib = ask(node, claim, &weigh, |answer| match answer {
        Answer::Weighed { held_bytes } => Some(held_bytes >> 20),
        _ => None,
    });
    let held_mib = held_mib.await.map_err(|Over| "it has ended")?;
    let sum_mib = moved.values().fold(held_mib, |sum, mib| sum.saturating_add(*mib));
    let needed_mib = sum_mib.saturating_add(MEMORY_MARGIN_MIB + sum_mib / BYTES_PER_KERNEL_BYTE);
    if !moved.is_empty() && needed_mib > limit_mib {
        // Sizes are shown rounded down to a tenth of a GiB, and this one must be enough when it is asked for.
        let rounding_mib = if needed_mib > 1024 { 1024_u64.div_ceil(10) } else { 0 };
        let (needed, limit) = (size_text(needed_mib.saturating_add(rounding_mib)), size_text(limit_mib));
        return Err(format!("with its GPU memory it would need {needed} of memory, and its --mem is {limit}"));
    }
    Ok(())
}

/// All are locked before any is checkpointed, since one rank's queued work may wait on another's.
async fn lock(node: &Node, claim: ClaimId, tool: &Tool, moved: &Moved) -> Result<(), String> {
    let live: Vec<String> = node.peer.borrow().runner().running().map(|attempt| note_name(attempt.claim)).collect();
    drop(node.store.borrow().remove_notes(|name| name.starts_with(NOTE_PREFIX) && !live.iter().any(|it| it == name)));
    node.store.borrow().set_note(&note_name(claim), moved).map_err(|error| error.to_string())?;
    for pid in moved.keys() {
        tool.lock(*pid).await?;
    }
    Ok(())
}

async fn move_back(node: &Node, claim: ClaimId, tool: &Tool, moved: &Moved) -> Result<(), String> {
    let mut locked = Vec::new();
    // One may have ended since, and its pid be another's.
    for (pid, mib) in moved.iter().filter(|(pid, _)| is_in_job(node, claim, **pid)) {
        let state = tool.state(*pid).await?;
        if state == State::Checkpointed {
            tool.restore(*pid, *mib).await?;
        }
        locked.extend((state != State::Running).then_some(*pid));
    }
    for pid in locked {
        tool.unlock(pid).await?;
    }
    Ok(())
}

fn is_in_job(node: &Node, claim: ClaimId, pid: u32) -> bool {
    let supervisor = node.supervisor.borrow();
    peerq_supervisor::run_of(pid, supervisor.handles.get(&claim).map(|handle| (claim.0, handle))).is_some()
}

fn note_name(claim: ClaimId) -> String {
    format!("{NOTE_PREFIX}{}", claim.0)
}
