//! NVIDIA GPUs, through NVML.
//!
//! A *card* is a physical GPU, and a *unit* is what a job can be given: the whole card, or a MIG instance of it.
//! [`Nvidia`] reads each card on a thread of its own, and remembers enough to describe one that stops answering.

mod caps;
mod card;
mod health;
mod links;
mod raw;
mod session;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Instant;

use nvml_wrapper::error::NvmlError;

use self::card::Card;
use self::health::{Health, Xid};
use self::session::Connection;
use crate::{Driver, Fault, Gpu, Snapshot, Sources, Utilization, files};

pub struct Nvidia {
    sources: Arc<Sources>,
    connection: Connection,
    /// By NVML index.
    states: Vec<GpuState>,
    health: Health,
    /// Events travel apart from readings, which are dropped when they come late.
    xids: (Sender<Xid>, Receiver<Xid>),
}

/// What is known of the card at one index.
#[derive(Default)]
struct GpuState {
    card: Option<Card>,
    /// Why the last attempt to read it failed.
    fault: Option<Fault>,
}

impl Nvidia {
    pub fn new(sources: Arc<Sources>) -> Self {
        let connection = Connection::new(sources.clone());
        Self { sources, connection, states: Vec::new(), health: Health::default(), xids: mpsc::channel() }
    }

    pub fn clear_fault(&mut self, uuid: &str) {
        self.health.clear(uuid);
        for state in &self.states {
            let Some(card) = &state.card else { continue };
            let units = || card.units.iter().map(|unit| unit.gpu.uuid.as_str());
            if card.uuid == uuid {
                units().for_each(|unit| self.health.clear(unit));
            } else if units().any(|unit| unit == uuid) {
                self.health.clear(&card.uuid);
            } else {
                continue;
            }
            // NVML looks for a lost GPU again only when it starts afresh.
            if state.fault.is_some() {
                self.connection.reopen_soon();
            }
        }
    }

    pub fn round(&mut self, began: Instant, deadline: &dyn Fn() -> Instant) -> Snapshot {
        for unit in self.states.iter_mut().flat_map(|state| &mut state.card).flat_map(|card| &mut card.units) {
            unit.gpu.reading = Utilization::default();
        }
        let mut problems = Vec::new();
        let driver = match self.connection.ready(deadline()) {
            Ok((session, is_renumbered)) => {
                if is_renumbered {
                    self.states.clear();
                }
                let answers = session.sample(&self.xids.0, deadline());
                let all_hung = !answers.is_empty() && answers.iter().all(Option::is_none);
                let driver =
                    if all_hung { session::hung() } else { Driver::Loaded { version: session.version.clone() } };
                self.record(answers, &mut problems);
                driver
            }
            Err(driver) => driver,
        };
        if matches!(driver, Driver::Absent { .. }) {
            self.states.clear();
        }
        for xid in self.xids.1.try_iter() {
            let card = self.states.iter().flat_map(|state| &state.card).find(|card| card.uuid == xid.card);
            self.health.note_xid(&xid, card);
        }
        let gpus = self.gpus();
        Snapshot { began, driver, unlisted_files: self.unlisted_files(&gpus), gpus, problems }
    }

    fn record(&mut self, answers: Vec<Option<Result<Card, NvmlError>>>, problems: &mut Vec<String>) {
        self.states.resize_with(answers.len(), GpuState::default);
        for (index, (state, answer)) in self.states.iter_mut().zip(answers).enumerate() {
            state.fault = match answer {
                Some(Ok(card)) => {
                    self.health.note_ecc(&card);
                    problems.extend(card.problems.iter().map(|problem| format!("{}: {problem}", card.uuid)));
                    state.card = Some(card);
                    None
                }
                // It was unplugged, or our own cgroup hides it. Either way CUDA does not count it.
                Some(Err(error @ (NvmlError::NotFound | NvmlError::NoPermission))) => {
                    if matches!(error, NvmlError::NoPermission) {
                        problems.push(format!("NVIDIA GPU {index} is not used: this process may not open it"));
                    }
                    state.card = None;
                    None
                }
                Some(Err(NvmlError::GpuLost)) => Some(Fault::OffTheBus),
                Some(Err(error)) => Some(Fault::Unreadable { cause: error.to_string() }),
                None => Some(Fault::Unresponsive),
            };
            if let Some(fault) = &state.fault {
                let name = state.card.as_ref().map_or_else(|| format!("NVIDIA GPU {index}"), |card| card.uuid.clone());
                problems.push(format!("{name} is not used: {fault}"));
            }
        }
    }

    fn gpus(&self) -> Vec<Gpu> {
        let mut cards: Vec<_> =
            self.states.iter().filter_map(|state| Some((state.card.as_ref()?, &state.fault))).collect();
        cards.sort_by_key(|(card, _)| card.pci);
        // Nothing says whether CUDA counts a card like that, and a wrong number would be another job's GPU.
        let uncertain = self.states.iter().any(|state| match &state.fault {
            Some(Fault::Unresponsive) => state.card.is_none(),
            fault => fault.is_some(),
        });
        let mut gpus = Vec::new();
        for (number, (card, fault)) in (0..).zip(&cards) {
            for unit in &card.units {
                let mut gpu = unit.gpu.clone();
                gpu.fault = self.health.fault(&gpu.uuid, &card.uuid).or_else(|| (*fault).clone());
                if !card.mig {
                    gpu.number = (!uncertain).then_some(number);
                    let peers = cards.iter().filter(|(other, _)| links::joined(card, other));
                    gpu.nvlink_peers = peers.map(|(other, _)| other.uuid.clone()).collect();
                }
                gpus.push(gpu);
            }
        }
        gpus
    }

    fn unlisted_files(&self, gpus: &[Gpu]) -> Vec<std::path::PathBuf> {
        let is_listed = |state: &GpuState| state.card.as_ref().is_some_and(|card| !card.units.is_empty());
        if !self.states.is_empty() && self.states.iter().all(is_listed) {
            return Vec::new();
        }
        let minors = files::numbered(&self.sources.dev, "nvidia").unwrap_or_default();
        let present = minors.iter().map(|minor| self.sources.dev.join(format!("nvidia{minor}")));
        present.filter(|file| !gpus.iter().flat_map(Gpu::files).any(|listed| listed == file)).collect()
    }
}
