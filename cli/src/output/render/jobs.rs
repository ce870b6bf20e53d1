//! The job list, one job in full, why it waits, and a dry run.

use jiff::{Timestamp, tz::TimeZone};
use peerq_api::{ArrayView, JobView, UsageView, WhyView};
use peerq_model::{
    JobState, MemRate,
    text::{counted, duration_text, listed, size_text},
};
use serde_json::Value;

use crate::output::table::{NONE, Table, shortened};

pub fn jobs(jobs: &[JobView]) -> Table {
    let mut table = Table::new(&["ID", "NAME", "USER", "STATE", "TIME", "GPUS", "NODES", "NOTE"]);
    add_jobs(&mut table, jobs);
    table
}

/// Adds to the table of [`jobs`], so that a long list is never held whole.
pub fn add_jobs(table: &mut Table, jobs: &[JobView]) {
    let now = Timestamp::now();
    for job in jobs {
        let reason = job.reason.as_deref().filter(|_| job.state != JobState::Cancelled);
        let note = match (job.array.as_ref().map(task_counts), reason) {
            (Some(progress), Some(reason)) if !job.state.is_final() => shortened(&format!("{progress}; {reason}"), 80),
            (Some(progress), _) => shortened(&progress, 80),
            (None, reason) => shortened(reason.unwrap_or_default(), 80),
        };
        let nodes = (!job.nodes.is_empty()).then(|| shortened(&job.nodes.join(","), 24));
        table.row([
            &job.id.to_string(),
            &shortened(&job.name, 24),
            &job.user,
            &job.state.to_string(),
            elapsed(job, now).as_deref().unwrap_or(NONE),
            &gpus(job).unwrap_or_default(),
            nodes.as_deref().unwrap_or(NONE),
            &note,
        ]);
    }
}

pub fn job(job: &JobView) -> String {
    let mut table = Table::plain();
    let task = job.task.map(|task| format!("_{task}")).unwrap_or_default();
    table.field("Job", format_args!("{}{task} ({})", job.id, job.name));
    table.field("User", &job.user);
    table.optional_field("Account", job.account.as_ref());
    table.optional_field("Partition", job.partition.as_ref());
    table.optional_field("QOS", job.qos.as_ref());
    table.optional_field("Comment", job.comment.as_ref());
    table.field("State", job.state);
    table.optional_field("Reason", job.reason.as_ref());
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
    ];
    table.optional_field("Asked for", Some(listed(asked.iter().flatten())).filter(|asked| !asked.is_empty()));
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

pub fn dry_run(request: &Value) -> String {
    let mut table = Table::plain();
    for (key, value) in request.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        table.field(key, value.as_str().map_or_else(|| value.to_string(), Into::into));
    }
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

fn task_counts(array: &ArrayView) -> String {
    listed(array.states.iter().map(|(state, count)| format!("{count} {state}")))
}

fn gpus(job: &JobView) -> Option<String> {
    (job.gpus > 0).then(|| job.gpu_type.as_ref().map_or(job.gpus.to_string(), |kind| format!("{kind}:{}", job.gpus)))
}

fn elapsed(job: &JobView, now: Timestamp) -> Option<String> {
    let end = job.ended_ms.unwrap_or(now.as_millisecond().unsigned_abs());
    let time = duration_text(end.saturating_sub(job.started_ms?) / 1000);
    let limit = job.time_limit_s.filter(|_| !job.state.is_final() && job.array.is_none());
    Some(limit.map_or(time.clone(), |limit| format!("{time}/{}", duration_text(limit))))
}

pub fn local_time(ms: u64) -> String {
    let time = i64::try_from(ms).ok().and_then(|ms| Timestamp::from_millisecond(ms).ok());
    time.map_or(NONE.into(), |time| time.to_zoned(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string())
}

pub fn why(why: &WhyView) -> String {
    let (job, mut table) = (&why.job, Table::plain());
    let place = if job.nodes.is_empty() { String::new() } else { format!(" on {}", listed(&job.nodes)) };
    table.field("Job", format_args!("{} ({}) is {}{place}", job.id, job.name, job.state));
    let success = (job.state == JobState::Completed).then_some("it exited with status 0");
    table.optional_field("Because", job.reason.as_deref().filter(|_| job.state != JobState::Pending).or(success));
    let Some(obstacle) = &why.obstacle else { return table.to_string() };
    table.field(if job.state == JobState::Pending { "Because" } else { "Other tasks" }, obstacle);
    for (index, holder) in why.holders.iter().enumerate() {
        table.field(if index == 0 { "Held by" } else { "" }, holder);
    }
    let more = if why.ahead_count > why.ahead.len() { ", ..." } else { "" };
    let ahead = || format!("{}: {}{more}", counted(why.ahead_count, "job"), listed(&why.ahead));
    table.optional_field("Ahead", (why.ahead_count > 0).then(ahead));
    let start = why.start_ms.map(|ms| {
        let wait = ms.saturating_sub(Timestamp::now().as_millisecond().unsigned_abs());
        format!("about {}, in {}", local_time(ms), duration_text(wait.div_ceil(1000)))
    });
    let unknown = (!why.holders.is_empty())
        .then(|| "not known, because a job in its way has no time limit, or too many jobs are ahead".into());
    table.optional_field("Starts", start.or(unknown));
    table.optional_field("Starts now with", why.remedy.as_ref());
    table.to_string()
}
