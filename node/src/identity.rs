//! Who a node is: its key, and what it remembers of how it was started.

use std::{
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Result, anyhow};
use nix::{ifaddrs::getifaddrs, net::if_::InterfaceFlags};
use peerq_gossip::{Member, Profile};
use peerq_net::Secret;
use peerq_placement::model::limits;
use serde::{Deserialize, Serialize};

use crate::{DEFAULT_PORT, Options, RELEASE, store::Store};

pub const NOTE: &str = "identity";
pub const MOST_ADDRESSES: usize = 4;

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub secret: Secret,
    pub name: String,
    pub listen: SocketAddr,
    pub zone: Option<String>,
    pub part_time: bool,
    /// The members that the node was told of when it joined.
    pub introduction: Vec<Member>,
    pub place: Place,
    /// Why this key must never be used again.
    pub retired: Option<String>,
    /// Set on a guest, to the user that the cluster takes it for.
    pub guest_of: Option<String>,
}

/// Where a store lies. Two nodes with one key could each vote, so a store found elsewhere is taken for a copy.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    machine: String,
    inode: u64,
}

impl Place {
    pub fn of(store: &Path) -> Self {
        let machine = fs::read_to_string("/etc/machine-id").unwrap_or_default().trim().into();
        Self { machine, inode: fs::metadata(store).map_or(0, |metadata| metadata.ino()) }
    }
}

impl Identity {
    pub fn generate() -> Self {
        Self {
            secret: Secret::generate(),
            name: host_name(),
            listen: SocketAddr::new(Ipv4Addr::UNSPECIFIED.into(), DEFAULT_PORT),
            zone: None,
            part_time: false,
            introduction: Vec::new(),
            place: Place::default(),
            retired: None,
            guest_of: None,
        }
    }

    pub fn load(store: &Store) -> Result<Self> {
        Ok(store.note(NOTE)?.ok_or_else(|| store.corrupt("it has no key"))?)
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        Ok(store.set_note(NOTE, self)?)
    }

    /// Applies the options, and checks the port. libp2p would share a port that is in use, without a word.
    pub fn update(&mut self, options: &Options) -> Result<()> {
        if self.guest_of.is_some() {
            return Ok(());
        }
        self.name = options.name.clone().unwrap_or(self.name.clone());
        self.zone = options.zone.clone().or(self.zone.take()).filter(|zone| !zone.is_empty());
        self.part_time = options.part_time.unwrap_or(self.part_time);
        let wanted = options.listen.unwrap_or(self.listen);
        // Port 0 means any, and the last one is best: the other members know it.
        let last = (wanted.port() == 0 && wanted.ip() == self.listen.ip() && self.place != Place::default())
            .then_some(self.listen);
        let free = last.and_then(|last| TcpListener::bind(last).ok()).map_or_else(|| TcpListener::bind(wanted), Ok);
        self.listen = free.and_then(|listener| listener.local_addr()).map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => {
                anyhow!("the port {wanted} is in use\ntry: stop what listens there, or choose another with --listen IP:PORT")
            }
            _ => anyhow!("cannot listen on {wanted}: {error}\ntry: --listen with an address of this machine, and a port above 1023"),
        })?;
        Ok(())
    }

    pub fn profile(&self) -> Profile {
        let Self { name, zone, part_time, .. } = self.clone();
        Profile {
            key: self.secret.key(),
            name,
            addresses: addresses(self.listen),
            release: RELEASE.into(),
            zone,
            part_time,
        }
    }
}

/// Names go into paths, variables and lists, so they are kept to what a host name may hold.
pub fn check_name(name: &str) -> Result<String, String> {
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    if is_plain
        && name.starts_with(|letter: char| letter.is_ascii_alphanumeric())
        && name.len() <= limits::NODE_NAME_BYTES
    {
        return Ok(name.into());
    }
    Err(format!(
        "use up to {} letters, digits, '-', '_' and '.', starting with a letter or digit",
        limits::NODE_NAME_BYTES
    ))
}

fn host_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    check_name(host.to_string_lossy().split('.').next().unwrap_or_default()).unwrap_or_else(|_| "node".into())
}

/// Where the others can dial a node that listens there.
fn addresses(listen: SocketAddr) -> Vec<SocketAddr> {
    if !listen.ip().is_unspecified() {
        return vec![listen];
    }
    let is_up = |flags: InterfaceFlags| flags.contains(InterfaceFlags::IFF_UP);
    let mut found: Vec<(bool, IpAddr)> = Vec::new();
    for interface in getifaddrs().into_iter().flatten().filter(|interface| is_up(interface.flags)) {
        let Some(address) = interface.address else { continue };
        let v4 = address.as_sockaddr_in().map(|address| IpAddr::from(address.ip()));
        let v6 = address.as_sockaddr_in6().map(|it| it.ip()).filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::from);
        // A bridge for containers has the same address on every machine, so it comes last.
        let is_bridge =
            ["docker", "br-", "virbr", "cni"].iter().any(|prefix| interface.interface_name.starts_with(prefix));
        found.extend(if listen.is_ipv4() { v4 } else { v6 }.map(|ip| (is_bridge, ip)));
    }
    if found.iter().any(|(_, ip)| !ip.is_loopback()) {
        found.retain(|(_, ip)| !ip.is_loopback());
    }
    found.sort_by_key(|(is_bridge, _)| *is_bridge);
    found.iter().take(MOST_ADDRESSES).map(|(_, ip)| SocketAddr::new(*ip, listen.port())).collect()
}
