//! What the holder of a key is served, who talks to the port without a daemon's manners.

use std::time::Duration;

use peerq_gossip::codec;
use peerq_net::{Directory, Event, Net, Search, Secret, Ticket};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::Node;

/// The call `CheckHealth`, with no users: the first service, its sixth call.
fn check_health() -> Vec<u8> {
    struct Variant<T>(u32, T);
    impl<T: serde::Serialize> serde::Serialize for Variant<T> {
        fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_newtype_variant("", self.0, "", &self.1)
        }
    }
    #[derive(serde::Serialize)]
    struct CheckHealth {
        users: Vec<String>,
    }
    codec::frame(&Variant(0, Variant(5, CheckHealth { users: Vec::new() })))
}

#[derive(Debug, PartialEq)]
pub struct Served {
    pub calls: bool,
    pub gossip: bool,
}

pub const NOTHING: Served = Served { calls: false, gossip: false };

/// The key of a node that is not running, as root on its machine could read it.
pub fn secret_of(node: &Node) -> Secret {
    let store = rusqlite::Connection::open(node.dir.join("store.db")).unwrap();
    let note: Vec<u8> =
        store.query_row("SELECT value FROM notes WHERE name = 'identity'", [], |row| row.get(0)).unwrap();
    #[derive(serde::Deserialize)]
    struct Identity {
        secret: Secret,
    }
    // A checksum follows the value.
    codec::decode::<Identity>(&note[..note.len() - 4]).unwrap().secret
}

/// Stays connected to `member` while that runs a job.
pub fn served(secret: &Secret, member: &Node) -> Served {
    let members = member.ticket().parse::<Ticket>().unwrap().contacts;
    let id = members[0].key.id();
    let mut job = member.command(&["run", "--on", &member.name, "--", "sleep", "1"]);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let (net, mut events) = Net::start(secret, None).unwrap();
        net.set_directory(Directory { members, ..Directory::default() });
        // Anyone may ask to join, and that keeps the connection open.
        let _connection = net.caller().ask_to_join(id).await.unwrap();
        let mut answer = Vec::new();
        if let Ok(mut call) = net.caller().call(id, Search::Thorough).await {
            drop((call.write_all(&check_health()).await, call.read_to_end(&mut answer).await));
        }
        assert!(tokio::task::spawn_blocking(move || job.status()).await.unwrap().unwrap().success());
        let mut gossip = false;
        while let Ok(Some(event)) = tokio::time::timeout(Duration::ZERO, events.recv()).await {
            gossip |= matches!(event, Event::Received(..) | Event::Call(..));
        }
        Served { calls: !answer.is_empty(), gossip }
    })
}
