//! The one line that lets a machine join: a secret, and some members to show it to.

use std::{fmt, str::FromStr};

use data_encoding::BASE32_NOPAD_NOCASE;
use peerq_gossip::{TicketHash, WallTime, codec};
use peerq_model::{Error, ErrorKind};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::Contact;

const PREFIX: &str = "peerq-";
const CHECKSUM_BYTES: usize = 4;
/// Three members with all their addresses take under 5,000 letters.
pub const MAX_TICKET_BYTES: usize = 8192;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    pub secret: [u8; 16],
    /// For the joiner's error message. Members go by their own record of it.
    pub expires: WallTime,
    pub contacts: Vec<Contact>,
}

impl Ticket {
    pub fn hash_of(secret: &[u8; 16]) -> TicketHash {
        Sha256::digest(secret).into()
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(a ticket)")
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = codec::encode(self);
        let checksum = Sha256::digest(&bytes);
        bytes.extend(&checksum[..CHECKSUM_BYTES]);
        write!(f, "{PREFIX}{}", BASE32_NOPAD_NOCASE.encode(&bytes).to_lowercase())
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// Mail and chat wrap lines and change case, so neither matters.
    fn from_str(text: &str) -> Result<Self, Error> {
        let letters = text.chars().filter(|&letter| !letter.is_whitespace() && letter != '\u{feff}');
        let text: String = letters.take(MAX_TICKET_BYTES).collect::<String>().to_lowercase();
        let body = text.strip_prefix(PREFIX).ok_or_else(|| {
            let cause = format!("that is not a ticket: a ticket starts with {PREFIX:?}");
            Error::invalid(cause).remedy("`peerq invite` on a member prints one")
        })?;
        let bytes = BASE32_NOPAD_NOCASE.decode(body.as_bytes()).map_err(|_| mangled())?;
        let (body, checksum) = bytes.split_last_chunk::<CHECKSUM_BYTES>().ok_or_else(mangled)?;
        if Sha256::digest(body)[..CHECKSUM_BYTES] != *checksum {
            return Err(mangled());
        }
        let other_release = |cause, remedy| Error::new(ErrorKind::Unsupported, cause).remedy(remedy);
        codec::decode(body).map_err(|error| match error {
            codec::DecodeError::Newer => {
                other_release("the ticket is from a newer release", "install that release here")
            }
            codec::DecodeError::Older => other_release(
                "the ticket is from an earlier release, which this one cannot work with",
                "upgrade the cluster, and then get a new ticket from `peerq invite`",
            ),
            _ => mangled(),
        })
    }
}

fn mangled() -> Error {
    Error::invalid("the ticket is mangled: it is cut short or has a wrong letter")
        .remedy("copy the whole line of `peerq invite`")
}

#[cfg(test)]
mod tests {
    use peerq_gossip::NodeKey;
    use proptest::prelude::*;

    use super::*;

    fn ticket(secret: [u8; 16]) -> Ticket {
        let contact = Contact::at(NodeKey([7; 32]), vec!["127.0.0.1:7477".parse().unwrap()]);
        Ticket { secret, expires: WallTime(1 << 40), contacts: vec![contact] }
    }

    #[test]
    fn a_ticket_of_the_first_release_is_refused_as_such() {
        let ticket = "peerq-ahedukprshjizun7ybnweyw7f3hp26f7ytlkeaiaaaaxunygdxsqfgro6itg7da3wox5pzh26enzydpmleekw3plq2cbjyibab7qaaab7ncui2hyc6zq";
        assert_eq!(ticket.parse::<Ticket>().unwrap_err().kind, ErrorKind::Unsupported);
    }

    #[test]
    fn the_longest_ticket_is_read() {
        let addresses = vec!["[2001:db8::1]:65535".parse().unwrap(); crate::MAX_ADDRESSES];
        let hosts = vec![peerq_gossip::Host { name: "x".repeat(253), port: u16::MAX }];
        let ticket =
            Ticket { contacts: vec![Contact { key: NodeKey([7; 32]), addresses, hosts }; 3], ..ticket([0; 16]) };
        assert_eq!(ticket.to_string().parse(), Ok(ticket));
    }

    proptest! {
        #[test]
        fn a_ticket_survives_wrapping_and_case(secret: [u8; 16], at: prop::sample::Index) {
            let mut text = ticket(secret).to_string().to_uppercase();
            text.insert_str(at.index(text.len()), "\r\n ");
            prop_assert_eq!(text.parse(), Ok(ticket(secret)));
        }

        #[test]
        fn a_cut_or_altered_ticket_is_refused(secret: [u8; 16], at: prop::sample::Index, letter in "[a-z2-7é!]") {
            let whole = ticket(secret).to_string();
            let at = at.index(whole.len());
            prop_assert!(whole[..at].parse::<Ticket>().is_err());
            let altered = format!("{}{letter}{}", &whole[..at], &whole[at + 1..]);
            prop_assert_eq!(altered.parse::<Ticket>().is_ok(), altered == whole);
        }
    }
}
