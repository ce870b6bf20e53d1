//! The blobs that were used last, so that an array's tasks start without a read or a call.

use std::{collections::HashMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::index::cost;
use crate::cluster::calls::payloads::BlobKey;

/// Room for the largest script and environment together.
const MAX_BYTES: u64 = 8 << 20;
/// Environments hold secrets, so nothing stays for long.
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub type Bytes = Arc<Vec<u8>>;

#[derive(Default)]
pub struct Memory {
    blobs: HashMap<BlobKey, (Bytes, Instant)>,
    bytes: u64,
}

impl Memory {
    pub fn get(&mut self, key: BlobKey) -> Option<Bytes> {
        let (bytes, used) = self.blobs.get_mut(&key)?;
        *used = Instant::now();
        Some(bytes.clone())
    }

    pub fn insert(&mut self, key: BlobKey, bytes: Bytes) {
        if self.blobs.insert(key, (bytes, Instant::now())).is_none() {
            self.bytes += cost(key);
        }
        while self.bytes > MAX_BYTES
            && let Some((&oldest, _)) = self.blobs.iter().min_by_key(|(_, (_, used))| *used)
        {
            self.remove(oldest);
        }
    }

    pub fn remove(&mut self, key: BlobKey) {
        if self.blobs.remove(&key).is_some() {
            self.bytes -= cost(key);
        }
    }

    pub fn drop_idle(&mut self) {
        let idle = self.blobs.extract_if(|_, (_, used)| used.elapsed() >= IDLE_LIMIT);
        self.bytes -= idle.map(|(key, _)| cost(key)).sum::<u64>();
    }
}
