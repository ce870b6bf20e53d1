//! Clusters whose queues drop finished jobs at once, so that only the records have them.

use std::process::Command;

use peerq_api::{Client, EndedJobs, history::Filter, request::ListJobs};

use super::{Cluster, NOBODY, Node, Outcome, PATIENCE, until};

/// The uid of `daemon`, who is neither an admin nor `nobody`.
pub const STRANGER: u32 = 1;

impl Cluster {
    /// As [`Cluster::of`].
    pub fn forgetful(size: usize, arguments: &[&str]) -> Self {
        let mut cluster = Self::empty();
        for name in ('a'..='z').take(size) {
            cluster.admit(cluster.prepare(&name.to_string(), arguments).forgetful());
        }
        cluster
    }

    /// Waits until no running node's queue has a job that has ended.
    #[track_caller]
    pub fn await_pruning(&self) {
        for node in self.nodes.iter().filter(|node| node.is_running()) {
            until("the queue to drop its finished jobs", || node.ended_in_queue() == 0);
        }
    }
}

impl Node {
    pub fn forgetful(mut self) -> Self {
        self.env.push(("PEERQ_QUEUE_KEEPS".into(), "0".into()));
        self
    }

    /// `peerq ARGUMENTS`, as `nobody`.
    pub fn nobody(&self, arguments: &[&str]) -> Command {
        self.command_as(Some(NOBODY), arguments)
    }

    /// As [`Node::submit`], as `nobody`.
    #[track_caller]
    pub fn submit_as_nobody(&self, options: &[&str], shell: &str) -> String {
        Outcome::of(&mut self.nobody(&[&["submit"], options, &["--", "sh", "-c", shell]].concat())).ok().trim().into()
    }

    pub fn ended_in_queue(&self) -> usize {
        let (request, mut count) =
            (ListJobs { filter: Filter::default(), ended: EndedJobs::Recent, latest: None, is_brief: false }, 0);
        let mut client = Client::send(&self.dir, &request).unwrap();
        client
            .receive_each(Some(PATIENCE), |jobs| count += jobs.iter().filter(|it| it.state.is_final()).count())
            .unwrap();
        count
    }
}
