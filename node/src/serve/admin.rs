//! What only admins may ask: invitations, and nodes' departures.

use std::time::Duration;

use peerq_api::Reply;
use peerq_gossip::{Member, MemberFact, NodeId, Removal};
use peerq_placement::{
    Attempt, Input, JobEdit, Peer, Setting,
    model::{Amendment, Eviction, JobKey, User},
    policy::{counted, listed},
};

use super::{Answer, Client};
use crate::{
    admission,
    guests::{self, MAX_GUESTS},
    node::STOP_LIMIT,
    users,
};

const LONGEST_TICKET: Duration = Duration::from_secs(366 * 86_400);
/// Cancelled jobs get TERM, and KILL ten seconds later.
const CANCEL_LIMIT: Duration = Duration::from_secs(15);
/// How long a leaver waits for the others to hear of it, which they show by hanging up.
const FAREWELL_LIMIT: Duration = Duration::from_secs(3);
/// An id is taken for a name from this many digits on.
const SHORTEST_ID: usize = 8;

impl Client {
    pub(super) async fn invite(&self, lifetime: Duration, user: Option<String>) -> Answer {
        self.require_admin("invite a node")?;
        if lifetime > LONGEST_TICKET {
            return Err("a ticket lasts a year at most\ntry: a shorter --expires".into());
        }
        let user = match user {
            Some(name) => Some(self.user_for_guest(name).await?),
            None => None,
        };
        let ticket = admission::invite(&self.node, lifetime, user).await?;
        let is_local = ticket.contacts.iter().all(|contact| {
            !contact.addresses.is_empty() && contact.addresses.iter().all(|address| address.ip().is_loopback())
        });
        let cause = match self.node.identity.borrow().listen.ip().is_loopback() {
            true => "this node listens on loopback",
            false => "this machine has no address but loopback",
        };
        let remark = is_local.then(|| format!("{cause}, so only nodes on this machine can join it"));
        Ok(Reply::Ticket { ticket: ticket.to_string(), remark })
    }

    async fn user_for_guest(&self, name: String) -> Answer<User> {
        if self.node.peer.borrow().gossip().state().settings.guests().count() >= MAX_GUESTS {
            return Err(format!("the cluster has invited {MAX_GUESTS} guests, which is the limit"));
        }
        match users::uid_named(name.clone()).await? {
            None => Err(format!("this machine has no user {name:?}\ntry: create that user on every member first")),
            Some(0) => {
                Err("a guest cannot act as root, whose jobs could take over any member\ntry: an ordinary user".into())
            }
            Some(uid) => self.node.users.with_uid(uid).await,
        }
    }

    pub(super) async fn down(&mut self, cancel_jobs: bool) -> Answer<Option<Reply>> {
        self.require_admin("stop the node")?;
        let node = self.node.clone();
        if cancel_jobs {
            // The votes go at once and the daemon stays, so that no new job takes the place of a cancelled one.
            node.give(Input::Stop);
            node.give(Input::Edit(cancels_of_running(&node.peer.borrow())));
            node.until(CANCEL_LIMIT, || node.peer.borrow().runner().attempts().next().is_none()).await;
        }
        let running = node.peer.borrow().runner().running().count();
        let left = match running {
            0 => String::new(),
            count => format!(
                "; {} left running, for `peerq up` to take back (`--cancel-jobs` ends them)",
                counted(count, "job")
            ),
        };
        let told = self.send(&Reply::Done(format!("stopped {}{left}", node.name()))).await;
        if node.stop_by.get().is_none() {
            node.stop_or_hurry();
        }
        // The client takes the end of the connection for the end of the daemon.
        self.while_present(std::future::pending::<()>()).await;
        told.map(|()| None)
    }

    pub(super) async fn leave(&mut self) -> Answer {
        self.require_admin("take a node out of the cluster")?;
        let node = self.node.clone();
        self.check_that_others_can_go_on()?;
        // A leave can be interrupted, and must then not have cost the node the reason for an earlier drain.
        let earlier = node.peer.borrow().gossip().state().settings.own_drain_reason(node.id, None).map(Into::into);
        let reason = earlier.or(Some("it is leaving".into()));
        node.write(Input::Set(Setting::Drain { node: node.id, gpu: None, reason })).await?;
        let running = || node.peer.borrow().runner().attempts().count();
        if running() > 0 {
            self.send(&Reply::Progress(format!("waiting for {} to end here", counted(running(), "job")))).await?;
        }
        self.while_present(node.until(Duration::MAX, || running() == 0)).await.ok_or("the client has gone")?;
        self.check_that_others_can_go_on()?;
        node.is_leaving.set(true);
        node.stop_or_hurry();
        let has_no_vote = || node.peer.borrow().ledgers().kept().all(|(_, keepers)| !keepers.voters.contains(&node.id));
        let mut left = Err(format!(
            "{} could not hand over its votes, and has only stopped\ntry: `peerq up`, then `peerq status`",
            node.name()
        ));
        if node.until(STOP_LIMIT - 2 * FAREWELL_LIMIT, has_no_vote).await {
            left = node.write(Input::Membership(MemberFact::Removal(node.id, Removal::Left))).await;
        }
        if left.is_ok() {
            node.retire_key("it has left its cluster");
            node.until(FAREWELL_LIMIT, || !self.hears_another_node()).await;
        }
        node.is_leaving.set(false);
        node.wake.notify_one();
        left.map(|()| Reply::Done(format!("{} has left the cluster", node.name())))
    }

    pub(super) async fn remove(&self, name: &str, removal: Removal) -> Answer {
        self.require_admin("revoke or forget a node")?;
        // A member may have taken a guest's name since. The guest goes first, as that is the one that loses no work.
        if let Some(revocation) = guests::revocation(&self.node, name).filter(|_| removal == Removal::Revoked) {
            self.node.write(Input::Set(revocation)).await?;
            return Ok(Reply::Done(format!("the guest {name} is revoked; the jobs that it submitted stay")));
        }
        let node = self.member_named(name, removal == Removal::Forgotten)?;
        let name = self.node.name_of(node);
        let done = match removal {
            _ if node == self.node.id => {
                return Err(format!("{name} is this node\ntry: `peerq leave`, or this command on another node"));
            }
            Removal::Forgotten if self.node.peer.borrow().gossip().is_up(node) => {
                return Err(format!(
                    "{name} is up, and forgetting it could run its jobs twice\ntry: `peerq leave` on {name}, or `peerq revoke`"
                ));
            }
            Removal::Forgotten => {
                format!("{name} is forgotten; the jobs that ran there are lost, and are retried where allowed")
            }
            Removal::Revoked => {
                format!("{name} is revoked; once the machine is surely off, `peerq forget` frees what waits for it")
            }
            Removal::Left => return Err("a node leaves by its own `peerq leave`".into()),
        };
        self.node.write(Input::Membership(MemberFact::Removal(node, removal))).await?;
        Ok(Reply::Done(done))
    }

    fn hears_another_node(&self) -> bool {
        let peer = self.node.peer.borrow();
        peer.gossip().watched().any(|other| peer.gossip().answers(other))
    }

    fn check_that_others_can_go_on(&self) -> Answer<()> {
        let peer = self.node.peer.borrow();
        let mut voted_in = peer.ledgers().kept().filter(|(_, keepers)| keepers.voters.contains(&self.node.id));
        if self.hears_another_node()
            && voted_in.all(|(_, keepers)| keepers.has_majority(|it| peer.gossip().answers(it)))
        {
            return Ok(());
        }
        Err("too few other nodes answer to take over this one's ledgers\ntry: `peerq status`, or `peerq down` to stop it".into())
    }

    /// A reinstalled machine shares its name with its former self. `forget` means that one, and the rest do not.
    pub(super) fn member_named(&self, name: &str, prefers_gone: bool) -> Answer<NodeId> {
        let peer = self.node.peer.borrow();
        let (gossip, members) = (peer.gossip(), peer.gossip().members());
        let is_named = |member: &&Member| {
            member.profile.name.eq_ignore_ascii_case(name)
                || (name.len() >= SHORTEST_ID && member.id().to_string().starts_with(name))
        };
        let is_eligible =
            |node| members.is_current(node) || (prefers_gone && members.removal(node) == Some(Removal::Revoked));
        let mut found: Vec<NodeId> =
            members.ever().filter(is_named).map(Member::id).filter(|&it| is_eligible(it)).collect();
        if prefers_gone && found.iter().any(|&node| !members.is_current(node)) {
            found.retain(|&node| !members.is_current(node));
        } else if prefers_gone && found.iter().any(|&node| !gossip.is_up(node)) {
            found.retain(|&node| !gossip.is_up(node));
        }
        match found[..] {
            [node] => Ok(node),
            [] => Err(format!(
                "no node is named {name:?}\ntry: one of {}",
                listed(members.current().map(|it| &it.profile.name))
            )),
            _ => Err(format!(
                "several nodes are named {name:?}\ntry: one of the ids {}",
                listed(found.iter().map(NodeId::to_string))
            )),
        }
    }
}

/// Ends what runs on this node. An array's other tasks go on, and so does a later attempt on another node.
fn cancels_of_running(peer: &Peer) -> Vec<(JobKey, JobEdit)> {
    let queue = &peer.gossip().state().queue;
    let cancel = |&Attempt { job, task, number, .. }: &Attempt| {
        let is_superseded = queue.get(job).is_some_and(|job| {
            job.live.iter().any(|live| job.info.task_at(live.place) == task && live.number > number)
        });
        let eviction = Eviction { task, attempt: number, preemptor: None, suspends: false };
        match task {
            _ if is_superseded => (job, JobEdit::Amend(Amendment::Evict(eviction))),
            Some(task) => (job, JobEdit::Amend(Amendment::CancelTasks(task, task))),
            None => (job, JobEdit::Cancel),
        }
    };
    peer.runner().running().map(cancel).collect()
}
