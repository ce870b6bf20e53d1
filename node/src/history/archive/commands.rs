//! The scripts and command lines that records name. Each is stored once for its user, until its last job expires.
//!
//! A row without a value is one that this node has yet to fetch, or has found damaged.

use std::collections::BTreeSet;

use peerq_gossip::WallTime;
use peerq_model::{BlobId, BlobRef, Record};
use rusqlite::{Connection, OptionalExtension, params};

use super::{file::Result, rows::signed};

/// A user's uid, and one of their blobs.
pub type CommandKey = (u32, BlobRef);

const SLICE_ROWS: usize = 100;

pub fn named_by(record: &Record) -> Vec<CommandKey> {
    let Record::Job(job) = record else { return Vec::new() };
    job.payload.iter().flat_map(|it| it.command_blobs()).map(|blob| (job.summary.info.user.uid, blob)).collect()
}

pub fn note_use(connection: &Connection, record: &Record) -> Result<()> {
    let upsert =
        "INSERT INTO commands VALUES (?1, ?2, ?3, ?4, NULL) ON CONFLICT DO UPDATE SET used = ?4 WHERE used < ?4";
    for (uid, blob) in named_by(record) {
        connection.prepare_cached(upsert)?.execute(params![uid, blob.id.0, blob.bytes, signed(record.time().0)])?;
    }
    Ok(())
}

/// Those that no record names are left out.
pub fn fill(connection: &Connection, commands: &[(u32, Vec<u8>)]) -> Result<()> {
    for (uid, bytes) in commands {
        let update = "UPDATE commands SET value = ? WHERE uid = ? AND hash = ? AND value IS NULL";
        connection.prepare_cached(update)?.execute(params![bytes, uid, BlobRef::of(bytes).id.0])?;
    }
    Ok(())
}

pub fn lacking(connection: &Connection, keys: BTreeSet<CommandKey>) -> Result<Vec<CommandKey>> {
    let mut query =
        connection.prepare_cached("SELECT 1 FROM commands WHERE uid = ? AND hash = ? AND value NOT NULL")?;
    let mut lacking = Vec::new();
    for (uid, blob) in keys {
        lacking.extend((!query.exists(params![uid, blob.id.0])?).then_some((uid, blob)));
    }
    Ok(lacking)
}

/// The caller checks it against its hash.
pub fn read(connection: &Connection, (uid, blob): CommandKey) -> Result<Option<Vec<u8>>> {
    let mut query = connection.prepare_cached("SELECT value FROM commands WHERE uid = ? AND hash = ?")?;
    Ok(query.query_row(params![uid, blob.id.0], |row| row.get(0)).optional()?.flatten())
}

pub fn discard(connection: &Connection, (uid, blob): CommandKey) -> Result<()> {
    connection.execute("UPDATE commands SET value = NULL WHERE uid = ? AND hash = ?", params![uid, blob.id.0])?;
    Ok(())
}

/// A random choice, so that those which are lost for good do not hold up the rest.
pub fn some_missing(connection: &Connection) -> Result<Vec<CommandKey>> {
    let query = "SELECT uid, hash, bytes FROM commands INDEXED BY missing_commands WHERE value IS NULL
                 ORDER BY random() LIMIT ?";
    let mut query = connection.prepare_cached(query)?;
    let keys = query.query_map([SLICE_ROWS], key_of)?;
    Ok(keys.collect::<rusqlite::Result<_>>()?)
}

/// The key in the first row after this one, with that row's number.
pub fn after(connection: &Connection, row: i64) -> Result<Option<(CommandKey, i64)>> {
    let query = "SELECT uid, hash, bytes, rowid FROM commands WHERE rowid > ? ORDER BY rowid LIMIT 1";
    Ok(connection.prepare_cached(query)?.query_row([row], |row| Ok((key_of(row)?, row.get(3)?))).optional()?)
}

/// Returns how many it deleted.
pub fn expire(connection: &Connection, oldest: WallTime) -> Result<usize> {
    let delete = "DELETE FROM commands WHERE rowid IN (SELECT rowid FROM commands WHERE used < ? LIMIT ?)";
    Ok(connection.execute(delete, params![signed(oldest.0), SLICE_ROWS])?)
}

/// A node that is no holder drops all its records in the end.
pub fn remove_unless_recorded(connection: &Connection) -> Result<()> {
    if !connection.prepare_cached("SELECT 1 FROM records")?.exists([])? {
        connection.execute("DELETE FROM commands", [])?;
    }
    Ok(())
}

fn key_of(row: &rusqlite::Row) -> rusqlite::Result<CommandKey> {
    Ok((row.get(0)?, BlobRef { id: BlobId(row.get(1)?), bytes: row.get(2)? }))
}
