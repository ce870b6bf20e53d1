//! Suspending and resuming attempts. The runner repeats its order after any restart, so each step may be done twice.

mod lending;
mod tool;

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use peerq_placement::{Attempt, Input, Stage, model::ClaimId};
use peerq_supervisor::protocol::{Cause, Command};
use tokio::task::spawn_local;

use self::tool::Tool;
use crate::node::Node;

/// An order is lost if the supervisor is away just then.
const REPEAT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Suspensions {
    tool: Option<Tool>,
    /// The attempts that are being worked on, with what the supervisor last said of each.
    under_way: BTreeMap<ClaimId, Option<Answer>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Suspended,
    Resumed,
    Weighed { held_bytes: u64 },
}

/// The attempt has ended, or is about to.
struct Over;

impl Suspensions {
    pub fn new() -> Self {
        Self { tool: Tool::find(), under_way: BTreeMap::new() }
    }

    pub fn can_lend_gpus(&self) -> bool {
        self.tool.is_some()
    }
}

pub fn suspend(node: &Rc<Node>, claim: ClaimId, lends: bool) {
    work_on(node, claim, &Stage::Suspending, async move |node| {
        if read(node, claim, |attempt| attempt.allocation.gpus.is_empty())? {
            freeze(node, claim).await?;
            return Ok(Input::Suspended(claim, Ok(())));
        }
        // An earlier daemon may have left it half way.
        thaw(node, claim).await?;
        let lent = if lends { lending::vacate(node, claim).await? } else { Err("it runs on several nodes".into()) };
        if lent.is_err() {
            thaw(node, claim).await?;
            freeze(node, claim).await?;
        }
        Ok(Input::Suspended(claim, lent))
    });
}

pub fn resume(node: &Rc<Node>, claim: ClaimId) {
    work_on(node, claim, &Stage::Resuming, async move |node| thaw(node, claim).await.map(|()| Input::Resumed(claim)));
}

pub fn on_answer(node: &Node, claim: ClaimId, answer: Answer) {
    node.suspensions.borrow_mut().under_way.entry(claim).and_modify(|last| *last = Some(answer));
    node.announce_change();
}

fn work_on(
    node: &Rc<Node>,
    claim: ClaimId,
    stage: &Stage,
    work: impl AsyncFnOnce(&Node) -> Result<Input, Over> + 'static,
) {
    // A repeated order that is stale would thaw a job whose GPUs have been lent.
    let is_wanted = read(node, claim, |attempt| attempt.pause.as_ref().is_some_and(|pause| pause.stage == *stage));
    if !is_wanted.unwrap_or(false) || node.suspensions.borrow().under_way.contains_key(&claim) {
        return;
    }
    node.suspensions.borrow_mut().under_way.insert(claim, None);
    let node = node.clone();
    spawn_local(async move {
        let news = work(&node).await;
        node.suspensions.borrow_mut().under_way.remove(&claim);
        news.into_iter().for_each(|news| node.give(news));
    });
}

async fn freeze(node: &Node, claim: ClaimId) -> Result<(), Over> {
    ask(node, claim, &Command::Suspend { run: claim.0 }, |answer| (answer == Answer::Suspended).then_some(())).await
}

/// Lets it run, with its GPU memory back in place. A job that cannot have that is ended.
async fn thaw(node: &Node, claim: ClaimId) -> Result<(), Over> {
    ask(node, claim, &Command::Resume { run: claim.0 }, |answer| (answer == Answer::Resumed).then_some(())).await?;
    let Err(cause) = lending::restore(node, claim).await? else { return Ok(()) };
    let reason = format!("its GPU memory could not be restored: {cause}");
    let line = Some(format!("peerq: the job is ended: {reason}"));
    // Nothing answers this one, so it is repeated until the job is over.
    ask(node, claim, &Command::Stop { run: claim.0, cause: Cause::Policy(reason), line }, |_| None).await
}

async fn ask<T>(node: &Node, claim: ClaimId, order: &Command, pick: impl Fn(Answer) -> Option<T>) -> Result<T, Over> {
    node.suspensions.borrow_mut().under_way.insert(claim, None);
    let heard = || node.suspensions.borrow().under_way.get(&claim).copied().flatten().and_then(&pick);
    loop {
        read(node, claim, |_| ())?;
        node.supervisor.borrow_mut().order(order);
        node.supervisor.borrow_mut().flush();
        node.until(REPEAT_INTERVAL, || heard().is_some()).await;
        if let Some(answer) = heard() {
            return Ok(answer);
        }
    }
}

fn read<T>(node: &Node, claim: ClaimId, part: impl FnOnce(&Attempt) -> T) -> Result<T, Over> {
    node.peer.borrow().runner().attempt(claim).filter(|attempt| attempt.outcome.is_none()).map(part).ok_or(Over)
}
