//! Adds to this node's running attempts their steps, which only the supervisor knows until they end.

use std::{collections::BTreeSet, time::Duration};

use peerq_api::RunningView;
use peerq_model::{ClaimId, Error, JobKey, Result};
use peerq_net::read_frame;
use peerq_supervisor::protocol::{MAX_CONTROL_FRAME_BYTES, Open, StepsSoFar};
use tokio::time::timeout;

use crate::{core::Core, execution::Supervisor, history::History};

/// A supervisor that takes longer over all the attempts has stalled.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// Past this many in one answer, the steps that have ended are left out, so that it fits in a frame.
const MAX_ENDED_STEPS: usize = 100_000;

pub async fn list(
    core: &Core,
    history: &History,
    supervisor: &Supervisor,
    jobs: &BTreeSet<JobKey>,
) -> Result<Vec<RunningView>> {
    let listing = async {
        let (mut views, mut room) = (Vec::new(), MAX_ENDED_STEPS);
        for (mut entry, _) in history.own_attempts(None).into_iter().filter(|(entry, _)| jobs.contains(&entry.job)) {
            let mut running_steps = Vec::new();
            if let (None, Some((_, claim))) = (&entry.cause, entry.ran_as) {
                StepsSoFar { ended: entry.steps, running: running_steps } = steps_of(supervisor, claim).await?;
            }
            entry.steps.truncate(room);
            room -= entry.steps.len();
            views.push(RunningView { node: core.name().into(), entry, running_steps });
        }
        Ok(views)
    };
    timeout(ANSWER_LIMIT, listing).await.unwrap_or_else(|_| Err(Error::unavailable("its supervisor does not answer")))
}

async fn steps_of(supervisor: &Supervisor, claim: ClaimId) -> Result<StepsSoFar> {
    let mut stream = supervisor.open(&Open::ListSteps { run: claim.0 }).await?;
    // The connection is closed unanswered for a run that has yet to start, or has just gone.
    Ok(read_frame(&mut stream, MAX_CONTROL_FRAME_BYTES).await.unwrap_or_default())
}
