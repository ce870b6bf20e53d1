//! When a job's owner wants mail about it, and where.

use serde::{Deserialize, Serialize};

const MAX_ADDRESSES: usize = 16;
const ADDRESS_BYTES: usize = 254;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mail {
    pub on_start: bool,
    pub on_end: bool,
    /// Any ending but `completed`.
    pub on_failure: bool,
    /// Empty is the job's user.
    pub to: Vec<String>,
}

impl Mail {
    pub fn is_wanted(&self) -> bool {
        self.on_start || self.on_end || self.on_failure
    }

    /// A mail program takes other words for options, files or pipes.
    pub fn check(&self) -> Result<(), String> {
        let is_plain = |address: &&String| {
            address.len() <= ADDRESS_BYTES
                && address.starts_with(char::is_alphanumeric)
                && address.chars().all(|letter| letter.is_alphanumeric() || "@._+-=".contains(letter))
        };
        match self.to.iter().find(|address| !is_plain(address)) {
            Some(address) => Err(format!("{address:?} is no mail address")),
            None if self.to.len() > MAX_ADDRESSES => Err(format!("mail goes to at most {MAX_ADDRESSES} addresses")),
            None => Ok(()),
        }
    }
}
