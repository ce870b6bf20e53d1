//! `peerq down`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{ClientError, Reply, Request};

use crate::{
    console::remark,
    home::{Daemon, unexpected},
};

/// Cancelling jobs takes up to 15 s, and handing over votes up to 30 s.
const STOP_LIMIT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Down {
    /// Cancel the jobs, and the tasks of arrays, that run here. Without it they go on, and the next `peerq up` takes them back
    #[arg(long)]
    pub(super) cancel_jobs: bool,
}

impl Down {
    pub fn run(self) -> Result<ExitCode> {
        let mut client = Daemon::find()?.send(&Request::Down { cancel_jobs: self.cancel_jobs })?;
        let Reply::Done(done) = client.receive_within(STOP_LIMIT)? else { return unexpected() };
        match client.receive_within(STOP_LIMIT) {
            Err(ClientError::Interrupted) => remark(done),
            Err(error) => return Err(error.into()),
            Ok(_) => return unexpected(),
        }
        Ok(ExitCode::SUCCESS)
    }
}
