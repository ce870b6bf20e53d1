//! The cap on waiting jobs. It refuses a job, where other caps make it wait.

use std::collections::BTreeSet;

use super::caps::{Cap, Resource, Scope, scopes};
use crate::{
    Shared,
    model::{Class, Error, JobInfo, Summary, Terms},
};

/// Refuses so many more waiting tasks on these terms. `unqueued` are jobs that have been admitted, and that the queue may
/// not have yet. An `updated` job is checked only against the rules that are new to it.
pub fn check_backlog<'a>(
    (terms, tasks): (&Terms, u32),
    updated: Option<&Summary>,
    unqueued: impl Iterator<Item = &'a JobInfo> + Clone,
    shared: &Shared,
) -> Result<(), Error> {
    let new = BTreeSet::from_iter(terms.classes().flat_map(|class| scopes(class)));
    for scope in new.into_iter().filter(|&scope| !updated.is_some_and(|job| waits_in(job, scope))) {
        let Some(mut cap) = backlog(scope, shared) else { continue };
        let is_counted = |job: &&JobInfo| {
            job.request.classes().any(|class| is_in(class, scope)) && shared.queue.numbered(job.number).next().is_none()
        };
        cap.used += unqueued.clone().filter(is_counted).map(|job| u64::from(job.task_count())).sum::<u64>();
        if u64::from(tasks) > cap.left() {
            let remedy = if u64::from(tasks) > cap.most {
                "a smaller array, or ask an admin"
            } else {
                "again once some have started"
            };
            return Err(Error::invalid(format!("{cap}, has {}, and this would add {tasks}", cap.used)).remedy(remedy));
        }
    }
    Ok(())
}

/// The caps of the class's rules on waiting jobs.
pub fn backlogs<'a>(class: &'a Class, shared: &'a Shared) -> impl Iterator<Item = Cap> {
    scopes(class).filter_map(|scope| backlog(scope, shared))
}

/// The scope's cap, if it has one, with the tasks that wait in it.
fn backlog(scope: Scope, shared: &Shared) -> Option<Cap> {
    let cap = Resource::Waiting.cap(scope, 0, &shared.settings)?;
    let jobs = shared.queue.unfinished().filter(|job| job.waiting > 0 && waits_in(job, scope));
    Some(Cap { used: jobs.map(|job| u64::from(job.waiting)).sum(), ..cap })
}

fn waits_in(job: &Summary, scope: Scope) -> bool {
    let of_tasks = job.groups.iter().flat_map(|groups| &groups.terms).flat_map(|(terms, _)| terms.classes());
    job.info.request.classes().chain(of_tasks).any(|class| is_in(class, scope))
}

fn is_in(class: &Class, scope: Scope) -> bool {
    scopes(class).any(|own| own == scope)
}
