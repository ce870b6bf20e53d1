//! Suspending and resuming attempts. The runner repeats its order after any restart, so each step may be done twice.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    time::{Duration, Instant},
};

use peerq_gpu::{Gpu, Process, Vendor};
use peerq_model::{
    ClaimId, Error, Result,
    text::{listed, size_text},
};
use peerq_placement::{Attempt, Input, Stage};
use peerq_supervisor::protocol::{Command, Event};
use tokio::{task::spawn_local, time::sleep};

use super::{
    cuda_checkpoint::{self, CudaCheckpoint, State},
    devices::Devices,
    supervisor::{Supervisor, stop_for_policy},
};
use crate::{core::Core, store::Store};

/// A command is lost if the supervisor is away just then.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

const MAX_PROCESSES: usize = 256;
/// Host memory left over for what the job allocates during the copy.
const MEMORY_MARGIN_MIB: u64 = 64;
/// The job is charged for the kernel's page tables too, which take 8 bytes for each 4 KiB. This allows five times that.
const BYTES_PER_KERNEL_BYTE: u64 = 100;
const CLEARING_LIMIT: Duration = Duration::from_secs(5);
const CLEARING_POLL: Duration = Duration::from_millis(100);
const NOTE_PREFIX: &str = "checkpoint-";

/// Each process's GPU memory in MiB, by its pid. It is stored before the first lock, for the daemon may restart.
type Moved = BTreeMap<u32, u64>;

/// The attempt has ended, or is about to.
struct Ended;

pub struct Suspensions {
    core: Core,
    supervisor: Rc<Supervisor>,
    devices: Rc<Devices>,
    store: Rc<Store>,
    tool: Option<CudaCheckpoint>,
    /// For each attempt that is being suspended or resumed, what the supervisor last said of it.
    under_way: RefCell<BTreeMap<ClaimId, Option<Event>>>,
}

impl Suspensions {
    pub fn new(
        core: Core,
        supervisor: Rc<Supervisor>,
        devices: Rc<Devices>,
        store: Rc<Store>,
        tool: Option<CudaCheckpoint>,
    ) -> Self {
        Self { core, supervisor, devices, store, tool, under_way: RefCell::default() }
    }

    /// With `frees_gpus`, its GPU memory is moved out, so that another job can use them.
    pub fn suspend(self: &Rc<Self>, claim: ClaimId, frees_gpus: bool) {
        self.spawn(claim, &Stage::Suspending, async move |this| {
            if this.read(claim, |attempt| attempt.allocation.gpus.is_empty())? {
                this.freeze(claim).await?;
                return Ok(Input::Suspended(claim, None));
            }
            // An earlier daemon may have left it half way.
            this.thaw(claim).await?;
            let freed =
                if frees_gpus { this.vacate(claim).await? } else { Err(Error::invalid("it runs on several nodes")) };
            if freed.is_err() {
                this.thaw(claim).await?;
                this.freeze(claim).await?;
            }
            Ok(Input::Suspended(claim, freed.err().map(|error| error.cause)))
        });
    }

    pub fn resume(self: &Rc<Self>, claim: ClaimId) {
        self.spawn(claim, &Stage::Resuming, async move |this| this.thaw(claim).await.map(|()| Input::Resumed(claim)));
    }

    pub(super) fn on_answer(&self, claim: ClaimId, answer: Event) {
        self.under_way.borrow_mut().entry(claim).and_modify(|last| *last = Some(answer));
        self.core.notify_change();
    }

    fn spawn(
        self: &Rc<Self>,
        claim: ClaimId,
        stage: &Stage,
        work: impl AsyncFnOnce(&Self) -> Result<Input, Ended> + 'static,
    ) {
        // A repeated order that is stale would thaw a job whose GPUs have been lent.
        let is_wanted = self.read(claim, |attempt| attempt.pause.as_ref().is_some_and(|pause| pause.stage == *stage));
        if !is_wanted.unwrap_or(false) || self.under_way.borrow().contains_key(&claim) {
            return;
        }
        self.under_way.borrow_mut().insert(claim, None);
        let this = self.clone();
        spawn_local(async move {
            let result = work(&this).await;
            this.under_way.borrow_mut().remove(&claim);
            result.into_iter().for_each(|input| this.core.send(input));
        });
    }

    fn read<T>(&self, claim: ClaimId, look: impl FnOnce(&Attempt) -> T) -> Result<T, Ended> {
        self.core.read(|peer| peer.runner().attempt(claim).filter(|it| it.outcome.is_none()).map(look).ok_or(Ended))
    }

    /// Repeats the command until `pick` accepts an answer.
    async fn ask<T>(&self, claim: ClaimId, command: Command, pick: fn(&Event) -> Option<T>) -> Result<T, Ended> {
        self.under_way.borrow_mut().insert(claim, None);
        let heard = || pick(self.under_way.borrow().get(&claim)?.as_ref()?);
        loop {
            self.read(claim, |_| ())?;
            self.supervisor.send([command.clone()]);
            self.core.wait_until(REPEAT_INTERVAL, || heard().is_some()).await;
            if let Some(answer) = heard() {
                return Ok(answer);
            }
        }
    }

    async fn freeze(&self, claim: ClaimId) -> Result<(), Ended> {
        let is_done = |answer: &Event| matches!(answer, Event::Suspended { .. }).then_some(());
        self.ask(claim, Command::Suspend { run: claim.0 }, is_done).await
    }

    /// Lets it run, with its GPU memory back in place. A job that cannot have that is ended.
    async fn thaw(&self, claim: ClaimId) -> Result<(), Ended> {
        let is_done = |answer: &Event| matches!(answer, Event::Resumed { .. }).then_some(());
        self.ask(claim, Command::Resume { run: claim.0 }, is_done).await?;
        let Err(error) = self.restore(claim).await? else { return Ok(()) };
        let reason = format!("its GPU memory could not be restored: {}", error.cause);
        // Nothing answers this one, so it is repeated until the job is over.
        self.ask(claim, stop_for_policy(claim, reason), |_| None).await
    }
}

// Moving a job off its GPUs so that they can be lent, and back. Only NVML's word counts for "off".
impl Suspensions {
    /// Leaves the job frozen and off its GPUs. On an inner error it may be half way, and needs [`Self::restore`].
    async fn vacate(&self, claim: ClaimId) -> Result<Result<()>, Ended> {
        let (allocation, is_frozen) = self.read(claim, |attempt| (attempt.allocation.clone(), attempt.is_frozen))?;
        let tool = match &self.tool {
            None => return Ok(Err(Error::failed(format!("{} has no {}", self.core.name(), cuda_checkpoint::NAME)))),
            Some(_) if allocation.share_mib.is_some() => return Ok(Err(Error::failed("it shares its GPU"))),
            Some(_) if is_frozen => return Ok(Err(Error::failed("it was frozen because its lease ran out"))),
            Some(tool) => tool,
        };
        let scan = async || processes_on(&self.devices.rescan(&allocation.gpus).await?);
        let measure = async || {
            let moved = self.to_move(claim, &scan().await?)?;
            self.check_fit(claim, &moved, allocation.mem_mib).await.map(|()| moved)
        };
        let checkpointed = async {
            let locked = measure().await?;
            self.lock(claim, tool, &locked).await?;
            // It could allocate until it was locked, and a copy that does not fit would kill it.
            let mut moved = measure().await?;
            moved.retain(|pid, _| locked.contains_key(pid));
            for (pid, mib) in moved {
                tool.act("checkpoint", pid, mib).await?;
            }
            let latest = Instant::now() + CLEARING_LIMIT;
            while !scan().await?.is_empty() && Instant::now() < latest {
                sleep(CLEARING_POLL).await;
            }
            Ok(())
        };
        if let Err(cause) = checkpointed.await {
            return Ok(Err(cause));
        }
        // Until it is frozen, another of its processes could still open a GPU.
        self.freeze(claim).await?;
        Ok(scan().await.and_then(|left| match listed(left.iter().map(|process| process.pid.to_string())) {
            pids if pids.is_empty() => Ok(()),
            pids => Err(Error::failed(format!("the driver still shows process {pids} after the checkpoint"))),
        }))
    }

    /// Undoes whatever part of [`Self::vacate`] was done to a job, which must be thawed.
    async fn restore(&self, claim: ClaimId) -> Result<Result<()>, Ended> {
        let moved = match self.store.note::<Moved>(&note_name(claim)) {
            Ok(Some(moved)) => moved,
            Ok(None) => return Ok(Ok(())),
            Err(error) => return Ok(Err(error.into())),
        };
        let Some(tool) = &self.tool else {
            return Ok(Err(Error::failed(format!("{} no longer has {}", self.core.name(), cuda_checkpoint::NAME))));
        };
        let lacks_lease = || self.read(claim, |attempt| attempt.is_frozen);
        loop {
            // The tool needs the process to run.
            while lacks_lease()? {
                sleep(REPEAT_INTERVAL).await;
            }
            let restored = self.move_back(claim, tool, &moved).await;
            if restored.is_ok() {
                // A note that stays only costs the next resume a look at each state.
                drop(self.store.remove_notes(|name| name == note_name(claim)));
            }
            if restored.is_ok() || !lacks_lease()? {
                return Ok(restored);
            }
        }
    }

    /// All are locked before any is checkpointed, since one rank's queued work may wait on another's.
    async fn lock(&self, claim: ClaimId, tool: &CudaCheckpoint, moved: &Moved) -> Result<()> {
        let live: Vec<String> = self.core.read(|peer| peer.runner().running().map(|it| note_name(it.claim)).collect());
        drop(self.store.remove_notes(|name| name.starts_with(NOTE_PREFIX) && !live.iter().any(|it| it == name)));
        self.store.set_note(&note_name(claim), moved)?;
        for pid in moved.keys() {
            tool.lock(*pid).await?;
        }
        Ok(())
    }

    fn to_move(&self, claim: ClaimId, processes: &[Process]) -> Result<Moved> {
        let mut moved = Moved::new();
        for process in processes {
            if !self.is_in_job(claim, process.pid) {
                return Err(Error::failed(format!("process {}, which is not the job's, is on its GPU", process.pid)));
            }
            let mib =
                process.memory_mib.ok_or(Error::failed("the driver does not say how much GPU memory the job has"))?;
            let sum = moved.entry(process.pid).or_default();
            *sum = sum.saturating_add(mib);
        }
        if moved.len() > MAX_PROCESSES {
            return Err(Error::failed(format!("it has over {MAX_PROCESSES} processes on its GPUs")));
        }
        Ok(moved)
    }

    async fn check_fit(&self, claim: ClaimId, moved: &Moved, limit_mib: u64) -> Result<()> {
        let held_mib = self.ask(claim, Command::MeasureMemory { run: claim.0 }, |answer| match answer {
            Event::MemoryMeasured { held_bytes, .. } => Some(held_bytes >> 20),
            _ => None,
        });
        let held_mib = held_mib.await.map_err(|Ended| Error::failed("it has ended"))?;
        let sum_mib = moved.values().fold(held_mib, |sum, mib| sum.saturating_add(*mib));
        let needed_mib = sum_mib.saturating_add(MEMORY_MARGIN_MIB + sum_mib / BYTES_PER_KERNEL_BYTE);
        if !moved.is_empty() && needed_mib > limit_mib {
            // Sizes are shown rounded down to a tenth of a GiB, and this one must be enough when it is asked for.
            let rounding_mib = if needed_mib > 1024 { 1024_u64.div_ceil(10) } else { 0 };
            let (needed, limit) = (size_text(needed_mib.saturating_add(rounding_mib)), size_text(limit_mib));
            let cause = format!("with its GPU memory it would need {needed} of memory, and its --mem is {limit}");
            return Err(Error::failed(cause));
        }
        Ok(())
    }

    async fn move_back(&self, claim: ClaimId, tool: &CudaCheckpoint, moved: &Moved) -> Result<()> {
        let mut locked = Vec::new();
        // One may have ended since, and its pid be another's.
        for (pid, mib) in moved.iter().filter(|(pid, _)| self.is_in_job(claim, **pid)) {
            let state = tool.state(*pid).await?;
            if state == State::Checkpointed {
                tool.act("restore", *pid, *mib).await?;
            }
            locked.extend((state != State::Running).then_some(*pid));
        }
        for pid in locked {
            tool.act("unlock", pid, 0).await?;
        }
        Ok(())
    }

    fn is_in_job(&self, claim: ClaimId, pid: u32) -> bool {
        peerq_supervisor::run_of(pid, self.supervisor.handles().get(&claim).map(|handle| (claim.0, handle))).is_some()
    }
}

fn processes_on(gpus: &[Gpu]) -> Result<Vec<Process>> {
    let processes = |gpu: &Gpu| match (&gpu.reading.processes, gpu.vendor) {
        (_, Vendor::Amd | Vendor::Declared) => Err(Error::failed("only a GPU that NVML finds can be lent")),
        _ if gpu.mig_parent.is_some() => Err(Error::failed("a MIG instance cannot be lent")),
        (None, _) => Err(Error::failed(format!("the driver does not say what runs on {}", gpu.uuid))),
        (Some(processes), _) => Ok(processes.clone()),
    };
    let all = gpus.iter().map(processes).collect::<Result<Vec<_>, _>>()?;
    Ok(all.into_iter().flatten().filter(|process| !process.graphics_only).collect())
}

fn note_name(claim: ClaimId) -> String {
    format!("{NOTE_PREFIX}{}", claim.0)
}
