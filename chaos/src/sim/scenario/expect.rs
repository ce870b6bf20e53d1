//! `expect SUBJECT KEY=VALUE...`: what a written scenario requires, beyond the referee's standing checks.

use std::collections::BTreeSet;

use peerq_model::{JobState, Submitted};
use peerq_placement::policy::open_targets;

use super::words::{Parsed, Words, malformed, span};
use crate::sim::{
    Check, Violation,
    archive::Subject,
    run::Run,
    world::{HostId, MS, World},
};

impl World {
    pub(super) fn expect(&mut self, words: &mut Words) -> Parsed<()> {
        let subject = words.needed("a job, a node or `cluster`")?;
        let end = self.now + words.option("within", span)?.unwrap_or(0);
        let viewers = words.option("by", |names| self.hosts_called(names))?;
        let wanted = words.pairs();
        if wanted.is_empty() {
            return Err(malformed("nothing is expected"));
        }
        loop {
            let viewers = viewers.clone().unwrap_or_else(|| self.peers().map(|(host, _)| host).collect());
            let mut misses = Vec::new();
            for &(key, value) in &wanted {
                let found = self.read(subject, key, &viewers)?;
                misses.extend((found != value).then(|| format!("{key}={found}, not {value}")));
            }
            if misses.is_empty() {
                return Ok(());
            }
            if self.now >= end {
                return Err(Violation { check: Check::Expected, what: format!("{subject} has {}", misses.join("; ")) });
            }
            self.pass((end - self.now).min(20 * MS))?;
        }
    }

    fn read(&self, subject: &str, key: &str, viewers: &[HostId]) -> Parsed<String> {
        let views = viewers.iter().filter_map(|&host| Some(self.peer(host)?.gossip()));
        Ok(match (subject, key) {
            ("cluster", "agrees") => yes_or_no(self.disagreement().is_none()),
            ("cluster", "rebuilds") => self.referee.ledgers.values().filter(|it| it.is_rebuilt).count().to_string(),
            ("cluster", "holders") => {
                let holders = viewers.iter().filter_map(|&host| self.peer(host)).flat_map(|peer| peer.record_holders());
                listed(holders.filter_map(|node| Some(self.name(*self.by_id.get(&node)?).into())))
            }
            ("cluster", "lost") => {
                let endings = self.jobs.iter().filter_map(|job| job.ending.as_ref());
                endings.filter_map(|ending| ending.finished.get(&JobState::Lost)).sum::<u32>().to_string()
            }
            (_, "takes-jobs" | "can-write") => {
                let id = self.hosts[self.host_called(subject)?].id;
                let holds = |view| {
                    if key == "takes-jobs" {
                        open_targets(view).any(|target| target.node == id)
                    } else {
                        !view.cannot_write(id)
                    }
                };
                listed(views.map(holds).map(yes_or_no))
            }
            (_, "held") => {
                let key = self.jobs[self.job_called(subject)?].key;
                listed(views.filter_map(|view| Some(view.state().queue.get(key?)?.held.is_some())).map(yes_or_no))
            }
            (_, "priority" | "time") => {
                let job = self.jobs[self.job_called(subject)?].key;
                let classes = views.filter_map(|view| Some(view.state().queue.get(job?)?.class()));
                listed(classes.filter_map(|class| match key {
                    "priority" => Some(class.priority.to_string()),
                    _ => class.time_limit.map(|limit| format!("{}s", limit.as_secs())),
                }))
            }
            (_, "shown") => {
                let key = self.jobs[self.job_called(subject)?].key;
                let states = views.map(|view| Some(view.state().queue.get(key?)?.state().to_string()));
                listed(states.map(|state| state.unwrap_or("unknown".into())))
            }
            _ => self.read_job(self.job_called(subject)?, key)?,
        })
    }

    fn read_job(&self, place: usize, key: &str) -> Parsed<String> {
        let job = &self.jobs[place];
        let runs = || job.runs.values().flatten().map(|&run| &self.runs[run]);
        let parts = || self.runs.iter().filter(|run| run.job == place);
        let hosts_where =
            |holds: fn(&&Run) -> bool| listed(parts().filter(holds).map(|run| self.name(run.host).into()));
        Ok(match key {
            "told" => match job.told {
                None => "nothing",
                Some(Submitted::Accepted { .. }) => "accepted",
                Some(Submitted::Unconfirmed(_) | Submitted::Unnumbered) => "unconfirmed",
                Some(Submitted::Refused(_)) => "refused",
            }
            .into(),
            "running-on" => hosts_where(|run| run.is_executing()),
            "frozen-on" => hosts_where(|run| run.is_frozen && run.outcome().is_none()),
            "suspended-on" => hosts_where(|run| run.is_suspended() && run.outcome().is_none()),
            "recorded-on" => {
                let has_it = |host: &HostId| {
                    job.key.and_then(|it| self.hosts[*host].archive.record_of(Subject::Job(it))).is_some()
                };
                listed(self.members().filter(has_it).map(|host| self.name(host).into()))
            }
            "starts" => runs().count().to_string(),
            "ever-frozen" => yes_or_no(runs().any(|run| run.was_frozen)),
            "voters" => listed(job.key.into_iter().flat_map(|key| self.voters_of(key.ledger)).map(Into::into)),
            _ => return Err(malformed(format!("a job has no {key}="))),
        })
    }
}

fn listed(values: impl Iterator<Item = String>) -> String {
    let values = Vec::from_iter(values.collect::<BTreeSet<_>>());
    if values.is_empty() { "none".into() } else { values.join(",") }
}

fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "no" }.into()
}
