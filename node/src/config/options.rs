//! How a node was asked to start.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    str::FromStr,
};

use peerq_model::{Error, Result};
use serde::{Deserialize, Serialize};

pub const DEFAULT_PORT: u16 = 7477;

const MAX_HOST_NAME_BYTES: usize = 253;

/// How to run a node. What is left out is remembered from its last start, or else found.
#[derive(Default)]
pub struct Options {
    pub dir: PathBuf,
    pub name: Option<String>,
    pub listen: Option<SocketAddr>,
    /// `Some(None)` goes back to announcing the machine's own addresses.
    pub advertise: Option<Option<Advertise>>,
    pub zone: Option<String>,
    pub part_time: Option<bool>,
    pub join: Option<String>,
    /// The admin's word that this folder is the node's only copy, though it is not where it was.
    pub moved: bool,
    pub cpus: Option<u32>,
    pub mem_mib: Option<u64>,
    pub config: Option<PathBuf>,
    /// Where to serve the page, and the names for that address beside the node's own.
    pub http: Option<SocketAddr>,
    pub http_hosts: Vec<String>,
    /// Serves only its own user, even as root.
    pub private: bool,
}

/// The value of `--advertise`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Advertise {
    /// A host name or an IP address.
    pub(crate) host: String,
    /// The port that the node listens on, if none is given.
    pub(crate) port: Option<u16>,
}

impl FromStr for Advertise {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const USAGE: &str = "give a host name or IP address that the other nodes can dial, and perhaps a port, such as \
                             gpu1.lab.example, 192.0.2.7:7477 or [2001:db8::7]:7477";
        let ip_in =
            |host: &str| host.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(host).parse::<IpAddr>();
        let (host, port) = match text.rsplit_once(':').filter(|_| ip_in(text).is_err()) {
            Some((host, port)) => {
                (host, Some(port.parse().ok().filter(|port| *port > 0).ok_or(Error::invalid(USAGE))?))
            }
            None => (text, None),
        };
        match ip_in(host) {
            Ok(ip) if !ip.is_unspecified() && !ip.is_multicast() => Ok(Self { host: ip.to_string(), port }),
            Err(_) if is_host_name(host) => Ok(Self { host: host.into(), port }),
            _ => Err(Error::invalid(USAGE)),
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn advertise(host: &str, port: Option<u16>) -> Result<Advertise> {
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
