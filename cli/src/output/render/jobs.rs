//! The job list, why a job waits, and a dry run.

use jiff::{Timestamp, tz::TimeZone};
use peerq_api::{ArrayView, JobView, WhyView};
use peerq_model::{
    JobState,
    text::{counted, duration_text, listed},
};
use serde_json::Value;

use crate::output::table::{NONE, Table, shortened};

pub fn jobs(jobs: &[JobView]) -> Table {
    let mut table = Table::new(&["ID", "NAME", "USER", "STATE", "TIME", "GPUS", "NODES", "NOTE"]);
    add_jobs(&mut table, jobs, false);
    table
}

/// Adds to the table of [`jobs`], so that a long list is never held whole. With `has_tasks`, the view of an array
/// stands for only those of its tasks that it lists.
pub fn add_jobs(table: &mut Table, jobs: &[JobView], has_tasks: bool) {
    let now = Timestamp::now();
    for job in jobs {
        let reason = job.reason.as_deref().filter(|&reason| reason != "it was cancelled");
        let note = match (job.array.as_ref().map(task_counts), reason) {
            (Some(progress), Some(reason)) if !job.state.is_final() => shortened(&format!("{progress}; {reason}"), 80),
            (Some(progress), _) => shortened(&progress, 80),
            (None, reason) => shortened(reason.unwrap_or_default(), 80),
        };
        let nodes = (!job.nodes.is_empty()).then(|| shortened(&job.nodes.join(","), 24));
        let tasks = job.array.as_ref().filter(|_| has_tasks).map(|array| shortened(&array.indices.to_string(), 24));
        table.row([
            &tasks.map_or_else(|| id(job), |tasks| format!("{}_[{tasks}]", job.id)),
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

pub fn dry_run(request: &Value) -> String {
    let mut table = Table::plain();
    for (key, value) in request.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        table.field(key, value.as_str().map_or_else(|| value.to_string(), Into::into));
    }
    table.to_string()
}

pub fn task_counts(array: &ArrayView) -> String {
    listed(array.states.iter().map(|(state, count)| format!("{count} {state}")))
}

pub fn id(job: &JobView) -> String {
    job.task.map_or_else(|| job.id.to_string(), |task| format!("{}_{task}", job.id))
}

fn gpus(job: &JobView) -> Option<String> {
    (job.gpus > 0).then(|| job.gpu_type.as_ref().map_or(job.gpus.to_string(), |kind| format!("{kind}:{}", job.gpus)))
}

pub fn elapsed(job: &JobView, now: Timestamp) -> Option<String> {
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
    table.field("Job", format_args!("{} ({}) is {}{place}", id(job), job.name, job.state));
    let success = (job.state == JobState::Completed).then_some("it exited with status 0");
    table.optional_field("Because", job.reason.as_deref().filter(|_| job.state != JobState::Pending).or(success));
    let Some(obstacle) = &why.obstacle else { return table.to_string() };
    table.field(if job.state == JobState::Pending { "Because" } else { "Other tasks" }, obstacle);
    for (index, holder) in why.holders.iter().enumerate() {
        table.field(if index == 0 { "Held by" } else { "" }, holder);
    }
    for (index, limit) in why.limits.iter().enumerate() {
        table.field(if index == 0 { "Left" } else { "" }, &limit.left);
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
    let id = why.job.task.map_or(why.job.id.to_string(), |task| format!("{}_{task}", why.job.id));
    let command = |it: &String| if it.starts_with("--") { format!("`peerq update {id} {it}`") } else { it.clone() };
    table.optional_field("Starts now with", why.remedy.as_ref().map(command));
    table.to_string()
}
