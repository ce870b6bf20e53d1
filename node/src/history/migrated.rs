//! Format 1 dropped a job from its queue long before the history of its attempts. What those say stands in for its record.

use std::{collections::BTreeMap, sync::Arc};

use peerq_gossip::codec::Unknown;
use peerq_model::{
    Array, AttemptRecord, Class, GpuNeeds, JobInfo, JobRecord, JobState, Needs, OnLost, PAGE_TASKS, Payer, Request,
    Span, Summary, TaskPage, User,
};

/// The attempts have only the owner's name. A reader puts in the uid that the name has now, if it has one.
pub const UNKNOWN_UID: u32 = u32::MAX;

/// It counts as submitted when it first started, and as having asked for what it was given.
pub fn job_record(mut attempts: Vec<AttemptRecord>) -> Option<JobRecord> {
    attempts.sort_by_key(|it| (it.details.attempt, it.details.is_placeholder, it.details.ended));
    let leaders = || attempts.iter().filter(|it| !it.details.is_placeholder);
    let tasks: BTreeMap<Option<u32>, &AttemptRecord> = leaders().map(|it| (it.details.task, it)).collect();
    let latest = *tasks.values().max_by_key(|it| it.details.ended)?;
    let (key, started) = (latest.job, leaders().map(|it| it.details.started).min()?);
    let deciding = tasks.values().find(|it| it.outcome.state() != JobState::Completed).unwrap_or(&latest);

    let (mut finished, mut nodes) = (BTreeMap::new(), Vec::new());
    let states = Vec::from_iter(tasks.values().map(|it| it.outcome.state()));
    states.iter().for_each(|&state| *finished.entry(state).or_default() += 1);
    for attempt in attempts.iter().filter(|it| it.label.node_count == 1 || it.details.attempt == latest.details.attempt)
    {
        nodes.retain(|&node| node != attempt.runner);
        nodes.push(attempt.runner);
    }
    let spans = Vec::from_iter(tasks.keys().flatten().map(|&task| Span { first: task, last: task, step: 1 }));
    let array = (!spans.is_empty()).then(|| Array::joining(spans, None));
    let page = |(page, states): (u16, &[JobState])| {
        let runs = states.chunk_by(PartialEq::eq).map(|run| (run.len() as u16, run[0])).collect();
        TaskPage { job: key, page, version: 0, runs, unknown: Unknown::NONE }
    };
    let pages = (0..).zip(states.chunks(PAGE_TASKS as usize)).filter(|_| array.is_some()).map(page).collect();

    let request = Request { array, ..request_of(latest) };
    let info = JobInfo {
        number: latest.label.number,
        origin: latest.runner,
        user: User { name: latest.label.user.clone(), uid: UNKNOWN_UID },
        submitted: started,
        lease: request.default_lease(),
        on_lost: OnLost::default(),
        request,
        unknown: Unknown::NONE,
    };
    let summary = Summary {
        key,
        version: 0,
        info: info.into(),
        waiting: 0,
        claimable: 0,
        gated: 0,
        held: None,
        running: 0,
        halting: Vec::new(),
        finished,
        live: Vec::new(),
        unsuccessful: Vec::new(),
        nodes,
        attempt: leaders().map(|it| it.details.attempt).max()?,
        declined_by: Default::default(),
        last_decline: None,
        cancelled: deciding.outcome.state() == JobState::Cancelled,
        has_run: true,
        pages_are_lost: false,
        started: Some(started),
        ended: Some(latest.details.ended),
        outcome: Some(deciding.outcome.clone()),
        given: Some((latest.details.cpus, latest.details.mem_mib)),
        cancellers: Vec::new(),
        groups: None,
        declines: 0,
        spared: Default::default(),
        records: 0,
        unknown: Unknown::NONE,
    };
    Some(JobRecord { summary, pages, payload: None, keepers: Vec::new(), unknown: Unknown::NONE })
}

fn request_of(AttemptRecord { label, details, .. }: &AttemptRecord) -> Request {
    let gpus = details.gpus.first().map(|(kind, gpu)| GpuNeeds {
        count: details.gpus.len() as u32,
        kinds: vec![kind.clone()],
        share_mib: gpu.share_mib,
        ..GpuNeeds::default()
    });
    let class = Class {
        needs: Needs { cpus: Some(details.cpus), mem_mib: Some(details.mem_mib), gpus, ..Needs::default() },
        nodes: label.node_count,
        payer: Payer { user: label.user.clone(), account: label.account.clone() },
        partition: label.partition.clone(),
        ..Class::default()
    };
    Request { name: label.name.clone(), class: Arc::new(class), workdir: label.workdir.clone(), ..Request::default() }
}
