//! What a migration needs of the store: to rewrite every value in one transaction, which stays open meanwhile.

use std::{collections::BTreeMap, fs, io};

use peerq_gossip::{
    codec::{self, DecodeError},
    journal::Writes,
};
use rusqlite::{params_from_iter, types::Value};

use super::{
    Store, StoreError, TRACE_TABLES, VERSION,
    checksum::{seal, unsealed},
    mark,
};

/// It is there from the commit of a rewrite until the old values are gone from the file.
const SCRUB_NOTE: &str = "unscrubbed";

impl Store {
    /// Whether the file has this release's format. Nothing may be committed to one that has not.
    pub fn is_current(&self) -> bool {
        self.version == VERSION
    }

    /// Format 1 counted no commits, so a mark beside such a store is from an upgrade that has since been undone.
    pub fn remove_mark(&self) -> Result<(), StoreError> {
        match fs::remove_file(self.path.with_file_name(mark::FILE_NAME)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(StoreError::Unusable(self.path.clone(), error.to_string()))
            }
            _ => Ok(()),
        }
    }

    pub fn raw_note(&self, name: &str) -> Result<Option<Vec<u8>>, StoreError> {
        self.sealed_note(name)?.map(|sealed| self.unseal(name.as_bytes(), sealed)).transpose()
    }

    pub fn raw_notes(&self, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeMap<String, Vec<u8>>, StoreError> {
        let names = self.note_names().map_err(|error| self.explain(&error))?.into_iter().filter(|it| is_wanted(it));
        names.map(|name| self.raw_note(&name).map(|value| (name, value.unwrap_or_default()))).collect()
    }

    /// In order of time. A row that fails its checksum is skipped.
    pub fn for_each_history_row<E: From<StoreError>>(
        &self,
        mut visit: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let explain = |error| self.explain(&error);
        if self.has_table("history").map_err(explain)? {
            let mut query =
                self.connection.prepare("SELECT value FROM history ORDER BY ended, claim").map_err(explain)?;
            for sealed in query.query_map([], |row| row.get::<_, Vec<u8>>(0)).map_err(explain)? {
                unsealed(&[], &sealed.map_err(explain)?).map(&mut visit).transpose()?;
            }
        }
        Ok(())
    }

    /// Replaces the records, and all notes but those that are left for later. Dropping the store undoes it.
    pub fn begin_rewrite(
        &self,
        records: &Writes,
        notes: &BTreeMap<String, Vec<u8>>,
        is_left: fn(&str) -> bool,
    ) -> Result<(), StoreError> {
        let rewrite = || {
            self.connection.execute_batch("BEGIN; DELETE FROM records; DELETE FROM large_records")?;
            self.connection.execute_batch(TRACE_TABLES)?;
            self.remove_notes(|name| !is_left(name))?;
            self.write_records(records)?;
            notes.iter().try_for_each(|(name, value)| self.write_note(name, &seal(name.as_bytes(), value)))
        };
        rewrite().map_err(|error| self.explain(&error))
    }

    pub fn add_to_rewrite(&self, records: &Writes) -> Result<(), StoreError> {
        self.check_rewriting()?;
        self.write_records(records).map_err(|error| self.explain(&error))
    }

    /// Converts a table row by row, so that its size does not matter. A row that cannot be read is left, and
    /// readers go on skipping it.
    pub fn rewrite_rows(
        &self,
        table: &str,
        convert: fn(&[u8]) -> Result<Vec<u8>, DecodeError>,
    ) -> Result<(), StoreError> {
        let rewrite = || {
            let mut columns = self.connection.prepare("SELECT name FROM pragma_table_info(?) WHERE pk > 0")?;
            let key: Vec<String> = columns.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?;
            let (names, blanks) = (key.join(", "), vec!["?"; key.len()].join(", "));
            let mut update =
                self.connection.prepare(&format!("UPDATE {table} SET value = ? WHERE ({names}) = ({blanks})"))?;
            let mut select = self.connection.prepare(&format!("SELECT value, {names} FROM {table}"))?;
            let mut rows = select.query([])?;
            while let Some(row) = rows.next()? {
                let mut values: Vec<Value> = (0..=key.len()).map(|column| row.get(column)).collect::<Result<_, _>>()?;
                if let Value::Blob(sealed) = &mut values[0]
                    && let Some(value) = unsealed(&[], sealed).and_then(|value| convert(value).ok())
                {
                    *sealed = seal(&[], &value);
                    update.execute(params_from_iter(values))?;
                }
            }
            Ok(())
        };
        rewrite().map_err(|error| self.explain(&error))
    }

    /// Drops the history, and the notes that were left, which are both elsewhere by now.
    pub fn commit_rewrite(&mut self, was_left: fn(&str) -> bool) -> Result<(), StoreError> {
        self.check_rewriting()?;
        let commit = || {
            self.remove_notes(was_left)?;
            self.write_note(SCRUB_NOTE, &seal(SCRUB_NOTE.as_bytes(), &codec::encode(&())))?;
            self.connection
                .execute_batch(&format!("DROP TABLE IF EXISTS history; PRAGMA user_version = {VERSION}; COMMIT"))
        };
        commit().map_err(|error| self.explain(&error))?;
        self.version = VERSION;
        // This frees the log, and puts the version in the file's header, where the packages look for it.
        drop(self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
        Ok(())
    }

    /// SQLite leaves deleted values in the file, and format 1's had users' secrets. A vacuum rewrites every page in place.
    pub fn scrub_if_rewritten(&self) -> Result<(), StoreError> {
        if self.sealed_note(SCRUB_NOTE)?.is_none() {
            return Ok(());
        }
        let scrubbed = self.connection.execute_batch("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)");
        scrubbed.and_then(|()| self.remove_note(SCRUB_NOTE)).map_err(|error| self.explain(&error))
    }

    /// Had an error ended the transaction, what follows would be written alone.
    fn check_rewriting(&self) -> Result<(), StoreError> {
        if self.connection.is_autocommit() {
            return Err(StoreError::Unusable(self.path.clone(), "its conversion was interrupted".into()));
        }
        Ok(())
    }
}
