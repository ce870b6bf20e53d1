//! The state that the loop shares with its runs.

use std::collections::{HashMap, HashSet};

use peerq_model::Error;

use super::{readers::Readers, steps::Steps};
use crate::{
    child::{
        account::Accounts,
        prefork::PreforkPool,
        subprocess::{Subprocess, Work},
    },
    fence::Fences,
    link::Link,
    poller::{Poller, Token},
    process::ChildDefaults,
    protocol::{Event, RunId},
    relay::Relay,
    state_dir::StateDir,
    sys::Pid,
    table::Slots,
};

/// The supervisor's state that a run can act on.
pub struct Context {
    pub state_dir: StateDir,
    pub poller: Poller,
    pub fences: Fences,
    pub slots: Slots,
    pub accounts: Accounts,
    pub prefork: PreforkPool,
    pub defaults: ChildDefaults,
    /// Whether the kernel counts each process's reads and writes.
    pub counts_io: bool,
    /// The children that we started and have not reaped, with the run that each serves.
    pub children: HashMap<Pid, Option<RunId>>,
    pub control: Option<Link>,
    /// They may outlast their runs, by the output that is yet to be delivered.
    pub relays: HashMap<RunId, Relay>,
    /// The relays that have something to do before the loop sleeps.
    pub ready_relays: Vec<RunId>,
    pub readers: Readers,
    /// The children that are unpacking, until they are reaped.
    pub unpackers: HashSet<Pid>,
    pub steps: Steps,
}

impl Context {
    /// With no daemon the event is dropped, since the next `Hello` tells it all.
    pub fn emit(&mut self, event: &Event) {
        if let Some(link) = &mut self.control {
            link.send(event);
        }
    }

    pub fn start_subprocess(&mut self, run: RunId, work: Work) -> Result<Subprocess, Error> {
        let subprocess = Subprocess::start(work, &self.poller, Token::Run(run), self.defaults)?;
        self.children.insert(subprocess.pid, Some(run));
        Ok(subprocess)
    }
}
