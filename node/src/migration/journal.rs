//! The peer's journal: gossip's facts, the ledgers and the runner's attempts.

use anyhow::Result;
use peerq_gossip::{
    FactRecord, NodeId, WallTime,
    codec::{self, DecodeError, Unknown},
    fact_record_key,
    journal::Writes,
};
use peerq_model::JobInfo;
use peerq_placement::{
    Attempt, Shared,
    stored::{Change, Entry, LedgerState, Receipt},
};
use serde_bytes::ByteBuf;

use super::{
    decode::{Converted, convert, read},
    payload::MovingPayload,
};
use crate::{payloads::BlobFiles, store::Store};

/// Only one old record is in memory at a time. The new ones are small, since their payloads have gone to `blobs`.
pub fn convert_all(store: &Store, blobs: &BlobFiles) -> Result<Writes> {
    let mut converted = Writes::new();
    store.for_each_record(|key, value| -> Result<()> {
        let (key, value) = record(key, value, blobs).map_err(|error| match error.downcast_ref() {
            Some(unreadable) => store.unreadable(unreadable).into(),
            None => error,
        })?;
        converted.insert(key, Some(value));
        Ok(())
    })?;
    Ok(converted)
}

/// A key's first byte says what its record holds.
fn record(key: Vec<u8>, value: &[u8], blobs: &BlobFiles) -> Result<(Vec<u8>, Vec<u8>)> {
    let value = match key.first() {
        Some(b'f') => {
            let fact: FactRecord<Shared> = read(value)?;
            return Ok((fact_record_key::<Shared>(&fact), codec::encode(&fact)));
        }
        Some(b'v') => convert::<(NodeId, u64)>(value),
        // A fact that format 1 could not read stays set aside.
        Some(b'x') => convert::<(NodeId, u64, ByteBuf)>(value),
        Some(b'N') => convert::<u64>(value),
        Some(b'T') => convert::<Receipt>(value),
        Some(b'R') => convert::<Attempt>(value),
        Some(b'S') => {
            let state: LedgerState<MovingPayload> = read(value)?;
            state.payloads().try_for_each(|(info, payload)| payload.move_to(blobs, info.user.uid))?;
            Ok(codec::encode(&state))
        }
        Some(b'L') if key.ends_with(&u64::MAX.to_be_bytes()) => convert::<(u64, u64, u64)>(value),
        Some(b'L') => {
            let (index, term, changes_keepers, data): (u64, u64, bool, ByteBuf) = read(value)?;
            let data = if changes_keepers || data.is_empty() { data } else { entry(&data, blobs)?.into() };
            Ok(codec::encode(&(index, term, changes_keepers, data)))
        }
        _ => Err(DecodeError::Damaged("it has an unknown key".into())),
    };
    Ok((key, value?))
}

pub fn entry(bytes: &[u8], blobs: &BlobFiles) -> Result<Vec<u8>> {
    let mut entry: Entry<MovingPayload> = read(bytes)?;
    if let Change::Submit(info, payload, size) = &mut entry.change {
        payload.move_to(blobs, info.user.uid)?;
        // It keeps the size that format 1 counted, since other keepers may have closed the ledger by that.
        *size = payload.whole.size() + info_bytes(bytes)?;
    }
    Ok(codec::encode(&entry))
}

/// A submit's info was counted with the format's number in front.
fn info_bytes(entry: &[u8]) -> Converted<usize> {
    let (.., both): (WallTime, u32, Unknown) = read(entry)?;
    let (.., only_payload): (WallTime, u32, JobInfo, Unknown) = read(entry)?;
    Ok(1 + both.bytes().len().saturating_sub(only_payload.bytes().len()))
}
