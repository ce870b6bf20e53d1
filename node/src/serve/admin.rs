//! What only admins may ask: invitations, drains, settings, and nodes' departures.

use std::time::Duration;

use peerq_api::Reply;
use peerq_gossip::{Member, MemberFact, NodeId, Removal, WallTime};
use peerq_placement::{
    Input, Setting,
    model::{GpuId, JobKey, User, limits},
    policy::{counted, duration_text, listed},
};

use super::{Answer, Client};
use crate::{
    admission, clock,
    guests::{self, MOST_GUESTS},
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
        if self.node.peer.borrow().gossip().state().settings.guests().count() >= MOST_GUESTS {
            return Err(format!("the cluster has invited {MOST_GUESTS} guests, which is the limit"));
        }
        match users::uid_named(name.clone()).await? {
            None => Err(format!("this machine has no user {name:?}\ntry: create that user on every member first")),
            Some(0) => {
                Err("a guest cannot act as root, whose jobs could take over any member\ntry: an ordinary user".into())
            }
            Some(uid) => self.node.users.with_uid(uid).await,
        }
    }

    pub(super) async fn set(&self, setting: Setting) -> Answer {
        self.require_admin("change a setting")?;
        match &setting {
            Setting::DefaultLease(Some(lease)) if !limits::LEASE.contains(lease) => {
                return Err("a lease runs from 2s to 24h".into());
            }
            Setting::Admin { user, .. } if !(1..=256).contains(&user.len()) => {
                return Err("a user's name has 1 to 256 bytes".into());
            }
            Setting::Retention(span) if !limits::TIME_LIMIT.contains(span) => {
                return Err("history is kept for 1s to 3650d".into());
            }
            Setting::IdleGpus(Some(policy)) if policy.end_after.is_some_and(|end| end <= policy.warn_after) => {
                return Err("a job must be warned before it is ended\ntry: an --end that is longer than --warn".into());
            }
            Setting::Drain { .. } | Setting::Window(..) | Setting::Rule(..) | Setting::Guest(..) => {
                return Err("that has a request of its own".into());
            }
            _ => self.node.write(Input::Set(setting)).await?,
        }
        Ok(Reply::Done(String::new()))
    }

    pub(super) async fn drain(&self, name: Option<String>, gpu: Option<String>, reason: Option<String>) -> Answer {
        self.require_admin("drain or undrain")?;
        if reason.as_ref().is_some_and(|reason| reason.len() > limits::NAME_BYTES) {
            return Err(format!("a reason takes at most {} bytes; shorten it", limits::NAME_BYTES));
        }
        let node = name.map_or(Ok(self.node.id), |name| self.member_named(&name, false))?;
        let name = self.node.name_of(node);
        let subject = gpu.as_ref().map_or(name.clone(), |gpu| format!("GPU {gpu} of {name}"));
        let done = if reason.is_some() { "takes no new job; what runs there goes on" } else { "is back in service" };
        let gpu = gpu.map(|gpu| self.gpu_named(node, &gpu)).transpose()?;
        let window = (reason.is_none() && gpu.is_none()).then_some(Setting::Window(node, None));
        self.node.write_all(window.into_iter().chain([Setting::Drain { node, gpu, reason }]).map(Input::Set)).await?;
        Ok(Reply::Done(format!("{subject} {done}")))
    }

    pub(super) async fn window(&self, name: Option<String>, begins: WallTime) -> Answer {
        self.require_admin("drain or undrain")?;
        let node = name.map_or(Ok(self.node.id), |name| self.member_named(&name, false))?;
        self.node.write(Input::Set(Setting::Window(node, Some(begins)))).await?;
        let (name, left) = (self.node.name_of(node), duration_text(begins.since(clock::wall()).as_secs()));
        Ok(Reply::Done(format!(
            "{name} starts only jobs that end within {left}, until `peerq undrain`; what runs there goes on"
        )))
    }

    pub(super) async fn down(&mut self, cancel_jobs: bool) -> Answer<Option<Reply>> {
        self.require_admin("stop the node")?;
        let node = self.node.clone();
        let running = || node.peer.borrow().runner().running().map(|attempt| attempt.job).collect::<Vec<JobKey>>();
        if cancel_jobs {
            // The votes go at once and the daemon stays, so that no new job takes the place of a cancelled one.
            node.give(Input::Stop);
            running().into_iter().for_each(|job| node.give(Input::Cancel(job)));
            node.until(CANCEL_LIMIT, || node.peer.borrow().runner().attempts().next().is_none()).await;
        }
        let left = match running().len() {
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
        node.write(Input::Set(Setting::Drain { node: node.id, gpu: None, reason: Some("it is leaving".into()) }))
            .await?;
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
    fn member_named(&self, name: &str, prefers_gone: bool) -> Answer<NodeId> {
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

    fn gpu_named(&self, node: NodeId, name: &str) -> Answer<GpuId> {
        let peer = self.node.peer.borrow();
        let gpus = peer.gossip().state().machine(node).map_or(&[][..], |machine| &machine.gpus);
        let by_index = name.parse().ok().and_then(|index: usize| gpus.get(index));
        let found = by_index.or_else(|| gpus.iter().find(|gpu| gpu.uuid.eq_ignore_ascii_case(name)));
        let has = counted(gpus.len(), "GPU");
        found
            .map(|gpu| gpu.id())
            .ok_or(format!("there is no GPU {name:?}: that node has {has}\ntry: an index or UUID from `peerq gpus`"))
    }
}
