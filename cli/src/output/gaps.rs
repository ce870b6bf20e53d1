//! What a result lacks. A command prints what there is, and then says so and fails.

use std::{collections::BTreeSet, process::ExitCode};

use peerq_api::history::Incomplete;
use peerq_model::Error;

use super::console::{remark, success_if};

#[derive(Default)]
#[must_use]
pub struct Gaps {
    /// The first, since the pages of one result nearly always have the same.
    reason: Option<Error>,
    /// The nodes that may have the rest.
    pub nodes: BTreeSet<String>,
    /// One for each id that is unknown, or that was refused.
    errors: Vec<Error>,
}

impl Gaps {
    pub fn of(incomplete: Option<Incomplete>) -> Self {
        let mut gaps = Self::default();
        gaps.add(incomplete);
        gaps
    }

    pub fn add(&mut self, incomplete: Option<Incomplete>) {
        if let Some(Incomplete { reason, nodes }) = incomplete {
            self.add_reason(Some(reason));
            self.nodes.extend(nodes);
        }
    }

    pub fn add_reason(&mut self, reason: Option<Error>) {
        self.reason = self.reason.take().or(reason);
    }

    pub fn add_error(&mut self, error: Error) {
        self.errors.push(error);
    }

    /// The `incomplete` of JSON.
    pub fn cause(&self) -> Option<&str> {
        self.reason.as_ref().map(|reason| &*reason.cause)
    }

    pub fn is_empty(&self) -> bool {
        self.reason.is_none() && self.errors.is_empty()
    }

    pub fn warn(&self) {
        self.errors.iter().for_each(remark);
        self.reason.iter().for_each(|reason| remark(format_args!("this result is incomplete: {reason}")));
    }

    /// Warns, and returns the command's exit status.
    pub fn report(self) -> ExitCode {
        self.warn();
        success_if(self.is_empty())
    }
}
