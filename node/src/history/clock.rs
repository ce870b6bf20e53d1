//! The time by which records expire. It is checked against other nodes, so that one wrong clock deletes nothing.

use std::time::Duration;

use futures::future::join_all;
use peerq_gossip::{Member, NodeId, Now, WallTime};

use super::History;
use crate::{cluster::calls::history::ReadClock, core::clock};

/// A node uses its own clock while that is ahead by no more than this.
const TOLERANCE: Duration = Duration::from_secs(600);
const CLOCKS_ASKED: usize = 4;

impl History {
    pub(super) fn now(&self) -> WallTime {
        let now = clock::now();
        self.latest_credible(now).map_or(now.wall, |latest| now.wall.min(latest))
    }

    /// Whether other nodes have confirmed the time since this one started. They are asked again only after a jump.
    pub(super) async fn check_clock(&self) -> bool {
        let now = clock::own();
        if clock::is_vouched_for(now) && self.latest_credible(now).is_some_and(|latest| now.wall <= latest) {
            return true;
        }
        let (is_alone, others) = self.core.read(|peer| {
            let gossip = peer.gossip();
            let members = || gossip.members().current().map(Member::id);
            let me = gossip.me().id();
            let mut others: Vec<NodeId> = members().filter(|&it| it != me && gossip.is_up(it)).collect();
            // Each node asks those that follow it, which spreads the calls.
            others.sort_by_key(|&it| (it < me, it));
            (members().count() == 1, others)
        });
        let asked = others.iter().take(CLOCKS_ASKED).map(|&node| self.rpc.call_unless_down(node, ReadClock {}));
        let mut clocks: Vec<WallTime> = join_all(asked).await.into_iter().flatten().chain([now.wall]).collect();
        if is_alone || clocks.len() > 1 {
            clocks.sort_unstable();
            let agreed = Now { wall: clocks[(clocks.len() - 1) / 2], ..now };
            self.agreed_time.set(Some(agreed));
            // Nobody vouches for a lone node's clock, and its admin may be about to put it back.
            clock::set_cluster_time(if is_alone { Now::default() } else { agreed });
        }
        self.agreed_time.get().is_some()
    }

    fn latest_credible(&self, now: Now) -> Option<WallTime> {
        self.agreed_time.get().map(|agreed| agreed.wall + now.time.since(agreed.time) + TOLERANCE)
    }
}
