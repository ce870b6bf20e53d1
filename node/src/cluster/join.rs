//! A node resumes with the identity in its store, or else founds or joins a cluster under a new one.

use std::{collections::BTreeSet, path::Path, time::Duration};

use anyhow::{Result, bail};
use peerq_api::text::printable;
use peerq_gossip::{Location, Member, NodeKey, Profile, codec::MAX_FRAME_BYTES};
use peerq_model::{Error, ErrorKind};
use peerq_net::{Caller, Contact, Directory, Net, Ticket, read_frame, write_frame};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    addresses, data_loss,
    identity::{self, Identity, StoreLocation},
};
use crate::{config::Options, core::clock, store::Store};

/// Those of the latest ticket, and as many from before.
const MAX_HINTS: usize = 6;

pub(super) const CONVERSATION_LIMIT: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Resumed,
    Joined,
    Founded,
}

pub async fn enrol(found: Option<Store>, path: &Path, options: &Options) -> Result<(Store, Identity, Start)> {
    let mut fresh = Identity::generate();
    let ticket = options.join.as_deref().map(str::parse::<Ticket>).transpose();
    if let Some(mut store) = found {
        let mut identity = Identity::load(&store)?;
        let is_copy = identity.store_location != StoreLocation::of(&store.path) && !options.moved;
        let dir = path.display();
        let lost = if is_copy { None } else { data_loss::check(&mut store, &identity, path)? };
        match (identity.retired.as_ref().or(lost.as_ref()), &options.join) {
            (None, _) if !is_copy => {
                identity.update(options)?;
                identity.store_location = StoreLocation::of(&store.path);
                match ticket {
                    // A start script may still give the ticket with which the node once joined.
                    Err(error) if error.kind == ErrorKind::Unsupported => {
                        tracing::warn!("ignoring --join: {}", error.cause)
                    }
                    Err(error) => bail!(error),
                    Ok(Some(ticket)) => refresh(&mut identity, &ticket, &store, path).await?,
                    Ok(None) => {}
                }
                return Ok((store, identity, Start::Resumed));
            }
            (Some(reason), None) => {
                let remedy = format!(
                    "`peerq up --join TICKET`, which ends its jobs and gives it a new key and an empty store; \
                     then `peerq forget {}`, which frees whatever waits for the old key",
                    identity.name
                );
                bail!(Error::invalid(format!("the node in {dir} cannot go on under its key: {reason}")).remedy(remedy));
            }
            (None, None) => {
                let cause = format!(
                    "the store in {dir} was copied or moved from elsewhere, and two nodes must never share a key"
                );
                bail!(Error::invalid(cause).remedy("`peerq up --join TICKET` to join as a new node, or `peerq up --moved` if this is the only and latest copy"));
            }
            (Some(_), Some(_)) => fresh = Identity { secret: fresh.secret, retired: None, guest_of: None, ..identity },
            (None, Some(_)) => {}
        }
    }
    let ticket = ticket?;
    fresh.update(options)?;
    if let Some(ticket) = &ticket {
        join(&mut fresh, ticket, path, options.name.is_none()).await?;
    }
    let mut store = Store::create(path, identity::NOTE, |file| {
        fresh.store_location = StoreLocation::of(file);
        fresh.clone()
    })?;
    data_loss::check(&mut store, &fresh, path)?;
    Ok((store, fresh, if ticket.is_some() { Start::Joined } else { Start::Founded }))
}

#[derive(Serialize, Deserialize)]
pub enum JoinRequest {
    Join(Box<Joiner>),
    /// From a node that has a cluster, and does not know all the members on its ticket: is this that cluster?
    Rejoin,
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
pub struct Welcome {
    pub name: String,
    /// All of them, the joiner included, or for a guest those of `contacts`.
    pub members: Vec<Member>,
    /// Where a few members are now.
    pub contacts: Vec<Contact>,
    pub guest_of: Option<String>,
}

pub(super) type Decision = peerq_model::Result<Welcome>;

pub(super) fn ticket_expired() -> Error {
    Error::denied("the ticket has expired").remedy("get a new one with `peerq invite` on a member")
}

/// Notes the name and the members that the first member to answer gives.
async fn join(identity: &mut Identity, ticket: &Ticket, dir: &Path, takes_any_name: bool) -> Result<()> {
    let location = identity.locate(dir);
    let (key, profile) = (identity.secret.key(), identity.profile(&location));
    let request = JoinRequest::Join(Joiner { secret: ticket.secret, profile, location, takes_any_name }.into());
    let Welcome { name, members, contacts, guest_of } = match ask(identity, ticket, &request).await? {
        Ok(Ok(welcome)) => welcome,
        Ok(Err(Error { kind, cause, remedy })) => {
            bail!(Error { kind, cause: printable(&cause).into(), remedy: remedy.map(|it| printable(&it).into()) })
        }
        Err(_) if ticket.expires < clock::wall() => bail!(ticket_expired()),
        Err(failures) => bail!(failures.within("cannot reach a member of the ticket's cluster").remedy(
            "check that the member is up and its port is open, or get a new ticket from the cluster that you mean"
        )),
    };
    if guest_of.is_none() && members.iter().all(|member| member.profile.key != key) {
        bail!("the member accepted this node, but did not list it among the cluster's members");
    }
    if guest_of.is_none() && name != identity.name {
        let wanted = &identity.name;
        tracing::warn!(
            "another machine is named {wanted}, so this node is {name}; if this machine replaces that one, run \
             `peerq forget {wanted}` on a member, and start this node again with `--name {wanted}`"
        );
    }
    (identity.name, identity.introduction, identity.guest_of, identity.hints) = (name, members, guest_of, contacts);
    Ok(())
}

/// Takes the addresses on a ticket of the node's own cluster, even one that has expired, and refuses any other ticket.
async fn refresh(identity: &mut Identity, ticket: &Ticket, store: &Store, dir: &Path) -> Result<()> {
    let unknown = count_unknown_members(identity, ticket, store, dir)?;
    let knows_none = unknown == ticket.contacts.len();
    // They may have joined while this node was away, and a member dials only those whom it knows to be members.
    if knows_none || (unknown > 0 && identity.guest_of.is_none()) {
        let doubt = match ask(identity, ticket, &JoinRequest::Rejoin).await? {
            Ok(Ok(Welcome { members, .. })) => {
                identity.introduction.retain(|known| members.iter().all(|member| member.id() != known.id()));
                identity.introduction.extend(members);
                None
            }
            Ok(Err(_)) => Some(String::new()),
            Err(failures) => Some(format!(", as far as it can tell, since none of its members answers: {failures}")),
        };
        if let Some(doubt) = doubt.filter(|_| knows_none) {
            let dir = dir.display();
            let cause =
                format!("the node in {dir} already has a cluster, and the ticket is from another cluster{doubt}");
            bail!(Error::invalid(cause).remedy(format!(
                "leave out --join to stay; to change clusters, run `peerq leave` on this node and join again; if it \
                 was founded by mistake or is a guest, stop it, `mv {dir} {dir}.old`, and join again"
            )));
        }
    }
    let others = ticket.contacts.iter().filter(|contact| contact.key != identity.secret.key());
    let mut hints: Vec<Contact> = others.map(|it| addresses::with_hints(it.clone(), &identity.hints)).collect();
    // The ticket may be the older of the two, as one in a start script is.
    hints.extend(identity.hints.drain(..).filter(|held| ticket.contacts.iter().all(|it| it.key != held.key)));
    hints.truncate(MAX_HINTS);
    identity.hints = hints;
    tracing::info!("{} is already in the ticket's cluster, and takes its peers' addresses from it", identity.name);
    Ok(())
}

fn count_unknown_members(identity: &Identity, ticket: &Ticket, store: &Store, dir: &Path) -> Result<usize> {
    let mut unknown: BTreeSet<NodeKey> = ticket.contacts.iter().map(|contact| contact.key).collect();
    identity.introduction.iter().for_each(|member| _ = unknown.remove(&member.profile.key));
    if identity.guest_of.is_some() {
        identity.hints.iter().for_each(|hint| _ = unknown.remove(&hint.key));
    } else if !unknown.is_empty() {
        let peer = identity.recover_peer(store, &identity.locate(dir))?;
        peer.gossip().members().ever().for_each(|member| _ = unknown.remove(&member.profile.key));
    }
    Ok(ticket.contacts.iter().filter(|contact| unknown.contains(&contact.key)).count())
}

/// Asks each member on the ticket in turn. Returns the first decision, or else why none answered.
async fn ask(identity: &Identity, ticket: &Ticket, request: &JoinRequest) -> Result<peerq_model::Result<Decision>> {
    let (net, _events) = Net::start(&identity.secret, None)?;
    net.set_directory(Directory { members: ticket.contacts.clone(), ..Directory::default() });
    let mut failures = Vec::new();
    for contact in ticket.contacts.iter().filter(|contact| contact.key != identity.secret.key()) {
        let answer = timeout(CONVERSATION_LIMIT, ask_one(&net.caller(), contact, request)).await;
        match answer.unwrap_or_else(|late| Err(late.into())) {
            Ok(decision) => return Ok(Ok(decision)),
            Err(error) => failures.push(printable(&format!("{contact} ({error})")).to_string()),
        }
    }
    Ok(Err(Error::unavailable(failures.join("; "))))
}

async fn ask_one(caller: &Caller, contact: &Contact, request: &JoinRequest) -> std::io::Result<Decision> {
    let mut stream = caller.ask_to_join(contact.key.id()).await?;
    write_frame(&mut stream, request).await?;
    read_frame(&mut stream, MAX_FRAME_BYTES).await
}
