//! What the daemons' TCP connections have sent, as the kernel counts it.

use std::{collections::BTreeMap, process::Command};

use anyhow::{Context, Result};

use super::output_of;

/// Ethernet, IP and TCP.
const HEADER_BYTES: u64 = 66;

pub struct Connection {
    pub owner: u32,
    pub sent_bytes: u64,
}

/// The open connections of these processes on loopback, by their two addresses.
pub fn of(pids: &[u32]) -> Result<BTreeMap<String, Connection>> {
    let listing = output_of(Command::new("ss").args(["-tinpHO", "state", "established", "src", "127.0.0.1"]));
    let connection = |line: &str| {
        let number =
            |key: &str| line.split_once(key)?.1.split(|it: char| !it.is_ascii_digit()).next()?.parse::<u64>().ok();
        let owner = pids.iter().copied().find(|&pid| number("pid=") == Some(pid.into()))?;
        let sent_bytes = number(" bytes_sent:").unwrap_or(0) + HEADER_BYTES * number(" segs_out:")?;
        Some((line.split_whitespace().skip(2).take(2).collect(), Connection { owner, sent_bytes }))
    };
    Ok(listing.context("cannot run `ss`, of iproute2")?.lines().filter_map(connection).collect())
}
