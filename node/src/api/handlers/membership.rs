//! Invitations, and the ways in which a node stops or goes: down, leave, revoke and forget. All are for admins.

use std::time::Duration;

use futures::future::OptionFuture;
use peerq_api::{
    Invitation,
    request::{Down, Invite, Leave, RemoveNode},
};
use peerq_gossip::{Member, MemberFact, NodeId, Removal};
use peerq_model::{
    Amendment, Error, Eviction, JobKey, Result, Setting, User,
    text::{counted, listed},
};
use peerq_placement::{Attempt, Input, JobEdit, Peer};

use super::client::{Client, until_closed};
use crate::{
    cluster::{
        Admission, LocalNode,
        calls::CheckHealth,
        guests::{self, MAX_GUESTS},
        rpc::Rpc,
    },
    core::{Core, STOP_LIMIT},
    system::users::{Users, uid_named},
};

const MAX_TICKET_LIFETIME: Duration = Duration::from_secs(366 * 86_400);
/// Cancelled jobs get TERM, and KILL ten seconds later.
const CANCEL_LIMIT: Duration = Duration::from_secs(15);
/// How long a leaving node waits for the others to hear of it, which they show by disconnecting.
const DISCONNECT_LIMIT: Duration = Duration::from_secs(3);
/// A node that has just gone is marked as down within this time.
const DETECTION_LIMIT: Duration = Duration::from_secs(6);
/// An id is taken for a name from this many digits on.
const MIN_ID_DIGITS: usize = 8;

pub async fn invite(
    core: &Core,
    admission: &Admission,
    users: &Users,
    local_node: &LocalNode,
    Invite { lifetime, user }: Invite,
) -> Result<Invitation> {
    if lifetime > MAX_TICKET_LIFETIME {
        return Err(Error::invalid("a ticket lasts a year at most").remedy("a shorter --expires"));
    }
    let user = OptionFuture::from(user.map(|name| user_for_guest(core, users, name))).await.transpose()?;
    let ticket = admission.invite(lifetime, user).await?;
    let is_local = ticket.contacts.iter().all(|contact| {
        !contact.addresses.is_empty() && contact.addresses.iter().all(|address| address.ip().is_loopback())
    });
    let cause = match local_node.listen().ip().is_loopback() {
        true => "this node listens on loopback",
        false => "this machine has no address but loopback",
    };
    let remark = is_local.then(|| format!("{cause}, so only nodes on this machine can join it"));
    Ok(Invitation { ticket: ticket.to_string(), remark })
}

async fn user_for_guest(core: &Core, users: &Users, name: String) -> Result<User> {
    if core.read(|peer| peer.gossip().state().settings.guests().count()) >= MAX_GUESTS {
        return Err(Error::invalid(format!("the cluster has invited {MAX_GUESTS} guests, which is the limit")));
    }
    match uid_named(name.clone()).await? {
        None => Err(Error::not_found(format!("this machine has no user {name:?}"))
            .remedy("create that user on every member first")),
        Some(0) => Err(Error::denied("a guest cannot act as root, whose jobs could take over any member")
            .remedy("an ordinary user")),
        Some(uid) => users.with_uid(uid).await,
    }
}

pub async fn down(core: &Core, request: Down, client: &mut Client<Down>) -> Result<String> {
    if request.cancel_jobs {
        // The votes go at once and the daemon stays, so that no new job takes the place of a cancelled one.
        core.send(Input::Stop);
        core.send(Input::Edit(core.read(cancels_of_running)));
        core.wait_until(CANCEL_LIMIT, || core.read(|peer| peer.runner().attempts().next().is_none())).await;
    }
    let (mut done, left) = (format!("stopped {}", core.name()), core.read(|peer| peer.runner().running().count()));
    if left > 0 {
        let jobs = counted(left, "job");
        done += &format!("; {jobs} left running, for `peerq up` to take back (`--cancel-jobs` ends them)");
    }
    let stopping = core.clone();
    client.after_reply(async move |stream| {
        if !stopping.is_stopping() {
            stopping.stop_or_hurry();
        }
        // The client takes the end of the connection for the end of the daemon.
        until_closed(stream).await;
    });
    Ok(done)
}

pub async fn leave(core: &Core, local_node: &LocalNode, client: &mut Client<Leave>) -> Result<String> {
    let (node, name) = (core.id(), core.name());
    core.read(|peer| check_that_others_can_go_on(peer, node))?;
    // A leave can be interrupted, and must then not have cost the node the reason for an earlier drain.
    let reason =
        core.read(|peer| peer.gossip().state().settings.own_drain_reason(node, None).unwrap_or("it is leaving").into());
    core.write(Input::Set(Setting::Drain { node, gpu: None, reason: Some(reason) })).await?;
    let running = || core.read(|peer| peer.runner().attempts().count());
    if running() > 0 {
        client.send(format!("waiting for {} to end here", counted(running(), "job"))).await?;
    }
    client.while_connected(core.wait_until(Duration::MAX, || running() == 0)).await?;
    core.read(|peer| check_that_others_can_go_on(peer, node))?;
    let _leaving = core.begin_leaving();
    core.stop_or_hurry();
    let has_no_vote = || core.read(|peer| peer.ledgers().kept().all(|(_, keepers)| !keepers.voters.contains(&node)));
    if !core.wait_until(STOP_LIMIT - 2 * DISCONNECT_LIMIT, has_no_vote).await {
        let cause =
            format!("{name} could not hand the jobs that it stores over to other nodes, so it has only stopped");
        return Err(Error::failed(cause).remedy("`peerq up`, then `peerq status`"));
    }
    core.write(Input::Membership(MemberFact::Removal(node, Removal::Left))).await?;
    local_node.retire_key("it has left its cluster");
    core.wait_until(DISCONNECT_LIMIT, || !core.read(hears_another_node)).await;
    Ok(format!("{name} has left the cluster"))
}

pub async fn remove(core: &Core, rpc: &Rpc, RemoveNode { node: name, removal }: RemoveNode) -> Result<String> {
    // A member may have taken a guest's name since. The guest goes first, as that is the one that loses no work.
    if let Some(revocation) = core.read(|peer| guests::revocation(peer, &name)).filter(|_| removal == Removal::Revoked)
    {
        core.write(Input::Set(revocation)).await?;
        return Ok(format!("the guest {name} is revoked; the jobs that it submitted stay"));
    }
    let node = core.read(|peer| member_named(peer, &name, removal == Removal::Forgotten))?;
    let name = core.name_of(node);
    let done = match removal {
        _ if node == core.id() => {
            let remedy = "`peerq leave`, or this command on another node";
            return Err(Error::invalid(format!("{name} is this node")).remedy(remedy));
        }
        Removal::Forgotten if !is_down(core, rpc, node).await => {
            return Err(Error::invalid(format!("{name} is up, and forgetting it could run its jobs twice"))
                .remedy(format!("`peerq leave` on {name}, or `peerq revoke`")));
        }
        Removal::Forgotten => {
            format!("{name} is forgotten; the jobs that ran there are lost, and are retried where allowed")
        }
        Removal::Revoked => {
            format!("{name} is revoked; once the machine is surely off, `peerq forget` frees what waits for it")
        }
        Removal::Left => return Err(Error::invalid("a node leaves by its own `peerq leave`")),
    };
    core.write(Input::Membership(MemberFact::Removal(node, removal))).await?;
    Ok(done)
}

/// A node counts as up for some seconds after it has gone, so one that does not answer is given that long.
async fn is_down(core: &Core, rpc: &Rpc, node: NodeId) -> bool {
    tokio::select! {
        biased;
        is_down = core.wait_until(DETECTION_LIMIT, || core.read(|peer| !peer.gossip().is_up(node))) => is_down,
        Ok(_) = rpc.call(node, CheckHealth { users: Vec::new() }) => false,
    }
}

fn hears_another_node(peer: &Peer) -> bool {
    peer.gossip().watched().any(|other| peer.gossip().answers(other))
}

fn check_that_others_can_go_on(peer: &Peer, node: NodeId) -> Result<()> {
    let mut voted_in = peer.ledgers().kept().filter(|(_, keepers)| keepers.voters.contains(&node));
    if hears_another_node(peer) && voted_in.all(|(_, keepers)| keepers.has_majority(|it| peer.gossip().answers(it))) {
        return Ok(());
    }
    Err(Error::invalid("too few other nodes answer to take over the jobs that this one stores")
        .remedy("`peerq status`, or `peerq down` to stop it"))
}

/// A reinstalled machine shares its name with its former self. Only `forget` means the former one.
pub fn member_named(peer: &Peer, name: &str, prefers_gone: bool) -> Result<NodeId> {
    let (gossip, members) = (peer.gossip(), peer.gossip().members());
    let is_named = |member: &&Member| {
        member.profile.name.eq_ignore_ascii_case(name)
            || (name.len() >= MIN_ID_DIGITS && member.id().to_string().starts_with(name))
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
        [] => Err(Error::not_found(format!("no node is named {name:?}"))
            .remedy(format!("one of {}", listed(members.current().map(|it| &it.profile.name))))),
        _ => Err(Error::invalid(format!("several nodes are named {name:?}"))
            .remedy(format!("one of the ids {}", listed(found.iter().map(NodeId::to_string))))),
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
