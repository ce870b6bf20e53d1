//! Waits for a step's share of its job, and holds it for as long as this process lives.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use peerq_api::{Client, Request, SlotReply, SlotRequest, StepSlot};
use peerq_gossip::codec::{self, MAX_FRAME_BYTES};

use super::{Job, Patience, insist, keep_holding, spawn};

impl Job {
    /// Returns the step's number too. `on_wait` is called once, if other steps are in the way.
    pub fn take_slots(
        &self,
        order: SlotRequest,
        limit: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<(u32, Vec<StepSlot>)> {
        let overlaps = matches!(order, SlotRequest::New { overlaps: true, .. });
        let (request, began, mut on_wait) = (Request::StepSlots(self.within, order), Instant::now(), Some(on_wait));
        let mut patience = Patience::default();
        loop {
            let (_, client) = insist(&self.daemon, &request)?;
            while let Some(reply) = next_word(&client) {
                match reply {
                    SlotReply::Refused(cause) => bail!("the step cannot start: {cause}"),
                    SlotReply::Waiting => {
                        on_wait.take().into_iter().for_each(|tell| tell());
                        if limit.is_some_and(|limit| !client.has_reply(limit.saturating_sub(began.elapsed()))) {
                            bail!("other steps hold the job's cores or GPUs\ntry: --overlap, or a longer wait");
                        }
                    }
                    SlotReply::Granted { slots, .. }
                        if slots.iter().any(|it| it.node as usize >= self.context.nodes.len()) =>
                    {
                        return crate::home::unexpected();
                    }
                    SlotReply::Granted { step, slots } => {
                        let (daemon, again) =
                            (self.daemon.clone(), Request::StepSlots(self.within, SlotRequest::Again(slots.clone())));
                        if !overlaps {
                            spawn(move || keep_holding(client, &daemon, &again))?;
                        }
                        return Ok((step, slots));
                    }
                }
            }
            patience.wait("the job's first node does not answer".into())?;
        }
    }
}

fn next_word(client: &Client) -> Option<SlotReply> {
    codec::read_frame(&mut client.stream(), MAX_FRAME_BYTES).ok()
}
