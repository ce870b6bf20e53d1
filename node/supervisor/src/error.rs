//! Puts the system's errors into words.

use std::{fmt::Display, io};

use nix::errno::Errno;
use peerq_model::Error;

/// Puts what was being done in front of an error, and keeps its kind.
pub fn context(doing: impl Display, error: impl Into<io::Error>) -> io::Error {
    let error = error.into();
    io::Error::new(error.kind(), format!("{doing}: {error}"))
}

/// The system's description of an error, without its number.
pub fn describe(error: impl Into<io::Error>) -> String {
    let error = error.into();
    error.raw_os_error().map_or_else(|| error.to_string(), |code| Errno::from_raw(code).desc().into())
}

/// For `map_err`. Nothing is formatted unless there is an error.
pub fn cannot<E: Into<io::Error>>(action: impl Display) -> impl FnOnce(E) -> Error {
    move |error| Error::failed(format_args!("cannot {action}: {}", describe(error)))
}

/// For a reason that is shown inside a table or another sentence.
pub fn one_line(error: Error) -> String {
    error.remedy.iter().fold(error.cause, |cause, remedy| format!("{cause}; {remedy}"))
}
