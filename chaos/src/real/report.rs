//! What came of a run: its verdict, how much it exercised, and the files that show it.

use std::{collections::BTreeMap, fmt, fs, path::Path};

use anyhow::{Context, Result};

use crate::check::{self, FaultKind, History, Mode, Reply, Run, SECOND, Survey, Violation};

/// The files have them all.
const VIOLATIONS_SHOWN: usize = 20;

#[derive(Clone, Copy)]
pub struct Trial {
    /// It fixes the faults and the jobs. How they interleave is up to the host.
    pub seed: u64,
    pub faults: usize,
    /// At least three.
    pub machines: usize,
}

pub struct TrialReport {
    pub trial: Trial,
    pub history: History,
    pub violations: Vec<Violation>,
    /// Why the run could not be played to its end.
    pub breakdown: Option<anyhow::Error>,
    /// By machine. The verdict owes nothing to them, unless they show a panic.
    pub logs: BTreeMap<String, String>,
}

impl TrialReport {
    pub fn has_passed(&self) -> bool {
        self.violations.is_empty() && self.breakdown.is_none()
    }

    pub fn save(&self, dir: &Path) -> Result<()> {
        let timeline = check::draw(&self.history, &self.violations, &self.command());
        let violations = self.violations.iter().map(|violation| format!("{violation}\n")).collect();
        let files = [
            ("timeline.svg".to_string(), timeline),
            ("history.json".into(), serde_json::to_string(&self.history)?),
            ("violations.txt".into(), violations),
        ];
        let logs = self.logs.iter().map(|(machine, log)| (format!("{machine}.log"), log.clone()));
        let mut files = files.into_iter().chain(logs);
        let saved = fs::create_dir_all(dir).and_then(|()| files.try_for_each(|it| fs::write(dir.join(it.0), it.1)));
        saved.with_context(|| format!("cannot write to {}", dir.display()))
    }

    /// How often each thing happened, so that a quiet run means something.
    pub fn tally(&self) -> Vec<(&'static str, usize)> {
        let History { submits, answers, runs, accounts, .. } = &self.history;
        let replies = |is_such: fn(&Reply) -> bool| submits.iter().filter(|submit| is_such(&submit.reply)).count();
        let attempts = |is_such: &dyn Fn(&Run) -> bool| runs.iter().filter(|run| is_such(run)).count();
        let modes = BTreeMap::from_iter(submits.iter().map(|submit| (&submit.job.label, submit.job.mode)));
        let is_overtaken = |run: &Run| {
            let is_same_task = |other: &&Run| (&other.label, other.task) == (&run.label, run.task);
            runs.iter().filter(is_same_task).any(|other| (run.first() + 1..run.last()).contains(&other.first()))
        };
        let endings = BTreeMap::from_iter(answers.iter().map(|answer| (&answer.label, &answer.state)));
        let lost = |is_once: bool| {
            let is_such = |label| (modes.get(label) == Some(&Mode::NoRequeue)) == is_once;
            endings.iter().filter(|&(label, state)| *state == "lost" && is_such(label)).count()
        };
        vec![
            ("submits acknowledged", replies(|reply| matches!(reply, Reply::Acknowledged(_)))),
            ("submits left in doubt", replies(|reply| matches!(reply, Reply::Unconfirmed(_) | Reply::Unknown))),
            ("submits refused", replies(|reply| matches!(reply, Reply::Refused(_)))),
            (
                "submits refused for want of a disk",
                replies(|it| matches!(it, Reply::Refused(why) if why.contains("cannot write its store"))),
            ),
            ("attempts", runs.len()),
            ("attempts with a GPU", attempts(&|run| !run.gpus.is_empty())),
            ("attempts cut short", attempts(&|run| !run.is_done)),
            ("attempts frozen and thawed", attempts(&|run| run.spans.len() > 1)),
            ("attempts that were retries", attempts(&|run| run.attempt > 1)),
            (
                "attempts raced by another",
                attempts(&|run| modes.get(&run.label) == Some(&Mode::Race) && is_overtaken(run)),
            ),
            ("jobs completed", endings.values().filter(|state| **state == "completed").count()),
            ("jobs called lost, with --no-requeue", lost(true)),
            ("jobs called lost, out of attempts", lost(false)),
            ("records in the history", accounts.first().map_or(0, |account| account.rows.len())),
            ("histories compared", accounts.len()),
        ]
    }

    fn command(&self) -> String {
        let Trial { seed, faults, machines } = self.trial;
        format!("peerq-chaos real --seed {seed} --faults {faults} --machines {machines}")
    }
}

impl fmt::Display for TrialReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults = &self.history.faults;
        let kinds = FaultKind::ALL.map(|kind| (kind.name(), faults.iter().filter(|fault| fault.kind == kind).count()));
        kinds.into_iter().chain(self.tally()).try_for_each(|(what, count)| writeln!(f, "{count:>7}  {what}"))?;
        for (is_calm, what) in [(true, "recoveries checked"), (false, "lasting faults checked")] {
            let surveys = self.history.surveys.iter().filter(|survey| survey.fault.is_none() == is_calm);
            let longest = surveys.clone().map(Survey::waited).max().unwrap_or(0) as f64 / SECOND as f64;
            writeln!(f, "{:>7}  {what}, the slowest in {longest:.1} s", surveys.count())?;
        }
        let start = self.history.submits.iter().map(|submit| submit.sent).min().unwrap_or(0);
        for violation in self.violations.iter().take(VIOLATIONS_SHOWN) {
            writeln!(f, "at {:.1} s, {violation}", violation.at.saturating_sub(start) as f64 / SECOND as f64)?;
        }
        match (&self.breakdown, self.violations.len()) {
            (Some(error), _) => write!(f, "broke off: {}: {error:#}", self.command()),
            (None, 0) => write!(f, "passed: {}", self.command()),
            (None, count) => write!(f, "failed {count} checks: {}", self.command()),
        }
    }
}
