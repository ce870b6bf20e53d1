//! `peerq down`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{ClientError, request};

use crate::{client::Daemon, output::remark};

/// Cancelling jobs takes up to 15 s, and handing over votes up to 30 s.
const STOP_LIMIT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Down {
    /// Cancel the jobs, and the tasks of arrays, that run here. Without it they keep running, and the next `peerq up` adopts them
    #[arg(long)]
    pub(super) cancel_jobs: bool,
}

impl Down {
    pub fn run(self) -> Result<ExitCode> {
        let mut client = Daemon::find()?.send(&request::Down { cancel_jobs: self.cancel_jobs })?;
        let done = client.receive_within(STOP_LIMIT)?;
        // The connection closes when the daemon has exited.
        match client.receive_within(STOP_LIMIT) {
            Ok(_) | Err(ClientError::Interrupted) => remark(done),
            Err(error) => return Err(error.into()),
        }
        Ok(ExitCode::SUCCESS)
    }
}
