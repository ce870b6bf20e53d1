//! What else a job's owner should know: changes to the job that no request can make.

use peerq_model::{
    JobState,
    text::{counted, size_text},
};

use crate::{
    Bottleneck, Evidence, Run,
    bottleneck::{BUSY_GPU_PERCENT, MANY_SHORT_JOBS},
    phases::{IDLE_THREADS, Phases},
    text::{percent, time_text},
    trace::{merged, seconds},
};

/// Preparation that takes this part of a run is worth a job of its own.
const LONG_PREPARATION: f64 = 0.25;
const LONG_WAIT_S: f64 = 60.0;

pub(crate) fn findings(evidence: &Evidence, bottleneck: Bottleneck, scale: f64) -> Vec<String> {
    let mut findings = vec![checkpoints(evidence), scheduling(evidence, bottleneck)];
    if let Some(lead) = evidence.lead().filter(|lead| lead.has_data()) {
        findings.extend([idle_gpus(evidence, lead), more_gpus(lead, bottleneck), preparation(lead, scale)]);
        findings.extend([idle_nodes(evidence), crowding(lead), partial(evidence)]);
    }
    findings.into_iter().flatten().collect()
}

fn checkpoints(evidence: &Evidence) -> Option<String> {
    let notice_s = ((evidence.ended_as(JobState::Timeout)?.seconds / 5.0) as u64).clamp(1, 120);
    Some(if evidence.has_signal {
        "It ran out of time after its signal. If it saves a checkpoint then, --requeue lets it go on from there.".into()
    } else {
        format!(
            "It ran out of time. Have it save a checkpoint on a signal, and add --signal USR1@{notice_s} --requeue, so \
             that a limit which is too short loses no work."
        )
    })
}

fn scheduling(evidence: &Evidence, bottleneck: Bottleneck) -> Option<String> {
    let Evidence { jobs_alike, waited_s, .. } = *evidence;
    if jobs_alike >= MANY_SHORT_JOBS {
        Some(format!(
            "These {jobs_alike} short jobs should be one array (--array 1-{jobs_alike}), which is submitted once."
        ))
    } else if bottleneck == Bottleneck::Scheduling {
        Some("Tasks this short spend much of their time starting up. Give each one several inputs.".into())
    } else {
        let has_ended = evidence.lead().is_some_and(|lead| lead.state.is_final());
        (has_ended && waited_s > LONG_WAIT_S.max(evidence.longest_s())).then(|| {
            let waited = time_text(waited_s);
            format!("It waited {waited}, longer than it ran. A smaller request with a time limit can start sooner.")
        })
    }
}

fn idle_gpus(evidence: &Evidence, lead: &Run) -> Option<String> {
    let (held, used) = (lead.gpus.len() as u32, evidence.gpus_in_use());
    let filled = lead.gpus.iter().filter(|gpu| gpu.is_idle()).filter_map(|gpu| gpu.peak_mem_mib).max();
    let filled =
        filled.filter(|mib| *mib >= 1024).map(|mib| format!(" An idle one had {} in its memory.", size_text(mib)));
    let remedy =
        if used == 0 { "Check that the program finds its GPU, or ask for none." } else { "More GPUs would not help." };
    (used < held)
        .then(|| format!("It held {} and used {used}. {remedy}{}", counted(held, "GPU"), filled.unwrap_or_default()))
}

fn more_gpus(lead: &Run, bottleneck: Bottleneck) -> Option<String> {
    let busy = lead.gpu_percent(Phases::steady_mean(lead).gpus.iter().map(|gpu| gpu.use_percent))?;
    let cause = match bottleneck {
        Bottleneck::Cpu => "the CPU; add workers that feed them",
        Bottleneck::Io => "storage; copy the data to local scratch (--tmp)",
        _ => "something else",
    };
    (busy < BUSY_GPU_PERCENT)
        .then(|| format!("More or faster GPUs would not help: the ones it has are waiting for {cause}."))
}

fn preparation(lead: &Run, scale: f64) -> Option<String> {
    lead.mean_gpu_percent()?;
    let Phases { startup, steady, startup_s } = Phases::of(lead);
    let (before, part) = (merged(startup), startup_s / (startup_s + seconds(steady) * scale));
    (part >= LONG_PREPARATION && before.demand() + f64::from(before.blocked) >= 2.0 * IDLE_THREADS).then(|| {
        format!(
            "It prepared on the CPU for {}, {} of the run, while its GPUs waited. Make that a job of its own with no \
             GPU, and start this one with --after-ok.",
            time_text(startup_s),
            percent(part)
        )
    })
}

fn idle_nodes(evidence: &Evidence) -> Option<String> {
    let is_idle =
        |run: &&Run| run.has_data() && run.gpus_in_use() == 0 && run.trace.whole().demand() < IDLE_THREADS / 4.0;
    let idle = evidence.runs.iter().skip(1).filter(is_idle).count();
    (evidence.is_gang() && idle > 0).then(|| {
        let nodes = evidence.nodes;
        format!("It did nothing on {idle} of its {nodes} nodes. The script runs on the first; steps can use the rest.")
    })
}

fn crowding(lead: &Run) -> Option<String> {
    let share = percent(Phases::steady_mean(lead).crowded_share(lead.cpus)?);
    Some(format!(
        "It got {share} of the CPU time that it could have used, as its node was crowded. It may run faster elsewhere."
    ))
}

fn partial(evidence: &Evidence) -> Option<String> {
    let finding = "It has not completed, so the rest of its work may need more than was seen.";
    evidence.ended_as(JobState::Completed).is_none().then(|| finding.into())
}
