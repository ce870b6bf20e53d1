//! The audit log: writing down what people do to other people's jobs, and reading it back.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    time::Duration,
};

use peerq_api::{history::Page, request::GetAudit};
use peerq_model::{
    AuditRecord, JobInfo, JobKey, JobNumber, Result, Summary, User,
    text::{counted, listed},
};
use peerq_placement::{
    Input,
    policy::{Action, Actor},
};
use tokio::time::Instant;

use crate::{
    core::{Core, clock},
    history::History,
};

/// The ids in one record. Its details give the full count.
const MAX_JOBS: usize = 1000;
const MAX_DETAILS_BYTES: usize = 4096;
/// `logs` asks once for each task and attempt, so the same read within this time makes no further record.
const FOLD_READS_WITHIN: Duration = Duration::from_secs(600);
/// Past this many, the reads are forgotten, and each is recorded once more.
const MAX_RECENT_READS: usize = 4096;

/// What one command did to jobs. It makes one record for each verb and owner, so that an owner reads only of their own.
#[derive(Default)]
pub struct JobActions(BTreeMap<(&'static str, u32, String), Touched>);

#[derive(Default)]
struct Touched {
    jobs: BTreeSet<JobNumber>,
    /// Each with the jobs that it was for.
    values: BTreeMap<String, BTreeSet<JobNumber>>,
    /// Jobs that the command made, which are listed with the others.
    made: Option<JobNumber>,
}

/// When each user was last recorded as reading each job in each way.
#[derive(Default)]
pub struct RecentReads(RefCell<HashMap<(u32, &'static str, JobKey), Instant>>);

pub fn record(core: &Core, actor: &Actor, action: String, mut details: String) -> AuditRecord {
    if details.len() > MAX_DETAILS_BYTES {
        details.truncate(details.floor_char_boundary(MAX_DETAILS_BYTES - "...".len()));
        details += "...";
    }
    let (time, user, node) = (clock::wall(), actor.user.clone(), core.name().into());
    AuditRecord { time, user, node, action, details, jobs: Vec::new(), owner: None, unknown: Default::default() }
}

/// For an action that is no change of the store. A full disk must not keep an admin from it, so the records then wait.
pub async fn write(core: &Core, records: impl IntoIterator<Item = Input>) {
    if records.into_iter().map(|record| core.send(record)).count() > 0
        && let Err(error) = core.write_all([]).await
    {
        tracing::warn!("an audit record is not on disk yet: {}", error.cause);
    }
}

/// Admins read all of it. Others read what they did, and what was done to their jobs.
pub async fn list(core: &Core, history: &History, actor: &Actor, request: GetAudit) -> Result<Page<AuditRecord>> {
    let is_admin = core.read(|peer| actor.is_admin(&peer.gossip().state().settings));
    history.audit(&request.filter, (!is_admin).then_some(&actor.user), request.before, request.count.max(1)).await
}

impl JobActions {
    /// `value` says what was changed or sent, where the verb does not.
    pub fn add(&mut self, verb: &'static str, job: &JobInfo, value: Option<String>) {
        let touched = self.0.entry((verb, job.user.uid, job.user.name.clone())).or_default();
        touched.jobs.insert(job.number);
        value.into_iter().for_each(|value| _ = touched.values.entry(value).or_default().insert(job.number));
    }

    pub fn of(verb: &'static str, job: &JobInfo, value: Option<String>) -> Self {
        let mut actions = Self::default();
        actions.add(verb, job, value);
        actions
    }

    #[must_use]
    pub fn making(mut self, job: Option<JobNumber>) -> Self {
        self.0.values_mut().for_each(|touched| touched.made = job);
        self
    }

    pub fn into_records(self, core: &Core, actor: &Actor) -> Vec<Input> {
        let as_record = |((verb, uid, name), Touched { jobs, values, made }): ((&str, u32, String), Touched)| {
            let ids = listed(jobs.iter().map(ToString::to_string));
            let mut details = match jobs.len() {
                1 => format!("job {ids} of {name}"),
                count => format!("{} of {name} ({ids})", counted(count, "job")),
            };
            if !values.is_empty() {
                let value = |(value, those): (String, BTreeSet<JobNumber>)| match those == jobs {
                    true => value,
                    false => format!("{value} of {}", listed(those.iter().map(ToString::to_string))),
                };
                details += &format!(": {}", listed(values.into_iter().map(value)));
            }
            let (jobs, owner) = (jobs.into_iter().chain(made).take(MAX_JOBS).collect(), Some(User { name, uid }));
            Input::Audit(AuditRecord { jobs, owner, ..record(core, actor, verb.into(), details) }.into())
        };
        self.0.into_iter().map(as_record).collect()
    }

    pub async fn write(self, core: &Core, actor: &Actor) {
        write(core, self.into_records(core, actor)).await;
    }
}

impl RecentReads {
    /// An action that changes something is recorded with its change, and not here.
    pub async fn audit(&self, core: &Core, actor: &Actor, action: Action, job: &Summary) {
        let verb = match action {
            Action::ReadOutput => "logs",
            Action::FetchFiles => "fetch",
            Action::ReadCommand => "show --script",
            _ => return,
        };
        if job.info.user != actor.user && self.is_news((actor.user.uid, verb, job.key)) {
            JobActions::of(verb, &job.info, None).write(core, actor).await;
        }
    }

    fn is_news(&self, read: (u32, &'static str, JobKey)) -> bool {
        let mut reads = self.0.borrow_mut();
        if reads.get(&read).is_some_and(|last| last.elapsed() < FOLD_READS_WITHIN) {
            return false;
        }
        if reads.len() >= MAX_RECENT_READS {
            reads.clear();
        }
        reads.insert(read, Instant::now());
        true
    }
}
