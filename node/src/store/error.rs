//! Why a store cannot be used, and what to do about it.

use std::{fmt, path::PathBuf};

use peerq_model::Error;

/// It is shown with its remedy, wherever it ends up.
#[derive(Clone, Debug)]
pub enum StoreError {
    Corrupt(PathBuf, String),
    Newer(PathBuf, String),
    Unreleased(PathBuf),
    Unusable(PathBuf, String),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        let (cause, remedy) = match error {
            StoreError::Corrupt(path, why) => (
                format!("the store {} is corrupt: {why}", path.display()),
                "move its folder away, and join afresh with `peerq up --join TICKET`, since other nodes have copies of \
                 its jobs; with no other node, `peerq restore FILE`",
            ),
            StoreError::Newer(path, why) => (
                format!("the store {} is from a newer release ({why}), and was left untouched", path.display()),
                "the release that wrote it",
            ),
            StoreError::Unreleased(path) => (
                format!("the store {} is from a build that was never released, and cannot be read", path.display()),
                "the build that wrote it, or move its folder away and start afresh",
            ),
            StoreError::Unusable(path, why) => (
                format!("cannot use the store {}: {why}", path.display()),
                "check the disk's free space and the file's owner",
            ),
        };
        Self::failed(cause).remedy(remedy)
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Error::from(self.clone()).fmt(f)
    }
}

impl std::error::Error for StoreError {}
