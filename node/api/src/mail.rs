//! When a job's owner wants mail about it, and where.

use peerq_model::{Error, Result};
use serde::{Deserialize, Serialize};

const MAX_ADDRESSES: usize = 16;
const MAX_ADDRESS_BYTES: usize = 254;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mail {
    pub on_start: bool,
    pub on_end: bool,
    /// Any ending but `completed`.
    pub on_failure: bool,
    /// If it is empty, mail goes to the job's user.
    pub to: Vec<String>,
}

impl Mail {
    pub fn is_wanted(&self) -> bool {
        self.on_start || self.on_end || self.on_failure
    }

    /// Allows only plain addresses, since a mail program would take anything else for an option, a file or a pipe.
    pub fn check(&self) -> Result<()> {
        let is_plain = |address: &&String| {
            address.len() <= MAX_ADDRESS_BYTES
                && address.starts_with(char::is_alphanumeric)
                && address.chars().all(|letter| letter.is_alphanumeric() || "@._+-=".contains(letter))
        };
        match self.to.iter().find(|address| !is_plain(address)) {
            Some(address) => Err(Error::invalid(format!("{address:?} is not a mail address"))),
            None if self.to.len() > MAX_ADDRESSES => {
                Err(Error::invalid(format!("mail goes to at most {MAX_ADDRESSES} addresses")))
            }
            None => Ok(()),
        }
    }
}
