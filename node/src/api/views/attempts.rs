//! The view of an ended attempt and its steps, from its record.

use peerq_api::{AttemptView, StepView};
use peerq_model::{AttemptRecord, Cause, StepRecord, Summary};
use peerq_placement::Peer;

use super::{
    jobs::fatal_signal,
    reasons::{self, Audience},
};

pub fn attempt(peer: &Peer, job: &Summary, record: AttemptRecord) -> AttemptView {
    let AttemptRecord { runner, outcome, details, .. } = record;
    AttemptView {
        task: details.task,
        attempt: details.attempt,
        node: peer.gossip().members().name(runner),
        state: outcome.state(),
        requeued: matches!(outcome.cause, Cause::Requeued(_)),
        placeholder: details.is_placeholder,
        exit_code: outcome.exit_code,
        signal: fatal_signal(&outcome),
        // The reasons of a task take each of these for its last attempt.
        reason: match &outcome.cause {
            _ if details.is_placeholder && outcome.cause == Cause::Cancelled => None,
            Cause::Requeued(reason) => Some(reason.clone()),
            Cause::Lost if job.class().is_gang() => Some("one of its nodes was lost".into()),
            Cause::Lost => Some("its node was lost".into()),
            Cause::Unstarted => Some("it did not start in time".into()),
            _ => reasons::task_ended(job, details.task, &outcome, Audience::User),
        },
        started_ms: details.started.0,
        ended_ms: details.ended.0,
        cpus: details.cpus,
        mem_mib: details.mem_mib,
        usage: details.used,
        gpu_type: details.gpus.first().map(|(kind, _)| kind.clone()),
        gpus: details.gpus.into_iter().map(|(_, gpu)| gpu).collect(),
        steps: details.steps.into_iter().map(step).collect(),
        more_steps: details.more_steps,
    }
}

fn step(StepRecord { number, name, started, ended, ranks, cpus, gpus, exit_code, used, .. }: StepRecord) -> StepView {
    StepView { step: number, name, started_ms: started.0, ended_ms: ended.0, ranks, cpus, gpus, exit_code, usage: used }
}
