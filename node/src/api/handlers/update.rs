//! Changes to what a job asks for. The client fetches its request, changes what it likes, and sends it back.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::replace,
    sync::Arc,
    time::Duration,
};

use peerq_api::{
    JobResult, TaskRequest,
    request::{GetUpdates, UpdateJobs},
};
use peerq_model::{
    ALL_TASKS, Amendment, Array, Class, Dependencies, Error, JobInfo, JobKey, JobNumber, Request, Result, RuleKind,
    Summary, TaskChange, Terms, limits,
};
use peerq_placement::{
    JobEdit, Peer, Queue,
    policy::{self, Action, Actor, authorize},
};
use tokio::task::yield_now;

use super::{
    audit::JobActions,
    changes::{self, check_tasks, describe},
    client::Client,
    lookup::{Job, Lookup},
    submit::resolve_dependencies,
};
use crate::{api::views, core::clock};

type Tasks = Option<(u32, u32)>;

/// How long an extension waits for a node's word of an attempt that has just been granted.
const LOAD_WAIT: Duration = Duration::from_secs(1);
/// In an update, it takes a partition, QOS or account away from a job, unless a rule has this name.
const NO_RULE: &str = "none";

pub async fn requests(
    lookup: Lookup<'_>,
    GetUpdates { jobs }: GetUpdates,
    client: &mut Client<GetUpdates>,
) -> Result<()> {
    check_count(jobs.len())?;
    for (job, tasks) in jobs {
        client.send(requests_of(lookup, job, tasks).await).await?;
    }
    Ok(())
}

pub async fn update(lookup: Lookup<'_>, UpdateJobs { jobs }: UpdateJobs) -> Result<Vec<JobResult>> {
    check_count(jobs.len())?;
    let (Lookup { core, actor, .. }, mut audited, mut planned) = (lookup, JobActions::default(), Vec::new());
    let mut extended = Vec::new();
    for (job, requests) in jobs {
        planned.push(edits_for(lookup, job, requests, &mut extended, &mut audited).await.map_err(JobResult::Refused));
        yield_now().await;
    }
    changes::write(core, &planned, audited.into_records(core, actor), async || {}).await?;
    Ok(core.read(|peer| planned.iter().map(|planned| changes::result_of(peer, planned)).collect()))
}

fn check_count(jobs: usize) -> Result<()> {
    let too_many = || Error::invalid(format!("one request updates at most {} jobs", limits::UPDATED_JOBS));
    if jobs <= limits::UPDATED_JOBS { Ok(()) } else { Err(too_many().remedy("fewer jobs at a time")) }
}

/// The first is for all that were named, and the rest are for those among them that have their own terms.
async fn requests_of(lookup: Lookup<'_>, job: JobNumber, tasks: Tasks) -> Result<Vec<TaskRequest>> {
    let job = unfinished(lookup, job).await?;
    lookup.core.read(|peer| tasks.map_or(Ok(()), |tasks| check_tasks(peer, &job, tasks)))?;
    let named = job.info.places(tasks.unwrap_or(ALL_TASKS));
    let mut requests =
        vec![TaskRequest { tasks: tasks.map(|it| vec![it]), of_task: None, request: present(&job, None) }];
    let mut left = named.len();
    for (terms, places) in job.groups.iter().flat_map(|groups| &groups.terms) {
        let places =
            places.iter().map(|it| it.start.max(named.start)..it.end.min(named.end)).filter(|it| !it.is_empty());
        let indices = places.inspect(|it| left = left.saturating_sub(it.len()));
        let indices =
            Vec::from_iter(indices.filter_map(|it| job.info.task_at(it.start).zip(job.info.task_at(it.end - 1))));
        requests.extend((!indices.is_empty()).then(|| TaskRequest {
            of_task: Some(indices[0].0),
            tasks: Some(indices),
            request: present(&job, Some(terms)),
        }));
    }
    if left == 0 && tasks.is_some() {
        requests.remove(0);
    }
    for (groups, TaskRequest { request, .. }) in job.groups.iter().zip(&mut requests) {
        let name_in_files = request.name_in_files.clone();
        groups.labels.apply(only_task(tasks), request);
        request.name_in_files = name_in_files;
    }
    Ok(requests)
}

/// `extended` has the jobs that this request has given more time so far.
async fn edits_for(
    lookup: Lookup<'_>,
    job: JobNumber,
    mut requests: Vec<TaskRequest>,
    extended: &mut Vec<JobKey>,
    audited: &mut JobActions,
) -> Result<(Arc<Summary>, Vec<JobEdit>)> {
    let (Lookup { core, actor, .. }, mut job) = (lookup, unfinished(lookup, job).await?);
    let extends = requests.iter().any(|it| job.is_extended_by(it.request.class.time_limit));
    if extends {
        let is_known = || {
            job = core.job(job.key).unwrap_or_else(|| job.clone());
            core.read(|peer| policy::is_accounted_for(peer.gossip().state(), &job))
        };
        core.wait_until(LOAD_WAIT, is_known).await;
    }
    let ranges = requests.iter().map(|it| it.tasks.as_ref().map_or(1, Vec::len)).sum::<usize>();
    if requests.len() > limits::TASK_TERMS + 1 || ranges > limits::TASK_CHANGES {
        return Err(Error::invalid("the update names too many ranges of tasks"));
    }
    let mut amendments = Vec::new();
    if let Some(TaskRequest { tasks, request, .. }) = requests.first_mut() {
        let own = match tasks.as_deref() {
            Some(&[tasks]) => only_task(Some(tasks)).map(|task| take_labels(&job, task, request)).transpose()?,
            _ => None,
        };
        amendments = of_whole_job(lookup, &job, request).await?;
        if tasks.is_some() && !amendments.is_empty() {
            let cause = "all of an array's tasks have the same files, begin time, limit on running tasks and \
                dependencies, and a name or a comment is for all of them or for one";
            return Err(Error::invalid(cause).remedy(format!("the id {} alone", job.info.number)));
        }
        amendments.extend(own.into_iter().flatten());
    }
    let changes_by = |actor: &Actor| {
        let changes = core.read(|peer| of_tasks(peer, actor, &job, &requests))?;
        core.read(|peer| check_extensions(peer, &job, &changes, extended)).map(|()| changes)
    };
    let of_tasks = changes_by(actor)?;
    // A guest is never an admin.
    let ordinary = Actor { is_guest: true, ..actor.clone() };
    let is_alike = |theirs: Vec<Amendment>| theirs.iter().map(unchecked).eq(of_tasks.iter().map(unchecked));
    let is_admin = core.read(|peer| actor.is_admin(&peer.gossip().state().settings));
    let is_audited = job.info.user != actor.user || (is_admin && !changes_by(&ordinary).is_ok_and(is_alike));
    extended.extend(extends.then_some(job.key));
    // A job must not start on the strength of a dependency that has gone, with terms that are about to change.
    let edits: Vec<JobEdit> = of_tasks.into_iter().chain(amendments).map(JobEdit::Amend).collect();
    if is_audited {
        edits.iter().filter_map(describe).for_each(|(verb, value)| audited.add(verb, &job.info, value));
    }
    Ok((job, edits))
}

/// An owner's time limit as an admin would write it.
fn unchecked(amendment: &Amendment) -> Option<((u32, u32), TaskChange)> {
    match amendment.task_change()? {
        (tasks, TaskChange::CheckedTimeLimit { limit, .. }) => Some((tasks, TaskChange::TimeLimit(limit))),
        other => Some(other),
    }
}

fn only_task(tasks: Tasks) -> Option<u32> {
    tasks.filter(|(first, last)| first == last).map(|(task, _)| task)
}

/// The changes to one task's own name and comment. It leaves the array's in `new`.
fn take_labels(job: &Summary, task: u32, new: &mut Request) -> Result<Vec<Amendment>> {
    new.check()?;
    let (array, old) = (&job.info.request, views::as_task(job, Some(task)));
    let (name, comment) =
        (replace(&mut new.name, array.name.clone()), replace(&mut new.comment, array.comment.clone()));
    let held = job.groups.as_ref().map_or(0, |groups| groups.labels.bytes());
    let is_full = held + name.len() + comment.as_ref().map_or(0, String::len) > limits::TASK_LABEL_BYTES;
    let name = (name != old.info.request.name).then_some(TaskChange::Name(name));
    let comment = (comment != old.info.request.comment).then_some(TaskChange::Comment(comment));
    if is_full && (name.is_some() || comment.is_some()) {
        let cause =
            format!("the names and comments of an array's tasks have at most {} KiB", limits::TASK_LABEL_BYTES >> 10);
        return Err(Error::invalid(cause).remedy("shorter ones"));
    }
    Ok(name.into_iter().chain(comment).map(|change| Amendment::OfTasks((task, task), change)).collect())
}

async fn unfinished(lookup: Lookup<'_>, number: JobNumber) -> Result<Arc<Summary>> {
    match lookup.job_for(Action::Change, number).await? {
        Job::Queued(job) if !job.state().is_final() => Ok(job),
        job => Err(Error::invalid(format!("job {number} has already ended, as {}", job.state()))
            .remedy(format!("`peerq rerun {number}`, which takes the same options"))),
    }
}

/// The request as the client is given it. It sets `held` only to ask for a hold.
fn present(job: &Summary, terms: Option<&Terms>) -> Request {
    let mut request = Request { held: false, ..job.info.request.clone() };
    terms.into_iter().for_each(|terms| request.set_terms(terms.clone()));
    request.as_asked()
}

async fn of_whole_job(lookup: Lookup<'_>, job: &Summary, new: &mut Request) -> Result<Vec<Amendment>> {
    let old = &job.info.request;
    let max_running = |request: &Request| request.array.as_ref().and_then(|array| array.max_running);
    let conditions = |it: &Request| {
        (
            Vec::from_iter(it.after.iter().map(|it| (it.after, it.number, it.task, it.delay_s))),
            it.needs_one_dependency,
            it.singleton,
        )
    };
    let has_new_dependencies =
        conditions(new) != conditions(old) || (new.singleton && new.name != old.name && job.waiting > 0);
    if (has_new_dependencies || new.begin != old.begin) && job.waiting == 0 {
        return Err(has_started(job, "what it waits for"));
    }
    if new.paths() != old.paths() {
        check_paths_may_change(lookup.actor, job)?;
    }
    if has_new_dependencies {
        new.after.retain(|dependency| !dependency.is_namesake);
        resolve_dependencies(lookup, new).await?;
        lookup.core.read(|peer| complete_dependencies(job, new, &peer.gossip().state().queue))?;
    }
    let Request { after, needs_one_dependency, singleton, unmet, .. } = new.clone();
    let dependencies = Dependencies { after, needs_one_dependency, singleton, unmet };
    let changes = [
        (new.name != old.name).then(|| Amendment::Name(new.name.clone())),
        (new.comment != old.comment).then(|| Amendment::Comment(new.comment.clone())),
        (max_running(new) != max_running(old)).then(|| Amendment::MaxRunning(max_running(new))),
        (new.begin != old.begin).then_some(Amendment::Begin(new.begin)),
        (new.paths() != old.paths()).then(|| Amendment::Paths(new.paths().into())),
        has_new_dependencies.then(|| Amendment::Dependencies(dependencies.into())),
    ];
    Ok(changes.into_iter().flatten().collect())
}

/// The job writes as its owner, so not even an admin chooses where.
fn check_paths_may_change(actor: &Actor, job: &Summary) -> Result<()> {
    let JobInfo { number, user, request, .. } = &*job.info;
    if *user != actor.user {
        Err(Error::denied(format!("only its owner may change where job {number} reads and writes"))
            .remedy(format!("ask {}", user.name)))
    } else if job.attempt > 0 {
        Err(has_started(job, "its folder and its files"))
    } else if request.has_bundle || request.attached {
        Err(Error::invalid(format!(
            "job {number} is attached or has --send, so its folder and its files cannot change"
        )))
    } else {
        Ok(())
    }
}

/// Adds a singleton's earlier namesakes, and refuses a circle.
fn complete_dependencies(job: &Summary, new: &mut Request, queue: &Queue) -> Result<()> {
    if new.singleton {
        let renamed = JobInfo { request: new.clone(), ..JobInfo::clone(&job.info) };
        let earlier = policy::namesakes(&renamed, queue).filter(|(submitted, _)| *submitted <= job.info.submitted);
        new.after.extend(earlier.map(|(_, dependency)| dependency));
        new.check()?;
    }
    policy::check_dependencies(new, queue)?;
    let awaited =
        |request: &Request| Vec::from_iter(request.after.iter().filter(|it| !it.is_settled).filter_map(|it| it.job));
    let (mut next, mut seen) = (awaited(new), BTreeSet::new());
    while let Some(key) = next.pop() {
        if key == job.key {
            let cause = format!("job {} would wait for itself, directly or through other jobs", job.info.number);
            return Err(Error::invalid(cause));
        }
        let other = queue.get(key).filter(|other| other.gated > 0 && seen.insert(key));
        next.extend(other.into_iter().flat_map(|other| awaited(&other.info.request)));
    }
    Ok(())
}

fn of_tasks(peer: &Peer, actor: &Actor, job: &Summary, requests: &[TaskRequest]) -> Result<Vec<Amendment>> {
    let shared = peer.gossip().state();
    let old_of = |it: &TaskRequest| present(job, it.of_task.and_then(|task| job.own_terms(Some(task))));
    let olds = Vec::from_iter(requests.iter().map(old_of));
    let pairs = || requests.iter().zip(&olds);
    let is_resized = pairs().any(|(new, old)| size_of(&new.request) != size_of(old));
    let has_new_time = pairs().any(|(new, old)| new.request.class.time_limit != old.class.time_limit);
    let has_new_priority = pairs().any(|(new, old)| new.request.class.priority != old.class.priority);
    let mut amendments = Vec::new();
    for (TaskRequest { tasks, of_task, request: new }, old) in pairs() {
        new.check()?;
        check_rest_is_same(new, old)?;
        // Or an admin's priority or time limit for one task could be spread to others.
        let is_its_own = |&tasks: &(u32, u32)| {
            let own =
                job.groups.iter().flat_map(|it| &it.terms).filter(|(terms, _)| Some(terms) == job.own_terms(*of_task));
            let named = job.info.places(tasks);
            own.flat_map(|(_, places)| places).any(|places| places.start <= named.start && named.end <= places.end)
        };
        if of_task.is_some() && !tasks.as_ref().is_some_and(|tasks| tasks.iter().all(is_its_own)) {
            return Err(Error::failed(format!("job {} has just been updated", job.info.number))
                .remedy("the same command again"));
        }
        let Class { priority, time_limit, .. } = *new.class;
        let ranges: Vec<Tasks> = tasks.as_ref().map_or(vec![None], |tasks| tasks.iter().copied().map(Some).collect());
        let (mut changes, mut ranked) = (Vec::new(), Class::clone(&old.class));
        changes.extend(new.held.then(|| TaskChange::Hold(Some(actor.hold_on(&job.info)))));
        if has_new_priority {
            for tasks in &ranges {
                authorize(actor, Action::SetPriority(job.key, tasks.unwrap_or(ALL_TASKS)), &job.info, shared)?;
            }
            let first = ranges.first().copied().flatten().unwrap_or(ALL_TASKS);
            let change = actor.priority_change(job, first, priority, &shared.settings);
            match change {
                TaskChange::Priority { is_raised, .. } => (ranked.priority, ranked.is_raised) = (priority, is_raised),
                _ => ranked.fix_priority(priority),
            }
            changes.push(change);
        }
        if has_new_time {
            // New terms are checked against their own partition, but tasks that run stay in the old one.
            if time_limit != old.class.time_limit && (!is_resized || job.running > 0) {
                authorize(actor, Action::SetTimeLimit(time_limit), &job.info, shared)?;
            }
            changes.push(actor.time_limit_change(job, time_limit, &shared.settings));
        }
        if is_resized {
            let terms = admitted(peer, job, (new, old), tasks.is_none(), &ranked)?.into();
            let keeps_time_limit = !has_new_time && new.partitions() == old.partitions();
            changes.push(TaskChange::Terms { terms, keeps_time_limit });
        }
        for tasks in ranges {
            tasks.map_or(Ok(()), |tasks| check_tasks(peer, job, tasks))?;
            if new.held {
                authorize(actor, Action::ChangeHold(job.key, tasks.unwrap_or(ALL_TASKS)), &job.info, shared)?;
            }
            let has_waiting =
                tasks.map_or(job.waiting > 0, |it| shared.queue.has_pending_task(job.key, job.info.places(it)));
            if (new.held || is_resized || has_new_priority) && amendments.is_empty() && !has_waiting {
                return Err(has_started(job, "its size, its place and its priority"));
            }
            amendments.extend(changes.iter().map(|change| Amendment::of_tasks(tasks, change.clone())));
        }
    }
    let known = job.groups.as_ref().map_or(0, |groups| groups.terms.len());
    if known >= limits::TASK_TERMS && requests.first().is_some_and(|first| first.tasks.is_some()) {
        let cause = format!("the tasks of one array can have at most {} different requests", limits::TASK_TERMS);
        return Err(Error::invalid(cause).remedy("an update of the whole array"));
    }
    Ok(amendments)
}

/// The tasks of each limit are checked together, since a booked job may have room beside any one of them.
fn check_extensions(peer: &Peer, job: &Summary, amendments: &[Amendment], extended: &[JobKey]) -> Result<()> {
    let mut by_limit = BTreeMap::<_, Vec<(u32, u32)>>::new();
    for amendment in amendments {
        if let Amendment::OfTasks(tasks, TaskChange::CheckedTimeLimit { limit, .. }) = *amendment {
            by_limit.entry(limit).or_default().push(tasks);
        }
    }
    by_limit.into_iter().try_for_each(|(limit, tasks)| {
        policy::check_extension(peer.gossip(), job, &tasks, limit, extended, clock::wall())
    })
}

/// What only new terms can change.
fn size_of(request: &Request) -> Terms {
    let mut request = request.clone();
    request.set_partitions(Vec::from_iter(request.partitions().into_iter().map(String::from)));
    request.terms().edited(|class| {
        (class.priority, class.is_raised, class.has_fixed_priority, class.time_limit) = Default::default()
    })
}

fn admitted(
    peer: &Peer,
    job: &Summary,
    (new, old): (&Request, &Request),
    is_whole: bool,
    ranked: &Class,
) -> Result<Terms> {
    if job.waiting == 0 {
        return Err(has_started(job, "its size and its place"));
    }
    let (mut request, settings, number) = (new.clone(), &peer.gossip().state().settings, job.info.number);
    let class = Arc::make_mut(&mut request.class);
    class.payer.user = job.info.user.name.clone();
    class.copy_priority(ranked);
    let named = [
        (RuleKind::Partition, &mut class.partition),
        (RuleKind::Qos, &mut class.qos),
        (RuleKind::Account, &mut class.payer.account),
    ];
    for (kind, name) in named {
        name.take_if(|name| name == NO_RULE && settings.rule(kind, Some(NO_RULE)).is_none());
    }
    if (class.nodes, &class.payer.account) != (old.class.nodes, &old.class.payer.account)
        && (!is_whole || job.running > 0)
    {
        return Err(Error::invalid(format!("all tasks of job {number} have one account and one number of nodes"))
            .remedy("an update of the whole array, while none of its tasks runs"));
    } else if class.is_gang() && job.info.on_lost == peerq_model::OnLost::Race {
        return Err(Error::invalid(format!("job {number} says --on-lost race, which a job on several nodes cannot")));
    }
    // What made it preemptible does not follow it into another partition or QOS.
    let rules = [(RuleKind::Partition, &old.class.partition), (RuleKind::Qos, &old.class.qos)];
    if rules.into_iter().any(|(kind, name)| settings.rule(kind, name.as_deref()).is_some_and(|rule| rule.preemptible)) {
        class.preemptible = false;
    }
    let terms = policy::admit_terms(&request, peer.gossip())?;
    policy::check_backlog((&terms, job.waiting), Some(job), std::iter::empty(), peer.gossip().state()).map(|()| terms)
}

/// A new option cannot change until it is listed.
fn check_rest_is_same(new: &Request, old: &Request) -> Result<()> {
    let Request { name, comment, begin, held, class, alternatives, layout, .. } = new.clone();
    let Request { after, needs_one_dependency, singleton, unmet, .. } = new.clone();
    let max_running = new.array.as_ref().and_then(|array| array.max_running);
    let array = old.array.clone().map(|array| Array { max_running, ..array });
    let mut changed = Request { name, comment, begin, held, class, alternatives, layout, array, ..old.clone() };
    changed.set_paths(new.paths());
    let class = &new.class;
    let mut unknown =
        [&class.unknown, &class.needs.unknown].into_iter().chain(class.needs.gpus.as_ref().map(|it| &it.unknown));
    if *new == (Request { after, needs_one_dependency, singleton, unmet, ..changed })
        && unknown.all(|it| it.bytes().is_empty())
    {
        return Ok(());
    }
    Err(Error::invalid("that option cannot change after the submit").remedy("cancel the job, and submit it again"))
}

fn has_started(job: &Summary, what: &str) -> Error {
    Error::invalid(format!("job {} has started, so {what} can no longer change", job.info.number))
}
