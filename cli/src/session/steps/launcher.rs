//! What a step is to run, and how: its ranks start together, are fed their input, and end when they must.

use std::{
    collections::BTreeSet,
    env,
    ffi::OsString,
    fs::File,
    io,
    net::{IpAddr, Ipv4Addr},
    os::{fd::AsFd, unix::ffi::OsStringExt},
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::libc::{SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH};
use peerq_api::StepSlot;
use peerq_model::{Error, is_inherited};
use peerq_supervisor::{
    protocol::{ByteBuf, Status},
    step::{FromMpi, FromRanks, Ranks, StepLabel, ToRanks},
    terminal::{self, RawMode},
};

use super::{
    channel::Channel,
    event::{Event, read_input},
    mpi::{Exchange, Mpi},
};
use crate::{
    output::remark,
    spec::{Propagation, current_umask},
};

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
    /// For the step's record. Without one, it is named after its program.
    pub name: Option<String>,
    /// The step's number and slots, if it has taken some. Otherwise it shares the whole job with the other steps.
    pub granted: Option<(u32, Vec<StepSlot>)>,
    pub mpi: Mpi,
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
            name: None,
            granted: None,
            mpi: Mpi::None,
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
    let inherited = environment.into_iter().filter(|(name, _)| is_inherited(name.as_encoded_bytes()));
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
        step: StepLabel::default(),
        resource_limits: Propagation::Usual.limits(),
        mpi: None,
    }
}

pub fn current_dir() -> Result<PathBuf> {
    env::current_dir().context("cannot tell which folder this is")
}

/// A step is abandoned by a signal that comes before any rank has started, or by the escape.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("rank {number} on {node} ended with {status}")]
    Rank { number: u32, node: String, status: Status },
    #[error("the step failed on {node}: {error}")]
    Node { node: String, error: Error },
    #[error("the step was interrupted")]
    Abandoned(i32),
}

/// The step on one node.
pub struct StepNode {
    pub node: String,
    pub channel: Arc<Channel>,
    /// Whether a rank there takes input.
    pub reads: bool,
    pub owes_ack: bool,
}

#[derive(Default)]
pub struct Launcher {
    nodes: Vec<StepNode>,
    has_terminal: bool,
    ends_on_failure: bool,
    linger: Option<Duration>,
    time_limit: Option<Duration>,
    input: Option<(File, mpsc::Sender<Event>)>,
    /// Asks for the next piece of input, while any node reads.
    more_input: Option<mpsc::Sender<()>>,
    raw_mode: Option<RawMode>,
    ready: usize,
    done: usize,
    master_port: u16,
    early_signals: Vec<i32>,
    end_at: Option<(Instant, &'static str)>,
    failures: Vec<Failure>,
    exchange: Exchange,
    is_ending: bool,
    remarks: BTreeSet<String>,
}

impl Failure {
    pub fn code(&self) -> i32 {
        match self {
            Self::Rank { status, .. } => status.shell_code(),
            Self::Abandoned(signal) => 128 + signal,
            Self::Node { .. } => 1,
        }
    }
}

impl Launcher {
    pub fn new(nodes: Vec<StepNode>, plan: Plan, has_terminal: bool, sender: mpsc::Sender<Event>) -> Self {
        let Plan { ends_on_failure, linger, time_limit, input, .. } = plan;
        let input = Some((input, sender));
        Self { nodes, has_terminal, ends_on_failure, linger, time_limit, input, ..Self::default() }
    }

    /// Returns the failures in the order in which they were reported.
    pub fn run(mut self, events: &mpsc::Receiver<Event>) -> Result<Vec<Failure>> {
        while self.done < self.nodes.len() {
            let has_started = self.ready == self.nodes.len();
            let wait = self.end_at.map_or(Duration::MAX, |(time, _)| time.saturating_duration_since(Instant::now()));
            let Ok(event) = events.recv_timeout(wait) else {
                self.end_at.take().inspect(|(_, reason)| remark(format_args!("ending the step: {reason}")));
                self.broadcast(&ToRanks::End);
                continue;
            };
            match event {
                Event::Message(index, message) => self.handle(index, message)?,
                Event::Lost(index, error) => {
                    self.fail_node(index, error)?;
                    self.handle(index, FromRanks::Done)?;
                }
                Event::OutputFailed(error) => return Err(error).context("cannot write the ranks' output"),
                Event::Signal { number: SIGWINCH, .. } => self.send_size(),
                Event::Signal { number, .. } if !has_started && ![SIGUSR1, SIGUSR2].contains(&number) => {
                    return Ok(vec![Failure::Abandoned(number)]);
                }
                Event::Signal { number, .. } if !has_started => self.early_signals.push(number),
                Event::Signal { has_reached_ranks: true, .. } => {}
                Event::Signal { number, .. } => self.broadcast(&ToRanks::Signal(number)),
                Event::Input(Some(piece)) => self.pass_input(piece),
                Event::Input(None) => self.broadcast(&ToRanks::InputEnd),
                Event::Detached => return Ok(vec![Failure::Abandoned(SIGHUP)]),
            }
        }
        Ok(self.failures)
    }

    fn handle(&mut self, index: usize, message: FromRanks) -> Result<()> {
        let node = self.nodes[index].node.clone();
        match message {
            FromRanks::Ready { master_port } => {
                (self.ready, self.master_port) = (self.ready + 1, master_port.unwrap_or(self.master_port));
                if self.ready == self.nodes.len() {
                    self.start()?;
                }
            }
            FromRanks::InputTaken { wants_more } => self.acknowledge_input(index, wants_more),
            FromRanks::Done => {
                self.done += 1;
                self.acknowledge_input(index, false);
            }
            FromRanks::Lines(..) => {}
            FromRanks::Remark(text) => {
                if self.remarks.insert(text.clone()) {
                    remark(format_args!("warning: on {node}, {text}"));
                }
            }
            FromRanks::Mpi(FromMpi::Aborted { rank: number, code }) => {
                // A status of 0 would pass for success.
                let status = Status::Code(Some(code & 0xff).filter(|code| *code != 0).unwrap_or(1));
                self.fail(Failure::Rank { number, node, status }, true);
            }
            FromRanks::Mpi(message) => {
                let send = |to: usize, it| _ = self.nodes.get(to).map(|to| to.channel.send(&ToRanks::Mpi(it)));
                if let Err(error) = self.exchange.route(index, message, send) {
                    self.fail_node(index, error)?;
                }
                // A rank may have failed before any other showed that it would be waited for.
                let is_awaited =
                    |it: &Failure| matches!(it, Failure::Rank { number, .. } if self.exchange.awaits(*number));
                if self.failures.iter().any(is_awaited) && !std::mem::replace(&mut self.is_ending, true) {
                    self.broadcast(&ToRanks::End);
                }
            }
            FromRanks::Exited { rank: number, status } => {
                self.end_within(self.linger, "its first rank has ended, and the wait for the others is over");
                let is_known =
                    self.failures.iter().any(|it| matches!(it, Failure::Rank { number: it, .. } if *it == number));
                // Those that are ended for another rank's failure would hide its status behind that of a signal.
                let is_bystander = self.is_ending && self.exchange.is_in_use();
                if status != Status::Code(0) && !is_known && !is_bystander {
                    self.fail(
                        Failure::Rank { number, node, status },
                        self.ends_on_failure || self.exchange.awaits(number),
                    );
                }
            }
            FromRanks::Refused(cause) => self.fail_node(index, Error::failed(cause))?,
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        self.raw_mode = self.has_terminal.then(RawMode::enter).flatten();
        self.broadcast(&ToRanks::Start { master_port: self.master_port });
        self.send_size();
        std::mem::take(&mut self.early_signals).into_iter().for_each(|signal| self.broadcast(&ToRanks::Signal(signal)));
        self.end_within(self.time_limit, "its time is up");
        if let Some((file, sender)) = self.input.take_if(|_| self.nodes.iter().any(|it| it.reads)) {
            self.more_input = Some(read_input(file, self.raw_mode.is_some(), sender)?);
        }
        Ok(())
    }

    fn pass_input(&mut self, piece: Vec<u8>) {
        let message = ToRanks::Input(piece.into());
        for it in self.nodes.iter_mut().filter(|it| it.reads) {
            it.channel.send(&message);
            it.owes_ack = true;
        }
    }

    fn acknowledge_input(&mut self, index: usize, wants_more: bool) {
        self.nodes[index].reads = wants_more;
        let was_last = std::mem::take(&mut self.nodes[index].owes_ack) && !self.nodes.iter().any(|it| it.owes_ack);
        self.more_input.take_if(|more| !self.nodes.iter().any(|it| it.reads) || (was_last && more.send(()).is_err()));
    }

    fn send_size(&self) {
        if self.raw_mode.is_some() {
            self.broadcast(&ToRanks::Resize(terminal::size_of(std::io::stdin())));
        }
    }

    fn end_within(&mut self, limit: Option<Duration>, reason: &'static str) {
        let wanted = limit.and_then(|limit| Instant::now().checked_add(limit)).map(|time| (time, reason));
        self.end_at = self.end_at.into_iter().chain(wanted).min();
    }

    fn fail_node(&mut self, index: usize, error: Error) -> Result<()> {
        let node = self.nodes[index].node.clone();
        if self.ready < self.nodes.len() {
            bail!(error.within(format!("the step cannot start on {node}")));
        }
        self.fail(Failure::Node { node, error }, true);
        Ok(())
    }

    fn fail(&mut self, failure: Failure, ends_the_rest: bool) {
        if ends_the_rest && !std::mem::replace(&mut self.is_ending, true) {
            self.broadcast(&ToRanks::End);
        }
        self.failures.push(failure);
    }

    fn broadcast(&self, message: &ToRanks) {
        self.nodes.iter().for_each(|it| it.channel.send(message));
    }
}
