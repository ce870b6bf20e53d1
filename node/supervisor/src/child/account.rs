//! Looking a user up, and becoming them.

use std::{collections::HashMap, ffi::CString, io, time::Duration};

use nix::{
    sys::prctl,
    unistd::{self, Gid, Uid, geteuid},
};
use peerq_model::Error;
use serde::{Deserialize, Serialize};

use crate::{
    error::cannot,
    protocol::{Micros, User},
    sys,
};

/// How long a removed user or group still counts. Any shorter, and a slow directory would slow an array.
const CACHE_LIFE: Duration = Duration::from_secs(5);
const MAX_CACHED: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    groups: Vec<u32>,
}

impl Account {
    /// May hang on a directory server.
    pub fn look_up(user: &User) -> Result<Self, Error> {
        let User { name, uid } = user;
        let own = geteuid().as_raw();
        if own == *uid && own != 0 {
            // No lookup is needed, so this works in a container whose user has no name.
            return Ok(Self { uid: own, gid: unistd::getegid().as_raw(), groups: Vec::new() });
        } else if own != 0 {
            let cause = format!("this node runs without root, as uid {own}, and cannot act for {name} (uid {uid})");
            return Err(Error::denied(cause));
        }
        let failed = |error| cannot(format_args!("look up user {name}"))(error);
        let unknown =
            || Error::not_found(format!("user {name} is unknown here")).remedy(format!("create it with uid {uid}"));
        let c_name = CString::new(name.as_str()).map_err(|_| unknown())?;
        let found = unistd::User::from_name(name).map_err(failed)?.ok_or_else(unknown)?;
        if found.uid.as_raw() != *uid {
            let cause = format!("user {name} has uid {} here, not {uid}", found.uid);
            return Err(Error::invalid(cause).remedy("give it one uid on every node"));
        }
        let groups = unistd::getgrouplist(&c_name, found.gid).map_err(failed)?;
        Ok(Self { uid: *uid, gid: found.gid.as_raw(), groups: groups.into_iter().map(Gid::as_raw).collect() })
    }

    /// Becomes this user for good.
    pub fn assume(&self) -> io::Result<()> {
        if geteuid().is_root() {
            let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
            let groups: Vec<Gid> = self.groups.iter().copied().map(Gid::from_raw).collect();
            // A user namespace may forbid changing groups, and root has no privileges to drop.
            unistd::setgroups(&groups).or_else(|error| if uid.is_root() { Ok(()) } else { Err(error) })?;
            unistd::setresgid(gid, gid, gid)?;
            unistd::setresuid(uid, uid, uid)?;
            // Until it execs, this process holds other users' environments.
            prctl::set_dumpable(false)?;
        }
        // SAFETY: this takes no pointer. It fails only on a kernel that has no ambient capabilities.
        unsafe { libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_CLEAR_ALL, 0usize, 0usize, 0usize) };
        Ok(())
    }
}

/// What children have lately looked up.
#[derive(Default)]
pub struct Accounts(HashMap<String, (Account, Micros)>);

impl Accounts {
    pub fn get(&self, user: &User) -> Option<&Account> {
        let (account, until) = self.0.get(&user.name)?;
        (account.uid == user.uid && sys::now() < *until).then_some(account)
    }

    pub fn insert(&mut self, user: &User, account: Account) {
        if self.0.len() >= MAX_CACHED {
            self.0.clear();
        }
        self.0.insert(user.name.clone(), (account, sys::from_now(CACHE_LIFE)));
    }
}
