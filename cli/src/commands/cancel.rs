//! `peerq cancel`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use crate::{
    changes,
    ids::{Selection, parse_selection},
};

#[derive(Args)]
pub struct Cancel {
    /// A job, or some tasks of an array as ID_INDEX or ID_FIRST-LAST
    #[arg(required = true, value_name = "ID", value_parser = parse_selection)]
    ids: Vec<Selection>,
}

impl Cancel {
    pub fn run(self) -> Result<ExitCode> {
        changes::send(self.ids.into_iter().map(Selection::cancel))
    }
}
