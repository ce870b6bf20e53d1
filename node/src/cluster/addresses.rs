//! Where this node and the others can be dialled.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use peerq_gossip::{Fingerprint, Host, Location, Member, Members, NodeId};
use peerq_model::text::listed;
use peerq_net::{Contact, MAX_ADDRESSES};
use sha2::{Digest, Sha256};

use crate::config::{Advertise, is_host_name};

const BRIDGE_PREFIXES: [&str; 7] = ["docker", "br-", "virbr", "cni", "podman", "lxcbr", "lxdbr"];

struct Interface {
    ip: IpAddr,
    mac: Option<[u8; 6]>,
    /// A bridge for containers, or a link to the machine's own BMC. These have the same address on every machine.
    is_internal: bool,
}

/// For a node that reaches no other. Their daemons may well be running, at addresses that it does not know.
pub const IF_ALL_MOVED: &str = "if they are running but the address of every node has changed, run `peerq invite` here, \
                                then restart each of them with `peerq up --join TICKET`";

/// Where the node with these addresses and this state folder is now.
pub fn locate(listen: SocketAddr, advertise: Option<&Advertise>, dir: &Path) -> Location {
    let interfaces = interfaces();
    let port = advertise.and_then(|advertise| advertise.port).unwrap_or(listen.port());
    let (addresses, name) = match advertise {
        Some(Advertise { host, .. }) => host.parse().map_or((Vec::new(), Some(host.clone())), |ip| (vec![ip], None)),
        None if listen.ip().is_loopback() => (vec![listen.ip()], None),
        None if listen.ip().is_unspecified() => (useful_addresses(&interfaces), own_host_name()),
        None => (vec![listen.ip()], own_host_name()),
    };
    Location {
        generation: 0,
        revision: 0,
        addresses: addresses.into_iter().map(|ip| SocketAddr::new(ip, port)).collect(),
        host: name.map(|name| Host { name, port }),
        fingerprint: fingerprint(&interfaces, dir, listen),
        unknown: Default::default(),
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
