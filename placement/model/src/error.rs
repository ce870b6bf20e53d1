//! The one error that reaches users, as data: code looks at its kind, and people read its cause and remedy.

use std::fmt;

use peerq_gossip::codec::DecodeError;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    pub kind: ErrorKind,
    /// What went wrong. It starts in lower case, as it is shown after the name of a command.
    pub cause: String,
    /// What the user can do about it. It is shown on a line of its own, after `try:`.
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ErrorKind {
    /// Something that should work did not, such as a disk, a process or a system call.
    Failed,
    /// The request or its input is wrong, or cannot be met as things stand.
    Invalid,
    /// The user may not do this.
    Denied,
    UnknownJob,
    /// No node, rule, file or other thing has that name.
    NotFound,
    /// A node that was needed did not answer, or was too busy. The same request may succeed later.
    Unavailable,
    /// The other side runs a release that cannot do this.
    Unsupported,
}

impl Error {
    pub fn new(kind: ErrorKind, cause: impl fmt::Display) -> Self {
        Self { kind, cause: cause.to_string(), remedy: None }
    }

    pub fn failed(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Failed, cause)
    }

    pub fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, cause)
    }

    pub fn denied(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Denied, cause)
    }

    pub fn not_found(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::NotFound, cause)
    }

    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, cause)
    }

    #[must_use]
    pub fn remedy(self, remedy: impl fmt::Display) -> Self {
        Self { remedy: Some(remedy.to_string()), ..self }
    }

    /// Says where it happened, in front of the cause.
    #[must_use]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { cause: format!("{place}: {}", self.cause), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "\ntry: {remedy}"))
    }
}

impl std::error::Error for Error {}

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::failed(format!("stored data cannot be read, as {error}"))
    }
}
