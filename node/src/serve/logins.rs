//! Which GPUs a login on this machine is kept from.

use peerq_api::Reply;

use super::{Answer, Client, is_admin};
use crate::users;

impl Client {
    pub(super) async fn login(&self, name: String) -> Answer {
        self.require_admin("ask about a login")?;
        let uid = users::uid_named(name.clone()).await?.ok_or(format!("this machine has no user {name}"))?;
        if is_admin(&self.node, &self.node.users.with_uid(uid).await?) {
            return Ok(Reply::Login(None));
        }
        let (peer, devices) = (self.node.peer.borrow(), self.node.devices.borrow());
        // A suspended job may have lent its GPUs to someone else's.
        let own = peer.runner().running().filter(|attempt| attempt.info.user.uid == uid && attempt.pause.is_none());
        let held: Vec<String> = own.flat_map(|attempt| devices.uuids(&attempt.allocation.gpus)).collect();
        Ok(Reply::Login(Some(devices.denied(&held))))
    }
}
