//! `peerq invite`, `leave`, `revoke` and `forget`

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::Args;
use peerq_api::{request, units::parse_duration};
use peerq_gossip::Removal;
use peerq_model::text::duration_text;

use crate::{
    client::Daemon,
    output::{remark, say},
};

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

#[derive(Args)]
pub struct Invite {
    /// How long the ticket stays valid
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = parse_duration, allow_hyphen_values = true)]
    expires: Duration,
    /// Invite one guest, such as a laptop: it runs no jobs, and acts as this user only
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
}

impl Invite {
    pub fn run(self) -> Result<ExitCode> {
        let invitation = Daemon::find()?.call(&request::Invite { lifetime: self.expires, user: self.user.clone() })?;
        say(invitation.ticket)?;
        let lifetime = duration_text(self.expires.as_secs());
        remark(match self.user {
            Some(user) => {
                format!("run `peerq up --join TICKET` on one machine within {lifetime}; whoever does can act as {user}")
            }
            None => format!(
                "run `sudo peerq install --join TICKET` on each machine within {lifetime}; keep it secret, because members trust \
                 each other"
            ),
        });
        invitation.remark.iter().for_each(remark);
        Ok(ExitCode::SUCCESS)
    }
}
