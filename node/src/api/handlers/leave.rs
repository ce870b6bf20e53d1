//! Takes this node out of its cluster, once the others have everything that it stores.

use std::time::Duration;

use peerq_api::request::Leave;
use peerq_gossip::{MemberFact, NodeId, Removal};
use peerq_model::{Error, Result, Setting, text::counted};
use peerq_placement::{ArchiveEvent, Input, Peer};
use tokio::time::Instant;

use super::{admin::Admin, audit, client::Client};
use crate::{
    cluster::LocalNode,
    core::{Core, STOP_LIMIT},
    payloads::Payloads,
};

/// How long a leaving node waits for the others to hear of it, which they show by disconnecting.
const DISCONNECT_LIMIT: Duration = Duration::from_secs(3);
/// A slow sync on the other nodes must not end a leave.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// A hand-over that is quicker than this passes without a remark.
const FIRST_REMARK: Duration = Duration::from_secs(2);
const REMARK_INTERVAL: Duration = Duration::from_secs(30);

pub async fn leave(
    admin: &Admin<'_>,
    local_node: &LocalNode,
    payloads: &Payloads,
    client: &mut Client<Leave>,
) -> Result<String> {
    let (core, node, name) = (admin.core, admin.core.id(), admin.core.name());
    await_others(core).await?;
    // A leave can be interrupted, and must then not have cost the node the reason for an earlier drain.
    let reason =
        core.read(|peer| peer.gossip().state().settings.own_drain_reason(node, None).unwrap_or("it is leaving").into());
    // The audit record is written now, so that it is handed over with the rest.
    admin.write([Input::Set(Setting::Drain { node, gpu: None, reason: Some(reason) })]).await?;
    if let Err(error) = prepare(core, client).await {
        abandon(admin, "drained", &error).await;
        return Err(error);
    }

    // From here on the node cannot go back to work without a restart.
    let _leaving = core.begin_leaving();
    core.send(Input::Stop);
    let left = hand_over_and_go(core, payloads, client).await;
    if let Err(error) = &left {
        abandon(admin, "drained and stopped", error).await;
    }
    if !core.is_stopping() {
        core.stop_or_hurry();
    }
    left.map_err(|error| {
        Error::failed(format!("{name} could not hand over what it stores, so it has only stopped: {}", error.cause))
            .remedy("`peerq up`, then `peerq status`")
    })?;
    local_node.retire_key("it has left its cluster");
    payloads.erase_all().await;
    core.wait_until(DISCONNECT_LIMIT, || !core.read(hears_another_node)).await;
    Ok(format!("{name} has left the cluster"))
}

/// The part that may take long, and that can still be given up.
async fn prepare(core: &Core, client: &mut Client<Leave>) -> Result<()> {
    let running = || core.read(|peer| peer.runner().attempts().count());
    if running() > 0 {
        client.send(format!("waiting for {} to end here", counted(running(), "job"))).await?;
    }
    client.while_connected(core.wait_until(Duration::MAX, || running() == 0)).await?;
    core.write(Input::Archive(ArchiveEvent::Leaving(true))).await?;
    hand_over_records(core, client).await?;
    await_others(core).await
}

async fn hand_over_and_go(core: &Core, payloads: &Payloads, client: &mut Client<Leave>) -> Result<()> {
    let node = core.id();
    let has_no_vote = || core.read(|peer| peer.ledgers().kept().all(|(_, keepers)| !keepers.voters.contains(&node)));
    if !core.wait_until(STOP_LIMIT, has_no_vote).await {
        return Err(Error::failed("no other node took over its jobs"));
    }
    let mut copying = std::pin::pin!(payloads.hand_over());
    if tokio::time::timeout(FIRST_REMARK, &mut copying).await.is_err() {
        client.send("copying the scripts and files of jobs to other nodes".into()).await?;
        client.while_connected(copying).await?;
    }
    // Jobs that it stored may have ended meanwhile.
    hand_over_records(core, client).await?;
    core.write(Input::Membership(MemberFact::Removal(node, Removal::Left))).await
}

/// Years of records take a while, so there is no limit for as long as the others answer and the client waits.
async fn hand_over_records(core: &Core, client: &mut Client<Leave>) -> Result<()> {
    let (began, mut pause) = (Instant::now(), FIRST_REMARK);
    while !client.while_connected(core.wait_until(pause, || core.read(Peer::is_archive_handed_over))).await? {
        await_others(core).await?;
        let remark = match began.elapsed() < REMARK_INTERVAL {
            true => "copying the records of ended jobs to other nodes",
            false => "still copying records; `peerq status` shows whether another node is down, or its disk is full",
        };
        client.send(remark.into()).await?;
        pause = REMARK_INTERVAL;
    }
    Ok(())
}

async fn abandon(admin: &Admin<'_>, state: &str, error: &Error) {
    admin.core.send(Input::Archive(ArchiveEvent::Leaving(false)));
    let details = format!("{} stays a member, {state}, because {}", admin.core.name(), error.cause);
    audit::write(admin.core, [admin.record("leave", details)]).await;
}

fn hears_another_node(peer: &Peer) -> bool {
    peer.gossip().watched().any(|other| peer.gossip().answers(other))
}

fn can_others_go_on(peer: &Peer, node: NodeId) -> bool {
    let mut voted_in = peer.ledgers().kept().filter(|(_, keepers)| keepers.voters.contains(&node));
    hears_another_node(peer) && voted_in.all(|(_, keepers)| keepers.has_majority(|it| peer.gossip().answers(it)))
}

async fn await_others(core: &Core) -> Result<()> {
    if core.wait_until(SILENCE_LIMIT, || core.read(|peer| can_others_go_on(peer, core.id()))).await {
        return Ok(());
    }
    Err(Error::invalid("too few other nodes answer to take over the jobs that this one stores")
        .remedy("`peerq status`, or `peerq down` to stop it"))
}
