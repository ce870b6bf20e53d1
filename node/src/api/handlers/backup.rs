//! `peerq backup`. The node only streams it, so the file is written with the client's own rights.

use std::rc::Rc;

use peerq_api::request::Backup;
use peerq_model::Result;

use super::client::Client;
use crate::backup::Backups;

pub fn run(backups: &Rc<Backups>, client: &mut Client<Backup>) -> Result<()> {
    let backup = backups.begin()?;
    client.after_reply(async move |stream| backup.write_to(stream).await);
    Ok(())
}
