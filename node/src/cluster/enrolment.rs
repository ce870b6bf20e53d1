//! A node resumes with the identity in its store, or else founds or joins a cluster under a new one.

use std::path::Path;

use anyhow::{Result, bail};
use peerq_model::{Error, ErrorKind};
use peerq_net::Ticket;

use super::{
    data_loss,
    identity::{self, Identity, StoreLocation},
    join,
};
use crate::{config::Options, store::Store};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Start {
    Resumed,
    Joined,
    Founded,
}

pub async fn enrol(found: Option<Store>, path: &Path, options: &Options) -> Result<(Store, Identity, Start)> {
    let mut fresh = Identity::generate();
    let ticket = options.join.as_deref().map(str::parse::<Ticket>).transpose();
    if let Some(mut store) = found {
        let mut identity = Identity::load(&store)?;
        let is_copy = identity.store_location != StoreLocation::of(&store.path) && !options.moved;
        let dir = path.display();
        let lost = if is_copy { None } else { data_loss::check(&mut store, &identity, path)? };
        match (identity.retired.as_ref().or(lost.as_ref()), &options.join) {
            (None, _) if !is_copy => {
                identity.update(options)?;
                identity.store_location = StoreLocation::of(&store.path);
                match ticket {
                    // A start script may still give the ticket with which the node once joined.
                    Err(error) if error.kind == ErrorKind::Unsupported => {
                        tracing::warn!("ignoring --join: {}", error.cause)
                    }
                    Err(error) => bail!(error),
                    Ok(Some(ticket)) => join::refresh(&mut identity, &ticket, &store, path).await?,
                    Ok(None) => {}
                }
                return Ok((store, identity, Start::Resumed));
            }
            (Some(reason), None) => {
                let remedy = format!(
                    "`peerq up --join TICKET`, which ends its jobs and gives it a new key and an empty store; \
                     then `peerq forget {}`, which frees whatever waits for the old key",
                    identity.name
                );
                bail!(Error::invalid(format!("the node in {dir} cannot go on under its key: {reason}")).remedy(remedy));
            }
            (None, None) => {
                let cause = format!(
                    "the store in {dir} was copied or moved from elsewhere, and two nodes must never share a key"
                );
                bail!(Error::invalid(cause).remedy("`peerq up --join TICKET` to join as a new node, or `peerq up --moved` if this is the only and latest copy"));
            }
            (Some(_), Some(_)) => fresh = Identity { secret: fresh.secret, retired: None, guest_of: None, ..identity },
            (None, Some(_)) => {}
        }
    }
    let ticket = ticket?;
    fresh.update(options)?;
    if let Some(ticket) = &ticket {
        join::join(&mut fresh, ticket, path, options.name.is_none()).await?;
    }
    let mut store = Store::create(path, identity::NOTE, |file| {
        fresh.store_location = StoreLocation::of(file);
        fresh.clone()
    })?;
    data_loss::check(&mut store, &fresh, path)?;
    Ok((store, fresh, if ticket.is_some() { Start::Joined } else { Start::Founded }))
}
