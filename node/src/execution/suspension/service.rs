//! Runs one task for each attempt that is being suspended or resumed.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use peerq_model::{ClaimId, Error, Result};
use peerq_placement::{Input, Stage};
use peerq_supervisor::protocol::Command;
use tokio::task::spawn_local;

use super::{
    checkpoint::Checkpointer,
    control::{Answer, Control, Ended},
    cuda_checkpoint::CudaCheckpoint,
};
use crate::{
    core::Core,
    execution::{
        devices::Devices,
        supervisor::{Supervisor, stop_for_policy},
    },
    store::Store,
};

pub struct Suspensions {
    core: Core,
    supervisor: Rc<Supervisor>,
    checkpointer: Checkpointer,
    /// For each of those attempts, where its task waits for the supervisor's answer.
    under_way: RefCell<BTreeMap<ClaimId, Rc<Cell<Option<Answer>>>>>,
}

impl Suspensions {
    pub fn new(
        core: Core,
        supervisor: Rc<Supervisor>,
        devices: Rc<Devices>,
        store: Rc<Store>,
        tool: Option<CudaCheckpoint>,
    ) -> Self {
        Self { core, supervisor, checkpointer: Checkpointer::new(devices, store, tool), under_way: RefCell::default() }
    }

    /// With `frees_gpus`, its GPU memory is moved out, so that another job can use them.
    pub fn suspend(self: &Rc<Self>, claim: ClaimId, frees_gpus: bool) {
        self.spawn(claim, &Stage::Suspending, async move |this, job| {
            if job.read(|attempt| attempt.allocation.gpus.is_empty())? {
                job.freeze().await?;
                return Ok(Input::Suspended(claim, None));
            }
            // An earlier daemon may have left it half way.
            this.thaw(job).await?;
            let freed = if frees_gpus {
                this.checkpointer.vacate(job).await?
            } else {
                Err(Error::invalid("it runs on several nodes"))
            };
            if freed.is_err() {
                this.thaw(job).await?;
                job.freeze().await?;
            }
            Ok(Input::Suspended(claim, freed.err().map(|error| error.cause)))
        });
    }

    pub fn resume(self: &Rc<Self>, claim: ClaimId) {
        self.spawn(claim, &Stage::Resuming, async move |this, job| {
            this.thaw(job).await.map(|()| Input::Resumed(claim))
        });
    }

    pub fn on_answer(&self, claim: ClaimId, answer: Answer) {
        self.under_way.borrow().get(&claim).inspect(|last| last.set(Some(answer)));
        self.core.notify_change();
    }

    fn spawn(
        self: &Rc<Self>,
        claim: ClaimId,
        stage: &Stage,
        work: impl AsyncFnOnce(&Self, &Control) -> Result<Input, Ended> + 'static,
    ) {
        let job =
            Control { claim, core: self.core.clone(), supervisor: self.supervisor.clone(), answer: Rc::default() };
        // A repeated order that is stale would thaw a job whose GPUs have been lent.
        let is_wanted = job.read(|attempt| attempt.pause.as_ref().is_some_and(|pause| pause.stage == *stage));
        if !is_wanted.unwrap_or(false) || self.under_way.borrow().contains_key(&claim) {
            return;
        }
        self.under_way.borrow_mut().insert(claim, job.answer.clone());
        let this = self.clone();
        spawn_local(async move {
            let result = work(&this, &job).await;
            this.under_way.borrow_mut().remove(&claim);
            result.into_iter().for_each(|input| this.core.send(input));
        });
    }

    /// Lets it run, with its GPU memory back in place. A job that cannot have that is ended.
    async fn thaw(&self, job: &Control) -> Result<(), Ended> {
        job.ask(&Command::Resume { run: job.claim.0 }, |answer| (answer == Answer::Resumed).then_some(())).await?;
        let Err(error) = self.checkpointer.restore(job).await? else { return Ok(()) };
        let reason = format!("its GPU memory could not be restored: {}", error.cause);
        // Nothing answers this one, so it is repeated until the job is over.
        job.ask(&stop_for_policy(job.claim, reason), |_| None).await
    }
}
