//! A member's side of guests: machines that are not trusted, and may act as one user only.
//!
//! A guest is no member. It gets no gossip, ledger or job, and cannot call. It may only open a stream that is served as
//! a client of the local socket would be, for the user that the cluster has on record for its key.

use std::{io, rc::Rc, time::Duration};

use peerq_gossip::{NodeKey, TicketHash};
use peerq_model::{Error, Guest, GuestMachine, Result, Setting, User};
use peerq_net::{Caller, Contact, ResumableStream, write_frame};
use peerq_placement::Peer;
use serde::{Deserialize, Serialize};
use tokio::{net::UnixStream, task::spawn_local, time::sleep};

use super::{local_node::LocalNode, rpc::splice};
use crate::{core::Core, system::users::Users};

pub const MAX_GUESTS: usize = 4096;
/// How soon a revocation ends a guest's open streams, and the transport learns of a guest that joined elsewhere.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The first frame that a member sends on a guest's stream.
#[derive(Serialize, Deserialize)]
pub enum Greeting {
    /// With the members to try next time.
    Welcome(Vec<Contact>),
    /// Another member may accept it.
    NotHere(Error),
    Revoked,
}

pub struct Guests {
    core: Core,
    caller: Caller,
    users: Rc<Users>,
    local_node: Rc<LocalNode>,
}

impl Guests {
    pub fn new(core: Core, caller: Caller, users: Rc<Users>, local_node: Rc<LocalNode>) -> Self {
        Self { core, caller, users, local_node }
    }

    pub async fn keep_transport_updated(self: Rc<Self>) {
        loop {
            self.update_transport();
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Tells the transport whose connections to leave open.
    pub(super) fn update_transport(&self) {
        let keys = |peer: &Peer| peer.gossip().state().settings.guest_machines().map(|(_, it)| it.key).collect();
        self.caller.set_guests(self.core.read(keys));
    }

    /// `serve` answers the guest as a local client.
    pub async fn answer<F: Future + 'static>(
        self: Rc<Self>,
        key: NodeKey,
        mut stream: ResumableStream,
        serve: impl FnOnce(User, UnixStream) -> F,
    ) -> io::Result<()> {
        let (ticket, user) = match self.identify(key).await {
            Ok(guest) => guest,
            Err(refusal) => return write_frame(&mut stream, &refusal).await,
        };
        // If it joined elsewhere a moment ago, the transport still takes it for a stranger, and allows it only two streams.
        self.update_transport();
        let is_welcome = |peer: &Peer| {
            let machine = peer.gossip().state().settings.guest(&ticket).and_then(|guest| guest.machine.as_ref());
            machine.is_some_and(|it| it.key == key && !it.is_revoked)
        };
        let serving = async {
            write_frame(&mut stream, &Greeting::Welcome(self.local_node.contacts())).await?;
            let (mut near, far) = UnixStream::pair()?;
            // In a task of its own, so that it sees its client go however the stream ends, and cancels what was attached.
            spawn_local(serve(user, far));
            splice(&mut stream, &mut near).await
        };
        tokio::select! {
            ended = serving => ended,
            () = async { while self.core.read(is_welcome) { sleep(POLL_INTERVAL).await } } => Ok(()),
        }
    }

    async fn identify(&self, key: NodeKey) -> Result<(TicketHash, User), Greeting> {
        let found = self.core.read(|peer| {
            peer.gossip().state().settings.guests().find_map(|(ticket, guest)| {
                guest.machine.as_ref().filter(|it| it.key == key).map(|it| (*ticket, guest.user.clone(), it.is_revoked))
            })
        });
        let (ticket, user, is_revoked) = found.ok_or(Greeting::NotHere(Error::not_found("it knows no such guest")))?;
        if is_revoked {
            Err(Greeting::Revoked)
        } else if self.users.with_uid(user.uid).await.map_err(Greeting::NotHere)? != user {
            Err(Greeting::NotHere(Error::not_found(format!("it has no user {} with uid {}", user.name, user.uid))))
        } else {
            Ok((ticket, user))
        }
    }
}

/// The setting that revokes the guest of this name, if there is one.
pub fn revocation(peer: &Peer, name: &str) -> Option<Setting> {
    peer.gossip().state().settings.guests().find_map(|(ticket, guest)| {
        let machine = guest.machine.as_ref().filter(|it| !it.is_revoked && it.name.eq_ignore_ascii_case(name))?;
        let machine = Some(GuestMachine { is_revoked: true, ..machine.clone() });
        Some(Setting::Guest(*ticket, Guest { machine, ..guest.clone() }.into()))
    })
}
