//! Whose processes are on each GPU: what jobs use, who is over a share, and who is no job at all.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use peerq_gpu::{Gpu, Process};
use peerq_placement::{
    Attempt, Runner,
    model::{ClaimId, GpuId, GpuUsage},
    policy::{listed, size_text},
};
use peerq_sizing::GpuSample;
use peerq_supervisor::protocol::{Cause, Command, Handle};

use crate::users::Users;

/// A job that is over its share has this long to come back under it.
const SHARE_GRACE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Tenants {
    tallies: BTreeMap<(ClaimId, GpuId), Tally>,
    /// Remembered, because a process that has just died can no longer be traced to its job.
    owners: BTreeMap<u32, ClaimId>,
    foreign: BTreeMap<GpuId, String>,
}

#[derive(Default)]
struct Tally {
    use_sum: u64,
    use_samples: u64,
    peak_mib: Option<u64>,
    over_share_since: Option<Instant>,
    latest: GpuSample,
}

impl Tenants {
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
        self.tallies.retain(|(claim, _), _| handles.contains_key(claim));
        let mut orders = Vec::new();
        for gpu in gpus {
            let id = GpuId::of(&gpu.uuid);
            let holders =
                runner.running().filter(|it| it.allocation.gpus.contains(&id) && handles.contains_key(&it.claim));
            let holders: Vec<&Attempt> = holders.collect();
            // What is read while a job is suspended may be a borrower's.
            let awake = holders.iter().filter(|attempt| attempt.pause.is_none());
            orders.extend(awake.filter_map(|attempt| self.tally(gpu, attempt)));
            // Where the driver does not say, what was last known stands.
            let Some(processes) = &gpu.reading.processes else { continue };
            let is_holders =
                |process: &Process| holders.iter().any(|it| self.owners.get(&process.pid) == Some(&it.claim));
            let strangers = listed(
                processes.iter().filter(|it| !it.graphics_only && !is_holders(it)).map(|it| describe(it, users)),
            );
            if strangers.is_empty() {
                self.foreign.remove(&id);
            } else {
                self.foreign.insert(id, strangers);
            }
        }
        orders
    }

    pub fn foreign(&self, gpu: GpuId) -> Option<String> {
        self.foreign.get(&gpu).cloned()
    }

    pub fn latest(&self, claim: ClaimId, gpu: GpuId) -> GpuSample {
        self.tallies.get(&(claim, gpu)).map(|tally| tally.latest).unwrap_or_default()
    }

    pub fn take_usage(&mut self, claim: ClaimId, uuid: &str) -> GpuUsage {
        let tally = self.tallies.remove(&(claim, GpuId::of(uuid))).unwrap_or_default();
        let mean_use_percent = tally.use_sum.checked_div(tally.use_samples).map(|mean| mean as u8);
        GpuUsage { uuid: uuid.into(), mean_use_percent, peak_mem_mib: tally.peak_mib }
    }

    fn tally(&mut self, gpu: &Gpu, attempt: &Attempt) -> Option<Command> {
        let (run, reading) = (attempt.claim.0, &gpu.reading);
        let own = reading.processes.as_ref().and_then(|processes| {
            let own = processes.iter().filter(|process| self.owners.get(&process.pid) == Some(&attempt.claim));
            own.map(|process| process.memory_mib).sum::<Option<u64>>()
        });
        let tally = self.tallies.entry((attempt.claim, GpuId::of(&gpu.uuid))).or_default();
        let Some(share_mib) = attempt.allocation.share_mib else {
            // The whole GPU's readings are the job's own only while it has the GPU to itself.
            let mem_mib = own.filter(|mib| *mib > 0).or(reading.memory_used_mib);
            tally.peak_mib = tally.peak_mib.max(mem_mib);
            // Use is a mean over the moments before, so the first reading may be the previous job's.
            let percent = reading.use_percent.filter(|_| tally.use_samples > 0);
            tally.latest = GpuSample { use_percent: percent.map(Into::into), peak_percent: percent, mem_mib };
            tally.use_sum += u64::from(reading.use_percent.unwrap_or(0));
            tally.use_samples += u64::from(reading.use_percent.is_some());
            return None;
        };
        (tally.peak_mib, tally.latest.mem_mib) = (tally.peak_mib.max(own), own);
        if own? <= share_mib {
            tally.over_share_since = None;
            return None;
        }
        let excess = format!("{} of GPU memory, over its share of {}", size_text(own?), size_text(share_mib));
        let Some(since) = tally.over_share_since else {
            tally.over_share_since = Some(Instant::now());
            let text = format!(
                "peerq: warning: the job uses {excess}, and is ended in {} s unless it frees some",
                SHARE_GRACE.as_secs()
            );
            return Some(Command::Note { run, text });
        };
        (since.elapsed() >= SHARE_GRACE).then(|| {
            tally.over_share_since = Some(Instant::now());
            let reason = format!("it used {excess}; ask for a larger --gpu-share");
            Command::Stop {
                run,
                line: Some(format!("peerq: the job is ended: {reason}")),
                cause: Cause::Policy(reason),
            }
        })
    }
}

fn describe(process: &Process, users: &Users) -> String {
    let command = process.command.as_ref().map(|command| format!(" ({command})")).unwrap_or_default();
    let user = process.uid.map(|uid| format!(" of user {}", users.known_name(uid))).unwrap_or_default();
    format!("PID {}{command}{user}", process.pid)
}
