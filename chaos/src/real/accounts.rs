//! The end of a run: nodes are asked what the cluster remembers, while its oldest nodes are up, off and forgotten.

use anyhow::Result;

use super::lab::{Client, Lab, eventually, until};
use crate::check::Account;

/// The three that hold the records, and some that do not.
const MAX_ASKED: usize = 7;

/// The first machine does not survive it.
pub fn gather(lab: &mut Lab) -> Result<Vec<Account>> {
    let mut nodes = lab.clients();
    let (oldest, mut accounts) = (nodes[0].name.clone(), Vec::new());
    nodes.truncate(MAX_ASKED);
    ask(&nodes, "with every node up", &mut accounts)?;

    // In a smaller cluster, two nodes can be a majority of those that store a job.
    let off = if lab.machines.len() >= 5 { 2 } else { 1 };
    await_health(&nodes)?;
    lab.machines[..off].iter_mut().try_for_each(|machine| machine.cut_power())?;
    ask(&nodes[off..], &format!("with the {off} oldest off"), &mut accounts)?;

    lab.machines[1..off].iter_mut().try_for_each(|machine| machine.boot())?;
    until(&format!("{oldest} to be shown as down"), || Ok(nodes[off].nodes_in("down")? == [&*oldest]))?;
    nodes[off].ask(&["forget", &oldest])?;
    await_health(&nodes[1..])?;
    ask(&nodes[1..], &format!("with {oldest} forgotten"), &mut accounts)?;
    Ok(accounts)
}

/// A node may say for a while that its answer is incomplete. The first that it calls complete is the one that counts.
fn ask(nodes: &[Client], when: &str, accounts: &mut Vec<Account>) -> Result<()> {
    for node in nodes {
        let what = format!("a complete history from {} {when}", node.name);
        accounts.push(eventually(&what, || node.account(when).map(Some))?);
    }
    Ok(())
}

fn await_health(nodes: &[Client]) -> Result<()> {
    let is_healthy = |node: &Client| node.ask(&["status", "--check"]).map(|_| true);
    nodes.iter().try_for_each(|node| until(&format!("{} to be healthy", node.name), || is_healthy(node)))
}
