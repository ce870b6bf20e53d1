//! TCP with Noise and Yamux, which listens on both IP versions and dials host names as well as addresses.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    num::NonZeroU8,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures::{FutureExt, future};
use libp2p::{
    Multiaddr, PeerId, Swarm, Transport, TransportError,
    core::{
        ConnectedPoint,
        muxing::StreamMuxerBox,
        transport::{Boxed, DialOpts, ListenerId, TransportEvent},
        upgrade::Version,
    },
    identity::Keypair,
    multiaddr::Protocol,
    noise,
    swarm::NetworkBehaviour,
    tcp,
};
use peerq_gossip::Host;
use socket2::SockRef;

use crate::{Contact, identity::MAX_DIALS, keepalive::SilenceWatchdog, muxer::Yamux, resolve};

/// A dial into a partition hangs until this, and the next one cannot start sooner.
pub const HANDSHAKE_LIMIT: Duration = Duration::from_secs(3);
/// The kernel would queue megabytes, and on a slow link a ping would wait behind them all.
const MAX_UNSENT_BYTES: u32 = 32 << 10;
/// All of a node's addresses are dialled at once, since each silent one would hold up the rest.
pub const CONCURRENT_DIALS: NonZeroU8 = NonZeroU8::new(MAX_DIALS as u8).unwrap();

type Tcp = tcp::tokio::Transport;

/// libp2p's own DNS transport bypasses the system's resolver, and so mDNS, LDAP and NIS.
struct NamedTcp(Tcp);

/// Keeps the system's error within reach of `source`, which libp2p's wrappers would skip.
#[derive(Debug, thiserror::Error)]
#[error("cannot connect")]
struct ConnectError(#[source] io::Error);

pub fn build(keypair: &Keypair) -> io::Result<Boxed<(PeerId, StreamMuxerBox)>> {
    let watch = |socket: tcp::tokio::TcpStream, _| {
        drop(SockRef::from(&socket.0).set_tcp_notsent_lowat(MAX_UNSENT_BYTES));
        SilenceWatchdog::new(socket)
    };
    let upgraded = NamedTcp(tcp())
        .map_err(ConnectError)
        .map(watch)
        .upgrade(Version::V1)
        .authenticate(noise::Config::new(keypair).map_err(io::Error::other)?)
        .multiplex(Yamux)
        .timeout(HANDSHAKE_LIMIT);
    let checked = upgraded.and_then(|(peer, muxer), endpoint| {
        future::ready(check_peer(peer, &endpoint).map(|()| (peer, StreamMuxerBox::new(muxer))))
    });
    Ok(Transport::boxed(checked))
}

/// A wildcard address of either IP version stands for both.
pub fn listen<B: NetworkBehaviour>(swarm: &mut Swarm<B>, address: SocketAddr) -> io::Result<()> {
    swarm.listen_on(multiaddr(address)).map_err(io::Error::other)?;
    if address.ip().is_unspecified() {
        let other: IpAddr = if address.is_ipv4() { Ipv6Addr::UNSPECIFIED.into() } else { Ipv4Addr::UNSPECIFIED.into() };
        let other = SocketAddr::new(other, address.port());
        // The kernel may lack that version.
        if let Err(error) = swarm.listen_on(multiaddr(other)) {
            tracing::debug!("cannot listen on {other}: {error:?}");
        }
    }
    Ok(())
}

pub fn multiaddrs(contact: &Contact) -> Vec<Multiaddr> {
    let named = |host: &Host| Multiaddr::from(Protocol::Dns(host.name.as_str().into())).with(Protocol::Tcp(host.port));
    contact.addresses.iter().copied().map(multiaddr).chain(contact.hosts.iter().map(named)).collect()
}

pub fn is_named(address: &Multiaddr) -> bool {
    matches!(address.iter().next(), Some(Protocol::Dns(_)))
}

fn multiaddr(address: SocketAddr) -> Multiaddr {
    Multiaddr::from(address.ip()).with(Protocol::Tcp(address.port()))
}

fn tcp() -> Tcp {
    Tcp::new(tcp::Config::default().nodelay(true))
}

/// The swarm checks only the connection that wins the race. A stale address, or that of a container bridge, may lead to
/// another node or to this one, and would then spoil the whole dial.
fn check_peer(found: PeerId, endpoint: &ConnectedPoint) -> io::Result<()> {
    match endpoint.get_remote_address().iter().last() {
        Some(Protocol::P2p(wanted)) if wanted != found => Err(io::Error::other("another node is at its address")),
        _ => Ok(()),
    }
}

async fn dial_host(host: Host, options: DialOpts) -> io::Result<tcp::tokio::TcpStream> {
    let addresses = resolve(&host).await;
    let dials: Vec<_> = addresses.into_iter().filter_map(|it| tcp().dial(multiaddr(it), options).ok()).collect();
    if dials.is_empty() {
        return Err(io::Error::other(format!("the name {} does not resolve", host.name)));
    }
    future::select_ok(dials).await.map(|(stream, _)| stream)
}

impl Transport for NamedTcp {
    type Output = <Tcp as Transport>::Output;
    type Error = io::Error;
    type ListenerUpgrade = <Tcp as Transport>::ListenerUpgrade;
    type Dial = <Tcp as Transport>::Dial;

    fn listen_on(&mut self, id: ListenerId, address: Multiaddr) -> Result<(), TransportError<io::Error>> {
        self.0.listen_on(id, address)
    }

    fn remove_listener(&mut self, id: ListenerId) -> bool {
        self.0.remove_listener(id)
    }

    fn dial(&mut self, address: Multiaddr, options: DialOpts) -> Result<Self::Dial, TransportError<io::Error>> {
        if let [Protocol::Dns(name), Protocol::Tcp(port), ..] = &address.iter().collect::<Vec<_>>()[..] {
            return Ok(dial_host(Host { name: name.to_string(), port: *port }, options).boxed());
        }
        self.0.dial(address, options)
    }

    fn poll(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<TransportEvent<Self::ListenerUpgrade, io::Error>> {
        Pin::new(&mut self.0).poll(context)
    }
}
