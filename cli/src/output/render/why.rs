//! Why a job waits, or why it ended.

use jiff::Timestamp;
use peerq_api::WhyView;
use peerq_model::{
    JobState,
    text::{counted, duration_text, listed},
};

use super::jobs::local_time;
use crate::output::table::Table;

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
    table.optional_field(
        "Ahead",
        (why.ahead_count > 0).then(|| format!("{}: {}{more}", counted(why.ahead_count, "job"), listed(&why.ahead))),
    );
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
