//! Converts a state folder of format 1. Nothing else knows that format's records.
//!
//! [`begin`] rewrites the store in a transaction that stays open, and [`finish`] commits it once the node has loaded the
//! result. Until then the file holds the old store, whatever goes wrong.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs::{self, File},
    net::SocketAddr,
    path::{Path, PathBuf},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use peerq_api::{Mail, history};
use peerq_gossip::{
    FactRecord, NodeId, NodeKey, WallTime,
    codec::{self, DecodeError, Unknown},
    fact_record_key,
};
use peerq_model::{AttemptRecord, Error, ErrorKind, JobInfo, JobKey, Payload};
use peerq_net::Contact;
use peerq_placement::{
    Attempt, Shared,
    stored::{Change, Entry, LedgerState, Receipt},
};
use peerq_supervisor::protocol::{Ending, Leader};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_bytes::ByteBuf;

use crate::{cluster::Identity, execution::KnownGpus, history::Series, store::Store};

/// How many fields these stored types had in format 1. Those that are not listed have gained none.
const FIELD_COUNTS: &[(&str, usize)] =
    &[("Identity", 9), ("Job", 25), ("Machine", 7), ("Needs", 9), ("Profile", 6), ("Submit", 2)];

/// An idle supervisor that is told to go does so at once.
const SUPERVISOR_EXIT_LIMIT: Duration = Duration::from_secs(2);

type Converted<T = Vec<u8>> = Result<T, DecodeError>;

/// Does nothing to a store of the current format.
pub fn begin(store: &Store, dir: &Path) -> Result<()> {
    if store.is_current() {
        return Ok(());
    }
    supervisor_dirs(dir).try_for_each(|dir| dismiss_supervisor(&dir))?;
    store.remove_mark()?;
    let unreadable = |error| store.unreadable(&error);
    let records = store.records()?.into_iter().map(|(key, value)| record(key, &value));
    let records = records.collect::<Converted<_>>().map_err(unreadable)?;
    let notes = notes(&store.notes()?).map_err(unreadable)?;
    store.begin_rewrite(records, &notes)?;
    store.rewrite_rows("attempts", convert::<AttemptRecord>)?;
    store.rewrite_rows("history", convert::<history::Entry>)?;
    Ok(store.rewrite_rows("traces", convert::<Series>)?)
}

pub fn finish(store: &mut Store, identity: &Identity, dir: &Path) -> Result<()> {
    if !store.is_current() {
        if identity.guest_of.is_none() {
            identity.recover_peer(store, &identity.locate(dir))?;
        }
        store.commit_rewrite()?;
        tracing::info!("converted the store to format {}, which earlier releases cannot open", codec::FORMAT);
    }
    // At every start, since a crash may have come between the commit and this.
    supervisor_dirs(dir).try_for_each(|dir| supervisor_notes(&dir))
}

pub fn read<T: DeserializeOwned>(bytes: &[u8]) -> Converted<T> {
    let field_count = |name: &str, today: usize| {
        FIELD_COUNTS.iter().find(|(grown, _)| *grown == name).map_or(today, |&(_, count)| count.min(today))
    };
    codec::decode_format_1(bytes, field_count).map_err(|error| match error {
        // No later release wrote format 1.
        DecodeError::Newer => DecodeError::Damaged("it holds an unknown kind of value".into()),
        error => error,
    })
}

fn convert<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Converted {
    read::<T>(bytes).map(|value| codec::encode(&value))
}

/// A key's first byte says what its record holds.
fn record(key: Vec<u8>, value: &[u8]) -> Converted<(Vec<u8>, Vec<u8>)> {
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
        Some(b'S') => convert::<LedgerState>(value),
        Some(b'L') if key.ends_with(&u64::MAX.to_be_bytes()) => convert::<(u64, u64, u64)>(value),
        Some(b'L') => {
            let (index, term, changes_keepers, data): (u64, u64, bool, ByteBuf) = read(value)?;
            let data = if changes_keepers || data.is_empty() { data } else { codec::encode(&entry(&data)?).into() };
            Ok(codec::encode(&(index, term, changes_keepers, data)))
        }
        _ => Err(DecodeError::Damaged("it has an unknown key".into())),
    };
    Ok((key, value?))
}

/// A submit keeps the size that format 1 counted for it, since other keepers may have closed the ledger by that.
pub fn entry(bytes: &[u8]) -> Converted<Entry> {
    let mut entry: Entry = read(bytes)?;
    if let Change::Submit(_, payload, size) = &mut entry.change {
        let (.., both): (WallTime, u32, Unknown) = read(bytes)?;
        let (.., only_payload): (WallTime, u32, JobInfo, Unknown) = read(bytes)?;
        // The job's info was counted with the format's number in front.
        *size = payload.size() + 1 + both.bytes().len().saturating_sub(only_payload.bytes().len());
    }
    Ok(entry)
}

fn notes(old: &BTreeMap<String, Vec<u8>>) -> Converted<BTreeMap<String, Vec<u8>>> {
    let mut notes = BTreeMap::new();
    for (name, value) in old {
        let value = match name.split('-').next() {
            Some("identity") => {
                let identity: Identity = read(value)?;
                notes.insert("hints".into(), codec::encode(&hints(&identity, old.get("contacts"))?));
                Ok(codec::encode(&identity))
            }
            Some("gpus") => convert::<KnownGpus>(value),
            Some("script") => convert::<Payload>(value),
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

fn supervisor_dirs(dir: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with("supervisor-")).map(|entry| entry.path())
}

/// TERM makes a supervisor go once it holds no job. One that stays could never be understood.
fn dismiss_supervisor(dir: &Path) -> Result<()> {
    let Some(pid) = peerq_supervisor::pid(dir) else { return Ok(()) };
    let (_gone_already, deadline) =
        (kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM), Instant::now() + SUPERVISOR_EXIT_LIMIT);
    while peerq_supervisor::pid(dir).is_some() {
        if Instant::now() > deadline {
            let cause = "the previous release still has jobs on this node, and this release cannot take them over; nothing was changed";
            let remedy = "start the previous release again, run `peerq drain --all`, let the running jobs end, and stop every node; then start this release";
            bail!(Error::new(ErrorKind::Unsupported, cause).remedy(remedy));
        }
        sleep(SUPERVISOR_EXIT_LIMIT / 100);
    }
    Ok(())
}

/// What a supervisor left for its successor: endings that no daemon has stored, processes to kill, and scratch folders.
fn supervisor_notes(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let convert = match entry.file_name().to_string_lossy().split('-').next() {
            Some("result") => convert::<Ending>,
            Some("fences") => fences,
            Some("scratch") => convert::<(String, OsString)>,
            _ => continue,
        };
        let (path, draft) = (entry.path(), dir.join("converted"));
        if let Some(bytes) = fs::read(&path).ok().and_then(|bytes| convert(&bytes).ok()) {
            let written = fs::write(&draft, bytes).and_then(|()| File::open(&draft)?.sync_all());
            written
                .and_then(|()| fs::rename(&draft, &path))
                .with_context(|| format!("cannot convert {}", path.display()))?;
        }
    }
    Ok(())
}

/// The file holds one frame, and perhaps the end of a longer one.
fn fences(bytes: &[u8]) -> Converted {
    #[derive(Serialize, Deserialize)]
    struct Fences {
        owner: String,
        cgroups: Vec<PathBuf>,
        leaders: Vec<Leader>,
    }
    let (length, rest) = bytes.split_first_chunk().ok_or(DecodeError::CutShort)?;
    let body = rest.get(..u32::from_le_bytes(*length) as usize).ok_or(DecodeError::CutShort)?;
    Ok(codec::frame(&read::<Fences>(body)?))
}
