//! Where the others can dial this node, and telling them when that changes.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::ffi::OsStrExt,
    path::Path,
    rc::Rc,
    str::FromStr,
    time::Duration,
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use peerq_gossip::{Fingerprint, Host, Location, Member, MemberFact, Members, NodeId};
use peerq_net::{Contact, MAX_ADDRESSES};
use peerq_placement::{Input, policy::listed};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::{task::spawn_blocking, time::sleep};

use crate::{identity::Identity, node::Node};

const POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_HOST_NAME_BYTES: usize = 253;
const BRIDGE_PREFIXES: [&str; 7] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"];

/// The value of `--advertise`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advertise {
    /// A host name or an IP address.
    host: String,
    /// The port that the node listens on, if none is given.
    port: Option<u16>,
}

struct Interface {
    ip: IpAddr,
    mac: Option<[u8; 6]>,
    /// A bridge for containers, or a link to the machine's own BMC. These have the same address on every machine.
    is_internal: bool,
}

impl FromStr for Advertise {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const USAGE: &str = "give a host name or IP address that the other nodes can dial, and perhaps a port, such as \
                             gpu1.lab.example, 192.0.2.7:7477 or [2001:db8::7]:7477";
        let ip_in = |host: &str| host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host).parse();
        let (host, port) = match text.rsplit_once(':').filter(|_| ip_in(text).is_err()) {
            Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port > 0).ok_or(USAGE)?)),
            None => (text, None),
        };
        match ip_in(host) {
            Ok::<IpAddr, _>(ip) if !ip.is_unspecified() && !ip.is_multicast() => {
                Ok(Self { host: ip.to_string(), port })
            }
            Err(_) if is_host_name(host) => Ok(Self { host: host.into(), port }),
            _ => Err(USAGE),
        }
    }
}

/// Digits alone are a port, or an IP address with a mistake in it.
pub fn is_host_name(name: &str) -> bool {
    name.len() <= MAX_HOST_NAME_BYTES
        && name.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
        && !name.chars().all(|letter| letter.is_ascii_digit() || letter == '.')
}

/// For a node that reaches no other. Their daemons may well be running, at addresses that it does not know.
pub const IF_ALL_MOVED: &str = "if they run and every node's address has changed, `peerq invite` here, then restart each \
                                of them with `peerq up --join TICKET`";

/// Where the node with this identity and state folder is now.
pub fn locate(identity: &Identity, dir: &Path) -> Location {
    let (listen, interfaces) = (identity.listen, interfaces());
    let (addresses, name, port) = match &identity.advertise {
        Some(Advertise { host, port }) => match host.parse() {
            Ok(ip) => (vec![ip], None, port.unwrap_or(listen.port())),
            Err(_) => (Vec::new(), Some(host.clone()), port.unwrap_or(listen.port())),
        },
        None if listen.ip().is_loopback() => (vec![listen.ip()], None, listen.port()),
        None if listen.ip().is_unspecified() => (useful_addresses(&interfaces), own_host_name(), listen.port()),
        None => (vec![listen.ip()], own_host_name(), listen.port()),
    };
    Location {
        generation: 0,
        revision: 0,
        addresses: addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect(),
        host: name.map(|name| Host { name, port }),
        fingerprint: fingerprint(&interfaces, dir, listen),
    }
}

/// Announces the node's location, and again whenever it changes.
pub async fn follow(node: Rc<Node>, mut location: Location) {
    let generation = node.peer.borrow().gossip().me().generation;
    for revision in 0.. {
        let fact = MemberFact::Location(node.id, Location { generation, revision, ..location.clone() });
        node.give(Input::Membership(fact));
        location = loop {
            sleep(POLL_INTERVAL).await;
            drop_spent_hints(&node);
            let (identity, dir) = (node.identity.borrow().clone(), node.home.dir.clone());
            // Listing the interfaces waits for a lock of the kernel's, which a driver may hold for seconds.
            match spawn_blocking(move || locate(&identity, &dir)).await {
                Ok(present) if present != location => break present,
                _ => {}
            }
        };
        let key = node.peer.borrow().gossip().me().profile.key;
        tracing::info!("this node is now at {}", contact_at(key, &location));
    }
}

/// Where a member says that it is.
pub fn contact(members: &Members, member: &Member) -> Contact {
    let Member { profile, generation, .. } = member;
    let location = members.location(member.id()).filter(|location| location.generation >= *generation);
    location.map_or_else(|| Contact::at(profile.key, profile.addresses.clone()), |it| contact_at(profile.key, it))
}

/// The addresses at which a member is dialled, in words.
pub fn text(members: &Members, node: NodeId) -> String {
    members.get(node).map(|member| listed(contact(members, member).texts())).unwrap_or_default()
}

pub fn contact_at(key: peerq_gossip::NodeKey, location: &Location) -> Contact {
    Contact { key, addresses: location.addresses.clone(), hosts: location.host.iter().cloned().collect() }
}

/// Adds what a ticket said of the same node, which may be newer than what gossip has brought.
pub fn with_hints(mut contact: Contact, hints: &[Contact]) -> Contact {
    let key = contact.key;
    hints.iter().filter(|hint| hint.key == key).for_each(|hint| contact.extend(hint));
    contact
}

/// Once this node has caught up with the cluster, gossip knows at least as much as a ticket did of those who answer.
fn drop_spent_hints(node: &Node) {
    let (peer, mut identity) = (node.peer.borrow(), node.identity.borrow_mut());
    let gossip = peer.gossip();
    let is_spent = |hint: &Contact| {
        let member = gossip.members().get(hint.key.id());
        member.is_some_and(|member| gossip.answers(member.id()) || contact(gossip.members(), member) == *hint)
            || gossip.members().removal(hint.key.id()).is_some()
    };
    if gossip.has_caught_up() && identity.hints.extract_if(.., |hint| is_spent(hint)).count() > 0 {
        identity.save(&node.store.borrow()).unwrap_or_else(|error| tracing::debug!("{error}"));
    }
}

/// Every address of an interface that is up, but for IPv6's link-local ones, which mean nothing to another machine.
fn interfaces() -> Vec<Interface> {
    let all: Vec<_> =
        getifaddrs().into_iter().flatten().filter(|it| it.flags.contains(InterfaceFlags::IFF_UP)).collect();
    let mac_of = |name: &str| {
        let mut links = all.iter().filter(|it| it.interface_name == name).filter_map(|it| it.address);
        links.find_map(|address| address.as_link_addr().filter(|link| link.halen() >= 6)?.addr())
    };
    let found = all.iter().filter_map(|interface| {
        let (address, name) = (interface.address?, &interface.interface_name);
        let v4 = address.as_sockaddr_in().map(|it| it.ip());
        let v6 = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local());
        let is_bridge = BRIDGE_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
        Some(Interface {
            ip: v4.map(IpAddr::from).or(v6.map(IpAddr::from))?,
            mac: mac_of(name).filter(|mac| *mac != [0; 6]),
            is_internal: is_bridge || v4.is_some_and(|ip| ip.is_link_local()),
        })
    });
    found.collect()
}

/// The likeliest come first. Loopback is announced only where there is nothing else.
fn useful_addresses(interfaces: &[Interface]) -> Vec<IpAddr> {
    let mut useful: Vec<&Interface> = interfaces.iter().filter(|it| !it.ip.is_loopback()).collect();
    useful.sort_by_key(|interface| (interface.is_internal, interface.ip.is_ipv6()));
    if useful.is_empty() {
        useful.extend(interfaces.first());
    }
    useful.iter().take(MAX_ADDRESSES).map(|interface| interface.ip).collect()
}

fn own_host_name() -> Option<String> {
    let name = nix::unistd::gethostname().ok()?.into_string().ok()?;
    (is_host_name(&name) && name.split('.').next() != Some("localhost")).then_some(name)
}

/// What a reinstall keeps and another machine lacks. The machine id is neither: a reinstall changes it, and clones share
/// it. The folder tells apart several nodes on one machine.
fn fingerprint(interfaces: &[Interface], dir: &Path, listen: SocketAddr) -> Option<Fingerprint> {
    let board = fs::read("/sys/class/dmi/id/product_uuid").unwrap_or_default();
    let macs: BTreeSet<[u8; 6]> = interfaces.iter().filter(|it| !it.is_internal).filter_map(|it| it.mac).collect();
    // Cheap boards share one UUID, so it proves nothing alone. Nodes that meet on loopback are on one machine.
    (!macs.is_empty() || listen.ip().is_loopback()).then(|| {
        let parts = [&board[..], dir.as_os_str().as_bytes()].into_iter().chain(macs.iter().map(|mac| &mac[..]));
        parts.fold(Sha256::new(), Digest::chain_update).finalize().into()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn advertise(host: &str, port: Option<u16>) -> Result<Advertise, &'static str> {
        Ok(Advertise { host: host.into(), port })
    }

    #[test]
    fn what_nobody_could_dial_is_not_advertised() {
        for text in
            ["7477", ":7477", "0.0.0.0", "[::]:1", "a:0", "a:65536", "a:", "10.0.0.256", "a b", "-a", "http://a"]
        {
            assert!(text.parse::<Advertise>().is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn an_advertised_address_or_name_is_read_with_or_without_a_port(
            ip in any::<IpAddr>().prop_filter("dialable", |ip| !ip.is_unspecified() && !ip.is_multicast()),
            name in "[a-z][a-z0-9.-]{0,40}",
            port in 1u16..,
        ) {
            prop_assert_eq!(ip.to_string().parse(), advertise(&ip.to_string(), None));
            prop_assert_eq!(SocketAddr::new(ip, port).to_string().parse(), advertise(&ip.to_string(), Some(port)));
            prop_assert_eq!(name.parse(), advertise(&name, None));
            prop_assert_eq!(format!("{name}:{port}").parse(), advertise(&name, Some(port)));
        }

        #[test]
        fn no_text_panics_the_parser(text in "[\\[\\]:.0-9a-fé]{0,20}") {
            drop(text.parse::<Advertise>());
        }
    }
}
