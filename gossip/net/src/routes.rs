//! Finds the way to a member: directly, or through one other member that can reach it.

use std::{
    collections::{HashMap, HashSet},
    io,
    pin::pin,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use peerq_gossip::NodeId;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use crate::{
    Caller, calls,
    net::{Dial, clone_error},
    service::Command,
};

/// A direct dial has this long before relays are looked for too.
const HEAD_START: Duration = Duration::from_millis(250);
/// A relay that was found is used for new calls for this long. Then the direct link is tried again.
const RELAY_LIFETIME: Duration = Duration::from_secs(30);
/// Members asked in one search. The first few are asked at once, and the others one after another.
const MAX_ASKED: usize = 64;
const FIRST_ASKED: usize = 8;
const ASK_INTERVAL: Duration = Duration::from_millis(25);
/// A member that is itself out of reach must not hold up the news that a node is down.
const QUICK_ANSWER_LIMIT: Duration = Duration::from_secs(1);

/// How hard to look for a route.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Search {
    /// For a member that is believed to be down: others are asked only about the connections that they have.
    Quick,
    Thorough,
}

/// The last search for each member. Its lock lets a thousand streams that broke together share the next one.
#[derive(Default)]
pub struct Routes(Mutex<HashMap<NodeId, Arc<tokio::sync::Mutex<Option<SearchResult>>>>>);

struct SearchResult {
    search: Search,
    ended: Instant,
    /// `None` is the direct link.
    relay: io::Result<Option<NodeId>>,
}

impl Caller {
    /// The first hop to a member that is not connected. A relay that was found before `failed` is not trusted.
    pub(crate) async fn route(&self, to: NodeId, search: Search, failed: Option<Instant>) -> io::Result<NodeId> {
        let began = Instant::now();
        let last = self.routes.0.lock().unwrap_or_else(PoisonError::into_inner).entry(to).or_default().clone();
        let mut last = last.lock().await;
        let still_holds = |result: &SearchResult| match result.relay {
            Ok(Some(_)) => Some(result.ended) > failed && result.ended.elapsed() < RELAY_LIFETIME,
            Ok(None) => result.ended >= began,
            Err(_) => result.ended >= began && result.search >= search,
        };
        let result = match last.take().filter(still_holds) {
            Some(result) => result,
            None => SearchResult { search, relay: self.find_route(to, search).await, ended: Instant::now() },
        };
        last.insert(result).relay.as_ref().map(|relay| relay.unwrap_or(to)).map_err(clone_error)
    }

    /// A failure is that of the direct dial.
    async fn find_route(&self, to: NodeId, search: Search) -> io::Result<Option<NodeId>> {
        let mut direct = pin!(async { self.open(to, Dial::IfNeeded).await.map(|_| None) });
        let mut relay = pin!(self.find_relay(to, search));
        let dialled = match timeout(HEAD_START, &mut direct).await {
            Ok(dialled) => dialled,
            Err(late) => tokio::select! {
                dialled = &mut direct => dialled,
                found = &mut relay => return match found {
                    Some(_) => Ok(found),
                    None if search == Search::Quick => Err(late.into()),
                    None => direct.await,
                },
            },
        };
        match dialled {
            Err(error) => relay.await.map(Some).ok_or(error),
            connected => connected,
        }
    }

    async fn find_relay(&self, to: NodeId, search: Search) -> Option<NodeId> {
        let (reply, members) = oneshot::channel();
        self.send_command(Command::Members(reply));
        let mut members = members.await.ok()?;
        members.retain(|&(_, is_connected)| is_connected || search == Search::Thorough);
        let ask = |(rank, relay): (usize, NodeId)| async move {
            let can_reach = if search == Search::Quick {
                timeout(QUICK_ANSWER_LIMIT, calls::can_reach(self, relay, to, Dial::Never)).await.ok()?
            } else {
                sleep(ASK_INTERVAL * rank.saturating_sub(FIRST_ASKED) as u32).await;
                calls::can_reach(self, relay, to, Dial::IfNeeded).await
            };
            can_reach.ok()?.then_some(relay)
        };
        let answers: FuturesUnordered<_> = candidates(to, members).into_iter().enumerate().map(ask).collect();
        answers.filter_map(std::future::ready).next().await
    }
}

/// Whom to ask, best first, given each member and whether this node is connected to it.
///
/// Those that are connected cost no dial. Those that follow the target on the ring of ids are the ones that it pings,
/// so they hold a connection to it even if it is behind NAT. The two kinds take turns.
fn candidates(to: NodeId, mut members: Vec<(NodeId, bool)>) -> Vec<NodeId> {
    members.retain(|&(node, _)| node != to);
    members.sort_unstable_by_key(|(node, _)| node.0.wrapping_sub(to.0));
    let mut connected = members.iter().filter(|(_, is_connected)| *is_connected);
    let in_turn = members.iter().flat_map(|follower| connected.next().into_iter().chain([follower]));
    let mut seen = HashSet::new();
    in_turn.map(|(node, _)| *node).filter(|node| seen.insert(*node)).take(MAX_ASKED).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn the_targets_followers_and_a_connected_member_are_asked_first_in_a_cluster_of_any_size(
            to: u64,
            members in prop::collection::btree_map(any::<u64>(), prop::bool::weighted(0.1), 0..400),
        ) {
            let asked = candidates(NodeId(to), members.iter().map(|(&id, &it)| (NodeId(id), it)).collect());
            let ring = || members.range(to..).chain(members.range(..to)).filter(|(id, _)| **id != to);
            prop_assert_eq!(HashSet::<&NodeId>::from_iter(&asked).len(), ring().count().min(MAX_ASKED));
            for (id, _) in ring().take(3).chain(ring().find(|(_, is_connected)| **is_connected)) {
                prop_assert!(asked.iter().take(FIRST_ASKED).any(|node| node.0 == *id));
            }
        }
    }
}
