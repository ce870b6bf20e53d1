//! How a node gets in: tickets, and both sides of the conversation with a member.

use std::{rc::Rc, time::Duration};

use anyhow::{Result, bail};
use peerq_api::text::printable;
use peerq_gossip::{Member, MemberFact, NodeId, NodeKey, Profile, Removal, codec::MAX_FRAME_BYTES};
use peerq_net::{Caller, Contact, Directory, Net, Stream, Ticket, read_frame, write_frame};
use peerq_placement::{
    Guest, Input, Setting,
    model::{User, limits},
    policy::listed,
};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncReadExt, time::timeout};

use crate::{
    clock, guests,
    identity::{Identity, MOST_ADDRESSES, check_name},
    node::Node,
};

/// A ticket still works when some of the members that it names are down.
const CONTACTS: usize = 3;
const MOST_MEMBERS: usize = 10_000;
const APPLICATION_BYTES: usize = 4096;
const CONVERSATION_LIMIT: Duration = Duration::from_secs(15);
/// Long enough for a node that has just died to be seen as down, when its successor asks for its name.
const NAME_WAIT: Duration = Duration::from_secs(5);
const CATCH_UP_WAIT: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Application {
    secret: [u8; 16],
    profile: Profile,
    /// The name is only the host's, so another will do.
    takes_any_name: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Admission {
    name: String,
    /// All of them, the joiner included, or for a guest a few.
    members: Vec<Member>,
    guest_of: Option<String>,
}

type Decision = Result<Admission, String>;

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

pub fn contacts(node: &Node) -> Vec<Contact> {
    // The network may have come up, or changed, since this node told the others where it is.
    let present = node.identity.borrow().profile();
    let own = Contact { key: present.key, addresses: present.addresses };
    [own].into_iter().chain(likeliest_up(node).iter().skip(1).map(contact)).collect()
}

/// This node, and the few others that are likeliest to answer.
fn likeliest_up(node: &Node) -> Vec<Member> {
    let peer = node.peer.borrow();
    let gossip = peer.gossip();
    let mut others: Vec<&Member> =
        gossip.members().current().filter(|it| it.id() != node.id && gossip.is_up(it.id())).collect();
    others.sort_by_key(|member| (member.profile.part_time, member.number));
    [gossip.me()].into_iter().chain(others).take(CONTACTS).cloned().collect()
}

pub fn addresses(contact: &Contact) -> String {
    listed(contact.addresses.iter().map(ToString::to_string))
}

/// The names to try when this one is taken.
pub fn numbered(name: &str) -> impl Iterator<Item = String> + use<> {
    let stem: String = name.chars().take(limits::NODE_NAME_BYTES - 6).collect();
    (2..=MOST_MEMBERS + guests::MOST_GUESTS + 1).map(move |count| format!("{stem}-{count}"))
}

pub fn contact(member: &Member) -> Contact {
    Contact { key: member.profile.key, addresses: member.profile.addresses.clone() }
}

/// Asks each member on the ticket in turn, and notes the name and the members that the first to answer gives.
pub async fn join(identity: &mut Identity, ticket: &Ticket, takes_any_name: bool) -> Result<()> {
    let (net, _events) = Net::start(&identity.secret, None)?;
    net.set_directory(Directory { members: ticket.contacts.clone(), ..Directory::default() });
    let application = Application { secret: ticket.secret, profile: identity.profile(), takes_any_name };
    let mut failures = Vec::new();
    for contact in &ticket.contacts {
        match timeout(CONVERSATION_LIMIT, apply(&net.caller(), contact, &application))
            .await
            .unwrap_or_else(|it| Err(it.into()))
        {
            Ok(Ok(Admission { name, members, guest_of })) => {
                if guest_of.is_none() && members.iter().all(|member| member.profile.key != application.profile.key) {
                    bail!("the member's answer leaves this node out");
                }
                (identity.name, identity.introduction, identity.guest_of) = (name, members, guest_of);
                return Ok(());
            }
            Ok(Err(refusal)) => bail!("{}", refusal.lines().map(printable).collect::<Vec<_>>().join("\n")),
            Err(error) => failures.push(format!("{} ({error})", addresses(contact))),
        }
    }
    if ticket.expires < clock::wall() {
        bail!("{EXPIRED}");
    }
    bail!(
        "cannot reach a member of the ticket's cluster: {}\n\
         try: check that the member is up and its port is open, or get a new ticket from the cluster that you mean",
        failures.join("; ")
    )
}

const EXPIRED: &str = "the ticket has expired\ntry: get a new one with `peerq invite` on a member";

async fn apply(caller: &Caller, contact: &Contact, application: &Application) -> std::io::Result<Decision> {
    let mut stream = caller.ask_to_join(contact.key.id()).await?;
    write_frame(&mut stream, application).await?;
    read_frame(&mut stream, MAX_FRAME_BYTES).await
}

pub async fn answer(node: Rc<Node>, key: NodeKey, mut stream: Stream) {
    let Ok(Ok(application)) = timeout(CONVERSATION_LIMIT, read_frame(&mut stream, APPLICATION_BYTES)).await else {
        return;
    };
    // Never cut short: the next joiner would get its turn before this one's number is recorded.
    let decision = decide(&node, key, application).await;
    let telling = async {
        write_frame(&mut stream, &decision).await?;
        // Dropping the stream any sooner could cut the answer off.
        stream.read_u8().await
    };
    drop(timeout(CONVERSATION_LIMIT, telling).await);
}

async fn decide(node: &Node, key: NodeKey, application: Application) -> Decision {
    let Application { secret, mut profile, takes_any_name } = application;
    // A member that has just started may not know of the latest tickets, names and numbers.
    node.until(CATCH_UP_WAIT, || node.has_heard_peers()).await;
    let hash = Ticket::hash_of(&secret);
    let guest = node.peer.borrow().gossip().state().settings.guest(&hash).cloned();
    let expiry = node.peer.borrow().gossip().members().ticket_expiry(&hash);
    match guest.as_ref().map(|guest| guest.expires).or(expiry) {
        None => return Err("the ticket is not from this cluster\ntry: get one with `peerq invite` on a member".into()),
        Some(expiry) if expiry < clock::wall() => return Err(EXPIRED.into()),
        Some(_) => {}
    }
    let texts = [Some(&profile.release), profile.zone.as_ref()];
    let is_modest = profile.addresses.len() <= MOST_ADDRESSES
        && texts.iter().flatten().all(|it| it.len() <= limits::NODE_NAME_BYTES);
    if profile.key != key || !is_modest || check_name(&profile.name).is_err() {
        return Err("the request to join is malformed".into());
    }
    if let Some(guest) = guest {
        let name = guests::admit(node, hash, key, &profile.name).await?;
        return Ok(Admission { name, members: likeliest_up(node), guest_of: Some(guest.user.name) });
    }
    let is_in_use = |name: &str| namesakes(node, name, key).iter().any(|(_, is_alive)| *is_alive);
    if !takes_any_name {
        node.until(NAME_WAIT, || !is_in_use(&profile.name)).await;
    }
    // One at a time, so that two joiners get neither one name nor one number.
    let _turn = node.admissions.lock().await;
    if is_in_use(&profile.name) && !takes_any_name {
        return Err(format!("a running node is already named {}\ntry: another --name", profile.name));
    } else if is_in_use(&profile.name) {
        profile.name = numbered(&profile.name).find(|name| namesakes(node, name, key).is_empty()).unwrap_or_default();
    }
    let (number, count, known) = {
        let peer = node.peer.borrow();
        let members = peer.gossip().members();
        (members.unused_number(), members.current().count(), members.get(key.id()).map(|member| member.profile.key))
    };
    if count >= MOST_MEMBERS || known.is_some_and(|known| known != key) {
        return Err(format!(
            "the cluster cannot take this node: it has {count} members, and the limit is {MOST_MEMBERS}"
        ));
    }
    // A machine that was reinstalled takes its name back. Its old key is only revoked: nothing shows that it is gone.
    for (former, _) in namesakes(node, &profile.name, key) {
        node.give(Input::Membership(MemberFact::Removal(former, Removal::Revoked)));
    }
    let name = profile.name.clone();
    tracing::info!("{name} joins");
    let member = Member { generation: 0, boot: 0, number, joined: clock::wall(), profile };
    node.write(Input::Membership(MemberFact::Member(member))).await?;
    let members = node.peer.borrow().gossip().members().current().cloned().collect();
    Ok(Admission { name, members, guest_of: None })
}

/// The other members of this name, and whether each seems alive.
fn namesakes(node: &Node, name: &str, joiner: NodeKey) -> Vec<(NodeId, bool)> {
    let peer = node.peer.borrow();
    let gossip = peer.gossip();
    let named =
        gossip.members().current().filter(|it| it.profile.name.eq_ignore_ascii_case(name) && it.profile.key != joiner);
    named.map(|member| (member.id(), gossip.is_up(member.id()))).collect()
}
