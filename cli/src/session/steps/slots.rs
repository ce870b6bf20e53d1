//! Waits for a step's share of its job, and holds it for as long as this process lives.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use peerq_api::{SlotReply, SlotRequest, StepSlot, request::TakeSlots};
use peerq_gossip::codec::{self, MAX_FRAME_BYTES};
use peerq_model::Error;

use super::{
    job::RunningJob,
    retry::{Backoff, call_until_answered, keep_open},
    signals::spawn,
};

impl RunningJob {
    /// Returns the step's number too. `on_wait` is called once, if other steps are in the way.
    pub fn take_slots(
        &self,
        wanted: SlotRequest,
        limit: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<(u32, Vec<StepSlot>)> {
        let overlaps = matches!(wanted, SlotRequest::New { overlaps: true, .. });
        let request = TakeSlots { attempt: self.attempt, slots: wanted };
        let (began, mut on_wait, mut backoff) = (Instant::now(), Some(on_wait), Backoff::default());
        loop {
            let (_, client) = call_until_answered(&self.daemon, &request)?;
            while let Ok(reply) = codec::read_frame(&mut client.stream(), MAX_FRAME_BYTES) {
                match reply {
                    SlotReply::Refused(error) => bail!(error.within("the step cannot start")),
                    SlotReply::Waiting => {
                        on_wait.take().into_iter().for_each(|sender| sender());
                        if limit.is_some_and(|limit| !client.has_reply(limit.saturating_sub(began.elapsed()))) {
                            let busy = Error::unavailable("other steps hold the job's cores or GPUs");
                            bail!(busy.remedy("--overlap, or a longer wait"));
                        }
                    }
                    SlotReply::Granted { step, slots } => {
                        if slots.iter().any(|slot| slot.node as usize >= self.context.nodes.len()) {
                            bail!(Error::failed("the step was given a node that its job does not have"));
                        } else if !overlaps {
                            let (daemon, again) = (
                                self.daemon.clone(),
                                TakeSlots { slots: SlotRequest::Again(slots.clone()), ..request },
                            );
                            spawn(move || keep_open(client, &daemon, &again))?;
                        }
                        return Ok((step, slots));
                    }
                }
            }
            backoff.wait(Error::unavailable("the job's first node does not answer"))?;
        }
    }
}
