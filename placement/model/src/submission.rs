//! A job as a client hands it in, and what came of that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, JobKey, JobNumber, Payload, Request, Token};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub token: Token,
    pub request: Request,
    pub payload: Arc<Payload>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Submitted {
    /// Committed. `copies` is how many nodes held it then, where that is known.
    Accepted {
        number: JobNumber,
        key: JobKey,
        copies: Option<usize>,
    },
    /// Sent to a ledger that then lost its quorum. It may yet run, and must not be submitted again.
    Unconfirmed(JobNumber),
    Refused(Error),
    /// As uncertain as `Unconfirmed`, and the origin could not store its number.
    Unnumbered,
}
