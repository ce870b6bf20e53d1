//! `peerq leave`, `peerq revoke` and `peerq forget`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::request;
use peerq_gossip::Removal;

use crate::{client::Daemon, output::remark};

#[derive(Args)]
pub struct Node {
    /// Its name, or its id from `peerq nodes --json`
    node: String,
}

impl Node {
    pub fn remove(self, removal: Removal) -> Result<ExitCode> {
        remark(Daemon::find()?.call(&request::RemoveNode { node: self.node, removal })?);
        Ok(ExitCode::SUCCESS)
    }
}

pub fn leave() -> Result<ExitCode> {
    remark(Daemon::find()?.send(&request::Leave)?.receive_each(None, remark)?);
    Ok(ExitCode::SUCCESS)
}
