//! A member's side of joining: it gives out tickets, and decides on those who show one.

use std::{rc::Rc, time::Duration};

use peerq_gossip::{Fingerprint, Location, Member, MemberFact, Members, NodeId, NodeKey, Profile, Removal};
use peerq_net::{Contact, MAX_ADDRESSES, Stream, Ticket, read_frame, write_frame};
use peerq_placement::{
    Guest, Input, Setting,
    model::{User, limits},
};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::{addresses, clock, guests, identity::check_name, node::Node};

/// A ticket still works when some of the members that it names are down.
const CONTACTS: usize = 3;
const MAX_MEMBERS: usize = 10_000;
const APPLICATION_BYTES: usize = 4096;
pub const CONVERSATION_LIMIT: Duration = Duration::from_secs(15);
/// Long enough for a node that has just died to be seen as down, when its successor asks for its name.
const NAME_WAIT: Duration = Duration::from_secs(5);
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

pub const EXPIRED: &str = "the ticket has expired\ntry: get a new one with `peerq invite` on a member";

#[derive(Serialize, Deserialize)]
pub enum Application {
    Join(Box<Joiner>),
    /// From a node that has a cluster, and does not know all the members on its ticket: is this that cluster?
    Return,
}

#[derive(Serialize, Deserialize)]
pub struct Joiner {
    pub secret: [u8; 16],
    pub profile: Profile,
    pub location: Location,
    /// The name is only the host's, so another will do.
    pub takes_any_name: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Admission {
    pub name: String,
    /// All of them, the joiner included, or for a guest those of `contacts`.
    pub members: Vec<Member>,
    /// Where a few members are now.
    pub contacts: Vec<Contact>,
    pub guest_of: Option<String>,
}

pub type Decision = Result<Admission, String>;

/// Another member with the name that a joiner wants.
struct Namesake {
    id: NodeId,
    is_up: bool,
    /// It ran on the joiner's own machine, and in the same folder.
    is_predecessor: bool,
}

/// With a user, the ticket is for a guest.
pub async fn invite(node: &Node, lifetime: Duration, user: Option<User>) -> Result<Ticket, String> {
    let (secret, expires) = (rand::random(), clock::wall() + lifetime);
    let hash = Ticket::hash_of(&secret);
    // The two kinds are recorded apart, so that a guest's ticket can never be taken for a member's.
    node.write(match user {
        Some(user) => Input::Set(Setting::Guest(hash, Guest { user, expires, machine: None }.into())),
        None => Input::Membership(MemberFact::Ticket(hash, expires)),
    })
    .await?;
    Ok(Ticket { secret, expires, contacts: contacts(node) })
}

/// This node, and the few others that are likeliest to answer.
pub fn contacts(node: &Node) -> Vec<Contact> {
    let peer = node.peer.borrow();
    let (gossip, members) = (peer.gossip(), peer.gossip().members());
    let mut others: Vec<&Member> = members.current().filter(|it| it.id() != node.id && gossip.is_up(it.id())).collect();
    others.sort_by_key(|member| (member.profile.part_time, member.number));
    // The network may have come up, or changed, since this node last looked.
    let location = addresses::locate(&node.identity.borrow(), &node.home.dir);
    let own = addresses::contact_at(gossip.me().profile.key, &location);
    [own].into_iter().chain(others.iter().map(|member| addresses::contact(members, member))).take(CONTACTS).collect()
}

/// The names to try when this one is taken.
pub fn numbered(name: &str) -> impl Iterator<Item = String> + use<> {
    let stem: String = name.chars().take(limits::NODE_NAME_BYTES - 6).collect();
    (2..=MAX_MEMBERS + guests::MAX_GUESTS + 1).map(move |count| format!("{stem}-{count}"))
}

pub async fn answer(node: Rc<Node>, key: NodeKey, mut stream: Stream) {
    let Ok(Ok(application)) = timeout(CONVERSATION_LIMIT, read_frame(&mut stream, APPLICATION_BYTES)).await else {
        return;
    };
    // A member that has just started may not know of the latest tickets, names and numbers.
    node.until(CATCH_UP_WAIT, || node.has_heard_peers()).await;
    // Never cut short: the next joiner would get its turn before this one's number is recorded.
    let decision = match application {
        Application::Join(joiner) => decide(&node, key, *joiner).await,
        Application::Return => recognise(&node, key),
    };
    let telling = async {
        write_frame(&mut stream, &decision).await?;
        // Dropping the stream any sooner could cut the answer off.
        stream.read_u8().await
    };
    drop(timeout(CONVERSATION_LIMIT, telling).await);
}

fn recognise(node: &Node, key: NodeKey) -> Decision {
    let peer = node.peer.borrow();
    let (members, settings) = (peer.gossip().members(), &peer.gossip().state().settings);
    if let Some(member) = members.current().find(|member| member.profile.key == key) {
        return Ok(admission(node, member.profile.name.clone(), None));
    }
    let guest = settings.guests().find_map(|(_, guest)| {
        let machine = guest.machine.as_ref().filter(|machine| machine.key == key && !machine.is_revoked)?;
        Some(admission(node, machine.name.clone(), Some(guest.user.name.clone())))
    });
    guest.ok_or("this cluster has no such node".into())
}

async fn decide(node: &Node, key: NodeKey, joiner: Joiner) -> Decision {
    let Joiner { secret, mut profile, location, takes_any_name } = joiner;
    let hash = Ticket::hash_of(&secret);
    let guest = node.peer.borrow().gossip().state().settings.guest(&hash).cloned();
    let expiry = node.peer.borrow().gossip().members().ticket_expiry(&hash);
    match guest.as_ref().map(|guest| guest.expires).or(expiry) {
        None => return Err("the ticket is not from this cluster\ntry: get one with `peerq invite` on a member".into()),
        Some(expiry) if expiry < clock::wall() => return Err(EXPIRED.into()),
        Some(_) => {}
    }
    let texts = [Some(&profile.release), profile.zone.as_ref()];
    let is_modest = profile.addresses.len().max(location.addresses.len()) <= MAX_ADDRESSES
        && location.host.iter().all(|host| addresses::is_host_name(&host.name))
        && texts.iter().flatten().all(|it| it.len() <= limits::NODE_NAME_BYTES);
    if profile.key != key || !is_modest || check_name(&profile.name).is_err() {
        return Err("the request to join is malformed".into());
    }
    if let Some(guest) = guest {
        let name = guests::admit(node, hash, key, &profile.name).await?;
        return Ok(admission(node, name, Some(guest.user.name)));
    }
    let namesakes = |name: &str| namesakes(node, name, key, location.fingerprint);
    let is_awaited = |namesake: &Namesake| namesake.is_up && !takes_any_name;
    // Its former self may have had a numbered name.
    let is_former_up = || {
        let peer = node.peer.borrow();
        let mut others = peer.gossip().members().current().map(Member::id).filter(|&id| id != key.id());
        others.any(|id| is_same_machine(peer.gossip().members(), id, location.fingerprint) && peer.gossip().is_up(id))
    };
    node.until(NAME_WAIT, || !namesakes(&profile.name).iter().any(is_awaited) && !is_former_up()).await;
    // One at a time, so that two joiners get neither one name nor one number.
    let _turn = node.admissions.lock().await;
    let is_free = |name: &String| namesakes(name).iter().all(|it| it.is_predecessor && !it.is_up);
    match &profile.name {
        name if is_free(name) => {}
        name if takes_any_name => profile.name = numbered(name).find(is_free).unwrap_or_default(),
        name if namesakes(name).iter().any(|namesake| namesake.is_up) => {
            return Err(format!("a running node is already named {name}\ntry: another --name"));
        }
        name => {
            return Err(format!(
                "a node that is down is already named {name}, and it seems to be another machine\n\
                 try: another --name; or, if this machine replaces it, `peerq forget {name}` on a member, and join again"
            ));
        }
    }
    let (number, count, known) = {
        let peer = node.peer.borrow();
        let members = peer.gossip().members();
        (members.unused_number(), members.current().count(), members.get(key.id()).map(|member| member.profile.key))
    };
    if count >= MAX_MEMBERS || known.is_some_and(|known| known != key) {
        return Err(format!(
            "the cluster cannot take this node: it has {count} members, and the limit is {MAX_MEMBERS}"
        ));
    }
    let name = profile.name.clone();
    tracing::info!("{name} joins");
    let drains = inherited_drains(node, key.id(), location.fingerprint);
    // A machine that was reinstalled takes its name back. Its old key is only revoked: its jobs may have survived.
    let revocations = namesakes(&name).into_iter().map(|former| MemberFact::Removal(former.id, Removal::Revoked));
    let member = MemberFact::Member(Member { generation: 0, boot: 0, number, joined: clock::wall(), profile });
    let location = MemberFact::Location(key.id(), Location { generation: 0, revision: 0, ..location });
    node.write_all(
        drains.into_iter().map(Input::Set).chain(revocations.chain([member, location]).map(Input::Membership)),
    )
    .await?;
    Ok(admission(node, name, None))
}

/// A machine that was drained for a fault still has that fault under a new key. One that left was drained only to leave.
fn inherited_drains(node: &Node, joiner: NodeId, fingerprint: Option<Fingerprint>) -> Vec<Setting> {
    let peer = node.peer.borrow();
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

fn admission(node: &Node, name: String, guest_of: Option<String>) -> Admission {
    let contacts = contacts(node);
    let is_told = |member: &&Member| guest_of.is_none() || contacts.iter().any(|it| it.key == member.profile.key);
    let members = node.peer.borrow().gossip().members().current().filter(is_told).cloned().collect();
    Admission { name, members, contacts, guest_of }
}

fn is_same_machine(members: &Members, member: NodeId, fingerprint: Option<Fingerprint>) -> bool {
    fingerprint.is_some() && members.location(member).and_then(|location| location.fingerprint) == fingerprint
}

fn namesakes(node: &Node, name: &str, joiner: NodeKey, fingerprint: Option<Fingerprint>) -> Vec<Namesake> {
    let peer = node.peer.borrow();
    let (gossip, members) = (peer.gossip(), peer.gossip().members());
    let named = members.current().filter(|it| it.profile.name.eq_ignore_ascii_case(name) && it.profile.key != joiner);
    let namesake =
        |id| Namesake { id, is_up: gossip.is_up(id), is_predecessor: is_same_machine(members, id, fingerprint) };
    named.map(Member::id).map(namesake).collect()
}
