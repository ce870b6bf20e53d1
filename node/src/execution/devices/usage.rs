//! Whose processes are on each GPU: what jobs use, who is over a share, and who is no job at all.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use peerq_gpu::{Gpu, Process};
use peerq_model::{
    ClaimId, GpuId, GpuUsage,
    text::{listed, size_text},
};
use peerq_placement::{Attempt, Runner};
use peerq_sizing::GpuSample;
use peerq_supervisor::protocol::{Command, Handle};

use crate::{execution::supervisor::stop_for_policy, system::users::Users};

/// A job that is over its share has this long to come back under it.
const SHARE_GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct GpuUsageTracker {
    totals: BTreeMap<(ClaimId, GpuId), Totals>,
    /// Remembered, because a process that has just died can no longer be traced to its job.
    owners: BTreeMap<u32, ClaimId>,
    foreign: BTreeMap<GpuId, String>,
}

#[derive(Default)]
struct Totals {
    use_sum: u64,
    use_samples: u64,
    peak_mib: Option<u64>,
    over_share_since: Option<Instant>,
    latest: GpuSample,
}

impl GpuUsageTracker {
    /// Takes one round of readings, and returns what to do about the jobs that are over their shares.
    pub fn sample(
        &mut self,
        gpus: &[Gpu],
        runner: &Runner,
        handles: &BTreeMap<ClaimId, Handle>,
        users: &Users,
    ) -> Vec<Command> {
        let owner = |process: &Process| {
            let live = peerq_supervisor::run_of(process.pid, handles.iter().map(|(claim, handle)| (claim.0, handle)));
            let former = || self.owners.get(&process.pid).copied().filter(|_| process.uid.is_none());
            Some((process.pid, live.map(ClaimId).or_else(former)?))
        };
        self.owners = gpus.iter().flat_map(|gpu| gpu.reading.processes.iter().flatten()).filter_map(owner).collect();
        self.totals.retain(|(claim, _), _| handles.contains_key(claim));
        let mut commands = Vec::new();
        for gpu in gpus {
            let id = GpuId::of(&gpu.uuid);
            let holders =
                runner.running().filter(|it| it.allocation.gpus.contains(&id) && handles.contains_key(&it.claim));
            let holders: Vec<&Attempt> = holders.collect();
            // What is read while a job is suspended may be a borrower's, unless it is parked, and so has lent no GPU.
            let awake = holders.iter().filter(|attempt| attempt.pause.is_none() || attempt.is_parked());
            commands.extend(awake.filter_map(|attempt| self.record(gpu, attempt)));
            // Where the driver does not say, what was last known stands.
            let Some(processes) = &gpu.reading.processes else { continue };
            let is_holders =
                |process: &Process| holders.iter().any(|it| self.owners.get(&process.pid) == Some(&it.claim));
            let others = processes.iter().filter(|it| !it.graphics_only && !is_holders(it));
            self.foreign.insert(id, listed(others.map(|it| describe(it, users))));
        }
        commands
    }

    pub fn foreign(&self, gpu: GpuId) -> Option<String> {
        self.foreign.get(&gpu).filter(|others| !others.is_empty()).cloned()
    }

    pub fn latest(&self, claim: ClaimId, gpu: GpuId) -> GpuSample {
        self.totals.get(&(claim, gpu)).map(|totals| totals.latest).unwrap_or_default()
    }

    pub fn take_usage(&mut self, claim: ClaimId, uuid: &str) -> GpuUsage {
        let totals = self.totals.remove(&(claim, GpuId::of(uuid))).unwrap_or_default();
        let mean_use_percent = totals.use_sum.checked_div(totals.use_samples).map(|mean| mean as u8);
        GpuUsage { uuid: uuid.into(), mean_use_percent, peak_mem_mib: totals.peak_mib }
    }

    fn record(&mut self, gpu: &Gpu, attempt: &Attempt) -> Option<Command> {
        let (run, reading) = (attempt.claim.0, &gpu.reading);
        let own = reading.processes.as_ref().and_then(|processes| {
            let own = processes.iter().filter(|process| self.owners.get(&process.pid) == Some(&attempt.claim));
            own.map(|process| process.memory_mib).sum::<Option<u64>>()
        });
        let totals = self.totals.entry((attempt.claim, GpuId::of(&gpu.uuid))).or_default();
        let Some(share_mib) = attempt.allocation.share_mib else {
            // The whole GPU's readings are the job's own only while it has the GPU to itself.
            let mem_mib = own.filter(|mib| *mib > 0).or(reading.memory_used_mib);
            totals.peak_mib = totals.peak_mib.max(mem_mib);
            // Use is a mean over the moments before, so the first reading may be the previous job's.
            let percent = reading.use_percent.filter(|_| totals.use_samples > 0);
            totals.latest = GpuSample { use_percent: percent.map(Into::into), peak_percent: percent, mem_mib };
            totals.use_sum += u64::from(reading.use_percent.unwrap_or(0));
            totals.use_samples += u64::from(reading.use_percent.is_some());
            return None;
        };
        (totals.peak_mib, totals.latest.mem_mib) = (totals.peak_mib.max(own), own);
        if own? <= share_mib {
            totals.over_share_since = None;
            return None;
        }
        let excess = format!("{} of GPU memory, over its share of {}", size_text(own?), size_text(share_mib));
        let Some(since) = totals.over_share_since else {
            totals.over_share_since = Some(Instant::now());
            let grace = SHARE_GRACE.as_secs();
            let text = format!("peerq: warning: the job uses {excess}, and is ended in {grace} s unless it frees some");
            return Some(Command::Note { run, text });
        };
        (since.elapsed() >= SHARE_GRACE).then(|| {
            totals.over_share_since = Some(Instant::now());
            stop_for_policy(attempt.claim, format!("it used {excess}; ask for a larger --gpu-share"))
        })
    }
}

fn describe(process: &Process, users: &Users) -> String {
    let command = process.command.as_ref().map(|command| format!(" ({command})")).unwrap_or_default();
    let user = process.uid.map(|uid| format!(" of user {}", users.known_name(uid))).unwrap_or_default();
    format!("PID {}{command}{user}", process.pid)
}
