//! Connects a job's owner to that job's nodes, for a step or a forwarded port.
//!
//! On one of those nodes, all that it needs is in the node's own record of the attempt.

use std::{
    net::{IpAddr, Ipv4Addr},
    rc::Rc,
    time::Duration,
};

use futures::future::join_all;
use peerq_api::{Place, Reply, SlotRequest, Within};
use peerq_gossip::NodeId;
use peerq_placement::{
    Attempt,
    model::{ClaimId, Dialect, JobInfo, JobNumber},
};
use peerq_supervisor::step::{PATIENCE, StepKey};
use tokio::{
    task::spawn_local,
    time::{sleep, timeout},
};

use super::{Answer, Client, streams::search};
use crate::{
    calls::{self, Call},
    node::Node,
    step_context::{self, Site},
};

/// Of a node with several addresses, this many others are asked which they can reach.
const MAX_WITNESSES: usize = 16;
const END_RETRY: Duration = Duration::from_secs(1);

impl Client {
    /// Ends the step on all of its nodes once the client has gone.
    pub(super) async fn hold_step(&mut self, within: Within, id: u64, places: &[u32]) -> Answer<Option<Reply>> {
        let (node, uid) = (self.node.clone(), self.user.uid);
        let site = match self.site(within, None).await? {
            Ok(site) => site,
            Err(cause) => return Ok(Some(Reply::Unavailable(cause))),
        };
        let peers = site.peers.iter().zip(0..).filter(|(_, place)| places.contains(place));
        let peers: Vec<_> = peers.map(|(peer, _)| *peer).collect();
        let master = master_address(&node, &peers).await?;
        if self.send(&Reply::Step(master)).await.is_ok() {
            self.while_present(std::future::pending::<()>()).await;
        }
        for (peer, run) in peers {
            spawn_local(timeout(PATIENCE, end(node.clone(), peer, StepKey { run: run.0, id, uid })));
        }
        Ok(None)
    }

    pub(super) async fn reach_ranks(
        &mut self,
        within: Within,
        id: u64,
        place: u32,
        is_new: bool,
    ) -> Answer<Option<Reply>> {
        let uid = self.user.uid;
        self.relay_within(within, place, |run| Call::Step { key: StepKey { run: run.0, id, uid }, is_new }).await
    }

    pub(super) async fn take_slots(&mut self, within: Within, order: SlotRequest) -> Answer<Option<Reply>> {
        self.relay_within(within, 0, |claim| Call::StepSlots(claim, order)).await
    }

    pub(super) async fn forward(&mut self, within: Within, place: u32, port: u16) -> Answer<Option<Reply>> {
        let user = self.user.clone();
        self.relay_within(within, place, |_| Call::Forward(user, port)).await
    }

    async fn relay_within(
        &mut self,
        within: Within,
        place: u32,
        call: impl FnOnce(ClaimId) -> Call,
    ) -> Answer<Option<Reply>> {
        let site = match self.site(within, None).await? {
            Ok(site) => site,
            Err(cause) => return Ok(Some(Reply::Unavailable(cause))),
        };
        let &(peer, claim) = site.peers.get(place as usize).ok_or(format!("the job has no node {place}"))?;
        let place = Place { node: self.node.name_of(peer), attempt: site.attempt, path: None, remark: None };
        self.relay(peer, &call(claim), place).await
    }

    /// The inner error is a node that does not answer.
    pub(super) async fn site(&self, within: Within, dialect: Option<Dialect>) -> Answer<Result<Site, String>> {
        let node = &self.node;
        let is_meant = |attempt: &&Attempt| match within {
            Within::Claim(claim) => attempt.claim == claim,
            Within::Job(number, task) => (attempt.info.number, attempt.task) == (number, task),
        };
        let own = node.peer.borrow().runner().running().find(is_meant).map(|attempt| attempt.claim);
        let site = match (own.and_then(|claim| step_context::describe(node, claim, dialect)), within) {
            (Some(site), _) => Ok(site),
            (None, Within::Job(number, task)) => self.distant_site(number, task, dialect).await?,
            (None, Within::Claim(_)) => {
                return Err(format!(
                    "the job that this environment comes from is not running on {}\n\
                     try: `peerq step` in the job's script",
                    node.name()
                ));
            }
        };
        site.as_ref().map_or(Ok(()), |site| self.require_self(&site.context.info)).map(|()| site)
    }

    async fn distant_site(
        &self,
        number: JobNumber,
        task: Option<u32>,
        dialect: Option<Dialect>,
    ) -> Answer<Result<Site, String>> {
        let job = self.look_up(number).await?;
        self.require_self(&job.info)?;
        let name = match (&job.info.request.array, task) {
            (Some(_), None) => {
                return Err(format!("job {number} is an array\ntry: one of its tasks, as in {number}_5"));
            }
            (None, Some(_)) => return Err(format!("job {number} is not an array\ntry: {number} alone")),
            _ => task.map_or(number.to_string(), |task| format!("{number}_{task}")),
        };
        let (search, not_running) =
            (search(&self.node, &job, task).await, format!("job {name} is not running\ntry: `peerq why {number}`"));
        let (runner, found) = match (search.latest.filter(|(_, found)| found.ending.is_none()), search.silent.last()) {
            (Some(running), _) => running,
            (None, Some(&silent)) if job.running > 0 => {
                return Ok(Err(self.cannot_reach(silent, "it does not answer")));
            }
            (None, _) => return Err(not_running),
        };
        match calls::call::<Option<Site>>(&self.node, runner, &Call::StepContext(found.claim, dialect)).await {
            Ok((site, _)) => site.map(Ok).ok_or(not_running),
            Err(error) => Ok(Err(self.cannot_reach(runner, error))),
        }
    }

    /// Not even an admin acts inside another's job.
    fn require_self(&self, info: &JobInfo) -> Answer<()> {
        if info.user == self.user {
            return Ok(());
        }
        let owner = &info.user.name;
        Err(format!(
            "permission denied: the job belongs to {owner}, and only its owner may start a step or forward a port"
        ))
    }
}

/// The first of the first node's addresses that the most others can reach.
async fn master_address(node: &Rc<Node>, peers: &[(NodeId, ClaimId)]) -> Answer<IpAddr> {
    let [(first, _), others @ ..] = peers else { return Ok(Ipv4Addr::LOCALHOST.into()) };
    if others.is_empty() {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let addresses = calls::addresses_of(node, *first).await;
    let witnesses = others.iter().take(if addresses.len() > 1 { MAX_WITNESSES } else { 0 });
    let call = Call::Reach(*first);
    let answers = join_all(witnesses.map(|(witness, _)| calls::call::<Vec<IpAddr>>(node, *witness, &call))).await;
    let votes = |ip: &IpAddr| answers.iter().flatten().filter(|(reached, _)| reached.contains(ip)).count();
    let best = addresses.iter().rev().map(|address| address.ip()).max_by_key(votes);
    best.ok_or(format!("{} has no address for MASTER_ADDR\ntry: `peerq up --listen IP:PORT`", node.name_of(*first)))
}

async fn end(node: Rc<Node>, peer: NodeId, key: StepKey) {
    while !matches!(calls::call::<bool>(&node, peer, &Call::EndStep(key)).await, Ok((true, _))) {
        sleep(END_RETRY).await;
    }
}
