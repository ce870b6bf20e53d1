//! Opens NVML, and opens it again when the driver or its set of GPUs changes.
//!
//! Closing NVML is a call into the driver too, so a [`Session`] is dropped inside the job that opens the next.

use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::card::{Card, Reader};
use super::health::Xid;
use crate::{Driver, Sources, files, pci, worker::Worker};

/// Each card may cost a thread, so a count above this is taken for garbage and cut.
const MAX_CARDS: u32 = 64;
/// How often a machine with no sign of a driver scans the bus and tries NVML regardless. Both cost milliseconds,
/// and a kernel module that loads in between is noticed at once through procfs.
const SLOW_RETRY: Duration = Duration::from_secs(30);

/// The GPUs that the kernel module has bound, or `None` if it is not loaded.
type BoundGpus = Option<Vec<String>>;

pub struct Connection {
    sources: Arc<Sources>,
    session: Option<Session>,
    opening: Worker<Result<Session, NvmlError>>,
    checking: Worker<Result<u32, NvmlError>>,
    reopen: bool,
    /// What the last session held, to tell whether NVML's indexes still mean the same cards.
    layout: Option<(BoundGpus, usize)>,
    /// When the driver was last found absent, and whether there was hardware for it.
    absent: Option<(Instant, bool)>,
}

pub struct Session {
    pub version: String,
    nvml: Arc<Nvml>,
    bound: BoundGpus,
    cards: Vec<CardWorker>,
}

struct CardWorker {
    worker: Worker<Result<Card, NvmlError>>,
    reader: Arc<Mutex<Reader>>,
}

impl Connection {
    pub fn new(sources: Arc<Sources>) -> Self {
        let (opening, checking) = Default::default();
        Self { sources, session: None, opening, checking, reopen: false, layout: None, absent: None }
    }

    pub fn reopen_soon(&mut self) {
        self.reopen = true;
    }

    /// A session whose driver answers, and whether an index may now mean another card than it did before.
    pub fn ready(&mut self, deadline: Instant) -> Result<(&mut Session, bool), Driver> {
        let bound = files::names(self.sources.proc.join("driver/nvidia/gpus"));
        if self.can_keep_session(&bound, deadline)? {
            return Ok((self.session.as_mut().ok_or_else(hung)?, false));
        }
        let session = self.open(bound, deadline)?;
        let earlier = self.layout.replace((session.bound.clone(), session.cards.len()));
        (self.reopen, self.absent) = (false, None);
        Ok((self.session.insert(session), earlier != self.layout))
    }

    fn can_keep_session(&mut self, bound: &BoundGpus, deadline: Instant) -> Result<bool, Driver> {
        let Some(session) = &mut self.session else { return Ok(false) };
        let nvml = session.nvml.clone();
        self.checking.start(move || nvml.device_count());
        let count = self.checking.wait(deadline).ok_or_else(hung)?;
        // A stuck thread keeps NVML open, so starting again would find nothing new and add another such thread.
        if session.cards.iter_mut().any(|card| card.worker.is_busy()) {
            return count.map(|_| true).map_err(|error| failing(&error));
        }
        // NVML lists the GPUs once, when it starts.
        let same_count = count.is_ok_and(|count| count.min(MAX_CARDS) as usize == session.cards.len());
        Ok(same_count && session.bound == *bound && !self.reopen)
    }

    fn open(&mut self, bound: BoundGpus, deadline: Instant) -> Result<Session, Driver> {
        if let (Some((since, nvidia_hardware)), None) = (self.absent, &bound)
            && since.elapsed() < SLOW_RETRY
        {
            return Err(Driver::Absent { nvidia_hardware });
        }
        let module_loaded = bound.is_some();
        if self.opening.is_busy() {
            return Err(hung());
        }
        // Waking GPUs that are not in persistence mode can outlast a deadline, and a late session is still good.
        let opened = self.opening.take_late().or_else(|| {
            let (sources, old) = (self.sources.clone(), self.session.take());
            self.opening.start(move || {
                drop(old);
                Session::open(&sources, bound)
            });
            self.opening.wait(deadline)
        });
        self.absent = None;
        opened.ok_or_else(hung)?.map_err(|error| match error {
            NvmlError::DriverNotLoaded | NvmlError::LibloadingError(_) if !module_loaded => {
                let nvidia_hardware = pci::has_nvidia_gpu(&self.sources);
                self.absent = Some((Instant::now(), nvidia_hardware));
                Driver::Absent { nvidia_hardware }
            }
            error => failing(&error),
        })
    }
}

impl Session {
    fn open(sources: &Arc<Sources>, bound: BoundGpus) -> Result<Self, NvmlError> {
        let nvml = Arc::new(Nvml::builder().lib_path(sources.nvml_library.as_os_str()).init()?);
        let version = nvml.sys_driver_version().map_or_else(|_| "unknown".into(), |text| files::printable(&text));
        let card = |index| CardWorker {
            worker: Worker::default(),
            reader: Arc::new(Mutex::new(Reader::new(nvml.clone(), sources.clone(), index))),
        };
        let cards = (0..nvml.device_count()?.min(MAX_CARDS)).map(card).collect();
        Ok(Self { version, nvml, bound, cards })
    }

    /// Reads all cards side by side. The answers are by index, with `None` for one that did not come in time.
    pub fn sample(&mut self, xids: &Sender<Xid>, deadline: Instant) -> Vec<Option<Result<Card, NvmlError>>> {
        for card in &mut self.cards {
            let (reader, xids) = (card.reader.clone(), xids.clone());
            card.worker.start(move || reader.lock().unwrap_or_else(PoisonError::into_inner).sample(&xids));
        }
        self.cards.iter_mut().map(|card| card.worker.wait(deadline)).collect()
    }
}

pub fn hung() -> Driver {
    Driver::Failing {
        cause: "the NVIDIA driver does not answer".into(),
        remedy: "it may still be starting; if nvidia-smi hangs too, look for NVRM lines in dmesg and reboot".into(),
    }
}

fn failing(error: &NvmlError) -> Driver {
    let (cause, remedy) = match error {
        NvmlError::LibloadingError(error) => (
            format!("NVIDIA's kernel module is loaded, but its management library is not usable: {error}"),
            "install the driver package that holds libnvidia-ml.so.1, or give its path in PEERQ_NVML_LIBRARY",
        ),
        NvmlError::LibRmVersionMismatch => (
            "NVIDIA's library and kernel module have different versions".into(),
            "reboot, or reload the nvidia modules, to finish the driver upgrade",
        ),
        NvmlError::NoPermission => (
            "this user may not talk to the NVIDIA driver".into(),
            "give it access to /dev/nvidiactl and /dev/nvidia*, or run as root",
        ),
        error => (format!("the NVIDIA driver fails: {error}"), "run nvidia-smi, and look for NVRM lines in dmesg"),
    };
    Driver::Failing { cause, remedy: remedy.into() }
}
