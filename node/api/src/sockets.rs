//! Who owns this machine's TCP sockets, which is all that keeps one user out of another's forwarded port.

use std::net::SocketAddr;

use procfs::net::{TcpNetEntry, TcpState};

#[derive(Debug, PartialEq, Eq)]
pub struct Socket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_listening: bool,
    pub uid: u32,
}

/// Leaves out those that no process holds any more, since the kernel lists them as root's.
pub fn all() -> Vec<Socket> {
    let canonical = |address: SocketAddr| SocketAddr::new(address.ip().to_canonical(), address.port());
    let socket = |entry: TcpNetEntry| Socket {
        local: canonical(entry.local_address),
        remote: canonical(entry.remote_address),
        is_listening: entry.state == TcpState::Listen,
        uid: entry.uid,
    };
    let tables = [procfs::net::tcp(), procfs::net::tcp6()].map(Result::unwrap_or_default);
    tables.into_iter().flatten().filter(|entry| entry.inode != 0).map(socket).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_listener_and_its_client_are_found_with_their_owner() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, uid) = (listener.local_addr().unwrap(), nix::unistd::geteuid().as_raw());
        let client = TcpStream::connect(address).unwrap();
        let sockets = all();
        assert!(sockets.iter().any(|it| it.local == address && it.is_listening && it.uid == uid));
        assert!(sockets.contains(&Socket {
            local: client.local_addr().unwrap(),
            remote: address,
            is_listening: false,
            uid
        }));
    }
}
