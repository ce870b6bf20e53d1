//! Finds a running job, takes a share of it, and starts a step there.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::Write,
    os::unix::ffi::OsStringExt,
    sync::{Arc, Mutex, PoisonError, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use itertools::Itertools;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use peerq_api::{
    AttemptRef, SlotReply, SlotRequest, StepContext, StepSlot,
    request::{self, TakeSlots},
};
use peerq_gossip::codec::{self, MAX_FRAME_BYTES};
use peerq_model::{ClaimId, Dialect, Error};
use peerq_supervisor::step::{FromRanks, Ranks, Route, StepLabel, ToRanks};

use super::{
    channel::Channel,
    event::{Event, catch_signals, spawn},
    launcher::{Failure, Launcher, Plan, StepNode},
    retry::{Backoff, call_until_answered, keep_open},
};
use crate::{
    client::{ANSWER_LIMIT, Daemon},
    output::remark,
};

/// A running job, as a step finds it.
#[derive(Clone)]
pub struct RunningJob {
    pub daemon: Daemon,
    pub attempt: AttemptRef,
    pub context: Arc<StepContext>,
}

impl RunningJob {
    pub fn find(attempt: AttemptRef, dialect: Option<Dialect>) -> Result<Self> {
        let (daemon, request) = (Daemon::find()?, request::GetStepContext { attempt, dialect });
        // Inside a job, the node is only ever away for a while.
        let is_inside = env::var_os("PEERQ_CLAIM").is_some();
        let ask = || daemon.send(&request)?.receive_each(Some(ANSWER_LIMIT), remark);
        let context = if is_inside { call_until_answered(&daemon, &request)?.0 } else { daemon.retry(ask)? };
        if context.nodes.is_empty() {
            bail!(Error::failed("the node says that the job has no nodes"));
        }
        Ok(Self { daemon, attempt, context: context.into() })
    }

    pub fn node_index(&self, name: &str) -> Result<u32, Error> {
        let (nodes, number) = (&self.context.nodes, self.context.info.number);
        let unknown = || Error::not_found(format!("job {number} does not have {name}")).remedy(nodes.join(", "));
        Ok(nodes.iter().position(|node| node.eq_ignore_ascii_case(name)).ok_or_else(unknown)? as u32)
    }

    /// `environment` with the variables that the job's dialect gives it.
    pub fn with_variables(
        &self,
        environment: impl IntoIterator<Item = (OsString, OsString)>,
    ) -> Vec<(OsString, OsString)> {
        let own = &self.context.variables;
        let others = environment.into_iter().filter(|(name, _)| own.iter().all(|(other, _)| name != other.as_str()));
        let stated =
            own.iter().filter_map(|(name, value)| Some((name.into(), OsString::from_vec(value.as_ref()?.to_vec()))));
        others.chain(stated).collect()
    }

    /// Holds the slots for as long as this process lives, and returns the step's number too.
    /// `on_wait` is called once, if other steps are in the way.
    pub fn take_slots(
        &self,
        wanted: SlotRequest,
        limit: Option<Duration>,
        on_wait: impl FnOnce(),
    ) -> Result<(u32, Vec<StepSlot>)> {
        let overlaps = matches!(wanted, SlotRequest::New { overlaps: true, .. });
        let request = TakeSlots { attempt: self.attempt, slots: wanted };
        let (began, mut on_wait, mut backoff) = (Instant::now(), Some(on_wait), Backoff::default());
        loop {
            let (_, client) = call_until_answered(&self.daemon, &request)?;
            while let Ok(reply) = codec::read_frame(&mut client.stream(), MAX_FRAME_BYTES) {
                match reply {
                    SlotReply::Refused(error) => bail!(error.within("the step cannot start")),
                    SlotReply::Waiting => {
                        on_wait.take().into_iter().for_each(|sender| sender());
                        if limit.is_some_and(|limit| !client.has_reply(limit.saturating_sub(began.elapsed()))) {
                            let busy = Error::unavailable("other steps hold the job's cores or GPUs");
                            bail!(busy.remedy("--overlap, or a longer wait"));
                        }
                    }
                    SlotReply::Granted { step, slots } => {
                        if slots.iter().any(|slot| slot.node as usize >= self.context.nodes.len()) {
                            bail!(Error::failed("the step was given a node that its job does not have"));
                        } else if !overlaps {
                            let daemon = self.daemon.clone();
                            let again = TakeSlots { slots: SlotRequest::Again(slots.clone()), ..request };
                            spawn(move || keep_open(client, &daemon, &again))?;
                        }
                        return Ok((step, slots));
                    }
                }
            }
            backoff.wait(Error::unavailable("the job's first node does not answer"))?;
        }
    }

    /// Returns once the ranks are gone. Whenever this process ends before that, its node ends them.
    pub fn launch(&self, mut plan: Plan) -> Result<Vec<Failure>> {
        let (id, attempt) = (rand::random(), self.attempt);
        let open_step = request::OpenStep { attempt, id, nodes: plan.shares.iter().map(|(node, _)| *node).collect() };
        let (master, connection) = call_until_answered(&self.daemon, &open_step)?;
        let only_a_number = || SlotRequest::New { among: Vec::new(), needs: Vec::new(), overlaps: true };
        let (number, slots) = plan.granted.take().map_or_else(|| self.take_slots(only_a_number(), None, || {}), Ok)?;
        // A connection for each node may be more than the job's soft limit allows.
        _ = getrlimit(Resource::RLIMIT_NOFILE).map(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));

        let (sender, events) = mpsc::channel();
        catch_signals(sender.clone())?;
        let outputs = Arc::new(Mutex::new([plan.outputs[0].try_clone()?, plan.outputs[1].try_clone()?]));
        let has_terminal = plan.shares.iter().flat_map(|(_, ranks)| &ranks.each).any(|rank| rank.terminal.is_some());
        let (mut nodes, mpi) = (Vec::new(), plan.mpi.world(&plan.shares, &self.context.nodes));
        for (index, (node_index, mut ranks)) in std::mem::take(&mut plan.shares).into_iter().enumerate() {
            ranks.variables.extend(plan.address_variable.map(|name| (name.into(), master.to_string())));
            let (channel, node) = (Arc::new(Channel::default()), self.context.nodes[node_index as usize].clone());
            let reads = ranks.each.iter().any(|rank| rank.terminal.is_some() || rank.routes[0] == Route::Client);
            let (cpus, gpus) = self.size_of(node_index, &ranks, slots.iter().find(|slot| slot.node == node_index));
            let name = plan.name.clone().unwrap_or_else(|| program_name(&ranks));
            if mpi.is_some() && !ranks.env.iter().any(|(name, _)| name == b"SLURM_STEP_ID") {
                // Open MPI 4 looks for a PMIx server only under a launcher that it knows. Fewer programs heed this
                // variable of IBM's launcher than would be misled by Slurm's.
                ranks.variables.push(("JSM_JSRUN_PORT".into(), "0".into()));
            }
            let step = StepLabel { number, name, cpus, gpus };
            channel.send(&ToRanks::Prepare(Box::new(Ranks { master, step, mpi: mpi.clone(), ..ranks })));
            nodes.push(StepNode { node, channel: channel.clone(), reads, owes_ack: false });
            let (daemon, sender, outputs) = (self.daemon.clone(), sender.clone(), outputs.clone());
            spawn(move || {
                let open = |is_new| daemon.send(&request::ConnectStep { attempt, id, node: node_index, is_new });
                if let Err(error) = channel.listen(open, |message| forward(index, message, &outputs, &sender)) {
                    drop(sender.send(Event::Lost(index, error)));
                }
            })?;
        }
        let daemon = self.daemon.clone();
        spawn(move || keep_open(connection, &daemon, &open_step))?;
        Launcher::new(nodes, plan, has_terminal, sender).run(&events)
    }

    /// The cores and GPUs that a step has on one node. Ranks that are not narrowed to some GPUs see all of the job's.
    fn size_of(&self, node: u32, ranks: &Ranks, slot: Option<&StepSlot>) -> (u32, u32) {
        let narrowed: Option<Vec<_>> = ranks.each.iter().map(|rank| rank.gpus.as_ref()).collect();
        let gpus =
            narrowed.map_or(self.context.gpus_on(node), |each| each.into_iter().flatten().unique().count() as u32);
        (slot.map_or(self.context.cpus, |slot| slot.cpus), gpus)
    }
}

fn program_name(ranks: &Ranks) -> String {
    let name = ranks.argv.first().and_then(|program| program.rsplit(|byte| *byte == b'/').next());
    String::from_utf8_lossy(name.unwrap_or_default()).into()
}

/// One lock covers both outputs, since they are often the same pipe.
fn forward(index: usize, message: FromRanks, outputs: &Mutex<[File; 2]>, sender: &mpsc::Sender<Event>) {
    let FromRanks::Lines(stream, lines) = message else { return drop(sender.send(Event::Message(index, message))) };
    if let Err(error) = outputs.lock().unwrap_or_else(PoisonError::into_inner)[stream as usize].write_all(&lines) {
        drop(sender.send(Event::OutputFailed(error)));
    }
}

/// The attempt whose environment this process has.
pub fn current_job() -> Option<AttemptRef> {
    Some(AttemptRef::Claim(ClaimId(env::var("PEERQ_CLAIM").ok()?.parse().ok()?)))
}
