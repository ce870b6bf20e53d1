//! The people who submit and cancel jobs, and what they were told.

use std::{collections::BTreeMap, sync::Arc};

use peerq_gossip::WallTime;
use peerq_model::{
    After, Amendment, Bundle, Class, Content, Dependency, GpuNeeds, JobKey, JobNumber, Needs, OnLost, PayloadRef,
    Request, Submission, Submitted, Summary, Token, User,
};
use peerq_placement::{Input, JobEdit, inspect, sort_edits};

use super::{
    Check, Rare,
    action::Action,
    host::Fate,
    owners::{Asked, Role},
    world::{HostId, Micros, SECOND, World, tell},
};

/// A job as it is asked for, and how it behaves when it runs.
#[derive(Clone, Debug)]
pub struct Work {
    /// Unlike the request's, which singletons share, no other job has it.
    pub name: String,
    pub user: String,
    pub request: Request,
    /// The script stays in the ledger whatever its size, as a way to make logs and snapshots large.
    pub script_bytes: usize,
    /// It has files, which take this long to reach a runner.
    pub sends: Option<Micros>,
    pub run_time: Micros,
    pub exit_code: i32,
    /// The nodes that lack something that it needs.
    pub declined_on: Vec<String>,
    /// It ignores its warning.
    pub is_deaf: bool,
    pub checkpoint: Checkpoint,
    /// The jobs that it depends on, as places in [`World::jobs`].
    pub after: Vec<(After, usize)>,
}

/// What comes of moving a job off its GPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Checkpoint {
    Works,
    Fails,
    /// It seems to work, and cannot be restored.
    Spoils,
}

pub struct Job {
    pub work: Work,
    pub origin: HostId,
    /// `None` while the client waits.
    pub told: Option<Submitted>,
    /// The disks that had it when it was acknowledged.
    pub holders: Vec<HostId>,
    pub acknowledged_at: Option<Micros>,
    /// When each host first declined it.
    pub declined_at: BTreeMap<HostId, Micros>,
    pub is_cancelled: bool,
    pub asked: Asked,
    /// The slowest wall clock at its submit.
    pub submitted: WallTime,
    /// Whether a job that waited for its end has started.
    pub is_taken_for_over: bool,
    /// What each task's checkpoint leaves to do.
    pub work_left: BTreeMap<Option<u32>, Micros>,
    /// How many of each task's attempts are recorded as failed.
    pub failures: BTreeMap<Option<u32>, u32>,
    /// It was left unconfirmed by a failing disk, so a crash may leave no trace of it. A repeat may then be refused.
    may_be_unrecorded: bool,
    /// The key that it was first seen under, anywhere.
    pub key: Option<JobKey>,
    /// The first final summary that any node showed.
    pub ending: Option<Arc<Summary>>,
    /// For each task, the places in [`World::runs`] of those that ran its script, oldest first.
    pub runs: BTreeMap<Option<u32>, Vec<usize>>,
}

impl Work {
    pub fn new(name: String, needs: Needs, run_time: Micros) -> Self {
        let class = Arc::new(Class { needs, ..Class::default() });
        Self {
            request: Request { name: name.clone(), class, ..Request::default() },
            name,
            user: "ada".into(),
            script_bytes: 16,
            sends: None,
            run_time,
            exit_code: 0,
            declined_on: Vec::new(),
            is_deaf: false,
            checkpoint: Checkpoint::Works,
            after: Vec::new(),
        }
    }

    pub fn owner(&self) -> User {
        User { name: self.user.clone(), uid: 1000 }
    }

    pub fn payload(&self) -> PayloadRef {
        PayloadRef {
            words: Content::Inline(self.name.clone().into_bytes().into()),
            script: Some(Content::Inline(vec![b':'; self.script_bytes].into())),
            bundle: self.sends.map(|_| Bundle::default()),
            ..PayloadRef::default()
        }
    }

    /// With a GiB for each core.
    pub fn needs(cpus: u32, gpus: u32, share_mib: Option<u64>) -> Needs {
        let gpus = (gpus > 0).then(|| GpuNeeds { count: gpus, share_mib, ..GpuNeeds::default() });
        Needs { cpus: Some(cpus), mem_mib: Some(u64::from(cpus) << 10), gpus, ..Needs::default() }
    }
}

impl Job {
    /// A submit that was lost with a forgotten ledger is sent again, and its client knows only the later key.
    pub fn latest_key(&self) -> Option<JobKey> {
        if let Some(Submitted::Accepted { key, .. }) = self.told { Some(key) } else { self.key }
    }

    pub fn is_task_cancelled(&self, task: Option<u32>) -> bool {
        self.is_cancelled || task.is_some_and(|task| self.asked.cancels.iter().any(|tasks| tasks.contains(&task)))
    }

    /// Whether its ledger may give an attempt up while that still runs, or before its launch arrives.
    pub fn may_be_left_running(&self, task: Option<u32>) -> bool {
        self.is_task_cancelled(task) || self.work.request.attached || self.work.request.on_lost == Some(OnLost::Race)
    }

    pub fn is_acknowledged(&self) -> bool {
        matches!(self.told, Some(Submitted::Accepted { .. }))
    }
}

impl World {
    pub fn job_named(&self, name: &str) -> Option<usize> {
        self.referee.job_names.get(name).copied()
    }

    /// A request carries its job's name as its working folder.
    pub fn job_of(&self, request: &Request) -> Option<usize> {
        self.job_named(str::from_utf8(request.workdir.get(1..)?).ok()?)
    }

    /// Returns `None` where no daemon listens.
    pub fn submit(&mut self, origin: HostId, mut work: Work) -> Option<usize> {
        let queue = &self.peer(origin)?.gossip().state().queue;
        work.request.workdir = format!("/{}", work.name).into_bytes().into();
        for &(after, other) in &work.after {
            let job = self.jobs[other].key;
            let number = job.and_then(|job| queue.get(job)).map_or(JobNumber(0), |it| it.info.number);
            work.request.after.push(Dependency { job, ..Dependency::on(after, number) });
        }
        if work.request.singleton {
            let is_ahead = |(_, other): &(usize, &Job)| {
                (other.origin, &other.work.user, &other.work.request.name) == (origin, &work.user, &work.request.name)
                    && other.work.request.singleton
                    && other.is_acknowledged()
            };
            let ahead: Vec<_> = self.jobs.iter().enumerate().filter(is_ahead).map(|(it, _)| (After::Any, it)).collect();
            work.after.extend(ahead);
        }
        let submitted = self.hosts.iter().map(|host| host.clock.read(self.now).wall).min()?;
        let job = self.jobs.len();
        self.referee.job_names.insert(work.name.clone(), job);
        let runs = BTreeMap::new();
        self.jobs.push(Job {
            work,
            origin,
            told: None,
            holders: Vec::new(),
            acknowledged_at: None,
            declined_at: BTreeMap::new(),
            is_cancelled: false,
            asked: Asked::default(),
            submitted,
            is_taken_for_over: false,
            work_left: BTreeMap::new(),
            failures: BTreeMap::new(),
            may_be_unrecorded: false,
            key: None,
            ending: None,
            runs,
        });
        self.send_submit(job);
        Some(job)
    }

    /// Clients whose daemon died before it answered ask again, with the same token.
    pub fn repeat_submits(&mut self, origin: HostId) {
        for job in 0..self.jobs.len() {
            if self.jobs[job].origin == origin && self.jobs[job].told.is_none() {
                self.repeat_submit(job);
            }
        }
    }

    pub fn repeat_submit(&mut self, job: usize) {
        // A daemon serves no client until it has heard from a peer, which is when an old copy of a store is found out.
        let origin = self.jobs[job].origin;
        if self.hosts[origin].fate == Fate::RolledBack && self.peer(origin).is_some_and(|it| !it.gossip().is_vouched())
        {
            return self.after(SECOND, Action::RepeatSubmit(job));
        }
        self.note(Rare::RepeatedSubmit);
        self.send_submit(job);
    }

    pub fn cancel(&mut self, (host, role): (HostId, Role), jobs: &[usize]) {
        let mut edits = Vec::new();
        for &job in jobs {
            let Some(key) = self.jobs[job].latest_key().filter(|_| self.peer(host).is_some()) else { continue };
            if self.authorized((host, role), job, JobEdit::Cancel).is_none() {
                continue;
            }
            tell!(self, host, "is asked to cancel {}", self.jobs[job].work.name);
            self.jobs[job].is_cancelled = true;
            edits.extend((role == Role::Admin).then(|| {
                (
                    key,
                    JobEdit::Amend(Amendment::CancelledBy(peerq_model::Canceller { user: "root".into(), tasks: None })),
                )
            }));
            edits.push((key, JobEdit::Cancel));
        }
        if let Some(peer) = self.peer(host).filter(|_| !edits.is_empty()) {
            sort_edits(&mut edits, &peer.gossip().state().queue);
            if role == Role::Admin {
                self.audit(host, "cancel");
            }
            self.input(host, Input::Edit(edits));
        }
    }

    pub fn hear_submitted(&mut self, token: Token, result: Submitted) {
        let job = token.0 as usize;
        let (origin, name) = (self.jobs[job].origin, self.jobs[job].work.name.clone());
        let was_acknowledged = self.jobs[job].is_acknowledged();
        match &result {
            Submitted::Accepted { key, number, .. } => {
                tell!(self, origin, "acknowledges {name}, in {:?}", key.ledger);
                self.note(Rare::Accepted);
                self.jobs[job].acknowledged_at.get_or_insert(self.now);
                self.check_key(job, *key);
                self.check_acknowledgement(job, key.ledger, *number);
            }
            Submitted::Unconfirmed(_) | Submitted::Unnumbered => {
                tell!(self, origin, "says that {name} is unconfirmed");
                if let Submitted::Unconfirmed(number) = result {
                    let is_stored = inspect::has_given_out(&self.hosts[origin].disk, number);
                    self.require(is_stored, Check::OneJob, |_| format!("the id of {name} could be given again"));
                }
                self.note(Rare::Unconfirmed);
                if self.jobs[job].told.is_none() {
                    self.jobs[job].may_be_unrecorded = self.peer(origin).is_some_and(|it| it.disk_failure().is_some());
                }
            }
            Submitted::Refused(why) => {
                tell!(self, origin, "refuses {name}: {}", why.to_string().lines().next().unwrap_or_default());
                let Job { key, told, may_be_unrecorded, .. } = &self.jobs[job];
                if key.is_some() || (told.is_some() && !may_be_unrecorded) {
                    self.fail(Check::OneJob, format!("{name} was refused, though it had been taken"));
                }
            }
        }
        if !matches!(result, Submitted::Refused(_)) && self.dice.chance(self.net.weather.lost_answers) {
            let delay = self.dice.span(1000..10 * SECOND);
            self.after(delay, Action::RepeatSubmit(job));
        }
        if !was_acknowledged {
            self.jobs[job].told = Some(result);
        }
    }

    fn send_submit(&mut self, job: usize) {
        let Job { work, origin, .. } = &self.jobs[job];
        let payload = Arc::new(work.payload());
        let submission = Submission { token: Token(job as u128), request: work.request.clone(), payload };
        self.input(*origin, Input::Submit(work.owner(), Box::new(submission)));
    }
}
