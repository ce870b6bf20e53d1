//! What a node keeps on disk, as keys and values.
//!
//! The state machines write into a [`Journal`]. Its owner stores the whole of it in one transaction, before any
//! message that depends on it leaves the node.

use std::collections::BTreeMap;

use serde::{Serialize, de::DeserializeOwned};

use crate::codec::{self, DecodeError};

/// Everything on a node's disk. A key's first byte names its space.
pub type Records = BTreeMap<Vec<u8>, Vec<u8>>;

/// Records to store; `None` deletes one.
pub type Writes = BTreeMap<Vec<u8>, Option<Vec<u8>>>;

#[derive(Default)]
pub struct Journal {
    writes: Writes,
    must_sync: bool,
}

/// A key that sorts by its parts.
pub fn key(space: u8, parts: &[u64]) -> Vec<u8> {
    std::iter::once(space).chain(parts.iter().flat_map(|part| part.to_be_bytes())).collect()
}

/// Decodes the records whose keys start with `prefix`, in key order.
pub fn read_all<T: DeserializeOwned>(records: &Records, prefix: &[u8]) -> Result<Vec<T>, DecodeError> {
    let matching = records.range(prefix.to_vec()..).take_while(|(key, _)| key.starts_with(prefix));
    matching.map(|(_, value)| codec::decode_whole(value)).collect()
}

pub fn read<T: DeserializeOwned>(records: &Records, key: &[u8]) -> Result<Option<T>, DecodeError> {
    records.get(key).map(|value| codec::decode(value)).transpose()
}

impl Journal {
    /// Writes a record that a crash may lose, unless [`Self::require_sync`] is called too. Returns its size.
    pub fn put<T: Serialize>(&mut self, key: Vec<u8>, value: &T) -> usize {
        let bytes = codec::encode(value);
        let size = bytes.len();
        self.writes.insert(key, Some(bytes));
        size
    }

    pub fn delete(&mut self, key: Vec<u8>) {
        self.writes.insert(key, None);
    }

    /// Holds back this step's messages until the journal is on disk.
    pub fn require_sync(&mut self) {
        self.must_sync = true;
    }

    pub fn must_sync(&self) -> bool {
        self.must_sync
    }

    pub fn writes(&self) -> &Writes {
        &self.writes
    }

    pub fn mark_synced(&mut self) {
        *self = Self::default();
    }
}
