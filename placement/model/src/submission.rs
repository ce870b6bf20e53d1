//! A job as a client hands it in, and what came of that.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, JobKey, JobNumber, Payload, Request, Token};

/// The node stores the payload, and gives its peer a submission with a [`crate::PayloadRef`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission<P = Payload> {
    pub token: Token,
    pub request: Request,
    pub payload: Arc<P>,
}

impl Submission {
    /// Refuses the fields of a later release. This node could not check them, and later nodes would trust them.
    pub fn check_understood(&self) -> Result<(), Error> {
        let class = &self.request.class;
        let unknown = [&self.request.unknown, &class.unknown, &class.needs.unknown, &self.payload.inherited.unknown];
        let unknown = unknown.into_iter().chain(class.needs.gpus.as_ref().map(|gpus| &gpus.unknown));
        let mut unknown = unknown.chain(class.node_set.as_ref().map(|set| &set.unknown));
        if unknown.all(|fields| fields.bytes().is_empty()) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Unsupported, "this job uses an option that this node's release does not have")
            .remedy("submit it on a node that has been upgraded; `peerq nodes` shows each node's release"))
    }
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
