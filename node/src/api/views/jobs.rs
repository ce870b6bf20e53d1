//! The view of a job, or of the tasks of an array.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use peerq_api::{ArrayView, Cancel, DependencyState, DependencyView, JobView, PendingReason, TasksView, UsageView};
use peerq_gossip::NodeId;
use peerq_model::{Array, Cause, Class, Dependency, Held, JobInfo, JobState, Outcome, Summary, Tenancy, Topic};
use peerq_placement::{
    Peer,
    policy::{Gate, Obstacle, WaitAnalysis, gate, gate_of, own_obstacle},
};

use super::reasons::{self, Audience, tenants};
use crate::{cluster::calls::FoundAttempt, core::clock};

/// Finding out why a job waits visits every node, and most waiting jobs ask for the same thing.
pub type ReasonCache = BTreeMap<Arc<Class>, (PendingReason, String)>;

/// Makes the views of many jobs from one plan of the cluster.
pub struct JobViewer<'a> {
    peer: &'a Peer,
    audience: Audience,
    cache: ReasonCache,
    analysis: Option<WaitAnalysis<'a>>,
    is_brief: bool,
}

pub fn job(peer: &Peer, job: &Summary) -> JobView {
    JobViewer::new(peer, Audience::User).view(job)
}

/// One page of a list. The cache is kept from one page to the next.
pub fn jobs<'a>(
    peer: &Peer,
    jobs: impl IntoIterator<Item = &'a Summary>,
    cache: &mut ReasonCache,
    is_brief: bool,
) -> Vec<JobView> {
    let mut viewer = JobViewer { cache: std::mem::take(cache), is_brief, ..JobViewer::new(peer, Audience::User) };
    let views = jobs.into_iter().map(|job| viewer.view(job)).collect();
    *cache = viewer.cache;
    views
}

impl<'a> JobViewer<'a> {
    pub fn new(peer: &'a Peer, audience: Audience) -> Self {
        Self { peer, audience, cache: ReasonCache::new(), analysis: None, is_brief: false }
    }

    pub fn view(&mut self, job: &Summary) -> JobView {
        let (info, request, needs, state) = (&job.info, &job.info.request, job.info.needs(), job_state(self.peer, job));
        let (gossip, class) = (self.peer.gossip(), job.class());
        let (queue, name) = (&gossip.state().queue, |&node: &NodeId| gossip.members().name(node));
        let outcome = job.outcome.as_ref().filter(|_| state.is_final());
        let nodes = match (&request.array, state) {
            (Some(_), _) => &job.nodes[..],
            (None, JobState::Pending) => &[],
            (None, _) if class.is_gang() => &job.nodes[..],
            (None, _) => &job.nodes[job.nodes.len().saturating_sub(1)..],
        };
        let is_brief = self.is_brief;
        let unless_brief = |text: &dyn Fn() -> String| if is_brief { String::new() } else { text() };
        let array_output = || request.output.as_ref().map_or("slurm-%A_%a.out".into(), text);
        let [output, error] = match &request.array {
            _ if is_brief => [None, None],
            Some(_) => [Some(array_output()), request.error.as_ref().map(text)],
            None => {
                let runner = nodes.first().map_or("%N".into(), name);
                [info.output_path(None, &runner), info.error_path(None, &runner)].map(|path| path.map(text))
            }
        };
        let is_requested = !state.is_final() && queue.is_cancel_requested(job.key);
        let (awaits, obstacle) =
            (job.waiting > 0 || state == JobState::Pending).then(|| self.why_it_waits(job)).unzip();
        let tenant = tenants(gossip, job).find(|tenant| tenant.count == 1);
        let given = tenant.map(|tenant| (tenant.cpus, tenant.mem_mib)).or(job.given.filter(|_| state.is_final()));
        // One task says nothing of others that ask for something else.
        let given =
            given.filter(|_| request.array.is_none() || job.groups.as_ref().is_none_or(|it| it.terms.is_empty()));
        JobView {
            id: info.number.0,
            task: None,
            name: request.name.clone(),
            user: info.user.name.clone(),
            state,
            exit_code: outcome.and_then(|outcome| outcome.exit_code),
            nodes: nodes.iter().map(name).collect(),
            reason: match outcome {
                _ if is_brief => None,
                Some(outcome) => reasons::ended(job, outcome, self.audience),
                None if state == JobState::Suspended => reasons::suspended(gossip, job),
                None => reasons::trouble(self.peer, job).or_else(|| obstacle.filter(|_| state == JobState::Pending)),
            },
            attempt: job.attempt,
            priority: class.priority,
            node_count: class.nodes,
            partition: class.partition.clone(),
            qos: class.qos.clone(),
            account: class.payer.account.clone(),
            preemptible: class.preemptible,
            held: job.held.is_some(),
            cpus: needs.cpus,
            mem_mib: needs.mem_mib,
            mem_rate: needs.mem_rate.filter(|_| needs.mem_mib.is_none()),
            layout: request.layout,
            exclusive: needs.exclusive,
            on: needs.on.clone(),
            not_on: needs.not_on.clone(),
            gpus: needs.gpus.as_ref().map_or(0, |gpus| gpus.count),
            gpu_type: needs.gpus.as_ref().map(|gpus| gpus.kinds.join("|")).filter(|kinds| !kinds.is_empty()),
            gpu_mem_mib: needs.gpus.as_ref().map(|gpus| gpus.min_mem_mib).filter(|mib| *mib > 0),
            gpu_share_mib: needs.gpus.as_ref().and_then(|gpus| gpus.share_mib),
            tmp_mib: Some(needs.tmp_mib).filter(|mib| *mib > 0),
            time_limit_s: class.time_limit.map(|limit| limit.as_secs()),
            submitted_ms: info.submitted.0,
            started_ms: job.started.filter(|_| !nodes.is_empty()).map(|time| time.0),
            ended_ms: job.ended.map(|time| time.0),
            origin: unless_brief(&|| name(&info.origin)),
            workdir: unless_brief(&|| text(&request.workdir)),
            submit_dir: unless_brief(&|| text(request.submit_dir())),
            output,
            error,
            input: request.input.as_ref().map(text),
            comment: request.comment.clone(),
            dialect: request.dialect,
            on_lost: unless_brief(&|| info.on_lost.to_string()),
            lease_s: info.lease.as_secs(),
            may_rerun: info.may_rerun(),
            has_terminal: request.terminal.is_some(),
            keep_s: request.keep.map(|keep| keep.as_secs()),
            pinned: job.live.iter().any(|attempt| attempt.pinned),
            cancel: job.cancelled.then_some(Cancel::Confirmed).or(is_requested.then_some(Cancel::Requested)),
            array: array_view(job),
            usage: outcome.filter(|_| request.array.is_none()).and_then(usage_view),
            uid: info.user.uid,
            signal: outcome.and_then(fatal_signal),
            awaits,
            begins_ms: request.begin.map(|time| time.0),
            after: request.after.iter().map(|dependency| (dependency.after, dependency.number.0)).collect(),
            is_stopped: state == JobState::Suspended && queue.is_suspend_requested(job.key),
            given_cpus: given.map(|(cpus, _)| cpus),
            given_mem_mib: given.map(|(_, mem_mib)| mem_mib),
            cancelled_by: job.cancelled_by(None),
            retries: request.retries,
            rerun_of: request.rerun_of.map(|number| number.0),
            dependencies: dependencies(self.peer, job),
            needs_one_dependency: request.needs_one_dependency,
            partitions: match job.waiting > 0 && !request.alternatives.is_empty() {
                true => Some(request.partitions())
                    .filter(|all| all.len() > 1)
                    .into_iter()
                    .flatten()
                    .map(Into::into)
                    .collect(),
                false => Vec::new(),
            },
            attached: request.attached,
            features: needs.features.clone(),
            name_in_files: request.name_in_files.clone(),
            given_in_all: (class.is_gang() && request.array.is_none()).then(|| given_in_all(self.peer, job)).flatten(),
        }
    }

    fn why_it_waits(&mut self, job: &Summary) -> (PendingReason, String) {
        let (gossip, now) = (self.peer.gossip(), clock::wall());
        let mut find = || {
            // A job's own obstacles need no plan, and a list would otherwise make one for each page.
            let (obstacle, job) =
                own_obstacle(job, &gossip.state().queue, now).map(|it| (it, job)).unwrap_or_else(|| {
                    self.analysis.get_or_insert_with(|| WaitAnalysis::new(gossip, now, None)).obstacle(job)
                });
            (pending_reason(&obstacle), reasons::pending(gossip, job, &obstacle, now, self.audience))
        };
        if job.last_decline.is_some() || job.claimable == 0 || job.held.is_some() || job.groups.is_some() {
            return find();
        }
        self.cache.entry(job.class().clone()).or_insert_with(find).clone()
    }
}

/// Only the runners know of a suspension, so it shows in their loads and not in the ledger.
pub fn job_state(peer: &Peer, job: &Summary) -> JobState {
    let gossip = peer.gossip();
    let is_preemptible = job.running_classes().any(|(class, _)| class.preemptible);
    let may_be_suspended = is_preemptible
        || [Topic::Suspend, Topic::AdminSuspend]
            .into_iter()
            .any(|it| gossip.state().queue.amendment(job.key, it).is_some());
    let mut tenants = tenants(gossip, job).filter(|_| may_be_suspended).peekable();
    let is_suspended = tenants.peek().is_some() && tenants.all(|it| matches!(it.tenancy, Tenancy::Suspended(_)));
    if is_suspended { JobState::Suspended } else { job.state() }
}

/// `found` is the task's last attempt, and `given` the cores and memory that its record says it had.
pub fn task(
    peer: &Peer,
    job: &Summary,
    task: u32,
    state: JobState,
    found: Option<(NodeId, FoundAttempt)>,
    given: Option<(u32, u64)>,
) -> JobView {
    let (mut viewer, job) = (JobViewer::new(peer, Audience::User), &*as_task(job, Some(task)));
    let whole = viewer.view(job);
    let found = found.filter(|(_, found)| state != JobState::Pending && (state.is_final() || found.ending.is_none()));
    let (runner, found) = found.map(|(node, found)| (peer.gossip().members().name(node), found)).unzip();
    let ending = found.as_ref().and_then(|found| found.ending.as_ref()).filter(|(_, outcome)| outcome.state() == state);
    let (ended, outcome) = ending.map(|(ended, outcome)| (ended.0, outcome)).unzip();
    let is_unrun = found.is_none() && state.is_final() && (job.attempt == 0 || state == JobState::Cancelled);
    let runner_name = runner.as_deref().unwrap_or("%N");
    let tenant = tenants(peer.gossip(), job).find(|tenant| tenant.count == 1 && tenant.task == Some(task));
    let given = given.or(tenant.map(|tenant| (tenant.cpus, tenant.mem_mib)));
    JobView {
        task: Some(task),
        state: if (state, whole.state) == (JobState::Running, JobState::Suspended) { whole.state } else { state },
        exit_code: outcome.and_then(|outcome| outcome.exit_code),
        signal: outcome.and_then(fatal_signal),
        reason: match outcome {
            Some(outcome) => reasons::task_ended(job, Some(task), outcome, Audience::User),
            None if is_unrun && job.attempt == 0 => {
                job.outcome.as_ref().and_then(|outcome| reasons::task_ended(job, Some(task), outcome, Audience::User))
            }
            None if is_unrun && state == JobState::Cancelled => Some("it was cancelled before it started".into()),
            None => (state == JobState::Pending).then(|| viewer.why_it_waits(job).1),
        },
        attempt: found.as_ref().map_or(0, |found| found.attempt),
        started_ms: found.as_ref().map(|found| found.started.0),
        ended_ms: ended.or(whole.ended_ms.filter(|_| is_unrun && job.attempt == 0)),
        output: job.info.output_path(Some(task), runner_name).map(text),
        error: job.info.error_path(Some(task), runner_name).map(text),
        nodes: runner.into_iter().collect(),
        array: None,
        usage: outcome.and_then(usage_view),
        given_cpus: given.map(|(cpus, _)| cpus),
        given_mem_mib: given.map(|(_, mem_mib)| mem_mib),
        cancelled_by: job.cancelled_by(Some(task)).filter(|_| state == JobState::Cancelled),
        ..whole
    }
}

fn given_in_all(peer: &Peer, job: &Summary) -> Option<[u64; 3]> {
    let each = Vec::from_iter(tenants(peer.gossip(), job).map(|it| [it.cpus.into(), it.mem_mib, it.gpus.len() as u64]));
    let sum = |part: usize| each.iter().map(|given| given[part]).fold(0, u64::saturating_add);
    (job.running > 0 && each.len() == job.class().nodes as usize && each[0][0] > 0).then(|| [0, 1, 2].map(sum))
}

/// With the job that a singleton has come to wait for since its submit.
fn dependencies(peer: &Peer, job: &Summary) -> Vec<DependencyView> {
    let request = &job.info.request;
    let gate =
        (request.singleton && job.gated > 0).then(|| gate(&job.info, &peer.gossip().state().queue, clock::wall()));
    let later = gate.and_then(|gate| if let Gate::Awaits(it) = gate { Some(it) } else { None });
    let all = request.after.iter().copied().chain(later.filter(|it| !request.after.contains(it)));
    all.map(|it| dependency(peer, job, it)).collect()
}

fn dependency(peer: &Peer, job: &Summary, dependency: Dependency) -> DependencyView {
    let Dependency { after, number, task, delay_s, is_namesake, .. } = dependency;
    let gate =
        (job.gated > 0).then(|| gate_of(&job.info.request, dependency, &peer.gossip().state().queue, clock::wall()));
    let state = match gate {
        None | Some(Gate::Open) => DependencyState::Met,
        Some(Gate::Never(_)) => DependencyState::Failed,
        Some(_) => DependencyState::Awaited,
    };
    DependencyView { after, job: number.0, task, delay_s, is_namesake, state }
}

/// The job as one of its tasks sees it, which may have its own terms, hold, name or comment.
pub fn as_task(job: &Summary, task: Option<u32>) -> Cow<'_, Summary> {
    if task.is_none() || job.groups.is_none() {
        return Cow::Borrowed(job);
    }
    let (mut info, class) = (JobInfo::clone(&job.info), job.class_of(task));
    job.own_terms(task).into_iter().for_each(|terms| info.request.set_terms(terms.clone()));
    info.request.class = class.clone();
    job.groups.iter().for_each(|groups| groups.labels.apply(task, &mut info.request));
    Cow::Owned(Summary { info: info.into(), held: job.hold_of(task), groups: None, ..job.clone() })
}

fn text(bytes: impl AsRef<[u8]>) -> String {
    String::from_utf8_lossy(bytes.as_ref()).into_owned()
}

fn pending_reason(obstacle: &Obstacle) -> PendingReason {
    match obstacle {
        Obstacle::Held(Held::ByOwner | Held::Declined) => PendingReason::Owner,
        Obstacle::Held(Held::ByAdmin) => PendingReason::Admin,
        Obstacle::Gate(Gate::Begins(_)) => PendingReason::Time,
        Obstacle::Gate(Gate::Open) | Obstacle::None => PendingReason::Nothing,
        Obstacle::Gate(Gate::Never(_)) => PendingReason::FailedDependency,
        Obstacle::Gate(_) => PendingReason::Dependency,
        Obstacle::OwnTasks => PendingReason::OwnTasks,
        Obstacle::Cap(_) => PendingReason::Cap,
        Obstacle::NoAbleNode
        | Obstacle::Removed(..)
        | Obstacle::Declined
        | Obstacle::Unavailable(_)
        | Obstacle::Window(..) => PendingReason::Nodes,
        Obstacle::Short(..) | Obstacle::MixedGpus => PendingReason::Room,
        Obstacle::Booked(..) => PendingReason::Turn,
    }
}

pub fn fatal_signal(outcome: &Outcome) -> Option<i32> {
    match outcome.cause {
        Cause::Signal(number) => Some(number),
        Cause::Exited => None,
        _ => outcome.exit_code.filter(|code| *code > 128).map(|code| code - 128),
    }
}

fn usage_view(outcome: &Outcome) -> Option<UsageView> {
    outcome.usage.clone().map(|used| UsageView {
        cpu_time_ms: used.cpu_time.map(|time| time.as_millis() as u64),
        peak_mem_mib: used.peak_mem_mib,
        read_bytes: used.read_bytes,
        written_bytes: used.written_bytes,
        gpus: used.gpus,
    })
}

fn array_view(job: &Summary) -> Option<ArrayView> {
    let indices = job.info.request.array.clone()?;
    let unfinished = [(JobState::Pending, job.waiting), (JobState::Running, job.running)];
    let states = job.finished.clone().into_iter().chain(unfinished.into_iter().filter(|it| it.1 > 0)).collect();
    let unsuccessful =
        job.unsuccessful.iter().filter_map(|&(first, last)| indices.index_at(first).zip(indices.index_at(last)));
    Some(ArrayView {
        count: job.info.task_count(),
        states,
        unsuccessful: unsuccessful.collect(),
        indices,
        cancellers: job.cancellers.clone(),
    })
}

/// The state of each task of an array, from the `states` that are known, by place.
pub fn tasks(peer: &Peer, job: &Summary, states: Vec<(Range<u32>, JobState)>) -> Vec<TasksView> {
    let Some(array) = &job.info.request.array else { return Vec::new() };
    let (gossip, whole) = (peer.gossip(), job_state(peer, job));
    let mut running = BTreeMap::new();
    for &node in &job.nodes {
        let tenants = gossip.state().load(node).into_iter().flat_map(|load| &load.tenants);
        for tenant in tenants.filter(|tenant| tenant.job == Some(job.key)) {
            let given =
                (tenant.count == 1 && tenant.tenancy == Tenancy::Running).then_some((tenant.cpus, tenant.mem_mib));
            running
                .entry(tenant.task)
                .or_insert((Vec::new(), tenant.since.0, tenant.attempt, given))
                .0
                .push(gossip.members().name(node));
        }
    }
    for live in &job.live {
        let known = || (vec![gossip.members().name(live.runner)], live.since.0, live.number, None);
        running.entry(job.info.task_at(live.place)).or_insert_with(known);
    }

    let apart = job.groups.iter().flat_map(|groups| {
        groups.terms.iter().flat_map(|(_, places)| places).chain(groups.holds.iter().map(|(places, _)| places))
    });
    let labelled = BTreeSet::from_iter(job.groups.iter().flat_map(|groups| groups.labels.tasks()));
    let apart = apart.cloned().chain(labelled.iter().map(|&task| array.places(task, task)));
    let edges: BTreeSet<u32> = apart.flat_map(|places| [places.start, places.end]).collect();
    let differs = |task: Option<u32>| {
        let has_own_terms = || (job.class_of(task), job.hold_of(task)) != (job.class(), job.held);
        job.groups.is_some() && (has_own_terms() || task.is_some_and(|task| labelled.contains(&task)))
    };
    let view = |places: Range<u32>, state| TasksView {
        differs: differs(array.index_at(places.start)),
        indices: Array::joining(array.spans_at(places), None),
        state,
        nodes: Vec::new(),
        started_ms: None,
        attempt: None,
        given: None,
    };
    let (count, mut views, mut next) = (job.info.task_count(), Vec::new(), 0);
    let default_state = if whole.is_final() { whole } else { JobState::Pending };
    for (places, state) in states.into_iter().chain([(count..count, default_state)]) {
        views.extend(cut(next..places.start, &edges).map(|places| view(places, default_state)));
        next = places.end;
        match state {
            _ if places.is_empty() => {}
            JobState::Running if !whole.is_final() => views.extend(places.map(|place| {
                let bare = view(place..place + 1, if whole == JobState::Suspended { whole } else { state });
                let Some((nodes, since, attempt, given)) = running.remove(&array.index_at(place)) else { return bare };
                TasksView { nodes, started_ms: Some(since), attempt: Some(attempt), given, ..bare }
            })),
            _ if state.is_final() => views.extend(cut(places, &edges).map(|places| view(places, state))),
            _ => views.extend(cut(places, &edges).map(|places| view(places, default_state))),
        }
    }
    views
}

/// No piece is empty.
fn cut(places: Range<u32>, edges: &BTreeSet<u32>) -> impl Iterator<Item = Range<u32>> {
    let ends = edges.range(places.start..places.end.max(places.start)).copied().chain([places.end]);
    ends.scan(places.start, |start, end| Some(std::mem::replace(start, end)..end)).filter(|piece| !piece.is_empty())
}
