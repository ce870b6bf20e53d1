//! Users' names and ids. A lookup can hang on a directory server, so it never runs on the daemon's own thread.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use nix::unistd::{Group, Uid, User as Account};
use peerq_model::{Error, Result, User, group_name};
use tokio::{
    task::spawn_blocking,
    time::{Instant, timeout},
};

const LOOKUP_LIMIT: Duration = Duration::from_secs(10);
/// For a lookup that a command can do without.
pub const CHECK_LIMIT: Duration = Duration::from_secs(3);
const CACHE_LIFETIME: Duration = Duration::from_secs(60);
const MAX_CACHED: usize = 4096;

#[derive(Default)]
pub struct Users(RefCell<HashMap<u32, (Instant, String)>>);

impl Users {
    /// Never waits: the name if it has been looked up, and else the number.
    pub fn known_name(&self, uid: u32) -> String {
        self.0.borrow().get(&uid).map_or_else(|| uid.to_string(), |(_, name)| name.clone())
    }

    /// A user who has no name here goes by number. The directory may only be down, so a name that was known stays in use,
    /// and the lack of one is not remembered.
    pub async fn with_uid(&self, uid: u32) -> Result<User> {
        let cached = self.0.borrow().get(&uid).cloned();
        if let Some((_, name)) = cached.clone().filter(|(since, _)| since.elapsed() < CACHE_LIFETIME) {
            return Ok(User { name, uid });
        }
        let name = match (look_up(move || Account::from_uid(Uid::from_raw(uid))).await, cached) {
            (Ok(Some(account)), _) => account.name,
            (_, Some((_, known))) => known,
            (missing, None) => return missing.map(|_| User { name: uid.to_string(), uid }),
        };
        let mut cache = self.0.borrow_mut();
        if cache.len() >= MAX_CACHED {
            cache.clear();
        }
        cache.insert(uid, (Instant::now(), name.clone()));
        Ok(User { name, uid })
    }
}

/// Root, or the user who runs this node.
pub fn is_operator(uid: u32) -> bool {
    uid == 0 || uid == nix::unistd::geteuid().as_raw()
}

pub async fn uid_named(name: String) -> Result<Option<u32>> {
    Ok(look_up(move || Account::from_name(&name)).await?.map(|account| account.uid.as_raw()))
}

pub async fn gid_of(uid: u32) -> Result<u32> {
    let account = look_up(move || Account::from_uid(Uid::from_raw(uid))).await?;
    account.map(|it| it.gid.as_raw()).ok_or_else(|| Error::not_found(format!("this machine has no user {uid}")))
}

/// Those of these users, and of these groups written as `@name`, that this machine does not know.
pub async fn unknown_among(names: BTreeSet<String>) -> Result<Vec<String>> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let deadline = std::time::Instant::now() + CHECK_LIMIT;
    let query = move || {
        let mut unknown = Vec::new();
        for name in names {
            let is_known = match group_name(&name) {
                // Nobody waits for the answer any more.
                _ if std::time::Instant::now() > deadline => return Err(nix::Error::ETIMEDOUT),
                Some(group) => found(Group::from_name(group))?.is_some(),
                // A user who has no name goes by number.
                None => name.parse::<u32>().is_ok() || found(Account::from_name(&name))?.is_some(),
            };
            unknown.extend((!is_known).then_some(name));
        }
        Ok(unknown)
    };
    within(CHECK_LIMIT, query).await
}

async fn look_up(query: impl FnOnce() -> nix::Result<Option<Account>> + Send + 'static) -> Result<Option<Account>> {
    within(LOOKUP_LIMIT, || found(query())).await
}

/// Some sources give an error for a name that they lack.
fn found<T>(result: nix::Result<Option<T>>) -> nix::Result<Option<T>> {
    if let Err(nix::Error::ENOENT | nix::Error::ESRCH) = result { Ok(None) } else { result }
}

async fn within<T: Send + 'static>(
    limit: Duration,
    query: impl FnOnce() -> nix::Result<T> + Send + 'static,
) -> Result<T> {
    match timeout(limit, spawn_blocking(query)).await {
        Ok(Ok(Ok(answer))) => Ok(answer),
        _ => Err(Error::failed("the node's user database does not answer")
            .remedy("`id`, and ask an admin if that hangs too")),
    }
}
