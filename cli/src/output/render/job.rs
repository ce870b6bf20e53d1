//! One job in full, with its attempts and steps.

use itertools::Itertools;
use jiff::Timestamp;
use peerq_api::{AttemptView, JobDetails, UsageView};
use peerq_model::{
    MemRate, Used,
    text::{counted, duration_text, listed, size_text},
};
use peerq_sizing::time_text;

use super::jobs::{elapsed, id, local_time, task_counts};
use crate::output::table::{NONE, Table, shortened};

/// A command line may have a megabyte. The JSON has all of it.
const SHOWN_COMMAND_CHARS: usize = 2000;

pub fn job(details: &JobDetails) -> String {
    let (mut parts, all) = (vec![fields(details)], &details.attempts);
    // The fields already describe a lone attempt, and `peerq jobs ID` lists an array's tasks.
    if details.job.array.is_none() {
        let is_described = all.len() <= 1 && (all.is_empty() || details.job.state.is_final());
        parts.extend((!is_described).then(|| attempts(details)));
        parts.extend(all.iter().any(|attempt| !attempt.steps.is_empty()).then(|| steps(all)));
    }
    parts.join("\n")
}

/// As it would be typed into a shell.
pub fn command_line(words: &[String]) -> String {
    let quoted = |word: &String| {
        let is_plain = |letter: char| letter.is_alphanumeric() || "%+,-./:=@_".contains(letter);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.clone()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    words.iter().map(quoted).join(" ")
}

fn fields(JobDetails { job, command, has_script, .. }: &JobDetails) -> String {
    let mut table = Table::plain();
    table.field("Job", format_args!("{} ({})", id(job), job.name));
    table.field("User", &job.user);
    table.optional_field("Account", job.account.as_ref());
    table.optional_field("Partition", job.partition.as_ref());
    table.optional_field("QOS", job.qos.as_ref());
    table.optional_field("Comment", job.comment.as_ref());
    let line = command.as_deref().filter(|words| !words.is_empty()).map(command_line);
    table.optional_field("Command", line.map(|line| shortened(&line, SHOWN_COMMAND_CHARS)));
    let has_script = *has_script && command.is_some();
    table.optional_field("Script", has_script.then(|| format!("`peerq show {} --script` prints it", job.id)));
    table.optional_field("Rerun of", job.rerun_of);
    table.field("State", job.state);
    table.optional_field("Reason", job.reason.as_ref());
    let cancellers = job.array.iter().flat_map(|array| &array.cancellers);
    let of_tasks = listed(cancellers.filter_map(|it| match it.tasks? {
        (first, last) if first == last => Some(format!("{} (task {first})", it.user)),
        (first, last) => Some(format!("{} (tasks {first}-{last})", it.user)),
    }));
    table.optional_field("Cancelled by", Some(of_tasks).filter(|it| !it.is_empty()).or(job.cancelled_by.clone()));
    table.optional_field("Exit code", job.exit_code);
    if let Some(array) = &job.array {
        table.field("Tasks", format_args!("{}: {}", shortened(&array.indices.to_string(), 60), task_counts(array)));
        let range =
            |(first, last): &(u32, u32)| if first == last { first.to_string() } else { format!("{first}-{last}") };
        let ranges = array.unsuccessful.iter().map(range);
        table.optional_field("Not completed", (!array.unsuccessful.is_empty()).then(|| listed(ranges)));
    }
    table.optional_field("Nodes", (!job.nodes.is_empty()).then(|| listed(&job.nodes)));
    table.optional_field("Attempt", (job.attempt > 1).then_some(job.attempt));
    table.optional_field("Retries", (job.retries > 0).then(|| format!("up to {}", job.retries)));
    let asked = [
        (job.node_count > 1).then(|| counted(job.node_count, "node")),
        job.cpus.map(|cpus| counted(cpus, "core")),
        job.mem_mib.map(|mib| size_text(mib) + " of memory"),
        job.mem_rate.map(|rate| match rate {
            MemRate::PerCpu(mib) => size_text(mib) + " of memory per core",
            MemRate::PerGpu(mib) => size_text(mib) + " of memory per GPU",
            MemRate::WholeNode => "all of a node's memory".into(),
        }),
        (job.gpus > 0)
            .then(|| counted(job.gpus, format!("{} GPU", job.gpu_type.as_deref().unwrap_or_default()).trim())),
        job.gpu_mem_mib.map(|mib| format!("{} or more per GPU", size_text(mib))),
        job.gpu_share_mib.map(|mib| format!("a share of {}", size_text(mib))),
        job.tmp_mib.map(|mib| size_text(mib) + " of scratch"),
        job.time_limit_s.map(duration_text),
        (job.priority != 0).then(|| format!("priority {}", job.priority)),
        job.preemptible.then(|| "preemptible".into()),
        (!job.on.is_empty()).then(|| format!("on {}", shortened(&job.on.join(","), 60))),
        (!job.not_on.is_empty()).then(|| format!("not on {}", shortened(&job.not_on.join(","), 60))),
    ];
    table.optional_field("Asked for", Some(listed(asked.iter().flatten())).filter(|asked| !asked.is_empty()));
    let given = job.given_cpus.zip(job.given_mem_mib).map(|(cpus, mib)| {
        let gpus = (job.gpus > 0).then(|| counted(job.gpus, "GPU"));
        let all = listed([counted(cpus, "core"), size_text(mib) + " of memory"].into_iter().chain(gpus));
        match job.node_count {
            ..2 => all,
            count if job.exclusive => format!("every core and GPU of {}", counted(count, "node")),
            _ => all + " on its first node",
        }
    });
    table.optional_field("Given", given);
    table.field("Submitted", format_args!("{} on {}", local_time(job.submitted_ms), job.origin));
    table.optional_field("Started", job.started_ms.map(local_time));
    table.optional_field("Ended", job.ended_ms.map(local_time));
    table.optional_field("Run time", elapsed(job, Timestamp::now()));
    job.usage.iter().for_each(|usage| add_usage(&mut table, usage));
    table.field("Folder", &job.workdir);
    table.optional_field("Output", job.output.as_ref());
    table.optional_field("Errors", job.error.as_ref());
    let if_lost = match job.may_rerun {
        false => "it is not run again".into(),
        true if job.pinned => "wait (for now, because too few of the nodes that store this job are up)".into(),
        true => format!("{}, with a lease of {}", job.on_lost, duration_text(job.lease_s)),
    };
    table.optional_field("If lost", (!job.state.is_final()).then_some(if_lost));
    table.to_string()
}

fn add_usage(table: &mut Table, usage: &UsageView) {
    let size = |bytes: u64| size_text(bytes.div_ceil(1 << 20));
    let time = |ms| if ms < 60_000 { format!("{:.2}s", ms as f64 / 1e3) } else { duration_text(ms / 1000) };
    table.optional_field("CPU time", usage.cpu_time_ms.map(time));
    table.optional_field("Peak memory", usage.peak_mem_mib.map(size_text));
    let io = usage.read_bytes.zip(usage.written_bytes);
    table.optional_field("Disk", io.map(|(read, written)| format!("{} read, {} written", size(read), size(written))));
    for gpu in &usage.gpus {
        let readings = [
            gpu.mean_use_percent.map(|mean| format!("{mean}% used")),
            gpu.peak_mem_mib.map(|mib| format!("peak {}", size_text(mib))),
        ];
        let readings = Some(listed(readings.iter().flatten())).filter(|text| !text.is_empty());
        table.field("GPU", format_args!("{}: {}", gpu.uuid, readings.as_deref().unwrap_or("not measured")));
    }
}

fn attempts(details: &JobDetails) -> String {
    let mut table =
        Table::new(&["ATTEMPT", "NODE", "STATE", "STARTED", "TIME", "CORES", "MEMORY", "GPUS", "GPU USE", "NOTE"]);
    for attempt in &details.attempts {
        let span_ms = attempt.ended_ms.saturating_sub(attempt.started_ms);
        let percents = attempt.gpus.iter().filter_map(|gpu| gpu.mean_use_percent).map(|it| format!("{it:.0}%"));
        table.row([
            attempt.attempt.to_string(),
            attempt.node.clone(),
            match (attempt.placeholder, attempt.requeued) {
                (true, _) => NONE.into(),
                (_, true) => "requeued".into(),
                _ => attempt.state.to_string(),
            },
            local_time(attempt.started_ms),
            time_text(span_ms as f64 / 1e3),
            cores(&attempt.usage, span_ms, attempt.cpus),
            format!("{}/{}", peak_memory(&attempt.usage), size_text(attempt.mem_mib)),
            attempt.gpu_type.as_ref().map(|kind| format!("{kind}:{}", attempt.gpus.len())).unwrap_or_default(),
            listed(percents),
            shortened(attempt.reason.as_deref().filter(|_| !attempt.placeholder).unwrap_or_default(), 80),
        ]);
    }
    let earlier =
        details.has_earlier_attempts.then(|| format!("`peerq history {}` has earlier ones.\n", id(&details.job)));
    table.to_string() + &earlier.unwrap_or_default()
}

fn steps(attempts: &[AttemptView]) -> String {
    let mut table =
        Table::new(&["STEP", "NAME", "ATTEMPT", "NODE", "EXIT", "STARTED", "TIME", "RANKS", "CORES", "MEMORY", "GPUS"]);
    let all = attempts.iter().flat_map(|attempt| attempt.steps.iter().map(move |step| (attempt, step)));
    let has_several = attempts.iter().any(|attempt| attempt.attempt > 1);
    for (attempt, step) in all.sorted_by_key(|(attempt, step)| (attempt.attempt, step.step)) {
        let span_ms = step.ended_ms.saturating_sub(step.started_ms);
        table.row([
            step.step.to_string(),
            shortened(&step.name, 24),
            if has_several { attempt.attempt.to_string() } else { String::new() },
            attempt.node.clone(),
            step.exit_code.map_or(NONE.into(), |code| code.to_string()),
            local_time(step.started_ms),
            time_text(span_ms as f64 / 1e3),
            step.ranks.to_string(),
            cores(&step.usage, span_ms, step.cpus),
            peak_memory(&step.usage),
            if step.gpus > 0 { step.gpus.to_string() } else { String::new() },
        ]);
    }
    let more: u64 = attempts.iter().map(|attempt| u64::from(attempt.more_steps)).sum();
    let more = (more > 0).then(|| format!("and {} that the record does not list\n", counted(more, "more step")));
    table.to_string() + &more.unwrap_or_default()
}

/// Used, and given.
fn cores(used: &Used, span_ms: u64, given: u32) -> String {
    let mean = used.cpu_ms.map_or(NONE.into(), |ms| format!("{:.1}", ms as f64 / span_ms.max(1) as f64));
    format!("{mean}/{given}")
}

fn peak_memory(used: &Used) -> String {
    used.peak_mem_mib.map_or(NONE.into(), size_text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_line_can_be_pasted_into_a_shell() {
        let words = ["./fit.py", "--lr=3e-4", "", "two words", "it's", "$HOME"].map(String::from);
        assert_eq!(command_line(&words), r"./fit.py --lr=3e-4 '' 'two words' 'it'\''s' '$HOME'");
    }
}
