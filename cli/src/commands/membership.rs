//! `peerq leave`, `peerq revoke` and `peerq forget`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use peerq_api::{Reply, Request};
use peerq_gossip::Removal;

use crate::{
    console::remark,
    home::{Daemon, unexpected},
};

#[derive(Args)]
pub struct Node {
    /// Its name, or its id from `peerq nodes --json`
    node: String,
}

impl Node {
    pub fn remove(self, removal: Removal) -> Result<ExitCode> {
        let Reply::Done(done) = Daemon::find()?.ask(&Request::Remove { node: self.node, removal })? else {
            return unexpected();
        };
        remark(done);
        Ok(ExitCode::SUCCESS)
    }
}

pub fn leave() -> Result<ExitCode> {
    let mut client = Daemon::find()?.send(&Request::Leave)?;
    loop {
        match client.receive()? {
            Reply::Progress(progress) => remark(progress),
            Reply::Done(done) => {
                remark(done);
                return Ok(ExitCode::SUCCESS);
            }
            _ => return unexpected(),
        }
    }
}
