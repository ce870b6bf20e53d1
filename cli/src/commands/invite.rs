//! `peerq invite`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{
    Reply, Request,
    units::{duration_text, parse_duration},
};

use crate::{
    console::{remark, say},
    home::{Daemon, unexpected},
};

#[derive(Args)]
pub struct Invite {
    /// How long the ticket is good for
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration, allow_hyphen_values = true)]
    expires: Duration,
    /// Invite one guest, such as a laptop: it runs no jobs, and acts as this user only
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl Invite {
    pub fn run(self) -> Result<ExitCode> {
        let reply = Daemon::find()?.ask(&Request::Invite { lifetime: self.expires, user: self.user.clone() })?;
        let Reply::Ticket { ticket, remark: caveat } = reply else { return unexpected() };
        say(ticket)?;
        let lifetime = duration_text(self.expires.as_secs());
        remark(match self.user {
            Some(user) => {
                format!("run `peerq up --join TICKET` on one machine within {lifetime}; whoever does can act as {user}")
            }
            None => format!(
                "run `sudo peerq install --join TICKET` on each machine within {lifetime}; keep it secret, for members trust \
                 each other"
            ),
        });
        caveat.iter().for_each(remark);
        Ok(ExitCode::SUCCESS)
    }
}
