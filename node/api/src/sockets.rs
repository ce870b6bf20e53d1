//! Who owns this machine's TCP sockets, which is all that keeps one user out of another's forwarded port.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
};

const LISTENING: &str = "0A";

#[derive(Debug, PartialEq, Eq)]
pub struct Socket {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub is_listening: bool,
    pub uid: u32,
}

/// Leaves out those that no process holds any more, since the kernel lists them as root's.
pub fn all() -> Vec<Socket> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| fs::read_to_string(path).unwrap_or_default());
    tables.iter().flat_map(|table| table.lines()).filter_map(parse).collect()
}

fn parse(line: &str) -> Option<Socket> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    let (local, remote) = (address(local)?, address(remote)?);
    (inode != "0").then_some(Socket { local, remote, is_listening: state == LISTENING, uid: uid.parse().ok()? })
}

/// The kernel prints each four bytes of an address as a number in this machine's byte order.
fn address(text: &str) -> Option<SocketAddr> {
    let (words, port) = text.split_once(':')?;
    let word = |at| Some(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..words.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let v4 = <[u8; 4]>::try_from(&bytes[..]).map(IpAddr::from);
    let ip = v4.or_else(|_| <[u8; 16]>::try_from(&bytes[..]).map(IpAddr::from)).ok()?;
    Some(SocketAddr::new(ip.to_canonical(), u16::from_str_radix(port, 16).ok()?))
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
