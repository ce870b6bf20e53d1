//! Blobs as files, named `payloads/UID/HASH-SIZE.KIND`. Every call here blocks.
//!
//! A file's time of modification says until when it is kept even if no job needs it. A file is written in place, which
//! saves the sync of a rename: one that a crash tore fails its hash.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use data_encoding::HEXLOWER;
use peerq_gossip::WallTime;
use peerq_model::{BlobId, BlobRef, Payload, PayloadRef};

use crate::cluster::calls::payloads::{BlobKey, BlobKind};

pub const FOLDER_NAME: &str = "payloads";
const EXTENSIONS: [(BlobKind, &str); 4] = [
    (BlobKind::Command, "command"),
    (BlobKind::Environment, "environment"),
    (BlobKind::Manifest, "manifest"),
    (BlobKind::Piece, "piece"),
];

#[derive(Clone)]
pub struct BlobFiles {
    folder: PathBuf,
}

impl BlobFiles {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.join(FOLDER_NAME) }
    }

    pub fn state_dir(&self) -> &Path {
        self.folder.parent().unwrap_or(&self.folder)
    }

    /// Adds a blob while no daemon runs. It is on disk after [`Self::sync`].
    pub fn import(&self, uid: u32, kind: BlobKind, bytes: &[u8], kept_until: WallTime) -> io::Result<BlobRef> {
        let key = BlobKey { uid, kind, blob: BlobRef::of(bytes) };
        if self.read(key).is_ok() {
            self.set_kept_until(key, kept_until.max(kept_until_of(&fs::metadata(self.path(key))?)))?;
        } else {
            self.create(key, bytes, kept_until)?;
        }
        Ok(key.blob)
    }

    /// Imports all of a payload but its bundle.
    pub fn import_payload(&self, uid: u32, payload: &Payload, kept_until: WallTime) -> io::Result<PayloadRef> {
        let (reference, blobs) = split(uid, payload);
        blobs.iter().try_for_each(|(key, bytes)| self.import(uid, key.kind, bytes, kept_until).map(drop))?;
        Ok(reference)
    }

    pub fn sync(&self) -> io::Result<()> {
        Ok(nix::unistd::syncfs(File::open(self.state_dir())?)?)
    }

    /// A file that fails its hash gives [`ErrorKind::InvalidData`].
    pub fn read(&self, key: BlobKey) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(key.bytes() + 1);
        File::open(self.path(key))?.take(u64::from(key.blob.bytes) + 1).read_to_end(&mut bytes)?;
        if BlobRef::of(&bytes) != key.blob {
            return Err(io::Error::new(ErrorKind::InvalidData, "it does not match its hash"));
        }
        Ok(bytes)
    }

    /// Every blob, and until when it is kept. Files with other names are not ours, and are left alone.
    pub fn list(&self) -> io::Result<Vec<(BlobKey, WallTime)>> {
        let mut found = Vec::new();
        let users = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(found),
            users => users?,
        };
        for user in users {
            let user = user?;
            let uid = user.file_name().to_str().and_then(|name| name.parse().ok());
            let Some(uid) = uid.filter(|_| user.path().is_dir()) else { continue };
            for file in fs::read_dir(user.path())? {
                let file = file?;
                let key = file.file_name().to_str().and_then(|name| parse_name(uid, name));
                match (key, file.metadata()) {
                    (Some(key), Ok(metadata)) if metadata.len() == u64::from(key.blob.bytes) => {
                        found.push((key, kept_until_of(&metadata)));
                    }
                    // It was torn, and may hold a part of a secret.
                    (Some(key), Ok(_)) => drop(self.erase(key)),
                    _ => {}
                }
            }
        }
        Ok(found)
    }

    /// It is on disk when this returns.
    pub(super) fn write(&self, key: BlobKey, bytes: &[u8], kept_until: WallTime) -> io::Result<()> {
        let written = self.create(key, bytes, kept_until).and_then(|file| self.sync_with_name(key, &file));
        written.inspect_err(|_| drop(self.erase(key)))
    }

    /// For a file that an earlier daemon may have written and never synced.
    pub(super) fn sync_blob(&self, key: BlobKey) -> io::Result<()> {
        self.sync_with_name(key, &File::open(self.path(key))?)
    }

    pub(super) fn set_kept_until(&self, key: BlobKey, kept_until: WallTime) -> io::Result<()> {
        set_time(&File::open(self.path(key))?, kept_until)
    }

    /// An environment is overwritten first, so that it does not linger in the disk's free blocks.
    pub(super) fn erase(&self, key: BlobKey) -> io::Result<()> {
        let path = self.path(key);
        if key.kind == BlobKind::Environment {
            let overwrite = |mut file: File| {
                io::copy(&mut io::repeat(0).take(file.metadata()?.len()), &mut file)?;
                file.sync_data()
            };
            // A full disk may refuse this, and the file must go all the same.
            drop(File::options().write(true).open(&path).and_then(overwrite));
        }
        fs::remove_file(path).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    pub(super) fn path(&self, key: BlobKey) -> PathBuf {
        let extension = EXTENSIONS.iter().find(|(kind, _)| *kind == key.kind).map_or("", |(_, extension)| extension);
        self.user_folder(key.uid).join(format!("{}-{}.{extension}", key.blob.id, key.blob.bytes))
    }

    fn user_folder(&self, uid: u32) -> PathBuf {
        self.folder.join(uid.to_string())
    }

    fn create(&self, key: BlobKey, bytes: &[u8], kept_until: WallTime) -> io::Result<File> {
        let folder = self.user_folder(key.uid);
        if !folder.is_dir() {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            [&self.folder, self.state_dir()].into_iter().try_for_each(|above| File::open(above)?.sync_all())?;
        }
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(self.path(key))?;
        file.write_all(bytes)?;
        set_time(&file, kept_until)?;
        Ok(file)
    }

    fn sync_with_name(&self, key: BlobKey, file: &File) -> io::Result<()> {
        file.sync_all()?;
        File::open(self.user_folder(key.uid))?.sync_all()
    }
}

/// As [`Payload::split`], with each blob's whole key.
pub fn split(uid: u32, payload: &Payload) -> (PayloadRef, Vec<(BlobKey, Vec<u8>)>) {
    let (reference, mut blobs) = payload.split();
    let mut take = |key: BlobKey| {
        let place = blobs.iter().position(|(blob, _)| *blob == key.blob && key.kind != BlobKind::Manifest)?;
        Some((key, blobs.swap_remove(place).1))
    };
    let keyed = BlobKey::named_by(uid, &reference).filter_map(&mut take).collect();
    (reference, keyed)
}

fn parse_name(uid: u32, name: &str) -> Option<BlobKey> {
    let (stem, extension) = name.split_once('.')?;
    let (hash, size) = stem.split_once('-')?;
    let id = BlobId(HEXLOWER.decode(hash.as_bytes()).ok()?.try_into().ok()?);
    let (kind, _) = EXTENSIONS.into_iter().find(|(_, known)| *known == extension)?;
    Some(BlobKey { uid, kind, blob: BlobRef { id, bytes: size.parse().ok()? } })
}

fn set_time(file: &File, time: WallTime) -> io::Result<()> {
    file.set_modified(UNIX_EPOCH + Duration::from_millis(time.0))
}

fn kept_until_of(metadata: &fs::Metadata) -> WallTime {
    WallTime(0) + metadata.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_import_is_listed_with_its_latest_time_and_a_torn_file_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let files = BlobFiles::new(dir.path());
        let import = |bytes: &[u8], until| {
            let blob = files.import(7, BlobKind::Environment, bytes, WallTime(until)).unwrap();
            BlobKey { uid: 7, kind: BlobKind::Environment, blob }
        };
        let (whole, _, torn) = (import(b"whole", 9000), import(b"whole", 1000), import(b"torn", 0));
        fs::write(files.path(torn), "to").unwrap();
        fs::write(files.user_folder(7).join("notes.txt"), "an admin's").unwrap();
        assert_eq!(files.list().unwrap(), [(whole, WallTime(9000))]);
        assert!(!files.path(torn).exists());
        assert_eq!(files.read(BlobKey { uid: 8, ..whole }).unwrap_err().kind(), ErrorKind::NotFound);
        fs::write(files.path(whole), "whale").unwrap();
        assert_eq!(files.read(whole).unwrap_err().kind(), ErrorKind::InvalidData);
    }
}
