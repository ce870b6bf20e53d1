//! Waits for a step's share of its job, and holds it for as long as this process lives.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use peerq_api::{Client, Request, Seat, SeatOrder, Seating};
use peerq_gossip::codec::{self, MAX_FRAME_BYTES};

use super::{Job, Patience, insist, keep_holding, spawn};

impl Job {
    /// Returns the step's number too. `on_wait` is called once, if other steps are in the way.
    pub fn take_seats(
        &self,
        order: SeatOrder,
        limit: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<(u32, Vec<Seat>)> {
        let overlaps = matches!(order, SeatOrder::New { overlaps: true, .. });
        let (request, began, mut on_wait) = (Request::Seats(self.within, order), Instant::now(), Some(on_wait));
        let mut patience = Patience::default();
        loop {
            let (_, client) = insist(&self.home, &request)?;
            while let Some(seating) = next_word(&client) {
                match seating {
                    Seating::Refused(cause) => bail!("the step cannot start: {cause}"),
                    Seating::Waiting => {
                        on_wait.take().into_iter().for_each(|tell| tell());
                        if limit.is_some_and(|limit| !client.has_reply(limit.saturating_sub(began.elapsed()))) {
                            bail!("other steps hold the job's cores or GPUs\ntry: --overlap, or a longer wait");
                        }
                    }
                    Seating::Seated { seats, .. }
                        if seats.iter().any(|it| it.node as usize >= self.venue.nodes.len()) =>
                    {
                        return crate::home::unexpected();
                    }
                    Seating::Seated { step, seats } => {
                        let (home, again) =
                            (self.home.clone(), Request::Seats(self.within, SeatOrder::Again(seats.clone())));
                        if !overlaps {
                            spawn(move || keep_holding(client, &home, &again))?;
                        }
                        return Ok((step, seats));
                    }
                }
            }
            patience.wait("the job's first node does not answer".into())?;
        }
    }
}

fn next_word(client: &Client) -> Option<Seating> {
    codec::read_frame(&mut client.stream(), MAX_FRAME_BYTES).ok()
}
