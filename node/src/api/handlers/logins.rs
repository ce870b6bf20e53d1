//! Which GPUs a login on this machine is kept from.

use std::path::PathBuf;

use peerq_model::{Error, Result};
use peerq_placement::policy::Actor;

use crate::{
    core::Core,
    execution::Devices,
    system::users::{Users, is_operator, uid_named},
};

pub async fn check(core: &Core, users: &Users, devices: &Devices, user: String) -> Result<Option<Vec<PathBuf>>> {
    let uid = uid_named(user.clone()).await?.ok_or(Error::not_found(format!("this machine has no user {user}")))?;
    let login = Actor { user: users.with_uid(uid).await?, is_operator: is_operator(uid), is_guest: false };
    Ok(core.read(|peer| {
        // A suspended job may have lent its GPUs to someone else's.
        let own = peer.runner().running().filter(|attempt| attempt.info.user.uid == uid && attempt.pause.is_none());
        let held: Vec<_> = own.flat_map(|attempt| &attempt.allocation.gpus).copied().collect();
        (!login.is_admin(&peer.gossip().state().settings)).then(|| devices.denied(&held))
    }))
}
