//! The rules that a history must keep.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use peerq_model::limits::ATTEMPTS;

use super::{Answer, History, Job, Micros, Mode, Reply, Run, Submit, progress, records};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    /// Every task of an acknowledged job ran to its end, unless faults used up the attempts that it may have.
    NoJobLost,
    /// Every node says that an acknowledged job has ended.
    EveryJobEnds,
    /// Unless it asked to race, a task's attempt begins only after the last beat of the one before.
    NoOverlap,
    /// Attempt numbers rise, so that they can fence. A job that may not be rerun has one attempt.
    AttemptsCount,
    /// All clients hear the same ending, and nothing of the job runs after it.
    OneOutcome,
    /// A submit makes at most one job, with an id of its own. A refused one makes none.
    OneJobPerSubmit,
    /// A run can open as many GPUs as it asked for, and no other run can open them meanwhile.
    NoGpuTwice,
    NoCoreTwice,
    /// An array's `%N`.
    ArrayLimit,
    /// A run has the arguments, the script and the environment of one and the same submit.
    OwnPayload,
    /// Every node's `history` has every job that ended and every attempt that ran, once, as it happened.
    OneRecord,
    /// `usage` counts those attempts, and is the same from every node, whichever nodes are off or forgotten.
    SameUsage,
    /// No daemon panics or exits unasked. The lab sees this for itself.
    NoCrash,
    /// Once faults have stopped, every ledger gets as many voters as the cluster allows.
    FullVoters,
    /// Once faults have stopped, no attempt stays pinned.
    NoPinLeft,
    /// Once faults have stopped, no task waits while a machine has room for it.
    EveryJobStarts,
    /// Once faults have stopped, every node shows all as up, and passes `status --check`.
    Healthy,
    /// While a fault lasts, `status` says what it is and where.
    NamesTheCause,
}

#[derive(Clone, Debug)]
pub struct Violation {
    pub rule: Rule,
    pub at: Micros,
    pub what: String,
}

pub fn check(history: &History) -> Vec<Violation> {
    let mut judge = Judge { history, found: Vec::new() };
    let mut runs = grouped(history.runs.iter().map(|run| (&run.label, run)));
    let answers = grouped(history.answers.iter().map(|answer| (&answer.label, answer)));
    for submit in &history.submits {
        let mut runs = runs.remove(&submit.job.label).unwrap_or_default();
        runs.sort_by_key(|run| run.first());
        judge.identity(submit, &runs);
        judge.attempts(&submit.job, &runs);
        judge.outcome(submit, &runs, answers.get(&submit.job.label).map_or(&[], Vec::as_slice));
    }
    for stray in runs.into_values().flatten() {
        judge.report(Rule::OneJobPerSubmit, stray.first(), format!("{stray} ran, and nobody submitted it"));
    }
    judge.ids();
    judge.hardware();
    judge.found.extend(progress::violations(history).chain(records::violations(history)));
    judge.found.sort_by_key(|violation| violation.at);
    judge.found
}

struct Judge<'a> {
    history: &'a History,
    found: Vec<Violation>,
}

impl Judge<'_> {
    fn report(&mut self, rule: Rule, at: Micros, what: String) {
        self.found.push(Violation { rule, at, what });
    }

    fn identity(&mut self, Submit { job, reply, sent, .. }: &Submit, runs: &[&Run]) {
        let ids: BTreeSet<u64> = runs.iter().map(|run| run.id).chain(reply.id()).collect();
        if ids.len() > 1 {
            self.report(Rule::OneJobPerSubmit, *sent, format!("{} became the jobs {ids:?}", job.label));
        }
        for run in runs.iter().filter(|run| [&run.script, &run.environment] != [&job.label; 2]) {
            let what = format!("{run} had the script of {:?} and the environment of {:?}", run.script, run.environment);
            self.report(Rule::OwnPayload, run.first(), what);
        }
        if let (Reply::Refused(cause), Some(run)) = (reply, runs.first()) {
            self.report(Rule::OneJobPerSubmit, run.first(), format!("{run} ran after this refusal: {cause}"));
        }
    }

    fn ids(&mut self) {
        let told = self.history.submits.iter().filter_map(|submit| Some((submit.reply.id()?, submit)));
        for (id, submits) in grouped(told) {
            if let [one, other, ..] = submits[..] {
                let what = format!("{} and {} were both given the id {id}", one.job.label, other.job.label);
                self.report(Rule::OneJobPerSubmit, other.sent, what);
            }
        }
    }

    /// `runs` are in order of their starts.
    fn attempts(&mut self, job: &Job, runs: &[&Run]) {
        for runs in grouped(runs.iter().map(|&run| (run.task, run))).into_values() {
            for (place, later) in runs.iter().enumerate() {
                for earlier in &runs[..place] {
                    if job.mode != Mode::Race && earlier.last() >= later.first() {
                        self.report(Rule::NoOverlap, later.first(), format!("{earlier} still ran after {later} began"));
                    }
                    let is_counted = match job.mode {
                        Mode::Retry | Mode::Wait => earlier.attempt < later.attempt,
                        Mode::Race => earlier.attempt != later.attempt,
                        Mode::NoRequeue => false,
                    };
                    if !is_counted {
                        self.report(Rule::AttemptsCount, later.first(), format!("{later} followed {earlier}"));
                    }
                }
            }
        }
        for run in runs.iter().filter(|run| run.gpus.len() != job.gpus as usize) {
            let what = format!("{run} asked for {} GPUs, and could open {:?}", job.gpus, run.gpus);
            self.report(Rule::NoGpuTwice, run.first(), what);
        }
        if let Some(limit) = job.max_at_once.filter(|_| job.mode != Mode::Race) {
            self.within(Rule::ArrayLimit, &format!("tasks of {}", job.label), limit, runs.iter().map(|&run| (run, 1)));
        }
    }

    fn outcome(&mut self, submit: &Submit, runs: &[&Run], answers: &[&Answer]) {
        let Submit { job, sent, .. } = submit;
        let (label, is_acknowledged) = (&job.label, matches!(submit.reply, Reply::Acknowledged(_)));
        let is_silent = |machine: &&String| answers.iter().all(|answer| answer.machine != **machine);
        let silent: Vec<&String> = self.history.machines.iter().filter(is_silent).collect();
        if is_acknowledged && !silent.is_empty() {
            self.report(Rule::EveryJobEnds, *sent, format!("{label} never ended, as seen from {silent:?}"));
        }
        let first = answers.iter().min_by_key(|answer| answer.heard);
        if let Some(first) = first {
            if let Some(other) = answers.iter().find(|other| other.state != first.state) {
                self.report(Rule::OneOutcome, other.heard, format!("{first}, but {other}"));
            }
            if let Some(run) = runs.iter().find(|run| job.mode != Mode::Race && run.last() > first.heard) {
                self.report(Rule::OneOutcome, run.last(), format!("{first}, and {run} ran after that"));
            }
        }
        if !is_acknowledged && first.is_none() {
            return;
        }
        let state = first.map_or("unfinished", |answer| &answer.state);
        let tasks = job.tasks().map(|task| (task, runs.iter().copied().filter(|run| run.task == task).collect()));
        let tasks: Vec<(u32, Vec<&Run>)> = tasks.collect();
        let is_excused = |runs: &[&Run]| state == "lost" && self.has_no_attempt_left(submit, runs);
        let missing = tasks.iter().find(|(_, runs)| !runs.iter().any(|run| run.is_done) && !is_excused(runs));
        if let Some((task, _)) = missing {
            self.report(Rule::NoJobLost, *sent, format!("task {task} of {label} never ran to its end, and is {state}"));
        } else if first.is_some() && state != "completed" && !tasks.iter().any(|(_, runs)| is_excused(runs)) {
            self.report(Rule::OneOutcome, *sent, format!("every task of {label} ran to its end, and it is {state}"));
        }
    }

    fn has_no_attempt_left(&self, submit: &Submit, runs: &[&Run]) -> bool {
        if submit.job.mode != Mode::NoRequeue {
            return runs.iter().any(|run| run.attempt >= ATTEMPTS);
        }
        // Only its machine can call such a task lost. It may have died before its first beat.
        let mut killers = self.history.faults.iter().filter(|fault| fault.kind.kills_jobs());
        match runs.first() {
            Some(run) => killers.any(|fault| fault.until >= run.first() && fault.machines.contains(&run.machine)),
            None => killers.any(|fault| fault.until >= submit.sent),
        }
    }

    fn hardware(&mut self) {
        let History { runs, submits, cores, .. } = self.history;
        let holders = runs.iter().flat_map(|run| run.gpus.iter().map(move |&gpu| ((&run.machine, gpu), (run, 1))));
        for ((machine, gpu), holders) in grouped(holders) {
            self.within(Rule::NoGpuTwice, &format!("holders of GPU {gpu} of {machine}"), 1, holders);
        }
        let asked: BTreeMap<&String, u32> = submits.iter().map(|it| (&it.job.label, it.job.cores)).collect();
        let holders = runs.iter().filter_map(|run| Some((&run.machine, (run, *asked.get(&run.label)?))));
        for (machine, holders) in grouped(holders) {
            self.within(Rule::NoCoreTwice, &format!("cores of {machine} in use"), *cores, holders);
        }
    }

    /// A run holds its share from its first beat to its last, frozen or not.
    fn within<'a>(&mut self, rule: Rule, what: &str, limit: u32, shares: impl IntoIterator<Item = (&'a Run, u32)>) {
        let mut shares = Vec::from_iter(shares);
        shares.sort_by_key(|(run, _)| run.first());
        let mut present: Vec<(&Run, u32)> = Vec::new();
        for (run, share) in shares {
            present.retain(|(other, _)| other.last() >= run.first());
            present.push((run, share));
            let total: u32 = present.iter().map(|(_, share)| share).sum();
            if total > limit {
                let names = present.iter().map(|(run, _)| run.to_string()).collect::<Vec<_>>().join(", ");
                self.report(rule, run.first(), format!("there were {total} {what}: {names}"));
            }
        }
    }
}

pub(super) fn grouped<K: Ord, V>(pairs: impl Iterator<Item = (K, V)>) -> BTreeMap<K, Vec<V>> {
    let mut groups: BTreeMap<K, Vec<V>> = BTreeMap::new();
    pairs.for_each(|(key, value)| groups.entry(key).or_default().push(value));
    groups
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {} of {}[{}] on {}", self.attempt, self.label, self.task, self.machine)
    }
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} said that {} was {}", self.machine, self.label, self.state)
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.rule, self.what)
    }
}
