//! A job's view, with the reason for its state in plain words.

use std::{collections::BTreeMap, sync::Arc};

use peerq_api::{ArrayView, Awaited, Cancel, JobView, UsageView, units::duration_text};
use peerq_gossip::{Gossip, NodeId};
use peerq_placement::{
    Peer, Shared,
    health::{self, LedgerHealth},
    model::{Cause, Class, Closed, Held, JobState, OnLost, Outcome, Summary, Tenancy, Tenant, Topic, limits},
    policy::{Gate, Inquiry, Obstacle, counted, listed, own_obstacle, size_text},
};

use super::why;
use crate::{calls::Found, clock};

/// Finding an obstacle visits every node, and most waiting jobs need the same.
pub type Obstacles = BTreeMap<Arc<Class>, (Awaited, String)>;

pub struct JobViewer<'a> {
    peer: &'a Peer,
    gossip: &'a Gossip<Shared>,
    pub obstacles: Obstacles,
    inquiry: Option<Inquiry<'a>>,
}

impl<'a> JobViewer<'a> {
    pub fn new(peer: &'a Peer) -> Self {
        Self { peer, gossip: peer.gossip(), obstacles: BTreeMap::new(), inquiry: None }
    }

    pub fn view(&mut self, job: &Summary) -> JobView {
        let (info, request, needs, state) = (&job.info, &job.info.request, job.info.needs(), self.state(job));
        let class = job.class();
        let outcome = job.outcome.as_ref().filter(|_| state.is_final());
        let nodes = match (&request.array, state) {
            (Some(_), _) => &job.nodes[..],
            (None, JobState::Pending) => &[],
            (None, _) if class.is_gang() => &job.nodes[..],
            (None, _) => &job.nodes[job.nodes.len().saturating_sub(1)..],
        };
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let runner = nodes.first().map_or("%N".into(), |&runner| self.name(runner));
        let output = match &request.array {
            Some(_) => request.output.as_deref().map(|pattern| text(pattern)).or(Some("slurm-%A_%a.out".into())),
            None => info.output_path(None, &runner).map(|path| text(&path)),
        };
        let error = match &request.array {
            Some(_) => request.error.as_deref().map(|pattern| text(pattern)),
            None => info.error_path(None, &runner).map(|path| text(&path)),
        };
        let is_requested = !state.is_final() && self.gossip.state().queue.is_cancel_requested(job.key);
        let (awaits, obstacle) =
            (job.waiting > 0 || state == JobState::Pending).then(|| self.why_it_waits(job)).unzip();
        let tenant = self.tenants(job).find(|tenant| tenant.count == 1);
        JobView {
            id: info.number.0,
            task: None,
            name: request.name.clone(),
            user: info.user.name.clone(),
            state,
            exit_code: outcome.and_then(|outcome| outcome.exit_code),
            nodes: nodes.iter().map(|&node| self.name(node)).collect(),
            reason: match outcome {
                Some(outcome) => why_it_ended(job, outcome),
                None if state == JobState::Suspended => self.why_it_is_suspended(job),
                None => self.what_is_amiss(job).or_else(|| obstacle.filter(|_| state == JobState::Pending)),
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
            origin: self.name(info.origin),
            workdir: text(&request.workdir),
            submit_dir: text(request.submit_dir()),
            output,
            error,
            input: request.input.as_deref().map(|pattern| text(pattern)),
            comment: request.comment.clone(),
            dialect: request.dialect,
            on_lost: info.on_lost.to_string(),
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
            is_stopped: state == JobState::Suspended && self.gossip.state().queue.is_suspend_requested(job.key),
            given_cpus: tenant.map(|tenant| tenant.cpus),
            given_mem_mib: tenant.map(|tenant| tenant.mem_mib),
        }
    }

    fn name(&self, node: NodeId) -> String {
        self.gossip.members().name(node)
    }

    pub(super) fn what_is_amiss(&self, job: &Summary) -> Option<String> {
        let is_up = |node| self.gossip.is_up(node);
        let is_frozen = self.peer.runner().running().any(|attempt| attempt.job == job.key && attempt.is_frozen);
        let frozen = if is_frozen { "frozen, as its lease has run out; " } else { "" };
        let ledger = self.gossip.state().ledger(job.key.ledger).filter(|it| !it.keepers.has_majority(is_up));
        if let Some((state, absent)) = ledger.and_then(|ledger| health::ledger_health(self.gossip, ledger, 1)) {
            let absent = listed(absent.into_iter().map(|node| super::degradations::name_in_full(self.peer, node)));
            return Some(match state {
                LedgerHealth::Rebuilding if absent.is_empty() => {
                    format!("{frozen}it is being recovered after `peerq forget`")
                }
                LedgerHealth::Rebuilding => format!("{frozen}`peerq forget` cannot recover it without {absent}"),
                _ => format!("{frozen}its queue has no quorum without {absent}"),
            });
        }
        if let Some(attempt) = job.live.iter().find(|attempt| !is_up(attempt.runner)) {
            let (node, lease) = (self.name(attempt.runner), duration_text(job.info.lease.as_secs()));
            let next = match job.info.on_lost {
                _ if job.cancelled || job.info.request.attached => {
                    format!("it ends when its lease of {lease} runs out")
                }
                OnLost::Retry | OnLost::Race if job.info.may_rerun() && !attempt.pinned => {
                    format!("it is retried when its lease of {lease} runs out")
                }
                _ => format!("it waits for that node, or for `peerq forget {node}`"),
            };
            return Some(format!("{node} is down; {next}"));
        }
        if self.gossip.state().queue.is_cancel_requested(job.key) {
            return Some("it is being cancelled".into());
        }
        let is_stalled = |node| self.gossip.state().load(node).is_some_and(|it| it.closed == Some(Closed::Stalled));
        let stalled = job.live.iter().find(|attempt| is_stalled(attempt.runner));
        let stalled = stalled.map(|attempt| format!("the supervisor of {} does not answer", self.name(attempt.runner)));
        is_frozen.then(|| format!("{frozen}its steward does not answer")).or(stalled)
    }

    fn why_it_waits(&mut self, job: &Summary) -> (Awaited, String) {
        let (gossip, now) = (self.gossip, clock::wall());
        let mut words = || {
            // These need no plan, and a list would otherwise make one for each page.
            let obstacle = own_obstacle(job, &gossip.state().queue, now)
                .unwrap_or_else(|| self.inquiry.get_or_insert_with(|| Inquiry::new(gossip, now, None)).obstacle(job));
            (awaited(&obstacle), why::words(gossip, job, &obstacle, now))
        };
        if job.last_decline.is_some() || job.claimable == 0 {
            return words();
        }
        self.obstacles.entry(job.class().clone()).or_insert_with(words).clone()
    }

    /// A suspension is the runners' own affair, so it shows in their loads and not in the ledger.
    pub fn state(&self, job: &Summary) -> JobState {
        let may_be_suspended =
            job.class().preemptible || self.gossip.state().queue.amendment(job.key, Topic::Suspend).is_some();
        let mut tenants = self.tenants(job).filter(|_| may_be_suspended && job.running > 0).peekable();
        let is_suspended = tenants.peek().is_some() && tenants.all(|it| matches!(it.tenancy, Tenancy::Suspended(_)));
        if is_suspended { JobState::Suspended } else { job.state() }
    }

    fn tenants(&self, job: &Summary) -> impl Iterator<Item = &'a Tenant> {
        let (shared, key) = (self.gossip.state(), job.key);
        let nodes = if job.running > 0 { &job.nodes[..] } else { &[] };
        let loads = nodes.iter().filter(|&&node| self.gossip.is_up(node)).filter_map(move |&node| shared.load(node));
        loads.flat_map(|load| &load.tenants).filter(move |tenant| tenant.job == Some(key))
    }

    fn why_it_is_suspended(&self, job: &Summary) -> Option<String> {
        let (queue, tenant) = (&self.gossip.state().queue, self.tenants(job).next()?);
        let preemptor = queue.eviction(job.key, tenant.task, tenant.attempt).and_then(|it| queue.get(it.preemptor?));
        let cause = match preemptor {
            _ if queue.is_suspend_requested(job.key) => format!("`peerq resume {}` lets it go on", job.info.number),
            Some(preemptor) => format!("it makes way for job {}", preemptor.info.number),
            None => "it goes on once what it lent out is free again".into(),
        };
        Some(match &tenant.tenancy {
            Tenancy::Suspended(Some(reason)) => format!("its GPUs stay held, as {reason}; {cause}"),
            _ => cause,
        })
    }

    /// `found` is the task's last attempt, as its runner has it.
    pub fn task_view(
        &mut self,
        job: &Summary,
        (task, state): (u32, JobState),
        found: Option<(NodeId, Found)>,
    ) -> JobView {
        let whole = self.view(job);
        let found =
            found.filter(|(_, found)| state != JobState::Pending && (state.is_final() || found.ending.is_none()));
        let runner = found.as_ref().map(|(node, _)| self.name(*node));
        let found = found.map(|(_, found)| found);
        let ending =
            found.as_ref().and_then(|found| found.ending.clone()).filter(|(_, outcome)| outcome.state() == state);
        let output = job.info.output_path(Some(task), runner.as_deref().unwrap_or("%N"));
        let error = job.info.error_path(Some(task), runner.as_deref().unwrap_or("%N"));
        JobView {
            task: Some(task),
            state: if (state, whole.state) == (JobState::Running, JobState::Suspended) { whole.state } else { state },
            exit_code: ending.as_ref().and_then(|(_, outcome)| outcome.exit_code),
            signal: ending.as_ref().and_then(|(_, outcome)| fatal_signal(outcome)),
            nodes: runner.into_iter().collect(),
            reason: match &ending {
                Some((_, outcome)) => cause_words(job, outcome),
                None => (state == JobState::Pending).then(|| self.why_it_waits(job).1),
            },
            attempt: found.as_ref().map_or(0, |found| found.attempt),
            started_ms: found.map(|found| found.started.0),
            ended_ms: ending.as_ref().map(|(ended, _)| ended.0),
            output: output.map(|path| String::from_utf8_lossy(&path).into()),
            error: error.map(|path| String::from_utf8_lossy(&path).into()),
            array: None,
            usage: ending.and_then(|(_, outcome)| usage_view(&outcome)),
            ..whole
        }
    }
}

fn awaited(obstacle: &Obstacle) -> Awaited {
    match obstacle {
        Obstacle::Held(Held::ByOwner | Held::Declined) => Awaited::Owner,
        Obstacle::Held(Held::ByAdmin) => Awaited::Admin,
        Obstacle::Gate(Gate::Begins(_)) => Awaited::Time,
        Obstacle::Gate(Gate::Open) | Obstacle::None => Awaited::Nothing,
        Obstacle::Gate(_) => Awaited::Dependency,
        Obstacle::OwnTasks => Awaited::OwnTasks,
        Obstacle::Cap(_) => Awaited::Cap,
        Obstacle::NoAbleNode | Obstacle::Declined | Obstacle::Unavailable(_) | Obstacle::Window(..) => Awaited::Nodes,
        Obstacle::Short(..) | Obstacle::MixedGpus => Awaited::Room,
        Obstacle::Booked(..) => Awaited::Turn,
    }
}

fn fatal_signal(outcome: &Outcome) -> Option<i32> {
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

fn cause_words(job: &Summary, outcome: &Outcome) -> Option<String> {
    let limit = job.class().time_limit.map_or(0, |limit| limit.as_secs());
    Some(match &outcome.cause {
        Cause::Exited if outcome.exit_code == Some(0) => return None,
        Cause::Exited => format!("it exited with status {}", outcome.exit_code.unwrap_or_default()),
        Cause::Signal(number) => {
            format!(
                "it was killed by {}",
                nix::sys::signal::Signal::try_from(*number).map_or(format!("signal {number}"), |it| it.to_string())
            )
        }
        Cause::Cancelled => "it was cancelled".into(),
        Cause::TimeLimit => format!("it reached its time limit of {}", duration_text(limit)),
        Cause::OutOfMemory { limit_mib, peak_mib } => {
            let peak = peak_mib.map(|mib| format!(", with a peak of {}", size_text(mib))).unwrap_or_default();
            format!("it ran out of memory at its limit of {}{peak}; ask for more with --mem", size_text(*limit_mib))
        }
        Cause::Lost | Cause::Unstarted if job.info.may_rerun() => {
            format!("its node was lost, on each of {}", counted(job.attempt, "attempt"))
        }
        Cause::Lost | Cause::Unstarted => "its node was lost, and it may not be rerun".into(),
        Cause::Policy(reason) | Cause::Declined(reason) | Cause::NodeFault(reason) | Cause::Unmet(reason) => {
            reason.clone()
        }
        Cause::Requeued(reason) if job.info.may_rerun() => format!("{reason}, after {} requeues", limits::REQUEUES),
        Cause::Requeued(reason) => format!("{reason}, and it may not be rerun"),
    })
}

fn why_it_ended(job: &Summary, outcome: &Outcome) -> Option<String> {
    let cause = cause_words(job, outcome)?;
    let unsuccessful =
        job.info.task_count().saturating_sub(job.finished.get(&JobState::Completed).copied().unwrap_or(0));
    Some(match job.info.request.array {
        Some(_) => format!(
            "{unsuccessful} of {} did not complete; of the first, {cause}",
            counted(job.info.task_count(), "task")
        ),
        None => cause,
    })
}

fn array_view(job: &Summary) -> Option<ArrayView> {
    let indices = job.info.request.array.clone()?;
    let mut states = job.finished.clone();
    states.extend(
        [(JobState::Pending, job.waiting), (JobState::Running, job.running)]
            .into_iter()
            .filter(|(_, count)| *count > 0),
    );
    let unsuccessful =
        job.unsuccessful.iter().filter_map(|&(first, last)| indices.index_at(first).zip(indices.index_at(last)));
    Some(ArrayView { count: job.info.task_count(), states, unsuccessful: unsuccessful.collect(), indices })
}
