//! `peerq rerun`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{
    Request,
    units::{parse_size_mib, parse_time_limit},
};
use peerq_placement::model::{JobNumber, Token};

use super::submit;
use crate::{console::Format, home::Daemon, ids::parse_id};

#[derive(Args)]
pub struct Rerun {
    #[arg(value_name = "ID", value_parser = parse_id)]
    id: JobNumber,
    /// Another time limit
    #[arg(long, short = 't', value_parser = parse_time_limit, allow_hyphen_values = true)]
    time: Option<Duration>,
    /// Another amount of memory
    #[arg(long, value_name = "SIZE", value_parser = parse_size_mib, allow_hyphen_values = true)]
    mem: Option<u64>,
    #[command(flatten)]
    format: Format,
}

impl Rerun {
    pub fn run(self) -> Result<ExitCode> {
        let request =
            Request::Rerun { job: self.id, token: Token(rand::random()), time_limit: self.time, mem_mib: self.mem };
        submit::send_request(Daemon::find()?, &request)?.print(self.format)
    }
}
