//! The rules of the sixth promise: the cluster recovers once faults stop, and `status` names a fault that lasts.

use peerq_model::limits::ATTEMPTS;

use super::{Fault, FaultKind, History, Job, Micros, Mode, Rule, Run, SECOND, Status, Survey, Violation};

const RECOVERY_LIMIT: Micros = 30 * SECOND;
const DIAGNOSIS_LIMIT: Micros = 15 * SECOND;
/// An attempt that has not beaten for this long is frozen or dead.
const MAX_SILENCE: Micros = SECOND;
/// Room counts as free once it has been so for this long, since the next job takes a moment to start in it.
const MIN_VACANCY: Micros = 5 * SECOND;

/// Something that was not yet right when a survey was made.
struct Shortfall {
    rule: Rule,
    /// `None` for a job that waits for room, which may take any time.
    due: Option<Micros>,
    what: String,
}

pub(super) fn violations(history: &History) -> impl Iterator<Item = Violation> {
    history.surveys.iter().flat_map(|survey| {
        let overdue = shortfalls(history, survey).into_iter().filter(|it| it.is_overdue(survey));
        overdue.map(|Shortfall { rule, what, .. }| {
            let what = format!("after {} s, {what}", survey.waited() / SECOND);
            Violation { rule, at: survey.asked, what }
        })
    })
}

/// Whether there is no point in asking again: all is well, or the time is up.
pub fn is_conclusive(history: &History, survey: &Survey) -> bool {
    let shortfalls = shortfalls(history, survey);
    let only_lacks_room = shortfalls.iter().all(|it| it.due.is_none());
    shortfalls.is_empty()
        || shortfalls.iter().any(|it| it.is_overdue(survey))
        || (only_lacks_room && survey.waited() >= RECOVERY_LIMIT)
}

impl Shortfall {
    fn is_overdue(&self, survey: &Survey) -> bool {
        self.due.is_some_and(|due| due <= survey.asked)
    }
}

fn shortfalls(history: &History, survey: &Survey) -> Vec<Shortfall> {
    if let Some(fault) = &survey.fault {
        let due = Some(survey.since + DIAGNOSIS_LIMIT);
        let complaints = survey.statuses.iter().filter_map(|status| undiagnosed(fault, status));
        return complaints.map(|what| Shortfall { rule: Rule::NamesTheCause, due, what }).collect();
    }
    let due = Some(survey.since + RECOVERY_LIMIT);
    let complaints = survey.statuses.iter().flat_map(|status| degradations(status, history.machines.len()));
    let listed = |job: &&Job| survey.statuses.iter().any(|status| status.unfinished.contains(&job.label));
    let jobs = history.submits.iter().map(|submit| &submit.job).filter(listed).filter(|job| !job.is_held);
    let waiting = jobs.filter_map(|job| unstarted(history, survey, job));
    complaints.map(|(rule, what)| Shortfall { rule, due, what }).chain(waiting).collect()
}

fn undiagnosed(fault: &Fault, Status { machine, passes_check, problems, not_up, .. }: &Status) -> Option<String> {
    let is_victim = fault.machines.contains(machine);
    let (must_know, causes): (_, &[&str]) = match fault.kind {
        FaultKind::DroppedLink => (is_victim, &[""]),
        FaultKind::HungSupervisor => (true, &["supervisor"]),
        FaultKind::FullDisk => (true, &["cannot write", "nearly full"]),
        _ => (!is_victim, &["down"]),
    };
    let names_it = |problem: &String| {
        let has_word = |name: &String| problem.split(|it: char| !it.is_alphanumeric()).any(|word| word == name);
        causes.iter().any(|cause| problem.to_lowercase().contains(cause)) && fault.machines.iter().all(has_word)
    };
    let blames_a_node = fault.kind == FaultKind::DroppedLink && !not_up.is_empty();
    let is_told = !passes_check && problems.iter().any(names_it);
    (blames_a_node || (must_know && !is_told)).then(|| {
        let (kind, victims) = (fault.kind.name(), fault.machines.join(" and "));
        format!("{machine} did not report \"{kind}\" on {victims}; it had {problems:?}, and {not_up:?} were not up")
    })
}

fn degradations(status: &Status, machines: usize) -> Vec<(Rule, String)> {
    let Status { machine, passes_check, problems, not_up, ledgers, pinned, .. } = status;
    let full = [5, 3].into_iter().find(|&size| size <= machines).unwrap_or(1);
    let short = ledgers.iter().filter(|ledger| ledger.voters.len() != full);
    let short =
        short.map(|it| (Rule::FullVoters, format!("{machine} saw ledger {} with voters {:?}", it.id, it.voters)));
    let pinned = pinned.iter().map(|label| (Rule::NoPinLeft, format!("{machine} saw {label} as pinned")));
    let unhealthy = (!passes_check || !problems.is_empty() || !not_up.is_empty()).then(|| {
        (Rule::Healthy, format!("{machine} was not healthy; it had {problems:?}, and {not_up:?} were not up"))
    });
    short.chain(pinned).chain(unhealthy).collect()
}

/// Goes by the jobs' own beats, so a task that is called running and is not, or is frozen, has not started.
fn unstarted(history: &History, survey: &Survey, job: &Job) -> Option<Shortfall> {
    let runs = Vec::from_iter(history.runs.iter().filter(|run| run.label == job.label && run.first() <= survey.heard));
    let (mut live, mut waiting) = (0, 0);
    for task in job.tasks() {
        let runs = || runs.iter().filter(|run| run.task == task);
        if runs().any(|run| run.is_done && run.last() + MAX_SILENCE < survey.asked) {
            continue;
        } else if runs().any(|run| beats_within(run, survey, MAX_SILENCE)) {
            live += 1;
        } else if runs().all(|run| run.attempt < ATTEMPTS) {
            waiting += 1;
        }
    }
    // A task that may not be rerun can be lost without a beat, so only the job as a whole can be said to wait.
    let limit = if job.mode == Mode::NoRequeue { 1 } else { job.max_at_once.unwrap_or(u32::MAX) };
    if waiting == 0 || live >= limit {
        return None;
    }
    let lease = if runs.iter().any(|run| !run.is_done) { u64::from(job.lease_s) * SECOND } else { 0 };
    let roomy = history.machines.iter().find(|machine| has_room(history, survey, machine, job));
    Some(Shortfall {
        rule: Rule::EveryJobStarts,
        due: roomy.map(|_| survey.since + RECOVERY_LIMIT + lease),
        what: format!("{} was not running, with room for it on {}", job.label, roomy.map_or("no node", |it| it)),
    })
}

fn has_room(history: &History, survey: &Survey, machine: &str, job: &Job) -> bool {
    let tenants = history.runs.iter().filter(|run| run.machine == machine && beats_within(run, survey, MIN_VACANCY));
    let tenants = tenants.filter_map(|run| history.submits.iter().map(|it| &it.job).find(|it| it.label == run.label));
    let (cores, gpus) = tenants.fold((job.cores, job.gpus), |sum, it| (sum.0 + it.cores, sum.1 + it.gpus));
    cores <= history.cores && (job.gpus == 0 || gpus <= history.gpus)
}

fn beats_within(run: &Run, survey: &Survey, before: Micros) -> bool {
    run.spans.iter().any(|&(first, last)| first <= survey.heard && last + before >= survey.asked)
}
