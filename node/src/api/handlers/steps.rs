//! Connects a job's owner to that job's nodes, for a step or a forwarded port.
//!
//! On one of those nodes, all that it needs is in the node's own record of the attempt.

use std::{
    net::{IpAddr, Ipv4Addr},
    pin::pin,
    rc::Rc,
    time::Duration,
};

use futures::future::join_all;
use peerq_api::{
    AttemptRef, HandsOver, StepContext, StreamSource,
    request::{ConnectStep, Forward, GetStepContext, OpenStep, TakeSlots},
};
use peerq_gossip::NodeId;
use peerq_model::{ClaimId, Dialect, Error, JobNumber, Result};
use peerq_placement::{Attempt, policy::Action};
use peerq_supervisor::step::{RECONNECT_TIMEOUT, StepKey};
use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{
    client::{Client, until_closed},
    lookup::{Lookup, array_of},
    streams::relay,
};
use crate::{
    cluster::{
        calls::{self, StepTarget},
        rpc::{Call, Rpc},
    },
    execution::Launcher,
};

/// Of a node with several addresses, this many others are asked which they can reach.
const MAX_PROBES: usize = 16;
const END_RETRY: Duration = Duration::from_secs(1);
/// A healthy node answers sooner, even for a task that is only just starting.
const SLOW_ANSWER: Duration = Duration::from_secs(2);

pub struct Steps<'a> {
    pub lookup: Lookup<'a>,
    pub launcher: &'a Launcher,
}

impl Steps<'_> {
    pub async fn context(&self, request: GetStepContext, client: &mut Client<GetStepContext>) -> Result<StepContext> {
        let mut finding = pin!(self.target(request.attempt, request.dialect));
        if let Ok(target) = timeout(SLOW_ANSWER, &mut finding).await {
            return Ok(target?.context);
        }
        client.send("waiting for the job's node, which has not answered yet".into()).await?;
        Ok(finding.await?.context)
    }

    /// Ends the step on all of its nodes once the client has gone.
    pub async fn open(&self, step: OpenStep, client: &mut Client<OpenStep>) -> Result<IpAddr> {
        let peers = self.target(step.attempt, None).await?.peers.into_iter().zip(0..);
        let peers: Vec<_> = peers.filter(|(_, index)| step.nodes.contains(index)).map(|(peer, _)| peer).collect();
        let master = self.master_address(&peers).await?;
        let (rpc, id, uid) = (self.lookup.rpc.clone(), step.id, self.lookup.actor.user.uid);
        client.after_reply(async move |stream| {
            until_closed(stream).await;
            for (peer, claim) in peers {
                spawn_local(timeout(RECONNECT_TIMEOUT, end(rpc.clone(), peer, StepKey { run: claim.0, id, uid })));
            }
        });
        Ok(master)
    }

    pub async fn connect(&self, request: ConnectStep, client: &mut Client<ConnectStep>) -> Result<StreamSource> {
        let (ConnectStep { attempt, id, node, is_new }, uid) = (request, self.lookup.actor.user.uid);
        let call = |claim: ClaimId| calls::OpenStep { key: StepKey { run: claim.0, id, uid }, is_new };
        self.relay(client, attempt, node, call).await
    }

    pub async fn take_slots(&self, request: TakeSlots, client: &mut Client<TakeSlots>) -> Result<StreamSource> {
        self.relay(client, request.attempt, 0, |claim| calls::TakeStepSlots { claim, request: request.slots }).await
    }

    pub async fn forward(&self, request: Forward, client: &mut Client<Forward>) -> Result<StreamSource> {
        let call = calls::ForwardPort { user: self.lookup.actor.user.clone(), port: request.port };
        self.relay(client, request.attempt, request.node, |_| call).await
    }

    async fn relay<C: Call<Reply = ()>>(
        &self,
        client: &mut Client<impl HandsOver>,
        attempt: AttemptRef,
        index: u32,
        call: impl FnOnce(ClaimId) -> C,
    ) -> Result<StreamSource> {
        let target = self.target(attempt, None).await?;
        let peer = target.peers.get(index as usize);
        let &(node, claim) = peer.ok_or_else(|| Error::not_found(format!("the job has no node {index}")))?;
        relay(self.lookup, client, node, target.attempt, call(claim)).await
    }

    async fn target(&self, wanted: AttemptRef, dialect: Option<Dialect>) -> Result<StepTarget> {
        let core = self.lookup.core;
        let is_wanted = |attempt: &&Attempt| match wanted {
            AttemptRef::Claim(claim) => attempt.claim == claim,
            AttemptRef::Job(number, task) => (attempt.info.number, attempt.task) == (number, task),
        };
        let own = core.read(|peer| peer.runner().running().find(is_wanted).map(|attempt| attempt.claim));
        let target = match (own.and_then(|claim| self.launcher.step_target(claim, dialect)), wanted) {
            (Some(target), _) => target,
            (None, AttemptRef::Job(number, task)) => remote_target(self.lookup, number, task, dialect).await?,
            (None, AttemptRef::Claim(_)) => {
                let cause = format!("the job that this environment comes from is not running on {}", core.name());
                return Err(Error::invalid(cause).remedy("`peerq step` in the job's script"));
            }
        };
        self.lookup.authorize(Action::Enter, &target.context.info)?;
        Ok(target)
    }

    /// The first of the first node's addresses that the most others can reach.
    async fn master_address(&self, peers: &[(NodeId, ClaimId)]) -> Result<IpAddr> {
        let &[(node, _), _, ..] = peers else { return Ok(Ipv4Addr::LOCALHOST.into()) };
        let (rpc, addresses) = (self.lookup.rpc, self.lookup.rpc.addresses_of(node).await);
        let others = peers[1..].iter().take(if addresses.len() > 1 { MAX_PROBES } else { 0 });
        let answers = join_all(others.map(|(other, _)| rpc.call(*other, calls::ProbeAddresses { node }))).await;
        let votes = |ip: &IpAddr| answers.iter().flatten().filter(|reached| reached.contains(ip)).count();
        addresses.iter().rev().map(|address| address.ip()).max_by_key(votes).ok_or_else(|| {
            Error::failed(format!("{} has no address for MASTER_ADDR", self.lookup.core.name_of(node)))
                .remedy("`peerq up --listen IP:PORT`")
        })
    }
}

async fn remote_target(
    lookup: Lookup<'_>,
    number: JobNumber,
    task: Option<u32>,
    dialect: Option<Dialect>,
) -> Result<StepTarget> {
    let job = lookup.job_for(Action::Enter, number).await?;
    let name = match (array_of(&job), task) {
        (Ok(_), None) => {
            let remedy = format!("one of its tasks, as in {number}_5");
            return Err(Error::invalid(format!("job {number} is an array")).remedy(remedy));
        }
        (Err(error), Some(_)) => return Err(error.remedy(format!("{number} alone"))),
        _ => task.map_or(number.to_string(), |task| format!("{number}_{task}")),
    };
    let not_running = Error::invalid(format!("job {name} is not running")).remedy(format!("`peerq why {number}`"));
    let search = lookup.attempt(&job, task).await;
    let (runner, found) = match (search.latest.filter(|(_, found)| found.ending.is_none()), search.silent.last()) {
        (Some(running), _) => running,
        (None, Some(&silent)) if job.running > 0 => return Err(lookup.no_answer_from(silent)),
        (None, _) => return Err(not_running),
    };
    let target = lookup.rpc.call(runner, calls::DescribeAttempt { claim: found.claim, dialect }).await;
    target.map_err(|error| lookup.cannot_reach(runner, error))?.ok_or(not_running)
}

async fn end(rpc: Rc<Rpc>, node: NodeId, key: StepKey) {
    while rpc.call(node, calls::EndStep { key }).await.is_err() {
        sleep(END_RETRY).await;
    }
}
