//! The runner's end of `peerq forward`.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use peerq_api::sockets;
use peerq_model::{Error, Result, User};
use peerq_net::write_frame;
use peerq_supervisor::protocol::{FromFile, MAX_CHUNK_BYTES};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::spawn_blocking,
};

use crate::cluster::rpc::Pipe;

/// What the server sends goes back in frames, so that the client can tell its end from a break.
pub async fn forward(mut server: TcpStream, stream: &mut impl Pipe) -> io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (tokio::io::split(stream), server.split());
    let inward = async {
        match tokio::io::copy(&mut from_client, &mut to_server).await {
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => return Err(error),
            // A server that takes no more may still have something to say.
            _ => drop(to_server.shutdown().await),
        }
        Ok(())
    };
    let outward = async {
        let mut buffer = vec![0; MAX_CHUNK_BYTES];
        let last = loop {
            match from_server.read(&mut buffer).await {
                Ok(0) => break FromFile::End,
                Ok(count) => write_frame(&mut to_client, &FromFile::Data(buffer[..count].to_vec().into())).await?,
                Err(error) => break FromFile::Failed(error.to_string()),
            }
        };
        write_frame(&mut to_client, &last).await.and(to_client.shutdown().await)
    };
    // The server too is told of a break, by a reset.
    tokio::try_join!(inward, outward).map(drop).inspect_err(|_| drop(server.set_zero_linger()))
}

/// The daemon may be root, so it connects only to what the user's own process listens on.
pub async fn connect(user: &User, port: u16) -> Result<TcpStream> {
    let sockets = spawn_blocking(sockets::all).await.unwrap_or_default();
    let listeners: Vec<_> = sockets.iter().filter(|it| it.is_listening && it.local.port() == port).collect();
    let refusal = |cause, remedy| Err(Error::unavailable(cause).remedy(remedy));
    let address = match listeners.first().map(|listener| listener.local.ip()) {
        None => return refusal(format!("nothing listens on port {port} there"), "again once the job's server is up"),
        Some(_) if listeners.iter().any(|listener| listener.uid != user.uid) => {
            return refusal(format!("port {port} there is not {}'s", user.name), "another port for the job's server");
        }
        Some(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ipv4Addr::LOCALHOST.into(),
        Some(IpAddr::V6(Ipv6Addr::UNSPECIFIED)) => Ipv6Addr::LOCALHOST.into(),
        Some(ip) => ip,
    };
    let stream = TcpStream::connect(SocketAddr::new(address, port)).await;
    let stream = stream.and_then(|it| it.set_nodelay(true).map(|()| it));
    stream.map_err(|error| Error::unavailable(format!("port {port} there: {error}")))
}
