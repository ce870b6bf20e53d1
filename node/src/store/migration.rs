//! What a migration needs of the store: to rewrite every value in one transaction, which stays open meanwhile.

use std::{collections::BTreeMap, fs, io};

use peerq_gossip::{codec::DecodeError, journal::Records};
use peerq_placement::Batch;
use rusqlite::{params_from_iter, types::Value};

use super::{
    Additions, Store, StoreError, VERSION,
    checksum::{seal, unsealed},
    mark,
};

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

    pub fn notes(&self) -> Result<BTreeMap<String, Vec<u8>>, StoreError> {
        let read = |name: String| {
            let sealed = self.sealed_note(&name)?.unwrap_or_default();
            self.unseal(name.as_bytes(), sealed).map(|value| (name, value))
        };
        self.note_names().map_err(|error| self.explain(&error))?.into_iter().map(read).collect()
    }

    /// Replaces the records and notes. Dropping the store undoes it.
    pub fn begin_rewrite(&self, records: Records, notes: &BTreeMap<String, Vec<u8>>) -> Result<(), StoreError> {
        let writes = records.into_iter().map(|(key, value)| (key, Some(value))).collect();
        let clear = "BEGIN; DELETE FROM records; DELETE FROM large_records; DELETE FROM notes";
        let rewrite = || {
            self.connection.execute_batch(clear)?;
            self.write(&Batch { writes: &writes, attempts: &[] }, &Additions::default())?;
            notes.iter().try_for_each(|(name, value)| self.write_note(name, &seal(name.as_bytes(), value)))
        };
        rewrite().map_err(|error| self.explain(&error))
    }

    /// Converts a table of history row by row, so that its size does not matter. A row that cannot be read is left, and
    /// readers go on skipping it.
    pub fn rewrite_rows(
        &self,
        table: &str,
        convert: fn(&[u8]) -> Result<Vec<u8>, DecodeError>,
    ) -> Result<(), StoreError> {
        let rewrite = || {
            let mut columns = self.connection.prepare("SELECT name FROM pragma_table_info(?) WHERE pk > 0")?;
            let key: Vec<String> = columns.query_map([table], |row| row.get(0))?.collect::<Result<_, _>>()?;
            if key.is_empty() {
                // The table is made by its first row.
                return Ok(());
            }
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

    pub fn commit_rewrite(&mut self) -> Result<(), StoreError> {
        let commit = format!("PRAGMA user_version = {VERSION}; COMMIT");
        // Had an error ended the transaction, the version would be written alone.
        if self.connection.is_autocommit() {
            return Err(StoreError::Unusable(self.path.clone(), "its conversion was interrupted".into()));
        }
        self.connection.execute_batch(&commit).map_err(|error| self.explain(&error))?;
        self.version = VERSION;
        // This frees the log, and puts the version in the file's header, where the packages look for it.
        drop(self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)"));
        Ok(())
    }
}
