//! What a step is to run.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr},
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use peerq_model::NOT_INHERITED;
use peerq_supervisor::{protocol::ByteBuf, step::Ranks};

use crate::spec::current_umask;

pub struct Plan {
    /// The ranks of each node, which is named by its index in the job.
    pub shares: Vec<(u32, Ranks)>,
    pub input: File,
    pub outputs: [File; 2],
    pub ends_on_failure: bool,
    /// How long the other ranks may go on once one has ended.
    pub linger: Option<Duration>,
    pub time_limit: Option<Duration>,
    /// A further name for the address of the first node.
    pub address_variable: Option<&'static str>,
}

impl Plan {
    /// With this process's own streams.
    pub fn of(shares: Vec<(u32, Ranks)>) -> Result<Self> {
        let input = io::stdin().as_fd().try_clone_to_owned()?.into();
        let outputs = [io::stdout().as_fd().try_clone_to_owned()?, io::stderr().as_fd().try_clone_to_owned()?];
        Ok(Self {
            shares,
            input,
            outputs: outputs.map(File::from),
            ends_on_failure: false,
            linger: None,
            time_limit: None,
            address_variable: None,
        })
    }
}

/// What the ranks of every node have in common, for a step of one rank that is yet to be added.
pub fn ranks(
    words: Vec<OsString>,
    environment: impl IntoIterator<Item = (OsString, OsString)>,
    workdir: &Path,
) -> Ranks {
    let bytes = |text: OsString| ByteBuf::from(text.into_vec());
    let inherited = environment.into_iter().filter(|(name, _)| NOT_INHERITED.iter().all(|other| name != other));
    Ranks {
        argv: words.into_iter().map(bytes).collect(),
        env: inherited.map(|(name, value)| (bytes(name), bytes(value))).collect(),
        workdir: bytes(workdir.into()),
        umask: current_umask(),
        label: false,
        keeps_lines: false,
        appends: false,
        each: Vec::new(),
        world_size: 1,
        node_rank: 0,
        master: IpAddr::from(Ipv4Addr::LOCALHOST),
        sets_plain_names: false,
        variables: Vec::new(),
        pid_variable: None,
    }
}

pub fn current_dir() -> Result<PathBuf> {
    env::current_dir().context("cannot tell which folder this is")
}
