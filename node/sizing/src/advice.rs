//! The request to make next, with the reason for each number in it.

use peerq_model::{
    JobState, limits,
    text::{counted, duration_text, size_text},
};
use serde::Serialize;

use crate::{
    Evidence, Run, Sample,
    phases::{IDLE_THREADS, Phases},
    text::{exact_size, percent, time_text},
    trace::{blocks, merged, quantile, seconds, spread},
};

/// A margin is its base plus the spread that was seen, up to its cap. With rounding, the caps stay under double.
const MEMORY_MARGIN: (f64, f64) = (0.15, 0.5);
const TIME_MARGIN: (f64, f64) = (0.25, 0.6);
/// The kernel's own memory for a job, and its program's pages, count against the limit but not in the peak.
const MIN_HEADROOM_MIB: f64 = 16.0;
const MIN_SLACK_S: f64 = 3.0;
/// A spread is taken over this many parts of the steady work.
const BLOCKS: usize = 8;
/// Helper threads and rounding add this much of a core to any job.
const CORE_NOISE: f64 = 0.3;

/// A request, for each node. What is `None` is unlimited, or cannot be advised.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Size {
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
    pub gpus: Option<u32>,
    pub time_limit_s: Option<u64>,
}

/// Why each part of a [`Size`] is what it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Reasons {
    pub cpus: Option<String>,
    pub mem_mib: Option<String>,
    pub gpus: Option<String>,
    pub time_limit_s: Option<String>,
}

/// How long the next run should take, with no margin.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Estimate {
    pub scale: f64,
    pub startup_s: f64,
    /// Of the run that was measured.
    pub steady_s: f64,
    pub seconds: f64,
}

#[derive(Default)]
pub(crate) struct Advice {
    pub size: Size,
    pub reasons: Reasons,
    pub estimate: Option<Estimate>,
}

impl Size {
    /// As options of `peerq submit`.
    pub fn options(&self) -> String {
        let options = [
            self.cpus.map(|cpus| format!("--cpus {cpus}")),
            self.mem_mib.map(|mib| format!("--mem {}", exact_size(mib))),
            self.gpus.filter(|gpus| *gpus > 0).map(|gpus| format!("--gpus {gpus}")),
            self.time_limit_s.map(|limit| format!("--time {}", duration_text(limit))),
        ];
        options.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    pub(crate) fn asked(evidence: &Evidence) -> Self {
        let lead = evidence.lead();
        Self {
            cpus: lead.map(|run| run.cpus),
            mem_mib: lead.map(|run| run.mem_mib),
            gpus: lead.map(|run| run.gpus.len() as u32),
            time_limit_s: evidence.time_limit_s,
        }
    }
}

impl Advice {
    pub fn of(evidence: &Evidence, scale: f64) -> Self {
        let mut advice = Self::default();
        let Some(lead) = evidence.lead() else { return advice };
        let [out_of_memory, timed_out] = [JobState::OutOfMemory, JobState::Timeout].map(|it| evidence.ended_as(it));
        if !lead.has_data() && out_of_memory.or(timed_out).is_none() {
            return advice;
        }
        advice.size = Size::asked(evidence);
        advice.size.time_limit_s = evidence.time_limit_s.map(|limit| round_time(limit as f64 * scale.max(1.0)));
        // A run that was killed at a limit may never have reached the work that needs the rest of its request.
        if out_of_memory.or(timed_out).is_none() {
            advice.size_gpus(evidence, lead);
            advice.size_cores(evidence, lead);
            advice.size_memory(evidence, lead, scale);
        }
        if let Some(run) = out_of_memory {
            let reason = format!("twice the {} that was too little", size_text(run.mem_mib));
            advice.set_memory(evidence, run.mem_mib as f64 * 2.0, reason);
        }
        match timed_out {
            Some(run) => advice.double_time(evidence.time_limit_s.map_or(run.seconds, |limit| limit as f64), scale),
            None if lead.has_data() => advice.size_time(evidence, lead, scale),
            None => {}
        }
        advice
    }

    fn size_gpus(&mut self, evidence: &Evidence, lead: &Run) {
        let (used, held) = (evidence.gpus_in_use(), lead.gpus.len() as u32);
        self.size.gpus = Some(used);
        self.reasons.gpus = match used {
            _ if held == 0 => None,
            _ if lead.gpus.iter().all(|gpu| gpu.peak_use_percent.is_none()) => {
                Some("as asked, since their use cannot be read".into())
            }
            _ => Some(format!("it used {used} of {held}")),
        };
    }

    fn size_cores(&mut self, evidence: &Evidence, lead: &Run) {
        let wanted = evidence.runs.iter().map(|run| busy_cores(run).min(run.cpus.into())).fold(0.0, f64::max);
        let sustained = Phases::steady_mean(lead).demand();
        let given = lead.cpus.max(1);
        let (cpus, reason) = if sustained >= f64::from(given) * 1.5 && evidence.max_cpus > given {
            // Many libraries start a thread for each core of the machine, so more threads are not always more work.
            let cpus = (sustained.round() as u32).min(given.saturating_mul(2)).min(evidence.max_cpus);
            (cpus, format!("{sustained:.1} threads were ready to run, and the advice at most doubles the cores"))
        } else {
            let (cpus, gpus) = ((wanted - CORE_NOISE).ceil() as u32, self.size.gpus.unwrap_or(0).min(given));
            let reason = format!("it needed {wanted:.1} cores, not counting short bursts");
            if gpus > cpus.max(1) { (gpus, "one for each GPU".into()) } else { (cpus.max(1), reason) }
        };
        (self.size.cpus, self.reasons.cpus) = (Some(cpus), Some(reason));
    }

    fn size_memory(&mut self, evidence: &Evidence, lead: &Run, scale: f64) {
        let Some(peak) = evidence.peak_mem_mib() else { return };
        let steady = Phases::of(lead).steady;
        let late = blocks(&steady[steady.len() / 2..], BLOCKS);
        let peaks = evidence.runs.iter().filter(|_| evidence.tasks > 1).filter_map(|run| run.peak_mem_mib);
        let seen = spread(late.iter().map(|block| block.mem_mib as f64)).max(spread(peaks.map(|mib| mib as f64)));
        let (margin, margin_text) = margin(MEMORY_MARGIN, seen);
        let growth = growth_mib(steady) * (scale - 1.0).max(0.0);
        let needed = peak as f64 + growth;
        let mut reason = format!("its peak of {}", size_text(peak));
        if growth > 0.0 {
            reason += &format!(", and {} if it goes on growing as it did", size_text(growth as u64));
        }
        reason += &if needed * margin < MIN_HEADROOM_MIB {
            format!(", plus the minimum margin of {MIN_HEADROOM_MIB}M")
        } else {
            format!(", plus {margin_text}")
        };
        self.set_memory(evidence, needed + (needed * margin).max(MIN_HEADROOM_MIB), reason);
    }

    fn set_memory(&mut self, evidence: &Evidence, mib: f64, reason: String) {
        let most = evidence.max_mem_mib.max(self.size.mem_mib.unwrap_or(1));
        let mib = round_memory(mib);
        self.size.mem_mib = Some(mib.min(most));
        self.reasons.mem_mib =
            Some(if mib > most { format!("the most that any node has, which is less than {reason}") } else { reason });
    }

    fn double_time(&mut self, limit_s: f64, scale: f64) {
        self.size.time_limit_s = Some(round_time(limit_s * 2.0 * scale));
        let scaled = if scale == 1.0 { String::new() } else { format!(", × {scale}") };
        self.reasons.time_limit_s = Some(format!("twice the {} that was too short{scaled}", time_text(limit_s)));
    }

    fn size_time(&mut self, evidence: &Evidence, lead: &Run, scale: f64) {
        let kept = if scale > 1.0 { format!("as asked, × {scale}") } else { "as asked".into() };
        let is_complete = evidence.ended_as(JobState::Completed).is_some();
        if !is_complete || evidence.is_resumed {
            let why = match is_complete {
                false => "only a completed run shows how long the work takes",
                true => "an earlier attempt may have done part of the work",
            };
            self.reasons.time_limit_s = Some(format!("{kept}, since {why}"));
            return;
        }
        let Phases { startup, steady, startup_s } = Phases::of(lead);
        // Bursts that had more cores than are advised will take longer.
        let cpus = f64::from(self.size.cpus.unwrap_or(lead.cpus).max(1));
        let delay = |sample: &Sample| sample.seconds() * (f64::from(sample.cpus) / cpus - 1.0).max(0.0);
        let steady_s = (evidence.longest_s() - startup_s).max(0.0) + steady.iter().map(delay).sum::<f64>();
        let startup_s = startup_s + startup.iter().map(delay).sum::<f64>();
        let estimate = Estimate { scale, startup_s, steady_s, seconds: startup_s + steady_s * scale };

        let completed = evidence.runs.iter().filter(|run| run.state == JobState::Completed);
        let (margin, margin_text) =
            margin(TIME_MARGIN, pace_spread(steady).max(spread(completed.map(|it| it.seconds))));
        let slack = estimate.seconds * margin;
        let margin_text =
            if slack < MIN_SLACK_S { format!("the minimum margin of {MIN_SLACK_S}s") } else { margin_text };
        let basis = if scale == 1.0 {
            format!("a run of {}", time_text(estimate.seconds))
        } else {
            let (startup, work, all) = (time_text(startup_s), time_text(steady_s), time_text(estimate.seconds));
            format!("{startup} of start-up and {scale} × {work} of steady work make {all}")
        };
        let tasks = counted(evidence.runs.len(), "task");
        let of_tasks = if evidence.tasks > 1 { format!(" (the longest of {tasks})") } else { String::new() };
        self.size.time_limit_s = Some(round_time(estimate.seconds + slack.max(MIN_SLACK_S)));
        self.reasons.time_limit_s = Some(format!("{basis}{of_tasks}, plus {margin_text}"));
        self.estimate = Some(estimate);
    }
}

/// The cores that a run had work for, apart from bursts.
fn busy_cores(run: &Run) -> f64 {
    if !run.has_data() {
        return run.mean_cpus().unwrap_or(0.0);
    }
    let steady = Phases::of(run).steady;
    // On a crowded machine even a light thread waits long for each turn, so peaks in their number say little.
    let part = if merged(steady).crowded_share(run.cpus).is_some() { 0.5 } else { 0.9 };
    // Threads are counted at instants, so each block takes in about a second of them.
    quantile(&blocks(steady, (seconds(steady) as usize).max(1)), part, Sample::demand)
}

/// What memory gained over the steady work, if it was still rising in every quarter of it.
fn growth_mib(steady: &[Sample]) -> f64 {
    let levels: Vec<f64> = blocks(steady, 4).iter().map(|quarter| quarter.mem_mib as f64).collect();
    let [first, .., last] = levels[..] else { return 0.0 };
    let rises = levels.len() == 4 && levels.windows(2).all(|pair| pair[1] - pair[0] >= (last * 0.02).max(2.0));
    if rises { (last - first) * 4.0 / 3.0 } else { 0.0 }
}

/// How unevenly the work went. A job that mostly sleeps shows no pace.
fn pace_spread(steady: &[Sample]) -> f64 {
    let (whole, blocks) = (merged(steady), blocks(steady, BLOCKS));
    spread(blocks.iter().map(|block| match () {
        () if whole.gpu_percent() >= IDLE_THREADS * 100.0 => block.gpu_percent(),
        () if whole.blocked > whole.cpus => block.io_mib_per_s.into(),
        () if whole.demand() >= IDLE_THREADS => block.cpus.into(),
        () => 1.0,
    }))
}

fn margin((base, cap): (f64, f64), seen: f64) -> (f64, String) {
    let margin = (base + seen).min(cap);
    let capped = if base + seen > cap { ", capped" } else { "" };
    (margin, format!("{} ({} and a spread of {}{capped})", percent(margin), percent(base), percent(seen)))
}

/// Up, by an eighth at most.
fn round_memory(mib: f64) -> u64 {
    let mib = (mib.ceil() as u64).clamp(1, limits::MEMORY_MIB);
    mib.next_multiple_of((1 << mib.ilog2() >> 3).max(1))
}

/// Up, by a tenth at most, to a time that is written with two units.
fn round_time(seconds: f64) -> u64 {
    let seconds = (seconds.ceil() as u64).clamp(1, limits::TIME_LIMIT.end().as_secs());
    seconds.next_multiple_of(match seconds {
        ..100 => 1,
        100..600 => 10,
        600..6000 => 60,
        6000..86_400 => 600,
        _ => 3600,
    })
}
