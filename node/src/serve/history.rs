//! Requests that are answered from the runners' own records: `report`, `history` and `usage`. Anyone may ask, as
//! anyone may list the jobs.

use peerq_api::{
    Reply,
    history::{Filter, Mark},
};
use peerq_placement::model::JobNumber;

use super::{Answer, Client};
use crate::history;

impl Client {
    pub(super) async fn report(&mut self, number: JobNumber, task: Option<u32>) -> Answer<Option<Reply>> {
        let (node, job) = (self.node.clone(), self.look_up(number).await?);
        let report_data = self.while_present(history::report_data(&node, &job, task)).await.transpose()?;
        Ok(report_data.map(|report_data| Reply::ReportData(report_data.into())))
    }

    pub(super) async fn history(&mut self, filter: Filter, before: Option<Mark>, count: usize) -> Option<Reply> {
        let node = self.node.clone();
        self.while_present(history::history(&node, &filter, before, count.max(1))).await.map(Reply::History)
    }

    pub(super) async fn usage(&mut self, filter: Filter) -> Option<Reply> {
        let node = self.node.clone();
        self.while_present(history::usage(&node, &filter)).await.map(Reply::Usage)
    }
}
