//! A step that is under way: it starts the ranks together, feeds them, and decides when the rest must end.

use std::{
    fmt,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use nix::libc::{SIGHUP, SIGUSR1, SIGUSR2, SIGWINCH};
use peerq_supervisor::{
    protocol::Status,
    step::{FromRanks, ToRanks},
    terminal::{self, RawMode},
};

use super::{Plan, channel::Channel, input};
use crate::console::remark;

/// What the threads tell the main one. A part is named by its index.
pub enum News {
    Said(usize, FromRanks),
    Lost(usize, anyhow::Error),
    OutputFailed(std::io::Error),
    Signal {
        number: i32,
        has_reached_ranks: bool,
    },
    /// `None` is the end.
    Input(Option<Vec<u8>>),
    /// The person at the terminal has typed the escape.
    Left,
}

pub enum Failure {
    Rank {
        number: u32,
        node: String,
        status: Status,
    },
    Node {
        node: String,
        cause: String,
    },
    /// By this signal, before any rank had started, or by the escape.
    Abandoned(i32),
}

/// The step on one node.
pub struct Part {
    pub node: String,
    pub channel: Arc<Channel>,
    /// Whether a rank there takes input.
    pub reads: bool,
    pub owes_receipt: bool,
}

pub struct Launcher {
    parts: Vec<Part>,
    plan: Plan,
    has_terminal: bool,
    tell: mpsc::Sender<News>,
    /// Asks for the next piece of input, while any part reads.
    more_input: Option<mpsc::Sender<()>>,
    raw_mode: Option<RawMode>,
    ready: usize,
    done: usize,
    master_port: u16,
    early_signals: Vec<i32>,
    end_at: Option<(Instant, &'static str)>,
    failures: Vec<Failure>,
}

impl Failure {
    pub fn code(&self) -> i32 {
        match self {
            Self::Rank { status: Status::Code(code), .. } => *code,
            Self::Rank { status: Status::Signal(signal), .. } | Self::Abandoned(signal) => 128 + signal,
            Self::Node { .. } => 1,
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank { number, node, status } => write!(f, "rank {number} on {node} ended with {status}"),
            Self::Node { node, cause } => write!(f, "the step failed on {node}: {cause}"),
            Self::Abandoned(_) => f.write_str("the step is given up"),
        }
    }
}

impl Launcher {
    pub fn new(parts: Vec<Part>, plan: Plan, has_terminal: bool, tell: mpsc::Sender<News>) -> Self {
        let (more_input, raw_mode, ready, done, master_port, early_signals, end_at, failures) = Default::default();
        Self {
            parts,
            plan,
            has_terminal,
            tell,
            more_input,
            raw_mode,
            ready,
            done,
            master_port,
            early_signals,
            end_at,
            failures,
        }
    }

    /// Returns the failures in the order in which they were heard of.
    pub fn run(mut self, news: &mpsc::Receiver<News>) -> Result<Vec<Failure>> {
        while self.done < self.parts.len() {
            let has_started = self.ready == self.parts.len();
            let wait = self.end_at.map_or(Duration::MAX, |(time, _)| time.saturating_duration_since(Instant::now()));
            let Ok(news) = news.recv_timeout(wait) else {
                self.end_at.take().inspect(|(_, reason)| remark(format_args!("ending the step: {reason}")));
                self.tell_all(&ToRanks::End);
                continue;
            };
            match news {
                News::Said(part, FromRanks::Refused(cause)) if !has_started => {
                    bail!("the step cannot start on {}: {cause}", self.parts[part].node)
                }
                News::Lost(part, cause) if !has_started => {
                    bail!("the step cannot start on {}: {cause:#}", self.parts[part].node)
                }
                News::Said(part, said) => self.hear(part, said)?,
                News::Lost(part, cause) => {
                    self.hear(part, FromRanks::Refused(format!("{cause:#}")))?;
                    self.hear(part, FromRanks::Done)?;
                }
                News::OutputFailed(error) => return Err(error).context("cannot write the ranks' output"),
                News::Signal { number: SIGWINCH, .. } => self.send_size(),
                News::Signal { number, .. } if !has_started && ![SIGUSR1, SIGUSR2].contains(&number) => {
                    return Ok(vec![Failure::Abandoned(number)]);
                }
                News::Signal { number, .. } if !has_started => self.early_signals.push(number),
                News::Signal { has_reached_ranks: true, .. } => {}
                News::Signal { number, .. } => self.tell_all(&ToRanks::Signal(number)),
                News::Input(Some(piece)) => self.pass_input(piece),
                News::Input(None) => self.tell_all(&ToRanks::InputEnd),
                News::Left => return Ok(vec![Failure::Abandoned(SIGHUP)]),
            }
        }
        Ok(self.failures)
    }

    fn hear(&mut self, part: usize, said: FromRanks) -> Result<()> {
        let node = self.parts[part].node.clone();
        match said {
            FromRanks::Ready { master_port } => {
                (self.ready, self.master_port) = (self.ready + 1, master_port.unwrap_or(self.master_port));
                if self.ready == self.parts.len() {
                    self.start()?;
                }
            }
            FromRanks::InputTaken { wants_more } => self.take_receipt(part, wants_more),
            FromRanks::Done => {
                self.done += 1;
                self.take_receipt(part, false);
            }
            FromRanks::Lines(..) => {}
            FromRanks::Exited { rank: number, status } => {
                self.end_within(self.plan.linger, "its first rank has ended, and the wait for the others is over");
                if status != Status::Code(0) {
                    self.fail(Failure::Rank { number, node, status }, self.plan.ends_on_failure);
                }
            }
            FromRanks::Refused(cause) => self.fail(Failure::Node { node, cause }, true),
        }
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        self.raw_mode = self.has_terminal.then(RawMode::enter).flatten();
        self.tell_all(&ToRanks::Start { master_port: self.master_port });
        self.send_size();
        std::mem::take(&mut self.early_signals).into_iter().for_each(|signal| self.tell_all(&ToRanks::Signal(signal)));
        self.end_within(self.plan.time_limit, "its time is up");
        if self.parts.iter().any(|part| part.reads) {
            self.more_input =
                Some(input::read(self.plan.input.try_clone()?, self.raw_mode.is_some(), self.tell.clone())?);
        }
        Ok(())
    }

    fn pass_input(&mut self, piece: Vec<u8>) {
        let order = ToRanks::Input(piece.into());
        for part in self.parts.iter_mut().filter(|part| part.reads) {
            part.channel.send(&order);
            part.owes_receipt = true;
        }
    }

    fn take_receipt(&mut self, part: usize, wants_more: bool) {
        self.parts[part].reads = wants_more;
        let was_last =
            std::mem::take(&mut self.parts[part].owes_receipt) && !self.parts.iter().any(|it| it.owes_receipt);
        self.more_input
            .take_if(|more| !self.parts.iter().any(|part| part.reads) || (was_last && more.send(()).is_err()));
    }

    fn send_size(&self) {
        if self.raw_mode.is_some() {
            self.tell_all(&ToRanks::Resize(terminal::size_of(std::io::stdin())));
        }
    }

    fn end_within(&mut self, limit: Option<Duration>, reason: &'static str) {
        let wanted = limit.and_then(|limit| Instant::now().checked_add(limit)).map(|time| (time, reason));
        self.end_at = self.end_at.into_iter().chain(wanted).min();
    }

    fn fail(&mut self, failure: Failure, ends_the_rest: bool) {
        if ends_the_rest && (self.failures.is_empty() || !self.plan.ends_on_failure) {
            self.tell_all(&ToRanks::End);
        }
        self.failures.push(failure);
    }

    fn tell_all(&self, order: &ToRanks) {
        self.parts.iter().for_each(|part| part.channel.send(order));
    }
}
