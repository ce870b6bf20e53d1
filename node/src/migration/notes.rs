//! What the daemon remembered for itself.

use std::{collections::BTreeMap, net::SocketAddr};

use peerq_api::Mail;
use peerq_gossip::{NodeKey, codec};
use peerq_model::{JobKey, JobNumber};
use peerq_net::Contact;

use super::decode::{Converted, convert, read};
use crate::{
    cluster::{HINTS_NOTE, Identity},
    execution::KnownGpus,
    store::{Store, StoreError},
};

const SCRIPT_PREFIX: &str = "script-";

/// An array's origin kept its payload in such a note, for `rerun`.
pub fn script_name(job: JobNumber) -> String {
    format!("{SCRIPT_PREFIX}{job}")
}

pub fn is_script(name: &str) -> bool {
    name.starts_with(SCRIPT_PREFIX)
}

/// All but the scripts, which go to the archive.
pub fn convert_all(store: &Store) -> Result<BTreeMap<String, Vec<u8>>, StoreError> {
    let old = store.raw_notes(|name| !is_script(name))?;
    convert_notes(&old).map_err(|error| store.unreadable(&error))
}

fn convert_notes(old: &BTreeMap<String, Vec<u8>>) -> Converted<BTreeMap<String, Vec<u8>>> {
    let mut notes = BTreeMap::new();
    for (name, value) in old {
        let value = match name.split('-').next() {
            Some("identity") => {
                let identity: Identity = read(value)?;
                notes.insert(HINTS_NOTE.into(), codec::encode(&hints(&identity, old.get("contacts"))?));
                Ok(codec::encode(&identity))
            }
            Some("gpus") => convert::<KnownGpus>(value),
            Some("mail") => convert::<(JobKey, Mail)>(value),
            Some("checkpoint") => convert::<BTreeMap<u32, u64>>(value),
            _ => continue,
        };
        notes.insert(name.clone(), value?);
    }
    Ok(notes)
}

/// A guest kept its members' addresses without host names, and went by its introduction until it had any.
fn hints(identity: &Identity, contacts: Option<&Vec<u8>>) -> Converted<Vec<Contact>> {
    let introduced = identity.introduction.iter().filter(|_| identity.guest_of.is_some());
    let contacts: Vec<(NodeKey, Vec<SocketAddr>)> = match contacts {
        Some(bytes) => read(bytes)?,
        None => introduced.map(|it| (it.profile.key, it.profile.addresses.clone())).collect(),
    };
    Ok(contacts.into_iter().map(|(key, addresses)| Contact::at(key, addresses)).collect())
}
