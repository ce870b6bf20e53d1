//! A member's side of joining: it gives out tickets, and decides on those who show one.

use std::{rc::Rc, time::Duration};

use peerq_gossip::{Fingerprint, Location, Member, MemberFact, Members, NodeId, NodeKey, Profile, Removal, TicketHash};
use peerq_model::{Error, Guest, GuestMachine, Result, Setting, User, limits};
use peerq_net::{MAX_ADDRESSES, Stream, Ticket, read_frame, write_frame};
use peerq_placement::{Input, Peer};
use tokio::{
    io::AsyncReadExt,
    sync::{Mutex, Semaphore},
    time::timeout,
};

use super::{
    guests::{Guests, MAX_GUESTS},
    identity::check_name,
    join::{CONVERSATION_LIMIT, Decision, JoinRequest, Joiner, Welcome, ticket_expired},
    local_node::LocalNode,
};
use crate::{
    config::is_host_name,
    core::{Core, clock},
};

const MAX_MEMBERS: usize = 10_000;
/// Joiners served at once. One more is closed unread.
const MAX_JOINS: usize = 2 * peerq_net::MAX_STRANGER_STREAMS;
const MAX_REQUEST_BYTES: usize = 4096;
/// Long enough for a node that has just died to be seen as down, when its successor asks for its name.
const NAME_WAIT: Duration = Duration::from_secs(5);
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

pub struct Admission {
    core: Core,
    local_node: Rc<LocalNode>,
    guests: Rc<Guests>,
    /// Joiners are admitted one at a time, so that no two get the same name or number.
    turn: Mutex<()>,
    joins: Semaphore,
}

/// Another member with the name that a joiner wants.
struct Namesake {
    id: NodeId,
    is_up: bool,
    /// It ran on the joiner's own machine, and in the same folder.
    is_predecessor: bool,
}

impl Admission {
    pub fn new(core: Core, local_node: Rc<LocalNode>, guests: Rc<Guests>) -> Self {
        Self { core, local_node, guests, turn: Mutex::default(), joins: Semaphore::new(MAX_JOINS) }
    }

    /// With a user, the ticket is for a guest.
    pub async fn invite(&self, lifetime: Duration, guest_user: Option<User>) -> Result<Ticket> {
        let (secret, expires) = (rand::random(), clock::wall() + lifetime);
        let hash = Ticket::hash_of(&secret);
        // The two kinds are recorded apart, so that a guest's ticket can never be taken for a member's.
        let record = match guest_user.map(|user| Guest { user, expires, machine: None, unknown: Default::default() }) {
            Some(guest) => Input::Set(Setting::Guest(hash, guest.into())),
            None => Input::Membership(MemberFact::Ticket(hash, expires)),
        };
        self.core.write(record).await?;
        Ok(Ticket { secret, expires, contacts: self.local_node.contacts() })
    }

    pub async fn answer(self: Rc<Self>, key: NodeKey, mut stream: Stream) {
        let Ok(_permit) = self.joins.try_acquire() else { return };
        let Ok(Ok(request)) = timeout(CONVERSATION_LIMIT, read_frame(&mut stream, MAX_REQUEST_BYTES)).await else {
            return;
        };
        // A member that has just started may not know of the latest tickets, names and numbers.
        self.core.wait_until(CATCH_UP_WAIT, || self.core.has_heard_peers()).await;
        // Never cut short: the next joiner would get its turn before this one's number is recorded.
        let decision = match request {
            JoinRequest::Join(joiner) => self.decide(key, *joiner).await,
            JoinRequest::Rejoin => self.core.read(|peer| self.recognise(peer, key)),
        };
        let replying = async {
            write_frame(&mut stream, &decision).await?;
            // Dropping the stream any sooner could cut the answer off.
            stream.read_u8().await
        };
        drop(timeout(CONVERSATION_LIMIT, replying).await);
    }

    fn recognise(&self, peer: &Peer, key: NodeKey) -> Decision {
        if let Some(member) = peer.gossip().members().current().find(|member| member.profile.key == key) {
            return Ok(self.welcome(member.profile.name.clone(), None));
        }
        let guest = peer.gossip().state().settings.guests().find_map(|(_, guest)| {
            let machine = guest.machine.as_ref().filter(|machine| machine.key == key && !machine.is_revoked)?;
            Some(self.welcome(machine.name.clone(), Some(guest.user.name.clone())))
        });
        guest.ok_or_else(|| Error::not_found("this cluster has no such node"))
    }

    async fn decide(&self, key: NodeKey, joiner: Joiner) -> Decision {
        let (hash, Joiner { profile, location, .. }) = (Ticket::hash_of(&joiner.secret), &joiner);
        let guest = self.core.read(|peer| peer.gossip().state().settings.guest(&hash).cloned());
        let expiry = self.core.read(|peer| peer.gossip().members().ticket_expiry(&hash));
        let unknown =
            || Error::denied("the ticket is not from this cluster").remedy("get one with `peerq invite` on a member");
        if guest.as_ref().map(|guest| guest.expires).or(expiry).ok_or_else(unknown)? < clock::wall() {
            return Err(ticket_expired());
        }
        let texts = [Some(&profile.release), profile.zone.as_ref()];
        let is_within_limits = profile.addresses.len().max(location.addresses.len()) <= MAX_ADDRESSES
            && location.host.iter().all(|host| is_host_name(&host.name))
            && texts.iter().flatten().all(|it| it.len() <= limits::NODE_NAME_BYTES);
        if profile.key != key || !is_within_limits || check_name(&profile.name).is_err() {
            return Err(Error::invalid("the request to join is malformed"));
        }
        match guest {
            Some(guest) => Ok(self.welcome(self.admit_guest(hash, profile).await?, Some(guest.user.name))),
            None => Ok(self.welcome(self.admit_member(joiner).await?, None)),
        }
    }

    /// Spends a guest's ticket on one machine, and returns that machine's name.
    async fn admit_guest(&self, ticket: TicketHash, profile: &Profile) -> Result<String> {
        let _turn = self.turn.lock().await;
        let (guest, name) = self.core.read(|peer| {
            let (members, settings) = (peer.gossip().members(), &peer.gossip().state().settings);
            let guest = settings.guest(&ticket).filter(|guest| guest.machine.is_none()).cloned();
            let guest_names = settings.guest_machines().map(|(_, it)| &it.name);
            let taken: Vec<&String> = members.ever().map(|it| &it.profile.name).chain(guest_names).collect();
            let mut names = [profile.name.clone()].into_iter().chain(numbered(&profile.name));
            (guest, names.find(|name| !taken.iter().any(|it| it.eq_ignore_ascii_case(name))).unwrap_or_default())
        });
        let spent = Error::denied("a guest's ticket is for one machine, and this one is spent");
        let guest = guest.ok_or(spent.remedy("ask an admin for another"))?;
        tracing::info!("{name} joins as a guest of {}", guest.user.name);
        let machine = Some(GuestMachine { key: profile.key, name: name.clone(), is_revoked: false });
        self.core.write(Input::Set(Setting::Guest(ticket, Guest { machine, ..guest }.into()))).await?;
        self.guests.update_transport();
        Ok(name)
    }

    /// Returns the new member's name.
    async fn admit_member(&self, Joiner { mut profile, location, takes_any_name, .. }: Joiner) -> Result<String> {
        let (key, fingerprint) = (profile.key, location.fingerprint);
        let namesakes = |name: &str| self.core.read(|peer| namesakes(peer, name, key, fingerprint));
        let is_awaited = |namesake: &Namesake| namesake.is_up && !takes_any_name;
        // Its former self may have had a numbered name.
        let is_former_up = |peer: &Peer| {
            let mut others = peer.gossip().members().current().map(Member::id).filter(|&id| id != key.id());
            others.any(|id| is_same_machine(peer.gossip().members(), id, fingerprint) && peer.gossip().is_up(id))
        };
        let is_settled = || !namesakes(&profile.name).iter().any(is_awaited) && !self.core.read(is_former_up);
        self.core.wait_until(NAME_WAIT, is_settled).await;
        let _turn = self.turn.lock().await;
        let is_free = |name: &String| namesakes(name).iter().all(|it| it.is_predecessor && !it.is_up);
        match &profile.name {
            name if is_free(name) => {}
            name if takes_any_name => profile.name = numbered(name).find(is_free).unwrap_or_default(),
            name if namesakes(name).iter().any(|namesake| namesake.is_up) => {
                return Err(Error::invalid(format!("a running node is already named {name}")).remedy("another --name"));
            }
            name => {
                let cause = format!("a node that is down is already named {name}, and it seems to be another machine");
                return Err(Error::invalid(cause).remedy(format!(
                    "another --name; or, if this machine replaces it, `peerq forget {name}` on a member, and join again"
                )));
            }
        }
        let (number, count, known) = self.core.read(|peer| {
            let members = peer.gossip().members();
            (members.unused_number(), members.current().count(), members.get(key.id()).map(|it| it.profile.key))
        });
        if count >= MAX_MEMBERS || known.is_some_and(|known| known != key) {
            let cause =
                format!("the cluster cannot take this node: it has {count} members, and the limit is {MAX_MEMBERS}");
            return Err(Error::invalid(cause));
        }
        let name = profile.name.clone();
        tracing::info!("{name} joins");
        let drains = self.core.read(|peer| inherited_drains(peer, key.id(), fingerprint)).into_iter().map(Input::Set);
        // A machine that was reinstalled takes its name back. Its old key is only revoked: its jobs may have survived.
        let revocations = namesakes(&name).into_iter().map(|former| MemberFact::Removal(former.id, Removal::Revoked));
        let member = MemberFact::Member(Member::admitted(profile, number, clock::wall()));
        let location = MemberFact::Location(key.id(), Location { generation: 0, revision: 0, ..location });
        self.core.write_all(drains.chain(revocations.chain([member, location]).map(Input::Membership))).await?;
        Ok(name)
    }

    fn welcome(&self, name: String, guest_of: Option<String>) -> Welcome {
        let contacts = self.local_node.contacts();
        let is_told = |member: &&Member| guest_of.is_none() || contacts.iter().any(|it| it.key == member.profile.key);
        let members = self.core.read(|peer| peer.gossip().members().current().filter(is_told).cloned().collect());
        Welcome { name, members, contacts, guest_of }
    }
}

/// The names to try when this one is taken.
fn numbered(name: &str) -> impl Iterator<Item = String> + use<> {
    let stem: String = name.chars().take(limits::NODE_NAME_BYTES - 6).collect();
    (2..=MAX_MEMBERS + MAX_GUESTS + 1).map(move |count| format!("{stem}-{count}"))
}

/// A machine that was drained for a fault still has that fault under a new key. One that left was drained only to leave.
fn inherited_drains(peer: &Peer, joiner: NodeId, fingerprint: Option<Fingerprint>) -> Vec<Setting> {
    let (members, shared) = (peer.gossip().members(), peer.gossip().state());
    let formers =
        members.ever().filter(|member| member.id() != joiner && is_same_machine(members, member.id(), fingerprint));
    let latest = formers.max_by_key(|member| member.number).map(Member::id);
    let Some(former) = latest.filter(|&id| members.removal(id) != Some(Removal::Left)) else { return Vec::new() };
    let (settings, gpus) = (&shared.settings, shared.machine(former).into_iter().flat_map(|machine| &machine.gpus));
    let drain =
        |gpu| Some(Setting::Drain { node: joiner, gpu, reason: Some(settings.own_drain_reason(former, gpu)?.into()) });
    let drains = gpus.map(|gpu| Some(gpu.id())).chain([None]).filter_map(drain);
    let window = settings.own_window(former).map(|begins| Setting::Window(joiner, Some(begins)));
    let maintenance = settings.maintenance(former).map(|it| Setting::Maintenance(joiner, it.clone().into()));
    drains.chain(window).chain(maintenance).collect()
}

fn is_same_machine(members: &Members, member: NodeId, fingerprint: Option<Fingerprint>) -> bool {
    fingerprint.is_some() && members.location(member).and_then(|location| location.fingerprint) == fingerprint
}

fn namesakes(peer: &Peer, name: &str, joiner: NodeKey, fingerprint: Option<Fingerprint>) -> Vec<Namesake> {
    let (gossip, members) = (peer.gossip(), peer.gossip().members());
    let named = members.current().filter(|it| it.profile.name.eq_ignore_ascii_case(name) && it.profile.key != joiner);
    let namesake =
        |id| Namesake { id, is_up: gossip.is_up(id), is_predecessor: is_same_machine(members, id, fingerprint) };
    named.map(Member::id).map(namesake).collect()
}
