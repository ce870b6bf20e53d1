//! Invitations, and the ways in which a node stops or goes: down, revoke and forget. All are for admins.

use std::time::Duration;

use futures::future::OptionFuture;
use peerq_api::{
    Invitation,
    request::{Down, Invite, RemoveNode},
};
use peerq_gossip::{Member, MemberFact, NodeId, Removal};
use peerq_model::{
    Amendment, Error, Eviction, JobKey, Result, User,
    text::{counted, listed},
};
use peerq_placement::{Attempt, Input, JobEdit, Peer, policy::Actor};

use super::{
    admin::Admin,
    audit::{self, JobActions},
    changes::{describe, signed_cancel},
    client::{Client, until_closed},
};
use crate::{
    cluster::{
        Admission, LocalNode,
        calls::CheckHealth,
        guests::{self, MAX_GUESTS},
        rpc::Rpc,
    },
    core::Core,
    system::users::{Users, uid_named},
};

const MAX_TICKET_LIFETIME: Duration = Duration::from_secs(366 * 86_400);
/// Cancelled jobs get TERM, and KILL ten seconds later.
const CANCEL_LIMIT: Duration = Duration::from_secs(15);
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

pub async fn down(admin: &Admin<'_>, request: Down, client: &mut Client<Down>) -> Result<String> {
    let Admin { core, actor, .. } = *admin;
    // The record goes first, while this node still has the votes and the time to pass it on.
    audit::write(core, admin.take_record()).await;
    if request.cancel_jobs {
        // The votes go at once and the daemon stays, so that no new job takes the place of a cancelled one.
        core.send(Input::Stop);
        let (edits, audited) = core.read(|peer| cancels_of_running(peer, actor));
        audited.into_records(core, actor).into_iter().chain([Input::Edit(edits)]).for_each(|input| core.send(input));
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

pub async fn remove(admin: &Admin<'_>, rpc: &Rpc, request: RemoveNode) -> Result<String> {
    let (core, RemoveNode { node: name, removal, is_confirmed }) = (admin.core, request);
    // A member may have taken a guest's name since. The guest goes first, as that is the one that loses no work.
    if let Some(revocation) = core.read(|peer| guests::revocation(peer, &name)).filter(|_| removal == Removal::Revoked)
    {
        admin.write([Input::Set(revocation)]).await?;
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
        _ if !is_confirmed && core.read(|peer| has_last_records(peer, node)) => {
            return Err(Error::invalid(format!(
                "{name} is the last node that has all the records of ended jobs; nothing was changed"
            ))
            .remedy("bring it back and `peerq leave` there, or again with --yes to give those records up for good"));
        }
        Removal::Forgotten => {
            format!("{name} is forgotten; the jobs that ran there are lost, and are retried where allowed")
        }
        Removal::Revoked => {
            format!("{name} is revoked; once the machine is surely off, `peerq forget` frees what waits for it")
        }
        Removal::Left => return Err(Error::invalid("a node leaves by its own `peerq leave`")),
    };
    admin.write([Input::Membership(MemberFact::Removal(node, removal))]).await?;
    Ok(done)
}

fn has_last_records(peer: &Peer, node: NodeId) -> bool {
    let gossip = peer.gossip();
    let holders = gossip.members().current().map(Member::id).filter(|&member| gossip.state().has_all_records(member));
    holders.eq([node]) && !peer.archive().lacks(&peer.expected_job_records()).is_empty()
}

/// A node counts as up for some seconds after it has gone, so one that does not answer is given that long.
async fn is_down(core: &Core, rpc: &Rpc, node: NodeId) -> bool {
    tokio::select! {
        biased;
        is_down = core.wait_until(DETECTION_LIMIT, || core.read(|peer| !peer.gossip().is_up(node))) => is_down,
        Ok(_) = rpc.call(node, CheckHealth { users: Vec::new() }) => false,
    }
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
fn cancels_of_running(peer: &Peer, actor: &Actor) -> (Vec<(JobKey, JobEdit)>, JobActions) {
    let (queue, mut edits, mut audited) = (&peer.gossip().state().queue, Vec::new(), JobActions::default());
    for &Attempt { job, task, number, ref info, .. } in peer.runner().running() {
        let is_superseded = queue.get(job).is_some_and(|job| {
            job.live.iter().any(|live| job.info.task_at(live.place) == task && live.number > number)
        });
        let eviction = Eviction::requeue(task, number);
        let cancel = task.map_or(JobEdit::Cancel, |task| JobEdit::Amend(Amendment::CancelTasks(task, task)));
        let changes = match is_superseded {
            true => vec![JobEdit::Amend(Amendment::Evict(eviction))],
            false => signed_cancel(peer, actor, job, info, cancel),
        };
        if info.user != actor.user {
            changes.iter().filter_map(describe).for_each(|(verb, value)| audited.add(verb, info, value));
        }
        edits.extend(changes.into_iter().map(|edit| (job, edit)));
    }
    (edits, audited)
}
