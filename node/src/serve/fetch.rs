//! Leads a job's owner to the files in its folder on a runner.

use peerq_api::{Fetching, Place, Reply};
use peerq_placement::model::JobNumber;
use peerq_supervisor::protocol::{MAX_CHUNK_BYTES, Wanted};

use super::{Answer, Client};
use crate::calls::Call;

impl Client {
    pub(super) async fn fetch(&mut self, number: JobNumber, name: &str, wanted: Fetching) -> Answer<Option<Reply>> {
        let job = self.look_up(number).await?;
        let info = job.info.clone();
        self.require_owner(&info, "fetch its files")?;
        let runner = job.nodes.iter().copied().find(|&runner| self.node.name_of(runner).eq_ignore_ascii_case(name));
        let runner = runner.ok_or(format!("job {number} has not run on {name}\ntry: `peerq show {number}`"))?;
        let wanted = match wanted {
            Fetching::Paths(paths) if paths.iter().map(|path| path.len() + 3).sum::<usize>() > MAX_CHUNK_BYTES / 2 => {
                return Err("the paths are over the limit of 32 KiB in all\ntry: their folder".into());
            }
            Fetching::Paths(paths) => Wanted::Paths(paths),
            _ if !info.request.has_bundle => {
                return Err(format!(
                    "job {number} was not submitted with --send, so its results are not known\n\
                     try: `peerq fetch {number} PATH...`, with paths within its folder"
                ));
            }
            Fetching::Results => Wanted::Results,
            Fetching::Removal if job.state().is_final() => Wanted::Removal,
            Fetching::Removal => return Err(format!("job {number} has not ended\ntry: `peerq wait {number}` first")),
        };
        let place = Place { node: name.into(), attempt: job.attempt, path: None, remark: None };
        self.relay(runner, &Call::Fetch(info, wanted), place).await
    }
}
