//! The runner's end of `peerq forward`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use peerq_api::sockets;
use peerq_net::write_frame;
use peerq_placement::model::User;
use tokio::{net::TcpStream, task::spawn_blocking};

use crate::calls::{Pipe, splice};

pub async fn forward(user: &User, port: u16, stream: &mut impl Pipe) -> io::Result<()> {
    let connected = connect(user, port).await;
    write_frame(stream, &connected.as_ref().map(drop)).await?;
    splice(stream, &mut connected.map_err(io::Error::other)?).await
}

/// The daemon may be root, so it connects only to what the user's own process listens on.
async fn connect(user: &User, port: u16) -> Result<TcpStream, String> {
    let sockets = spawn_blocking(sockets::all).await.unwrap_or_default();
    let listeners: Vec<_> = sockets.iter().filter(|it| it.is_listening && it.local.port() == port).collect();
    let address = match listeners.first() {
        None => return Err(format!("nothing listens on port {port} there\ntry: again once the job's server is up")),
        Some(_) if listeners.iter().any(|listener| listener.uid != user.uid) => {
            return Err(format!("port {port} there is not {}'s\ntry: another port for the job's server", user.name));
        }
        Some(listener) => match listener.local.ip() {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            ip => ip,
        },
    };
    let stream = TcpStream::connect(SocketAddr::new(address, port)).await;
    stream.and_then(|it| it.set_nodelay(true).map(|()| it)).map_err(|error| format!("port {port} there: {error}"))
}
