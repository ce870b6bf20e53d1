//! A member's side of guests: machines that are not trusted, and may act as one user only.
//!
//! A guest is no member. It gets no gossip, ledger or job, and cannot call. It may only pay a *visit*: a stream that
//! is served as a client of the local socket would be, for the user that the cluster has on record for its key.

use std::{io, rc::Rc, time::Duration};

use peerq_gossip::{NodeKey, TicketHash};
use peerq_net::{Contact, ResumableStream, write_frame};
use peerq_placement::{Guest, GuestMachine, Input, Setting, model::User};
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, time::sleep};

use crate::{admission, calls::splice, node::Node, serve};

pub const MAX_GUESTS: usize = 4096;
/// How soon a revocation ends the visits that are under way, and the transport learns of a guest that joined elsewhere.
const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// The first frame of a visit.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// With the members to try next time.
    Welcome(Vec<Contact>),
    /// Another member may do.
    NotHere(String),
    Revoked,
}

/// Keeps the transport told whose connections to leave open.
pub async fn follow(node: Rc<Node>) {
    loop {
        publish(&node);
        sleep(LOOK_INTERVAL).await;
    }
}

fn publish(node: &Node) {
    let peer = node.peer.borrow();
    node.caller.set_guests(peer.gossip().state().settings.guest_machines().map(|(_, it)| it.key).collect());
}

/// Spends a guest's ticket on one machine, and returns that machine's name.
pub async fn admit(node: &Node, ticket: TicketHash, key: NodeKey, wanted: &str) -> Result<String, String> {
    let _turn = node.admissions.lock().await;
    let (guest, name) = {
        let peer = node.peer.borrow();
        let (members, settings) = (peer.gossip().members(), &peer.gossip().state().settings);
        let guest = settings.guest(&ticket).filter(|guest| guest.machine.is_none()).cloned();
        let taken = members.ever().map(|it| &it.profile.name).chain(settings.guest_machines().map(|(_, it)| &it.name));
        let taken: Vec<&String> = taken.collect();
        let mut names = [wanted.into()].into_iter().chain(admission::numbered(wanted));
        (guest, names.find(|name| !taken.iter().any(|it| it.eq_ignore_ascii_case(name))).unwrap_or_default())
    };
    let guest =
        guest.ok_or("a guest's ticket is for one machine, and this one is spent\ntry: ask an admin for another")?;
    tracing::info!("{name} joins as a guest of {}", guest.user.name);
    let machine = Some(GuestMachine { key, name: name.clone(), is_revoked: false });
    node.write(Input::Set(Setting::Guest(ticket, Guest { machine, ..guest }.into()))).await?;
    publish(node);
    Ok(name)
}

/// The setting that revokes the guest of this name, if there is one.
pub fn revocation(node: &Node, name: &str) -> Option<Setting> {
    let peer = node.peer.borrow();
    peer.gossip().state().settings.guests().find_map(|(ticket, guest)| {
        let machine = guest.machine.as_ref().filter(|it| !it.is_revoked && it.name.eq_ignore_ascii_case(name))?;
        let machine = Some(GuestMachine { is_revoked: true, ..machine.clone() });
        Some(Setting::Guest(*ticket, Guest { machine, ..guest.clone() }.into()))
    })
}

pub async fn answer(node: Rc<Node>, key: NodeKey, mut stream: ResumableStream) -> io::Result<()> {
    let (ticket, user) = match identify(&node, key).await {
        Ok(guest) => guest,
        Err(refusal) => return write_frame(&mut stream, &refusal).await,
    };
    // If it joined elsewhere a moment ago, the transport still takes it for a stranger, and allows it only two visits.
    publish(&node);
    let is_welcome = || {
        let peer = node.peer.borrow();
        let machine = peer.gossip().state().settings.guest(&ticket).and_then(|guest| guest.machine.as_ref());
        machine.is_some_and(|it| it.key == key && !it.is_revoked)
    };
    let visit = async {
        write_frame(&mut stream, &Greeting::Welcome(admission::contacts(&node))).await?;
        let (mut near, far) = UnixStream::pair()?;
        // Apart, so that it sees its client go however the visit ends, and cancels what was attached.
        tokio::task::spawn_local(serve::attend_guest(node.clone(), user, far));
        splice(&mut stream, &mut near).await
    };
    tokio::select! {
        ended = visit => ended,
        () = async { while is_welcome() { sleep(LOOK_INTERVAL).await } } => Ok(()),
    }
}

async fn identify(node: &Node, key: NodeKey) -> Result<(TicketHash, User), Greeting> {
    let found = node.peer.borrow().gossip().state().settings.guests().find_map(|(ticket, guest)| {
        guest.machine.as_ref().filter(|it| it.key == key).map(|it| (*ticket, guest.user.clone(), it.is_revoked))
    });
    let (ticket, user, is_revoked) = found.ok_or_else(|| Greeting::NotHere("it knows no such guest".into()))?;
    if is_revoked {
        Err(Greeting::Revoked)
    } else if node.users.with_uid(user.uid).await.map_err(Greeting::NotHere)? != user {
        Err(Greeting::NotHere(format!("it has no user {} with uid {}", user.name, user.uid)))
    } else {
        Ok((ticket, user))
    }
}
