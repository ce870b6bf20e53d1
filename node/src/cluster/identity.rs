//! Who a node is: its key, and what it remembers of how it was started.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::Result;
use peerq_gossip::{Location, Member, Profile};
use peerq_model::{Error, RELEASE, limits};
use peerq_net::{Contact, Secret};
use peerq_placement::Peer;
use serde::{Deserialize, Serialize};

use super::addresses;
use crate::{
    config::{Advertise, DEFAULT_PORT, Options},
    core::clock,
    store::Store,
};

pub const NOTE: &str = "identity";
pub const HINTS_NOTE: &str = "hints";

#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub secret: Secret,
    pub name: String,
    pub listen: SocketAddr,
    pub zone: Option<String>,
    pub part_time: bool,
    /// The members that the node was told of when it joined.
    pub introduction: Vec<Member>,
    pub store_location: StoreLocation,
    /// Why this key must never be used again.
    pub retired: Option<String>,
    /// Set on a guest, to the user that the cluster takes it for.
    pub guest_of: Option<String>,
    pub advertise: Option<Advertise>,
    /// Where a ticket or a member last said that some members are. A guest knows of no others, and rewrites
    /// them often, so they have a note of their own.
    #[serde(skip)]
    pub hints: Vec<Contact>,
}

/// Where a store is. Two nodes with one key could each vote, so a store found elsewhere is taken for a copy.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StoreLocation {
    machine: String,
    inode: u64,
}

impl StoreLocation {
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
            store_location: StoreLocation::default(),
            retired: None,
            guest_of: None,
            advertise: None,
            hints: Vec::new(),
        }
    }

    pub fn load(store: &Store) -> Result<Self> {
        let mut identity: Self = store.note(NOTE)?.ok_or_else(|| store.corrupt("it has no key"))?;
        identity.hints = store.note(HINTS_NOTE)?.unwrap_or_default();
        Ok(identity)
    }

    pub fn save(&self, store: &Store) -> Result<()> {
        store.set_note(NOTE, self)?;
        if store.note::<Vec<Contact>>(HINTS_NOTE)?.unwrap_or_default() != self.hints {
            store.set_note(HINTS_NOTE, &self.hints)?;
        }
        Ok(())
    }

    /// Applies the options, and checks the port. libp2p would share a port that is in use, without a word.
    pub fn update(&mut self, options: &Options) -> Result<()> {
        if self.guest_of.is_some() {
            return Ok(());
        }
        self.name = options.name.clone().unwrap_or(self.name.clone());
        self.zone = options.zone.clone().or(self.zone.take()).filter(|zone| !zone.is_empty());
        self.part_time = options.part_time.unwrap_or(self.part_time);
        self.advertise = options.advertise.clone().unwrap_or(self.advertise.take());
        let wanted = options.listen.unwrap_or(self.listen);
        // Port 0 means any, and the last one is best: the other members know it.
        let last =
            (wanted.port() == 0 && wanted.ip() == self.listen.ip() && self.store_location != StoreLocation::default())
                .then_some(self.listen);
        let free = last.and_then(|last| TcpListener::bind(last).ok()).map_or_else(|| TcpListener::bind(wanted), Ok);
        self.listen = free.and_then(|listener| listener.local_addr()).map_err(|error| match error.kind() {
            std::io::ErrorKind::AddrInUse => Error::invalid(format!("the port {wanted} is in use"))
                .remedy("stop what listens there, or choose another with --listen IP:PORT"),
            std::io::ErrorKind::AddrNotAvailable => {
                let port = wanted.port();
                Error::invalid(format!("cannot listen on {wanted}, which is not an address of this machine"))
                    .remedy(format!("`--listen 0.0.0.0:{port}`, which follows the machine's addresses as they change"))
            }
            _ => Error::failed(format!("cannot listen on {wanted}: {error}"))
                .remedy("--listen with an address of this machine, and a port above 1023"),
        })?;
        Ok(())
    }

    pub fn locate(&self, dir: &Path) -> Location {
        addresses::locate(self.listen, self.advertise.as_ref(), dir)
    }

    /// The peer, as the store has it.
    pub fn recover_peer(&self, store: &Store, location: &Location) -> Result<Peer> {
        let (profile, members) = (self.profile(location), self.introduction.clone());
        let peer = Peer::recover(clock::now(), rand::random(), profile, members, &store.records()?);
        Ok(peer.map_err(|error| store.unreadable(&error))?)
    }

    pub fn profile(&self, location: &Location) -> Profile {
        let Self { name, zone, part_time, .. } = self.clone();
        let addresses = location.addresses.clone();
        Profile { addresses, zone, part_time, ..Profile::new(self.secret.key(), name, RELEASE.into()) }
    }
}

/// Names go into paths, variables and lists, so they are kept to what a host name may hold.
pub fn check_name(name: &str) -> peerq_model::Result<String> {
    let most = limits::NODE_NAME_BYTES;
    let is_plain = name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter));
    if is_plain && name.starts_with(|letter: char| letter.is_ascii_alphanumeric()) && name.len() <= most {
        return Ok(name.into());
    }
    Err(Error::invalid(format!("use up to {most} letters, digits, '-', '_' and '.', starting with a letter or digit")))
}

fn host_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    check_name(host.to_string_lossy().split('.').next().unwrap_or_default()).unwrap_or_else(|_| "node".into())
}
