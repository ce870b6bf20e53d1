//! A new job from an earlier one. The client fetches its options, changes what it likes, and sends them back.

use std::{
    ffi::OsStr,
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::Path,
    sync::Arc,
    time::Duration,
};

use peerq_api::{
    RerunTasks,
    request::{GetRerun, Rerun},
};
use peerq_model::{
    Array, Bundle, Command, Error, Inherited, JobNumber, JobState, Payload, Request, Result, RuleKind, Submission,
    Submitted, Summary, limits, text::duration_text,
};
use peerq_placement::{Peer, policy::Action};

use super::{
    audit::JobActions,
    client::Client,
    details::{StoredPayload, not_recorded, read_command, stored_payload},
    lookup::{Job, Lookup, array_of},
    submit::Submitter,
};
use crate::{core::clock, payloads::Progress};

pub async fn options(lookup: Lookup<'_>, GetRerun { job, tasks }: GetRerun) -> Result<Box<Request>> {
    let job = job_to_rerun(lookup, job).await?;
    lookup.core.read(|peer| {
        let array = tasks_to_rerun(peer, &job, tasks)?;
        let first = job.own_terms(array.as_ref().and_then(|array| array.index_at(0)));
        let tasks = array.iter().filter(|_| job.groups.is_some()).flat_map(Array::indices);
        if tasks.map(|task| job.own_terms(Some(task))).any(|terms| terms != first) {
            let number = job.info.number;
            return Err(Error::invalid(format!("updates gave those tasks of job {number} different requests"))
                .remedy("one rerun for each group of them, with --array"));
        }
        let template = template(peer, &job, array.as_ref());
        Ok(Request { array, ..template }.into())
    })
}

pub async fn rerun(submitter: &Submitter<'_>, rerun: Rerun, client: &mut Client<Rerun>) -> Result<Submitted> {
    let (lookup, Rerun { job: number, token, mut request, inherited, bundle, mail }) = (submitter.lookup, rerun);
    let Lookup { core, actor, .. } = lookup;
    let job = job_to_rerun(lookup, number).await.map_err(|error| submitter.before_submit(token, error))?;
    let (template, is_owner) =
        (core.read(|peer| template(peer, &job, request.array.as_ref())), job.info.user == actor.user);
    (request.rerun_of, request.attached, request.terminal, request.keep) = (Some(number), false, None, None);
    request.check()?;
    if !is_owner && (bundle.is_some() || !does_the_same(&request, &template)) {
        let (owner, cause) = (&job.info.user.name, "may change what it runs, its name, its tasks or its files");
        return Err(Error::denied(format!(
            "permission denied: job {number} belongs to {owner}, and only its owner {cause}"
        ))
        .remedy("change only its resources, and when it runs"));
    }
    // The owner's own priority stays theirs, even when an admin sends it back.
    let class = Arc::make_mut(&mut request.class);
    class.is_raised = class.priority != template.class.priority
        && core.read(|peer| actor.raises(class.priority, &peer.gossip().state().settings));
    class.has_fixed_priority = !is_owner && class.priority != template.class.priority && class.priority != 0;
    let raised = class.is_raised.then(|| format!(", with priority {}", class.priority));

    let mut remarks = remarks_on_options(&job, &template, &request);
    let payload = payload_of(submitter, &job, (is_owner.then_some(inherited.0), bundle), &mut remarks, client).await;
    let payload = payload.map_err(|error| submitter.before_submit(token, error))?;
    request.has_bundle = payload.bundle.is_some();
    if request.has_bundle && request.workdir == template.workdir {
        // The earlier job's folder has what that job left, and goes with its `fetch --remove`.
        let folder =
            Path::new(OsStr::from_bytes(&request.workdir)).with_file_name(format!("peerq-{:016x}", token.0 as u64));
        request.workdir = folder.into_os_string().into_vec().into();
    }
    let submission = Submission { token, request: *request, payload: payload.into() };
    let submitted = submitter.submit_as(job.info.user.clone(), submission.into(), mail, client).await?;
    let made = match &submitted {
        Submitted::Accepted { number, .. } | Submitted::Unconfirmed(number) => Some(*number),
        Submitted::Unnumbered => None,
        Submitted::Refused(_) => return Ok(submitted),
    };
    let new = made.map_or("as a job that may or may not be queued".into(), |number| format!("as job {number}"));
    if !is_owner || raised.is_some() {
        JobActions::of("rerun", &job.info, Some(new + &raised.unwrap_or_default()))
            .making(made)
            .write(core, actor)
            .await;
    }
    for remark in remarks {
        drop(client.send(remark).await);
    }
    Ok(submitted)
}

async fn job_to_rerun(lookup: Lookup<'_>, number: JobNumber) -> Result<Job> {
    let job = lookup.job_for(Action::Rerun, number).await?;
    if !job.state().is_final() && job.info.request.array.is_none() {
        return Err(Error::invalid(format!("job {number} has not ended"))
            .remedy(format!("`peerq wait {number}` first, or `peerq requeue {number}` to start it again")));
    }
    Ok(job)
}

/// The job's options, without what was true only of that run, and without what only an admin could have given it.
fn template(peer: &Peer, job: &Summary, tasks: Option<&Array>) -> Request {
    let mut request = job.info.request.clone();
    job.own_terms(tasks.and_then(|tasks| tasks.index_at(0))).into_iter().for_each(|it| request.set_terms(it.clone()));
    let (mut request, settings) = (request.as_asked(), &peer.gossip().state().settings);
    (request.after, request.unmet, request.begin, request.held) = (Vec::new(), None, None, false);
    (request.needs_one_dependency, request.name_in_files) = (false, None);
    (request.attached, request.terminal, request.keep, request.rerun_of) = (false, None, None, Some(job.info.number));
    let class = Arc::make_mut(&mut request.class);
    class.has_fixed_priority = false;
    if std::mem::take(&mut class.is_raised) {
        class.priority = 0;
    }
    let rules = [(RuleKind::Qos, &class.qos), (RuleKind::Partition, &class.partition)];
    let maxima = rules.into_iter().filter_map(|(kind, name)| settings.rule(kind, name.as_deref())?.max_time);
    class.time_limit = maxima.chain(class.time_limit).min();
    request
}

/// Whether it does nothing in its owner's name that the owner did not ask for. A new option counts until it is listed.
fn does_the_same(request: &Request, template: &Request) -> bool {
    let Request { class, lease, on_lost, after, begin, held, retries, layout, singleton, .. } = request.clone();
    let Request { array, no_requeue, requeue, alternatives, grace, .. } = request.clone();
    let are_its_tasks = match (&array, &template.array) {
        (Some(some), Some(all)) => is_within(some, all),
        (some, all) => some == all,
    };
    let scheduled =
        Request { class, lease, on_lost, after, begin, held, retries, layout, singleton, ..template.clone() };
    are_its_tasks && *request == Request { array, no_requeue, requeue, alternatives, grace, ..scheduled }
}

fn remarks_on_options(job: &Summary, template: &Request, request: &Request) -> Vec<String> {
    let (number, old, new) = (job.info.number, job.class(), &request.class);
    let priority = (old.is_raised && new.priority == 0)
        .then(|| format!("the priority of {} that an admin gave job {number} is not passed on", old.priority));
    let is_cut = |limit: &Duration| old.time_limit != Some(*limit) && new.time_limit == Some(*limit);
    let limit = template.class.time_limit.filter(is_cut).map(|limit| {
        format!("the time limit is {}, which is the most that a new job may have", duration_text(limit.as_secs()))
    });
    priority.into_iter().chain(limit).collect()
}

/// `own` is the present environment of the job's owner, if that is who asks, and `bundle` any files that they sent anew.
async fn payload_of(
    &Submitter { lookup, payloads, .. }: &Submitter<'_>,
    job: &Job,
    (own, mut bundle): (Option<Inherited>, Option<Bundle>),
    remarks: &mut Vec<String>,
    client: &mut Client<Rerun>,
) -> Result<Payload> {
    let (number, owner) = (job.info.number, &job.info.user);
    let stored = stored_payload(lookup, payloads, job).await?;
    let stored = stored.ok_or_else(|| not_recorded(job).remedy("submit it again"))?;
    let (command, StoredPayload { reference, keepers }) =
        (read_command(lookup, payloads, job, &stored).await?, &stored);
    if command == Command::Nothing {
        return Err(Error::invalid(format!("job {number} only held resources for steps, and has no command to run"))
            .remedy("`peerq shell` or `salloc` again"));
    }
    let kept = match keeps_environment(job) {
        true => payloads.recall_environment(owner.uid, reference, keepers).await?,
        false => None,
    };
    let erased = format!("the environment of job {number} has been erased");
    let inherited = match (kept, own) {
        (Some(kept), _) => kept,
        (None, Some(own)) => {
            remarks.push(format!("{erased}, so the new job has your present one"));
            own
        }
        (None, None) => {
            let cause = format!("permission denied: {erased}, so only its owner may rerun it");
            return Err(Error::denied(cause).remedy(format!("ask {}", owner.name)));
        }
    };
    if let (None, Some(sent)) = (bundle, reference.bundle) {
        let on_progress = async |it: Progress| drop(client.send(it.to_string()).await);
        if !payloads.recall_files(owner.uid, sent, keepers, on_progress).await? {
            return Err(Error::not_found(format!("the files that were sent with job {number} are no longer kept"))
                .remedy(format!("`peerq rerun {number} --send PATH`, as its owner")));
        }
        bundle = Some(sent);
    }
    Ok(Payload { command, inherited, bundle, script_path: reference.script_path() })
}

/// One that lingers, or that another job shares, is not used, so that what a rerun gets does not depend on chance.
fn keeps_environment(job: &Summary) -> bool {
    job.state() != JobState::Completed
        && job.ended.is_none_or(|ended| clock::wall().since(ended) < limits::RERUN_WINDOW)
}

fn tasks_to_rerun(peer: &Peer, job: &Job, tasks: RerunTasks) -> Result<Option<Array>> {
    let (number, has_ended) = (job.info.number, job.state().is_final());
    let array = match (array_of(job), &tasks) {
        (Ok(array), _) => array,
        (Err(error), RerunTasks::Some(_)) => return Err(error.remedy(format!("the id {number} alone"))),
        (Err(_), _) => return Ok(None),
    };
    let states = job.task_states(peer, 0..job.info.task_count());
    let those = |is_wanted: fn(JobState) -> bool| {
        let runs = states.iter().filter(|(_, state)| is_wanted(*state));
        Array::joining(runs.flat_map(|(places, _)| array.spans_at(places.clone())).collect(), array.max_running)
    };
    let chosen = match tasks {
        RerunTasks::All if has_ended => array.clone(),
        RerunTasks::All => {
            return Err(
                Error::invalid(format!("job {number} has not ended")).remedy(format!("`peerq wait {number}` first"))
            );
        }
        RerunTasks::Some(some) if !some.is_ordered() || !is_within(&some, array) => {
            return Err(Error::not_found(format!("job {number} has no such task: its tasks are {array}")));
        }
        RerunTasks::Some(some) if !has_ended && !is_within(&some, &those(JobState::is_final)) => {
            return Err(Error::invalid(format!("not all of those tasks of job {number} have ended"))
                .remedy(format!("`peerq show {number}`")));
        }
        RerunTasks::Some(some) => Array { max_running: some.max_running.or(array.max_running), ..some },
        RerunTasks::Failed => {
            let has_failed =
                |state| matches!(state, JobState::Failed | JobState::Timeout | JobState::OutOfMemory | JobState::Lost);
            let counted: u32 = job.finished.iter().filter(|(state, _)| has_failed(**state)).map(|(_, it)| it).sum();
            if those(has_failed).count() < counted.into() {
                return Err(Error::invalid(format!("this node cannot tell which tasks of job {number} have failed"))
                    .remedy(format!("again in a moment, or name them, as in `peerq rerun {number}_5`")));
            }
            let fallbacks = has_ended.then(|| [those(|state| state == JobState::Cancelled), array.clone()]);
            let mut choices = [those(has_failed)].into_iter().chain(fallbacks.into_iter().flatten());
            let none = || Error::invalid(format!("no task of job {number} has failed, and it has not ended"));
            choices.find(|tasks| !tasks.spans.is_empty()).ok_or_else(none)?
        }
    };
    if chosen.spans.len() > limits::ARRAY_SPANS {
        let (count, most) = (chosen.spans.len(), limits::ARRAY_SPANS);
        return Err(Error::invalid(format!(
            "those tasks of job {number} make {count} ranges, and an array takes at most {most}"
        ))
        .remedy("submit it again, with a script that skips what is done"));
    }
    Ok(Some(chosen))
}

/// Both must be in order. It takes at most one step for each of `all`.
fn is_within(some: &Array, all: &Array) -> bool {
    let mut all = all.indices();
    some.indices().all(|index| all.any(|other| other == index))
}
